//! The main job: with paths of 120 ms and 80 ms, every download takes the faster one.

use std::thread;

use synrace_lab::agent::FastPathPackets;
use synrace_lab::{Family, Link, Site, ms, retry_missed_deadline};

use crate::support::{assert_no_half_open, assert_no_syn_retransmitted};

const DOWNLOADS_PER_FAMILY: usize = 20;
const AT_ONCE: usize = 4;
const BYTES: usize = 500_000;
/// Half of the data segments. Each flow starts on the kernel's path, but the ACKs count too.
const MOST_PACKETS: u64 = (2 * DOWNLOADS_PER_FAMILY * BYTES / 1448 / 2) as u64;

fn download_all_on_the_faster_link(fast_path: &str) -> FastPathPackets {
    let lab = Site::with_links([Link::tap(ms(120)), Link::tap(ms(80))])
        .xdp_ready_lan()
        .build();
    let agent = lab.start_agent(&format!("--fast-path {fast_path}"));
    for family in Family::BOTH {
        thread::scope(|scope| {
            for _ in 0..AT_ONCE {
                scope.spawn(|| {
                    for _ in 0..DOWNLOADS_PER_FAMILY / AT_ONCE {
                        assert_eq!(lab.download(family, BYTES).wan, 2, "{family:?}");
                    }
                });
            }
        });
    }
    assert_no_half_open(&lab);
    assert_no_syn_retransmitted(lab.client());
    assert_eq!(lab.http.requests().len(), 40);
    let status = agent.status();
    assert_eq!(
        (status.races, status.link(1).wins, status.link(2).wins),
        (40, 0, 40)
    );
    status.fast_path_packets
}

#[test]
fn twenty_of_twenty_with_xdp() {
    retry_missed_deadline(|| {
        let packets = download_all_on_the_faster_link("xdp");
        assert!(packets.xdp > MOST_PACKETS, "{packets:?}");
    });
}

#[test]
fn twenty_of_twenty_with_tc() {
    retry_missed_deadline(|| {
        let packets = download_all_on_the_faster_link("tc");
        assert!(packets.tc > MOST_PACKETS && packets.xdp == 0, "{packets:?}");
    });
}

#[test]
fn twenty_of_twenty_with_no_fast_path() {
    retry_missed_deadline(|| {
        let packets = download_all_on_the_faster_link("off");
        assert_eq!((packets.xdp, packets.tc), (0, 0));
    });
}
