//! Finding a flow's rule, against a plain search through the list.

use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use synrace_common::{LinkChoice, MAX_RULES, Mark, Pattern};

use crate::rig::*;

#[derive(Debug)]
struct Probe {
    ends: [SocketAddr; 2],
    is_tcp: bool,
    dscp: u8,
    mark: u32,
    lan: u32,
}

impl Probe {
    fn fits(&self, pattern: &Pattern) -> bool {
        let [source, destination] = self.ends;
        let protocol = if self.is_tcp { 6 } else { 17 };
        fn any<T>(values: &Option<Vec<T>>, fits: impl Fn(&T) -> bool) -> bool {
            values.as_ref().is_none_or(|all| all.iter().any(fits))
        }
        any(&pattern.sources, |net| net.contains(&source.ip())) != pattern.is_negated[0]
            && any(&pattern.destinations, |net| net.contains(&destination.ip()))
                != pattern.is_negated[1]
            && any(&pattern.protocols, |number| *number == protocol)
            && any(&pattern.source_ports, |ports| {
                ports.contains(&source.port())
            })
            && any(&pattern.ports, |ports| ports.contains(&destination.port()))
            && any(&pattern.dscps, |dscp| *dscp == self.dscp)
            && any(&pattern.lans, |lans| lans.contains(&self.lan.max(1)))
            && pattern
                .mark
                .is_none_or(|mark| self.mark & mark.mask == mark.value)
    }

    fn rule_on(&self, router: &Router) -> usize {
        let [client, server] = self.ends;
        let tcp = Connection {
            server,
            ..router.plan.connection_from(client)
        };
        let packet = if self.is_tcp {
            tcp.syn()
        } else {
            udp(client, server)
        };
        let mut frame = steered_frame(0, &packet);
        // With both ECN bits set, which are no part of the DSCP.
        let class = u16::from(self.dscp << 2 | 3) << router.plan.pick(0, 4);
        frame[14] |= (class >> 8) as u8;
        frame[15] |= class as u8;
        let context = Context::default().forwarded(self.mark, self.lan);
        let (verdict, answer) = router.run_tc("explain", context, &frame);
        assert_eq!(verdict, 0);
        bytemuck::pod_read_unaligned::<LinkChoice>(&answer[..size_of::<LinkChoice>()]).rule as usize
    }
}

/// From so few values that rules and packets often meet.
fn address(rng: &mut Rng, is_ipv4: bool) -> IpAddr {
    let low = rng.u32(..) & 0x8101_0083;
    match is_ipv4 {
        true => (low | 0x0a00_0000).to_be_bytes().into(),
        false => (u128::from(low) << rng.choice([0, 60]).unwrap() | 1 << 125)
            .to_be_bytes()
            .into(),
    }
}

fn port(rng: &mut Rng) -> u16 {
    rng.choice([1, 255, 256, 32_767, 65_532]).unwrap() + rng.u16(..4)
}

fn mark(rng: &mut Rng) -> u32 {
    rng.u32(..) & 0x8001_1002
}

fn pattern(rng: &mut Rng, chance: f32) -> Pattern {
    let mut maybe = {
        let mut rng = rng.fork();
        move || rng.f32() < chance
    };
    let is_ipv4 = rng.bool();
    let mut net = || {
        let length = rng.u8(..=if is_ipv4 { 32 } else { 128 });
        ipnet::IpNet::new(address(rng, is_ipv4), length)
            .unwrap()
            .trunc()
    };
    let (sources, destinations) = (vec![net(), net()], vec![net()]);
    let mut ports = || {
        let [a, b] = [port(rng), port(rng)];
        a.min(b)..=a.max(b)
    };
    let (source_ports, ports, mask) = (vec![ports(), ports()], vec![ports()], rng.u32(1..));
    let [sources, destinations] = [sources, destinations].map(|nets| maybe().then_some(nets));
    Pattern {
        is_negated: [&sources, &destinations].map(|nets| nets.is_some() && rng.u8(..8) == 0),
        sources,
        destinations,
        protocols: maybe().then(|| vec![rng.choice([6, 17]).unwrap()]),
        source_ports: maybe().then_some(source_ports),
        ports: maybe().then_some(ports),
        dscps: maybe().then(|| vec![rng.choice([0, 46, 63]).unwrap()]),
        lans: maybe().then(|| vec![rng.choice([1..=1, 2..=2, 2..=258]).unwrap()]),
        macs: None,
        mark: maybe().then(|| Mark {
            value: mark(rng) & mask,
            mask,
        }),
    }
}

#[test]
fn the_first_rule_that_matches_in_every_field_applies() {
    with_router(2, |router, plan| {
        let mut found = Vec::new();
        for (seed, count, chance) in [
            (1, 3, 0.2),
            (2, 30, 0.5),
            (3, 200, 0.8),
            (4, MAX_RULES - 1, 1.0),
        ] {
            let rng = &mut Rng::with_seed(seed);
            let rules: Vec<_> = (0..count).map(|_| (pattern(rng, chance), via(1))).collect();
            router.set_rules(&rules);
            for _ in 0..500 {
                let probe = Probe {
                    ends: [(); 2]
                        .map(|()| (address(rng, plan.pick(true, false)), port(rng)).into()),
                    is_tcp: rng.bool(),
                    dscp: rng.choice([0, 46, 63]).unwrap(),
                    mark: mark(rng),
                    lan: rng.choice([0, 2, 258]).unwrap(),
                };
                let first = rules.iter().position(|(pattern, _)| probe.fits(pattern));
                assert_eq!(probe.rule_on(router), first.unwrap_or(count), "{probe:?}");
                found.extend(first);
            }
        }
        found.sort();
        found.dedup();
        assert!(
            found.len() > 50 && found.last() > Some(&900),
            "too few rules matched: {found:?}"
        );
    });
}

#[test]
fn a_rule_decides_the_links_of_tcp_and_udp() {
    with_router(3, |router, _| {
        let on = |protocol| Pattern {
            protocols: Some(vec![protocol]),
            ..Pattern::default()
        };
        router.set_rules(&[(on(6), via(0b110))]);
        assert_eq!(router.choices(), (vec![1, 2], vec![0]));
        router.set_rules(&[(on(17), via(0b110)), (Pattern::default(), via(0b100))]);
        assert_eq!(router.choices(), (vec![2], vec![1]));
    });
}
