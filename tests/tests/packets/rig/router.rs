//! The agent's part: filling the maps, and reading them and the events.

use std::cell::RefCell;
use std::net::IpAddr;

use bytemuck::{Pod, bytes_of, cast_slice, pod_read_unaligned};
use libbpf_rs::{MapCore, MapFlags, MapType, RingBufferBuilder};
use synrace_common::{Address, EventKind, EventRecord, Family, Hop, Learned, LinkSet};
use synrace_common::{Counters, Heartbeat, Owner, Site, Timeouts, Uplink};

use super::{Interface, MAX_FLOWS, Machine, Plan, Table, gateway_mac};

const ONLY_ENTRY: [u8; 4] = [0; 4];

pub const TIMEOUTS: Timeouts = Timeouts {
    tcp_established: 7440,
    tcp_transitory: 240,
    udp: 300,
    icmp: 60,
    affinity: 1800,
};

#[derive(Clone, Copy, Debug)]
pub enum Agent {
    Present,
    NeverStarted,
    Dead,
}

pub struct Router<'a> {
    pub machine: &'a Machine,
    pub links: Vec<&'a Interface>,
    pub plan: Plan,
}

/// Runs `test` once for each family, on a fresh router with this many Ethernet links.
pub fn with_router(links: usize, test: impl Fn(&Router, Plan) + Sync) {
    with_links(|machine| machine.wans[..links].iter().collect(), test);
}

pub fn with_links(
    choose: impl Fn(&Machine) -> Vec<&Interface> + Sync,
    test: impl Fn(&Router, Plan) + Sync,
) {
    with_machine(Table::Settled, choose, test);
}

/// The same with two links, and a table that is replacing another.
pub fn with_table(table: Table, test: impl Fn(&Router, Plan) + Sync) {
    with_machine(table, |machine| machine.wans[..2].iter().collect(), test);
}

fn with_machine(
    table: Table,
    choose: impl Fn(&Machine) -> Vec<&Interface> + Sync,
    test: impl Fn(&Router, Plan) + Sync,
) {
    Machine::borrow(table, |machine| {
        for plan in Family::ALL.map(Plan) {
            println!("over {}", plan.0);
            let router = Router {
                machine,
                links: choose(machine),
                plan,
            };
            router.start_afresh();
            test(&router, plan);
            router.audit();
        }
    });
}

