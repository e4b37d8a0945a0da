//! The link that holds the default route fails, and the LAN stays online.

use synrace_lab::{Family, Lab, retry_missed_deadline};

use crate::support::{
    FAST, assert_no_syn_retransmitted, await_downloads_on, favour, offload, slow_and_fast,
};

#[derive(PartialEq)]
enum AgentIs {
    Running,
    Killed,
}

fn die_silently(lab: &Lab) {
    lab.wan(1).cut();
    lab.router.flush_neighbours("dev wan1");
}

fn lose_carrier(lab: &Lab) {
    lab.router.run("ip link set wan1 carrier off");
    die_silently(lab);
}

fn be_set_down(lab: &Lab) {
    lab.router.run("ip link set wan1 down");
}

fn survive(fault: fn(&Lab), agent_is: AgentIs) {
    for site in [slow_and_fast(), slow_and_fast().usual_firewall()] {
        let lab = site.build();
        let mut agent = lab.start_agent("");
        let busy = Family::BOTH.map(|family| lab.connect(family));
        busy.iter()
            .for_each(|connection| offload(&agent, connection));
        let quiet = Family::BOTH.map(|family| lab.connect(family));
        let routers_own =
            Family::BOTH.map(|family| lab.connect_from(&lab.router, 0, &lab.listen(family)));
        favour(&lab, 1);
        await_downloads_on(&lab, 1);
        // Only to keep the transfers below short.
        lab.wan(2).change(|conditions| conditions.delay = FAST / 2);
        if agent_is == AgentIs::Killed {
            agent.kill();
            // Until the datapath misses it, a SYN-ACK that has to wait is handed to nobody.
            std::thread::sleep(std::time::Duration::from_secs(1));
        }

        fault(&lab);

        for host in [lab.client(), &lab.router] {
            for family in Family::BOTH {
                assert_eq!(lab.try_download(host, family, 50_000, "").unwrap().wan, 2);
            }
            assert_no_syn_retransmitted(host);
        }
        for connection in [busy, quiet, routers_own].into_iter().flatten() {
            assert_eq!(connection.wan, 2);
            connection.exchange(100_000);
            connection.close();
        }
    }
}

#[test]
fn silent_death_with_the_agent() {
    retry_missed_deadline(|| survive(die_silently, AgentIs::Running));
}

#[test]
fn silent_death_without_the_agent() {
    retry_missed_deadline(|| survive(die_silently, AgentIs::Killed));
}

#[test]
fn carrier_loss_with_the_agent() {
    retry_missed_deadline(|| survive(lose_carrier, AgentIs::Running));
}

#[test]
fn carrier_loss_without_the_agent() {
    retry_missed_deadline(|| survive(lose_carrier, AgentIs::Killed));
}

#[test]
fn link_set_down_with_the_agent() {
    retry_missed_deadline(|| survive(be_set_down, AgentIs::Running));
}

#[test]
fn link_set_down_without_the_agent() {
    retry_missed_deadline(|| survive(be_set_down, AgentIs::Killed));
}

#[test]
fn a_link_that_returns_wins_again() {
    let lab = slow_and_fast().build();
    favour(&lab, 1);
    let _agent = lab.start_agent("");
    for fault in [die_silently, lose_carrier] {
        fault(&lab);
        assert_eq!(
            Family::BOTH.map(|family| lab.download(family, 1000).wan),
            [2, 2]
        );

        lab.router.run("ip link set wan1 carrier on");
        lab.wan(1).mend();
        await_downloads_on(&lab, 1);
    }
}
