//! Which messages are raced, and which answer the client sees.

use synrace_common::{EventKind, Learned};

use super::messages::*;
use super::*;

const ALL: &[usize] = &[0, 1, 2];

#[test]
fn the_first_answer_wins_and_tells_nothing_about_health() {
    with_races(|router, plan| {
        let answer = WWW.answer(plan, ANSWER);
        router.assert_copies(&WWW.query(plan), ALL);
        router.assert_delivers(2, &answer);
        assert_eq!([0, 1].map(|link| router.hear(link, &answer)), [LOST, LOST]);
        assert_eq!(router.score(DNS), (1, [0, 0, 1]));
        assert_eq!(
            router.take_news(),
            [2, 0, 1].map(|link| (synrace_common::EventKind::LOOKED_UP, link))
        );
        let hops = router.read::<Learned>("learned").hops.concat();
        assert!(hops.iter().all(|hop| hop.asked_at | hop.heard_at == 0));
    });
}

#[test]
#[rustfmt::skip]
fn only_plain_queries_are_raced() {
    let reverse = "f.".repeat(32) + "ip6.arpa.";
    let longest_label = "x".repeat(63) + ".";
    let too_long_label = "x".repeat(64) + ".";
    let signature = [0, 0, 250, 0, 255, 0, 0, 0, 0, 0, 0];
    let opt_and_signature = [OPT, &signature].concat();
    with_races(|router, plan| {
        for (message, links) in [
            (Dns { counts: [1, 0, 0, 1], records: OPT, ..WWW }, ALL),
            (Dns { flags: 0, name: "", ..WWW }, ALL),
            (Dns { name: &reverse, ..WWW }, ALL),
            (Dns { name: &longest_label, ..WWW }, ALL),
            (Dns { name: &too_long_label, ..WWW }, &[0]),
            (Dns { flags: ANSWER, ..WWW }, &[0]),
            (Dns { flags: 4 << 11, ..WWW }, &[0]),
            (Dns { flags: 5 << 11, ..WWW }, &[0]),
            (Dns { counts: [0; 4], ..WWW }, &[0]),
            (Dns { counts: [2, 0, 0, 0], ..WWW }, &[0]),
            (Dns { counts: [1, 1, 0, 0], ..WWW }, &[0]),
            (Dns { counts: [1, 0, 1, 0], ..WWW }, &[0]),
            (Dns { counts: [1, 0, 0, 1], records: &signature, ..WWW }, &[0]),
            (Dns { counts: [1, 0, 0, 2], records: &opt_and_signature, ..WWW }, &[0]),
            (Dns { counts: [1, 0, 0, 1], records: &opt_and_signature, ..WWW }, &[0]),
            (Dns { records: b"more", ..WWW }, &[0]),
        ] {
            println!("{message:?}");
            start_racing(router);
            router.assert_copies(&message.query(plan), links);
        }
        let whole = Dns { counts: [1, 0, 0, 1], records: OPT, ..WWW };
        for length in 0..whole.bytes().len() {
            router.assert_copies(&whole.query(plan).carrying(&whole.bytes()[..length]), &[0]);
        }
        router.assert_copies(&whole.query(plan).part(Part::First), &[0]);
        router.assert_copies(&whole.query(plan).to(plan.server(1)), &[0]);
    });
}

#[test]
#[rustfmt::skip]
fn an_answer_must_match_its_query() {
    with_races(|router, plan| {
        let answer = WWW.answer(plan, NXDOMAIN);
        router.egress(&WWW.query(plan));
        for stranger in [
            Dns { id: 1, ..WWW }.answer(plan, ANSWER),
            Dns { name: "www.exbmple.", ..WWW }.answer(plan, ANSWER),
            Dns { record_type: 28, ..WWW }.answer(plan, ANSWER),
            WWW.answer(plan, QUERY),
            answer.from(at_port(plan.server(2), 53)),
        ] {
            assert_eq!(router.hear(1, &stranger), Fate::Untouched, "{stranger:?}");
        }
        assert_eq!(router.ingress(1, &answer.to(plan.wan(2))), Fate::Untouched);
        router.assert_delivers(1, &Dns { name: "WWW.Example.", ..WWW }.answer(plan, NXDOMAIN));
        router.assert_delivers(1, &answer);
    });
}

/// Gives `test` a race, each way to refuse it on a link, and what the client would see of that.
fn with_each_refusal(test: impl Fn(&Router, &dyn Fn(usize) -> Fate, Fate) + Sync) {
    with_races(|router, plan| {
        let query = WWW.query(plan);
        let bare = Dns {
            counts: [0; 4],
            ..WWW
        };
        let without_recursion = ANSWER & !0x80;
        for refusal in [
            WWW.answer(plan, REFUSED),
            WWW.answer(plan, SERVFAIL),
            WWW.answer(plan, without_recursion),
            bare.answer(plan, REFUSED),
        ] {
            start_racing(router);
            router.egress(&query);
            let refuse = |link| router.hear(link, &refusal);
            test(router, &refuse, received(&refusal));
        }
        for kept in [8, 100] {
            start_racing(router);
            router.egress(&query);
            let refuse = |link| router.refuse(link, &query, kept);
            test(router, &refuse, received(&unreachable(&query, kept)));
        }
    });
}

