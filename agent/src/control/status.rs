//! Gathers both threads' state and the datapath's counters.

use std::collections::BTreeMap;

use anyhow::Result;
use synrace_common::{Counters, Family, RACED_PROTOCOLS, REASONS};
use synrace_core::config::{Rule, Via};
use synrace_core::health::State;
use synrace_core::links::Link;
use synrace_core::race::recent::Race;
use synrace_core::snapshot::Snapshot;

use super::router::Router;
use crate::datapath::maps;
use crate::flows::log::FlowLog;
use crate::race::Report;
use crate::report::exemption::Exemption;
use crate::report::races::{Answer, RaceReport};
use crate::report::status::{FamilyStatus, LinkStatus, PortStatus, RuleStatus, Status};
use crate::serve::protocol::Overview;

pub fn gather(router: &mut Router, log: &FlowLog) -> Result<Overview> {
    let mut bond = router.bond.report();
    (bond.iter_mut()).for_each(|bond| bond.drops.extend(router.nat_table.drops()));
    // Whoever reads that the bond is up may count on new flows going into it.
    router.publish()?;
    let (report, counters) = (router.race.report()?, router.datapath.maps.counters()?);
    let (snapshot, site) = (router.snapshot(), &report.verdicts.site);
    let untranslated = named(REASONS, &counters.passes).into_iter();
    let can_skip = |lan: &String| {
        let choice = router.attachments.fast_path(lan);
        choice.obstacle_to_skipping(&snapshot.config, lan).is_none()
    };
    let status = Status {
        version: env!("CARGO_PKG_VERSION").into(),
        attached: snapshot.links.iter().any(|link| link.attached().is_some()),
        flows: router.datapath.maps.flow_counts()?.live(),
        max_flows: site.max_flows,
        lease_seconds: maps::lease_of(site).as_secs(),
        skip_netfilter: site.skips_netfilter != 0 && snapshot.config.lan.iter().any(can_skip),
        races: counters.races,
        udp_races: named(&RACED_PROTOCOLS, &counters.datagram_races),
        cancel: snapshot.config.cancel,
        links: (snapshot.links.iter())
            .map(|link| link_status(router, link, &report, &counters))
            .collect(),
        lans: (snapshot.config.lan.iter())
            .map(|lan| port_status(router, lan))
            .collect(),
        fast_path_exemptions: (snapshot.config.rule.iter())
            .filter(|rule| !rule.allows_fast_path())
            .map(Exemption::of_rule)
            .chain(router.firewall.reasons.iter().cloned())
            .collect(),
        fast_path_packets: named(&["xdp", "tc"], &[counters.xdp_packets, counters.tc_packets]),
        drops: named(REASONS, &counters.drops),
        untranslated: untranslated.filter(|(_, count)| *count > 0).collect(),
        events_lost: counters.events_lost + report.notices_lost,
        resets_failed: report.resets_failed,
        quota_file_problem: router.usage.file.problem(),
        bond,
        rules: rule_statuses(router)?,
        log: log.status()?,
    };
    let of_race = |race| race_report(race, &snapshot.links);
    let races = report.races.iter().map(of_race).collect();
    Ok(Overview { status, races })
}

fn rule_statuses(router: &Router) -> Result<Vec<RuleStatus>> {
    let Snapshot {
        config, aliases, ..
    } = router.snapshot();
    let status = |(rule, label): (&Rule, u16)| {
        let hits = router.datapath.maps.names.hits(label)?;
        Ok(RuleStatus {
            name: rule.label(),
            hits: (rule.via != Via::Bypass).then_some(hits),
        })
    };
    config
        .rule
        .iter()
        .zip(aliases.label_ids(&config.rule))
        .map(status)
        .collect()
}

fn race_report(race: &Race, links: &[Link]) -> RaceReport {
    let answer = |slot: usize| {
        let seconds = race.rtts[slot].map(|rtt| rtt.as_secs_f64());
        match () {
            () if race.winner == Some(slot) => Answer::Won(seconds),
            () if race.answered.contains(slot) => Answer::Lost(seconds),
            () if race.refused.contains(slot) => Answer::Refused,
            () => Answer::Silent,
        }
    };
    let entrants = (links.iter()).filter(|link| race.first.entrants.contains(link.slot));
    let answers = entrants.map(|link| (link.name.clone(), answer(link.slot)));
    RaceReport {
        age_seconds: race.heard_at.elapsed().as_secs(),
        source: race.first.connection.client(),
        destination: race.first.connection.id.key.remote(),
        answers: answers.collect(),
    }
}

fn port_status(router: &Router, name: &str) -> PortStatus {
    let choice = router.attachments.fast_path(name);
    PortStatus {
        interface: name.to_owned(),
        fast_path: choice.path,
        fast_path_reason: choice.reason,
    }
}

fn link_status(router: &Router, link: &Link, report: &Report, counters: &Counters) -> LinkStatus {
    let (verdicts, figures) = (&report.verdicts, &report.links[link.slot]);
    let [ipv4, ipv6] = Family::ALL.map(|family| FamilyStatus {
        state: verdicts.state(link, family),
        reason: verdicts.reason(link, family).map(Into::into),
        failing: (verdicts.faults(link, family).into_iter())
            .map(|(protocol, why)| (protocol.into(), why.into()))
            .collect(),
    });
    let state = ipv4.state.min(ipv6.state);
    let is_ipv6_decisive =
        ipv6.state < ipv4.state || !link.is_usable(Family::V4) && link.is_usable(Family::V6);
    let [download_bytes, upload_bytes] = router.usage.bytes(&link.name);
    let [download_bits_per_second, upload_bits_per_second] =
        (figures.bytes_per_second).map(|rate| Some((rate? * 8.0).round()));
    let udp_wins = counters.datagram_wins.map(|wins| wins[link.slot]);
    LinkStatus {
        port: port_status(router, &link.name),
        up: state != State::Down,
        state,
        reason: if is_ipv6_decisive { &ipv6 } else { &ipv4 }.reason.clone(),
        ipv4,
        ipv6,
        draining: verdicts.site.draining.contains(link.slot),
        tier: link.tier,
        standby: verdicts.stands_by(link),
        demoted: figures.why_demoted.clone(),
        download_bits_per_second,
        upload_bits_per_second,
        probes_sent: figures.probes_sent,
        download_bytes,
        upload_bytes,
        quota: router.usage.quota(&router.snapshot().config, &link.name),
        mtu: link.mtu,
        addresses: link.uplinks.iter().filter_map(|up| up.address).collect(),
        gateways: link.uplinks.iter().filter_map(|up| up.gateway).collect(),
        wins: counters.wins[link.slot],
        udp_wins: named(&RACED_PROTOCOLS, &udp_wins),
        resets_sent: figures.resets_sent + counters.resets_sent[link.slot],
        srtt_seconds: figures.rtt.map(|rtt| rtt.smoothed.as_secs_f64()),
        rttvar_seconds: figures.rtt.map(|rtt| rtt.variation.as_secs_f64()),
        min_rtt_seconds: figures.rtt.map(|rtt| rtt.minimum.as_secs_f64()),
        queueing_delay_seconds: figures.quality.queue.map(|time| time.as_secs_f64()),
        jitter_seconds: figures.quality.jitter.map(|time| time.as_secs_f64()),
        loss_ratio: figures.quality.loss,
    }
}

fn named(names: &[&str], counts: &[u64]) -> BTreeMap<String, u64> {
    let names = names.iter().map(|name| (*name).to_owned());
    names.zip(counts.iter().copied()).collect()
}
