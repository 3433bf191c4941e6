//! `shedder incidents`.

use anyhow::{Result, bail};

use super::{
    client::Daemon,
    output::{print, print_json},
};
use crate::{
    serve::ctl::{self, Request, Response},
    status::{Incident, IncidentTier},
    text::{self, printable},
};

/// List the last 100 episodes of shedding since the daemon started
#[derive(clap::Args)]
pub struct Incidents {
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl Incidents {
    pub fn run(self) -> Result<()> {
        match ctl::ask(&self.daemon.socket, &Request::Incidents)? {
            Response::Incidents(all) if self.json => print_json(&all),
            Response::Incidents(all) if all.is_empty() => {
                print("Nothing has been shed since the daemon started.\n")
            }
            Response::Incidents(all) => {
                print(&all.iter().map(render).collect::<Vec<_>>().join("\n"))
            }
            other => bail!("the daemon gave an unexpected answer: {other:?}"),
        }
    }
}

fn render(incident: &Incident) -> String {
    let Incident { service, start, seconds, unit, peak_offered, lowest_keep_tier, .. } = incident;
    let name =
        incident.replica.as_ref().map_or(service.clone(), |it| text::replica_label(service, it));
    let so_far = if incident.ongoing { " so far" } else { "" };
    let capacity =
        incident.capacity.map_or(String::new(), |rate| format!(" to a capacity of {rate:.0}/s"));
    let row =
        |it: &IncidentTier| [it.tier.to_string(), it.served.to_string(), it.refused.to_string()];
    let header =
        ["tier", "served", if incident.dry_run { "would refuse (dry-run)" } else { "refused" }];
    format!(
        "{start}  {}, {seconds:.1}s{so_far}, down to keep-tier {lowest_keep_tier}\n  began with: {}\n  \
         up to {peak_offered:.0} {unit}/s were offered{capacity}\n{}",
        printable(&name),
        printable(&incident.cause),
        text::table("  ", header, &incident.tiers.iter().map(row).collect::<Vec<_>>())
    )
}
