//! Summaries of many values. Each is NaN if there are none.

pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let add = |(sum, count), value| (sum + value, count + 1.0);
    let (sum, count) = values.into_iter().fold((0.0, 0.0), add);
    sum / count
}

/// The least value that `share` of them do not exceed.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (share * sorted.len() as f64).ceil() as usize;
    (sorted.get(rank.saturating_sub(1)).copied()).unwrap_or(f64::NAN)
}

/// Jain's index: 1 if all are equal, and 1/n if one of n has everything.
pub fn fairness(values: &[f64]) -> f64 {
    mean(values.iter().copied()).powi(2) / mean(values.iter().map(|value| value * value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_the_value_of_its_rank() {
        let values: Vec<_> = (1..=20).rev().map(f64::from).collect();
        let found = [0.0, 0.5, 0.95, 1.0].map(|share| quantile(&values, share));
        assert_eq!(found, [1.0, 10.0, 19.0, 20.0]);
    }

    #[test]
    fn fairness_runs_from_one_flows_share_to_one() {
        assert_eq!(fairness(&[3.0; 4]), 1.0);
        assert_eq!(fairness(&[8.0, 0.0, 0.0, 0.0]), 0.25);
    }
}
