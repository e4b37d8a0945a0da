//! Links that are alive and yet of no use: portals, intercepted DNS, and dropped protocols.

mod dns;
mod portals;
mod protocols;

use synrace_lab::{Lab, Link, Site, ms};

/// `wan1`, which is to misbehave, is the quicker.
fn quick_and_slow() -> Lab {
    Site::with_links([Link::tap(ms(4)), Link::tap(ms(40))])
        .usual_firewall()
        .build()
}

/// Puts these rules into a link's ISP, for what it forwards, in place of any earlier ones.
fn filter_at_isp(lab: &Lab, link: u8, rules: &str) {
    lab.wan(link).isp.nft(&format!(
        "table inet meddle
        delete table inet meddle
        table inet meddle {{
            chain forward {{
                type filter hook forward priority filter
                {rules}
            }}
        }}"
    ));
}
