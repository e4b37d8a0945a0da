//! Providers and LAN hosts that tag their frames with VLAN 0, only to give them a priority.

use std::env::consts::ARCH;

use synrace_lab::{Family, Host, Lab, Link, wait_until};

use super::assert_carries;
use crate::support::{NO_AFFINITY, drops, kill_and_be_missed, wans};
use crate::traffic::sites::{ALL_VIA_WAN2, firewalled, side_by_side, start};
use crate::traffic::sockets::{Call, receive};

/// The far end of one of the router's wires.
struct Peer<'a> {
    host: &'a Host,
    interface: &'a str,
}

impl<'a> Peer<'a> {
    fn new(host: &'a Host, interface: &'a str, tagger: &[u8]) -> Self {
        (host.enter(|| std::fs::write("/run/tagger.o", tagger))).unwrap();
        host.run(&format!("tc qdisc add dev {interface} clsact"));
        host.nft(&format!(
            "table netdev tags {{ chain seen {{
                type filter hook ingress device {interface} priority 0;
                @ll,96,16 {{ 0x8100, 0x88a8 }} counter
            }}; }}"
        ));
        Self { host, interface }
    }

    /// `tags` are the programs of `tagger.bpf.c`, innermost first. With `is_stripped`, the router
    /// finds the outer tag beside the frame, as after a NIC's VLAN offload.
    fn tag(&self, tags: &[&str], is_stripped: bool) {
        let Self { host, interface } = self;
        let offload = if is_stripped { "on" } else { "off" };
        host.run(&format!(
            "ethtool -K {interface} txvlan {offload} tx-vlan-stag-hw-insert {offload}"
        ));
        let add = |(place, tag)| {
            format!(
                "filter add dev {interface} egress pref {place} bpf da obj /run/tagger.o sec tc/{tag}\n"
            )
        };
        let filters: String = (1..).zip(tags).map(add).collect();
        let batch = format!("filter del dev {interface} egress\n{filters}");
        host.run_with_input("tc -batch -", &batch);
    }

    #[track_caller]
    fn assert_got_no_tag(&self) {
        let listing = self.host.run("nft list table netdev tags");
        assert!(listing.contains("packets 0 "), "{listing}");
    }
}

/// The client and the ISPs.
fn peers(lab: &Lab) -> Vec<Peer<'_>> {
    let headers = format!("-I/usr/include/{ARCH}-linux-gnu");
    lab.server.run_with_input(
        &format!("clang -target bpf -O2 {headers} -x c -c - -o /run/tagger.o"),
        include_str!("tagger.bpf.c"),
    );
    let tagger = lab.server.enter(|| std::fs::read("/run/tagger.o")).unwrap();
    let isps = lab.wans.iter().map(|wan| (&wan.isp, "customer"));
    let ends = [(lab.client(), "eth0")].into_iter().chain(isps);
    ends.map(|(host, interface)| Peer::new(host, interface, &tagger))
        .collect()
}

/// A veth takes only one tag beyond its MTU, so the server leaves room for a second.
fn lab() -> Lab {
    let lab = firewalled(vec![Link::xdp_ready_veth().mtu(1400); 2]).build();
    for family in Family::BOTH {
        lab.server.nft(&format!(
            "table {} room {{ chain input {{
                type filter hook input priority 0; tcp flags syn tcp option maxseg size set 1300
            }}; }}",
            family.nft()
        ));
    }
    lab
}

#[test]
fn their_frames_race_and_take_the_fast_path_and_the_tag_goes_no_further() {
    side_by_side(&["xdp", "tc"], |fast_path| {
        let lab = lab();
        let peers = peers(&lab);
        let config = format!("{NO_AFFINITY}{}", wans(["", "handicap_ms = 20"]));
        let mut agent = start(&lab, fast_path, &config);
        for (tags, is_stripped, path) in [
            (&["q0"][..], false, fast_path),
            (&["ad0"], false, fast_path),
            (&["q0"], true, fast_path),
            (&["q0", "ad0"], false, "tc"),
        ] {
            peers.iter().for_each(|peer| peer.tag(tags, is_stripped));
            assert_carries(&lab, &agent, 2, path);
        }
        assert!(drops(&agent, "head_start") > 0, "an answer was replayed");

        // The LAN's program now copies the SYN, and the link's turns the loser into an RST.
        lab.write_config(&format!("skip_netfilter = true\n{config}"));
        agent.order("reload");
        lab.router.nft("flush chain inet firewall forward");
        peers.iter().for_each(|peer| peer.tag(&["q0"], false));
        assert_carries(&lab, &agent, 1, fast_path);
        lab.server.nft("delete table inet referee");
        kill_and_be_missed(&mut agent);
        for family in Family::BOTH {
            let listener = lab.listen(family);
            lab.connect_from(lab.client(), 0, &listener).exchange(1000);
            wait_until("the loser's reset", || lab.half_open_at_server() == 0);
        }
        peers.iter().for_each(Peer::assert_got_no_tag);
    });
}

#[test]
fn a_real_vlans_frame_stays_out_of_a_flow_that_it_matches() {
    side_by_side(&["xdp", "tc"], |fast_path| {
        let lab = lab();
        let peers = peers(&lab);
        let (client, isp) = (&peers[0], &peers[2]);
        let _agent = start(&lab, fast_path, ALL_VIA_WAN2);
        for family in Family::BOTH {
            let call = Call::open(&lab, family);
            (0..3).for_each(|length| call.exchange(length));
            for (peer, from, destination, to) in [
                (client, &call.client, call.dialled, &call.server),
                (isp, &call.server, call.seen_as, &call.client),
            ] {
                // Only the last may arrive.
                for (length, tags) in [&["q5"][..], &["q5", "ad0"], &["q0", "q5"], &["q0"]]
                    .into_iter()
                    .enumerate()
                {
                    peer.tag(tags, false);
                    let datagram = synrace_lab::seeded_bytes(length);
                    from.send_to(&datagram, destination).unwrap();
                }
                receive(to, 3);
            }
        }
    });
}
