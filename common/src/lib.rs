//! The datapath's types for Rust. They are generated from `ebpf/bpf/types.h`, which explains the
//! fields.

mod cache;
mod events;
mod link_set;
mod matches;
mod views;

#[allow(non_camel_case_types)]
mod generated {
    use crate::link_set::LinkSet;

    include!(concat!(env!("OUT_DIR"), "/types.rs"));
}

pub use events::{
    Answer, Connection, ConnectionId, Datagram, Event, Probe, ProbeKind, RefusedHost,
};
pub use generated::{Answer as AnswerKind, Event as EventRecord, *};
pub use link_set::LinkSet;
pub use matches::{Mark, Matches, Pattern, aligned_blocks};
pub use synrace_net::Family;

/// The version of the pinned maps' layout. It changes whenever a pinned type does.
pub const LAYOUT_VERSION: u32 = 2;

/// The names of the datapath's `enum raced_protocol`, in its order.
pub const RACED_PROTOCOLS: [&str; RacedProtocol::RACED_PROTOCOLS.0 as usize] = ["dns", "quic"];

/// The MAC of the made-up next hop. Frames addressed to it are the datapath's to steer.
pub const MADE_UP_HOP_MAC: [u8; 6] = *b"\x02synrc";
