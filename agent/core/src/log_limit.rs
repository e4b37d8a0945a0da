//! Keeps lasting faults from flooding the log.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use smart_default::SmartDefault;

const REPEAT_AFTER: Duration = Duration::from_secs(60);
const MAX_MESSAGES: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// When each message was last let through.
#[derive(SmartDefault)]
pub struct LogLimit(#[default(LruCache::new(MAX_MESSAGES))] LruCache<String, Instant>);

impl LogLimit {
    pub fn admits(&mut self, now: Instant, message: &str) -> bool {
        let last = self.0.get(message);
        let is_due = last.is_none_or(|then| now - *then >= REPEAT_AFTER);
        if is_due {
            self.0.put(message.into(), now);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_several_lasting_faults_is_told_once_a_minute() {
        let (mut limit, start, mut told) = (LogLimit::default(), Instant::now(), Vec::new());
        for second in 0..100 {
            let now = start + Duration::from_secs(second);
            let admitted = ["a", "b"].into_iter().filter(|f| limit.admits(now, f));
            told.extend(admitted.map(|fault| (second, fault)));
        }
        assert_eq!(told, [(0, "a"), (0, "b"), (60, "a"), (60, "b")]);
    }
}
