//! Sources that need no translation, and traffic that is not ours to steer.

use synrace_common::LinkSet;

use crate::rig::*;
use libbpf_rs::MapCore;

#[test]
fn a_links_prefix_races_untranslated_there_and_translated_elsewhere() {
    for winner in [0, 1] {
        with_router(2, |router, plan| {
            router.delegate_prefix(1);
            let tcp = plan.connection_from(plan.public_client(1));
            let sources = [plan.wan(0), tcp.client];
            assert_eq!(
                router.egress(&tcp.syn()),
                sent_on(0..2, |link| tcp.syn().from(sources[link]))
            );
            let tcp = Connection {
                link: winner,
                wan: sources[winner],
                ..tcp
            };
            let fates = [received(&tcp.syn_ack()), Fate::Untouched];
            assert_eq!(router.answer(&tcp, &tcp.syn_ack()), fates[winner]);
            let late = tcp.syn_ack().to(sources[1 - winner]);
            assert_eq!(
                router.ingress(1 - winner, &late),
                Fate::Dropped("lost_race")
            );
            router.assert_sends(&tcp, ACK);
        });
    }
}

#[test]
fn datagrams_from_a_prefix_take_its_link_while_that_is_healthy() {
    with_router(2, |router, plan| {
        router.delegate_prefix(1);
        let query = udp(plan.public_client(1), plan.server(1));
        assert_eq!(router.egress(&query), sent(1, &query));
        assert_eq!(router.ingress(1, &query.reply()), Fate::Untouched);
        router.configure(|site| site.healthy = [LinkSet(0b01); 2]);
        assert_eq!(router.egress(&query), sent(0, &query.from(plan.wan(0))));
    });
}

#[test]
fn servers_in_a_prefix_answer_from_their_own_port_although_they_share_it() {
    with_router(2, |router, plan| {
        router.delegate_prefix(1);
        router.egress(&udp(plan.client(1), plan.server(9)));
        for host in 1..=3 {
            let request = udp(plan.server(host), plan.public_client(host));
            assert_eq!(router.ingress(1, &request), Fate::Untouched);
            assert_eq!(router.egress(&request.reply()), sent(1, &request.reply()));
        }
    });
}

#[test]
fn a_socket_bound_to_a_links_address_is_not_raced() {
    with_router(3, |router, plan| {
        let own = plan.connection_from(plan.wan(2));
        for packet in [own.syn(), udp(own.client, own.server)] {
            assert_eq!(router.egress(&packet), sent(2, &packet));
        }
        assert_eq!(router.counters().races, 0);
    });
}

#[test]
fn replies_to_connections_from_outside_leave_by_the_link_they_came_on() {
    with_router(3, |router, plan| {
        for local in [plan.wan(2), plan.public_client(1)] {
            let tcp = Connection {
                server: local,
                ..plan.connection_from(plan.server(1))
            };
            let ping = Packet::new(tcp.client, local, Transport::EchoRequest);
            let query = udp(tcp.client, local);
            for (request, reply) in [
                (tcp.syn(), tcp.syn_ack()),
                (tcp.up(ACK), tcp.down(ACK)),
                (ping.clone(), ping.reply()),
                (query.clone(), query.reply()),
            ] {
                assert_eq!(router.ingress(2, &request), Fate::Untouched);
                assert_eq!(router.egress(&reply), sent(2, &reply));
            }
        }
    });
}

#[test]
fn an_arrival_vouches_for_its_own_connection_only() {
    with_router(2, |router, plan| {
        let request = udp(plan.server(1), plan.public_client(1));
        router.ingress(1, &request);
        let other = request.reply().to(plan.server(2));
        assert_eq!(router.egress(&other), sent(0, &other.from(plan.wan(0))));
        let unasked = Packet::new(plan.public_client(1), plan.server(1), Transport::EchoReply);
        assert_eq!(router.egress(&unasked), Fate::Dropped("no_flow"));
    });
}

#[test]
fn traffic_on_the_users_own_routes_is_left_alone() {
    with_router(2, |router, plan| {
        for source in [plan.client(1), plan.wan(1)] {
            let tcp = plan.connection_from(source);
            for packet in [tcp.syn(), tcp.up(RST), udp(source, tcp.server)] {
                assert_eq!(router.unsteered(1, &packet), Fate::Untouched, "{packet:?}");
            }
        }
    });
}

#[test]
fn a_flow_stays_on_its_link_when_our_routes_are_removed() {
    with_router(2, |router, plan| {
        let tcp = router.establish(1, plan.connection());
        for routed in 0..2 {
            assert_eq!(
                router.unsteered(routed, &tcp.up(ACK)),
                sent(1, &tcp.up(ACK).from(tcp.wan))
            );
        }
    });
}

#[test]
fn dhcp_is_left_alone() {
    with_router(2, |router, plan| {
        let ends = plan.pick(
            ["0.0.0.0:68", "255.255.255.255:67"],
            ["[fe80::1]:546", "[ff02::1:2]:547"],
        );
        let [client, servers] = ends.map(|end| end.parse().unwrap());
        assert_eq!(router.unsteered(1, &udp(client, servers)), Fate::Untouched);
        assert_eq!(
            router.ingress(1, &udp(plan.gateway(1), client)),
            Fate::Untouched
        );
    });
}

#[test]
fn a_withdrawn_prefix_ends_only_the_flows_that_used_it() {
    with_router(2, |router, plan| {
        let translated = router.establish(0, plan.connection());
        router.delegate_prefix(0);
        let query = udp(plan.public_client(1), plan.server(2));
        assert_eq!(router.egress(&query), sent(0, &query));
        let owners = router.machine.map("owners");
        let is_prefix = |key: &Vec<u8>| key[..4] != 128_u32.to_ne_bytes();
        owners
            .delete(&owners.keys().find(is_prefix).unwrap())
            .unwrap();
        assert_eq!(router.egress(&query), sent(0, &query.from(plan.wan(0))));
        router.assert_sends(&translated, ACK);
    });
}
