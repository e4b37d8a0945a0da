//! `hosts`, and the filters of `flows`.

use std::io::{ErrorKind, Read};

use synrace_lab::{Family, Terminal, addresses, wait_until};

use super::{WAYS, count, in_every_way, list, office};
use crate::pinned::{servers, with_rules};
use crate::support::{assert_about, plausible_bytes};
use crate::traffic::sites::{side_by_side, start};
use crate::traffic::sockets::*;

#[test]
fn a_hosts_bytes_are_counted_for_each_link_and_outlast_its_flows() {
    in_every_way(|way| {
        let lab = office();
        let _agent = start(&lab, way, &with_rules(""));
        for family in Family::BOTH {
            let open = |server: u8| {
                let listener = lab.listen_on(servers(server)[family as usize]);
                lab.connect_from(lab.client(), 0, &listener)
            };
            let (ended, lasting) = (open(1), open(2));
            ended.exchange(1_000_000);
            ended.reset();
            lasting.exchange(3_000_000);
            wait_until("the host's bytes", || {
                let hosts = list(&lab.router, "hosts");
                let address = addresses::client(family, 1).to_string();
                let host = hosts
                    .iter()
                    .find(|host| host["address"] == *address)
                    .unwrap();
                assert_eq!(
                    (&host["links"][1]["interface"], count(&host["flows"])),
                    (&"wan2".into(), 1)
                );
                [
                    (host, 4_000_000),
                    (&host["links"][0], 1_000_000),
                    (&host["links"][1], 3_000_000),
                ]
                .iter()
                .all(|(part, bytes)| {
                    let counts =
                        ["download_bytes", "upload_bytes"].map(|field| count(&part[field]));
                    let plausible = plausible_bytes(&lab, *bytes);
                    counts.iter().all(|count| plausible.contains(count))
                })
            });
        }
    });
}

#[test]
fn the_host_that_fills_a_link_comes_first_in_hosts_and_in_top() {
    let lab = office();
    let _agent = lab.start_agent("");
    lab.connect(Family::V4).exchange(100_000);
    let _upload = lab.connect(Family::V6).keep_uploading();
    let busy = addresses::client(Family::V6, 1).to_string();
    wait_until("the upload's rate", || {
        let first = &list(&lab.router, "hosts")[0];
        let rate = |direction| {
            first[format!("{direction}_bits_per_second")]
                .as_f64()
                .unwrap()
        };
        first["address"] == *busy && rate("upload") > rate("download") * 4.0
    });
    let mut top = Terminal::start(
        lab.router.command(synrace_lab::agent::binary()).arg("top"),
        110,
        30,
    );
    top.await_line("the busy host", |words| {
        words.first() == Some(&&*busy) && words.len() > 8
    });
}

#[test]
fn flows_are_selected_and_only_those_are_ended() {
    in_every_way(|way| {
        let lab = office();
        let _agent = start(
            &lab,
            way,
            &format!(
                "[[rule]]\nname = 'calls'\nprotocol = 'udp'\nvia = 'wan1'\n{}",
                with_rules("")
            ),
        );
        let open = |server| {
            servers(server)
                .map(|address| lab.connect_from(lab.client(), 0, &lab.listen_on(address)))
        };
        let (kept, ended) = (open(1), open(2));
        kept.iter()
            .chain(&ended)
            .for_each(|connection| connection.exchange(300_000));
        let calls = Family::BOTH.map(|family| Call::open(&lab, family));
        for (filter, expected) in [
            ("", 6),
            ("--source 198.18.0.0/24", 3),
            ("--source 198.19.2.2", 1),
            ("--source 2001:db8:a::b --wan wan1", 2),
            ("--destination 203.0.113.2", 1),
            ("--rule calls", 2),
            ("--rule calls --wan wan2", 0),
        ] {
            assert_eq!(
                list(&lab.router, &format!("flows {filter}")).len(),
                expected,
                "{filter}"
            );
        }
        for refused in [
            "--kill",
            "--kill --json",
            "--wan wan9",
            "--rule nothing",
            "--source 1.2.3",
        ] {
            assert!(
                !lab.router.synrace(&format!("flows {refused}")).succeeded(),
                "{refused}"
            );
        }

        assert_eq!(list(&lab.router, "flows --wan wan2 --kill").len(), 2);
        for mut connection in ended {
            assert_eq!(
                connection.client.read(&mut [0]).unwrap_err().kind(),
                ErrorKind::ConnectionReset
            );
        }
        assert_eq!(list(&lab.router, "flows --rule calls --kill").len(), 2);
        assert_eq!(list(&lab.router, "flows").len(), 2);
        kept.iter().for_each(|connection| connection.exchange(1000));
        calls.iter().for_each(|call| call.exchange(100));
    });
}

#[test]
fn a_server_behind_a_port_forward_is_counted_too() {
    // Only a LAN with a fast path has the hooks that see it.
    side_by_side(&WAYS[1..], |way| {
        let lab = crate::pinned::veth_site().build();
        let [ipv4, ipv6] = Family::BOTH.map(|family| addresses::client(family, 1));
        lab.router.nft(&format!(
            "table inet forwards {{ chain prerouting {{
                type nat hook prerouting priority dstnat
                iifname wan2 meta nfproto ipv4 tcp dport 8443 dnat ip to {ipv4}
                iifname wan2 meta nfproto ipv6 tcp dport 8443 dnat ip6 to {ipv6}
            }}; }}"
        ));
        let _agent = start(&lab, way, "");
        for (family, host) in Family::BOTH.into_iter().zip([ipv4, ipv6]) {
            let caller = tcp(&lab.server, (addresses::server(family), 0));
            let public = (lab.wan(2).address(family), 8443).into();
            join(caller, public, &listen(lab.client(), (host, 8443)))
                .0
                .exchange(1_000_000);
            let hosts = list(&lab.router, "hosts");
            let own = hosts.iter().find(|own| own["address"] == host.to_string());
            let link = &own.unwrap()["links"][0];
            assert_eq!(link["interface"], "wan2");
            for field in ["download_bytes", "upload_bytes"] {
                assert_about(&lab, count(&link[field]), 1_000_000);
            }
        }
    });
}
