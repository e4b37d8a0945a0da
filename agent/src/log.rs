//! The log, in which a lasting fault appears once a minute.
//!
//! That limit covers every warning, and the `info` lines whose target is "repair". It spares the lines
//! whose target is "reload", as each of those answers something that the operator has just done.

use std::io;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::Result;
use synrace_core::log_limit::LogLimit;
use synrace_linux::cure;
use tracing::{Event, Level, Subscriber, warn};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::report::text::printable;

pub fn init() {
    let format = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false);
    format.finish().with(Limit::default()).init();
}

/// For a step that is tried again later.
pub fn fault(outcome: Result<()>) {
    if let Err(error) = outcome {
        warn!("{}", printable(&cure::describe(&error)));
    }
}

#[derive(Default)]
struct Limit(Mutex<LogLimit>);

impl<S: Subscriber> Layer<S> for Limit {
    fn event_enabled(&self, event: &Event, _: Context<S>) -> bool {
        let (level, target) = (*event.metadata().level(), event.metadata().target());
        if target == "reload" || level == Level::INFO && target != "repair" {
            return true;
        }
        let mut text = String::new();
        event.record(&mut |_: &_, value: &dyn std::fmt::Debug| text += &format!("{value:?}"));
        (self.0.lock()).map_or(true, |mut limit| limit.admits(Instant::now(), &text))
    }
}
