//! What `status`, `flows`, `/metrics` and bpftool show.

use synrace_lab::{Family, retry_missed_deadline, wait_until};

use crate::support::{FAST, SLOW, assert_no_half_open, offload, pinned_flows, slow_and_fast};

#[test]
fn status_describes_each_link() {
    let lab = slow_and_fast().build();
    assert!(!lab.router.synrace("status").succeeded());
    let agent = lab.start_agent("");

    let (status, text) = (agent.status(), lab.router.synrace("status").stdout);
    for wan in &lab.wans {
        let link = status.link(wan.number);
        assert!(
            link.up && link.mtu == 1500 && link.srtt_seconds.is_none(),
            "{link:?}"
        );
        for family in Family::BOTH {
            let address = wan.address(family).to_string();
            assert!(
                link.addresses
                    .iter()
                    .any(|listed| listed.starts_with(&address)),
                "{link:?}"
            );
            assert!(
                link.gateways.contains(&wan.gateway(family).to_string()),
                "{link:?}"
            );
        }
        assert!(text.contains(&wan.interface), "{text}");
    }
}

#[test]
fn round_trip_times_converge_on_each_links_delay() {
    let lab = slow_and_fast().build();
    let agent = lab.start_agent("");
    // Load can only lengthen a sample, so the lower bounds hold at once and the upper ones in time.
    wait_until("SRTT, RTTVAR and minimum RTT to settle", || {
        for family in Family::BOTH {
            lab.download(family, 1);
        }
        let status = agent.status();
        [(1, SLOW), (2, FAST)].into_iter().all(|(number, delay)| {
            let (link, delay) = (status.link(number), delay.as_secs_f64());
            let (Some(srtt), Some(rttvar), Some(least)) =
                (link.srtt_seconds, link.rttvar_seconds, link.min_rtt_seconds)
            else {
                return false;
            };
            assert!(delay <= least && least <= srtt + 1e-5, "{link:?}");
            least < delay + 0.005 && srtt < delay + 0.020 && rttvar < 0.020
        })
    });
}

#[test]
fn metrics_count_races_and_satisfy_promtool() {
    retry_missed_deadline(|| {
        let lab = slow_and_fast().build();
        let agent = lab.start_agent("");
        lab.router
            .run_with_input("promtool check metrics", &agent.metrics());
        for family in Family::BOTH {
            lab.download(family, 1000);
        }
        assert_no_half_open(&lab);

        lab.router
            .run_with_input("promtool check metrics", &agent.metrics());
        for (series, value) in [
            ("synrace_races_total", 2.0),
            (r#"synrace_wins_total{wan="wan1"}"#, 0.0),
            (r#"synrace_wins_total{wan="wan2"}"#, 2.0),
            (r#"synrace_resets_sent_total{wan="wan1"}"#, 2.0),
            (r#"synrace_resets_sent_total{wan="wan2"}"#, 0.0),
            (r#"synrace_link_up{wan="wan1"}"#, 1.0),
            (r#"synrace_drops_total{reason="lost_race"}"#, 2.0),
        ] {
            assert_eq!(agent.metric(series), value, "{series}");
        }
        assert!(agent.metric(r#"synrace_srtt_seconds{wan="wan1"}"#) >= SLOW.as_secs_f64());
    });
}

#[test]
fn a_flag_overrides_the_file() {
    let lab = slow_and_fast().build();
    let config =
        lab.write_config("metrics = \"127.0.0.1:9001\"\nfast_path = \"off\"\nmax_flows = 5000");
    let agent = lab.start_agent(&format!("--config {config} --metrics 127.0.0.1:9002"));

    let listening = lab.router.run("ss --tcp --listening --numeric");
    assert!(
        listening.contains("127.0.0.1:9002") && !listening.contains(":9001"),
        "{listening}"
    );
    let status = agent.status();
    assert_eq!(
        (status.link(1).fast_path.as_str(), status.max_flows),
        ("off", 5000)
    );
}

#[test]
fn flows_and_bpftool_show_a_live_flow_with_named_fields() {
    let lab = slow_and_fast().build();
    let agent = lab.start_agent("");
    for family in Family::BOTH {
        let connection = lab.connect(family);
        offload(&agent, &connection);
        let source = connection.source();
        let (server, translated) = (
            connection.server.local_addr().unwrap(),
            connection.server.peer_addr().unwrap(),
        );

        let flow = agent.flow_from(source).unwrap();
        assert_eq!((flow.destination, flow.translated), (server, translated));
        assert_eq!(
            [flow.protocol, flow.wan, flow.state],
            ["tcp", "wan2", "established"]
        );
        let text = lab.router.synrace("flows").stdout;
        assert!(
            text.lines()
                .any(|line| line.contains(&source.to_string()) && line.contains("wan2")),
            "{text}"
        );

        let entries = pinned_flows(&lab);
        let entry = entries
            .iter()
            .find(|entry| entry["value"]["lan_port"] == source.port())
            .expect("the flow is pinned");
        assert_eq!(entry["key"]["remote_port"], server.port());
        assert_eq!(entry["key"]["wan_port"], translated.port());
        assert_eq!(entry["key"]["protocol"], 6);
        assert_eq!(entry["value"]["link"], 1);
        assert_eq!(entry["value"]["state"], "ESTABLISHED");
    }
}
