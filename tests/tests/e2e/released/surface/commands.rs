//! Commands, arguments and flags, as `-h` lists them.

use std::path::Path;

use synrace_lab::Host;
use synrace_lab::agent::binary;

use super::{Facts, assert_kept};
use crate::released::for_each_release;

/// Packagers use it, though the help does not list it.
const HIDDEN_COMMAND: &str = "manuals";

/// The entries under a heading such as `Options:`, each on one line.
fn entries(help: &str, heading: &str) -> Vec<String> {
    let lines = help.lines().skip_while(|line| *line != heading).skip(1);
    let mut entries: Vec<String> = Vec::new();
    for line in lines.take_while(|line| !line.is_empty()) {
        match entries.last_mut() {
            // A description that did not fit is indented further than any flag.
            Some(entry) if line.starts_with("        ") => *entry += line,
            _ => entries.push(line.trim().to_owned()),
        }
    }
    entries
}

/// What follows `label` in a note such as `[default: 10]`.
fn note<'a>(entry: &'a str, label: &str) -> Option<&'a str> {
    entry.split_once(label)?.1.split(']').next()
}

fn add_flag(facts: &mut Facts, command: &str, entry: &str) {
    let form = entry.split("  ").next().unwrap();
    let names = form.split([' ', ',']).filter(|word| word.starts_with('-'));
    let names: Vec<_> = names.collect();
    let flag = format!("{command} {}", names.last().unwrap());
    facts.extend(names.iter().map(|name| format!("{flag} is spelt {name}")));
    facts.insert(format!("{flag} takes {} values", form.matches('<').count()));
    let values = note(entry, "[possible values: ").into_iter();
    let values = values.flat_map(|list| list.split(", "));
    facts.extend(values.map(|value| format!("{flag} accepts {value}")));
    // Some defaults are described in words, which may change.
    let default = note(entry, "[default: ").filter(|value| !value.contains(' '));
    facts.extend(default.map(|value| format!("{flag} defaults to {value}")));
}

fn add_command(facts: &mut Facts, host: &Host, arguments: &str) {
    let outcome = host.synrace(&format!("{arguments} -h"));
    let (help, command) = (outcome.stdout, format!("synrace{arguments}"));
    let Some(usage) = help.lines().find(|line| line.starts_with("Usage:")) else {
        return;
    };
    let required = usage.matches('<').count();
    facts.insert(format!("{command} requires {required} arguments"));
    for number in 1..=entries(&help, "Arguments:").len() {
        facts.insert(format!("{command} has argument {number}"));
    }
    for entry in entries(&help, "Options:") {
        add_flag(facts, &command, &entry);
    }
    for entry in entries(&help, "Commands:") {
        let name = entry.split(' ').next().unwrap();
        add_command(facts, host, &format!("{arguments} {name}"));
    }
}

fn commands(synrace: &Path) -> Facts {
    let (host, mut facts) = (Host::new("router"), Facts::new());
    host.use_synrace(synrace);
    add_command(&mut facts, &host, "");
    add_command(&mut facts, &host, &format!(" {HIDDEN_COMMAND}"));
    facts
}

#[test]
fn every_released_command_and_flag_remains() {
    let samples = [
        "synrace --version is spelt -V",
        "synrace run --fast-path accepts xdp",
        "synrace measure --seconds defaults to 10",
        "synrace status --json takes 0 values",
        "synrace explain has argument 2",
        "synrace manuals requires 1 arguments",
    ];
    for_each_release(|release| assert_kept(&commands(release), &commands(&binary()), &samples));
}
