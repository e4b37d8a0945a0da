//! One scrape's series, in Prometheus's classic text format.

use anyhow::Result;
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};

/// What some metrics are read from: a row for each set of label values.
pub struct Rows<'a, T> {
    registry: &'a Registry,
    labels: Vec<&'static str>,
    rows: Vec<(Vec<String>, T)>,
}

/// The counters live elsewhere, so each scrape fills a registry of its own.
pub fn page<T>(root: T, fill: impl FnOnce(Rows<T>) -> Result<()>) -> Result<String> {
    let registry = &Registry::new_custom(Some("synrace".into()), None)?;
    let (labels, rows) = (Vec::new(), vec![(Vec::new(), root)]);
    fill(Rows {
        registry,
        labels,
        rows,
    })?;
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}

impl<'a, T: Copy> Rows<'a, T> {
    pub fn counter(&self, name: &str, help: &str, count: impl Fn(T) -> u64) -> Result<()> {
        let counters = IntCounterVec::new(Opts::new(name, help), &self.labels)?;
        for (values, row) in &self.rows {
            counters.with_label_values(values).inc_by(count(*row));
        }
        Ok(self.registry.register(Box::new(counters))?)
    }

    pub fn gauge(&self, name: &str, help: &str, value: impl Fn(T) -> Option<f64>) -> Result<()> {
        let gauges = GaugeVec::new(Opts::new(name, help), &self.labels)?;
        for (values, row) in &self.rows {
            if let Some(value) = value(*row) {
                gauges.with_label_values(values).set(value);
            }
        }
        Ok(self.registry.register(Box::new(gauges))?)
    }

    /// Splits each row by one more label.
    pub fn by<Part, Parts: IntoIterator<Item = (impl ToString, Part)>>(
        &self,
        label: &'static str,
        parts: impl Fn(T) -> Parts,
    ) -> Rows<'a, Part> {
        let rows = self.rows.iter().flat_map(|(values, row)| {
            (parts(*row).into_iter())
                .map(|(value, part)| ([&values[..], &[value.to_string()]].concat(), part))
        });
        Rows {
            registry: self.registry,
            labels: [&self.labels[..], &[label]].concat(),
            rows: rows.collect(),
        }
    }

    pub fn filter_map<Part>(&self, part: impl Fn(T) -> Option<Part>) -> Rows<'a, Part> {
        let rows =
            (self.rows.iter()).filter_map(|(values, row)| Some((values.clone(), part(*row)?)));
        Rows {
            registry: self.registry,
            labels: self.labels.clone(),
            rows: rows.collect(),
        }
    }
}
