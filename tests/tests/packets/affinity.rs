//! Keeping a pair of hosts, or a client, on one link.

use synrace_common::{Affinity, LinkSet, Pattern, Rule};

use crate::rig::*;

fn with_affinity(affinity: Affinity, test: impl Fn(&Router, Plan) + Sync) {
    with_router(3, |router, plan| {
        router.set_rule(Rule {
            affinity,
            ..via(u8::MAX)
        });
        test(router, plan);
    });
}

fn to_server(router: &Router, server: u8) -> Connection {
    Connection {
        server: router.plan.server(server),
        ..router.new_connection()
    }
}

#[test]
fn a_pair_stays_until_its_link_fails_or_it_is_forgotten() {
    with_affinity(Affinity::BY_PAIR, |router, _| {
        router.win(2, router.new_connection());
        assert_eq!(router.choices(), (vec![2], vec![2]));
        assert_eq!(router.links_of(&to_server(router, 2).syn()), [0, 1, 2]);
        router.configure(|site| site.healthy = [LinkSet(0b011); 2]);
        router.win(1, router.new_connection());
        router.set_usable(0b111);
        assert_eq!(router.choices(), (vec![1], vec![1]));
        router.let_pass(TIMEOUTS.affinity + 1);
        assert_eq!(router.choices(), (vec![0, 1, 2], vec![0]));
    });
}

#[test]
fn a_client_stays_for_every_destination_and_despite_a_rule_for_one() {
    with_affinity(Affinity::BY_CLIENT, |router, plan| {
        let mail = Pattern {
            destinations: Some(vec![plan.server(3).ip().into()]),
            ..Pattern::default()
        };
        let by_client = |links| Rule {
            affinity: Affinity::BY_CLIENT,
            ..via(links)
        };
        router.set_rules(&[
            (mail, by_client(0b010)),
            (Pattern::default(), by_client(u8::MAX)),
        ]);
        router.win(2, router.new_connection());
        router.win(1, to_server(router, 3));
        assert_eq!(router.links_of(&to_server(router, 2).syn()), [2]);
        assert_eq!(router.links_of(&udp(plan.client(1), plan.server(4))), [2]);
        assert_eq!(
            router.links_of(&plan.connection_from(plan.client(2)).syn()),
            [0, 1, 2]
        );
    });
}

#[test]
fn udp_shares_the_affinity_but_a_sockets_mapping_comes_first() {
    with_affinity(Affinity::SOFT, |router, plan| {
        let socket = plan.client(1);
        assert_eq!(router.links_of(&udp(socket, plan.server(2))), [0]);
        router.win(2, router.new_connection());
        assert_eq!(router.choices(), (vec![0, 1, 2], vec![2]));
        assert_eq!(router.links_of(&udp(socket, plan.server(1))), [0]);

        let tcp = to_server(router, 2);
        let port = router.egress(&tcp.syn()).wan_port();
        let answer_on =
            |link| router.ingress(link, &tcp.syn_ack().to(at_port(plan.wan(link), port)));
        assert_eq!(answer_on(1), Fate::Dropped("head_start"));
        assert_eq!(answer_on(0), received(&tcp.syn_ack()));
    });
}

#[test]
fn of_two_first_connections_the_second_waits_for_the_firsts_link() {
    with_affinity(Affinity::BY_PAIR, |router, plan| {
        let second = router.new_connection();
        let port = router.egress(&second.syn()).wan_port();
        router.win(2, router.new_connection());
        let answer = second.syn_ack().to(at_port(plan.wan(0), port));
        assert_eq!(router.ingress(0, &answer), Fate::Dropped("head_start"));
    });
}

#[test]
fn a_pair_is_moved_by_a_demotion_but_not_by_a_soft_flow_or_a_sockets_mapping() {
    with_affinity(Affinity::BY_PAIR, |router, plan| {
        let set_affinity = |affinity| {
            router.set_rule(Rule {
                affinity,
                ..via(u8::MAX)
            })
        };
        assert_eq!(router.links_of(&udp(plan.client(1), plan.server(2))), [0]);
        router.win(2, router.new_connection());
        assert_eq!(router.links_of(&udp(plan.client(1), plan.server(1))), [0]);
        set_affinity(Affinity::SOFT);
        router.set_agent(Agent::Dead);
        router.win(1, router.new_connection());
        set_affinity(Affinity::BY_PAIR);
        assert_eq!(router.links_of(&router.new_connection().syn()), [2]);
        router.configure(|site| site.demoted = LinkSet(0b100));
        assert_eq!(router.links_of(&router.new_connection().syn()), [0, 1, 2]);
    });
}
