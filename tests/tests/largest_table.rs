//! Making the largest flow table takes 3 GB and stalls a CPU, so no other test runs beside this one.

use std::thread;

use synrace_lab::{
    BOND_ALL, BY_HUB, Family, Link, Site, assert_in_time, ms, retry_missed_deadline,
};

#[test]
fn bonded_traffic_stays_in_the_bond_through_a_reload_to_the_largest_table() {
    retry_missed_deadline(|| {
        let lab = Site::with_links([Link::veth(), Link::veth()])
            .with_hub()
            .build();
        let (_hub, agent) = (lab.start_hub(), lab.start_bonded_agent("", BOND_ALL));
        lab.write_config(&lab.bond_config("", &format!("max_flows = 16_000_000\n{BOND_ALL}")));
        thread::scope(|scope| {
            let reload = scope.spawn(|| lab.router.synrace("reload"));
            while !reload.is_finished() {
                let links = Family::BOTH.map(|family| lab.connect(family).wan);
                assert_in_time(
                    links == [BY_HUB; 2],
                    "the heartbeat that keeps new flows in the bond",
                );
                thread::sleep(ms(50));
            }
        });
        assert_eq!(agent.status().max_flows, 16_000_000);
    });
}
