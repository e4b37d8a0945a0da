//! What a scenario consists of.

use synrace_testbed::Line;

use super::contender::Contender;
use super::driver::Driver;

pub const KB: u64 = 1000;
pub const MB: u64 = 1000 * KB;

pub struct Scenario {
    pub name: &'static str,
    pub title: &'static str,
    pub links: &'static [Line],
    pub clients: u8,
    /// Those that run besides the fixed links, `race` and `adaptive`.
    pub rivals: &'static [Contender],
    pub best_link: BestLink,
    pub also_judged_by: Option<Criterion>,
    /// The rounds that the second mean leaves out.
    pub learning_rounds: u32,
    /// Roughly what one lab carries, in Mbit/s, which decides how many run side by side.
    pub load: u32,
    pub takes_traces: bool,
    pub script: fn(&Driver),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BestLink {
    Steady,
    Changes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Criterion {
    /// OFRP's hit ratio and share of the best throughput.
    Hits,
    /// How soon downloads leave the first link for good.
    LeavingFirstLink,
    /// A burst's throughput against the sum of the links.
    SumOfLinks,
    /// The median time of small files, and the mean against `weighted`. No one link could carry the load.
    SmallFiles,
    /// Whether fixed links deliver their rate and RTT. Nothing else runs.
    Fidelity,
}

impl Scenario {
    pub const USUAL: Scenario = Scenario {
        name: "",
        title: "",
        links: &[],
        clients: 1,
        rivals: &[],
        best_link: BestLink::Steady,
        also_judged_by: None,
        learning_rounds: 6,
        load: 12,
        takes_traces: false,
        script: |_| (),
    };

    pub fn contenders(&self) -> Vec<Contender> {
        let mut contenders = Contender::FIXED[..self.links.len()].to_vec();
        contenders.retain(|_| self.also_judged_by != Some(Criterion::SmallFiles));
        if self.also_judged_by != Some(Criterion::Fidelity) {
            contenders.extend(self.rivals);
            contenders.extend([Contender::Race, Contender::Adaptive]);
        }
        contenders
    }
}
