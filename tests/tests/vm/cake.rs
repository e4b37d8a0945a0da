//! CAKE: the manual's recipe, and its fairness between hosts, for which it asks conntrack who has sent a packet.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use synrace_lab::emulator::Direction;
use synrace_lab::{Connection, Family, Lab, Link, Site, addresses, ms, wait_until};

/// The second client's share of the first 600 KB, when it has one upload and the first has seven.
fn lone_uploads_share(lab: &Lab) -> f64 {
    const TOTAL: usize = 600_000;
    let listener = lab.listen(Family::V4);
    let open = |client: usize| lab.connect_from(&lab.clients[client], 0, &listener);
    let uploads = [1, 0, 0, 0, 0, 0, 0, 0].map(open);
    let total = AtomicUsize::new(0);
    let upload = |Connection { client, server, .. }: &Connection| {
        let (mut client, mut server) = (client, server);
        // With this much under way, each upload always has a packet in the queue.
        let (mut block, mut received) = ([0; 4000], 0);
        (0..5).for_each(|_| client.write_all(&block).unwrap());
        while total.fetch_add(block.len(), Relaxed) < TOTAL {
            server.read_exact(&mut block).unwrap();
            client.write_all(&block).unwrap();
            received += block.len();
        }
        received
    };
    let received = thread::scope(|scope| {
        let threads = uploads.each_ref().map(|one| scope.spawn(|| upload(one)));
        threads.map(|thread| thread.join().unwrap())
    });
    received[0] as f64 / TOTAL as f64
}

#[test]
fn a_host_with_one_upload_gets_as_much_as_a_host_with_many() {
    let site = Site::with_links([Link::veth(), Link::veth()]).clients(2);
    let lab = site.usual_firewall().build();
    let agent = lab.start_agent_with_config("[[rule]]\nvia = ['wan2']\nfallback = 'drop'");
    let shape = |keyword| {
        let cake = format!("cake bandwidth 600kbit rtt 2s besteffort dual-srchost {keyword}");
        lab.router
            .run(&format!("tc qdisc replace dev wan2 root {cake}"));
        agent.order("reload");
    };
    shape("nonat");
    let share = lone_uploads_share(&lab);
    assert!(share < 0.25, "without `nat` it got {share}");
    shape("nat");
    let share = lone_uploads_share(&lab);
    assert!(share > 0.35, "with `nat` it got {share}");

    assert!(lab.router.synrace("status").stdout.contains("CAKE's `nat`"));
    let check = lab.router.synrace("check --lan lan --skip-netfilter");
    assert!(check.stdout.contains("CAKE's `nat` on wan2"), "{check:?}");
}

/// The commands of `docs/calls.md`, at a tenth of their rates.
fn recipe() -> Vec<String> {
    let blocks = include_str!("../../../docs/calls.md")
        .split("```sh\n")
        .skip(1);
    let lines = blocks.flat_map(|block| block.split("```").next().unwrap().lines());
    lines.map(|line| line.replace("mbit", "00kbit")).collect()
}

#[test]
fn the_manuals_recipe_empties_the_modems_queue() {
    let lab = Site::with_links([Link::tap(ms(10))])
        .usual_firewall()
        .build();
    for (direction, rate) in [(Direction::Up, 1_000_000), (Direction::Down, 5_000_000)] {
        lab.wan(1)
            .change_one_way(direction, |link| link.bits_per_second = Some(rate));
    }
    let agent = lab.start_agent("");
    let queue = || agent.status().link(1).queueing_delay_seconds;
    let call = lab.call(addresses::server(Family::V4));
    wait_until("the idle link to be timed", || queue().is_some());
    let _upload = lab.connect(Family::V4).keep_uploading();
    wait_until("the queue to show", || queue() > Some(0.3));

    recipe()
        .iter()
        .for_each(|command| drop(lab.router.run(command)));
    wait_until("the queue to go", || {
        queue().is_some_and(|seconds| seconds < 0.03)
    });
    call.await_echo_as(lab.wan(1).address(Family::V4));
    let shaped = || {
        let statistics = lab.router.run("tc -s -j qdisc show dev ifb-wan1");
        serde_json::from_str::<serde_json::Value>(&statistics).unwrap()[0]["bytes"]
            .as_u64()
            .unwrap()
    };
    for family in Family::BOTH {
        let before = shaped();
        lab.download(family, 300_000);
        assert!(shaped() - before > 300_000);
    }
}
