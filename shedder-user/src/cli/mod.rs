//! The command line: a module for each subcommand.

mod audit;
mod check;
mod client;
mod detach;
mod doctor;
mod exec;
mod explain;
mod generate;
mod incidents;
mod init;
mod listening;
mod output;
mod overriding;
mod pause;
mod replay;
mod report;
mod run;
mod status;
mod suggest;
mod top;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use client::Daemon;

use crate::{config::ConfigError, serve::ctl::Request, text::printable};

/// Priority load shedding in the Linux kernel
///
/// An XDP program gives each new connection a tier, from P0 (never shed) to P3 (shed first), and
/// refuses the low tiers while a service is overloaded.
#[derive(Parser)]
#[command(
    name = "shedder",
    version,
    after_help = "Exit status: 0 success, 1 failure, 2 bad usage or configuration."
)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Init(init::Init),
    Run(run::Run),
    Status(status::ShowStatus),
    Top(top::Top),
    Incidents(incidents::Incidents),
    Override(overriding::Override),
    Pause(pause::Pause),
    /// End a pause
    Resume(Daemon),
    Check(check::Check),
    /// Make the daemon read its configuration again; a bad file changes nothing
    Reload(Daemon),
    Detach(detach::Detach),
    Report(report::Report),
    Audit(audit::Audit),
    Exec(exec::Exec),
    Doctor(doctor::Doctor),
    Explain(explain::Explain),
    Replay(replay::Replay),
    Completions(generate::Completions),
    #[command(hide = true)]
    Manual(generate::Manual),
}

impl Command {
    fn run(self) -> Result<ExitCode> {
        match self {
            Self::Exec(command) => return command.run(),
            Self::Init(command) => command.run(),
            Self::Incidents(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Override(command) => command.run(),
            Self::Pause(command) => command.run(),
            Self::Resume(daemon) => daemon.tell(&Request::Resume),
            Self::Check(command) => command.run(),
            Self::Reload(daemon) => daemon.tell(&Request::Reload),
            Self::Detach(command) => command.run(),
            Self::Report(command) => command.run(),
            Self::Audit(command) => command.run(),
            Self::Top(command) => command.run(),
            Self::Doctor(command) => command.run(),
            Self::Explain(command) => command.run(),
            Self::Replay(command) => command.run(),
            Self::Completions(command) => command.run(Cli::command()),
            Self::Manual(command) => command.run(Cli::command()),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

pub fn main() -> ExitCode {
    let outcome = Cli::parse().command.run();
    crate::logging::finish();
    outcome.unwrap_or_else(|error| {
        // Whoever read the output, such as `head`, has all that they wanted.
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        let _ = writeln!(io::stderr(), "error: {}", printable(&format!("{error:#}")));
        ExitCode::from(if error.is::<ConfigError>() { 2 } else { 1 })
    })
}
