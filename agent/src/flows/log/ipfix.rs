//! Sends records to an IPFIX collector over UDP (RFC 7011), with the NAT fields of RFC 8158 and the
//! reverse counts of RFC 5103.

use std::collections::HashMap;
use std::io;
use std::mem;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use chrono::Utc;
use synrace_common::{Flow, FlowKey};

use super::record::{Record, Tally};
use crate::log;

const VERSION: u16 = 10;
const HEADER_BYTES: usize = 16;
/// A message is sent once it has this much, so the largest still fits IPv6's least MTU.
const FULL_BYTES: usize = 950;
const TEMPLATE_SET: u16 = 2;
/// For IPv4. That for IPv6 is the next.
const FIRST_TEMPLATE: u16 = 256;
/// A collector that has restarted can read nothing until it has them again.
const BETWEEN_TEMPLATES: Duration = Duration::from_secs(1);

const VARIABLE: u16 = u16::MAX;
const REVERSE: u16 = 0x8000;
const REVERSE_ENTERPRISE: u32 = 29305;

const SESSION_CREATED: u8 = 4;
const SESSION_DELETED: u8 = 5;
const ACTIVE_TIMEOUT: u8 = 2;
const END_OF_FLOW: u8 = 3;

/// Each element's number, and its length. `write_record` follows this order.
fn template(is_ipv6: bool) -> [(u16, u16); 21] {
    let address = |ipv4, ipv6| if is_ipv6 { (ipv6, 16) } else { (ipv4, 4) };
    [
        (152, 8),          // flowStartMilliseconds
        (153, 8),          // flowEndMilliseconds
        (323, 8),          // observationTimeMilliseconds, which is RFC 8158's timeStamp
        address(8, 27),    // the source
        address(12, 28),   // the destination
        address(225, 281), // the source after NAT
        address(226, 282), // the destination after NAT
        (7, 2),            // the same four for the ports
        (11, 2),
        (227, 2),
        (228, 2),
        (4, 1),           // protocolIdentifier
        (230, 1),         // natEvent
        (136, 1),         // flowEndReason
        (14, 4),          // egressInterface
        (1, 8),           // octetDeltaCount
        (REVERSE | 1, 8), // the same for downloads
        (2, 8),           // packetDeltaCount
        (REVERSE | 2, 8),
        (82, VARIABLE),  // interfaceName
        (335, VARIABLE), // selectorName, for the rule
    ]
}

/// A flow's key, when it began, and its link.
type Identity = (FlowKey, u32, u16, u8);
/// Bytes out and in, and then packets.
type Counts = [u64; 4];

pub struct Exporter {
    collector: SocketAddr,
    socket: Option<UdpSocket>,
    /// The sets of the next message, and its number of records.
    message: (Vec<u8>, u32),
    sequence: u32,
    /// The records of the message before, to which the kernel's next error belongs.
    unconfirmed: u32,
    templates_due: Instant,
    /// A collector adds records up, so each has only what is new. This is what has been sent of the flows
    /// that were there in the latest walk, and in the one before.
    sent: [HashMap<Identity, Counts>; 2],
    tally: Arc<Tally>,
}

fn identity(key: &FlowKey, flow: &Flow) -> Identity {
    (*key, flow.started_at, flow.started_ms, flow.link)
}

fn write_set(out: &mut Vec<u8>, id: u16, fill: impl FnOnce(&mut Vec<u8>)) {
    let at = out.len();
    out.extend([id, 0].map(u16::to_be_bytes).as_flattened());
    fill(out);
    let length = (out.len() - at) as u16;
    out[at + 2..at + 4].copy_from_slice(&length.to_be_bytes());
}

fn write_templates(out: &mut Vec<u8>) {
    for is_ipv6 in [false, true] {
        let fields = template(is_ipv6);
        out.extend(
            [FIRST_TEMPLATE + u16::from(is_ipv6), fields.len() as u16]
                .map(u16::to_be_bytes)
                .as_flattened(),
        );
        for (element, length) in fields {
            out.extend([element, length].map(u16::to_be_bytes).as_flattened());
            if element & REVERSE != 0 {
                out.extend(REVERSE_ENTERPRISE.to_be_bytes());
            }
        }
    }
}

fn write_record(out: &mut Vec<u8>, record: &Record, counts: Counts) {
    let (row, is_last) = (&record.row, record.is_last());
    let event_time = if is_last { record.end } else { record.start };
    for time in [record.start, record.end, event_time] {
        out.extend(time.timestamp_millis().to_be_bytes());
    }
    let ends = [row.source, row.destination, row.translated, row.destination];
    for end in ends {
        match end.ip() {
            IpAddr::V4(address) => out.extend(address.octets()),
            IpAddr::V6(address) => out.extend(address.octets()),
        }
    }
    out.extend(ends.map(|end| end.port().to_be_bytes()).as_flattened());
    out.push(record.protocol_number);
    out.extend(if is_last {
        [SESSION_DELETED, END_OF_FLOW]
    } else {
        [SESSION_CREATED, ACTIVE_TIMEOUT]
    });
    out.extend(record.ifindex.to_be_bytes());
    out.extend(counts.map(u64::to_be_bytes).as_flattened());
    for name in [row.wan.as_str(), row.rule.as_deref().unwrap_or_default()] {
        out.push(name.len() as u8);
        out.extend(name.as_bytes());
    }
}

