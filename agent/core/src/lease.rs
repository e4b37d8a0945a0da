//! How long a flow may stay on the fast path before the firewall sees a packet of it again.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_secs(2);
/// Well inside the 30 s for which conntrack keeps a young UDP flow.
const LONGEST: Duration = Duration::from_secs(20);

/// A renewal costs as much as 30 fast packets, so their rate is held to this in each direction.
const RENEWALS_PER_SECOND: u64 = 5000;

/// After a change to the firewall, its new rules should soon apply to offloaded flows too.
const AFTER_FIREWALL_CHANGE: Duration = Duration::from_secs(60);

pub fn length(flows: u64, firewall_changed: Option<Instant>, now: Instant) -> Duration {
    if firewall_changed.is_some_and(|then| now - then < AFTER_FIREWALL_CHANGE) {
        return SHORTEST;
    }
    Duration::from_secs(flows / RENEWALS_PER_SECOND).clamp(SHORTEST, LONGEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_grows_with_the_flows_unless_the_firewall_has_just_changed() {
        let now = Instant::now();
        let seconds =
            [0, 14_999, 50_000, 1_000_000].map(|flows| length(flows, None, now).as_secs());
        assert_eq!(seconds, [2, 2, 10, 20]);
        let after_change = |time| length(1_000_000, Some(now), now + time);
        assert_eq!(after_change(LONGEST), SHORTEST);
        assert_eq!(after_change(AFTER_FIREWALL_CHANGE), LONGEST);
    }
}
