//! Downloads by the real curl, with every byte checked.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use crate::http::PEER_HEADER;
use crate::wait::patience;
use crate::{Family, Host, Lab, addresses, seeded_bytes};

#[derive(Clone, Copy, Debug)]
pub struct Download {
    /// The number of the link that carried it.
    pub wan: u8,
    /// The source that the server saw.
    pub seen_as: SocketAddr,
    pub connect_time: Duration,
    pub total_time: Duration,
}

impl Lab {
    /// Fetches `length` bytes from the server to the first client. It must succeed.
    #[track_caller]
    pub fn download(&self, family: Family, length: usize) -> Download {
        match self.try_download(self.client(), family, length, "") {
            Ok(download) => download,
            Err(error) => panic!("the {family:?} download of {length} bytes failed: {error}"),
        }
    }

    /// `options` go to curl, and the error is curl's message. Wrong bytes always panic.
    #[track_caller]
    pub fn try_download(
        &self,
        host: &Host,
        family: Family,
        length: usize,
        options: &str,
    ) -> Result<Download, String> {
        let mut curl = Command::new("curl");
        curl.args([
            "--disable",
            "--silent",
            "--show-error",
            "--include",
            "--globoff",
            "--noproxy",
            "*",
        ])
        .args(["--max-time", &patience().as_secs().to_string()])
        .args(["--write-out", "%{stderr}%{time_connect} %{time_total}"])
        .args(options.split_whitespace())
        .arg(format!(
            "http://{}/{length}",
            SocketAddr::new(addresses::server(family), 80)
        ))
        .env("LC_ALL", "C");
        let output = host.launch(|| curl.output()).expect("start curl");
        let report = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            return Err(report.lines().next().unwrap_or_default().to_owned());
        }

        let blank_line = output
            .stdout
            .windows(4)
            .position(|bytes| bytes == b"\r\n\r\n");
        let (head, body) = output
            .stdout
            .split_at(blank_line.expect("a response has a head") + 4);
        assert!(
            body == seeded_bytes(length),
            "the {length} bytes arrived damaged"
        );
        let seen_as: SocketAddr = String::from_utf8_lossy(head)
            .lines()
            .find_map(|line| line.strip_prefix(PEER_HEADER)?.parse().ok())
            .expect("the server names its peer");
        let seconds =
            |text: &str| Duration::from_secs_f64(text.parse().expect("curl prints seconds"));
        let (connect, total) = report.split_once(' ').expect("curl prints two times");
        Ok(Download {
            wan: self.wan_of(seen_as.ip()),
            seen_as,
            connect_time: seconds(connect),
            total_time: seconds(total),
        })
    }
}
