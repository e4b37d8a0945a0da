//! How a TCP flow ends.

use synrace_common::{EventKind, FlowState, MAX_FLOW_UPDATES};

use crate::rig::*;

#[test]
fn two_fins_end_a_flow_and_the_last_ack_still_passes() {
    for client_closes_first in [true, false] {
        with_router(2, |router, plan| {
            let tcp = router.establish(1, plan.connection());
            let pass = |from_client, flags| match from_client {
                true => router.assert_sends(&tcp, flags),
                false => router.assert_receives(&tcp, flags),
            };
            pass(client_closes_first, FIN | ACK);
            pass(client_closes_first, FIN | ACK);
            pass(!client_closes_first, ACK);
            assert_eq!(router.flow(tcp.key()).unwrap().state, FlowState::CLOSING);
            pass(!client_closes_first, FIN | ACK);
            pass(client_closes_first, ACK);
            assert_eq!(router.flow_count(), 0);
            router.let_pass(61);
            assert_eq!(router.answer(&tcp, &tcp.down(ACK)), Fate::Untouched);
        });
    }
}

#[test]
fn a_reset_from_either_side_ends_a_flow() {
    with_router(2, |router, plan| {
        router.assert_sends(&router.establish(1, plan.nth_connection(0)), RST);
        router.assert_receives(&router.establish(1, plan.nth_connection(1)), RST);
        router.assert_sends(&router.win(1, plan.nth_connection(2)), RST);
        router.assert_receives(&router.win(1, plan.nth_connection(3)), RST);
        assert_eq!(router.flow_count(), 0);
        assert_eq!(
            router.take_news(),
            [[(EventKind::WON, 1), (EventKind::FINISHED, 1)]; 4].concat()
        );
    });
}

#[test]
fn a_reset_out_of_sequence_or_on_another_link_changes_nothing() {
    with_router(2, |router, plan| {
        let tcp = router.establish(1, plan.connection());
        let before = router.flow(tcp.key());
        let refused = Fate::Dropped("bad_sequence");
        for distance in [1 << 20, -(1 << 20), i32::MIN] {
            assert_eq!(router.egress(&tcp.up(RST).shifted(distance, 0)), refused);
            assert_eq!(
                router.answer(&tcp, &tcp.down(RST).shifted(distance, 0)),
                refused
            );
        }
        assert_eq!(router.flow(tcp.key()), before);
        assert_eq!(
            router.ingress(0, &tcp.refusal().to(plan.wan(0))),
            Fate::Dropped("lost_race")
        );
        assert_eq!(router.flow_count(), 1);
    });
}

#[test]
fn a_fin_out_of_sequence_does_not_count() {
    with_router(2, |router, plan| {
        let tcp = router.establish(1, plan.connection());
        let forged = tcp.down(FIN | ACK).shifted(1 << 30, 0);
        router.assert_sends(&tcp, FIN | ACK);
        assert_eq!(router.answer(&tcp, &forged), received(&forged));
        assert_eq!(router.flow_count(), 1);
    });
}

#[test]
fn the_window_for_resets_follows_the_client_on_every_path() {
    const FAR: i32 = 100_000_000;
    for hook in [None, Some(Hook::Tc), Some(Hook::Xdp)] {
        with_router(2, |router, plan| {
            let tcp = router.offload(1, plan.connection());
            let ack = tcp.up(ACK).shifted(0, FAR);
            let fate = match hook {
                Some(hook) => router.arrive(hook, Side::Lan, &ack),
                None => router.egress(&ack),
            };
            assert_eq!(fate.links(), [1]);
            assert_eq!(
                router.answer(&tcp, &tcp.down(RST)),
                Fate::Dropped("bad_sequence")
            );
            let reset = tcp.down(RST).shifted(FAR, 0);
            assert_eq!(router.answer(&tcp, &reset), received(&reset));
            assert_eq!(router.flow_count(), 0);
        });
    }
}

#[test]
fn an_expired_flows_client_is_reset_and_nothing_leaves() {
    with_router(2, |router, plan| {
        let tcp = router.establish(1, plan.connection());
        router.update_flows(&[router.expiry_of(&tcp)]);
        assert_eq!(router.flow_count(), 0);
        let data = tcp.up(ACK).carrying(b"anyone there?");
        assert_eq!(router.egress(&data), answered("no_flow", &tcp.down(RST)));
        assert_eq!(router.egress(&tcp.up(RST | ACK)), Fate::Dropped("no_flow"));
        assert_eq!(router.answer(&tcp, &tcp.down(ACK)), Fate::Untouched);
    });
}

#[test]
fn a_flow_that_spoke_since_the_agent_looked_does_not_expire() {
    with_router(2, |router, plan| {
        let tcp = router.establish(1, plan.connection());
        router.let_pass(TIMEOUTS.tcp_established);
        let order = router.expiry_of(&tcp);
        router.assert_receives(&tcp, ACK);
        router.update_flows(&[order]);
        assert_eq!(router.flow_count(), 1);
    });
}

#[test]
fn one_call_takes_a_full_batch_of_orders_and_repeating_it_is_harmless() {
    with_router(1, |router, plan| {
        let open = |n| router.expiry_of(&router.establish(0, plan.nth_connection(n)));
        let updates: Vec<_> = (0..=MAX_FLOW_UPDATES as u32).map(open).collect();
        for _ in 0..2 {
            router.update_flows(&updates);
            assert_eq!(router.flow_count(), 1);
        }
    });
}

#[test]
fn a_new_link_address_resets_that_links_flows_only() {
    with_router(2, |router, plan| {
        let [kept, lost] =
            [0, 1].map(|link| router.establish(link, plan.nth_connection(link as u32)));
        router.renumber(1);
        for _ in 0..2 {
            assert_eq!(
                router.egress(&lost.up(ACK)),
                answered("link_down", &lost.down(RST))
            );
        }
        router.assert_sends(&kept, ACK);
        assert_eq!(router.flow_count(), 1);
    });
}

#[test]
fn a_flow_waits_out_a_link_that_is_briefly_down() {
    with_router(2, |router, plan| {
        let tcp = router.establish(1, plan.connection());
        router.set_usable(0b01);
        assert_eq!(router.egress(&tcp.up(ACK)), Fate::Dropped("link_down"));
        router.set_usable(0b11);
        router.assert_sends(&tcp, ACK);
    });
}
