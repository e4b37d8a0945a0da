//! The figures that are worked out from transfers.

use std::collections::BTreeMap;

use synrace_testbed::{Line, mean};

use super::contender::Contender;
use super::results::{Results, Transfer};
use super::scenario::{KB, Scenario};
use super::traffic::TIME_LIMIT;

const SMALL_FILE: u64 = 100 * KB;

/// A figure over the repeats.
#[derive(Clone, Copy)]
pub struct Spread {
    pub mean: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    pub fn of(values: &[f64]) -> Option<Spread> {
        Some(Spread {
            mean: mean(values.iter().copied()),
            least: values.iter().copied().reduce(f64::min)?,
            most: values.iter().copied().reduce(f64::max)?,
        })
    }

    pub fn show(self, decimals: usize) -> String {
        let Spread { mean, least, most } = self;
        if least == most {
            return format!("{mean:.decimals$}");
        }
        format!("{mean:.decimals$} ({least:.decimals$}-{most:.decimals$})")
    }
}

/// The transfers after so many rounds, from which each figure is taken run by run.
/// A figure is `None` while a contender that it needs has no results.
#[derive(Clone, Copy)]
pub struct Figures<'a> {
    scenario: &'a Scenario,
    results: &'a Results,
    skipped_rounds: u32,
}

impl<'a> Figures<'a> {
    /// For the whole run, and for the rounds after learning.
    pub fn whole_and_later(scenario: &'a Scenario, results: &'a Results) -> [Figures<'a>; 2] {
        [0, scenario.learning_rounds].map(|skipped_rounds| Figures {
            scenario,
            results,
            skipped_rounds,
        })
    }

    fn per_run(
        self,
        contender: Contender,
        figure: impl Fn(&[&Transfer]) -> Option<f64>,
    ) -> Option<Spread> {
        let counted = (self.results.of(contender)).filter(|one| one.round > self.skipped_rounds);
        let runs = group(counted, |one| one.seed);
        Spread::of(&runs.map(|run| figure(&run)).collect::<Option<Vec<_>>>()?)
    }

    /// The mean completion time.
    pub fn seconds(self, contender: Contender) -> Option<Spread> {
        self.per_run(contender, |run| {
            Some(mean(run.iter().map(|one| one.charged_seconds())))
        })
    }

    pub fn median_of_small_files(self, contender: Contender) -> Option<Spread> {
        self.per_run(contender, |run| {
            let small = run.iter().filter(|one| one.bytes < SMALL_FILE);
            let mut seconds: Vec<_> = small.map(|one| one.charged_seconds()).collect();
            seconds.sort_by(f64::total_cmp);
            seconds.get(seconds.len() / 2).copied()
        })
    }

    pub fn best_fixed_seconds(self) -> Option<f64> {
        let fixed = self
            .fixed_links()
            .map(|link| Some(self.seconds(link)?.mean));
        fixed
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .reduce(f64::min)
    }

    fn fixed_links(self) -> impl Iterator<Item = Contender> {
        Contender::FIXED.into_iter().take(self.scenario.links.len())
    }

    pub fn percent_on_link(self, contender: Contender, link: u8) -> Option<Spread> {
        self.per_run(contender, |run| {
            Some(percent(run.iter().map(|one| one.link == Some(link))))
        })
    }

    /// 0 if the link was never used.
    pub fn last_round_on_link(self, contender: Contender, link: u8) -> Option<Spread> {
        self.per_run(contender, |run| {
            let on_link = run.iter().filter(|one| one.link == Some(link));
            Some(on_link.map(|one| one.round).max().unwrap_or(0).into())
        })
    }

    /// The throughput of the same transfer on the link that it took, and on the best link.
    /// Both come from the fixed links' runs, which had labs of their own.
    fn chosen_and_best(self, transfer: &Transfer) -> Option<(f64, f64)> {
        let key = |one: &Transfer| (one.seed, one.round, one.destination);
        let (mut chosen, mut best) = (0.0, 0.0);
        for (number, link) in (1..).zip(self.fixed_links()) {
            let same = self
                .results
                .of(link)
                .find(|one| key(one) == key(transfer))?;
            best = same.throughput().max(best);
            if transfer.link == Some(number) {
                chosen = same.throughput();
            }
        }
        Some((chosen, best))
    }

    fn choices(self, transfers: &[&Transfer]) -> Option<Vec<(f64, f64)>> {
        transfers
            .iter()
            .map(|one| self.chosen_and_best(one))
            .collect()
    }

    pub fn hit_percent(self, contender: Contender) -> Option<Spread> {
        self.per_run(contender, |run| {
            Some(percent(
                self.choices(run)?
                    .into_iter()
                    .map(|(chosen, best)| chosen >= best),
            ))
        })
    }

    /// Per destination, as in the paper, so that the nearest one does not outweigh the others.
    pub fn percent_of_best(self, contender: Contender) -> Option<Spread> {
        let share = |transfers: Vec<&Transfer>| {
            let (chosen, best): (Vec<_>, Vec<_>) = self.choices(&transfers)?.into_iter().unzip();
            Some(100.0 * mean(chosen) / mean(best))
        };
        self.per_run(contender, |run| {
            let destinations = group(run.iter().copied(), |one| one.destination);
            Some(mean(destinations.map(share).collect::<Option<Vec<_>>>()?))
        })
    }

    /// A burst's bytes over the time from its first SYN to its last byte.
    pub fn percent_of_sum(self, contender: Contender) -> Option<Spread> {
        let sum: f64 = self.scenario.links.iter().map(Line::goodput).sum();
        let share = |burst: Vec<&Transfer>| {
            let (mut first, mut last, mut bits) = (f64::MAX, 0.0, 0.0);
            for one in burst {
                first = one.start_seconds.min(first);
                last = (one.start_seconds + one.charged_seconds()).max(last);
                bits += 8.0 * one.bytes as f64;
            }
            100.0 * bits / (last - first) / sum
        };
        self.per_run(contender, |run| {
            Some(mean(group(run.iter().copied(), |one| one.round).map(share)))
        })
    }

    /// In bit/s, over the second half of each download, when slow start is over.
    pub fn settled_rate(self, contender: Contender) -> Option<Spread> {
        let rate = |one: &&Transfer| {
            Some(4.0 * one.bytes as f64 / (one.charged_seconds() - one.half_seconds?))
        };
        self.per_run(contender, |run| {
            Some(mean(run.iter().map(rate).collect::<Option<Vec<_>>>()?))
        })
    }

    pub fn connect_seconds(self, contender: Contender) -> Option<Spread> {
        self.per_run(contender, |run| {
            Some(mean(run.iter().filter_map(|one| one.connect_seconds)))
        })
    }
}

impl Transfer {
    /// Failing quickly must not count as being quick.
    pub fn charged_seconds(&self) -> f64 {
        if self.complete {
            self.seconds
        } else {
            TIME_LIMIT.as_secs_f64()
        }
    }

    fn throughput(&self) -> f64 {
        self.bytes as f64 / self.charged_seconds()
    }
}

fn percent(outcomes: impl Iterator<Item = bool>) -> f64 {
    100.0 * mean(outcomes.map(f64::from))
}

pub fn group<'a, K: Ord>(
    transfers: impl Iterator<Item = &'a Transfer>,
    key: impl Fn(&Transfer) -> K,
) -> impl Iterator<Item = Vec<&'a Transfer>> {
    let mut groups: BTreeMap<K, Vec<_>> = BTreeMap::new();
    for transfer in transfers {
        groups.entry(key(transfer)).or_default().push(transfer);
    }
    groups.into_values()
}
