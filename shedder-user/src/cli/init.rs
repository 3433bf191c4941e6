//! `shedder init`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use shedder_common::MAX_SERVICES;

use super::{
    listening::{Backends, DATABASES, HOST_PROGRAMS, Listening, PROXIES, is_among},
    output::print,
    suggest,
};
use crate::{
    config::{ConfigError, InterfaceName, LIFELINES, Source},
    daemon::forwarding_warning,
    sockets::interface,
    text::list,
};

const ROUTE: &str =
    "# For tiers by path, have the proxy ask as proxies.md shows, and uncomment these.
# decide = { port = 9474 }
# [[service.route]]
# path = \"/checkout\"
# tier = \"P0\"
";

/// Print a dry-run configuration for the TCP servers on this host; changes nothing
#[derive(clap::Args)]
pub struct Init {
    /// An interface where the traffic arrives [default: all that are up and have an address]
    #[arg(long = "iface", value_name = "IF")]
    interfaces: Vec<InterfaceName>,
}

#[derive(Default)]
struct Survey {
    /// Each program's ports.
    servers: BTreeMap<String, BTreeSet<u16>>,
    /// The other ports, and why.
    left: BTreeMap<u16, String>,
    backends: Option<Backends>,
}

fn survey() -> Result<Survey> {
    let (listening, mut survey) = (Listening::survey()?, Survey::default());
    for (&port, listener) in &listening.ports {
        let why = match listener.program.clone() {
            _ if listener.is_loopback => "it listens on loopback only".into(),
            Some(name) if is_among(&name, &HOST_PROGRAMS) => {
                format!("the host depends on {name}")
            }
            _ if LIFELINES.contains(&port) => "the host depends on it".into(),
            Some(name) if name == "docker-proxy" => "it is a container's; see containers.md".into(),
            // It may be ssh.
            None => "its program cannot be seen".into(),
            Some(_) if survey.servers.len() == MAX_SERVICES => {
                format!("there are at most {MAX_SERVICES} services")
            }
            Some(name) => {
                survey.servers.entry(name).or_default().insert(port);
                continue;
            }
        };
        survey.left.insert(port, why);
    }
    if survey.servers.keys().any(|name| is_among(name, &PROXIES)) {
        listening.backend_ports().for_each(|(port, _)| _ = survey.left.remove(&port));
        survey.backends = listening.backends();
    }
    Ok(survey)
}

fn service(name: &str, ports: &BTreeSet<u16>, addresses: &str, survey: &Survey) -> String {
    let observing = |Backends { programs, keys }: &Backends| {
        format!(
            "# Behind it: {programs}. Remove any that it passes no requests to.\n{}\n",
            keys.join("\n")
        )
    };
    let advice = if is_among(name, &DATABASES) {
        "# Pools keep their connections, so their load sends no SYN; see requests.md.\n# shed = \"requests\"\n".into()
    } else if is_among(name, &PROXIES) {
        survey.backends.iter().map(observing).collect::<String>() + ROUTE
    } else {
        String::new()
    };
    format!(
        "\n[[service]]\nname = {name:?}\nports = [{}]\n{addresses}dry-run = true\n{advice}",
        list(ports)
    )
}

fn render(survey: &Survey, interfaces: &[String], addresses: &str) -> String {
    let mut text = format!(
        "# Written by `shedder init`. With dry-run, a service counts what it would shed and sheds nothing.\n\
         # Remove that once `shedder status` looks right. A port is P2 unless it says otherwise, like \"8443=P1\".\n\
         # The pages named here are in /usr/share/doc/shedder/docs.\n\n\
         interfaces = {}\n\n\
         # Sources that are never shed. Put your balancer's health checkers here.\nexempt = []\n\n\
         # Sources whose DSCP mark sets their tier; see tiers.md.\ntrust-dscp = []\n",
        serde_json::json!(interfaces)
    );
    text.extend(survey.servers.iter().map(|(name, ports)| service(name, ports, addresses, survey)));
    text += if survey.left.is_empty() { "" } else { "\n" };
    text.extend(
        survey.left.iter().map(|(port, why)| format!("# Port {port} is left alone: {why}.\n")),
    );
    text
}

impl Init {
    pub fn run(self) -> Result<()> {
        let (survey, present, addresses) = (survey()?, interface::list()?, interface::addresses()?);
        let index_of = |name: &str| present.iter().find(|it| it.is_named(name)).map(|it| it.index);
        let mut interfaces: Vec<_> = self.interfaces.iter().map(ToString::to_string).collect();
        if let Some(name) = interfaces.iter().find(|name| index_of(name).is_none()) {
            return Err(ConfigError(format!(
                "there is no interface {name}; name one of {}",
                list(suggest::interfaces()?)
            ))
            .into());
        }
        if interfaces.is_empty() {
            interfaces = suggest::interfaces()?;
            interfaces
                .retain(|name| addresses.iter().any(|(_, index)| index_of(name) == Some(*index)));
        }
        ensure!(!interfaces.is_empty(), "no interface is up and has an address; give --iface");
        ensure!(
            !survey.servers.is_empty(),
            "found no TCP server to protect; start one, and use sudo to see other users'{}",
            survey
                .left
                .iter()
                .map(|(port, why)| format!(" (port {port}: {why})"))
                .collect::<String>()
        );
        let text = render(&survey, &interfaces, "");
        if forwarding_warning(&Source::default().parse(&text)?).is_none() {
            return print(&text);
        }
        let own: BTreeSet<_> = addresses.iter().map(|it| it.0).collect();
        let line = format!(
            "# This host forwards, and what only passes through must not be shed.\naddresses = {}\n",
            serde_json::json!(own)
        );
        print(&render(&survey, &interfaces, &line))
    }
}
