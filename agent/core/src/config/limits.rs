use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

/// A client and a server both try again after a second, which ends any wait.
pub const HEAD_START_MS: RangeInclusive<u32> = 0..=500;

pub fn within(key: &str, value: u32, range: &RangeInclusive<u32>) -> Result<()> {
    ensure!(
        range.contains(&value),
        "{key} = {value} is out of range; choose {} to {}",
        range.start(),
        range.end()
    );
    Ok(())
}
