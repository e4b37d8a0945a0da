//! Draining a link, and the command that is run on each change.

use synrace_lab::{Call, Family, Lab, wait_until};

use crate::pinned::*;

#[test]
fn a_draining_link_keeps_its_flows_and_gets_no_new_ones() {
    let lab = emulated_site().usual_firewall().build();
    let mut agent = lab.start_agent_with_config(&with_rules(""));
    let (old_calls, old) = (calls_on(&lab, 1), connections_on(&lab, 1));
    let unknown = lab.router.synrace("drain wan9");
    assert!(!unknown.succeeded() && unknown.stderr.contains("\"wan9\" is not a link"));

    agent.order("drain wan1");
    let mut drained = lab.wan(1).capture();
    let assert_avoided = || {
        for server in [1, 3] {
            assert_eq!(connections(&lab, server).map(|tcp| tcp.wan), [2, 2]);
        }
        let calls = servers(1).map(|server| lab.call(server));
        await_calls_on(&lab, &calls, 2);
        assert_routes(&lab, &calls, &[2]);
    };
    assert_avoided();
    agent.kill();
    assert_avoided();
    agent = lab.start_agent_with_config(&with_rules(""));
    agent.order("reload");
    assert!(agent.status().link(1).draining && !agent.status().link(2).draining);
    assert_avoided();
    assert_eq!(drained.count(|packet| packet.is_syn()), 0);

    // It is still better than no link at all.
    lab.router.run("ip link set wan2 carrier off");
    agent.await_state(2, "down");
    connections_on(&lab, 1);
    lab.router.run("ip link set wan2 carrier on");
    agent.await_state(2, "up");
    // An ARP request that was lost with the carrier is repeated only after a second.
    wait_until("the link to work", || {
        connections(&lab, 1).map(|tcp| tcp.wan) == [2, 2]
    });
    assert_avoided();

    agent.order("undrain wan1");
    connections_on(&lab, 1);
    old.iter().for_each(|tcp| tcp.exchange(1000));
    assert_routes(&lab, &old_calls, &[1]);
    old_calls.into_iter().for_each(Call::assert_nothing_lost);
}

const RECORDER: &str = r#"on_link_change = '''
echo $SYNRACE_LINK $SYNRACE_PREVIOUS_STATE $SYNRACE_STATE $SYNRACE_IPV4_STATE $SYNRACE_IPV6_STATE \
    $SYNRACE_IPV4,$SYNRACE_IPV6 \
    $SYNRACE_PREFERRED_LINK $SYNRACE_PREFERRED_IPV4,$SYNRACE_PREFERRED_IPV6 >> /run/changes
exit 3'''"#;

fn addresses(lab: &Lab, wan: u8) -> String {
    let [v4, v6] = Family::BOTH.map(|family| lab.wan(wan).address(family));
    format!("{v4},{v6}")
}

#[test]
fn the_change_command_is_told_the_facts() {
    let lab = emulated_site().build();
    lab.router.run("touch /run/changes");
    let agent = lab.start_agent_with_config(&with_rules(RECORDER));
    let (one, two) = (addresses(&lab, 1), addresses(&lab, 2));
    let await_last = |line: String| {
        wait_until(&line, || {
            lab.router.read("/run/changes").lines().last() == Some(&line)
        });
    };
    await_last(format!("wan2 unknown up up up {two} wan1 {one}"));

    agent.order("drain wan1");
    await_last(format!("wan1 up draining up up {one} wan2 {two}"));
    agent.order("undrain wan1");
    await_last(format!("wan1 draining up up up {one} wan1 {one}"));

    let _calls = calls_on(&lab, 1);
    lab.wan(1).cut();
    await_last(format!("wan1 up down down down {one} wan2 {two}"));

    let v4 = lab.wan(2).address(Family::V4);
    let v6 = lab.wan(2).address(Family::V6);
    lab.router.run(&format!("ip address del {v4}/24 dev wan2"));
    await_last(format!("wan2 up up down up ,{v6} wan2 ,{v6}"));
    assert!(agent.log().contains("on_link_change: exit status: 3"));
}
