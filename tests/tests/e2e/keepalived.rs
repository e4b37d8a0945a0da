//! Two routers that share the LAN's gateway address by VRRP, as `docs/failover.md` sets them up.

use std::io::{ErrorKind, Read, Write};

use synrace_lab::addresses::Subnet;
use synrace_lab::{Agent, Family, Host, Lab, Link, Process, Site, wait_until};

use crate::support::{FAST, SLOW, offload};

const VIRTUAL: u8 = 254;

/// The second client becomes the standby, and takes `wan3` and `wan4` from the router.
fn two_routers() -> Lab {
    let links = [SLOW, FAST, SLOW, FAST].map(Link::tap);
    let lab = Site::with_links(links).clients(2).build();
    let standby = &lab.clients[1];
    standby.set_forwarding(true);
    standby.run("ip -4 route delete default");
    standby.run("ip -6 route delete default");
    let resident = standby.spawn("sleep 60");
    for number in [3, 4] {
        let wan = format!("wan{number}");
        (lab.router).run(&format!("ip link set {wan} netns {}", resident.id()));
        standby.run(&format!("ip link set {wan} up"));
        for family in Family::BOTH {
            let address = Subnet::access(number).cidr(family, 2);
            let gateway = lab.wan(number).gateway(family);
            standby.ip(&format!(
                "address replace {address} dev {wan}\n\
                 route add default via {gateway} metric {number}00\n"
            ));
        }
    }
    for family in Family::BOTH {
        let gateway = Subnet::LAN.host(family, VIRTUAL);
        (lab.client()).run(&format!("ip route replace default via {gateway}"));
    }
    lab
}

fn start_keepalived(router: &Host, lan: &str, priority: u8, option: &str) -> Process {
    let instance = |family: Family| {
        let address = Subnet::LAN.cidr(family, VIRTUAL);
        let link_local = if family == Family::V6 {
            "fe80::254/64"
        } else {
            ""
        };
        let id = 51 + family as u8;
        format!(
            "vrrp_instance {family:?} {{\n interface {lan}\n virtual_router_id {id}\n \
             priority {priority}\n advert_int 0.5\n {option}\n \
             virtual_ipaddress {{\n {link_local}\n {address}\n }}\n}}\n"
        )
    };
    let instances = Family::BOTH.map(instance).concat();
    let config = format!("global_defs {{\n vrrp_version 3\n}}\n{instances}");
    (router.enter(|| std::fs::write("/run/keepalived.conf", config))).unwrap();
    router.spawn("keepalived --dont-fork --log-console --no-syslog --vrrp -f /run/keepalived.conf")
}

fn wait_until_master(router: &Host) {
    wait_until("the router to hold the gateway's addresses", || {
        let addresses = router.run("ip address show -tentative");
        (Family::BOTH.iter()).all(|family| addresses.contains(&Subnet::LAN.cidr(*family, VIRTUAL)))
    });
}

/// Returns how many bytes of an offloaded upload of 1 MB took the kernel's path.
fn fail_over(option: &str) -> u64 {
    let lab = two_routers();
    let standby = &lab.clients[1];
    let first = lab.start_agent("");
    let second = Agent::start(standby, "--lan eth0");
    let _master = start_keepalived(&lab.router, "lan", 150, option);
    wait_until_master(&lab.router);
    let _backup = start_keepalived(standby, "eth0", 100, option);

    let old = Family::BOTH.map(|family| lab.connect(family));
    assert_eq!(old.each_ref().map(|connection| connection.wan), [2, 2]);
    offload(&first, &old[0]);
    lab.router.nft(
        "table ip tally { chain forward { type filter hook forward priority 0; \
         oifname \"wan*\" counter; }; }",
    );
    old[0].exchange(1_000_000);
    let tally = lab.router.run("nft list table ip tally");
    let mut words = tally.split_whitespace().skip_while(|word| *word != "bytes");
    let slow_bytes = words.nth(1).unwrap().parse().unwrap();

    lab.router.run("ip link set lan down");
    wait_until_master(standby);
    for family in Family::BOTH {
        assert_eq!(lab.download(family, 100_000).wan, 4);
    }
    assert_eq!(second.status().link(4).wins, 2);
    for mut connection in old {
        // A delayed ACK may have provoked the reset already, and then the write reports it.
        let client = &mut connection.client;
        let answer = (client.write_all(b"still there?"))
            .and_then(|()| client.read(&mut [0]))
            .map_err(|error| error.kind());
        assert_eq!(answer, Err(ErrorKind::ConnectionReset));
    }
    slow_bytes
}

#[test]
fn the_standby_races_new_connections_and_resets_old_ones() {
    assert!(fail_over("") < 1_000_000);
}

#[test]
fn with_a_virtual_mac_it_does_too_but_uploads_take_the_kernels_path() {
    assert!(fail_over("use_vmac") >= 1_000_000);
}
