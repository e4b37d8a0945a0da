//! Each loser gets exactly one RST, and its answer is timed.

use std::thread::sleep;

use synrace_lab::{
    Capture, Family, Lab, Link, Packet, Site, ms, retry_missed_deadline, wait_for, wait_until,
};

use crate::support::{FAST, SLOW, assert_no_half_open};

const RACES: usize = 6;

/// Small pages of one size, from a link that is a hop shorter, can make the agent suspect a portal
/// and ask the other link.
fn race(lab: &Lab, winner: u8) {
    for (number, family) in (1..).zip(Family::BOTH.into_iter().cycle().take(RACES)) {
        assert_eq!(lab.download(family, number * 3000).wan, winner);
    }
}

fn each_loser_gets_one_reset(cancel: &str) {
    let lab = Site::with_links([Link::tap(SLOW), Link::tap(FAST), Link::tun(SLOW)])
        .usual_firewall()
        .build();
    lab.retransmit_only_what_is_lost();
    let agent = lab.start_agent_with_config(&format!("cancel = \"{cancel}\""));
    let mut captures: Vec<_> = lab.wans.iter().map(|wan| wan.capture()).collect();
    let mut at_client = Capture::start(lab.client(), "eth0");

    race(&lab, 2);
    assert_no_half_open(&lab);
    // Time for any timer to send a second RST.
    sleep(ms(1500));

    let status = agent.status();
    assert_eq!(status.cancel, cancel);
    for ((number, capture), expected) in (1..).zip(&mut captures).zip([RACES, 0, RACES]) {
        assert_eq!(capture.count(Packet::is_reset), expected, "wan{number}");
        assert_eq!(
            status.link(number).resets_sent,
            expected as u64,
            "wan{number}"
        );
    }
    assert_eq!(
        (
            at_client.count(Packet::is_syn_ack),
            at_client.count(Packet::is_reset)
        ),
        (RACES, 0)
    );
}

#[test]
fn timed_cancel_sends_each_loser_one_reset() {
    retry_missed_deadline(|| each_loser_gets_one_reset("timed"));
}

#[test]
fn immediate_cancel_sends_each_loser_one_reset() {
    retry_missed_deadline(|| each_loser_gets_one_reset("immediate"));
}

#[test]
fn timed_cancel_measures_a_loser_behind_a_nat_modem() {
    retry_missed_deadline(|| {
        let lab = Site::with_links([Link::tap(SLOW).behind_nat_modem(), Link::tap(FAST)]).build();
        let agent = lab.start_agent("");
        let mut at_modem = Capture::start(lab.wan(1).modem.as_ref().unwrap(), "customer");

        race(&lab, 2);
        // The delay lies beyond the modem, so a ping to that says nothing of the last SYN.
        wait_until("the last answer", || {
            at_modem.count(Packet::is_syn_ack) >= RACES
        });
        assert_no_half_open(&lab);

        assert_eq!(
            (
                at_modem.count(Packet::is_syn_ack),
                at_modem.count(Packet::is_reset)
            ),
            (RACES, RACES)
        );
        let srtt = wait_for("the loser's SRTT", || agent.status().link(1).srtt_seconds);
        assert!(srtt >= SLOW.as_secs_f64(), "{srtt}");
    });
}

#[test]
fn immediate_cancel_does_not_wait_for_the_loser() {
    let lab = Site::with_links([Link::tap(ms(60_000)).behind_nat_modem(), Link::tap(FAST)]).build();
    let _agent = lab.start_agent_with_config("cancel = \"immediate\"");
    let mut at_modem = Capture::start(lab.wan(1).modem.as_ref().unwrap(), "customer");
    // Timed cancel would hold this RST for longer than a download on the fast link takes.
    wait_until("an RST before the download is over", || {
        let before = at_modem.count(Packet::is_reset);
        lab.download(Family::V4, 1000);
        at_modem.count(Packet::is_reset) > before
            && at_modem.count(Packet::is_reset) == at_modem.count(Packet::is_syn)
    });
    assert_eq!(at_modem.count(Packet::is_syn_ack), 0);
}

#[test]
fn a_silent_loser_is_reset_all_the_same() {
    let lab = Site::with_links([Link::tap(SLOW), Link::tap(FAST)]).build();
    lab.wan(1).isp.nft(
        "table inet mute {
            chain forward { type filter hook forward priority filter; iifname transit drop; }
        }",
    );
    let _agent = lab.start_agent("");
    let mut capture = lab.wan(1).capture();

    race(&lab, 2);

    wait_until("the resets", || capture.count(Packet::is_reset) >= RACES);
    wait_until("no half-open connection", || lab.half_open_at_server() == 0);
    assert_eq!(capture.count(Packet::is_reset), RACES);
}
