//! At rates where the datapath resets losers itself, each still gets one RST, and the counts are exact.

use std::iter::repeat;
use std::thread::sleep;

use synrace_lab::{
    Agent, Family, Lab, PacketCounter, addresses, ms, retry_missed_deadline, wait_until,
};

use crate::pinned::{block, veth_site};
use crate::support::{NO_AFFINITY, assert_no_syn_retransmitted};
use crate::traffic::sites::start;
use crate::traffic::sockets::open_and_abandon;

const RACES: u64 = 6000;

fn count_at_isps(lab: &Lab, flags: &str) -> [PacketCounter; 2] {
    let selector = format!("iifname customer tcp sport != 9747 tcp flags {flags}");
    [1, 2].map(|wan| lab.wan(wan).isp.count_packets("forward", &selector))
}

fn race_and_count(lab: &Lab, agent: &Agent) {
    let (syns, resets) = (count_at_isps(lab, "syn"), count_at_isps(lab, "rst"));
    let read = |counters: &[PacketCounter; 2]| counters.each_ref().map(PacketCounter::packets);
    for family in Family::BOTH {
        let sources = repeat(addresses::client(family, 1)).zip(10_000..10_000 + RACES as u16 / 2);
        open_and_abandon(lab, sources, &lab.listen(family));
    }
    wait_until("the resets", || read(&resets).iter().sum::<u64>() >= RACES);
    // Time for any timer to send a second RST.
    sleep(ms(1500));
    assert_no_syn_retransmitted(lab.client());
    assert_no_syn_retransmitted(&lab.server);

    let status = agent.status();
    let links = [1, 2].map(|wan| status.link(wan));
    assert_eq!((status.races, read(&syns)), (RACES, [RACES; 2]));
    assert_eq!(links[0].wins + links[1].wins, RACES);
    assert_eq!(read(&resets), links.map(|link| RACES - link.wins));
    assert_eq!(read(&resets), links.map(|link| link.resets_sent));
    assert_eq!(lab.half_open_at_server(), 0);
}

fn each_loser_is_reset_once(fast_path: &str, config: &str) {
    let lab = veth_site().build();
    let agent = start(&lab, fast_path, &format!("{NO_AFFINITY}{config}"));
    race_and_count(&lab, &agent);
    assert!(
        agent
            .status()
            .links
            .iter()
            .all(|link| link.srtt_seconds.is_some())
    );
}

#[test]
fn with_tc() {
    retry_missed_deadline(|| each_loser_is_reset_once("tc", ""));
}

#[test]
fn with_xdp_and_without_netfilter() {
    retry_missed_deadline(|| each_loser_is_reset_once("xdp", "skip_netfilter = true"));
}

#[test]
fn silent_losers_too() {
    retry_missed_deadline(|| {
        let lab = veth_site().build();
        // A short timeout makes the agent walk the table often.
        let agent = start(&lab, "tc", &format!("{NO_AFFINITY}[timeouts]\nudp = 2"));
        // Were the agent's probes lost too, it would soon take the link out of the races.
        block(&lab, 1, "iifname customer tcp sport != 9747");
        race_and_count(&lab, &agent);
    });
}
