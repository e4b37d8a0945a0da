//! Which links the rules and the links' health leave to a new flow.

use synrace_common::{LinkSet, Rule};

use crate::rig::*;

#[test]
fn the_fallback_decides_when_a_rules_link_is_dead_or_down() {
    with_router(3, |router, _| {
        for (falls_back, usable, healthy, expected) in [
            (1, 0b111, 0b011, (vec![0, 1, 2], vec![0])),
            (1, 0b011, 0b011, (vec![0, 1], vec![0])),
            (0, 0b111, 0b011, (vec![2], vec![2])),
            (0, 0b011, 0b011, (vec![], vec![])),
        ] {
            router.set_rule(Rule {
                falls_back,
                ..via(0b100)
            });
            router.configure(|site| {
                (site.usable, site.healthy) = ([LinkSet(usable); 2], [LinkSet(healthy); 2])
            });
            assert_eq!(router.choices(), expected);
        }
    });
}

#[test]
fn a_draining_link_is_used_only_by_a_rule_that_allows_no_other() {
    with_router(2, |router, _| {
        router.configure(|site| site.shunned = [LinkSet(0b01); 2]);
        assert_eq!(router.choices(), (vec![1], vec![1]));
        router.set_rule(via(0b01));
        assert_eq!(router.choices(), (vec![1], vec![1]));
        router.set_rule(Rule {
            falls_back: 0,
            ..via(0b01)
        });
        assert_eq!(router.choices(), (vec![0], vec![0]));
    });
}

#[test]
fn a_benched_link_races_again_when_it_is_the_last_or_the_agent_is_gone() {
    with_router(2, |router, _| {
        router.configure(|site| site.benched = [LinkSet(0b01); 2]);
        assert_eq!(router.choices().0, [1]);
        router.set_agent(Agent::Dead);
        assert_eq!(router.choices().0, [0, 1]);
        router.set_agent(Agent::Present);
        router.set_usable(0b01);
        assert_eq!(router.choices().0, [0]);
    });
}
