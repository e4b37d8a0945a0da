//! Gathers the licences of the crates that are linked into the binary.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::system::{cargo, output};

/// How the names of a crate's legal files start.
const LEGAL_FILES: [&str; 5] = ["licen", "copying", "copyright", "notice", "unlicense"];

/// Lists the crates, and then each distinct text once, under the crates that have it.
/// `platform` is a target triple, or `host-tuple`.
pub fn notices(platform: &str) -> Result<String> {
    let tree = output(
        cargo("tree")
            .args(["--package=synrace", "--edges=normal,no-proc-macro"])
            .args(["--prefix=none", "--target", platform]),
    )?;
    let linked: BTreeSet<_> = (tree.lines())
        .filter_map(|line| line.split(" (").next())
        .collect();
    let listing =
        output(cargo("metadata").args(["--format-version=1", "--filter-platform", platform]))?;
    let listing: Value = serde_json::from_str(&listing)?;

    let mut notices = String::from("The synrace binary contains these crates:\n\n");
    let mut users = BTreeMap::<String, BTreeSet<&str>>::new();
    for package in listing["packages"].as_array().into_iter().flatten() {
        let field = |key: &str| package[key].as_str();
        let [name, version] = ["name", "version"].map(|key| field(key).unwrap_or_default());
        // Our own crates have no source.
        if field("source").is_none() || !linked.contains(&*format!("{name} v{version}")) {
            continue;
        }
        let licence = field("license").with_context(|| format!("{name} names no licence"))?;
        let home = field("repository").unwrap_or_default();
        notices += format!("{name} {version}: {licence}  {home}").trim_end();
        notices += "\n";
        let folder = field("manifest_path").and_then(|path| Path::new(path).parent());
        let mut texts = legal_texts(folder.with_context(|| format!("cannot find {name}"))?)?;
        if texts.is_empty() {
            let authors = package["authors"].as_array().into_iter().flatten();
            let authors: String = (authors.filter_map(Value::as_str))
                .map(|author| format!("\nAuthor: {author}"))
                .collect();
            texts.push(format!(
                "Published under {licence}, with no licence file.{authors}"
            ));
        }
        for text in texts {
            users.entry(text).or_default().insert(name);
        }
    }
    for (text, names) in users {
        let names = Vec::from_iter(names).join(", ");
        notices += &format!("\n{:=<80}\nFrom {names}:\n\n{text}\n", "");
    }
    Ok(notices)
}

/// Subfolders count too, since a crate may carry other people's code in them.
fn legal_texts(folder: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if entry.file_type()?.is_dir() {
            texts.extend(legal_texts(&entry.path())?);
        } else if LEGAL_FILES.iter().any(|start| name.starts_with(start)) && !name.ends_with(".rs")
        {
            let text = fs::read(entry.path())?;
            texts.push(String::from_utf8_lossy(&text).trim_end().to_owned());
        }
    }
    Ok(texts)
}
