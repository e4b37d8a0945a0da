//! The algorithms that pick a link without racing, globally and by rule.

use synrace_lab::{Family, Link, Site, wait_until};

use crate::pinned::{connections, reload, servers};
use crate::support::*;

#[test]
fn each_spreads_connections_in_its_own_way() {
    let lab = Site::with_links([Link::veth(), Link::veth(), Link::veth()]).build();
    let agent = lab.start_agent_with_config("algorithm = 'round-robin'");
    let shares = |count| {
        let links = next_links(&lab, Family::V6, count);
        [1, 2, 3].map(|wan| links.iter().filter(|link| **link == wan).count())
    };
    assert_eq!(next_links(&lab, Family::V4, 6), [1, 2, 3, 1, 2, 3]);

    let weights = wans(["weight = 50", "weight = 300", "weight = 150"]);
    reload(&lab, &agent, &format!("algorithm = 'weighted'\n{weights}"));
    assert_eq!(shares(20), [3, 11, 6]);

    reload(&lab, &agent, "algorithm = 'random'");
    assert!(!shares(90).contains(&0));
    assert_eq!(agent.status().races, 0);

    let rule = format!("destination = '{}'\nvia = ['wan3', 'wan2']", servers(2)[0]);
    reload(
        &lab,
        &agent,
        &format!("algorithm = 'failover'\n[[rule]]\n{rule}"),
    );
    assert_eq!(
        connections(&lab, 2).map(|connection| connection.wan),
        [3, 1]
    );

    let rule = format!("destination = '{}'\nalgorithm = 'race'", servers(2)[0]);
    reload(
        &lab,
        &agent,
        &format!("algorithm = 'failover'\n[[rule]]\n{rule}"),
    );
    connections(&lab, 2);
    assert_eq!(agent.status().races, 1);
}

#[test]
fn failover_leaves_a_dead_link_and_returns_though_no_ping_is_allowed() {
    let lab = slow_and_fast().build();
    let agent =
        lab.start_agent_with_config("algorithm = 'failover'\n[health]\nprobe_destinations = false");
    assert_eq!(next_links(&lab, Family::V4, 2), [1; 2]);
    lab.wan(1).cut();
    wait_until("the link to be condemned", || {
        assert_eq!(lab.connect(Family::V4).wan, 2);
        agent.status().link(1).ipv4.state == "down"
    });
    lab.wan(1).mend();
    wait_until("the link to be back in use", || {
        next_links(&lab, Family::V4, 2) == [1; 2]
    });
}

#[test]
fn failover_goes_by_the_default_routes_unless_the_file_lists_the_links() {
    let lab = Site::with_links([Link::veth(), Link::veth()]).build();
    let agent = lab.start_agent_with_config("algorithm = 'failover'");
    let links = || Family::BOTH.map(|family| lab.connect(family).wan);
    assert_eq!(links(), [1; 2]);
    let gateway = lab.wan(2).gateway(Family::V4);
    (lab.router).run(&format!("ip route add default via {gateway} metric 50"));
    wait_until("the better route to count", || links() == [2; 2]);

    let listed = format!("algorithm = 'failover'\n{}", wans(["", ""]));
    reload(&lab, &agent, &listed);
    assert_eq!(links(), [1; 2]);
}
