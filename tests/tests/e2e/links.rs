//! Any number and kind of links.

use synrace_lab::{Agent, Family, Link, Packet, Site, ms, retry_missed_deadline};

use crate::support::{FAST, NO_AFFINITY, SLOW, assert_no_half_open, favour, slow_and_fast};

#[test]
fn one_link_is_plain_nat() {
    let lab = Site::with_links([Link::tap(FAST)]).build();
    lab.retransmit_only_what_is_lost();
    let _agent = lab.start_agent("");
    let mut capture = lab.wan(1).capture();
    for family in Family::BOTH {
        assert_eq!(lab.download(family, 300_000).wan, 1);
    }
    assert_eq!(capture.count(Packet::is_syn), 2);
    assert_eq!(capture.count(Packet::is_reset), 0);
}

#[test]
fn each_of_eight_links_can_win() {
    retry_missed_deadline(|| {
        let lab = Site::with_links(vec![Link::tap(SLOW); 8]).build();
        lab.retransmit_only_what_is_lost();
        let agent = lab.start_agent_with_config(NO_AFFINITY);
        let mut captures: Vec<_> = lab.wans.iter().map(|wan| wan.capture()).collect();
        for winner in 1..=8 {
            favour(&lab, winner);
            for family in Family::BOTH {
                assert_eq!(lab.download(family, 50_000).wan, winner, "{family:?}");
            }
            assert_no_half_open(&lab);
        }
        for (link, capture) in agent.status().links.iter().zip(&mut captures) {
            let seen = (
                capture.count(Packet::is_syn),
                capture.count(Packet::is_reset),
            );
            assert_eq!((link.wins, seen), (2, (16, 14)), "{}", link.interface);
        }
    });
}

#[test]
fn links_without_an_ethernet_header_win_and_lose() {
    retry_missed_deadline(|| {
        let mixes = [[Link::tap, Link::tun], [Link::tun, Link::tap]];
        for [first, second] in mixes {
            let lab = Site::with_links([first(SLOW), second(SLOW)]).build();
            let _agent = lab.start_agent_with_config(NO_AFFINITY);
            for winner in [1, 2] {
                favour(&lab, winner);
                for family in Family::BOTH {
                    let connection = lab.connect(family);
                    assert_eq!(connection.wan, winner, "{family:?}");
                    connection.exchange(500_000);
                    connection.close();
                }
                assert_no_half_open(&lab);
            }
        }
    });
}

#[test]
fn a_link_with_a_small_mtu_carries_full_transfers() {
    let lab = Site::with_links([Link::tap(SLOW), Link::tap(FAST).mtu(1280)]).build();
    let _agent = lab.start_agent("");
    for family in Family::BOTH {
        let connection = lab.connect(family);
        assert_eq!(connection.wan, 2);
        connection.exchange(500_000);
    }
}

#[test]
fn a_link_races_only_in_the_families_it_has() {
    let links = [
        Link::tap(ms(200)),
        Link::tap(FAST).only(Family::V4),
        Link::tap(FAST).only(Family::V6),
    ];
    let lab = Site::with_links(links).build();
    let _agent = lab.start_agent("");
    assert_eq!(
        Family::BOTH.map(|family| lab.download(family, 50_000).wan),
        [2, 3]
    );
}

#[test]
fn only_the_named_links_race() {
    let lab = Site::with_links([Link::tap(ms(200)), Link::tap(FAST), Link::tap(SLOW)]).build();
    let agent = lab.start_agent("--wan wan1 --wan wan3");
    let mut unnamed = lab.wan(2).capture();
    assert_eq!(
        Family::BOTH.map(|family| lab.download(family, 1000).wan),
        [3, 3]
    );
    assert_eq!(unnamed.count(Packet::is_syn), 0);
    assert_eq!(agent.status().links.len(), 2);
}

#[test]
fn no_flags_at_all_are_needed() {
    let lab = slow_and_fast().build();
    let _agent = Agent::start(&lab.router, "");
    assert_eq!(
        Family::BOTH.map(|family| lab.download(family, 300_000).wan),
        [2, 2]
    );
}
