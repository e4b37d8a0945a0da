//! The election, and what becomes of the other SYN-ACKs.

use synrace_common::{EventKind, EventRecord, FlowState, LinkSet};

use crate::rig::*;

fn reset_on(link: usize, tcp: &Connection, plan: Plan) -> Fate {
    answered("lost_race", &tcp.up(RST).from(plan.wan(link)))
}

#[test]
fn the_first_answer_wins_and_the_agent_hears_of_each() {
    for (links, winner) in [(1, 0), (2, 0), (2, 1), (8, 3), (8, 7)] {
        with_router(links, |router, plan| {
            let tcp = router.win(winner, plan.connection());
            let losers = (0..links).filter(|&link| link != winner);
            for link in losers.clone() {
                let fate = router.ingress(link, &tcp.syn_ack().to(plan.wan(link)));
                assert_eq!(fate, Fate::Dropped("lost_race"));
            }
            let records = router.take_records();
            assert_eq!(records.len(), links);
            for ((event, _), link) in records.iter().zip([winner].into_iter().chain(losers)) {
                let expected = EventRecord {
                    key: tcp.key(),
                    lan_address: tcp.client.ip().into(),
                    lan_port: tcp.client.port(),
                    client_isn: tcp.isn,
                    rtt_us: event.rtt_us.max(1),
                    kind: if link == winner {
                        EventKind::WON
                    } else {
                        EventKind::LOST
                    },
                    link: link as u8,
                    entrants: LinkSet(u8::MAX >> (8 - links)),
                    at_us: event.at_us,
                    choices: LinkSet::ALL,
                    favourite: LinkSet(u8::MAX >> (8 - links)),
                    answered: event.answered | LinkSet::of(link) | LinkSet::of(winner),
                    client_ack: router.flow(tcp.key()).unwrap().client_ack,
                    server_ack: tcp.isn,
                    client_seq: tcp.isn,
                    ttl: tcp.syn_ack().ttl,
                    ..EventRecord::default()
                };
                assert_eq!(*event, expected);
            }
            assert_eq!(router.counters().wins[winner], u64::from(links > 1));
            assert_eq!(router.flow(tcp.key()).unwrap().state, FlowState::OPENING);
            router.assert_sends(&tcp, ACK);
            router.assert_receives(&tcp, ACK);
            assert_eq!(
                router.flow(tcp.key()).unwrap().state,
                FlowState::ESTABLISHED
            );
        });
    }
}

#[test]
fn without_the_agent_the_datapath_resets_losers() {
    for agent in [Agent::NeverStarted, Agent::Dead] {
        with_router(2, |router, plan| {
            router.set_agent(agent);
            let tcp = router.win(0, plan.connection());
            let late = tcp
                .syn_ack()
                .with_options(&mss_option(1400))
                .carrying(b"odd");
            assert_eq!(
                router.ingress(1, &late.to(plan.wan(1))),
                reset_on(1, &tcp, plan)
            );
            assert_eq!(router.counters().resets_sent[..2], [0, 1]);
            assert_eq!(router.take_news(), []);
        });
    }
}

#[test]
fn with_the_ring_full_the_datapath_resets_losers() {
    with_router(2, |router, plan| {
        let is_full = (0..2000).any(|n| {
            router.win(0, plan.nth_connection(n));
            router.counters().events_lost > 0
        });
        assert!(is_full);
        let tcp = router.win(0, plan.connection());
        assert_eq!(
            router.ingress(1, &tcp.syn_ack().to(plan.wan(1))),
            reset_on(1, &tcp, plan)
        );
    });
}

#[test]
fn a_repeated_answer_is_delivered_for_the_winner_and_reset_for_a_loser() {
    with_router(2, |router, plan| {
        let tcp = router.win(1, plan.connection());
        let loser = tcp.syn_ack().to(plan.wan(0));
        assert_eq!(router.ingress(0, &loser), Fate::Dropped("lost_race"));
        assert_eq!(router.ingress(0, &loser), reset_on(0, &tcp, plan));
        assert_eq!(
            router.answer(&tcp, &tcp.syn_ack()),
            received(&tcp.syn_ack())
        );
        assert_eq!(
            router.take_news(),
            [(EventKind::WON, 1), (EventKind::LOST, 0)]
        );
        assert_eq!(router.flows().len(), 1);
    });
}

#[test]
fn a_loser_is_recognised_after_the_flow_has_left_the_queue_or_has_ended() {
    with_router(3, |router, plan| {
        let tcp = router.establish(0, plan.connection());
        router.turn_queue_over();
        let late = tcp.syn_ack().to(plan.wan(1));
        assert_eq!(router.ingress(1, &late), Fate::Dropped("lost_race"));
        assert_eq!(router.take_news().last(), Some(&(EventKind::LOST, 1)));

        router.start_afresh();
        let tcp = router.establish(0, plan.connection());
        router.assert_sends(&tcp, RST);
        assert_eq!(
            router.ingress(2, &tcp.syn_ack().to(plan.wan(2))),
            Fate::Dropped("lost_race")
        );
        assert_eq!(router.take_news().last(), Some(&(EventKind::LOST, 2)));
    });
}

