//! A fixed handicap. The emulator never lets a slow link overtake a fast one, so a single win of the
//! slow link shows a head start, and a stall of the machine costs only another try.

use std::time::Instant;

use synrace_lab::{Family, Link, Site, ms, retry_missed_deadline, wait_until};

use crate::support::*;

fn handicapped() -> String {
    format!("affinity = 'flow'\n{}", wans(["", "handicap_ms = 300"]))
}

#[test]
fn the_slower_link_wins_and_the_held_one_is_timed_and_reset() {
    retry_missed_deadline(|| {
        for fast in [Link::tap(FAST), Link::tun(FAST)] {
            let lab = Site::with_links([Link::tap(SLOW), fast])
                .usual_firewall()
                .build();
            let agent = lab.start_agent_with_config(&handicapped());
            for family in Family::BOTH {
                wait_until("a win of the slow link", || {
                    lab.download(family, 1000).wan == 1
                });
            }
            assert_no_half_open(&lab);
            let status = agent.status();
            assert!(status.link(2).resets_sent >= 2 && status.drops["head_start"] >= 2);
            assert!(status.link(2).min_rtt_seconds < status.link(1).min_rtt_seconds);
            assert_eq!(status.link(2).state, "up");
        }
    });
}

#[test]
fn a_held_answer_wins_after_its_handicap_and_without_a_second_syn() {
    retry_missed_deadline(|| {
        for fast in [Link::veth(), Link::tun(FAST)] {
            let lab = Site::with_links([Link::tap(SLOW), fast])
                .usual_firewall()
                .build();
            let _agent = lab.start_agent_with_config(&handicapped());
            lab.wan(1).cut();
            for family in Family::BOTH {
                let (started, connection) = (Instant::now(), lab.connect(family));
                assert!(connection.wan == 2 && started.elapsed() >= ms(300));
                connection.exchange(50_000);
            }
            assert_no_syn_retransmitted(lab.client());
        }
    });
}

#[test]
fn without_the_agent_the_first_answer_wins() {
    let lab = slow_and_fast().build();
    let mut agent = lab.start_agent_with_config(&handicapped());
    wait_until("a win of the slow link", || {
        lab.connect(Family::V4).wan == 1
    });
    agent.kill();
    wait_until("a win of the fast link", || {
        lab.connect(Family::V4).wan == 2
    });
    assert_eq!(next_links(&lab, Family::V6, 3), [2; 3]);
}
