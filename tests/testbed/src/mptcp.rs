//! The kernel's MPTCP, set up to do its best.

use synrace_lab::{Family, Host, Lab};

/// Gives each MPTCP connection from the router to `far_end` a subflow on every link.
pub fn enable(lab: &Lab, far_end: &Host) {
    for host in [&lab.router, far_end] {
        host.set_sysctl("net.mptcp.enabled", 1);
        host.run("ip mptcp limits set subflows 8");
    }
    // SYNs that wait in a full queue would otherwise turn MPTCP off, for an hour at worst.
    for (key, value) in [
        ("blackhole_timeout", 0),
        ("syn_retrans_before_tcp_fallback", 100),
    ] {
        let path = format!("/proc/sys/net/mptcp/{key}");
        // A kernel without the setting lacks the behaviour too, or cannot be talked out of it.
        let _ = lab.router.enter(|| std::fs::write(path, value.to_string()));
    }
    for wan in &lab.wans {
        let (address, gateway) = (wan.address(Family::V4), wan.gateway(Family::V4));
        let (interface, table) = (&wan.interface, wan.number);
        // A subflow that has closed still sends, and is no longer bound to its device.
        lab.router.ip(&format!(
            "rule add from {address} table {table}\nroute add default via {gateway} table {table}\n"
        ));
        (lab.router).run(&format!(
            "ip mptcp endpoint add {address} dev {interface} subflow"
        ));
    }
}
