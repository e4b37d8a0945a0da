//! DNS over TCP and TLS to a resolver that serves only the customers of the slower link's ISP.

use synrace_lab::{Family, Host, Lab, Process, addresses, wait_until};

use crate::support::{NO_AFFINITY, slow_and_fast};

const ADDRESS: &str = "192.0.2.80";

/// `strangers` is what Unbound does to the other link's address: `refuse`, `deny` or `allow`.
fn start_unbound(lab: &Lab, strangers: &str) -> Process {
    let server = &lab.server;
    server.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=resolver \
         -keyout /run/key.pem -out /run/certificate.pem",
    );
    let mut config = format!(
        r#"server:
            username: ""
            chroot: ""
            directory: "/run"
            pidfile: ""
            use-syslog: no
            module-config: "iterator"
            tls-service-key: key.pem
            tls-service-pem: certificate.pem
            local-zone: "." static
            local-data: "www.example. A {ADDRESS}"
        "#
    );
    for record in 0..8 {
        config += &format!("local-data: 'big.example. TXT {record:0200}'\n");
    }
    for family in Family::BOTH {
        let address = addresses::server(family);
        config += &format!("interface: {address}\ninterface: {address}@853\n");
        for (wan, action) in [(1, "allow"), (2, strangers)] {
            let customer = ipnet::IpNet::from(lab.wan(wan).public_address(family));
            config += &format!("access-control: {customer} {action}\n");
        }
    }
    server.write("/run/unbound.conf", &config);
    let unbound = server.spawn("unbound -d -c /run/unbound.conf");
    wait_until("Unbound", || unbound.stderr().contains("start of service"));
    unbound
}

/// Asks once, so that no retry can hide a wrong link.
fn dig(host: &Host, family: Family, question: &str) -> String {
    let server = addresses::server(family);
    let line = format!("dig -r +short +tries=1 +timeout=15 @{server} {question}");
    host.try_run(&line).stdout
}

fn resolves(host: &Host, family: Family, transport: &str) -> bool {
    dig(host, family, &format!("{transport} www.example")).trim() == ADDRESS
}

#[test]
fn connections_follow_the_answers_over_udp() {
    crate::traffic::sites::side_by_side(&["refuse", "deny"], |strangers| {
        let lab = slow_and_fast().usual_firewall().build();
        let _unbound = start_unbound(&lab, strangers);
        let mut agent = lab.start_agent_with_config(NO_AFFINITY);
        for family in Family::BOTH {
            let after_truncation = dig(lab.client(), family, "+noedns big.example TXT");
            assert_eq!(after_truncation.lines().count(), 8, "{after_truncation}");
            assert!(resolves(&lab.router, family, "+tcp"));
        }
        agent.kill();
        for family in Family::BOTH {
            assert!(resolves(lab.client(), family, "+tls"));
        }
    });
}

#[test]
fn a_connection_that_is_turned_away_sends_the_next_elsewhere() {
    crate::traffic::sites::side_by_side(&["refuse", "deny"], |strangers| {
        let lab = slow_and_fast().build();
        let _unbound = start_unbound(&lab, strangers);
        let _agent = lab.start_agent("");
        for family in Family::BOTH {
            resolves(lab.client(), family, "+tcp");
            assert!(resolves(lab.client(), family, "+tls"));
        }
    });
}

#[test]
fn the_link_that_answered_may_die() {
    let lab = slow_and_fast().build();
    let _unbound = start_unbound(&lab, "allow");
    let agent = lab.start_agent("");
    lab.wan(2).cut();
    assert!(Family::BOTH.iter().all(|&f| resolves(lab.client(), f, "")));
    lab.wan(2).mend();
    agent.await_state(2, "up");
    lab.wan(1).cut();
    for family in Family::BOTH {
        assert!(resolves(lab.client(), family, "+tls"));
    }
}
