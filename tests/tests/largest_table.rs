//! Making the largest flow table takes 3 GB and stalls a CPU, so no other test runs beside this one.

use std::thread;

use synrace_lab::agent::{STATE_DIR, binary};
use synrace_lab::{
    BOND_ALL, BY_HUB, Family, Link, Process, Site, assert_in_time, ms, retry_missed_deadline,
};

#[test]
fn bonded_traffic_stays_in_the_bond_through_a_reload_to_the_largest_table() {
    retry_missed_deadline(|| {
        let lab = Site::with_links([Link::veth(), Link::veth()])
            .with_hub()
            .build();
        let (_hub, agent) = (lab.start_hub(), lab.start_bonded_agent("", BOND_ALL));
        lab.write_config(&lab.bond_config("", &format!("max_flows = 16_000_000\n{BOND_ALL}")));
        // It may outlast the lab's patience, and has a time limit of its own.
        let mut reload = Process::start(lab.router.command(binary()).args(STATE_DIR).arg("reload"));
        while reload.is_running() {
            let links = Family::BOTH.map(|family| lab.connect(family).wan);
            assert_in_time(
                links == [BY_HUB; 2],
                "the heartbeat that keeps new flows in the bond",
            );
            thread::sleep(ms(50));
        }
        assert!(reload.wait().succeeded(), "{}", reload.stderr());
        assert_eq!(agent.status().max_flows, 16_000_000);
    });
}
