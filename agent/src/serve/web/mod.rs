//! The status page. It only reads, and its JSON is that of the commands.

mod access;
mod routes;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use super::calls::Caller;
use super::http;
use crate::config::web::Web;
use crate::flows::hosts::Meter;
use access::Access;
use routes::Site;

/// Dropping it closes its port.
pub struct Page {
    address: SocketAddr,
    listener: Arc<TcpListener>,
    site: Arc<Site>,
    task: Option<JoinHandle<()>>,
}

impl Page {
    /// Does all that can fail. It takes over the port of the `running` one, if that is the same.
    pub fn prepare(
        web: Web,
        pin_dir: &Path,
        is_early: bool,
        running: Option<&Self>,
    ) -> Result<Self> {
        let listener = match running.filter(|page| page.address == web.listen) {
            Some(page) => Arc::clone(&page.listener),
            None => http::listen(
                web.listen,
                is_early,
                running.map(|page| &*page.listener),
                "the status page",
                "choose another `listen` in [web]",
            )?
            .into(),
        };
        let own_name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let site = Site {
            access: Access {
                token: web.token,
                names: [web.names, vec!["localhost".into(), own_name]].concat(),
            },
            pin_dir: pin_dir.into(),
            meter: Mutex::new(Meter::new(pin_dir)).into(),
        };
        Ok(Self {
            address: web.listen,
            listener,
            site: site.into(),
            task: None,
        })
    }

    pub(super) fn start(mut self, agent: Caller) -> Self {
        let site = Arc::clone(&self.site);
        let respond = move |request, agent| routes::respond(Arc::clone(&site), request, agent);
        self.task = Some(tokio::spawn(http::serve(
            Arc::clone(&self.listener),
            agent,
            respond,
        )));
        self
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}
