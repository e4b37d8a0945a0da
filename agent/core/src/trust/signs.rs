//! Whether an answer came from nearer than its sender can be.

use synrace_common::{Address, MAX_LINKS};

use crate::health::delays::{Delays, Sighting, Source};

/// Further out, two packets' ways back often differ by a hop or two.
pub const ACCESS_HOPS: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sign {
    /// The host's pings come from just as far.
    Vouched,
    Unknown,
    /// It is quicker than its pings, or nearer than on another link or than any host has been on this one.
    Weak,
    /// It is fewer hops away than the same host's pings on the same link.
    Strong,
}

/// `elsewhere` are the same question's answers on other links, beside those that `delays` has.
pub fn of(
    seen: Sighting,
    host: Address,
    slot: usize,
    delays: &Delays,
    elsewhere: &[Sighting],
) -> Sign {
    let is_nearer = |hops: u8| seen.hops <= ACCESS_HOPS && seen.hops < hops;
    let sighting = delays.sightings(host);
    let others = (0..MAX_LINKS)
        .filter(|other| *other != slot)
        .flat_map(|other| [Source::Handshake, Source::Ping].map(|source| sighting(other, source)));
    let others = others.flatten().chain(elsewhere.iter().copied());
    let nearest_elsewhere = others.map(|other| other.hops).min();
    let ping = sighting(slot, Source::Ping);
    match ping {
        Some(ping) if is_nearer(ping.hops) => return Sign::Strong,
        // The pings may have stood in a queue.
        Some(ping) if seen.is_far_quicker_than(ping) && delays.has_settled(host, slot) => {
            return Sign::Weak;
        }
        Some(ping) if seen.is_far_quicker_than(ping) && ping.hops > 0 => return Sign::Unknown,
        // The gateway may answer pings in everyone's name too, and so may a portal behind a modem.
        Some(ping) if ping.hops > 0 && nearest_elsewhere.is_some_and(is_nearer) => {
            return Sign::Unknown;
        }
        Some(ping) if ping.hops > 0 => return Sign::Vouched,
        _ => {}
    }
    let floor = delays
        .least_hops(host.family(), slot)
        .filter(|hops| *hops > 0);
    // Links differ in length, so the others count only while this one's own pings say nothing.
    match floor.or(nearest_elsewhere) {
        Some(hops) if is_nearer(hops) => Sign::Weak,
        _ => Sign::Unknown,
    }
}
