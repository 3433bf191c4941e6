//! `shedder explain`.

use std::{fmt::Write, net::IpAddr, path::PathBuf};

use anyhow::{Context, Result, bail};
use shedder_common::Tier;

use super::{client::Daemon, output::print};
use crate::{
    config::{NamedDscp, Source},
    explain::{HttpRequest, Protected, Question, explain},
    serve::ctl::{self, Request, Response},
    status::Status,
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Protocol {
    Tcp,
    Quic,
    Udp,
}

/// Say which rule gives a connection or a request its tier, and what would happen to it
#[derive(clap::Args)]
pub struct Explain {
    /// The client's address
    #[arg(long, value_name = "IP")]
    from: IpAddr,
    /// The destination port
    #[arg(long, value_name = "N")]
    port: u16,
    /// The destination address, if the service lists `addresses` or has replicas
    #[arg(long, value_name = "IP")]
    to: Option<IpAddr>,
    /// The kind of connection
    #[arg(long, value_name = "P", default_value = "tcp", ignore_case = true)]
    protocol: Protocol,
    /// The connection's mark, by name or number
    #[arg(long, value_name = "D", default_value = "0")]
    dscp: NamedDscp,
    /// The request's path, for a service with `decide` [default: /]
    #[arg(long, value_name = "PATH")]
    path: Option<String>,
    /// Its method [default: GET]
    #[arg(long, value_name = "METHOD")]
    method: Option<String>,
    /// Its host
    #[arg(long, value_name = "HOST")]
    host: Option<String>,
    /// One of its headers, like 'X-Plan: gold'; may be repeated
    #[arg(long, value_name = "HEADER")]
    header: Vec<String>,
    /// Answer for each keep-tier from this file, instead of asking the daemon about now
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Explain {
    pub fn run(self) -> Result<()> {
        let Self { from, port, to, path, method, host, header: headers, .. } = self;
        let is_request =
            path.is_some() || method.is_some() || host.is_some() || !headers.is_empty();
        let plain = HttpRequest::default();
        let (path, method) = (path.unwrap_or(plain.path), method.unwrap_or(plain.method));
        let question = Question {
            from,
            to,
            port,
            tcp: self.protocol == Protocol::Tcp,
            dscp: self.dscp.0.value(),
            request: is_request.then_some(HttpRequest { method, path, host, headers }),
        };
        let explanation = match &self.config {
            Some(path) => explain(&Source::file(path).load()?, &question)?,
            None => match ctl::ask(&self.daemon.socket, &Request::Explain(question))? {
                Response::Explanation(explanation) => explanation,
                other => bail!("the daemon gave an unexpected answer: {other:?}"),
            },
        };
        let mut out: String = explanation.steps.iter().map(|step| format!("{step}\n")).collect();
        let Some(protected) = explanation.protected else {
            return print(&(out + "\nit always passes\n"));
        };
        writeln!(out, "\ntier: {}", protected.tier)?;
        if self.config.is_some() {
            for keep in Tier::ALL.into_iter().rev() {
                writeln!(out, "at keep-tier {}: {}", keep.index(), fate(&protected, keep as u8))?;
            }
        } else {
            writeln!(out, "now: {}", fate_now(&protected, &self.daemon.status()?.flattened())?)?;
        }
        print(&out)
    }
}

fn refusal(protected: &Protected) -> String {
    match protected.dry_run {
        true => format!("admitted by dry-run; would be refused ({})", protected.action),
        false => format!("refused ({})", protected.action),
    }
}

fn fate(protected: &Protected, keep_tier: u8) -> String {
    if protected.tier as u8 > keep_tier { refusal(protected) } else { "admitted".into() }
}

fn fate_now(protected: &Protected, status: &Status) -> Result<String> {
    let service = status.services.iter().find(|service| service.name == protected.service);
    let service = service.context("the configuration was reloaded meanwhile; ask again")?;
    let is_metered =
        service.shedding && service.overridden.is_none() && service.admit_rate.is_some();
    let fate =
        if is_metered && protected.tier != Tier::P0 && protected.tier as u8 == service.keep_tier {
            format!("admitted if the higher tiers have left room, else {}", refusal(protected))
        } else {
            fate(protected, service.keep_tier)
        };
    let state = if status.paused { "paused".into() } else { service.state() };
    Ok(format!("{fate}; the service is {state}"))
}
