//! The algorithms that pick one link instead of racing.

use bytemuck::bytes_of;
use libbpf_rs::{MapCore, MapFlags};
use synrace_common::{Algorithm, LinkSet, Odds, PairKey, Rule};

use crate::rig::*;

fn choose_by(router: &Router, algorithm: Algorithm) {
    router.set_rule(Rule {
        algorithm,
        ..via(u8::MAX)
    });
}

fn next_link(router: &Router) -> usize {
    let [link] = router.links_of(&router.new_connection().syn())[..] else {
        panic!("the SYN was copied");
    };
    link
}

fn shares(router: &Router, connections: usize) -> [usize; 3] {
    let mut shares = [0; 3];
    (0..connections).for_each(|_| shares[next_link(router)] += 1);
    shares
}

#[test]
fn failover_takes_the_first_working_link_and_still_tries_the_dead_ones() {
    with_router(3, |router, _| {
        let order = [2, 0, 1, 0, 0, 0, 0, 0];
        router.set_rule(Rule {
            algorithm: Algorithm::FAILOVER,
            order,
            ..via(u8::MAX)
        });
        assert_eq!(router.choices(), (vec![2], vec![2]));
        router.configure(|site| site.healthy = [LinkSet(0b011); 2]);
        assert_eq!(router.choices(), (vec![0, 2], vec![0]));
        router.set_usable(0b010);
        assert_eq!(router.choices(), (vec![1], vec![1]));
    });
}

#[test]
fn round_robin_is_not_put_off_by_udp_or_by_a_repeated_syn() {
    with_router(3, |router, _| {
        choose_by(router, Algorithm::ROUND_ROBIN);
        for turn in 0..7 {
            assert_eq!(router.choices(), (vec![turn % 3], vec![turn % 3]));
        }
        let unanswered = router.new_connection().syn();
        assert_eq!(router.links_of(&unanswered), [1]);
        assert_eq!(router.links_of(&unanswered), [0, 1, 2]);
        assert_eq!(next_link(router), 2);
        router.set_usable(0b101);
        assert_eq!(shares(router, 10), [5, 0, 5]);
    });
}

#[test]
fn weighted_keeps_to_the_weights_even_over_a_few_connections() {
    with_router(3, |router, _| {
        choose_by(router, Algorithm::WEIGHTED);
        router.configure(|site| site.weights[..3].copy_from_slice(&[10_000, 2500, 7500]));
        for (share, wanted) in shares(router, 40).into_iter().zip([20, 5, 15]) {
            assert!(share.abs_diff(wanted) <= 1, "{share} for {wanted}");
        }
    });
}

/// Chance would fail this less than once in 10^20 runs.
#[test]
fn random_and_the_bandits_draw_by_their_odds() {
    with_router(3, |router, plan| {
        let pair = PairKey {
            source: plan.client(1).ip().into(),
            destination: plan.server(1).ip().into(),
        };
        choose_by(router, Algorithm::THOMPSON);
        assert!(!shares(router, 150).contains(&0));
        let odds = Odds {
            links: [0, 900, 100, 0, 0, 0, 0, 5000],
        };
        let map = router.machine.map("odds");
        map.update(bytes_of(&pair), bytes_of(&odds), MapFlags::ANY)
            .unwrap();
        let [never, often, _] = shares(router, 150);
        assert!(never == 0 && often > 75);
        router.set_usable(0b001);
        assert_eq!(next_link(router), 0);
        router.set_usable(0b111);
        choose_by(router, Algorithm::RANDOM);
        assert!(!shares(router, 150).contains(&0));
    });
}