impl Router<'_> {
    /// Nothing here runs out by itself, so no test depends on how fast it runs.
    pub fn start_afresh(&self) {
        self.clear();
        let all = ((1u32 << self.links.len()) - 1) as u8;
        let mut site = Site {
            max_flows: MAX_FLOWS,
            lease_jiffies: 1 << 30,
            hop_check_jiffies: u32::MAX,
            refusal_wait_ms: u32::MAX,
            timeouts: TIMEOUTS,
            route_mtu: [1500; 2],
            usable: [LinkSet(all); 2],
            healthy: [LinkSet(all); 2],
            secrets: [1, 3, 5, 7, 9, 11, 13, 15, 17, 19]
                .map(|n: u64| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(n as u32)),
            ..Site::default()
        };
        let mut learned = Learned::default();
        site.lans[0] = self.machine.lan.port;
        for (link, interface) in self.links.iter().enumerate() {
            site.links[link].port = interface.port;
            for (family, plan) in Family::ALL.map(Plan).into_iter().enumerate() {
                let (address, gateway) = (plan.wan(link).ip(), plan.gateway(link).ip().into());
                site.links[link].uplinks[family] = Uplink {
                    address: address.into(),
                    gateway,
                    ..Uplink::default()
                };
                learned.hops[family][link] = Hop {
                    gateway,
                    mac: gateway_mac(link),
                    known: 1,
                    ..Hop::default()
                };
                self.own(address, 128, link, true);
            }
        }
        self.write("site", &site);
        self.write("learned", &learned);
        self.set_rules(&[]);
        self.set_agent(Agent::Present);
    }

    fn clear(&self) {
        let cpus = libbpf_rs::num_possible_cpus().unwrap();
        let has_moved_ports = !self.moved_ports().is_empty();
        for map in self.machine.maps() {
            let zeroes = |count: u32| vec![0; (count * map.value_size()) as usize];
            match map.map_type() {
                MapType::RingBuf => {}
                // It is large, and mostly empty already.
                MapType::Array if map.name() == "port_filter" && !has_moved_ports => {}
                MapType::Array => {
                    let (count, any) = (map.max_entries(), MapFlags::ANY);
                    let keys: Vec<u32> = (0..count).collect();
                    (map.update_batch(cast_slice(&keys), &zeroes(count), count, any, any)).unwrap();
                }
                MapType::PercpuArray => {
                    let values = vec![zeroes(1); cpus];
                    map.update_percpu(&ONLY_ENTRY, &values, MapFlags::ANY)
                        .unwrap();
                }
                _ => {
                    let keys: Vec<_> = map.keys().collect();
                    keys.iter().for_each(|key| map.delete(key).unwrap());
                }
            }
        }
        self.take_records();
        for interface in self.links.iter().chain([&&self.machine.lan]) {
            interface.take_frames();
        }
    }

    pub fn read<T: Pod>(&self, map: &str) -> T {
        let value = self.machine.map(map).lookup(&ONLY_ENTRY, MapFlags::ANY);
        pod_read_unaligned(&value.unwrap().unwrap())
    }

    pub fn write<T: Pod>(&self, map: &str, value: &T) {
        self.machine
            .map(map)
            .update(&ONLY_ENTRY, bytes_of(value), MapFlags::ANY)
            .unwrap();
    }

    pub fn configure(&self, edit: impl FnOnce(&mut Site)) {
        let mut site: Site = self.read("site");
        edit(&mut site);
        site.generation += 1;
        self.write("site", &site);
    }

    pub fn set_usable(&self, links: u8) {
        self.configure(|site| {
            (site.usable, site.healthy) = ([LinkSet(links); 2], [LinkSet(links); 2])
        });
    }

    /// A bond that carries both families, with the second modem as every class's device.
    pub fn install_bond(&self) {
        self.configure(|site| site.bond.devices = [self.machine.modems[1].port.ifindex; _]);
        self.set_reach(0b11);
    }

    pub fn set_reach(&self, families: u8) {
        self.configure(|site| site.bond.families = families);
    }

    pub fn prefer(&self, link: u8) {
        self.configure(|site| site.preferred = [link; 2]);
    }

    /// Gives the link another address, and returns it.
    pub fn renumber(&self, link: usize) -> IpAddr {
        let address = self.plan.on_link(link, 99);
        self.configure(|site| {
            let uplink = &mut site.links[link].uplinks[self.plan.0 as usize];
            uplink.address = address.into();
            uplink.epoch += 1;
        });
        let old = prefix(self.plan.wan(link).ip(), 128);
        self.machine.map("owners").delete(&old).unwrap();
        self.own(address, 128, link, true);
        address
    }

    /// Routes the prefix of `Plan::public_client` to the link.
    pub fn delegate_prefix(&self, link: usize) {
        self.own(self.plan.public_client(0).ip(), 120, link, false);
    }

    fn own(&self, address: IpAddr, length: u32, link: usize, is_link_address: bool) {
        let owner = Owner {
            links: LinkSet(1 << link),
            is_link_address: is_link_address.into(),
        };
        let owners = self.machine.map("owners");
        owners
            .update(&prefix(address, length), bytes_of(&owner), MapFlags::ANY)
            .unwrap();
    }

    pub fn set_agent(&self, agent: Agent) {
        let heartbeat_ns = match agent {
            Agent::Present => 1 << 62,
            Agent::NeverStarted => 0,
            Agent::Dead => 1,
        };
        self.write(
            "pulse",
            &Heartbeat {
                heartbeat_ns,
                ..Heartbeat::default()
            },
        );
    }

    pub fn read_per_cpu<T: Pod>(&self, map: &str) -> Vec<T> {
        let values = (self.machine.map(map)).lookup_percpu(&ONLY_ENTRY, MapFlags::ANY);
        let values = values.unwrap().unwrap();
        values.iter().map(|cpu| pod_read_unaligned(cpu)).collect()
    }

    pub fn counters(&self) -> Counters {
        Counters::total(self.read_per_cpu("tallies"))
    }

    /// Takes the ring's events, each with its held frame.
    pub fn take_records(&self) -> Vec<(EventRecord, Vec<u8>)> {
        let records = RefCell::new(Vec::new());
        let events = self.machine.map("events");
        let mut ring = RingBufferBuilder::new();
        ring.add(&events, |record| {
            let (event, frame) = record.split_at(size_of::<EventRecord>());
            let event: EventRecord = pod_read_unaligned(event);
            // These come by the clock.
            if event.kind != EventKind::DESTINATION_USED {
                records.borrow_mut().push((event, frame.to_vec()));
            }
            0
        })
        .unwrap();
        ring.build().unwrap().consume().unwrap();
        records.take()
    }

    /// Takes the ring's events, and returns the kind and link of each.
    pub fn take_news(&self) -> Vec<(EventKind, u8)> {
        self.take_records()
            .iter()
            .map(|(event, _)| (event.kind, event.link))
            .collect()
    }

    /// Makes it seem that this much time has passed, by moving every `last_seen` back.
    pub fn let_pass(&self, seconds: u32) {
        for (name, kind) in [
            ("flows", "flow"),
            ("resolvers", "resolver"),
            ("mappings", "mapping"),
            ("fragments", "fragment"),
            ("affinities", "remembered_link"),
            ("bonded", "bonded_flow"),
        ] {
            let (map, at) = (
                self.machine.map(name),
                crate::layout::offset(kind, "last_seen"),
            );
            for key in map.keys().collect::<Vec<_>>() {
                let mut value = map.lookup(&key, MapFlags::ANY).unwrap().unwrap();
                let earlier = pod_read_unaligned::<u32>(&value[at..at + 4]).wrapping_sub(seconds);
                value[at..at + 4].copy_from_slice(&earlier.to_ne_bytes());
                map.update(&key, &value, MapFlags::EXIST).unwrap();
            }
        }
    }

    /// Makes it seem that no link has been heard for long, nor since it was queried. Jiffies can be
    /// read only from a stamp that the datapath has just made.
    pub fn let_links_stay_silent(&self, fresh_stamp: impl Fn(&[Hop]) -> u32) {
        let mut learned: Learned = self.read("learned");
        let now = fresh_stamp(&learned.hops[self.plan.0 as usize]);
        for hop in learned.hops.iter_mut().flatten() {
            hop.checked_at = now;
            hop.queried_at = now.wrapping_sub(1 << 22);
            hop.heard_at = now.wrapping_sub(1 << 23);
        }
        self.write("learned", &learned);
        self.configure(|site| site.hop_check_jiffies = 1 << 20);
    }
}

fn prefix(address: IpAddr, length: u32) -> Vec<u8> {
    [&length.to_ne_bytes()[..], &Address::from(address).octets].concat()
}
