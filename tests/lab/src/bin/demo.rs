//! Two identical sites meet the same trouble on their first link. One has a fixed route and the
//! other runs synrace; real curl downloads are timed through both at the same moment.

use std::thread;
use std::time::Duration;

use synrace_lab::{Download, Family, Lab, Link, Site, ms};

const DOWNLOAD_BYTES: usize = 100_000;
const DOWNLOADS_PER_SCENE: usize = 4;
const GIVE_UP_SECONDS: u64 = 3;

struct Scene {
    name: &'static str,
    story: &'static str,
    stage: fn(&Lab),
}

const SCENES: [Scene; 4] = [
    Scene {
        name: "healthy",
        story: "wan1 has a round trip of 20 ms, wan2 of 50 ms",
        stage: |_| {},
    },
    Scene {
        name: "congested",
        story: "wan1 gains 200 ms of queueing delay and has 2 Mbit/s left",
        stage: |lab| set_first_link(lab, ms(220), 2),
    },
    Scene {
        name: "cut",
        story: "wan1 goes silent, with its carrier still up",
        stage: |lab| lab.wan(1).cut(),
    },
    Scene {
        name: "repaired",
        story: "wan1 is back at 20 ms",
        stage: |lab| set_first_link(lab, ms(20), 50),
    },
];

/// `None` is a download that curl gave up on.
type Attempt = Option<Download>;

fn main() {
    let (fixed, raced) = (build_site(), build_site());
    let agent = raced.start_agent("");
    println!(
        "Each line is one download of {} kB by curl, through two routers at once:",
        DOWNLOAD_BYTES / 1000
    );
    println!("one with a fixed route over wan1, and one running synrace.");

    let results = SCENES.map(|scene| (scene.name, play(&scene, &fixed, &raced)));

    println!(
        "\n$ synrace status\n{}",
        raced.router.synrace("status").stdout
    );
    println!("{:<12}{:<24}synrace", "Mean time", "fixed route");
    for (name, (fixed, raced)) in &results {
        println!("{name:<12}{:<24}{}", summarise(fixed), summarise(raced));
    }
    let mut through_synrace = results.iter().flat_map(|(_, (_, raced))| raced);
    assert!(
        through_synrace.all(Option::is_some),
        "a download through synrace failed"
    );
    println!(
        "\n{} races; every byte that arrived was checked.",
        agent.status().races
    );
}

fn build_site() -> Lab {
    let link =
        |rtt| Link::tap(rtt).conditions(|conditions| conditions.bits_per_second = Some(50_000_000));
    Site::with_links([link(ms(20)), link(ms(50))])
        .usual_firewall()
        .build()
}

fn set_first_link(lab: &Lab, rtt: Duration, megabits: u64) {
    lab.wan(1).change(|conditions| {
        conditions.delay = rtt / 2;
        conditions.bits_per_second = Some(megabits * 1_000_000);
        conditions.cut = false;
    });
}

fn play(scene: &Scene, fixed: &Lab, raced: &Lab) -> (Vec<Attempt>, Vec<Attempt>) {
    println!("\n{}: {}", scene.name, scene.story);
    (scene.stage)(fixed);
    (scene.stage)(raced);
    let download_through_both = |family| {
        let (fixed, raced) = thread::scope(|scope| {
            let fixed = scope.spawn(|| attempt(fixed, family));
            let raced = attempt(raced, family);
            (fixed.join().expect("the download is intact"), raced)
        });
        println!(
            "  IP{}   fixed route: {:<20} synrace: {}",
            format!("{family:?}").to_lowercase(),
            describe(fixed),
            describe(raced)
        );
        // Slow enough to read along.
        thread::sleep(ms(300));
        (fixed, raced)
    };
    Family::BOTH
        .into_iter()
        .cycle()
        .take(DOWNLOADS_PER_SCENE)
        .map(download_through_both)
        .unzip()
}

fn attempt(lab: &Lab, family: Family) -> Attempt {
    lab.try_download(
        lab.client(),
        family,
        DOWNLOAD_BYTES,
        &format!("--max-time {GIVE_UP_SECONDS}"),
    )
    .ok()
}

fn describe(attempt: Attempt) -> String {
    match attempt {
        Some(download) => format!(
            "{:>4} ms on wan{}",
            download.total_time.as_millis(),
            download.wan
        ),
        None => format!("nothing in {GIVE_UP_SECONDS} s"),
    }
}

fn summarise(attempts: &[Attempt]) -> String {
    let times: Vec<_> = attempts
        .iter()
        .flatten()
        .map(|download| download.total_time)
        .collect();
    let failed = attempts.len() - times.len();
    match times
        .iter()
        .sum::<Duration>()
        .checked_div(times.len() as u32)
    {
        None => format!("all {failed} failed"),
        Some(mean) if failed == 0 => format!("{} ms", mean.as_millis()),
        Some(mean) => format!("{} ms, {failed} failed", mean.as_millis()),
    }
}
