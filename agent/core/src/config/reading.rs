//! Reads a TOML file as people write it, and names the line of a mistake in their words.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use anyhow::{Error, Result, anyhow};
use ipnet::IpNet;
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue, Deserializer};

use super::keys::{self, Kind};

/// How alike a word must be to be offered in place of another.
const LIKELY_MEANT: f64 = 0.75;

pub struct Document<'a> {
    /// Where each line but the first begins.
    line_starts: Vec<usize>,
    table: Spanned<DeTable<'a>>,
    /// Every key and item of a list, by a path such as `rule.0.port`, with where it and its value are.
    places: Vec<(String, Range<usize>, Range<usize>)>,
    pub warnings: Vec<String>,
}

/// The lines of one section's keys. Its own is under the empty key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lines(BTreeMap<String, usize>);

impl Lines {
    /// For the start of a message about the key, or about the section if it has no such key.
    pub fn of(&self, key: &str) -> String {
        let line = self.0.get(key).or(self.0.get(""));
        line.map_or(String::new(), |line| format!("line {line}: "))
    }
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    Document::read(text)?.deserialize()
}

impl<'a> Document<'a> {
    pub fn read(text: &'a str) -> Result<Self> {
        let mut document = Self {
            line_starts: text.match_indices('\n').map(|(at, _)| at + 1).collect(),
            table: Spanned::new(0..0, DeTable::new()),
            places: Vec::new(),
            warnings: Vec::new(),
        };
        let mut table = DeTable::parse(text).map_err(|error| document.explain(&error))?;
        document.tidy_table(table.get_mut(), "", "")?;
        document.table = table;
        Ok(document)
    }

    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(Deserializer::from(self.table.clone())).map_err(|error| self.explain(&error))
    }

    /// By the position of each `[[section]]`.
    pub fn lines_of_each(&self, section: &str) -> Vec<Lines> {
        let mut all = BTreeMap::<usize, Lines>::new();
        for (path, at, _) in &self.places {
            let mut parts = path.split('.');
            if parts.next() == Some(section)
                && let Some(Ok(index)) = parts.next().map(str::parse)
            {
                let lines = &mut all.entry(index).or_default().0;
                (lines.entry(parts.next().unwrap_or_default().into()))
                    .or_insert(self.line_at(at.start));
            }
        }
        all.into_values().collect()
    }

    fn line_at(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|start| *start <= offset) + 1
    }

    /// `section` is `path` without the positions in lists.
    fn tidy_table(&mut self, table: &mut DeTable<'a>, path: &str, section: &str) -> Result<()> {
        for (key, value) in table.iter_mut() {
            let (path, name) = (
                format!("{path}{}", key.get_ref()),
                format!("{section}{}", key.get_ref()),
            );
            self.places.push((path.clone(), key.span(), value.span()));
            let kind = keys::kind_of(&name);
            if matches!(kind, Some(Kind::List | Kind::Prefixes)) && !value.get_ref().is_array() {
                let mut list = DeArray::new();
                list.push(value.clone());
                *value.get_mut() = DeValue::Array(list);
            }
            self.tidy(value, &path, &name, kind)?;
        }
        Ok(())
    }

    fn tidy(
        &mut self,
        value: &mut Spanned<DeValue<'a>>,
        path: &str,
        name: &str,
        kind: Option<&Kind>,
    ) -> Result<()> {
        let (line, key) = (self.line_at(value.span().start), last_key(name));
        match (value.get_mut(), kind) {
            (DeValue::Integer(number), Some(Kind::Whole(range)))
                if u32::from_str_radix(number.as_str(), number.radix())
                    .is_ok_and(|n| range.contains(&n)) => {}
            (_, Some(Kind::Whole(range))) => {
                return Err(anyhow!(
                    "line {line}: {key} must be {}; correct that line",
                    whole_number(range)
                ));
            }
            (DeValue::String(word), Some(Kind::Word)) => {
                *word = word.to_lowercase().replace('_', "-").into()
            }
            // This fails with the words that it may be.
            (other, Some(Kind::Word)) => *other = DeValue::String("".into()),
            (DeValue::String(text), Some(Kind::Prefixes)) => {
                (self.warnings)
                    .extend(host_bits(text).map(|warning| format!("line {line}: {warning}")));
            }
            (DeValue::Table(table), _) => {
                self.tidy_table(table, &format!("{path}."), &format!("{name}."))?
            }
            (DeValue::Array(items), _) => {
                for (index, item) in items.iter_mut().enumerate() {
                    let path = format!("{path}.{index}");
                    self.places.push((path.clone(), item.span(), item.span()));
                    self.tidy(item, &path, name, kind)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn explain(&self, error: &toml::de::Error) -> Error {
        let at = error.span().map_or(0, |span| span.start);
        let around = self.places.iter().filter(|(.., value)| value.contains(&at));
        let path = around
            .min_by_key(|(.., value)| value.len())
            .map_or("", |(path, ..)| path);
        let problem = in_plain_words(
            &error.message().trim_end().replace('\n', ", "),
            last_key(path),
        );
        anyhow!("line {}: {problem}; correct that line", self.line_at(at))
    }
}

fn last_key(path: &str) -> &str {
    (path.rsplit('.').find(|part| part.parse::<usize>().is_err())).unwrap_or_default()
}

/// A warning, if the text is a prefix with bits beyond its length.
pub fn host_bits(text: &str) -> Option<String> {
    let net = text
        .parse::<IpNet>()
        .ok()
        .filter(|net| net.trunc() != *net)?;
    Some(format!(
        "{net} has host bits, and stands for all of {}; write that, or {} for the one address",
        net.trunc(),
        net.addr()
    ))
}

pub fn whole_number(range: &RangeInclusive<u32>) -> String {
    format!(
        "a whole number from {} to {}",
        with_commas(*range.start() as usize),
        with_commas(*range.end() as usize)
    )
}

pub fn with_commas(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", with_commas(number / 1000), number % 1000),
    }
}

/// Rewords serde's message about the value of `key`.
fn in_plain_words(message: &str, key: &str) -> String {
    let (given, expected) = message.rsplit_once(", expected ").unwrap_or((message, ""));
    let word = given.split('`').nth(1).unwrap_or_default();
    let choices: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
    let likeness = |choice: &&str| strsim::jaro_winkler(&word.to_lowercase(), choice);
    let nearest = (choices
        .iter()
        .copied()
        .filter(|choice| likeness(choice) >= LIKELY_MEANT))
    .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let shape = match () {
        () if given.starts_with("unknown field") => {
            return match nearest {
                _ if keys::kind_of(word).is_some() => {
                    format!(
                        "unknown key `{word}` in this section, as it belongs at the top of the file"
                    )
                }
                Some(nearest) => format!("unknown key `{word}` (did you mean `{nearest}`?)"),
                None => format!("unknown key `{word}`, where there may be {expected}"),
            };
        }
        () if given.starts_with("unknown variant") => {
            let hint = nearest.map(|nearest| format!(" (did you mean `{nearest}`?)"));
            return format!(
                "{key} must be {expected}, and not {word:?}{}",
                hint.unwrap_or_default()
            );
        }
        () if given.starts_with("missing field") => {
            return format!("this section needs the key `{word}`");
        }
        () if message.contains("socket address") => {
            "an address with a port, such as \"192.0.2.1:9747\" or \"[::1]:9747\""
        }
        () if message.contains("IP address") => "an address, such as \"192.0.2.1\"",
        () if !given.starts_with("invalid type") => return message.into(),
        () if expected.contains("boolean") => "true or false, without quotes",
        () if expected.contains("string") => "text in quotes",
        () if expected.contains("sequence") => {
            return format!("each {key} is a section that begins with [[{key}]]");
        }
        () => return format!("{key} is a section, with its keys on the lines below its heading"),
    };
    format!("{key} must be {shape}")
}
