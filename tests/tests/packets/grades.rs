//! Where datagrams go by what the agent has measured. In the lab, a busy machine is measured too.

use synrace_common::{Affinity, Grades, LinkSet, Rule};

use crate::rig::*;

/// Publishes the delay of each link in milliseconds, and the set of poor links.
fn grade(router: &Router, delays: [u32; 2], poor: u8) {
    let mut grades = Grades {
        measured: [LinkSet(0b11); 2],
        poor: [LinkSet(poor); 2],
        ..Grades::default()
    };
    for uplinks in &mut grades.uplinks {
        for (grade, delay) in uplinks.iter_mut().zip(delays) {
            grade.delay_us = delay * 1000;
        }
    }
    router.write("grades", &grades);
}

#[test]
fn the_best_route_keeps_a_call_until_it_is_10_ms_and_a_quarter_slower() {
    with_router(2, |router, _| {
        for (delays, link) in [
            ([20, 10], 0),
            ([21, 10], 1),
            ([125, 100], 0),
            ([126, 100], 1),
        ] {
            grade(router, delays, 0);
            assert_eq!(router.choices().1, [link], "{delays:?}");
        }
    });
}

#[test]
fn a_call_follows_its_pair_to_a_worse_link_only_for_a_minute_and_never_to_a_poor_one() {
    for (delays, poor, seconds, link) in [
        ([10, 15], 0b00, 120, 1),
        ([10, 60], 0b00, 0, 1),
        ([10, 60], 0b00, 120, 0),
        ([10, 60], 0b10, 0, 0),
    ] {
        with_router(2, |router, _| {
            router.set_rule(Rule {
                affinity: Affinity::SOFT,
                ..via(u8::MAX)
            });
            router.win(1, router.new_connection());
            router.let_pass(seconds);
            grade(router, delays, poor);
            let case = format!("{delays:?} ms, poor {poor:b}, {seconds} s later");
            assert_eq!(router.choices().1, [link], "{case}");
        });
    }
}

#[test]
fn a_call_from_a_prefix_takes_its_link_only_while_that_is_among_the_best() {
    with_router(2, |router, plan| {
        router.delegate_prefix(1);
        for (host, delays, link) in [(1, [10, 15], 1), (2, [10, 60], 0)] {
            grade(router, delays, 0);
            let call = udp(plan.public_client(host), plan.server(1));
            assert_eq!(router.links_of(&call), [link], "{delays:?}");
        }
    });
}
