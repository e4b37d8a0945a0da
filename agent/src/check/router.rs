use synrace_core::config::Config;
use synrace_core::links::Link;
use synrace_net::Network;

/// What the diagnoses look at.
#[derive(Clone, Copy)]
pub struct Router<'a> {
    pub config: &'a Config,
    pub network: &'a Network,
    pub links: &'a [Link],
}
