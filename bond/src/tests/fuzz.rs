//! Malformed frames from an authenticated peer. `SYNRACE_FUZZ_ROUNDS` sets the number of rounds.

use bytes::Bytes;
use fastrand::Rng;

use super::network::{ms, wan};
use super::packets::{addresses, samples};
use super::simulation::Direction::{Down, Up};
use super::simulation::Simulation;
use crate::frame::{Fragment, Frame, Hello, Message, Offer, Refusal, TrainReport, Welcome};
use crate::packet::{End, FlowKey, Header};
use crate::{Class, Families, Mode, Scheduler};

/// TCP options, IPv6 next headers, and extremes.
const MEANINGFUL_BYTES: [u8; 10] = [0, 1, 2, 4, 43, 44, 58, 60, 0x7f, 0xff];

fn rounds() -> u64 {
    std::env::var("SYNRACE_FUZZ_ROUNDS").map_or(100_000, |rounds| rounds.parse().unwrap())
}

/// One of each kind, with the bytes that a release must go on understanding.
fn test_vectors() -> Vec<(Frame, &'static str)> {
    let hello = Hello {
        session: 1,
        mode: Mode::Tunnel,
        scheduler: Scheduler::Otias,
        rank: 2,
        link: "wan".into(),
        wants_forwards: false,
    };
    let families = Families {
        ipv4: false,
        ipv6: true,
    };
    let whole = Fragment::whole(5, Bytes::from_static(b"\xab"));
    let fragment = Fragment {
        packet_length: 9,
        offset: 3,
        ..whole.clone()
    };
    let hosts = ["10.0.0.1", "::2"].map(|host| host.parse().unwrap());
    let (destination, class) = ("10.0.0.1:80".parse().unwrap(), Class::ALL[2]);
    let flow = FlowKey::new(17, destination, "10.0.0.2:1".parse().unwrap());
    let report = TrainReport {
        at_ms: 1,
        bits_per_second: 2,
    };
    let (offset, bytes) = (2, Bytes::from_static(b"\xcd"));
    let stream = |message| Frame::Stream(1, message);
    let offer = Offer {
        stripes: true,
        ports: Some(vec![1..=2]),
    };
    let striped = |fragment: &Fragment| {
        Frame::Packet(Fragment {
            follows: Some(2),
            ..fragment.clone()
        })
    };
    vec![
        (striped(&whole), "0a 0007 00000005 0002 ab"),
        (striped(&fragment), "0b 000b 00000005 0002 0009 0003 ab"),
        (
            Frame::Hello(Hello {
                scheduler: Scheduler::Stripe,
                wants_forwards: true,
                ..hello.clone()
            }),
            "01 0010 0000000000000001 00 00 02 03 77616e 03",
        ),
        (
            Frame::Welcome(Welcome {
                session: 1,
                families,
                offer,
            }),
            "02 000f 0000000000000001 02 03 01 0001 0002",
        ),
        (
            Frame::FlowClass(flow, Class::ALL[1]),
            "06 0010 04 0a000001 0050 04 0a000002 0001 11 01",
        ),
        (Frame::Measure(1), "07 0004 00000001"),
        (Frame::Train(1, 2), "08 0006 00000001 0000"),
        (
            Frame::TrainReport(report),
            "09 000c 00000001 0000000000000002",
        ),
        (
            stream(Message::Open { destination, class }),
            "10 000e 000000000001 04 0a000001 0050 02",
        ),
        (stream(Message::Opened), "11 0006 000000000001"),
        (
            stream(Message::Refused(Refusal::Unreachable)),
            "12 0007 000000000001 01",
        ),
        (
            stream(Message::Chunk { offset, bytes }),
            "13 000d 000000000001 000000000002 cd",
        ),
        (
            stream(Message::Finish(3)),
            "14 000c 000000000001 000000000003",
        ),
        (
            stream(Message::Reset {
                length: 3,
                is_whole: true,
            }),
            "15 000d 000000000001 000000000003 01",
        ),
        (
            stream(Message::Credit(3)),
            "16 000c 000000000001 000000000003",
        ),
        (Frame::Padding(2), "00 0002 0000"),
        (
            Frame::Hello(hello),
            "01 000f 0000000000000001 00 03 02 03 77616e",
        ),
        (
            Frame::Welcome(Welcome {
                session: 4,
                families,
                offer: Offer::default(),
            }),
            "02 0009 0000000000000004 02",
        ),
        (Frame::Packet(whole), "03 0005 00000005 ab"),
        (Frame::Packet(fragment), "04 0009 00000005 0009 0003 ab"),
        (
            Frame::Hosts(hosts.into()),
            "05 0016 04 0a000001 06 00000000000000000000000000000002",
        ),
    ]
}

fn encoded(frame: &Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    assert_eq!(bytes.len(), frame.size());
    bytes
}

