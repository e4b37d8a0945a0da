//! A subtunnel fills its link, and not the link's buffer.

use std::time::Duration;

use super::applications::{Applications, sending};
use super::network::{Wan, ms, wan};
use super::simulation::Direction::Down;
use super::simulation::Simulation;
use super::streams::proxy;

fn download(megabits: u32, rtt_ms: u64) -> (Simulation, Applications) {
    let bloated = Wan {
        queue_bytes: 1_500_000,
        ..wan(megabits, rtt_ms)
    };
    let (mut sim, mut applications) = proxy(&[bloated], 1);
    applications.connect(&mut sim, sending(0), sending(u64::MAX));
    (sim, applications)
}

/// The share of the link's rate that the download gets in the next `seconds`, and the SRTT then.
fn watch((sim, applications): &mut (Simulation, Applications), seconds: u64) -> (f64, Duration) {
    let before = applications.pairs[0].client.received;
    applications.run_until(sim, |_, _, time| time.as_secs() >= seconds);
    let megabits = (applications.pairs[0].client.received - before) as f64 * 8e-6 / seconds as f64;
    let srtt = sim.report(Down).subtunnels[0].srtt_seconds.unwrap();
    (
        megabits / sim.network.wans[0].megabits,
        Duration::from_secs_f64(srtt),
    )
}

#[test]
fn the_queue_stays_short_as_the_rate_changes() {
    for rtt in [5, 200] {
        let mut site = download(8, rtt);
        for megabits in [8.0, 3.0, 6.0] {
            site.0.network.wans[0].megabits = megabits;
            watch(&mut site, 6);
            let (share, srtt) = watch(&mut site, 8);
            assert!(
                share > 0.9 && srtt < ms(2 * rtt + 60),
                "{rtt} {megabits} {share} {srtt:?}"
            );
        }
    }
}

#[test]
fn a_delay_that_others_cause_does_not_starve_it() {
    let mut site = download(8, 20);
    watch(&mut site, 3);
    site.0.network.wans[0].rtt = ms(150);
    let (yielding, later) = (watch(&mut site, 10).0, watch(&mut site, 5).0);
    assert!(yielding > 0.3 && later > 0.85, "{yielding} {later}");
}
