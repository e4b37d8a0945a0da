//! Sums up the retries that the lab has reported, which a passing test would otherwise hide.

/// What the lab's `retry_missed_deadline` starts its line with.
const MARK: &str = "retried: ";

/// `output` may hold other text too, as a guest's console does.
pub fn summary(output: &str) -> String {
    let retries: Vec<_> = (output.lines())
        .filter_map(|line| Some(format!("  {}\n", line.split_once(MARK)?.1)))
        .collect();
    let count = retries.len();
    format!("Retries after a stall: {count}\n{}", retries.concat())
}

#[cfg(test)]
mod tests {
    use super::summary;

    #[test]
    fn every_retry_is_listed_and_nothing_else() {
        assert_eq!(summary("test a ... ok\n"), "Retries after a stall: 0\n");
        assert_eq!(
            summary("test a ... retried: a missed x\nretried: a missed y\nok\n"),
            "Retries after a stall: 2\n  a missed x\n  a missed y\n"
        );
    }
}
