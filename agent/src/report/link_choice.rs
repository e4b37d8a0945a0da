//! Puts the datapath's choice of links into words, for `synrace explain`. It chooses nothing itself.

use synrace_common::{Basis, Family, LinkChoice, LinkSet};
use synrace_core::config::{Algorithm, Fallback, Priority, Protocol, QuotaAction, Rule};
use synrace_core::health::State;
use synrace_core::links::Link;
use synrace_core::snapshot::{Snapshot, Verdicts};

use super::explanation::{Explanation, Outcome, Part};
use super::text::word;

pub fn describe(
    explanation: &mut Explanation,
    choice: &LinkChoice,
    rule: &Rule,
    verdicts: &Verdicts,
) {
    let Snapshot { config, links, .. } = &*verdicts.snapshot;
    let family = Family::of(explanation.destination.ip());
    let not_bonded = match () {
        () if choice.is_for_hub != 0 => "traffic to the hub itself is never bonded".into(),
        () if verdicts.site.bond.families == 0 => "the hub is unreachable".into(),
        () => format!("the hub has no {family}"),
    };
    if choice.basis == Basis::BOND {
        explanation.outcome = Outcome::Bonded;
        explanation.reason = "its rule sends it through the hub".into();
        if rule.priority == Some(Priority::High) {
            explanation.reason += ", with high priority";
        }
        if rule.replicate == Some(true) {
            explanation.reason += ", replicated";
        }
        return;
    }
    if choice.basis == Basis::CONFINED_TO_BOND {
        explanation.outcome = Outcome::Dropped;
        explanation.reason = not_bonded + ", and its rule allows no fallback";
        return;
    }
    let algorithm = rule.algorithm.unwrap_or(config.algorithm);
    let mut reason = match choice.basis {
        Basis::OWN_ADDRESS => "its source is that link's own address".into(),
        Basis::ONLY_LINK => "only one link is open to it".into(),
        Basis::RACE => terms_of_race(algorithm, choice, verdicts),
        Basis::DNS_RACE => "a DNS query goes on the links with the least handicap".into(),
        Basis::AFFINITY => "its affinity keeps it on the remembered link".into(),
        Basis::CALL => "it joins the pair's live UDP flow".into(),
        Basis::MEASURED => "it takes the link with the least delay, queue, jitter and loss".into(),
        Basis::LOST_FAMILY => format!("no link has {family}, so it is refused at once"),
        Basis::LAST_WINNER => "it follows the winner of the latest race".into(),
        Basis::PREFERRED if explanation.protocol == Protocol::Udp && config.race_quic => {
            "it takes the preferred link, unless it is QUIC and is raced".into()
        }
        Basis::PREFERRED => "what cannot be raced takes the preferred link".into(),
        Basis::FAILOVER => "failover takes the first link that works".into(),
        Basis::DRAW => format!("{} picks one of the links that take part", word(algorithm)),
        _ => "no link that it may take is usable".into(),
    };
    let is_named = |link: &&Link| rule.links().contains(&link.name);
    let named: LinkSet = links.iter().filter(is_named).map(|l| l.slot).collect();
    if !choice.links.is_empty() && !rule.links().is_empty() && !named.intersects(choice.links) {
        reason += ", as none of the rule's links can be used";
    }
    explanation.reason = match choice.offered_to_bond {
        0 => reason,
        _ => format!("{not_bonded}, so {reason}"),
    };
    explanation.outcome = match choice.basis {
        _ if choice.links.is_empty() => Outcome::Dropped,
        Basis::RACE | Basis::DNS_RACE if choice.links.has_several() => Outcome::Raced,
        _ => Outcome::Placed,
    };
    let rule_holds = named.intersects(choice.eligible)
        || choice.eligible.is_empty()
        || rule.fallback == Fallback::Drop;
    let why_not = |link: &Link| match () {
        () if choice.eligible.contains(link.slot) => "another link is chosen".into(),
        () if rule_holds && !rule.links().is_empty() && !named.contains(link.slot) => {
            "not in the rule".into()
        }
        () => why_out_of_use(link, family, verdicts),
    };
    let part = |link: &Link| Part {
        interface: link.name.clone(),
        takes_part: choice.links.contains(link.slot),
        reason: (!choice.links.contains(link.slot)).then(|| why_not(link)),
        handicap_seconds: link.handicap.as_secs_f64(),
    };
    explanation.links = links.iter().map(part).collect();
    explanation.algorithm = Some(algorithm);
    explanation.affinity = Some(rule.affinity.unwrap_or(config.affinity));
    let remembered = links.iter().find(|l| choice.remembered.contains(l.slot));
    explanation.remembered = remembered.map(|link| link.name.clone());
}

fn terms_of_race(algorithm: Algorithm, choice: &LinkChoice, verdicts: &Verdicts) -> String {
    let Snapshot { config, links, .. } = &*verdicts.snapshot;
    let mut terms = String::from("the least handshake time plus handicap wins");
    if algorithm == Algorithm::Adaptive {
        terms += "; adaptive adds handicaps of its own, by what the links carry then";
        let demoted = verdicts.site.demoted;
        for link in links.iter().filter(|link| demoted.contains(link.slot)) {
            terms += &format!(", and has demoted {}", link.name);
        }
    }
    if choice.remembered.intersects(choice.links) {
        let (least, percent) = (config.soft_affinity_ms, config.soft_affinity_percent);
        terms += &format!(
            "; the remembered link has a head start of {least} ms or {percent}% of the RTT, whichever is more"
        );
    }
    terms
}

fn why_out_of_use(link: &Link, family: Family, verdicts: &Verdicts) -> String {
    let reason = verdicts.reason(link, family).unwrap_or_default();
    let faults: Vec<_> = verdicts
        .faults(link, family)
        .into_iter()
        .map(|(_, why)| why)
        .collect();
    match verdicts.state(link, family) {
        _ if !matches!(link.over_quota, None | Some(QuotaAction::Alert)) => {
            "its quota is used up".into()
        }
        _ if verdicts.site.draining.contains(link.slot) => "draining".into(),
        State::Up if verdicts.is_outranked(link, family) => {
            "standby, while a better tier works".into()
        }
        State::Up if verdicts.site.distrust.lying.contains(link.slot) => "demoted".into(),
        State::Up if !faults.is_empty() => faults.join(", "),
        State::Up => "sitting out, since it keeps failing".into(),
        state => format!("{state} ({reason})"),
    }
}
