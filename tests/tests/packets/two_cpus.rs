//! Packets that compete for one entry, on two CPUs at once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use synrace_common::{Census, CpuState};

use crate::rig::*;

const ROUNDS: usize = 20;

/// Runs each pair of frames through its program at the same moment, each on its own CPU and on the
/// matching one of `links`. Returns the packets that the program let go on.
fn in_step(
    router: &Router,
    program: &str,
    links: [usize; 2],
    pairs: &[[Vec<u8>; 2]],
) -> Vec<[Option<Bytes>; 2]> {
    in_step_with(router, links, pairs, [program; 2])
}

fn in_step_with(
    router: &Router,
    links: [usize; 2],
    pairs: &[[Vec<u8>; 2]],
    programs: [&str; 2],
) -> Vec<[Option<Bytes>; 2]> {
    let arrivals = &AtomicUsize::new(0);
    let run_on = |cpu: usize| {
        pin_to_cpu(cpu);
        let context = router.context(Side::Wan(links[cpu]));
        let run = |(pair, step): (&[Vec<u8>; 2], usize)| {
            arrivals.fetch_add(1, Ordering::SeqCst);
            // A sleeping barrier would part the threads by far more than a program's running time.
            // The wait is bounded, so a busy machine costs overlap and not time.
            for _ in 0..20_000 {
                if arrivals.load(Ordering::SeqCst) >= 2 * step {
                    break;
                }
            }
            let (verdict, frame) = router.run_tc(programs[cpu], context, &pair[cpu]);
            (verdict == TC_CONTINUE).then(|| Bytes(frame[ETHERNET..].to_vec()))
        };
        pairs.iter().zip(1..).map(run).collect::<Vec<_>>()
    };
    let [first, second] = thread::scope(|scope| {
        [0, 1]
            .map(|cpu| scope.spawn(move || run_on(cpu)))
            .map(|thread| thread.join().unwrap())
    });
    first.into_iter().zip(second).map(Into::into).collect()
}

fn connections(plan: Plan) -> Vec<Connection> {
    (0..MAX_FLOWS / 2).map(|n| plan.nth_connection(n)).collect()
}

#[test]
fn of_two_answers_exactly_one_is_delivered() {
    with_router(2, |router, plan| {
        let races = connections(plan);
        let answers_to = |tcp: &Connection| {
            [0, 1].map(|link| {
                Side::Wan(link).frame(&tcp.syn_ack().to(at_port(plan.wan(link), tcp.wan.port())))
            })
        };
        let answers: Vec<_> = races.iter().map(answers_to).collect();
        for _ in 0..ROUNDS {
            router.start_afresh();
            for tcp in &races {
                router.egress(&tcp.syn());
            }
            for (tcp, delivered) in
                races
                    .iter()
                    .zip(in_step(router, "wan_ingress", [0, 1], &answers))
            {
                let mut expected = [None, None];
                expected[usize::from(router.flow(tcp.key()).unwrap().link)] =
                    Some((&tcp.syn_ack()).into());
                assert_eq!(delivered, expected);
            }
            assert_eq!(router.take_news().len(), 2 * races.len());
        }
    });
}

#[test]
fn of_two_hosts_exactly_one_gets_the_port() {
    let openers: [fn(&Connection) -> [Packet; 2]; 2] = [
        |tcp| [tcp.syn(), tcp.syn_ack()],
        |tcp| [udp(tcp.client, tcp.server), udp(tcp.server, tcp.client)],
    ];
    with_router(1, |router, plan| {
        for opener in openers {
            let rivals = |tcp: &Connection| {
                [1, 2].map(|host| {
                    opener(&plan.connection_from(at_port(plan.client(host), tcp.client.port())))
                })
            };
            let exchanges: Vec<_> = connections(plan)[..64].iter().map(rivals).collect();
            let frames: Vec<_> = exchanges
                .iter()
                .map(|pair| {
                    pair.each_ref()
                        .map(|[request, _]| steered_frame(0, request))
                })
                .collect();
            // Both may find a flow there that has timed out, a third host's or one of their own.
            let last_holders = [None, Some(3), Some(1), Some(2)];
            for last_holder in last_holders.repeat(ROUNDS / 2) {
                router.start_afresh();
                if let Some(host) = last_holder.map(|host| plan.client(host)) {
                    for [[request, _], _] in &exchanges {
                        router.egress(&request.from(at_port(host, request.source.port())));
                    }
                }
                router.let_pass(TIMEOUTS.udp + 1);
                let departures = in_step(router, "wan_egress", [0, 0], &frames);
                for ([_, reply], left) in
                    exchanges.iter().flatten().zip(departures.iter().flatten())
                {
                    let [wan, _] = left
                        .as_ref()
                        .and_then(Bytes::ends)
                        .expect("the request left");
                    assert_eq!(router.ingress(0, &reply.to(wan)), received(reply));
                }
                router.audit();
            }
        }
    });
}

