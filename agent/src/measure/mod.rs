//! `synrace measure`: each link's capacity to and from the hub, by packet trains.

mod capacities;
mod traces;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use synrace_bond::{LONGEST_MEASUREMENT, Link};
use synrace_common::{LinkSet, Site};
use synrace_core::config::Config;
use synrace_core::links;
use synrace_linux::network;

use crate::bond_links::links_for_bond;
use crate::config::Options;
use capacities::Capacities;
use traces::TraceFolder;

#[derive(clap::Args)]
pub struct Request {
    #[command(flatten)]
    options: Options,
    /// For how long, up to four hours
    #[arg(long, value_name = "N", default_value = "10", value_parser = clap::value_parser!(u32).range(1..=LONGEST_MEASUREMENT.as_secs().cast_signed()))]
    seconds: u32,
    /// Write a trace for each link and direction into this folder, never over an existing file
    #[arg(long, value_name = "DIR")]
    traces: Option<PathBuf>,
}

/// `show` gets the figures even if the traces cannot be written afterwards.
pub fn run(request: &Request, show: impl FnOnce(&Capacities) -> Result<()>) -> Result<()> {
    let (config, bond) = request.options.load()?;
    let bond = bond.context("there is no hub to measure against; add a [bond] section")?;
    let (settings, links) = (bond.settings()?, links(config)?);
    let folder = (request.traces.as_deref())
        .map(|path| TraceFolder::prepare(path, links.iter().map(|link| link.interface.as_str())))
        .transpose()?;

    let duration = Duration::from_secs(request.seconds.into());
    let measured = synrace_bond::measure(&settings, &links, duration).context("cannot measure")?;
    let capacities = Capacities::of(request.seconds, measured);
    let written = folder.map_or(Ok(()), |folder| folder.write(&capacities));
    show(&capacities).and(written)?;

    capacities.first_problem().map_or(Ok(()), |(link, problem)| {
        bail!(
            "cannot measure {link:?} ({problem}); check that link, and that the hub runs and has \
             this router's key"
        )
    })
}

fn links(mut config: Config) -> Result<Vec<Link>> {
    // A rule may name a link that `--wan` has left out.
    config.rule.clear();
    let network = network::current().context("cannot read the network")?;
    let site = Site::default();
    links::check_names(&config, &network, &site)?;
    let links = links_for_bond(&links::discover(&config, &network, &site), LinkSet::NONE);
    ensure!(!links.is_empty(), "no link is there; see `synrace check`");
    Ok(links)
}
