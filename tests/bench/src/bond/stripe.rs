//! One flow over all links, with the scheduler `stripe`.

use std::time::Instant;

use synrace_lab::emulator::Direction;
use synrace_lab::{Family, addresses, wait_until};
use synrace_testbed::{Bulk, Carrier, Line, Testbed, quantile};

use super::bulk::{USUAL, bulk_rounds, rate_sum, side_by_side};
use super::echo;
use crate::report::Report;
use crate::sample::Sample;
use crate::verdict::{DELAY, LINK_SHARE};

const DOWNLOAD: Bulk = Bulk::downloads(1, 4, 8);
const QUIC_BYTES: u32 = 60_000_000;

pub fn measure(report: &mut Report, rounds: usize) {
    let entries = [DOWNLOAD, DOWNLOAD.going(Direction::Up)].map(|bulk| (Carrier::Stripe, bulk));
    let logs = bulk_rounds("One striped flow", &USUAL, entries, rounds);
    for (index, name) in ["download", "upload"].into_iter().enumerate() {
        let share = Sample::of(&logs, |logs| {
            100.0 * logs[index].goodput() / rate_sum(&USUAL)
        });
        report.add(
            format!("Stripe, one TCP {name}: of the links' sum"),
            &share,
            LINK_SHARE,
        );
    }
    let lossy = [
        USUAL[0],
        Line {
            loss: 0.01,
            ..USUAL[1]
        },
    ];
    let entries = [Carrier::Stripe, Carrier::Wan1].map(|carrier| (carrier, DOWNLOAD));
    let logs = bulk_rounds(
        "The same with 1% loss on the slower link",
        &lossy,
        entries,
        rounds,
    );
    let share = Sample::of(&logs, |logs| 100.0 * logs[0].goodput() / logs[1].goodput());
    report.add(
        "Stripe, 1% loss on the slower link: of the best link",
        &share,
        LINK_SHARE,
    );

    // Each one's Mbit/s, and the median of a ping beside it.
    let round = |seed| {
        let beds =
            [Carrier::Stripe, Carrier::Htmt].map(|carrier| Testbed::shaped(carrier, &USUAL, seed));
        let outcomes = side_by_side(&beds, |_, bed| {
            echo::round_trips(&bed.lab, &echo::client(&bed.lab), || download_by_quic(bed))
        });
        Vec::from_iter(
            outcomes
                .into_iter()
                .map(|((pings, rate), _)| (rate, quantile(&pings, 0.5))),
        )
    };
    let rounds = Vec::from_iter((1..=rounds as u64).map(round));
    for (index, name) in ["Stripe", "Htmt"].into_iter().enumerate() {
        let share = Sample::of(&rounds, |both| 100.0 * both[index].0 / rate_sum(&USUAL));
        report.add(
            format!("{name}, one QUIC download: of the links' sum"),
            &share,
            LINK_SHARE,
        );
        report.add(
            format!("{name}, a ping beside it"),
            &Sample::of(&rounds, |both| both[index].1),
            DELAY,
        );
    }
}

/// In Mbit/s, from the client's start to its end.
fn download_by_quic(bed: &Testbed) -> f64 {
    let (server, address) = (&bed.lab.server, addresses::server(Family::V4));
    server.run("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout /run/key -out /run/certificate");
    server.run(&format!("truncate --size {QUIC_BYTES} /run/file"));
    let _server = server.spawn(&format!(
        "gtlsserver --quiet -d /run {address} 443 /run/key /run/certificate"
    ));
    wait_until("the server to listen", || {
        server.run("ss -Hnul sport = :443").contains(":443")
    });
    let start = Instant::now();
    let fetch = format!(
        "gtlsclient --quiet --exit-on-all-streams-close --download=/run {address} 443 https://localhost/file"
    );
    let mut client = bed.lab.client().command("sh");
    assert!(
        client
            .args(["-c", &format!("timeout 60 {fetch}")])
            .status()
            .is_ok_and(|status| status.success())
    );
    let seconds = start.elapsed().as_secs_f64();
    assert_eq!(
        bed.lab.client().run("stat --format %s /run/file").trim(),
        QUIC_BYTES.to_string()
    );
    f64::from(QUIC_BYTES) * 8e-6 / seconds
}
