//! CAKE's fairness between hosts, for which it asks conntrack who has sent a translated packet.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use synrace_lab::{Connection, Family, Lab, Link, Site};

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
