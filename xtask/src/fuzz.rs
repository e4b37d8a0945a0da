//! `cargo xtask fuzz`: runs libFuzzer on the datapath's parsers, the nftables decoder and the bond's frames.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::packages::{self, BUILD, FUZZING};
use crate::system::{self, cargo, output, target_folder, workspace};

#[derive(Args)]
pub struct Options {
    /// Run only this one
    target: Option<Target>,
    /// How long each target runs
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    Packets,
    Nftables,
    Frames,
}

/// What `clang -fsanitize=fuzzer` does to C, in words that stable Rust takes.
const RUST_INSTRUMENTATION: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

/// The rest are hardly run, and would only take long to optimise.
const BUSY_CRATES: [&str; 6] = [
    "netlink-packet-core",
    "netlink-packet-netfilter",
    "rangemap",
    "synrace-bond",
    "synrace-fuzz",
    "synrace-linux",
];

pub fn run(options: &Options, yes: bool) -> Result<()> {
    packages::ensure(&[BUILD, FUZZING].concat(), yes)?;
    let chosen = options.target.as_ref().map(std::slice::from_ref);
    for target in chosen.unwrap_or(Target::value_variants()) {
        let (name, sources, build): (_, &[_], fn(&Path) -> _) = match target {
            Target::Packets => ("packets", &["ebpf/bpf/packet/"], build_packets),
            Target::Nftables => (
                "nftables",
                &["agent/linux/src/ruleset/", "agent/linux/src/nftables/"],
                build_rust,
            ),
            Target::Frames => (
                "frames",
                &["bond/src/frame/", "bond/src/packet.rs"],
                build_rust,
            ),
        };
        let folder = target_folder()?.join("fuzz").join(name);
        fs::create_dir_all(folder.join("corpus"))?;
        build(&folder)?;
        println!("{name}: fuzzing for {} s", options.seconds);
        let log = fuzz(&folder, options.seconds)?;
        let runs = log.lines().find(|line| line.starts_with("Done "));
        println!("{name}: {}, and no fault", runs.unwrap_or_default());
        for (file, [reached, all]) in edges_by_file(&log, sources) {
            println!("{reached:>6} of {all:>4} edges in {file}");
        }
    }
    Ok(())
}

fn build_packets(folder: &Path) -> Result<()> {
    system::run(
        (Command::new("clang").current_dir(workspace()))
            .args(["-O1", "-g", "-fno-inline", "-no-pie", "-Wall", "-Wextra"])
            .args([
                "-fsanitize=fuzzer,address,undefined",
                "-fno-sanitize-recover=all",
            ])
            .args(["-Itests/fuzz/packets", "-Iebpf/bpf"])
            .args(["tests/fuzz/packets/main.c", "-o"])
            .arg(folder.join("fuzzer")),
    )
}

fn build_rust(folder: &Path) -> Result<()> {
    let builds = folder.with_file_name("rust");
    // With a target named, the flags do not reach build scripts, which have no libFuzzer to link to.
    let triple = output(Command::new("rustc").args(["--print", "host-tuple"]))?;
    let optimise = |name| format!("--config=profile.dev.package.{name}.opt-level=1");
    system::run(
        (cargo("rustc").env("RUSTFLAGS", RUST_INSTRUMENTATION))
            .args(["--package=synrace-fuzz", "--crate-type=staticlib"])
            .args(BUSY_CRATES.map(optimise))
            .args(["--target", &triple, "--target-dir"])
            .arg(&builds),
    )?;
    system::run(
        Command::new("clang")
            .args(["-fsanitize=fuzzer", "-Wl,--gc-sections"])
            .arg(builds.join(triple).join("debug/libsynrace_fuzz.a"))
            .arg("-o")
            .arg(folder.join("fuzzer")),
    )
}

/// Goes on from the inputs that earlier runs have kept, and returns libFuzzer's log.
fn fuzz(folder: &Path, seconds: u32) -> Result<String> {
    let path = folder.join("log");
    let status = (Command::new(folder.join("fuzzer")).current_dir(folder))
        .env("SYNRACE_FUZZ", folder.file_name().unwrap_or_default())
        .args(["corpus", "-max_len=512", "-timeout=20", "-print_coverage=1"])
        .args(["-print_funcs=0", &format!("-max_total_time={seconds}")])
        .stderr(File::create(&path)?)
        .status()
        .context("cannot start the fuzzer")?;
    let log = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
    ensure!(
        status.success(),
        "the fuzzer found a fault; {} describes it, and names the input that repeats it",
        path.display()
    );
    Ok(log)
}

/// Adds up libFuzzer's lines such as `COVERED_FUNC: hits: 9 edges: 3/4 parse /folder/parse.h:20`.
fn edges_by_file<'a>(log: &'a str, sources: &[&str]) -> BTreeMap<&'a str, [u32; 2]> {
    let function = |line: &'a str| {
        let (_, edges) = line.split_once("COVERED_FUNC: ")?.1.split_once("edges: ")?;
        let (reached, all) = edges.split_once(' ')?.0.split_once('/')?;
        let start = sources.iter().find_map(|folder| line.rfind(folder))?;
        let (file, _) = line[start..].split_once(':')?;
        Some((file, reached.parse::<u32>().ok()?, all.parse::<u32>().ok()?))
    };
    let mut files = BTreeMap::<_, [u32; 2]>::new();
    for (file, reached, all) in log.lines().filter_map(function) {
        let edges = files.entry(file).or_default();
        *edges = [edges[0] + reached, edges[1] + all];
    }
    files
}
