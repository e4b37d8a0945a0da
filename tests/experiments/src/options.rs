//! The command line.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Parser, ValueEnum};
use synrace_testbed::Carrier;

use super::contender::Contender;
use super::pool;

/// Runs the scenarios, writes CSV, plots and tables, and judges `adaptive` by its targets
#[derive(Parser)]
#[command(bin_name = "cargo xtask experiment")]
pub struct Options {
    /// The scenarios to run; all by default
    pub names: Vec<String>,
    /// How often each contender runs, with one seed after another
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    pub repeats: u16,
    /// The seed of the first repeat
    #[arg(long, default_value_t = 1)]
    pub seed: u32,
    /// Run only these contenders, and keep the others' saved results
    #[arg(long, value_delimiter = ',', value_name = "CONTENDERS", value_parser = contender_names())]
    pub only: Vec<String>,
    /// Run nothing, and report on the saved results
    #[arg(long, conflicts_with = "only")]
    pub saved: bool,
    /// Where results are kept
    #[arg(long, default_value = "target/experiments", value_name = "FOLDER")]
    pub output: PathBuf,
    /// A link's download trace for `traces` and `boost`, given twice; a .up file beside it serves uploads
    #[arg(long = "trace", value_name = "FILE")]
    pub traces: Vec<PathBuf>,
    /// The Mbit/s that the labs running side by side may add up to; 1 runs one lab at a time
    #[arg(long, default_value_t = pool::default_budget())]
    pub budget: u32,
    /// Also copy the plots and tables to docs/plots/
    #[arg(long)]
    pub publish: bool,
    /// Makes this process one run of the pool
    #[arg(long, hide = true)]
    pub job: Option<String>,
    #[arg(long, hide = true)]
    pub bonding_job: Option<String>,
}

impl Options {
    pub fn wants(&self, scenario: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|name| name == scenario)
    }

    /// The saved results of the other contenders stay.
    pub fn runs(&self, contender: impl Display) -> bool {
        self.only.is_empty() || self.only.contains(&contender.to_string())
    }

    pub fn seeds(&self) -> impl Iterator<Item = u64> {
        (u64::from(self.seed)..).take(self.repeats.into())
    }
}

fn contender_names() -> PossibleValuesParser {
    let racing = Contender::value_variants().iter().map(ToString::to_string);
    let bonding = Carrier::value_variants().iter().map(ToString::to_string);
    let names: BTreeSet<_> = racing.chain(bonding).collect();
    PossibleValuesParser::new(names.into_iter().map(|name| &*name.leak()))
}