#[test]
fn a_refusal_does_not_beat_a_later_answer() {
    with_each_refusal(|router, refuse, _| {
        assert_eq!(refuse(0), HELD);
        router.assert_delivers(1, &WWW.answer(router.plan, ANSWER));
        router.configure(|site| site.refusal_wait_ms = 0);
        assert_eq!([refuse(0), refuse(2)], [LOST, LOST]);
    });
}

#[test]
fn the_last_links_refusal_is_delivered_at_once() {
    with_each_refusal(|router, refuse, delivered| {
        assert_eq!([2, 0, 2].map(refuse), [HELD, HELD, HELD]);
        assert_eq!([refuse(1), refuse(2)], [delivered, LOST]);
        assert_eq!(router.score(DNS), (1, [0; 3]));
        router.assert_copies(&WWW.query(router.plan), ALL);
        router.assert_delivers(2, &WWW.answer(router.plan, ANSWER));
    });
}

#[test]
fn the_held_frame_is_delivered_once_the_wait_is_over() {
    with_each_refusal(|router, refuse, delivered| {
        assert_eq!(refuse(1), HELD);
        let [(event, frame)] = &router.take_records()[..] else {
            panic!("the agent gets one event");
        };
        assert_eq!((event.kind, event.link), (EventKind::DATAGRAM_REFUSED, 1));
        router.configure(|site| site.refusal_wait_ms = 0);
        let fate = router.arrive_frame(Hook::Tc, Side::Wan(1), frame);
        assert_eq!(fate, delivered);
    });
}

#[test]
fn without_the_agent_a_retransmission_brings_the_refusal_through() {
    with_each_refusal(|router, refuse, delivered| {
        router.set_agent(Agent::Dead);
        assert_eq!(refuse(1), HELD);
        router.configure(|site| site.refusal_wait_ms = 0);
        router.assert_copies(&WWW.query(router.plan), ALL);
        assert_eq!(refuse(1), delivered);
        assert_eq!(router.score(DNS).0, 1);
    });
}

#[test]
fn a_sockets_queries_race_apart_and_stay_off_the_fast_path() {
    with_races(|router, plan| {
        let queries = [0, 1, 2].map(|id| Dns { id, ..WWW });
        let notify = Dns {
            flags: 4 << 11,
            ..WWW
        };
        for _ in 0..2 {
            for query in queries {
                router.assert_copies(&query.query(plan), ALL);
            }
            router.assert_copies(&notify.query(plan), &[0]);
            router.assert_delivers(0, &notify.answer(plan, ANSWER));
            for (link, query) in queries.into_iter().enumerate().rev() {
                let answer = query.answer(plan, ANSWER);
                router.assert_delivers(link, &answer);
                router.forward_to_lan(link, &answer);
                assert_eq!(router.hear((link + 1) % 3, &answer), LOST);
            }
            let at_lan = router.arrive(Hook::Tc, Side::Lan, &WWW.query(plan));
            assert_eq!(at_lan, Fate::Untouched);
        }
        assert_eq!(router.score(DNS), (6, [2; 3]));
    });
}

#[test]
fn an_id_that_is_taken_goes_on_one_link_until_it_is_free() {
    with_races(|router, plan| {
        let other = Dns {
            record_type: 28,
            ..WWW
        };
        router.assert_copies(&WWW.query(plan), ALL);
        router.assert_copies(&other.query(plan), &[0]);
        router.assert_delivers(1, &WWW.answer(plan, ANSWER));
        router.assert_delivers(0, &other.answer(plan, ANSWER));
        assert_eq!(router.hear(0, &WWW.answer(plan, ANSWER)), LOST);
        router.age_races(16);
        router.assert_copies(&other.query(plan), ALL);
        router.assert_delivers(2, &other.answer(plan, ANSWER));
    });
}

#[test]
fn a_flow_follows_the_setting_as_it_changes() {
    with_races(|router, plan| {
        let (query, answer) = (WWW.query(plan), WWW.answer(plan, ANSWER));
        let set = |protocols| router.configure(|site| site.raced_protocols = protocols);
        set(0b10);
        router.offload_udp(&query);
        set(0b01);
        router.assert_copies(&query, ALL);
        router.assert_delivers(1, &answer);
        assert_eq!(router.hear(0, &answer), LOST);
        set(0b10);
        router.assert_copies(&query, &[0]);
        router.assert_delivers(0, &answer);
    });
}

#[test]
fn later_fragments_share_the_fate_of_the_first() {
    with_races(|router, plan| {
        let long = Dns {
            name: "a.b.",
            records: &[7; 40],
            ..WWW
        };
        let query = Dns {
            records: &[],
            ..long
        };
        router.egress(&query.query(plan));
        let [first, rest] =
            [Part::First, Part::Rest].map(|part| long.answer(plan, ANSWER).part(part));
        router.assert_delivers(1, &first);
        assert_eq!(router.hear(0, &first), LOST);
        assert_eq!(router.hear(0, &rest), LOST);
        router.assert_delivers(1, &rest);
    });
}

#[test]
fn two_hosts_with_one_port_and_id_get_their_own_answers() {
    with_races(|router, plan| {
        let answer = WWW.answer(plan, ANSWER);
        router.egress(&WWW.query(plan));
        let moved = router.egress(&WWW.query(plan).from(plan.client(2)));
        assert_eq!(moved.links(), ALL);
        let fate = router.ingress(1, &answer.to(at_port(plan.wan(1), moved.wan_port())));
        assert_eq!(fate, received(&answer.to(plan.client(2))));
        router.assert_delivers(2, &answer);
    });
}
