//! `[web]`, with its token.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use synrace_core::config::Config;

use super::file;

const MAX_TOKEN_BYTES: usize = 1024;

pub struct Web {
    pub listen: SocketAddr,
    pub token: Option<String>,
    pub names: Vec<String>,
}

impl Web {
    pub fn of(config: &Config) -> Result<Option<Self>> {
        let Some(web) = &config.web else {
            return Ok(None);
        };
        let read = |path| {
            let text = file::read_named(path, 1, "`token_file`")?;
            let token = text.trim_start_matches('\u{feff}').trim();
            ensure!(
                (1..=MAX_TOKEN_BYTES).contains(&token.len()) && !token.contains('\n'),
                "it must hold one token; write one with `openssl rand -hex 16`"
            );
            Ok(token.to_owned())
        };
        let token = (web.token_file.as_deref())
            .map(|path| read(path).with_context(|| path.display().to_string()));
        Ok(Some(Self {
            listen: web.listen,
            token: token.transpose()?,
            names: web.names.clone(),
        }))
    }
}
