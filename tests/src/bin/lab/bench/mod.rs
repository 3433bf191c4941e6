//! Benchmarks. Each interleaves what it compares, and prints Markdown with medians and the worst run.

mod apps;
mod asking;
mod balancers;
mod batch;
mod calls;
mod containers;
mod daemon;
mod figures;
mod forecast;
mod hooks;
mod packet;
mod plot;
mod protocols;
mod refuse;
mod replay;
mod requests;
mod score;
mod servers;
mod sockets;
mod timing;
mod upgrade;

use std::path::PathBuf;

use anyhow::Result;
use figures::{Figures, Steal, print_header, print_row};

pub const PORT: u16 = 8080;

/// Default settings, with the client's marks trusted.
pub const CONFIG: &str = "trust-dscp = [\"192.0.2.0/24\", \"198.51.100.0/24\"]\n[[service]]\nname = \"web\"\nports = [8080]\n";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Which {
    /// The cost of a packet at XDP and at tc, beside xdp-filter
    Packet,
    /// A SYN flood and a bulk transfer over veth in each mode, beside nftables and xdp-filter
    Hooks,
    /// A thousand simulated workloads, against no protection and an ideal queue
    Score,
    /// Such workloads in a dry run beside enforcement; `load`; and an autoscaler
    Forecast,
    /// Such workloads on real sockets, beside the simulation
    Sockets,
    /// The host's CPU time for each refused connection, beside nftables, nginx and HAProxy
    Refuse,
    /// The daemon's own CPU and memory
    Daemon,
    /// What timing requests costs nginx, the daemon and other ports
    Timing,
    /// A pinned upgrade in mid-overload, from the binary that `--earlier` names
    Upgrade,
    /// The speed and memory of `shedder replay`, beside tcpdump
    Replay,
    /// Real servers, overloaded and only seeming so, with shedder and without
    Servers,
    /// Shedding requests: closing the server's socket, pgbench, and the integrity of exchanges
    Requests,
    /// The count and times of requests in each protocol beside the client's own, and gRPC under load
    Protocols,
    /// Containers and pods: an overload, starts and stops, and the daemon's cost
    Containers,
    /// HAProxy and nginx before three unequal replicas
    Balancers,
    /// What it costs nginx to ask shedder about each request, beside asking a second nginx
    Asking,
    /// gRPC through proxies and an interceptor, on a host and in a pod; and calls while the daemon is away
    Calls,
    /// WordPress and Redmine under a crawler, beside limit_conn and HAProxy's priority queue
    Apps,
    /// WordPress and nginx under calm, bursty traffic, with reloads and a busy neighbour; a round is a minute
    Calm,
    /// WordPress under a crawler, in a dry run and enforced; it also writes an incident's page
    Rehearsal,
}

#[derive(clap::Args)]
pub struct Bench {
    which: Which,
    /// Rounds of each measurement [default: 60 for calm, 15 for packet, 7 for asking, hooks and timing, 5 for refuse and replay, else 3]
    #[arg(long)]
    rounds: Option<usize>,
    /// Only the rows whose name contains this; for `sockets`, seeds, workloads or families between `|`
    #[arg(long, default_value = "")]
    only: String,
    /// Run shedder in tc mode
    #[arg(long)]
    tc: bool,
    /// Where to write plots
    #[arg(long, default_value = "target")]
    plots: PathBuf,
    /// For `servers` and `sockets`, keep the daemons' logs in this directory
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
    /// For `upgrade`, the binary of an earlier release
    #[arg(long, value_name = "PATH")]
    earlier: Option<PathBuf>,
    #[command(flatten, next_help_heading = "For `score` and `forecast`")]
    score: score::Options,
    #[command(flatten, next_help_heading = "For `servers`")]
    servers: servers::Options,
    #[command(flatten, next_help_heading = "For `apps`")]
    apps: apps::Apps,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let (steal, rounds) = (Steal::start()?, self.rounds.unwrap_or(3));
        lab::daemon::AT_TC.store(self.tc, std::sync::atomic::Ordering::Relaxed);
        let logs = self.logs.as_deref();
        logs.map(std::fs::create_dir_all).transpose()?;
        match self.which {
            Which::Packet => packet::run(self.rounds.unwrap_or(15)),
            Which::Hooks => hooks::run(self.rounds.unwrap_or(7)),
            Which::Score => self.score.run(&self.plots),
            Which::Forecast => forecast::run(self.score.seeds(), &self.only),
            Which::Sockets => sockets::run(rounds, &self.only, logs),
            Which::Refuse => refuse::run(self.rounds.unwrap_or(5)),
            Which::Daemon => daemon::run(rounds, &self.only),
            Which::Timing => timing::run(self.rounds.unwrap_or(7), &self.only),
            Which::Upgrade => upgrade::run(rounds, self.earlier.as_deref()),
            Which::Replay => replay::run(self.rounds.unwrap_or(5)),
            Which::Requests => requests::run(rounds, &self.only),
            Which::Protocols => protocols::run(rounds, &self.only),
            Which::Containers => containers::run(rounds, &self.only),
            Which::Balancers => balancers::run(rounds),
            Which::Asking => asking::run(self.rounds.unwrap_or(7)),
            Which::Servers => self.servers.run(rounds, &self.only, logs),
            Which::Calls => calls::run(rounds, &self.only),
            Which::Apps => self.apps.run(rounds, &self.only),
            Which::Rehearsal => apps::rehearsal::run(rounds, &self.plots),
            Which::Calm => apps::calm::run(self.rounds.unwrap_or(60)),
        }?;
        println!("\nSteal time over the whole benchmark: {:.1}%", steal.percent()?);
        Ok(())
    }
}

/// Measures every subject once a round, and returns each one's runs.
fn interleave<S, R>(
    rounds: usize,
    subjects: &[S],
    mut measure: impl FnMut(&S, u64) -> Result<R>,
) -> Result<Vec<Vec<R>>> {
    let mut runs: Vec<_> = subjects.iter().map(|_| Vec::new()).collect();
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for (subject, runs) in subjects.iter().zip(&mut runs) {
            runs.push(measure(subject, round as u64)?);
        }
    }
    Ok(runs)
}
