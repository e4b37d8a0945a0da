//! Pieces of text that several reports share.

use std::collections::BTreeMap;

/// Spells out control characters, so that a name cannot command the terminal or forge a line.
pub fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            printable.extend(character.escape_debug());
        } else {
            printable.push(character);
        }
    }
    printable
}

/// A keyword, as the configuration and the JSON spell it.
pub fn word(keyword: impl serde::Serialize) -> String {
    let json = serde_json::to_value(keyword).unwrap_or_default();
    json.as_str().unwrap_or_default().into()
}

pub fn milliseconds(seconds: Option<f64>) -> String {
    seconds.map_or("-".into(), |seconds| format!("{:.1} ms", seconds * 1e3))
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).display().si().to_string()
}

pub fn bit_rate(bits: f64) -> String {
    match bits {
        999.95e6.. => format!("{:.1} Gbit/s", bits / 1e9),
        999.95e3.. => format!("{:.1} Mbit/s", bits / 1e6),
        _ => format!("{:.1} kbit/s", bits / 1e3),
    }
}

/// As in "Drops: 3 no_link, 1 malformed". `None` if there were none.
pub fn drops_line(drops: &BTreeMap<String, u64>) -> Option<String> {
    let counted: Vec<_> = (drops.iter().filter(|(_, count)| **count > 0))
        .map(|(reason, count)| format!("{count} {reason}"))
        .collect();
    (!counted.is_empty()).then(|| format!("Drops: {}", printable(&counted.join(", "))))
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_become_text() {
        assert_eq!(super::printable("é\"\x1b[2J\n"), "é\"\\u{1b}[2J\\n");
    }
}
