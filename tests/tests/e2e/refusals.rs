//! A refusal reaches the client only when no link has a better answer.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use synrace_lab::{Family, Lab, Link, Site, addresses, ms, retry_missed_deadline};

use crate::support::{FAST, SLOW, assert_no_syn_retransmitted, slow_and_fast};

const CLOSED_PORT: u16 = 81;

/// How long the refusal took. Having needed no second SYN puts that under a second.
#[track_caller]
fn time_refusal(lab: &Lab, family: Family) -> Duration {
    let started = Instant::now();
    let outcome = lab
        .client()
        .dial(0, SocketAddr::new(addresses::server(family), CLOSED_PORT));
    let taken = started.elapsed();
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert_no_syn_retransmitted(lab.client());
    taken
}

fn refuse_at_isp(lab: &Lab, wan: u8, answer: &str) {
    lab.wan(wan).isp.nft(&format!(
        "table inet refuse {{
            chain forward {{ type filter hook forward priority filter; meta l4proto tcp reject with {answer}; }}
        }}"
    ));
}

#[test]
fn a_quick_refusal_does_not_beat_a_slow_syn_ack() {
    retry_missed_deadline(|| {
        for answer in [
            "tcp reset",
            "icmpx port-unreachable",
            "icmpx admin-prohibited",
        ] {
            let lab = slow_and_fast().build();
            refuse_at_isp(&lab, 2, answer);
            // A stall of the machine could use up the default wait.
            let _agent = lab.start_agent_with_config("refusal_wait_ms = 2000");
            let connections = Family::BOTH.map(|family| lab.connect(family));
            // After the wait, the held refusal must not surface.
            sleep(ms(2000));
            for connection in connections {
                assert_eq!(connection.wan, 1, "{answer}");
                connection.exchange(100_000);
                connection.close();
            }
            assert_no_syn_retransmitted(lab.client());
        }
    });
}

#[test]
fn a_port_closed_on_all_links_is_refused_without_the_wait() {
    retry_missed_deadline(|| {
        let lab = slow_and_fast().build();
        // Were the wait served, the client would retransmit first.
        let mut agent = lab.start_agent_with_config("refusal_wait_ms = 2000");
        for family in Family::BOTH {
            assert!(time_refusal(&lab, family) >= SLOW);
        }
        agent.kill();
        for family in Family::BOTH {
            assert!(time_refusal(&lab, family) >= SLOW);
        }
    });
}

#[test]
fn a_closed_port_is_refused_after_the_wait_when_the_other_link_is_dead() {
    retry_missed_deadline(|| {
        for refusing_link in [Link::tap(FAST), Link::tun(FAST)] {
            let lab = Site::with_links([Link::tap(FAST), refusing_link])
                .usual_firewall()
                .build();
            let _agent = lab.start_agent("");
            lab.wan(1).cut();
            for family in Family::BOTH {
                assert!(time_refusal(&lab, family) >= ms(250));
            }
        }
    });
}

#[test]
fn a_held_icmp_refusal_arrives_after_the_configured_wait() {
    retry_missed_deadline(|| {
        let lab = slow_and_fast().build();
        refuse_at_isp(&lab, 2, "icmpx port-unreachable");
        let _agent = lab.start_agent_with_config("refusal_wait_ms = 400");
        lab.wan(1).cut();
        for family in Family::BOTH {
            assert!(time_refusal(&lab, family) >= ms(400));
        }
    });
}
