//! Which packets go into the bond, and that a flow keeps to its choice.

use etherparse::IpNumber;
use synrace_common::{Pattern, Rule};

use crate::rig::*;

const HUB: u8 = 9;

fn with_bond(rule: Rule, test: impl Fn(&Router, Plan) + Sync) {
    with_router(2, |router, plan| {
        router.install_bond();
        router.configure(|site| site.bond.hub_addresses[31] = plan.server(HUB).ip().into());
        router.set_rule(rule);
        test(router, plan);
    });
}

fn without_fallback() -> Rule {
    Rule {
        falls_back: 0,
        ..via_bond()
    }
}

fn datagrams(plan: Plan) -> [Packet; 3] {
    let kinds = [
        Transport::Udp,
        Transport::EchoRequest,
        Transport::Portless(IpNumber::GRE),
    ];
    kinds.map(|kind| Packet::new(plan.client(1), plan.server(1), kind).carrying(&[7; 100]))
}

/// The ways in which the bond stops carrying a family.
const OUTAGES: [fn(&Router); 3] = [
    |router| router.set_reach(0),
    |router| router.set_reach(router.plan.pick(0b10, 0b01)),
    |router| router.set_agent(Agent::Dead),
];

fn end_outage(router: &Router) {
    router.set_reach(0b11);
    router.set_agent(Agent::Present);
}

#[test]
fn every_protocol_goes_into_the_bond_untouched_and_takes_no_flow() {
    with_bond(via_bond(), |router, plan| {
        let tcp = plan.connection();
        let segments = [tcp.syn(), tcp.up(ACK), tcp.up(FIN | ACK), tcp.up(RST)];
        for packet in segments.iter().chain(&datagrams(plan)) {
            assert_eq!(router.egress(packet), Fate::Bonded);
        }
        assert!(router.flow(tcp.key()).is_none());
        assert_eq!((router.flow_count(), router.counters().races), (0, 0));
    });
}

#[test]
fn the_first_rule_that_matches_decides() {
    with_bond(via_bond(), |router, plan| {
        let ports = |ports| Pattern {
            ports: Some(vec![ports]),
            ..Pattern::default()
        };
        router.set_rules(&[(ports(25..=25), via(0b10)), (ports(1..=99), via_bond())]);
        let syn_to = |port| plan.connection().syn().to(at_port(plan.server(1), port));
        assert_eq!(router.links_of(&syn_to(25)), [1]);
        assert_eq!(router.egress(&syn_to(26)), Fate::Bonded);
        assert_eq!(router.links_of(&syn_to(100)), [0, 1]);
    });
}

#[test]
fn a_connection_that_began_on_a_link_stays_there_and_a_call_joins_the_bond() {
    for outage in OUTAGES {
        with_bond(via_bond(), |router, plan| {
            outage(router);
            let (open, racing) = (router.new_connection(), router.new_connection());
            let open = router.establish(1, open);
            // The second client has the first one's port, and so gets another.
            let calls = [1, 2].map(|host| udp(plan.client(host), plan.server(1)));
            let packets = [&calls[..], &[racing.syn()]].concat();
            let fates = |packets: &[Packet]| -> Vec<_> {
                let copies = |packet| router.egress(packet).copies().to_vec();
                packets.iter().map(copies).collect()
            };
            let before = fates(&packets);
            end_outage(router);
            router.assert_sends(&open, ACK);
            assert_eq!(fates(&packets[2..]), before[2..]);
            for call in &calls {
                assert_eq!(router.egress(call), Fate::Bonded);
            }
            assert_eq!(router.egress(&router.new_connection().syn()), Fate::Bonded);
        });
    }
}

#[test]
fn a_new_connection_from_the_same_socket_ends_the_raced_one() {
    with_bond(via_bond(), |router, plan| {
        router.set_reach(0);
        let tcp = router.offload(1, plan.connection());
        end_outage(router);
        assert_eq!(router.egress(&tcp.syn().shifted(999, 0)), Fate::Bonded);
        assert_eq!(router.flow_count(), 0);
        assert_eq!(router.egress(&tcp.up(ACK)), Fate::Bonded);
    });
}

#[test]
fn a_bonded_connection_outlasts_an_outage_its_rule_and_our_routes() {
    for outage in OUTAGES {
        with_bond(without_fallback(), |router, plan| {
            let tcp = plan.connection();
            router.egress(&tcp.syn());
            outage(router);
            router.set_usable(0);
            router.set_rules(&[]);
            router.let_pass(10_000);
            assert_eq!(router.egress(&tcp.up(ACK)), Fate::Bonded);
            assert_eq!(router.unsteered(1, &tcp.up(ACK)), Fate::Bonded);
        });
    }
}

#[test]
fn a_connection_that_was_evicted_is_not_reset_unless_the_hub_lacks_its_family() {
    with_bond(via_bond(), |router, plan| {
        let stray = || router.egress(&router.new_connection().up(ACK));
        assert_eq!(stray(), Fate::Bonded);
        router.set_reach(0);
        assert_eq!(stray(), Fate::Bonded);
        router.set_reach(plan.pick(0b10, 0b01));
        assert!(matches!(stray(), Fate::Answered("no_flow", _)));
    });
}

