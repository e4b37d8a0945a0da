//! The real `ping`, left running on the first client.

use std::net::IpAddr;
use std::time::Duration;

use crate::{Lab, Process, wait_until};

pub struct Ping(Process);

impl Lab {
    /// Pings 50 times a second, for two minutes at most.
    pub fn ping(&self, destination: IpAddr) -> Ping {
        let line = format!("ping -n -D -i 0.02 -c 6000 {destination}");
        Ping(self.client().spawn(&line))
    }
}

impl Ping {
    /// When each reply came, in seconds.
    fn replies(&self) -> Vec<f64> {
        let output = self.0.stdout();
        let replies = output.lines().filter(|line| line.contains("bytes from"));
        replies
            .filter_map(|line| line.strip_prefix('[')?.split_once(']')?.0.parse().ok())
            .collect()
    }

    /// Waits for more replies than can have been on their way.
    #[track_caller]
    pub fn await_replies(&self) {
        let before = self.replies().len();
        wait_until("replies to the ping", || self.replies().len() > before + 8);
    }

    /// The longest time between two replies.
    pub fn longest_gap(&self) -> Duration {
        let replies = self.replies();
        let gaps = replies.windows(2).map(|two| two[1] - two[0]);
        Duration::from_secs_f64(gaps.fold(0.0, f64::max))
    }
}
