//! Who gets the capacity of a bond that is overloaded, or limited by its hub.

use std::time::{Duration, Instant};

use synrace_lab::{Family, Hub, addresses, ms, wait_until};

use super::sites::*;
use crate::traffic::sites::side_by_side;
use crate::traffic::sockets::{Call, udp};

#[test]
fn a_stream_with_priority_gets_more_than_its_share_of_an_overloaded_tunnel() {
    let slow = || narrow(10).conditions(|conditions| conditions.bits_per_second = Some(1_000_000));
    let lab = site([slow(), slow()]).build();
    let rules = format!("[[rule]]\nport = 5000\nvia = 'bond'\npriority = 'high'\n{ONLY_BOND}");
    let (_hub, _agent) = (lab.start_hub(), lab.start_bonded_agent(TUNNEL, &rules));
    for family in Family::BOTH {
        let calls = Vec::from_iter((5000..5010).map(|port| {
            let server = udp(&lab.server, (addresses::server(family), port));
            Call::to(udp(lab.client(), (family.any(), 0)), server)
        }));
        calls
            .iter()
            .for_each(|call| call.client.set_nonblocking(true).unwrap());
        // Each stream has 0.5 Mbit/s, and a fair share is under 0.2.
        wait_until("priority to keep its stream whole", || {
            let mut arrived = [0; 10];
            for round in 0..250 {
                for (call, count) in calls.iter().zip(&mut arrived) {
                    if round < 200 {
                        call.server.send_to(&[0; 1000], call.seen_as).unwrap();
                    }
                    while call.client.recv(&mut [0]).is_ok() {
                        *count += 1;
                    }
                }
                std::thread::sleep(ms(16));
            }
            arrived[0] >= 180 && arrived[1..].iter().sum::<u32>() < 9 * 120
        });
    }
}

#[test]
fn a_download_does_not_beat_the_peers_rate() {
    side_by_side(&MODES, |mode| {
        let lab = two_veths().build();
        let file = lab.write_hub_config(&[&lab.router]);
        lab.hub()
            .write(file, &(lab.hub().read(file) + "max_rate = '4 Mbit/s'\n"));
        let _both = (
            Hub::start(lab.hub(), file),
            lab.start_bonded_agent(mode, ONLY_BOND),
        );
        let start = Instant::now();
        lab.download(Family::V4, 1_000_000);
        assert!(start.elapsed() > Duration::from_millis(1800));
    });
}