#[test]
fn a_port_is_not_taken_from_a_flow_that_is_being_established() {
    with_router(1, |router, plan| {
        let holders = &connections(plan)[..64];
        let rival =
            |tcp: &Connection| plan.connection_from(at_port(plan.client(2), tcp.client.port()));
        let frames: Vec<_> = (holders.iter())
            .map(|tcp| {
                [
                    Side::Wan(0).frame(&tcp.syn_ack().to(tcp.wan)),
                    steered_frame(0, &rival(tcp).syn()),
                ]
            })
            .collect();
        let acks: Vec<_> = (holders.iter())
            .map(|tcp| {
                [
                    tcp.up(ACK),
                    rival(tcp)
                        .syn()
                        .from(at_port(plan.client(3), tcp.client.port())),
                ]
            })
            .map(|pair| pair.map(|packet| steered_frame(0, &packet)))
            .collect();
        for _ in 0..ROUNDS {
            router.start_afresh();
            holders
                .iter()
                .for_each(|tcp| drop(router.egress(&tcp.syn())));
            let at_answer = in_step_with(router, [0, 0], &frames, ["wan_ingress", "wan_egress"]);
            let at_ack = in_step(router, "wan_egress", [0, 0], &acks);
            for (tcp, [own, rivals]) in holders.iter().cycle().zip(at_answer.iter().chain(&at_ack))
            {
                let [wan, _] = rivals.as_ref().and_then(Bytes::ends).expect("the SYN left");
                assert!(own.is_some() && wan != tcp.wan);
                assert_eq!(router.flow(tcp.key()).unwrap().client(), tcp.client);
            }
            assert_eq!(router.flow_count() as usize, holders.len());
        }
    });
}

#[test]
fn two_cpus_that_open_one_sockets_flow_open_it_once() {
    with_router(1, |router, plan| {
        let queries: Vec<_> = (1..=64)
            .map(|host| udp(plan.client(host), plan.server(1)))
            .collect();
        let frames: Vec<_> = (queries.iter())
            .map(|query| [0, 1].map(|_| steered_frame(0, query)))
            .collect();
        for _ in 0..ROUNDS {
            router.start_afresh();
            for [first, second] in in_step(router, "wan_egress", [0, 0], &frames) {
                assert!(first.is_some());
                assert_eq!(first, second);
            }
            assert_eq!(router.flows().len(), queries.len());
            router.audit();
        }
    });
}

#[test]
fn the_counts_stay_exact_while_each_cpu_takes_many_places_at_a_time() {
    with_router(1, |router, plan| {
        let open = connections(plan);
        let frames = |flags| -> Vec<_> {
            // Each CPU has half of the flows, and then both have the same.
            let frame = |tcp: &Connection| steered_frame(0, &tcp.up(flags));
            let (halves, shared) = open.split_at(open.len() / 2);
            let halves = halves.chunks(2).map(|two| [frame(&two[0]), frame(&two[1])]);
            halves
                .chain(shared.iter().map(|tcp| [frame(tcp), frame(tcp)]))
                .collect()
        };
        let mut has_batched = false;
        for _ in 0..ROUNDS {
            router.start_afresh();
            router.configure(|site| site.max_flows = 1 << 20);
            open.iter().for_each(|tcp| _ = router.win(0, *tcp));
            in_step(router, "wan_egress", [0, 0], &frames(ACK));
            assert_eq!(router.flow_count() as usize, open.len());
            has_batched |= router.read::<Census>("census").created > open.len() as u64;
            in_step(router, "wan_egress", [0, 0], &frames(RST));
            assert_eq!(router.flow_count(), 0);
            let cpus = router.read_per_cpu::<CpuState>("per_cpu");
            let created: u64 = cpus.iter().map(|cpu| cpu.admissions.created).sum();
            assert_eq!(created, open.len() as u64);
        }
        assert!(has_batched);
    });
}

#[test]
fn a_flow_in_use_on_an_idle_cpu_outlasts_a_flood_on_another() {
    with_router(1, |router, plan| {
        // It is the flooding host's own, so nothing but its use can spare it.
        let query = udp(plan.client(FLOODER), plan.server(1));
        let key = key_of(&query.from(plan.wan(0)));
        for round in 0..8 {
            pin_to_cpu(1);
            router.egress(&query);
            pin_to_cpu(0);
            router.flood_with_syns(round * QUEUE_SLOTS / 4..(round + 1) * QUEUE_SLOTS / 4);
            assert_eq!(
                router.flow(key).map(|flow| flow.packets[0]),
                Some(u64::from(round) + 1)
            );
        }
    });
}

#[test]
fn an_entry_that_a_cpu_with_a_later_clock_has_refreshed_is_live() {
    with_router(1, |router, plan| {
        let query = udp(plan.client(1), plan.server(1));
        router.egress(&query);
        router.let_pass(30u32.wrapping_neg());
        assert_eq!(
            router.ingress(0, &query.reply().to(plan.wan(0))),
            received(&query.reply())
        );
        assert_ne!(
            router
                .egress(&udp(plan.client(2), plan.server(2)))
                .wan_port(),
            CLIENT_PORT
        );
    });
}
