//! `synrace top` on a pseudo-terminal.

use nix::sys::signal::Signal;
use synrace_lab::{Family, Host, Terminal, addresses, agent, wait_until};

use crate::support::slow_and_fast;

fn top(host: &Host) -> Terminal {
    Terminal::start(host.command(agent::binary()).arg("top"), 110, 30)
}

#[track_caller]
fn await_text(terminal: &mut Terminal, text: &str) {
    terminal.await_line(text, |words| words.join(" ").contains(text));
}

fn is_at_least(number: &str, least: f64) -> bool {
    number.parse().is_ok_and(|number: f64| number >= least)
}

#[test]
fn it_follows_races_traffic_and_an_agent_that_comes_and_goes() {
    let lab = slow_and_fast().build();
    let mut top = top(&lab.router);
    await_text(&mut top, "no agent is running");
    let mut agent = lab.start_agent("");
    await_text(&mut top, "wan2 up");

    // It has to be there still when the slow SYN arrives.
    let listener = lab.listen(Family::V4);
    let source = lab
        .connect_from(lab.client(), 0, &listener)
        .source()
        .to_string();
    top.await_line("the race", |words| {
        matches!(words, [_, from, _, slow, fast]
            if *from == source && is_at_least(slow, 100.0) && is_at_least(&fast[1..], 10.0) && fast.starts_with('*'))
    });
    let mut traffic = lab.keep_connecting(addresses::server(Family::V6), 50_000);
    top.await_line("wan2's share and throughput", |words| {
        words.first() == Some(&"wan2") && words.contains(&"100%") && words.contains(&"Mbit/s")
    });
    traffic.finish();
    lab.router.run("ip link set wan1 down");
    await_text(&mut top, "wan1: interface is down");

    agent.kill();
    await_text(&mut top, "no agent is running");
    let mut agent = lab.start_agent("");
    await_text(&mut top, "of 250000 flows");
    top.resize(30, 5);
    top.await_line("fewer columns", |words| {
        words == ["LINK", "STATE", "SRTT", "SHARE"]
    });

    agent.signal(Signal::SIGSTOP);
    assert!(!top.is_restored());
    top.press("q");
    assert!(top.wait().success() && top.is_restored());
}

#[test]
fn every_way_out_restores_the_terminal() {
    let host = Host::new("router");
    let ways: [fn(&mut Terminal); 5] = [
        |top| top.press("\x03"),
        |top| top.signal(Signal::SIGHUP),
        |top| top.signal(Signal::SIGINT),
        |top| top.signal(Signal::SIGQUIT),
        |top| top.signal(Signal::SIGTERM),
    ];
    for leave in ways {
        let mut top = top(&host);
        wait_until("the cursor to be hidden", || top.screen().hide_cursor());
        leave(&mut top);
        assert!(top.wait().success() && top.is_restored());
    }
}

#[test]
fn it_ends_with_its_terminal_and_does_not_start_without_one() {
    let host = Host::new("router");
    let mut top = top(&host);
    await_text(&mut top, "no agent is running");
    top.hang_up();
    assert!(top.wait().success());

    let outcome = host.synrace("top");
    assert!(!outcome.succeeded() && outcome.stdout.is_empty());
    assert!(outcome.stderr.contains("needs a terminal"), "{outcome:?}");
}
