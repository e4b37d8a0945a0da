//! Rewritten packets must equal those that another library builds from scratch.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, PacketBuilder, PacketBuilderStep, TcpOptionElement, icmpv4,
};

use super::simulation::key;
use crate::hub::nat::{MAX_HOSTS, SharedNat};
use crate::packet::{End, Header};

fn ip(from: IpAddr, to: IpAddr) -> PacketBuilderStep<IpHeaders> {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 9),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 9),
        _ => panic!("two families"),
    }
}

fn syn(from: IpAddr, to: IpAddr, options: &[TcpOptionElement]) -> Vec<u8> {
    let (builder, mut packet) = (ip(from, to).tcp(1, 2, 3, 4).syn(), Vec::new());
    (builder.options(options).unwrap().write(&mut packet, &[])).unwrap();
    packet
}

/// A SYN, a datagram, a ping, and an error about a packet that went the other way.
pub fn samples(from: IpAddr, to: IpAddr) -> Vec<Vec<u8>> {
    let options = [TcpOptionElement::MaximumSegmentSize(1460)];
    let quoted = syn(to, from, &options);
    let [mut udp, mut ping, mut error] = Default::default();
    (ip(from, to).udp(1, 2).write::<Vec<u8>>(&mut udp, b"odd")).unwrap();
    let (pinging, complaining) = (ip(from, to), ip(from, to));
    if from.is_ipv4() {
        let too_big = icmpv4::DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: 1280 };
        let kind = Icmpv4Type::DestinationUnreachable(too_big);
        (pinging.icmpv4_echo_request(1, 2).write(&mut ping, b"odd")).unwrap();
        complaining.icmpv4(kind).write(&mut error, &quoted).unwrap();
    } else {
        let kind = Icmpv6Type::PacketTooBig { mtu: 1280 };
        (pinging.icmpv6_echo_request(1, 2).write(&mut ping, b"odd")).unwrap();
        complaining.icmpv6(kind).write(&mut error, &quoted).unwrap();
    }
    vec![syn(from, to, &options), udp, ping, error]
}

/// For each family: a host, its mapped address, and a server.
pub fn addresses() -> [[IpAddr; 3]; 2] {
    [
        ["192.168.1.2", "240.9.8.7", "198.51.100.1"],
        ["fd00::2", "fd73:796e:7261:6366::1234", "2001:db8::1"],
    ]
    .map(|three| three.map(|address| address.parse().unwrap()))
}

#[test]
fn translation_keeps_every_checksum_right() {
    let translated = |mut packets: Vec<Vec<u8>>, end, new| {
        for packet in &mut packets {
            let header = Header::of(packet).unwrap();
            header.translate(packet, end, |_| Some(new)).unwrap();
        }
        packets
    };
    for [host, mapped, server] in addresses() {
        let outward = translated(samples(host, server), End::Source, mapped);
        assert_eq!(outward, samples(mapped, server));
        let inward = translated(samples(server, mapped), End::Destination, host);
        assert_eq!(inward, samples(server, host));
    }
}

#[test]
fn the_mss_is_only_lowered_wherever_it_stands() {
    use TcpOptionElement::{MaximumSegmentSize, Noop, WindowScale};
    for ([from, _, to], fitting) in addresses().into_iter().zip([1360, 1340]) {
        for before in [&[][..], &[Noop], &[WindowScale(7), Noop]] {
            let with = |mss| syn(from, to, &[before, &[MaximumSegmentSize(mss)]].concat());
            for (given, expected) in [(1460, fitting), (536, 536)] {
                let mut packet = with(given);
                Header::of(&packet).unwrap().clamp_mss(&mut packet, 1400);
                assert_eq!(packet, with(expected));
            }
        }
    }
}

#[test]
fn the_nat_keeps_peers_apart_and_is_bounded() {
    let (shared, [[host, ..], _]) = (SharedNat::new(&key(1)), addresses());
    let mut nat = shared.lock();
    let [a, b] = [2, 3].map(|byte| key(byte).public());
    let now = Instant::now();
    let (of_a, of_b) = [a, b]
        .map(|peer| nat.assign(now, peer, host).unwrap())
        .into();
    assert_eq!(nat.owner(of_a), Some((a, host)));
    assert_eq!(nat.owner(of_b), Some((b, host)));
    let later = now + Duration::from_secs(1);
    let others = (0..2 * MAX_HOSTS as u32).map(|other| std::net::Ipv4Addr::from(other).into());
    let assigned = others.filter_map(|other| nat.assign(later, a, other));
    assert_eq!(assigned.count(), MAX_HOSTS);
    assert_eq!(nat.owner(of_a), None);
    assert_eq!(nat.owner(of_b), Some((b, host)));
}
