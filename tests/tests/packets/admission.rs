//! What happens when the tables fill.

use libbpf_rs::MapCore;
use synrace_common::{FlowUpdate, UpdateKind};

use crate::rig::*;

fn establish_many(router: &Router, count: u32) -> Vec<Connection> {
    (0..count)
        .map(|n| router.establish(n as usize % 2, router.plan.nth_connection(n)))
        .collect()
}

#[test]
fn a_syn_flood_evicts_no_established_flow_even_if_answered() {
    for agent in [Agent::Present, Agent::Dead] {
        with_router(2, |router, plan| {
            router.set_agent(agent);
            let idle = establish_many(router, MAX_FLOWS / 4);
            for n in 0..10 * table_size() {
                let tcp = plan.nth_connection(MAX_FLOWS + n);
                let answer = Side::Wan(0).frame(&tcp.syn_ack().to(tcp.wan));
                let context = router.context(Side::Wan(0));
                router.run_tc("wan_egress", context, &steered_frame(0, &tcp.syn()));
                router.run_tc("wan_ingress", context, &answer);
                router.links[1].take_frames();
            }
            for tcp in &idle {
                router.assert_sends(tcp, ACK);
                router.assert_receives(tcp, ACK);
            }
            assert_eq!(router.flow_count(), MAX_FLOWS / 2);
            let newcomer = router.establish(1, plan.connection());
            assert!(router.flow(newcomer.key()).is_some());
        });
    }
}

#[test]
fn a_full_table_turns_away_the_lan_but_not_the_router() {
    with_router(2, |router, plan| {
        let open = establish_many(router, MAX_FLOWS);
        assert_eq!(router.flow_count(), MAX_FLOWS);
        let newcomer = plan.connection();
        assert_eq!(router.egress(&newcomer.syn()), Fate::Dropped("table_full"));
        let own = plan.connection_from(at_port(plan.wan(0), 50_000));
        assert_eq!(router.egress(&own.syn()), sent(0, &own.syn()));
        router.assert_sends(&open[0], RST);
        router.establish(0, newcomer);
        assert_eq!(router.flow_count(), MAX_FLOWS);
    });
}

#[test]
fn datagrams_still_flow_when_the_table_is_full() {
    with_router(2, |router, plan| {
        establish_many(router, MAX_FLOWS);
        let query = udp(plan.client(1), plan.server(1));
        assert_eq!(router.egress(&query), sent(0, &query.from(plan.wan(0))));
        assert_eq!(
            router.ingress(0, &query.reply().to(plan.wan(0))),
            received(&query.reply())
        );
        assert_eq!(router.flow_count(), MAX_FLOWS);
    });
}

#[test]
fn without_the_agent_a_full_table_still_admits_real_connections() {
    with_router(2, |router, plan| {
        establish_many(router, MAX_FLOWS);
        router.set_agent(Agent::Dead);
        let newcomer = router.establish(1, plan.connection());
        assert!(router.flow(newcomer.key()).is_some());
    });
}

#[test]
fn evicted_flows_take_up_room_until_they_are_written_off() {
    with_router(2, |router, plan| {
        let flows = router.machine.map("flows");
        for tcp in &establish_many(router, MAX_FLOWS)[..3] {
            flows.delete(bytemuck::bytes_of(&tcp.key())).unwrap();
        }
        let syn = plan.connection().syn();
        assert_eq!(router.egress(&syn), Fate::Dropped("table_full"));
        router.update_flows(&[FlowUpdate {
            kind: UpdateKind::WRITE_OFF,
            expected: 3,
            ..FlowUpdate::default()
        }]);
        assert_eq!(router.flow_count(), MAX_FLOWS - 3);
        assert_eq!(router.egress(&syn).links(), [0, 1]);
    });
}

#[test]
fn a_new_race_outlives_the_finished_ones_that_fill_its_map() {
    with_router(2, |router, plan| {
        let entries = router.machine.map("transients").max_entries();
        let mut connections = (0..).map(|n| plan.nth_connection(n));
        for _ in 0..3 * entries / 50 {
            let racing: Vec<_> = connections.by_ref().take(50).collect();
            racing.iter().for_each(|tcp| _ = router.egress(&tcp.syn()));
            for tcp in racing {
                assert!(router.transient(tcp.key()).is_some(), "a race was evicted");
                let tcp = Connection {
                    link: 0,
                    wan: at_port(plan.wan(0), tcp.key().wan_port),
                    ..tcp
                };
                router.answer(&tcp, &tcp.syn_ack());
                router.assert_sends(&tcp, RST);
            }
        }
    });
}
