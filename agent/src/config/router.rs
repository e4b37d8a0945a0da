//! The router's flags, and the reading of its file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use synrace_core::config::{Config, FastPath, Wan};

use super::bond::Bond;
use super::file;

const DEFAULT_FILE: &str = "/etc/synrace/config.toml";
const MOST_PREFIX_MIB: u64 = 32;

#[derive(Clone, Default, clap::Args)]
pub struct Options {
    /// The configuration file [default: /etc/synrace/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A LAN interface, for the fast path; repeat for more
    #[arg(long, value_name = "IF")]
    pub lan: Vec<String>,
    /// An Internet link; repeat for up to 8 [default: every interface with a default route]
    #[arg(long, value_name = "IF")]
    pub wan: Vec<String>,
    /// How established flows are forwarded [default: auto]
    #[arg(long, value_name = "MODE")]
    pub fast_path: Option<FastPath>,
    /// Forward between the LANs and the Internet without the firewall or conntrack
    #[arg(long)]
    pub skip_netfilter: bool,
    /// Where /metrics is served [default: 127.0.0.1:9747]
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<SocketAddr>,
}

impl Options {
    pub fn file(&self) -> Option<&Path> {
        // One that may be there, behind a closed folder, must not pass for none.
        let default =
            Some(Path::new(DEFAULT_FILE)).filter(|path| path.try_exists().unwrap_or(true));
        self.config.as_deref().or(default)
    }

    pub fn load(&self) -> Result<(Config, Option<Bond>)> {
        let (from_file, bond) = match self.file() {
            Some(path) => read(path).with_context(|| path.display().to_string())?,
            None => Default::default(),
        };
        let config = self.lay_over(from_file);
        config.validate().map_err(|error| match self.file() {
            Some(path) if format!("{error}").starts_with("line ") => {
                error.context(path.display().to_string())
            }
            _ => error,
        })?;
        Ok((config, bond))
    }

    fn lay_over(&self, mut config: Config) -> Config {
        if !self.lan.is_empty() {
            config.lan.clone_from(&self.lan);
        }
        if !self.wan.is_empty() {
            let described = |name: &String| config.wan(name).cloned();
            config.wan = (self.wan.iter())
                .map(|name| described(name).unwrap_or_else(|| Wan::named(name)))
                .collect();
        }
        config.fast_path = self.fast_path.unwrap_or(config.fast_path);
        config.skip_netfilter |= self.skip_netfilter;
        config.metrics = self.metrics.unwrap_or(config.metrics);
        config
    }
}

fn read(path: &Path) -> Result<(Config, Option<Bond>)> {
    let text = file::read(path)?;
    let bond = Bond::parse(&text)?;
    let beside = |named: &Path| path.with_file_name(named);
    let mut config = Config::read(&text, &|named| {
        // Only its comments can be anything but ASCII.
        let bytes = file::read_bytes(&beside(named), MOST_PREFIX_MIB, "that key")?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    })?;
    let token_file = config.web.as_mut().and_then(|web| web.token_file.as_mut());
    for named in token_file.into_iter().chain(&mut config.log.flows) {
        *named = beside(named);
    }
    Ok((config, bond))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_choose_the_links_and_the_file_still_describes_them() {
        let options = Options {
            wan: vec!["wan2".into(), "wan1".into()],
            ..Options::default()
        };
        let file = "lan = ['lan']\n[[wan]]\ninterface = 'wan1'\ntier = 2";
        let config = options.lay_over(Config::parse(file).unwrap());
        assert_eq!(config.wan[0], Wan::named("wan2"));
        assert_eq!(config.wan[1].tier, Some(2));
        assert_eq!(config.lan, ["lan"]);
    }
}
