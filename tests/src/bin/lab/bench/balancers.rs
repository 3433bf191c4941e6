//! The manual's recipes for a balancer, before three replicas of which one is four times slower.

use anyhow::Result;
use lab::{
    daemon::Daemon,
    documented,
    host::Host,
    load::{Load, Manner, mix},
    peers::Peer,
    secs,
    server::{Server, Style},
};

use super::{Figures, PORT, interleave, print_header, print_row};

const PAGE: &str = "docs/refusals.md#Behind a balancer";
const REPLICAS: [(&str, f64); 3] = [("192.0.2", 200.0), ("198.51.100", 200.0), ("203.0.113", 50.0)];
const CAPACITY: f64 = 450.0;

pub fn run(rounds: usize) -> Result<()> {
    let rows = [("haproxy", 2.0 / 3.0), ("haproxy", 2.0), ("nginx", 2.0 / 3.0), ("nginx", 2.0)];
    let runs = interleave(rounds, &rows, |&(balancer, load), seed| trial(balancer, load, seed))?;
    print_header(&[
        "balancer",
        "load",
        "P0 %",
        "P1 %",
        "P2 %",
        "P3 %",
        "goodput %",
        "SYNs for each request",
    ]);
    for ((balancer, load), runs) in rows.iter().zip(&runs) {
        let figures = |column: usize| Figures::of(runs, |run| run[column]);
        let cells = (0..5).map(|it| figures(it).and_lowest(1)).chain([figures(5).and_highest(2)]);
        print_row(
            &[balancer.to_string(), format!("{load:.2}×")]
                .into_iter()
                .chain(cells)
                .collect::<Vec<_>>(),
        );
    }
    Ok(())
}

fn trial(balancer: &str, load: f64, seed: u64) -> Result<[f64; 6]> {
    let (front, config) = (Host::new()?, documented(PAGE, "toml")?);
    front.sysctl("ipv4/tcp_max_tw_buckets", "1000")?;
    let replica = |(number, (network, capacity)): (usize, (&str, f64))| {
        let host = Host::new()?;
        front.join(&format!("uplink{number}"), &host, "nic0", network)?;
        // The lab's server has one port.
        host.sh("nft -f - <<'END'\ntable ip lab {\nchain in {\ntype nat hook prerouting priority 0\ntcp dport 8081-8083 redirect to 8080\n}\n}\nEND")?;
        let server = Server::start(&host, Style::Blocked, PORT, capacity)?;
        anyhow::Ok((Daemon::start(&host, &config, &[])?, server, host))
    };
    let replicas: Vec<_> = REPLICAS.into_iter().enumerate().map(replica).collect::<Result<_>>()?;
    let start = if balancer == "nginx" { Peer::nginx } else { Peer::haproxy };
    let _balancer = start(&front, 80, &documented(PAGE, balancer)?)?;
    let (onset, end) = (secs(3), secs(11));
    let phases = [(onset, mix(CAPACITY / 3.0, 1.0)), (end - onset, mix(CAPACITY, load))];
    let load =
        Load { seed, manner: Manner::Routed, ..Load::new(([127, 0, 0, 1], 80).into(), &phases) };
    let records = load.run(&front)?;
    let mut syns = 0;
    for (daemon, ..) in &replicas {
        syns += daemon.service()?.tiers.iter().map(|it| it.attempts()).sum::<u64>();
    }
    let [p0, p1, p2, p3] = records.by_tier(onset..end).map(|it| 100.0 * it.share());
    Ok([
        p0,
        p1,
        p2,
        p3,
        100.0 * records.goodput(onset..end) / CAPACITY,
        syns as f64 / records.0.len() as f64,
    ])
}
