//! Finds things in lists of netlink attributes.

use netlink_packet_core::{DefaultNla, NLA_TYPE_MASK, Nla};

/// The value of the first attribute of that variant.
macro_rules! attribute {
    ($attributes:expr, $variant:path) => {
        $attributes.iter().find_map(|attribute| match attribute {
            $variant(value) => Some(value),
            _ => None,
        })
    };
}
pub(crate) use attribute;

/// The value of an attribute for which the crate has no type.
pub(crate) fn untyped(attributes: &[DefaultNla], kind: u16) -> Option<Vec<u8>> {
    let is_wanted = |attribute: &&DefaultNla| attribute.kind() & NLA_TYPE_MASK == kind;
    let found = attributes.iter().find(is_wanted)?;
    let mut value = vec![0; found.value_len()];
    found.emit_value(&mut value);
    Some(value)
}

pub(crate) fn untyped_text(attributes: &[DefaultNla], kind: u16) -> Option<String> {
    let bytes = untyped(attributes, kind)?;
    let text = String::from_utf8_lossy(&bytes);
    Some(text.trim_end_matches('\0').into())
}