#[test]
fn a_repeated_syn_chooses_afresh() {
    with_bond(via_bond(), |router, plan| {
        let tcp = plan.connection();
        for _ in 0..2 {
            assert_eq!(router.egress(&tcp.syn()), Fate::Bonded);
        }
        router.set_reach(0);
        let tcp = router.win(1, tcp);
        end_outage(router);
        router.assert_sends(&tcp, ACK);
    });
}

#[test]
fn a_bonded_datagram_flow_takes_a_link_for_as_long_as_the_bond_is_down() {
    for outage in OUTAGES {
        with_bond(via_bond(), |router, plan| {
            for packet in datagrams(plan) {
                assert_eq!(router.egress(&packet), Fate::Bonded);
                outage(router);
                for _ in 0..10 {
                    router.let_pass(50);
                    assert_eq!(router.egress(&packet), sent(0, &packet.from(plan.wan(0))));
                }
                end_outage(router);
                assert_eq!(router.egress(&packet), Fate::Bonded);
            }
        });
    }
}

#[test]
fn a_datagram_flow_follows_a_new_rule_only_after_its_timeout() {
    with_bond(via_bond(), |router, plan| {
        let call = udp(plan.client(1), plan.server(1));
        router.egress(&call);
        router.set_rules(&[]);
        router.let_pass(TIMEOUTS.udp - 10);
        assert_eq!(router.egress(&call), Fate::Bonded);
        router.let_pass(TIMEOUTS.udp + 1);
        assert_eq!(router.links_of(&call), [0]);
    });
}

#[test]
fn without_a_fallback_nothing_takes_a_link_but_traffic_to_the_hub() {
    for outage in OUTAGES {
        with_bond(without_fallback(), |router, plan| {
            let [known, ping, gre] = datagrams(plan);
            let to_hub = || router.new_connection().syn().to(plan.server(HUB));
            assert_eq!(router.egress(&known), Fate::Bonded);
            assert_eq!(router.links_of(&to_hub()), [0, 1]);
            outage(router);
            for packet in [known, ping, gre, plan.connection().syn()] {
                assert_eq!(router.egress(&packet), Fate::Dropped("bond_down"));
            }
            assert_eq!(router.links_of(&to_hub()), [0, 1]);
        });
    }
}

#[test]
fn fragments_and_errors_follow_their_flow() {
    with_bond(via_bond(), |router, plan| {
        let tcp = plan.connection();
        let [call, ping, _] = datagrams(plan);
        router.egress(&tcp.syn());
        for part in [Part::First, Part::Rest] {
            assert_eq!(router.egress(&call.part(part)), Fate::Bonded);
            assert_eq!(
                router.egress(&ping.to(plan.server(2)).part(part)),
                Fate::Bonded
            );
        }
        let error = |about: &Packet| about.error(plan.client(7), Complaint::TooBig, 8);
        assert_eq!(router.egress(&error(&call.reply())), Fate::Bonded);
        let unknown = call.reply().from(plan.server(3));
        assert_eq!(router.egress(&error(&unknown)), Fate::Dropped("no_flow"));

        router.set_reach(0);
        assert_eq!(router.egress(&error(&tcp.down(ACK))), Fate::Bonded);
        for part in [Part::First, Part::Rest].map(|part| call.part(part)) {
            assert_eq!(router.egress(&part), sent(0, &part.from(plan.wan(0))));
        }
        assert_eq!(router.links_of(&error(&call.reply())), [0]);
    });
}

#[test]
fn what_belongs_to_a_link_is_never_bonded() {
    with_bond(without_fallback(), |router, plan| {
        let subtunnel = udp(plan.wan(1), plan.server(1));
        assert_eq!(router.unsteered(1, &subtunnel), Fate::Untouched);
        let bound = plan.connection_from(plan.wan(1)).syn();
        assert_eq!(router.egress(&bound), sent(1, &bound));
        let bypassing = router.new_connection().syn();
        assert_eq!(router.unsteered(0, &bypassing), Fate::Untouched);

        // A public host is called, first with no prefix known and then in a link's.
        for host in [1, 2] {
            let tcp = plan.connection_from(at_port(plan.public_client(host), host.into()));
            let [call, ping] = [Transport::Udp, Transport::EchoRequest]
                .map(|kind| Packet::new(tcp.server, tcp.client, kind));
            for (request, answer) in [
                (tcp.down(SYN), tcp.up(SYN | ACK)),
                (tcp.down(ACK), tcp.up(ACK)),
                (call.clone(), call.reply()),
                (ping.clone(), ping.reply()),
            ] {
                router.ingress(1, &request);
                assert_eq!(router.egress(&answer), sent(1, &answer));
            }
            router.delegate_prefix(1);
        }
        let own = plan.connection_from(plan.public_client(3));
        assert_eq!(router.egress(&own.syn()), Fate::Bonded);
        assert_eq!(router.egress(&own.up(ACK)), Fate::Bonded);
    });
}
