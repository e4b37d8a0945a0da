//! What leaves for a SYN.

use synrace_common::LinkSet;

use crate::rig::*;

const MD5: [u8; 20] = [1, 1, 19, 18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const AUTHENTICATION: [u8; 16] = [29, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const MP_JOIN: [u8; 12] = [30, 12, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const MP_CAPABLE: [u8; 4] = [30, 4, 0x01, 0x81];

fn syns_for_one_link(tcp: &Connection) -> [(&'static str, Packet); 6] {
    let syn = tcp.syn();
    [
        ("data", syn.carrying(b"GET /")),
        ("MD5", syn.with_options(&MD5)),
        ("AO", syn.with_options(&AUTHENTICATION)),
        ("MP_JOIN", syn.with_options(&MP_JOIN)),
        ("an option of length 0", syn.with_options(&[8, 0, 1, 1])),
        ("an option that overruns", syn.with_options(&[1, 1, 8, 10])),
    ]
}

#[test]
fn each_link_gets_a_copy_with_its_own_source() {
    for links in [1, 2, 8] {
        with_router(links, |router, plan| {
            for routed in 0..links {
                let syn = plan
                    .nth_connection(routed as u32)
                    .syn()
                    .with_options(&MP_CAPABLE);
                let copy = |link| syn.from(at_port(plan.wan(link), syn.source.port()));
                let fate = router.egress_frame(routed, &steered_frame(routed, &syn));
                assert_eq!(fate, sent_on(0..links, copy));
            }
            assert_eq!(
                router.counters().races,
                if links > 1 { links as u64 } else { 0 }
            );
            assert_eq!(router.flow_count(), 0);
        });
    }
}

#[test]
fn each_copy_has_an_mss_that_fits_its_link() {
    const MTUS: [u16; 8] = [1500, 1280, 9000, 1492, 1420, 1500, 1301, 1480];
    with_router(8, |router, plan| {
        router.configure(|site| {
            for (link, mtu) in site.links.iter_mut().zip(MTUS) {
                link.port.mtu = mtu.into();
            }
        });
        for nops in [0, 1, 2, 3, 35, 36] {
            let syn = plan.nth_connection(nops as u32).syn();
            let with_mss = |mss| syn.with_options(&[vec![1; nops], mss_option(mss)].concat());
            let copy = |link: usize| {
                with_mss(1450.min(MTUS[link] - plan.pick(40, 60)))
                    .from(at_port(plan.wan(link), syn.source.port()))
            };
            assert_eq!(
                router.egress(&with_mss(1450)),
                sent_on(0..8, copy),
                "after {nops} NOPs"
            );
        }
    });
}

#[test]
fn usable_links_race_even_if_believed_dead() {
    with_router(8, |router, plan| {
        router.configure(|site| {
            (site.usable, site.healthy) = ([LinkSet(0b1010_0100); 2], [LinkSet(0b100); 2])
        });
        let syn = plan.connection().syn();
        assert_eq!(
            router.egress(&syn),
            sent_on([2, 5, 7], |link| syn.from(plan.wan(link)))
        );
    });
}

#[test]
fn without_a_usable_link_nothing_leaves() {
    with_router(2, |router, plan| {
        router.set_usable(0);
        let tcp = plan.connection();
        for packet in [
            tcp.syn(),
            tcp.syn().carrying(b"data"),
            udp(tcp.client, tcp.server),
        ] {
            assert_eq!(router.egress(&packet), Fate::Dropped("no_link"));
        }
    });
}

#[test]
fn data_joins_and_signatures_stay_on_one_link_even_when_retransmitted() {
    with_router(3, |router, plan| {
        for (name, syn) in syns_for_one_link(&plan.connection()) {
            router.start_afresh();
            router.prefer(1);
            let expected = sent(1, &syn.from(plan.wan(1)));
            assert_eq!(router.egress(&syn), expected, "{name}");
            router.prefer(2);
            assert_eq!(router.egress(&syn), expected, "{name}, again");
            assert_eq!(router.counters().races, 0);
        }
    });
}

#[test]
fn a_bare_retransmission_follows_the_data_that_went_before() {
    with_router(2, |router, plan| {
        let syn = plan.connection().syn();
        assert_eq!(router.egress(&syn.carrying(b"GET /")).links(), [0]);
        assert_eq!(router.egress(&syn), sent(0, &syn.from(plan.wan(0))));
    });
}

#[test]
fn a_retransmission_cannot_bring_data_or_a_signature_into_a_race() {
    with_router(2, |router, plan| {
        let tcp = plan.connection();
        assert_eq!(router.egress(&tcp.syn()).links(), [0, 1]);
        for (name, syn) in syns_for_one_link(&tcp) {
            assert_eq!(router.egress(&syn), Fate::Dropped("undecided"), "{name}");
        }
    });
}

#[test]
fn a_retransmission_also_takes_links_that_came_up_since() {
    for (usable, expected) in [(0b11, &[0, 1][..]), (0b10, &[1])] {
        with_router(2, |router, plan| {
            let tcp = plan.connection();
            router.set_usable(0b01);
            assert_eq!(router.egress(&tcp.syn()).links(), [0]);
            router.set_usable(usable);
            assert_eq!(router.egress(&tcp.syn()).links(), expected);
            let answer = tcp.syn_ack();
            assert_eq!(
                router.ingress(1, &answer.to(plan.wan(1))),
                received(&answer)
            );
        });
    }
}

#[test]
fn after_the_win_a_retransmission_goes_to_the_winner_alone() {
    with_router(3, |router, plan| {
        let tcp = router.win(2, plan.connection());
        assert_eq!(router.egress(&tcp.syn()), sent(2, &tcp.syn().from(tcp.wan)));
        assert_eq!(router.counters().races, 1);
    });
}

#[test]
fn while_racing_only_segments_without_data_are_copied() {
    with_router(2, |router, plan| {
        let tcp = plan.connection();
        router.egress(&tcp.syn());
        let copies = sent_on(0..2, |link| tcp.up(RST).from(plan.wan(link)));
        assert_eq!(router.egress(&tcp.up(RST)), copies);
        assert_eq!(
            router.egress(&tcp.up(ACK).carrying(b"x")),
            Fate::Dropped("undecided")
        );
    });
}

#[test]
fn a_race_keeps_to_its_links_when_our_routes_are_removed() {
    with_router(2, |router, plan| {
        let tcp = plan.connection();
        router.prefer(1);
        assert_eq!(router.egress(&tcp.syn().carrying(b"GET /")).links(), [1]);
        assert_eq!(
            router.unsteered(0, &tcp.up(RST)),
            sent(1, &tcp.up(RST).from(plan.wan(1)))
        );
    });
}
