//! The targets of `adaptive`, and of the lab itself.

use super::contender::Contender::{self, Adaptive, Race, Weighted};
use super::figures::Figures;
use super::results::Results;
use super::scenario::{BestLink, Criterion, Scenario};

#[derive(Clone, Copy)]
enum Bound {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
}

pub struct Verdict {
    pub target: String,
    /// `None` while a contender that it needs has no results.
    pub whole_run: Option<Judged>,
    pub after_learning: Option<Judged>,
}

#[derive(Clone, Copy)]
pub struct Judged {
    pub value: f64,
    pub met: bool,
}

impl Bound {
    fn judge(self, value: f64) -> Judged {
        let met = match self {
            Bound::AtMost(most) => value <= most,
            Bound::Below(limit) => value < limit,
            Bound::AtLeast(least) => value >= least,
        };
        Judged { value, met }
    }

    fn words(self) -> String {
        match self {
            Bound::AtMost(most) => format!("at most {most}"),
            Bound::Below(limit) => format!("below {limit}"),
            Bound::AtLeast(least) => format!("at least {least}"),
        }
    }
}

pub fn verdicts(scenario: &Scenario, results: &Results) -> Vec<Verdict> {
    let [whole, later] = Figures::whole_and_later(scenario, results);
    let judge = |name: &str, bound: Bound, figure: &dyn Fn(Figures) -> Option<f64>| Verdict {
        target: format!("{name}: {}", bound.words()),
        whole_run: figure(whole).map(|value| bound.judge(value)),
        after_learning: figure(later).map(|value| bound.judge(value)),
    };
    let against_fixed = match scenario.best_link {
        BestLink::Steady => Bound::AtMost(1.1),
        BestLink::Changes => Bound::Below(1.0),
    };
    let mut verdicts = vec![
        judge(
            "Time over the best fixed link's",
            against_fixed,
            &|figures| Some(figures.seconds(Adaptive)?.mean / figures.best_fixed_seconds()?),
        ),
        judge("Time over `race`'s", Bound::AtMost(1.05), &|figures| {
            Some(figures.seconds(Adaptive)?.mean / figures.seconds(Race)?.mean)
        }),
    ];
    match scenario.also_judged_by {
        None => {}
        Some(Criterion::Hits) => verdicts.extend([
            judge("Hits, %", Bound::AtLeast(90.0), &|figures| {
                Some(figures.hit_percent(Adaptive)?.mean)
            }),
            judge(
                "Share of the best throughput, %",
                Bound::AtLeast(97.0),
                &|figures| Some(figures.percent_of_best(Adaptive)?.mean),
            ),
        ]),
        Some(Criterion::SumOfLinks) => verdicts.push(judge(
            "Share of the links' sum, %",
            Bound::AtLeast(85.0),
            &|figures| Some(figures.percent_of_sum(Adaptive)?.mean),
        )),
        Some(Criterion::LeavingFirstLink) => verdicts.push(Verdict {
            after_learning: None,
            ..judge(
                "Last download on wan1, in the worst run",
                Bound::AtMost(6.0),
                &|figures| Some(figures.last_round_on_link(Adaptive, 1)?.most),
            )
        }),
        Some(Criterion::SmallFiles) => {
            verdicts = vec![
                judge(
                    "Median of small files over `race`'s",
                    Bound::AtMost(1.03),
                    &|figures| {
                        let [own, race] =
                            [Adaptive, Race].map(|one| figures.median_of_small_files(one));
                        Some(own?.mean / race?.mean)
                    },
                ),
                judge(
                    "Time over the better of `race` and `weighted`",
                    Bound::AtMost(1.0),
                    &|figures| {
                        let [own, race, weighted] =
                            [Adaptive, Race, Weighted].map(|one| figures.seconds(one));
                        Some(own?.mean / race?.mean.min(weighted?.mean))
                    },
                ),
            ]
        }
        Some(Criterion::Fidelity) => {
            verdicts.clear();
            for (link, line) in Contender::FIXED.into_iter().zip(scenario.links) {
                verdicts.extend([
                    judge(
                        &format!("Error in {link}'s rate, %"),
                        Bound::AtMost(5.0),
                        &|figures| {
                            Some(
                                100.0
                                    * (figures.settled_rate(link)?.mean / line.goodput() - 1.0)
                                        .abs(),
                            )
                        },
                    ),
                    judge(
                        &format!("Error in {link}'s RTT, ms"),
                        Bound::AtMost(2.0),
                        &|figures| {
                            Some(
                                1e3 * (figures.connect_seconds(link)?.mean
                                    - line.rtt.as_secs_f64())
                                .abs(),
                            )
                        },
                    ),
                ]);
            }
        }
    }
    verdicts
}
