//! A link's round-trip time, smoothed as in RFC 6298.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rtt {
    pub smoothed: Duration,
    pub variation: Duration,
    pub minimum: Duration,
}

impl Rtt {
    pub fn after(previous: Option<Self>, sample: Duration) -> Self {
        let Some(old) = previous else {
            return Self {
                smoothed: sample,
                variation: sample / 2,
                minimum: sample,
            };
        };
        Self {
            variation: (old.variation * 3 + old.smoothed.abs_diff(sample)) / 4,
            smoothed: (old.smoothed * 7 + sample) / 8,
            minimum: old.minimum.min(sample),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_rfc() {
        let ms = Duration::from_millis;
        let first = Rtt::after(None, ms(80));
        assert_eq!((first.smoothed, first.variation), (ms(80), ms(40)));
        let second = Rtt::after(Some(first), ms(160));
        assert_eq!((second.smoothed, second.variation), (ms(90), ms(50)));
        assert_eq!(second.minimum, ms(80));
        assert_eq!(Rtt::after(Some(second), ms(10)).minimum, ms(10));
    }
}
