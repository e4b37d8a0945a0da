use std::ops::RangeInclusive;

use anyhow::{Result, bail};

/// A client and a server both try again after a second, which ends any wait.
pub const HEAD_START_MS: RangeInclusive<u32> = 0..=500;

/// A key that is not given passes.
pub fn within(key: &str, value: impl Into<Option<u32>>, range: RangeInclusive<u32>) -> Result<()> {
    if let Some(value) = value.into().filter(|value| !range.contains(value)) {
        let (least, most) = range.into_inner();
        bail!("{key} = {value} is out of range; choose {least} to {most}");
    }
    Ok(())
}
