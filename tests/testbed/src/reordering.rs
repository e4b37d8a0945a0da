//! How far out of order the captured segments of TCP and MPTCP arrived.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::ops::Range;
use std::time::SystemTime;

use synrace_lab::Packet;

const MPTCP_OPTION: u8 = 30;
const DATA_SEQUENCE_SIGNAL: u8 = 2;

/// The share of the data that arrived after something which its sender sent later. Linux numbers a
/// connection's IPv4 packets as it sends them, so a retransmission is not counted as overtaken.
pub fn overtaken_percent(packets: &[Packet]) -> f64 {
    let (mut newest, mut overtaken, mut all) = (HashMap::new(), 0, 0);
    for packet in packets.iter().filter(|packet| has_data(packet)) {
        let newest =
            (newest.entry((packet.source, packet.destination))).or_insert(packet.identification);
        if (packet.identification.wrapping_sub(*newest) as i16) < 0 {
            overtaken += packet.payload_length;
        } else {
            *newest = packet.identification;
        }
        all += packet.payload_length;
    }
    100.0 * overtaken as f64 / all as f64
}

fn has_data(packet: &Packet) -> bool {
    packet.tcp.is_some() && packet.payload_length > 0
}

/// Bytes that waited for earlier ones of their stream.
#[derive(Debug, PartialEq)]
pub struct Held {
    pub bytes: u64,
    pub during: Range<SystemTime>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stream {
    Tcp(SocketAddr, SocketAddr),
    /// The upper half of the data sequence number, which begins at random, tells them apart.
    Mptcp(u64),
}

struct Piece {
    bytes: Range<u64>,
    arrived: SystemTime,
}

/// What the receivers had to hold back of `packets`, which may be of several links.
/// A gap that is never filled lasts until `end`.
pub fn held<'a>(packets: impl IntoIterator<Item = &'a Packet>, end: SystemTime) -> Vec<Held> {
    let (mut origins, mut streams) = (HashMap::new(), BTreeMap::<_, Vec<_>>::new());
    for packet in packets {
        let Some(tcp) = &packet.tcp else { continue };
        let ends = (packet.source, packet.destination);
        if packet.is_syn_ack() {
            origins.insert(ends, tcp.sequence_number);
        }
        if !has_data(packet) {
            continue;
        }
        let mapping = mapping(tcp.options.as_slice());
        // A connection that is older than the capture was idle, so its first segment begins a mapping.
        let guess = tcp
            .sequence_number
            .wrapping_sub(mapping.map_or(0, |(_, subflow)| subflow));
        let offset = tcp
            .sequence_number
            .wrapping_sub(*origins.entry(ends).or_insert(guess));
        let (stream, start) = match mapping {
            Some((data, subflow)) => (
                Stream::Mptcp(data >> 32),
                data.wrapping_add(offset.wrapping_sub(subflow).into()),
            ),
            None => (Stream::Tcp(ends.0, ends.1), offset.into()),
        };
        streams.entry(stream).or_default().push(Piece {
            bytes: start..start + packet.payload_length as u64,
            arrived: packet.arrived,
        });
    }
    streams
        .into_values()
        .flat_map(|pieces| reassemble(pieces, end))
        .collect()
}

fn reassemble(mut pieces: Vec<Piece>, end: SystemTime) -> Vec<Held> {
    pieces.sort_by_key(|piece| (piece.bytes.start, piece.arrived));
    let (mut reach, mut complete_at) = (pieces[0].bytes.start, pieces[0].arrived);
    let mut held = Vec::new();
    for Piece { bytes, arrived } in pieces {
        if bytes.end <= reach {
            continue;
        }
        complete_at = complete_at.max(if bytes.start > reach { end } else { arrived });
        if arrived < complete_at {
            held.push(Held {
                bytes: bytes.end - bytes.start.max(reach),
                during: arrived..complete_at,
            });
        }
        reach = bytes.end;
    }
    held
}

/// A data sequence number and the subflow's offset that it stands at, as RFC 8684 lays them out.
fn mapping(mut options: &[u8]) -> Option<(u64, u32)> {
    loop {
        options = match *options {
            [1, ref rest @ ..] => rest,
            [MPTCP_OPTION, _, subtype, flags, ref fields @ ..]
                if subtype >> 4 == DATA_SEQUENCE_SIGNAL =>
            {
                let acknowledgement_bytes = [0, 4, 0, 8][usize::from(flags & 0b11)];
                // Linux always maps with 64 bits.
                let fields = fields
                    .get(acknowledgement_bytes..)
                    .filter(|_| flags & 0b1100 == 0b1100)?;
                let (data, rest) = fields.split_first_chunk()?;
                return Some((
                    u64::from_be_bytes(*data),
                    u32::from_be_bytes(*rest.first_chunk()?),
                ));
            }
            [2..=255, length @ 2..=255, ..] => options.get(length.into()..)?,
            _ => return None,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use synrace_lab::ms;

    #[test]
    fn bytes_are_held_once_and_until_their_gap_is_filled() {
        let at = |time| SystemTime::UNIX_EPOCH + ms(time);
        let arrivals = [
            (0..10, 1),
            (20..35, 2),
            (20..35, 3),
            (10..20, 5),
            (35..40, 6),
            (50..60, 7),
        ];
        let pieces = arrivals.map(|(bytes, time)| Piece {
            bytes,
            arrived: at(time),
        });
        let expected =
            [(15, at(2)..at(5)), (10, at(7)..at(9))].map(|(bytes, during)| Held { bytes, during });
        assert_eq!(reassemble(pieces.into(), at(9)), expected);
    }

    #[test]
    fn a_mapping_is_found_behind_other_options() {
        let timestamps = [&[1, 1, 8, 10][..], &[0; 8]].concat();
        let signal = [
            &[30, 26, 0x20, 0b1111][..],
            &[9; 8],
            &77_u64.to_be_bytes(),
            &[0, 0, 0, 5, 0, 1],
        ];
        assert_eq!(
            mapping(&[&timestamps[..], &signal.concat()].concat()),
            Some((77, 5))
        );
        assert_eq!(mapping(&timestamps), None);
    }
}
