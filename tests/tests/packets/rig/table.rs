//! The flow table, as the agent reads and changes it, and the counts that must agree with it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::Range;

use bytemuck::{Pod, bytes_of, cast_slice, pod_read_unaligned};
use libbpf_rs::{MapCore, MapFlags};
use synrace_common::{Address, ArrivalKey, Census, CpuState, Flow, FlowKey, FlowUpdate, Host};
use synrace_common::{Resource, Site, UpdateKind};

use super::{Connection, Plan, QUEUE_SLOTS, Router, at_port, steered_frame};

/// The client that floods come from.
pub const FLOODER: u8 = 250;

impl Plan {
    /// One of a flood's connections, which compete for no port.
    pub fn flooding(self, n: u32) -> Connection {
        Connection {
            server: self.server(FLOODER),
            ..self.connection_from(at_port(self.client(FLOODER), 1024 + n as u16))
        }
    }
}

pub fn order(kind: UpdateKind, key: FlowKey) -> FlowUpdate {
    FlowUpdate {
        key,
        kind,
        ..FlowUpdate::default()
    }
}

impl Router<'_> {
    pub fn entries<K: Pod, V: Pod>(&self, map: &str) -> Vec<(K, V)> {
        let map = self.machine.map(map);
        let entry = |key: Vec<u8>| {
            let value = map.lookup(&key, MapFlags::ANY).unwrap().unwrap();
            (pod_read_unaligned(&key), pod_read_unaligned(&value))
        };
        map.keys().map(entry).collect()
    }

    pub fn store<K: Pod, V: Pod>(&self, map: &str, key: &K, value: &V) {
        let map = self.machine.map(map);
        map.update(bytes_of(key), bytes_of(value), MapFlags::ANY)
            .unwrap();
    }

    pub fn delete<K: Pod>(&self, map: &str, key: &K) {
        self.machine.map(map).delete(bytes_of(key)).unwrap();
    }

    /// Has the map hold `value` at each of many keys while `action` runs.
    pub fn with_entries<K: Pod, V: Pod>(
        &self,
        map: &str,
        keys: &[K],
        value: &V,
        action: impl FnOnce(),
    ) {
        let (map, count, any) = (self.machine.map(map), keys.len() as u32, MapFlags::ANY);
        let values = bytes_of(value).repeat(keys.len());
        map.update_batch(cast_slice(keys), &values, count, any, any)
            .unwrap();
        action();
        map.delete_batch(cast_slice(keys), count, any, any).unwrap();
    }

    pub fn flows(&self) -> Vec<(FlowKey, Flow)> {
        self.entries("flows")
    }

    pub fn flow(&self, key: FlowKey) -> Option<Flow> {
        let value = self
            .machine
            .map("flows")
            .lookup(bytes_of(&key), MapFlags::ANY);
        value.unwrap().map(|bytes| pod_read_unaligned(&bytes))
    }

    /// The WAN ports that `ports` leads to.
    pub fn moved_ports(&self) -> Vec<u16> {
        let entries = self.entries::<ArrivalKey, u32>("ports");
        entries.into_iter().map(|(_, port)| port as u16).collect()
    }

    /// How many entries `port_filter` believes `ports` to have.
    pub fn filtered_ports(&self) -> u64 {
        let (map, any) = (self.machine.map("port_filter"), MapFlags::ANY);
        let counts = map.lookup_batch(map.max_entries(), any, any).unwrap();
        counts
            .map(|(_, count)| pod_read_unaligned::<u64>(&count))
            .sum()
    }

    /// The flow, once the cache has given it back all that it had counted.
    pub fn uncached(&self, key: FlowKey) -> Flow {
        self.update_flows(&[order(UpdateKind::UNCACHE, key)]);
        self.flow(key).expect("a flow")
    }

    pub fn edit_flow(&self, key: FlowKey, edit: impl FnOnce(&mut Flow)) {
        let mut flow = self.uncached(key);
        edit(&mut flow);
        self.store("flows", &key, &flow);
    }

    pub fn end_leases(&self, key: FlowKey) {
        let lease = self.read::<Site>("site").lease_jiffies;
        self.edit_flow(key, |flow| {
            flow.leased_at = flow.leased_at.map(|start| start.wrapping_sub(lease));
        });
    }

    fn expiry_at(&self, key: FlowKey) -> FlowUpdate {
        FlowUpdate {
            expected: self.flow(key).expect("a flow").last_seen,
            ..order(UpdateKind::EXPIRE, key)
        }
    }

    pub fn expiry_of(&self, tcp: &Connection) -> FlowUpdate {
        self.expiry_at(tcp.key())
    }

    pub fn expire(&self, key: FlowKey) {
        self.update_flows(&[self.expiry_at(key)]);
    }

    /// As a full LRU map would, without a word to anyone.
    pub fn evict(&self, key: FlowKey) {
        self.delete("flows", &key);
    }

    pub fn write_off(&self, client: SocketAddr, flows: u32) {
        let kinds = [UpdateKind::WRITE_OFF, UpdateKind::WRITE_OFF_HOST];
        self.update_flows(&kinds.map(|kind| FlowUpdate {
            lan_address: client.ip().into(),
            expected: flows,
            ..order(kind, FlowKey::default())
        }));
    }

    pub fn flood_with_syns(&self, numbers: Range<u32>) {
        for tcp in numbers.map(|n| self.plan.flooding(n)) {
            self.flood(0, "wan_egress", &steered_frame(0, &tcp.syn()));
        }
    }

    /// Sends enough SYNs to reach every slot of the queue twice.
    pub fn turn_queue_over(&self) {
        self.flood_with_syns(0..2 * QUEUE_SLOTS);
    }

    /// The number of admitted flows.
    #[track_caller]
    pub fn flow_count(&self) -> u32 {
        self.audit();
        let cpus = self.read_per_cpu::<CpuState>("per_cpu").into_iter();
        let change = |cpu: CpuState| cpu.admissions.created.wrapping_sub(cpu.admissions.removed);
        cpus.map(change).fold(0, u64::wrapping_add) as u32
    }

    /// Checks the census, the CPUs' and the hosts' counts, and the queue's bound, against `flows`.
    #[track_caller]
    pub fn audit(&self) {
        let flows = self.flows();
        let having = |resource| flows.iter().filter(move |(_, flow)| flow.has(resource));
        let admitted = having(Resource::ADMISSION).count() as i64;
        let cpus = self.read_per_cpu::<CpuState>("per_cpu");
        let sum = |count: fn(&CpuState) -> u64| cpus.iter().map(count).sum::<u64>() as i64;
        let by_cpus = sum(|cpu| cpu.admissions.created) - sum(|cpu| cpu.admissions.removed);
        let census: Census = self.read("census");
        let by_census =
            census.created as i64 - census.removed as i64 - sum(|cpu| cpu.places.into());
        assert_eq!([by_cpus, by_census], [admitted; 2], "the census is off");
        assert_eq!(having(Resource::TABLE_ENTRY).count(), flows.len());
        let queued = flows.len() as i64 - admitted;
        assert!(
            queued <= QUEUE_SLOTS.into(),
            "{queued} flows are not admitted"
        );

        let mut shares = HashMap::new();
        for (_, flow) in having(Resource::HOST_SHARE) {
            *shares.entry(flow.lan_address.ip()).or_insert(0) += 1;
        }
        let counted: HashMap<_, _> = (self.entries::<Address, Host>("hosts").into_iter())
            .map(|(address, host)| (address.ip(), host.opened.wrapping_sub(host.ended)))
            .filter(|(_, held)| *held != 0)
            .collect();
        assert_eq!(counted, shares, "the hosts' counts are off");
    }
}
