//! All that a release offers to users and their scripts must still be there. Each part asks the
//! released binary what that is, so that no list has to be kept up to date. Additions are free.

mod commands;
mod config;
mod pins;
mod reports;

use std::collections::BTreeSet;

/// One line for each thing that a user may rely on, such as "router status.flows is an integer".
type Facts = BTreeSet<String>;

/// `samples` are among the released facts, which shows that those were read properly.
#[track_caller]
fn assert_kept(released: &Facts, current: &Facts, samples: &[&str]) {
    for sample in samples {
        assert!(released.contains(*sample), "no `{sample}` in {released:#?}");
    }
    let gone: Vec<_> = released.difference(current).collect();
    assert!(gone.is_empty(), "released, and no longer true: {gone:#?}");
}
