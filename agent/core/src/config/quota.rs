//! A link's monthly quota.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quota {
    pub bytes: u64,
    pub reset_day: u8,
    pub action: QuotaAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum QuotaAction {
    #[default]
    Standby,
    Stop,
    Alert,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Size(pub u64);

impl TryFrom<toml::Value> for Size {
    type Error = &'static str;

    /// A bare number is refused: whoever writes 50 does not mean bytes.
    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let text = value.as_str().map(str::trim);
        let with_unit = text.filter(|text| text.ends_with(char::is_alphabetic));
        match with_unit.and_then(|text| text.parse().ok()) {
            Some(ByteSize(bytes @ 1..)) => Ok(Self(bytes)),
            _ => Err("quota is a size above 0 with its unit, such as \"50 GB\" or \"20 GiB\""),
        }
    }
}
