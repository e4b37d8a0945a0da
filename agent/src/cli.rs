//! The command line.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use serde::Serialize;

use crate::config::{self, Options, key_file};
use crate::flows::FlowTable;
use crate::flows::hosts::Meter;
use crate::folders::Folders;
use crate::report::explanation::Question;
use crate::report::flows::Filter;
use crate::report::text::printable;
use crate::serve::client;
use crate::serve::protocol::{Reply, Request};
use crate::{check, control, hub, install, log, manuals, measure, preflight, report, top};

/// Sends each new connection over the Internet link that answers first
#[derive(Parser)]
#[command(name = "synrace", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    folders: Folders,
}

#[derive(Subcommand)]
enum Command {
    /// Install the datapath, or adopt the one that is there, and run the agent
    Run {
        #[command(flatten)]
        options: Options,
        /// Start even if interfaces, addresses or routes are missing, as they are at boot
        #[arg(long)]
        early: bool,
    },
    /// Run the far end of routers' bonds, on a server
    Hub(config::hub::Options),
    /// Show the links, or a hub's peers; exits 0 only while an agent is running and attached
    Status {
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// List the live flows and the link of each
    Flows {
        #[command(flatten)]
        filter: Filter,
        /// End the flows that are listed, which takes a filter and a running agent
        #[arg(long, requires = "filter")]
        kill: bool,
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Show each LAN host's flows, rate and bytes, on each link
    Hosts {
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Watch the links, the busiest hosts and the latest races, until `q` is pressed
    Top,
    /// Say which rule and links a new connection would get, and why
    Explain {
        #[command(flatten)]
        question: Question,
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Validate the configuration and diagnose the machine, changing nothing
    Check(Options),
    /// Estimate each link's capacity to and from the first hub, by packet trains
    Measure {
        #[command(flatten)]
        request: measure::Request,
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Have the agent read its configuration again; SIGHUP does the same
    Reload,
    /// Keep new flows off a link, and let those that it has finish
    Drain {
        /// The link's interface
        link: String,
    },
    /// Put a drained link back in use
    Undrain {
        /// The link's interface
        link: String,
    },
    /// Stop the agent, remove all that synrace installed, and restore what it changed
    Down,
    /// Write a private key for one end of a bond, and print its public key
    Keygen {
        /// The file to create; an existing one is never overwritten
        file: PathBuf,
    },
    /// Write the man pages and shell completions, for packagers
    #[command(hide = true)]
    Manuals {
        /// The folder that stands for /usr/share
        share: PathBuf,
    },
    /// Make the network namespace of proxy mode, for the agent
    #[command(hide = true, name = synrace_bond::TERMINATOR_COMMAND)]
    MakeTerminator,
}

pub fn main() -> ExitCode {
    let Cli { command, folders } = Cli::parse();
    log::init();
    match execute(command, &folders) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!(
                "synrace: {}",
                printable(&synrace_linux::cure::describe(&error))
            );
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command, folders: &Folders) -> Result<()> {
    let mut out = BufWriter::new(io::stdout());
    match command {
        Command::Run { options, early } => {
            hub::require_absence("run")?;
            control::run(&options, early, folders)?;
        }
        Command::Hub(options) => hub::run(&options, folders)?,
        Command::Status { json } => match client::ask(folders, &Request::Status)? {
            Reply::HubStatus(status) => print(&mut out, &status, json)?,
            Reply::Status(status) => {
                print(&mut out, &status, json)?;
                ensure!(
                    status.attached,
                    "the agent is running but is attached to no link; its log says why"
                );
            }
            _ => bail!(client::WRONG_ANSWER),
        },
        Command::Flows { filter, kill, json } => {
            hub::require_absence("flows")?;
            preflight::require_privileges()?;
            let table = FlowTable::open(&folders.pin_dir)?;
            table.check(&filter)?;
            // A reader that has seen enough, such as `head`, must not call the kill off.
            let printed =
                report::flows::print(&mut out, json, |print| table.for_each(&filter, print))
                    .and_then(|()| Ok(out.flush()?));
            if kill && let Reply::Killed(count) = client::ask(folders, &Request::Kill(filter))? {
                eprintln!("ended {count} flows");
            }
            printed?;
        }
        Command::Hosts { json } => {
            hub::require_absence("hosts")?;
            preflight::require_privileges()?;
            let mut meter = Meter::new(&folders.pin_dir);
            meter.read()?;
            thread::sleep(Duration::from_secs(1));
            meter.read()?;
            print(&mut out, &meter.hosts, json)?;
        }
        // Its terminal may have hung up, and then cannot be flushed.
        Command::Top => return hub::require_absence("top").and_then(|()| top::run(folders)),
        Command::Explain { question, json } => {
            print(&mut out, &client::explain(folders, question)?, json)?
        }
        Command::Check(options) => {
            check::run(&mut out, &options, folders)?;
        }
        Command::Measure { request, json } => {
            hub::require_absence("measure")?;
            measure::run(&request, |found| print(&mut out, found, json))?;
        }
        Command::Keygen { file } => writeln!(out, "{}", key_file::create(&file)?)?,
        Command::Manuals { share } => manuals::write(Cli::command(), &share)?,
        Command::MakeTerminator => synrace_bond::make_terminator()?,
        Command::Reload => {
            if let Reply::Warnings(all) = client::ask(folders, &Request::Reload)? {
                (all.iter()).for_each(|text| eprintln!("warning: {}", printable(text)));
            }
        }
        Command::Drain { link } => drop(client::ask(folders, &Request::Drain(link))?),
        Command::Undrain { link } => drop(client::ask(folders, &Request::Undrain(link))?),
        Command::Down => {
            preflight::require_privileges()?;
            client::stop_agent(folders)?;
            let _claim = folders.claim_existing()?;
            let of_hub = synrace_hub::remove_all(&folders.hub_sysctls());
            install::remove_all(folders).and(of_hub)?;
        }
    }
    Ok(out.flush()?)
}

fn print(out: &mut impl Write, report: &(impl Display + Serialize), json: bool) -> Result<()> {
    match json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(report)?)?,
        false => write!(out, "{report}")?,
    }
    Ok(())
}

/// As after `synrace flows | head`. Errors of sockets carry a context, so they do not match.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    error.chain().count() == 1 && kind == Some(io::ErrorKind::BrokenPipe)
}