#[test]
fn the_frames_keep_their_bytes() {
    for (frame, expected) in test_vectors() {
        let bytes = encoded(&frame);
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(hex, expected.replace(' ', ""));
        assert_eq!(Frame::decode(&mut encoded(&frame).into()), Ok(frame));
    }
    let mut from_the_future = Bytes::from_static(b"\x3f\x00\x01x\x00\x00\x00");
    assert_eq!(Frame::decode(&mut from_the_future), Ok(Frame::Unknown));
    assert_eq!(Frame::decode(&mut from_the_future), Ok(Frame::Padding(0)));
}

#[test]
fn a_chunk_must_end_at_an_offset_that_can_be_written() {
    let parses = |offset| {
        let bytes = Bytes::from_static(b"ab");
        let frame = Frame::Stream(1, Message::Chunk { offset, bytes });
        Frame::decode(&mut encoded(&frame).into()).is_ok()
    };
    assert!(parses((1 << 48) - 3));
    assert!(!parses((1 << 48) - 2));
}

#[test]
fn the_schedulers_keep_their_codes() {
    use Scheduler::*;
    let released = [Htmt, HtmtPlain, Lowrtt, Otias, Afmt, RoundRobin, Boost];
    assert!(released.iter().map(|one| *one as u8).eq(0..7));
}

fn packets() -> Vec<Vec<u8>> {
    (addresses().map(|[from, _, to]| samples(from, to))).concat()
}

fn corpus() -> Vec<Vec<u8>> {
    let packets = (1..).zip(packets());
    let packets =
        packets.map(|(number, bytes)| Frame::Packet(Fragment::whole(number, bytes.into())));
    let frames = test_vectors().into_iter().map(|(frame, _)| frame);
    frames.chain(packets).map(|frame| encoded(&frame)).collect()
}

fn mutant(corpus: &[Vec<u8>], random: &mut Rng) -> Vec<u8> {
    let mut bytes = random.choice(corpus).unwrap().clone();
    for _ in 0..random.usize(1..5) {
        let at = random.usize(..bytes.len());
        match random.u8(..8) {
            0 => bytes.truncate(at + 1),
            1 => bytes.insert(at, random.u8(..)),
            2 => drop(bytes.splice(at.., random.choice(corpus).unwrap().clone())),
            3 => bytes[at] = random.choice(MEANINGFUL_BYTES).unwrap(),
            4 | 5 => bytes[at] ^= 1 << random.u8(..8),
            _ => bytes[at] = random.u8(..),
        }
    }
    bytes
}

fn frames_in(bytes: Vec<u8>) -> impl Iterator<Item = Frame> {
    let mut bytes = Bytes::from(bytes);
    std::iter::from_fn(move || Frame::decode(&mut bytes).ok())
        .filter(|frame| *frame != Frame::Unknown)
}

#[test]
fn whatever_parses_survives_a_round_trip() {
    let (corpus, mut random, mut parsed) = (corpus(), Rng::with_seed(1), 0);
    for _ in 0..rounds() {
        for frame in frames_in(mutant(&corpus, &mut random)) {
            assert_eq!(Frame::decode(&mut encoded(&frame).into()), Ok(frame));
            parsed += 1;
        }
    }
    assert!(parsed > rounds() / 4);
}

#[test]
fn rewriting_any_packet_leaves_it_readable() {
    let (corpus, mut random, mut rewritten) = (packets(), Rng::with_seed(2), 0);
    for _ in 0..rounds() {
        let mut packet = mutant(&corpus, &mut random);
        let Some(header) = Header::of(&packet) else {
            continue;
        };
        let new = addresses()[usize::from(header.flow.source.is_ipv6())][1];
        header.clamp_mss(&mut packet, 1300);
        header.translate(&mut packet, End::Source, |_| Some(new));
        let after = Header::of(&packet).unwrap().flow;
        assert_eq!(after.source, new);
        assert_eq!(after.destination, header.flow.destination);
        rewritten += 1;
    }
    assert!(rewritten > rounds() / 4);
}

#[test]
fn no_frame_gets_a_packet_past_the_limits_or_harms_either_end() {
    let (corpus, mut random) = (corpus(), Rng::with_seed(3));
    let mut sim = Simulation::new(Scheduler::Htmt, &[wan(100, 2)], 3);
    let mut forwarded = 0;
    for _ in 0..rounds() / 200 {
        for peer in (sim.hub.peers.values_mut()).chain([&mut sim.router.peer]) {
            let frames = (0..20).flat_map(|_| frames_in(mutant(&corpus, &mut random)));
            for frame in frames.filter(|frame| !frame.is_greeting()) {
                peer.session.send_control(frame);
            }
        }
        sim.pass(ms(5));
        for packet in sim.take_delivered(Up) {
            let flow = Header::of(&packet).unwrap().flow;
            assert!(sim.hub.policy.allows(flow.destination));
            forwarded += 1;
        }
    }
    assert!(forwarded > 50);
    sim.restart_router();
    sim.await_subtunnels(1);
    let flow = &sim.offer(Down, &[1.0], ms(500), |_, _| {})[0];
    assert_eq!(flow.numbers.len(), flow.sent as usize);
}