#[test]
fn an_answer_to_another_syn_changes_nothing() {
    with_router(3, |router, plan| {
        router.set_usable(0b011);
        let tcp = plan.connection();
        router.egress(&tcp.syn());
        let before = router.flow(tcp.key());
        let answer = tcp.syn_ack().to(plan.wan(1));
        let wrong_number = Fate::Dropped("bad_sequence");
        for (link, packet, fate) in [
            (1, answer.shifted(0, -1), &wrong_number),
            (1, answer.shifted(0, 1), &wrong_number),
            (1, answer.shifted(0, i32::MIN), &wrong_number),
            (1, answer.from(plan.server(2)), &Fate::Untouched),
            (0, answer.clone(), &Fate::Untouched),
            (2, answer.to(plan.wan(2)), &Fate::Untouched),
        ] {
            assert_eq!(&router.ingress(link, &packet), fate, "{packet:?}");
            assert_eq!(router.flow(tcp.key()), before);
        }
        assert_eq!(router.ingress(1, &answer), received(&tcp.syn_ack()));
        assert_eq!(router.ingress(1, &answer.shifted(0, 1)), wrong_number);
    });
}

#[test]
fn an_answer_may_acknowledge_the_syns_data_but_no_more() {
    with_router(2, |router, plan| {
        for (acknowledged, is_valid) in [(0, true), (5, true), (6, false)] {
            let tcp = plan.nth_connection(acknowledged as u32);
            router.egress(&tcp.syn().carrying(b"GET /"));
            let answer = tcp.syn_ack().shifted(0, acknowledged);
            let fate = if is_valid {
                received(&answer)
            } else {
                Fate::Dropped("bad_sequence")
            };
            assert_eq!(router.answer(&tcp, &answer), fate);
        }
    });
}

#[test]
fn the_winners_mss_is_cut_to_fit_our_routes() {
    with_router(2, |router, plan| {
        router.configure(|site| site.route_mtu = [1400; 2]);
        let fits = plan.pick(1360, 1340);
        for (nops, offered, expected) in [(0, 1460, fits), (1, 1460, fits), (2, 1200, 1200)] {
            let tcp = plan.nth_connection(nops as u32);
            let answer = |mss| {
                tcp.syn_ack()
                    .with_options(&[vec![1; nops], mss_option(mss)].concat())
            };
            router.egress(&tcp.syn());
            assert_eq!(
                router.answer(&tcp, &answer(offered)),
                received(&answer(expected))
            );
        }
    });
}

#[test]
fn a_retransmitted_syn_gives_no_rtt_sample() {
    with_router(2, |router, plan| {
        let tcp = plan.connection();
        assert_eq!(router.egress(&tcp.syn()), router.egress(&tcp.syn()));
        for link in 0..2 {
            router.ingress(link, &tcp.syn_ack().to(plan.wan(link)));
        }
        let samples: Vec<_> = router
            .take_records()
            .iter()
            .map(|(event, _)| event.rtt_us)
            .collect();
        assert_eq!(samples, [0, 0]);
        assert_eq!(router.counters().races, 1);
    });
}

/// What a server that remembers an earlier connection answers a SYN with, and the RST for that.
fn stale_ack(tcp: &Connection) -> [Packet; 2] {
    [tcp.down(ACK).shifted(0, 5000), tcp.up(RST).shifted(5000, 0)]
}

#[test]
fn a_stale_socket_on_one_link_is_reset_while_another_link_wins() {
    with_router(2, |router, plan| {
        let tcp = plan.connection();
        let [stale, reset] = stale_ack(&tcp);
        router.egress(&tcp.syn());
        assert_eq!(
            router.answer(&tcp, &tcp.down(ACK)),
            Fate::Dropped("undecided")
        );
        assert_eq!(
            router.answer(&tcp, &stale),
            answered("undecided", &reset.from(tcp.wan))
        );
        assert_eq!(
            router.ingress(1, &tcp.syn_ack().to(plan.wan(1))),
            received(&tcp.syn_ack())
        );
    });
}

#[test]
fn with_a_stale_socket_on_every_working_link_the_client_hears_of_the_last() {
    with_router(4, |router, plan| {
        let tcp = plan.connection();
        let [stale, reset] = stale_ack(&tcp);
        let copies = router.egress(&tcp.syn());
        router.configure(|site| site.healthy = [LinkSet(0b0111); 2]);
        for link in [2, 0, 2] {
            let fate = router.ingress(link, &stale.to(plan.wan(link)));
            assert_eq!(fate, answered("undecided", &reset.from(plan.wan(link))));
        }
        assert_eq!(router.ingress(1, &stale.to(plan.wan(1))), received(&stale));
        assert_eq!(
            router.egress(&reset),
            sent_on(0..4, |link| reset.from(plan.wan(link)))
        );
        assert_eq!(router.egress(&tcp.syn()), copies);
        router.establish(2, tcp);
    });
}

#[test]
fn any_stale_ack_reaches_the_client_once_the_race_has_stalled() {
    with_router(2, |router, plan| {
        let tcp = plan.connection();
        let [stale, _] = stale_ack(&tcp);
        router.egress(&tcp.syn());
        router.egress(&tcp.syn());
        assert_eq!(router.answer(&tcp, &stale), received(&stale));
    });
}

#[test]
fn an_unanswered_race_expires() {
    with_router(2, |router, plan| {
        let tcp = plan.connection();
        router.egress(&tcp.syn());
        router.let_pass(TIMEOUTS.tcp_transitory + 1);
        assert_eq!(router.answer(&tcp, &tcp.syn_ack()), Fate::Untouched);
    });
}