fn connect(collector: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = if collector.is_ipv4() {
        [0; 4].into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(collector)?;
    // This thread may wait a moment for a slow link, as the ring holds a second's records.
    socket.set_write_timeout(Some(Duration::from_millis(1)))?;
    Ok(socket)
}

impl Exporter {
    pub fn new(collector: SocketAddr, tally: Arc<Tally>) -> Self {
        Self {
            collector,
            socket: None,
            message: Default::default(),
            sequence: 0,
            unconfirmed: 0,
            templates_due: Instant::now(),
            sent: Default::default(),
            tally,
        }
    }

    /// Forgets the flows that the latest walk did not find, whose last records must have been lost.
    pub fn begin_walk(&mut self) {
        self.sent[1] = mem::take(&mut self.sent[0]);
    }

    /// For a flow that a walk has found with no news.
    pub fn keep(&mut self, key: &FlowKey, flow: &Flow) {
        let entry = self.sent[1].remove_entry(&identity(key, flow));
        self.sent[0].extend(entry);
    }

    pub fn add(&mut self, key: &FlowKey, flow: &Flow, record: &Record) {
        let (id, totals) = (
            identity(key, flow),
            [
                flow.bytes[0],
                flow.bytes[1],
                flow.packets[0],
                flow.packets[1],
            ],
        );
        let mut earlier = self.sent.iter_mut().filter(|sent| !sent.is_empty());
        let before = earlier
            .find_map(|sent| sent.remove(&id))
            .unwrap_or_default();
        if !record.is_last() {
            self.sent[0].insert(id, totals);
        }
        let counts = std::array::from_fn(|index| totals[index].saturating_sub(before[index]));
        let template = FIRST_TEMPLATE + u16::from(record.row.source.is_ipv6());
        write_set(&mut self.message.0, template, |out| {
            write_record(out, record, counts)
        });
        self.message.1 += 1;
        if self.message.0.len() >= FULL_BYTES {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        let (sets, count) = mem::take(&mut self.message);
        let mut outcome = self.check_for_refusal();
        if count > 0 {
            let sent = self.send_templates_if_due().and_then(|()| self.send(&sets));
            self.sequence = self.sequence.wrapping_add(count);
            self.unconfirmed = if sent.is_ok() { count } else { 0 };
            self.tally
                .lost_by_ipfix
                .fetch_add((count - self.unconfirmed).into(), Relaxed);
            outcome = outcome.and(sent);
        }
        if outcome.is_err() {
            self.templates_due = Instant::now();
        }
        let to = self.collector;
        log::fault(outcome.with_context(|| {
            format!("cannot send to the IPFIX collector {to}, so records are lost")
        }));
    }

    fn check_for_refusal(&mut self) -> io::Result<()> {
        let Some(error) = self
            .socket
            .as_ref()
            .and_then(|socket| socket.take_error().ok()?)
        else {
            return Ok(());
        };
        self.tally
            .lost_by_ipfix
            .fetch_add(mem::take(&mut self.unconfirmed).into(), Relaxed);
        Err(error)
    }

    fn send_templates_if_due(&mut self) -> io::Result<()> {
        if Instant::now() < self.templates_due {
            return Ok(());
        }
        self.templates_due = Instant::now() + BETWEEN_TEMPLATES;
        // A socket keeps its source, even once the router has lost that address.
        let source = |socket: &UdpSocket| Some(socket.local_addr().ok()?.ip());
        let fresh = connect(self.collector)?;
        if self.socket.as_ref().and_then(source) != source(&fresh) {
            self.socket = Some(fresh);
        }
        let mut templates = Vec::new();
        write_set(&mut templates, TEMPLATE_SET, write_templates);
        self.send(&templates)
    }

    fn send(&mut self, sets: &[u8]) -> io::Result<()> {
        // At boot there may be no route to it yet.
        let socket = match &self.socket {
            Some(socket) => socket,
            None => self.socket.insert(connect(self.collector)?),
        };
        let first = [VERSION, (HEADER_BYTES + sets.len()) as u16].map(u16::to_be_bytes);
        let rest = [Utc::now().timestamp() as u32, self.sequence, 0].map(u32::to_be_bytes);
        socket
            .send(&[first.as_flattened(), rest.as_flattened(), sets].concat())
            .map(drop)
    }
}
