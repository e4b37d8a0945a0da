//! Decides whether a figure is clearly worse than the recorded one.
//!
//! It is if both hold: its median is worse by more than the margin for its kind, and none of its
//! rounds is as good as the record. The margin allows for the noise between two runs, and the
//! second condition for a run whose own rounds disagree.

use std::fmt;

use crate::sample::Sample;

/// For a ratio of CPU costs. Its median moves by about 10% between runs, as does the record's.
const CPU_RATIO: Margin = Margin::Share(0.25);
/// A single round of such a ratio can be 30% off, so fewer rounds than this prove nothing.
const CPU_RATIO_ROUNDS: usize = 3;

pub const SPEEDUP: Metric = Metric::shown("x", 2).higher(CPU_RATIO).cpu_bound();
pub const COST_RATIO: Metric = Metric::shown("x", 2).lower(CPU_RATIO).cpu_bound();
/// Goodput against an emulated link's rate, which the machine's speed hardly affects.
pub const LINK_SHARE: Metric = Metric::shown("%", 1).higher(Margin::Share(0.05));
/// A time that the emulated links and synrace's timers set.
pub const DELAY: Metric = Metric::shown(" ms", 0).lower(Margin::Share(0.25));
/// The longest of many such times, which one unlucky moment decides.
pub const WORST_DELAY: Metric = Metric::shown(" ms", 0).lower(Margin::Share(0.5));
pub const MEMORY: Metric = Metric::shown(" MB", 1).lower(Margin::Share(0.1));
/// It depends on how full the queues happened to get.
pub const MEMORY_UNDER_LOAD: Metric = Metric::shown(" MB", 1).lower(Margin::Share(0.25));
/// A count of things that must never happen. No record can excuse one.
pub const FAILURES: Metric = Metric::shown("", 0).checked(Check::Zero);

/// How a figure is shown and judged.
#[derive(Clone, Copy)]
pub struct Metric {
    pub unit: &'static str,
    pub decimals: usize,
    check: Check,
    min_rounds: usize,
}

#[derive(Clone, Copy)]
enum Check {
    None,
    Zero,
    HigherIsBetter(Margin),
    LowerIsBetter(Margin),
}

#[derive(Clone, Copy)]
pub enum Margin {
    /// A share of the recorded figure.
    Share(f64),
    /// An amount in the figure's unit, for a figure that is near zero.
    Absolute(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Ok,
    Better,
    Worse,
    Failed,
    NotJudged,
    NotRecorded,
    TooFewRounds,
}

impl Metric {
    /// A figure that is not judged, such as a rate or a CPU time that depends on the machine.
    pub const fn shown(unit: &'static str, decimals: usize) -> Metric {
        Metric {
            unit,
            decimals,
            check: Check::None,
            min_rounds: 1,
        }
    }

    pub const fn higher(self, margin: Margin) -> Metric {
        self.checked(Check::HigherIsBetter(margin))
    }

    pub const fn lower(self, margin: Margin) -> Metric {
        self.checked(Check::LowerIsBetter(margin))
    }

    const fn checked(self, check: Check) -> Metric {
        Metric { check, ..self }
    }

    const fn cpu_bound(mut self) -> Metric {
        self.min_rounds = CPU_RATIO_ROUNDS;
        self
    }

    pub fn judge(self, sample: &Sample, recorded: Option<f64>) -> Verdict {
        let (sign, margin) = match self.check {
            Check::None => return Verdict::NotJudged,
            // A round that measured nothing, as 0 / 0, must not pass for a good one.
            _ if sample.values().any(f64::is_nan) => return Verdict::Failed,
            Check::Zero if sample.values().any(|count| count > 0.0) => return Verdict::Failed,
            Check::Zero => return Verdict::Ok,
            Check::HigherIsBetter(margin) => (1.0, margin),
            Check::LowerIsBetter(margin) => (-1.0, margin),
        };
        let Some(recorded) = recorded else {
            return Verdict::NotRecorded;
        };
        if sample.values().count() < self.min_rounds {
            return Verdict::TooFewRounds;
        }
        let margin = match margin {
            Margin::Share(share) => share * recorded.abs(),
            Margin::Absolute(amount) => amount,
        };
        let gain = |value: f64| sign * (value - recorded);
        let mut gains = sample.values().map(gain);
        match gain(sample.median()) {
            median if median < -margin && gains.all(|gain| gain < 0.0) => Verdict::Worse,
            median if median > margin && gains.all(|gain| gain > 0.0) => Verdict::Better,
            _ => Verdict::Ok,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Verdict::Ok => "ok",
            Verdict::Better => "better",
            Verdict::Worse => "WORSE",
            Verdict::Failed => "FAILED",
            Verdict::NotJudged => "not judged",
            Verdict::NotRecorded => "not recorded",
            Verdict::TooFewRounds => "too few rounds",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    fn judge(metric: Metric, rounds: &[f64], recorded: f64) -> Verdict {
        metric.judge(&Sample::of(rounds, |value| *value), Some(recorded))
    }

    #[test]
    fn a_rate_is_worse_below_its_margin_and_a_cost_above_it() {
        for (rounds, as_rate, as_cost) in [
            ([7.0, 7.4, 7.8], Worse, Better),
            ([7.2, 7.6, 8.0], Ok, Ok),
            ([12.0, 12.4, 12.8], Ok, Ok),
            ([12.2, 12.6, 13.0], Better, Worse),
        ] {
            assert_eq!(judge(SPEEDUP, &rounds, 10.0), as_rate, "{rounds:?}");
            assert_eq!(judge(COST_RATIO, &rounds, 10.0), as_cost, "{rounds:?}");
        }
    }

    #[test]
    fn rounds_that_disagree_are_noise() {
        assert_eq!(judge(SPEEDUP, &[1.0, 9.9, 9.9], 10.0), Ok);
        assert_eq!(judge(SPEEDUP, &[6.0, 7.0, 10.0], 10.0), Ok);
        assert_eq!(judge(SPEEDUP, &[6.0, 7.0, 9.9], 10.0), Worse);
    }

    #[test]
    fn one_round_can_judge_a_link_but_not_a_cpu() {
        assert_eq!(judge(LINK_SHARE, &[88.0], 94.0), Worse);
        assert_eq!(judge(SPEEDUP, &[1.0, 1.0], 10.0), TooFewRounds);
    }

    #[test]
    fn an_absolute_margin_does_not_shrink_with_the_record() {
        let growth = Metric::shown(" MB", 1).lower(Margin::Absolute(2.0));
        assert_eq!(judge(growth, &[1.9], 0.0), Ok);
        assert_eq!(judge(growth, &[2.1], 0.0), Worse);
    }

    #[test]
    fn one_failure_fails_whatever_is_recorded() {
        assert_eq!(judge(FAILURES, &[0.0, 0.0, 1.0], 5.0), Failed);
        assert_eq!(FAILURES.judge(&Sample::single(1.0), None), Failed);
        assert_eq!(FAILURES.judge(&Sample::single(0.0), None), Ok);
        assert_eq!(judge(LINK_SHARE, &[94.0, f64::NAN], 94.0), Failed);
    }

    #[test]
    fn a_figure_without_a_check_or_a_record_says_so() {
        assert_eq!(judge(Metric::shown("", 0), &[1.0], 1000.0), NotJudged);
        assert_eq!(MEMORY.judge(&Sample::single(1.0), None), NotRecorded);
    }
}
