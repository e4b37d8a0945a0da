//! Which links race, by the rules, the links' standing and the affinity.

use synrace_common::{Affinity, Algorithm, LinkSet, Rule, Site};

use super::messages::*;
use super::*;

fn rule(algorithm: Algorithm, affinity: Affinity) -> Rule {
    Rule {
        algorithm,
        affinity,
        ..via(u8::MAX)
    }
}

#[test]
#[rustfmt::skip]
fn the_links_are_a_syns_without_those_that_would_have_to_wait() {
    let race = via(u8::MAX);
    let adaptive = rule(Algorithm::ADAPTIVE, Affinity::BY_FLOW);
    type Row = (Rule, fn(&mut Site), &'static [usize]);
    let rows: [Row; 14] = [
        (adaptive, |_| {}, &[0, 1, 2]),
        (via(0b110), |_| {}, &[1, 2]),
        (via(0b100), |_| {}, &[2]),
        (rule(Algorithm::FAILOVER, Affinity::BY_FLOW), |_| {}, &[0]),
        (race, |site| site.shunned = [LinkSet(0b001); 2], &[1, 2]),
        (race, |site| site.benched = [LinkSet(0b010); 2], &[0, 2]),
        (race, |site| site.healthy = [LinkSet(0b101); 2], &[0, 2]),
        (race, |site| site.outranking = [[0, 0, 0b011, 0, 0, 0, 0, 0].map(LinkSet); 2], &[0, 1]),
        (race, |site| site.less_handicapped[0] = LinkSet(0b110), &[1, 2]),
        (via(0b011), |site| site.less_handicapped[..2].fill(LinkSet(0b100)), &[0, 1]),
        (adaptive, |site| site.demoted = LinkSet(0b010), &[0, 2]),
        (adaptive, |site| site.demoted = LinkSet(0b011), &[2]),
        (race, |site| site.less_handicapped[..2].fill(LinkSet(0b100)), &[2]),
        (race, |site| site.demoted = LinkSet(0b010), &[0, 1, 2]),
    ];
    with_races(|router, plan| {
        for (number, (rule, edit, links)) in rows.into_iter().enumerate() {
            println!("row {number}");
            start_racing(router);
            router.set_rule(rule);
            router.configure(edit);
            router.assert_copies(&WWW.query(plan), links);
            router.assert_copies(&hello(plan), links);
            router.assert_delivers(links[0], &WWW.answer(plan, ANSWER));
            router.assert_delivers(links[0], &server_hello(plan, CLIENT_ID));
            let races = [DNS, QUIC].map(|protocol| router.score(protocol).0);
            assert_eq!(races, [u64::from(links.len() > 1); 2]);
        }
    });
}

#[test]
fn without_the_agent_queries_try_links_that_were_dead() {
    with_races(|router, plan| {
        router.configure(|site| site.healthy = [LinkSet(0b011); 2]);
        router.set_agent(Agent::Dead);
        router.assert_copies(&WWW.query(plan), &[0, 1, 2]);
        router.assert_delivers(2, &WWW.answer(plan, ANSWER));
        router.assert_copies(&hello(plan), &[0, 1]);
        router.assert_delivers(1, &server_hello(plan, CLIENT_ID));
    });
}

#[test]
fn a_socket_bound_to_a_link_stays_on_it() {
    with_races(|router, plan| {
        for packet in [WWW.query(plan), hello(plan)] {
            let bound = packet.from(plan.wan(1));
            assert_eq!(router.egress(&bound), sent(1, &bound));
        }
    });
}

#[test]
fn a_source_stays_as_it_is_on_the_link_that_owns_it() {
    with_races(|router, plan| {
        router.delegate_prefix(1);
        let source = plan.public_client(1);
        for (packet, answer) in [
            (WWW.query(plan), WWW.answer(plan, ANSWER)),
            (hello(plan), server_hello(plan, CLIENT_ID)),
        ] {
            let copy = |link| packet.from(if link == 1 { source } else { plan.wan(link) });
            assert_eq!(router.egress(&packet.from(source)), sent_on(0..3, copy));
            let fate = router.ingress(2, &answer.to(plan.wan(2)));
            assert_eq!(fate, received(&answer.to(source)));
            assert_eq!(router.ingress(1, &answer.to(source)), LOST);
        }
    });
}

#[test]
fn quic_and_tcp_share_what_the_affinity_remembers() {
    with_races(|router, plan| {
        for affinity in [Affinity::SOFT, Affinity::BY_PAIR, Affinity::BY_CLIENT] {
            start_racing(router);
            router.set_rule(rule(Algorithm::RACE, affinity));
            router.win(2, plan.connection());
            router.assert_copies(&hello(plan), &[2]);

            start_racing(router);
            router.set_rule(rule(Algorithm::RACE, affinity));
            router.assert_copies(&hello(plan), &[0, 1, 2]);
            router.assert_delivers(1, &server_hello(plan, CLIENT_ID));
            let from_port = |port| hello(plan).from(at_port(plan.client(1), port));
            router.assert_copies(&from_port(5000), &[1]);
            if affinity != Affinity::SOFT {
                assert_eq!(router.egress(&plan.connection().syn()).links(), [1]);
            }
            router.configure(|site| site.healthy = [LinkSet(0b101); 2]);
            router.assert_copies(&from_port(5001), &[0, 2]);
        }
    });
}

#[test]
fn queries_race_under_soft_affinity_and_follow_a_hard_one() {
    with_races(|router, plan| {
        for (affinity, links) in [
            (Affinity::SOFT, &[0, 1, 2][..]),
            (Affinity::BY_PAIR, &[2]),
            (Affinity::BY_CLIENT, &[2]),
        ] {
            start_racing(router);
            router.set_rule(rule(Algorithm::RACE, affinity));
            router.win(2, plan.connection());
            router.assert_copies(&WWW.query(plan), links);
        }
    });
}

#[test]
fn queries_that_the_usual_links_ignore_go_on_to_the_standby() {
    for (algorithm, usual) in [(Algorithm::RACE, &[0, 1][..]), (Algorithm::FAILOVER, &[0])] {
        with_races(|router, plan| {
            router.set_rule(rule(algorithm, Affinity::BY_FLOW));
            router.configure(|site| {
                site.outranking = [[0, 0, 0b011, 0, 0, 0, 0, 0].map(LinkSet); 2];
            });
            let [first, second, third] = [1, 2, 3].map(|id| Dns { id, ..WWW });
            router.assert_copies(&first.query(plan), usual);
            router.let_links_stay_silent(|hops| hops[0].queried_at);
            router.assert_copies(&second.query(plan), &[0, 1, 2]);
            router.assert_delivers(0, &second.answer(plan, ANSWER));
            router.assert_copies(&third.query(plan), usual);
        });
    }
}
