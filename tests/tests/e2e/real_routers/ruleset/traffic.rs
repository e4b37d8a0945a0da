//! Exempt flows meet the firewall with every packet, and the others stay fast.

use synrace_lab::{Agent, Connection, Family, Lab, Link, Site, addresses, wait_until};

use crate::support::{fast_path_packets, offload};
use crate::traffic::sites::side_by_side;

const ROUND_TRIPS: u64 = 50;

fn lab() -> Lab {
    let links = [Link::xdp_ready_veth(), Link::xdp_ready_veth()];
    let site = Site::with_links(links).xdp_ready_lan();
    site.clients(2).usual_firewall().build()
}

fn await_exemptions(agent: &Agent, count: usize) {
    wait_until("the agent to follow the firewall", || {
        agent.status().fast_path_exemptions.len() == count
    });
}

/// Of an exchange of small segments.
fn fast_packets(agent: &Agent, connection: &Connection) -> u64 {
    let before = fast_path_packets(agent);
    (0..ROUND_TRIPS).for_each(|_| connection.exchange(100));
    fast_path_packets(agent) - before
}

#[track_caller]
fn assert_fast(agent: &Agent, connection: &Connection) {
    assert!(fast_packets(agent, connection) > ROUND_TRIPS);
}

#[track_caller]
fn assert_exempt(agent: &Agent, connection: &Connection) {
    assert_eq!(fast_packets(agent, connection), 0);
    assert!(!agent.flow_from(connection.source()).unwrap().offloaded);
}

#[test]
fn a_hosts_rate_limit_holds() {
    let lab = lab();
    for family in Family::BOTH {
        let (ip, host) = (family.nft(), addresses::client(family, 1));
        lab.router.nft(&format!(
            "insert rule inet firewall forward {ip} saddr {host} limit rate over 250 kbytes/second drop"
        ));
    }
    let agent = lab.start_agent("--fast-path xdp");
    for family in Family::BOTH {
        // The bucket starts with a second's worth.
        let transfer = lab.iperf3(family, "--time 2 --set-mss 1200");
        assert!(
            transfer.bits_per_second < 4e6,
            "{}",
            transfer.bits_per_second
        );
    }
    let status = lab.router.synrace("status").stdout;
    assert!(
        status.contains("`inet firewall forward` handle") && status.contains("has a rate limit")
    );
    assert!(agent.log().contains("has a rate limit"));
}

#[test]
fn running_flows_follow_changes_to_rules_and_sets() {
    side_by_side(&["xdp", "tc"], |fast_path| {
        let lab = lab();
        let mut agent = lab.start_agent(&format!("--fast-path {fast_path}"));
        for (family, kind) in Family::BOTH.into_iter().zip(["ipv4_addr", "ipv6_addr"]) {
            let listener = lab.listen(family);
            let [first, second] =
                [0, 1].map(|host| lab.connect_from(&lab.clients[host], 0, &listener));
            offload(&agent, &first);
            let (ip, hosts) = (family.nft(), [&first, &second].map(|it| it.source().ip()));
            lab.router.nft(&format!(
                "table inet ids {{
                    set watched {{ type {kind}; elements = {{ {} }} }}
                    chain forward {{
                        type filter hook forward priority -5;
                        {ip} daddr @watched quota over 900 mbytes drop
                    }}
                }}",
                hosts[0]
            ));
            await_exemptions(&agent, 1);
            assert_exempt(&agent, &first);
            assert_fast(&agent, &second);

            let add = format!("add element inet ids watched {{ {} }}", hosts[1]);
            lab.router.nft(&add);
            wait_until("the agent to follow the set", || {
                (agent.status().fast_path_exemptions[0].flows).contains(&hosts[1].to_string())
            });
            agent.kill();
            agent = lab.start_agent(&format!("--fast-path {fast_path}"));
            assert_exempt(&agent, &second);
            assert_exempt(&agent, &lab.connect_from(lab.client(), 0, &listener));

            lab.router.nft("delete table inet ids");
            await_exemptions(&agent, 0);
            assert_fast(&agent, &first);
        }
    });
}

#[test]
fn a_udp_flow_is_exempt_from_its_first_packet() {
    let lab = lab();
    (lab.router)
        .nft("insert rule inet firewall forward meta l4proto udp @th,64,32 0xffffffff drop");
    let agent = lab.start_agent("--fast-path tc");
    for family in Family::BOTH {
        let call = lab.call(addresses::server(family));
        std::thread::sleep(synrace_lab::ms(300));
        call.assert_nothing_lost();
    }
    assert_eq!(fast_path_packets(&agent), 0);
    assert_fast(&agent, &lab.connect(Family::V4));
}

#[test]
fn a_rule_keeps_its_flows_on_the_kernels_path() {
    side_by_side(&["false", "true"], |skips| {
        let lab = lab();
        let settings = format!("fast_path = 'xdp'\nskip_netfilter = {skips}\n");
        let agent = lab.start_agent_with_config(&settings);
        let running = Family::BOTH.map(|family| lab.connect(family));
        running.iter().for_each(|it| offload(&agent, it));
        let rule = |family| {
            format!(
                "[[rule]]\nsource = '{}'\nfast_path = false\n",
                addresses::client(family, 1)
            )
        };
        lab.write_config(&(settings + &Family::BOTH.map(rule).concat()));
        agent.order("reload");
        assert_eq!(agent.status().fast_path_exemptions[1].rule, "rule 2");
        for (family, connection) in Family::BOTH.into_iter().zip(&running) {
            wait_until("its lease to end", || fast_packets(&agent, connection) == 0);
            assert_exempt(&agent, &lab.connect(family));
            assert_fast(
                &agent,
                &lab.connect_from(&lab.clients[1], 0, &lab.listen(family)),
            );
        }
    });
}

#[test]
fn a_mark_on_the_first_packet_alone_is_enough() {
    let lab = lab();
    (lab.router).nft("insert rule inet firewall forward ct state new meta mark set 7");
    let agent = lab.start_agent_with_config("[[rule]]\nfwmark = 7\nfast_path = false");
    assert_exempt(&agent, &lab.connect(Family::V6));
}
