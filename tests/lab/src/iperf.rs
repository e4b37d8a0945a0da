//! Bulk transfers by the real iperf3.

use serde_json::Value;

use crate::{Family, Lab, addresses, wait_until};

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The number of the link that carried the first data stream.
    pub wan: u8,
    pub bytes_received: u64,
    pub bits_per_second: f64,
}

impl Lab {
    /// Runs one TCP test from the first client. `options` go to iperf3 and must bound it, as
    /// `--bytes 5M --reverse` does.
    #[track_caller]
    pub fn iperf3(&self, family: Family, options: &str) -> Transfer {
        let mut server = self.server.spawn("iperf3 --server --one-off --json");
        wait_until("iperf3 to listen", || {
            self.server
                .run("ss --tcp --listening --numeric")
                .contains(":5201")
        });
        let address = addresses::server(family);
        let client = self
            .client()
            .spawn(&format!("iperf3 --client {address} --json {options}"))
            .wait();
        let report: Value = serde_json::from_str(&client.stdout).unwrap_or_default();
        // With --json some versions exit 0 whatever happens.
        assert!(
            client.succeeded() && report["error"].is_null(),
            "iperf3 failed: {client:?}"
        );

        let at_server: Value =
            serde_json::from_str(&server.wait().stdout).expect("iperf3 prints JSON");
        let peer = at_server["start"]["connected"][0]["remote_host"]
            .as_str()
            .and_then(|text| text.parse().ok());
        let received = &report["end"]["sum_received"];
        Transfer {
            wan: self.wan_of(peer.expect("iperf3 names its peer")),
            bytes_received: received["bytes"].as_u64().expect("iperf3 counts bytes"),
            bits_per_second: received["bits_per_second"]
                .as_f64()
                .expect("iperf3 gives a rate"),
        }
    }
}
