//! Each affinity, with TCP and UDP.

use synrace_lab::{
    Family, Lab, Link, Site, addresses, ms, retry_missed_deadline, wait_until, within,
};

use crate::pinned::servers;
use crate::support::*;

fn set_rtts(lab: &Lab, rtts: [u64; 2]) {
    for (wan, rtt) in lab.wans.iter().zip(rtts) {
        wan.change(|conditions| conditions.delay = ms(rtt) / 2);
    }
}

fn links_to(lab: &Lab, server: u8) -> [u8; 2] {
    // After that long, a link other than the pair's or the client's may win.
    let deadline = "the head start of the remembered link";
    servers(server).map(|address| {
        let listener = lab.listen_on(address);
        within(ms(500), deadline, || {
            lab.connect_from(lab.client(), 0, &listener).wan
        })
    })
}

#[test]
fn by_default_a_pair_survives_jitter_and_leaves_a_link_that_is_really_worse() {
    let lab = slow_and_fast().build();
    // Each change of an RTT looks like a queue. With this rule only the pair takes a call to `wan2`.
    let _agent = lab.start_agent_with_config(UDP_BY_ROUTE);
    for family in Family::BOTH {
        wait_until("the pair to stay on a link that is 5 ms slower", || {
            set_rtts(&lab, [100, 10]);
            let first = lab.connect(family).wan;
            set_rtts(&lab, [10, 15]);
            first == 2 && next_links(&lab, family, 3) == [2; 3]
        });
        lab.call(addresses::server(family))
            .await_echo_as(lab.wan(2).address(family));
        set_rtts(&lab, [10, 60]);
        wait_until("the pair to move", || lab.connect(family).wan == 1);
    }
}

#[test]
fn flow_forgets_pair_keeps_to_a_destination_and_client_to_all() {
    retry_missed_deadline(|| {
        let lab = slow_and_fast().build();
        for (affinity, later) in [("flow", [1, 1]), ("pair", [2, 1]), ("client", [2, 2])] {
            favour(&lab, 2);
            let mut agent = lab.start_agent_with_config(&format!("affinity = '{affinity}'"));
            assert_eq!(links_to(&lab, 1), [2; 2]);
            favour(&lab, 1);
            for (server, wan) in (1..).zip(later) {
                assert_eq!(links_to(&lab, server), [wan; 2], "{affinity}");
                // Without affinity a call goes by the averages, which lag.
                for address in servers(server).into_iter().filter(|_| affinity != "flow") {
                    lab.call(address)
                        .await_echo_as(lab.wan(wan).address(Family::of(address)));
                }
            }
            agent.down();
        }
    });
}

#[test]
fn a_client_is_not_kept_on_a_link_that_has_died_silently() {
    let lab = Site::with_links([Link::tap(ms(20)), Link::tap(FAST)]).build();
    let _agent = lab.start_agent_with_config("affinity = 'client'");
    assert_eq!(next_links(&lab, Family::V4, 2), [2; 2]);
    lab.wan(2).cut();
    wait_until("a connection that needs no second SYN", || {
        let before = syn_retransmissions(lab.client());
        assert_eq!(lab.connect(Family::V4).wan, 1);
        syn_retransmissions(lab.client()) == before
    });
}
