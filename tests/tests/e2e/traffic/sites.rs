//! The sites that these tests share.

use std::thread;

use synrace_lab::{Agent, Family, Lab, Link, Site, ms};

use crate::support::FAST_PATHS;
pub use crate::support::{NO_AFFINITY, UDP_BY_ROUTE, UDP_VIA_WAN2};

/// The kernel routes to `wan1`, so with this every packet has to change links.
pub const ALL_VIA_WAN2: &str = "[[rule]]\nvia = [\"wan2\"]\nfallback = \"drop\"\n";

/// Races go to `wan2`, and the kernel routes to `wan1`.
pub fn two_links() -> [Link; 2] {
    [Link::tap(ms(40)), Link::tap(ms(0))]
}

pub fn firewalled(links: impl IntoIterator<Item = Link>) -> Site {
    Site::with_links(links).xdp_ready_lan().usual_firewall()
}

pub fn start(lab: &Lab, fast_path: &str, config: &str) -> Agent {
    let file = lab.write_config(config);
    lab.start_agent(&format!("--fast-path {fast_path} --config {file}"))
}

pub fn on_each_fast_path(test: impl Fn(&str) + Sync) {
    side_by_side(&FAST_PATHS, test);
}

/// The tests mostly wait. A failure names its thread, and so the fast path.
pub fn side_by_side(fast_paths: &[&str], test: impl Fn(&str) + Sync) {
    thread::scope(|scope| {
        for &fast_path in fast_paths {
            let (test, thread) = (&test, thread::Builder::new().name(fast_path.into()));
            thread.spawn_scoped(scope, move || test(fast_path)).unwrap();
        }
    });
}

pub fn pick<T>(family: Family, v4: T, v6: T) -> T {
    match family {
        Family::V4 => v4,
        Family::V6 => v6,
    }
}

/// `ip`, for commands that name no address to tell the family by.
pub fn ip(family: Family) -> &'static str {
    pick(family, "ip -4", "ip -6")
}
