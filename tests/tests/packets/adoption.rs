//! A table that is replacing another takes each flow over, at its next packet or when the agent asks.

use std::net::SocketAddr;

use bytemuck::{bytes_of, pod_read_unaligned};
use synrace_common::{Address, ArrivalKey, Flow, FlowKey, FlowState, Resource, UpdateKind};

use crate::rig::*;

const FLOW_V1_BYTES: usize = 72;
/// The state of an entry in layout 1's `transients` whose flow has moved on to `flows`.
const PROMOTED_V1: FlowState = FlowState(5);

fn with_each_layout(test: impl Fn(&Router, Plan) + Sync) {
    with_table(Table::Upgraded, &test);
    with_table(Table::Enlarged, &test);
}

/// The port that layout 1 gave a socket at its `choice`th try.
fn port_v1(client: SocketAddr, choice: u64) -> u16 {
    let [high, low]: [u64; 2] = bytemuck::cast(Address::from(client.ip()));
    let mix = |bits: u64| (bits ^ bits >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let socket = mix(high.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ low);
    let hash = mix(socket.wrapping_add(u64::from(client.port()) | choice << 16));
    1024 + (((hash >> 32) * (65536 - 1024)) >> 32) as u16
}

fn transient_v1(flow: &Flow) -> [u64; 13] {
    let race = flow.race;
    let [answered, refused, ..] = race.answers.to_le_bytes().map(u32::from);
    let times = [race.started_us, race.first_refusal_us].map(|us| u64::from(us) * 1000);
    let sets = [
        race.entrants.0,
        race.owners.0,
        race.retransmitted,
        race.picked.0,
    ];
    let parts = [
        &bytes_of(flow)[..FLOW_V1_BYTES],
        bytes_of(&times),
        bytes_of(&[race.winner, answered, refused]),
        &sets,
    ]
    .concat();
    pod_read_unaligned(&parts)
}

/// Stores the flow as the previous table would have had it.
fn store_previous(router: &Router, key: FlowKey, flow: Flow) {
    if router.machine.table == Table::Enlarged {
        router.store("flows_v2", &key, &flow);
        if key.wan_port != flow.lan_port {
            let lan_side = ArrivalKey::new(key.protocol, flow.client(), key.remote());
            router.store("ports_v2", &lan_side, &u32::from(key.wan_port));
        }
    } else if flow.has(Resource::ADMISSION) {
        let old: [u64; 9] = pod_read_unaligned(&bytes_of(&flow)[..FLOW_V1_BYTES]);
        router.store("flows_v1", &key, &old);
        let state = PROMOTED_V1;
        router.store(
            "transients_v1",
            &key,
            &transient_v1(&Flow { state, ..flow }),
        );
    } else {
        router.store("transients_v1", &key, &transient_v1(&flow));
    }
}

/// Moves every flow into the previous table, and leaves the new one empty.
fn set_table_aside(router: &Router) {
    let flows = router.flows();
    router.start_afresh();
    for (key, flow) in flows {
        store_previous(router, key, flow);
    }
}

/// What an old program makes of a connection that goes as far as `reach_stage` takes it.
fn as_old_program(router: &Router, tcp: Connection, reach_stage: fn(&Router, Connection)) -> Flow {
    router.start_afresh();
    reach_stage(router, tcp);
    let flow = router.flow(tcp.key()).unwrap();
    router.start_afresh();
    flow
}

/// A connection in the previous table, at its own port or at one that layout 1 could have chosen.
fn old_connection(router: &Router, choice: u64) -> Connection {
    let mut tcp = router.plan.connection();
    let flow = as_old_program(router, tcp, |router, tcp| _ = router.offload(1, tcp));
    (tcp.link, tcp.wan) = (1, at_port(router.plan.wan(1), tcp.client.port()));
    if choice > 0 {
        tcp.wan.set_port(port_v1(tcp.client, choice));
    }
    store_previous(router, tcp.key(), flow);
    tcp
}

fn adopt(router: &Router, key: FlowKey) {
    router.update_flows(&[order(UpdateKind::ADOPT, key)]);
}

#[test]
fn a_connection_goes_on_at_its_own_or_moved_port_whoever_comes_first() {
    let firsts: [fn(&Router, &Connection); 3] = [
        |router, tcp| router.assert_sends(tcp, ACK),
        |router, tcp| router.assert_receives(tcp, ACK),
        |router, tcp| adopt(router, tcp.key()),
    ];
    with_each_layout(|router, _| {
        for choice in [0, 1, 15] {
            for first in firsts {
                let tcp = old_connection(router, choice);
                first(router, &tcp);
                assert_eq!(router.flow_count(), 1);
                adopt(router, tcp.key());
                let (up, down) = (tcp.up(ACK), tcp.down(ACK));
                let fate = router.arrive(Hook::Xdp, Side::Lan, &up);
                assert_eq!(fate, sent(1, &up.from(tcp.wan).forwarded()));
                assert_eq!(router.answer(&tcp, &down), delivered(&down.forwarded()));
                router.assert_receives(&tcp, RST);
                assert_eq!(router.flow_count(), 0);
            }
        }
    });
}

#[test]
fn a_port_is_not_given_away_before_its_flow_has_been_taken_over() {
    with_each_layout(|router, plan| {
        let old = old_connection(router, 1);
        let rival = plan.connection_from(at_port(plan.client(2), old.wan.port()));
        assert_ne!(router.establish(1, rival).wan, old.wan);
        router.assert_sends(&old, ACK);
    });
}

#[test]
fn a_race_in_flight_is_finished_and_an_earlier_ones_loser_is_known() {
    with_each_layout(|router, plan| {
        let (racing, won) = (
            plan.connection(),
            router.establish(0, plan.nth_connection(0)),
        );
        router.egress(&racing.syn());
        router.answer(&racing, &racing.refusal());
        set_table_aside(router);
        let answer = racing.syn_ack().to(plan.wan(1));
        assert_eq!(router.ingress(1, &answer), received(&racing.syn_ack()));
        let (event, _) = router.take_records().remove(0);
        assert_eq!(
            (event.link, event.entrants.0, event.refused.0),
            (1, 0b11, 0b01)
        );
        assert_eq!(router.egress(&racing.up(ACK)).links(), [1]);
        let late = won.syn_ack().to(at_port(plan.wan(1), won.wan.port()));
        assert_eq!(router.ingress(1, &late), Fate::Dropped("lost_race"));
        assert_eq!(router.flow_count(), 2);
    });
}

#[test]
fn a_connection_that_an_old_program_opens_replaces_the_sockets_last_one() {
    let stages: [fn(&Router, Connection); 3] = [
        |router, tcp| drop(router.egress(&tcp.syn())),
        |router, tcp| _ = router.offload(0, tcp),
        |router, tcp| router.assert_sends(&router.establish(0, tcp), RST),
    ];
    with_each_layout(|router, plan| {
        for reach_stage in stages {
            let last = plan.connection();
            let new = Connection {
                isn: 1 << 30,
                ..last
            };
            let mut racing = as_old_program(router, new, stages[0]);
            reach_stage(router, last);
            let earlier = router.flow(last.key()).unwrap();
            racing.last_seen = earlier.last_seen;
            racing.race.started_us = earlier.race.started_us.wrapping_add(1);
            store_previous(router, new.key(), racing);
            let answer = new.syn_ack().to(plan.wan(1));
            assert_eq!(router.ingress(1, &answer), received(&new.syn_ack()));
            assert_eq!(router.flow_count(), 0);
            assert_eq!(router.egress(&new.up(ACK)).links(), [1]);
            assert_eq!(router.flow_count(), 1);
        }
    });
}

#[test]
fn a_connection_of_long_ago_does_not_replace_the_sockets_present_one() {
    with_each_layout(|router, plan| {
        let last = plan.connection();
        let mut old = as_old_program(router, last, |router, tcp| _ = router.establish(0, tcp));
        let isn = 1 << 30;
        let new = router.establish(1, Connection { isn, ..last });
        let present = router.flow(new.key()).unwrap();
        old.last_seen = present.last_seen - 1;
        // So long ago that the microseconds have wrapped.
        old.race.started_us = present.race.started_us.wrapping_add(1);
        store_previous(router, new.key(), old);
        router.assert_sends(&new, ACK);
    });
}

#[test]
fn a_race_that_an_old_program_decides_gets_no_second_winner() {
    with_each_layout(|router, plan| {
        let tcp = plan.connection();
        let won = as_old_program(router, tcp, |router, tcp| _ = router.win(1, tcp));
        router.egress(&tcp.syn());
        // On another CPU, the old program has got only as far as the election.
        let state = FlowState::RACING;
        store_previous(router, tcp.key(), Flow { state, ..won });
        let late = tcp.syn_ack().to(plan.wan(0));
        assert_eq!(router.ingress(0, &late), Fate::Dropped("lost_race"));
        store_previous(router, tcp.key(), won);
        assert_eq!(router.egress(&tcp.up(ACK)).links(), [1]);
        assert_eq!(router.flow_count(), 1);
    });
}

#[test]
fn datagram_flows_keep_their_link_whether_answered_or_not() {
    with_each_layout(|router, plan| {
        router.prefer(1);
        let queries = [1, 2].map(|server| udp(plan.client(1), plan.server(server)));
        router.offload_udp(&queries[0]);
        router.egress(&queries[1]);
        set_table_aside(router);
        for query in &queries {
            assert_eq!(router.egress(query), sent(1, &query.from(plan.wan(1))));
        }
        assert_eq!((router.flow_count(), router.flows().len()), (1, 2));
    });
}

#[test]
fn a_flow_that_has_ended_since_it_was_taken_over_does_not_come_back() {
    let endings: [fn(&Router, &Connection); 3] = [
        |router, tcp| router.assert_sends(tcp, RST),
        |router, tcp| router.expire(tcp.key()),
        |router, tcp| {
            router.assert_sends(tcp, RST);
            router.turn_queue_over();
        },
    ];
    with_each_layout(|router, _| {
        for (choice, end) in [0, 1].into_iter().flat_map(|n| endings.map(|end| (n, end))) {
            let tcp = old_connection(router, choice);
            adopt(router, tcp.key());
            end(router, &tcp);
            let ended = router.flow(tcp.key());
            adopt(router, tcp.key());
            assert_eq!((router.flow(tcp.key()), router.flow_count()), (ended, 0));
        }
    });
}

#[test]
fn a_flow_that_had_timed_out_without_being_admitted_is_left_behind() {
    with_each_layout(|router, plan| {
        let closed = router.establish(0, plan.connection());
        router.assert_sends(&closed, RST);
        router.egress(&plan.nth_connection(0).syn());
        // The table has no room for this one.
        let others = [1, 2].map(|n| router.establish(0, plan.nth_connection(n)));
        let query = udp(plan.client(2), plan.server(1));
        router.egress(&query);
        router.configure(|site| site.max_flows = 2);
        router.ingress(0, &query.reply().to(plan.wan(0)));
        others.iter().for_each(|tcp| router.expire(tcp.key()));
        router.let_pass(TIMEOUTS.udp + 1);
        let flows = router.flows();
        assert_eq!((router.flow_count(), flows.len()), (0, 3));
        set_table_aside(router);
        flows.iter().for_each(|(key, _)| adopt(router, *key));
        assert_eq!(router.flows(), []);
    });
}
