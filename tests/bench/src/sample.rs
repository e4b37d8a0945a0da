//! One figure, as measured in each round.

pub struct Sample {
    sorted: Vec<f64>,
}

impl Sample {
    pub fn of<T>(rounds: &[T], figure: impl Fn(&T) -> f64) -> Sample {
        let mut sorted: Vec<_> = rounds.iter().map(figure).collect();
        sorted.sort_by(f64::total_cmp);
        Sample { sorted }
    }

    pub fn single(value: f64) -> Sample {
        Sample {
            sorted: vec![value],
        }
    }

    pub fn values(&self) -> impl Iterator<Item = f64> {
        self.sorted.iter().copied()
    }

    pub fn median(&self) -> f64 {
        let count = self.sorted.len();
        self.sorted[(count - 1) / 2].midpoint(self.sorted[count / 2])
    }

    /// The median, and after it the least and the greatest value.
    pub fn show(&self, decimals: usize, unit: &str) -> String {
        let median = format!("{:.decimals$}{unit}", self.median());
        match self.sorted[..] {
            [least, .., greatest] => {
                format!("{median} ({least:.decimals$} to {greatest:.decimals$})")
            }
            _ => median,
        }
    }
}
