//! How long a call and a ping fall silent when their link does, and how soon that link is used again.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use synrace_lab::{Agent, Family, Lab, Link, Site, addresses, ms, wait_until};

use crate::report::Report;
use crate::sample::Sample;
use crate::verdict::{DELAY, Margin, Metric, WORST_DELAY};

const RETURN: Metric = Metric::shown(" s", 1).lower(Margin::Share(0.25));

/// The third outage in a row counts as flapping.
const OUTAGES: usize = 3;
/// Each has a lab of its own. They mostly wait, so they run side by side.
const FAMILIES: [Family; 2] = Family::BOTH;

struct Outage {
    call_gap: Duration,
    ping_gap: Duration,
    back_in_use: Duration,
}

pub fn measure(report: &mut Report) {
    for rtt in [20, 100] {
        let links = [Link::tap(ms(rtt)), Link::tap(ms(rtt))];
        let site = Site::with_links(links).usual_firewall();
        let labs = FAMILIES.map(|_| site.clone().build());
        // Soft affinity would keep the lab's one pair of hosts where the outage has put it.
        let agents = labs
            .each_ref()
            .map(|lab| lab.start_agent_with_config("affinity = 'flow'"));
        let series = thread::scope(|scope| {
            let start = |n: usize| {
                let (lab, agent) = (&labs[n], &agents[n]);
                scope.spawn(move || [(); OUTAGES].map(|()| cut_and_mend(lab, agent, FAMILIES[n])))
            };
            [start(0), start(1)].map(|trial| trial.join().expect("the outages end"))
        });
        let all: Vec<_> = series.iter().flatten().collect();
        let single: Vec<_> = series.iter().flat_map(|s| &s[..OUTAGES - 1]).collect();
        let flapping: Vec<_> = series.iter().map(|s| &s[OUTAGES - 1]).collect();
        let mut add = |name, outages: &[&Outage], figure: fn(&&Outage) -> f64, metric| {
            let sample = Sample::of(outages, figure);
            report.add(format!("{name}, {rtt} ms RTT"), &sample, metric);
        };
        let back = |outage: &&Outage| outage.back_in_use.as_secs_f64();
        add(
            "Gap in a UDP call",
            &all,
            |o| o.call_gap.as_secs_f64() * 1e3,
            DELAY,
        );
        add(
            "Gap in a ping",
            &all,
            |o| o.ping_gap.as_secs_f64() * 1e3,
            DELAY,
        );
        add("Returned link in use", &single, back, RETURN);
        add("Flapping link in use", &flapping, back, RETURN);
        let gaps = all
            .iter()
            .map(|outage| outage.call_gap.max(outage.ping_gap));
        let longest = Sample::single(gaps.max().unwrap_or_default().as_secs_f64() * 1e3);
        report.add(format!("Longest gap, {rtt} ms RTT"), &longest, WORST_DELAY);
    }
}

fn cut_and_mend(lab: &Lab, agent: &Agent, family: Family) -> Outage {
    let server = addresses::server(family);
    let [first, second] = [1, 2].map(|wan| lab.wan(wan).address(family));
    let (call, ping) = (lab.call(server), lab.ping(server));
    call.await_echo_as(first);
    ping.await_replies();
    // Out of step with the agent's timers.
    sleep(ms(fastrand::u64(500..750)));
    lab.wan(1).cut();
    call.await_echo_as(second);
    ping.await_replies();
    let (call_gap, ping_gap) = (call.longest_gap(), ping.longest_gap());
    assert_eq!(agent.status().link(2).state, "up");

    sleep(ms(fastrand::u64(..500)));
    lab.wan(1).mend();
    let mended_at = Instant::now();
    wait_until("a new call to take the returned link", || {
        let call = lab.call(server);
        wait_until("an echo", || !call.route().is_empty());
        call.route() == [first]
    });
    Outage {
        call_gap,
        ping_gap,
        back_in_use: mended_at.elapsed(),
    }
}
