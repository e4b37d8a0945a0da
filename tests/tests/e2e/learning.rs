//! The algorithms that learn from real transfers.

use std::thread;

use synrace_lab::{Agent, Family, Lab, Link, Site, ms, wait_for, wait_until};

use crate::support::{drops, slow_and_fast};

const ADAPTIVE: &str = "algorithm = 'adaptive'";

/// `wan1` answers first, and carries 4 Mbit/s.
fn thin_and_wide() -> Lab {
    let lab = Site::with_links([Link::tap(ms(4)), Link::tap(ms(20))])
        .usual_firewall()
        .build();
    lab.wan(1)
        .change(|conditions| conditions.bits_per_second = Some(4_000_000));
    lab
}

/// An agent that has had one `transfer` on the thin link, and then three on the wide one.
///
/// A busy machine can hold up the agent, or a transfer on the wide link, which is then rightly left
/// for many flows. So each try has a new agent.
fn taught(lab: &Lab, config: &str, transfer: impl Fn() -> u8) -> Agent {
    wait_for("three transfers on the wide link", || {
        let mut agent = lab.start_agent_with_config(config);
        assert_eq!(transfer(), 1);
        if (0..3).all(|_| transfer() == 2) {
            return Some(agent);
        }
        agent.down();
        lab.router.run("rm /run/state/learned.json");
        None
    })
}

#[test]
fn adaptive_moves_downloads_and_uploads_to_the_wide_link() {
    for (family, fast_path) in [(Family::V4, "tc"), (Family::V6, "off")] {
        let lab = thin_and_wide();
        let config = format!("{ADAPTIVE}\nfast_path = '{fast_path}'");
        let agent = taught(&lab, &config, || {
            let connection = lab.connect(family);
            connection.exchange(300_000);
            let wan = connection.wan;
            connection.close();
            wan
        });
        let status = agent.status();
        let thin = status.link(1);
        assert!(thin.download_bits_per_second.is_some() && thin.upload_bits_per_second.is_some());
        assert!(
            agent.metric(r#"synrace_capacity_bytes_per_second{direction="upload",wan="wan1"}"#)
                > 0.0
        );
    }
}

#[test]
fn adaptive_spreads_a_burst_that_a_race_would_herd() {
    let lab = Site::with_links([Link::tap(ms(10)), Link::tap(ms(20))]).build();
    let _agent = lab.start_agent_with_config(ADAPTIVE);
    let listener = lab.listen(Family::V4);
    let server = listener.local_addr().unwrap();
    wait_until("a burst with a quarter on each link", || {
        let _open: Vec<_> = thread::scope(|scope| {
            let dials = [(); 20].map(|()| scope.spawn(|| lab.client().dial(0, server).unwrap()));
            dials.map(|dial| dial.join().unwrap()).into()
        });
        let links = [(); 20].map(|()| lab.wan_of(listener.accept().unwrap().1.ip()));
        (5..=15).contains(&links.iter().filter(|wan| **wan == 1).count())
    });
}

#[test]
fn adaptive_keeps_what_it_has_learned_through_a_restart() {
    let lab = thin_and_wide();
    let config = format!("{ADAPTIVE}\naffinity = 'flow'");
    let next = || lab.download(Family::V4, 600_000).wan;
    let mut agent = taught(&lab, &config, next);
    let learned = agent.status().link(1).download_bits_per_second.unwrap();
    // Nothing stays in the kernel, as after a reboot.
    agent.down();
    let mut agent = lab.start_agent_with_config(&config);
    assert_eq!(
        agent.status().link(1).download_bits_per_second,
        Some(learned)
    );
    assert_eq!(next(), 2);

    agent.down();
    lab.router
        .write("/run/state/learned.json", "{\"saved_at\": 1");
    let agent = lab.start_agent_with_config(&config);
    assert!(agent.log().contains("adaptive learns afresh"));
    assert_eq!(agent.status().link(1).download_bits_per_second, None);
}

#[test]
fn an_answer_on_the_favoured_link_does_not_wait_for_the_agent() {
    let lab = slow_and_fast().build();
    let agent = lab.start_agent_with_config(ADAPTIVE);
    for family in Family::BOTH {
        wait_until("ten downloads without a held answer", || {
            let before = drops(&agent, "head_start");
            (0..10).all(|_| lab.download(family, 20_000).wan == 2)
                && drops(&agent, "head_start") == before
        });
    }
}

#[test]
fn each_bandit_learns_the_wide_link_without_a_race() {
    let lab = thin_and_wide();
    for algorithm in ["epsilon-greedy", "ucb", "thompson"] {
        let mut agent =
            lab.start_agent_with_config(&format!("[[rule]]\nalgorithm = '{algorithm}'"));
        wait_until("odds that favour the wide link", || {
            lab.download(Family::V4, 150_000);
            let dump = lab
                .router
                .run("bpftool map dump pinned /sys/fs/bpf/synrace/odds");
            let pairs: serde_json::Value = serde_json::from_str(&dump).unwrap();
            let odds = |slot: usize| pairs[0]["value"]["links"][slot].as_u64().unwrap_or(0);
            odds(1) > 5 * odds(0) && agent.status().link(2).download_bits_per_second.is_some()
        });
        wait_until("five in a row on it", || {
            (0..5).all(|_| lab.download(Family::V4, 150_000).wan == 2)
        });
        assert_eq!(agent.status().races, 0);
        agent.down();
    }
}
