//! A SYN-ACK that has to wait for a better-placed link.

use synrace_common::{Affinity, Algorithm, EventKind, Forecast, LinkSet, Rule};

use crate::rig::*;

const HELD: Fate = Fate::Dropped("head_start");

/// Gives `test` a race in which link 0 has a handicap, and a way to answer on a link.
fn with_handicap(test: impl Fn(&Router, Connection, &dyn Fn(usize) -> Fate) + Sync) {
    with_router(2, |router, plan| {
        router.configure(|site| site.less_handicapped[0] = LinkSet(0b10));
        let tcp = plan.connection();
        router.egress(&tcp.syn());
        test(router, tcp, &|link| {
            router.ingress(link, &tcp.syn_ack().to(plan.wan(link)))
        });
    });
}

#[test]
fn the_held_frame_wins_when_it_is_replayed_and_is_timed_only_once() {
    with_handicap(|router, tcp, answer_on| {
        assert_eq!(answer_on(0), HELD);
        let [(held, frame)] = &router.take_records()[..] else {
            panic!("the agent gets one event");
        };
        assert!(held.kind == EventKind::HELD && held.rtt_us > 0);
        assert_eq!(
            router.arrive_frame(Hook::Tc, Side::Wan(0), frame),
            received(&tcp.syn_ack())
        );
        let (won, _) = router.take_records()[0];
        assert_eq!((won.kind, won.rtt_us), (EventKind::WON, 0));
        assert_eq!(answer_on(1), Fate::Dropped("lost_race"));
    });
}

#[test]
fn the_better_placed_link_wins_at_once() {
    with_handicap(|router, tcp, answer_on| {
        assert_eq!(answer_on(0), HELD);
        assert_eq!(answer_on(1), received(&tcp.syn_ack()));
        assert_eq!(router.take_records()[1].0.answered, LinkSet(0b11));
        assert!(matches!(answer_on(0), Fate::Answered("lost_race", _)));
    });
}

#[test]
fn nothing_waits_for_a_dead_link_a_refusal_or_an_absent_agent() {
    let reasons: [fn(&Router, Connection); 3] = [
        |router, _| router.configure(|site| site.healthy = [LinkSet(0b01); 2]),
        |router, tcp| drop(router.ingress(1, &tcp.refusal().to(router.plan.wan(1)))),
        |router, _| router.set_agent(Agent::Dead),
    ];
    for reason in reasons {
        with_handicap(|router, tcp, answer_on| {
            reason(router, tcp);
            assert_eq!(answer_on(0), received(&tcp.syn_ack()));
        });
    }
}

#[test]
fn a_refusal_does_not_beat_an_answer_that_is_being_held() {
    with_handicap(|router, tcp, answer_on| {
        router.configure(|site| site.refusal_wait_ms = 0);
        assert_eq!(answer_on(0), HELD);
        let refusal = tcp.refusal().to(router.plan.wan(1));
        assert_eq!(router.ingress(1, &refusal), Fate::Dropped("lost_race"));
        assert_eq!(answer_on(0), received(&tcp.syn_ack()));
    });
}

#[test]
fn adaptive_holds_an_answer_only_while_its_forecast_lets_another_link_win() {
    // A flow takes 2 round trips. Its bytes take 40 s more on link 0, unless a case says otherwise.
    type Edit = fn(&mut Forecast);
    let cases: [(Edit, [bool; 2]); 5] = [
        (|_| (), [true, false]),
        (|all| all.usual.least_rtt_us[1] = 30_000_000, [false, false]),
        (|all| all.handicap_us[1] = 30_000_000, [false, true]),
        (|all| all.usual.trial = LinkSet::of(0), [false, true]),
        (
            |all| {
                let busy = &mut all.lanes[0][1];
                (busy.flows, busy.bytes, busy.byte_time) = (2 * 16, u32::MAX, 400_000);
            },
            [false, true],
        ),
    ];
    for (edit, held) in cases {
        with_router(2, |router, plan| {
            let mut forecast = Forecast::default();
            (forecast.usual.bytes[0], forecast.usual.rounds) = (100_000_000, 2 * 16);
            forecast.lanes[0][0].cost = 400_000;
            edit(&mut forecast);
            router.write("forecast", &forecast);
            router.set_rule(Rule {
                algorithm: Algorithm::ADAPTIVE,
                affinity: Affinity::BY_FLOW,
                ..via(u8::MAX)
            });
            let is_held = |link| {
                let tcp = router.new_connection();
                let wan = at_port(plan.wan(link), router.egress(&tcp.syn()).wan_port());
                router.ingress(link, &tcp.syn_ack().to(wan)) == HELD
            };
            assert_eq!([0, 1].map(is_held), held);
        });
    }
}

#[test]
fn soft_affinity_holds_strangers() {
    for (algorithm, affinity, held) in [
        (Algorithm::RACE, Affinity::BY_FLOW, [false, false]),
        (Algorithm::RACE, Affinity::SOFT, [true, false]),
        (Algorithm::ADAPTIVE, Affinity::BY_FLOW, [false, false]),
    ] {
        with_router(2, |router, plan| {
            router.set_rule(Rule {
                affinity,
                ..via(u8::MAX)
            });
            router.win(1, router.new_connection());
            router.set_rule(Rule {
                algorithm,
                affinity,
                ..via(u8::MAX)
            });
            let is_held = |link| {
                let tcp = router.new_connection();
                let wan = at_port(plan.wan(link), router.egress(&tcp.syn()).wan_port());
                router.ingress(link, &tcp.syn_ack().to(wan)) == HELD
            };
            assert_eq!([0, 1].map(is_held), held);
        });
    }
}
