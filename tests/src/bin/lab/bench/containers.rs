//! Attaching inside: one container overloaded among three, starts and stops, and a node full of pods.

use std::{
    thread::{self, sleep},
    time::Duration,
};

use anyhow::{Context, Result};
use lab::{
    cluster::{Cluster, annotated},
    containers::{self, CALM, CAPACITY, wait_for_replicas},
    load::{Load, mix},
    node::{Node, PORT},
    secs,
    server::{Server, Style},
    wait_until, wire,
};
use serde_json::json;
use shedder_common::Tier;

use super::{Figures, interleave, print_header, print_row};

const PODS: usize = 110;
const LASTING: Duration = secs(10);

pub fn run(rounds: usize, only: &str) -> Result<()> {
    if "overload".contains(only) {
        overload(rounds)?;
    }
    if "churn".contains(only) {
        let alone = Figures::of(&containers::churn(20, 1)?, Duration::as_secs_f64);
        println!("\nSeconds until a new container is protected: {}", alone.and_highest(2));
        containers::churn(500, 20)?;
        println!("500 starts and stops left no descriptor, series or namespace.");
    }
    if "pods".contains(only) {
        pods(rounds)?;
    }
    if "outage".contains(only) {
        outage()?;
    }
    Ok(())
}

fn overload(rounds: usize) -> Result<()> {
    let (end, settled) = (CALM + secs(5), CALM + secs(2));
    let runs =
        interleave(rounds, &[()], |(), seed| containers::overload(end - CALM, seed))?.remove(0);
    print_header(&[
        "container",
        "goodput %",
        "P0 %",
        "P1 %",
        "P0 % from the onset",
        "P0 p99 ms",
        "refused",
    ]);
    for (index, name) in ["at 0.7×", "at 0.7×", "at 5×"].into_iter().enumerate() {
        let served = |from, tier: usize| {
            Figures::of(&runs, |run| 100.0 * run[index].0.by_tier(from..end)[tier].share())
                .and_lowest(1)
        };
        print_row(&[
            name.into(),
            Figures::of(&runs, |run| 100.0 * run[index].0.goodput(settled..end) / CAPACITY)
                .and_lowest(0),
            served(settled, 0),
            served(settled, 1),
            served(CALM, 0),
            Figures::of(&runs, |run| run[index].0.p0_p99_millis(settled..end)).and_highest(0),
            Figures::of(&runs, |run| run[index].1 as f64).and_highest(0),
        ]);
    }
    Ok(())
}

/// The API server refuses the daemon's every request for five minutes.
fn outage() -> Result<()> {
    let node = Node::new()?;
    let cluster = Cluster::start(&node.pair.server, false)?;
    cluster.install("dry-run: false\ntrust-dscp: [192.0.2.2]")?;
    let pod =
        cluster.pod(&node, "default", "web", annotated(json!({ "shedder/ports": "8080" })))?;
    let (_server, daemon) =
        (Server::start(&pod.guest.host, Style::Blocked, PORT, 200.0)?, cluster.daemon()?);
    wait_for_replicas(&daemon, 1)?;
    daemon.keep(Tier::P1)?;
    let role = cluster.sh("kubectl create clusterrolebinding back --clusterrole=shedder-shedder --serviceaccount=shedder:shedder --dry-run=client -o json")?;
    cluster.sh("kubectl delete clusterrolebinding shedder-shedder")?;
    let is_out = || Ok(daemon.status()?.warnings.concat().contains("stay protected"));
    wait_until("its watch has ended", secs(60), is_out)?;
    let refusals = || {
        let line = cluster
            .sh("kubectl get --raw /metrics | grep '^authorization_attempts_total.*no-opinion'")?;
        line.split_whitespace().last().context("no count")?.parse::<u64>().context("no count")
    };
    print_header(&["minute", "requests", "P1 connects", "P3 connects"]);
    for minute in 1..=5 {
        let before = refusals()?;
        sleep(secs(60));
        let connects = |tier| {
            wire::connect(&node.pair.client, pod.guest.at(PORT), None, Some(tier))
                .is_ok()
                .to_string()
        };
        print_row(&[
            minute.to_string(),
            (refusals()? - before).to_string(),
            connects(Tier::P1),
            connects(Tier::P3),
        ]);
    }
    cluster.sh(&format!("kubectl create -f - <<'END'\n{role}\nEND"))?;
    println!(
        "\nIt was watching again after {:.0?}.",
        wait_until("it is back", secs(60), || Ok(!is_out()?))?
    );
    Ok(())
}

fn pods(rounds: usize) -> Result<()> {
    let node = Node::new()?;
    let cluster = Cluster::start(&node.pair.server, false)?;
    cluster.install("dry-run: false")?;
    let pod = |number: usize| {
        let pod = cluster.pod(
            &node,
            "default",
            &format!("web-{number}"),
            annotated(json!({ "shedder/ports": "8080" })),
        )?;
        let server = Server::start(&pod.guest.host, Style::Blocked, PORT, 2000.0)?;
        pod.cgroup.adopt(&server.0).map(|()| (server, pod))
    };
    let pods: Vec<_> = (0..PODS).map(pod).collect::<Result<_>>()?;
    let daemon = cluster.daemon()?;
    println!(
        "\n{PODS} pods were protected {:.1?} after the daemon's start.",
        wait_for_replicas(&daemon, PODS)?
    );
    sleep(secs(5));
    let subjects = [0, 10, PODS];
    let measure = |busy: &usize, seed: u64| {
        let before = daemon.process.cpu_time()?;
        thread::scope(|scope| {
            let offer = |(number, (_, pod)): (u64, &(_, lab::node::Tenant))| {
                let load = Load {
                    seed: seed + number,
                    ..Load::new(pod.guest.at(PORT), &[(LASTING, mix(10.0, 1.0))])
                };
                let client = &node.pair.client;
                scope.spawn(move || load.run(client))
            };
            let clients: Vec<_> = (0..).zip(&pods[..*busy]).map(offer).collect();
            sleep(LASTING);
            clients.into_iter().try_for_each(|client| client.join().expect("no panic").map(drop))
        })?;
        let share = 100.0 * (daemon.process.cpu_time()? - before).div_duration_f64(LASTING);
        Ok([
            share,
            daemon.process.resident_megabytes()?,
            daemon.process.locked_bpf_bytes()? as f64 / f64::from(1 << 20),
        ])
    };
    // No pod is calm in its first ten seconds of traffic.
    let first: Result<[f64; 3]> = measure(&PODS, 0);
    println!("In their first seconds of traffic they cost {:.1}% of a core.", first?[0]);
    sleep(secs(3));
    let runs = interleave(rounds, &subjects, measure)?;
    print_header(&["pods with 10 requests a second", "% of a core", "resident MB", "kernel MB"]);
    for (busy, runs) in subjects.iter().zip(&runs) {
        let cells = [0, 1, 2].map(|column| Figures::of(runs, |run| run[column]).and_highest(1));
        print_row(&[&[busy.to_string()], &cells[..]].concat());
    }
    Ok(())
}
