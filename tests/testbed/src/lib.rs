//! What benchmarks and experiments share: links, the ways to carry traffic over them, and traffic
//! that is timed.

mod bulk;
mod carrier;
mod line;
mod load;
pub mod mixed_load;
mod mptcp;
mod mptcp_tunnel;
mod recording;
mod reordering;
mod replay;
mod routes;
mod statistics;
mod tcp;
mod testbed;
mod video;
mod wireguard;
mod workload;

pub use bulk::{Bulk, BulkLog};
pub use carrier::Carrier;
pub use line::{Line, set_bottleneck};
pub use load::{CpuMeter, MachineLoad, favour_measuring};
pub use recording::{Recording, follow_traces, trace_names};
pub use statistics::{mean, quantile};
pub use testbed::Testbed;
pub use video::{VideoLog, stream_video};

fn sleep_until(moment: std::time::Instant) {
    std::thread::sleep(moment.saturating_duration_since(std::time::Instant::now()));
}
