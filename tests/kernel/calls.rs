//! gRPC calls, and asking from inside containers.

use std::net::SocketAddr;

use anyhow::Result;
use lab::{
    calls::{Front, PORT},
    containers::{self, name, tenant, wait_for_replicas},
    daemon::{Daemon, Files},
    host::{Host, Pair, output},
    node::Node,
    proxies::copy_patient_snippets,
    secs, server, source, wait_until,
};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::rig::{assert_has, at, need};

crate::tests![
    each_front_refuses_a_call_as_grpc_and_fails_open,
    each_container_asks_on_its_own_loopback_and_is_timed_there,
];

/// How it ended.
pub fn call(client: &Host, target: SocketAddr, line: &str) -> Result<String> {
    let mut command = client.command("/usr/bin/python3");
    command.arg(source("tests/fixtures/sites/shop.py")).args(["call", &target.to_string()]);
    output(command.args(line.split(' ')))
}

pub fn patient_snippets() -> Result<Files> {
    let files = Files::new("")?;
    copy_patient_snippets(files.0.path()).map(|()| files)
}

fn each_front_refuses_a_call_as_grpc_and_fails_open() -> Result<()> {
    need(&["envoy", "nginx", "haproxy", "caddy"])?;
    let snippets = patient_snippets()?;
    for front in Front::ASKING {
        let pair = Pair::new()?;
        let mut daemon = Daemon::start(&pair.server, &front.config(), &[])?;
        let _peers = front.start(&pair.server, snippets.0.path())?;
        let call = |line| call(&pair.client, at(false, PORT), line);
        daemon.keep(Tier::P1)?;
        // An interceptor cannot change a call's metadata.
        let tier = if front == Front::Interceptor { "P0" } else { "P1" };
        assert_has(&call("Browse x-priority=P0")?, &[&format!("OK tier={tier}|")]);
        for refused in ["Search", "Browse x-retry-attempt=1"] {
            assert_has(
                &call(refused)?,
                &["UNAVAILABLE the service is overloaded", "grpc-retry-pushback-ms"],
            );
        }
        daemon.process.stop(Signal::KILL)?;
        assert_has(&call("Search")?, &["OK tier=|"]);
    }
    Ok(())
}

fn each_container_asks_on_its_own_loopback_and_is_timed_there() -> Result<()> {
    need(&["nginx"])?;
    let (node, snippets) = (Node::new()?, patient_snippets()?);
    let [one, two, taken] = [tenant(&node)?, tenant(&node)?, tenant(&node)?];
    let _squatter = taken.guest.host.enter(|| server::listen(9474))?;
    let settings = Front::Nginx.settings().replace("[[route", "[[service.route");
    let keys = format!("signals.latency = {{ limit = '20s' }}\n{settings}");
    let daemon = Daemon::start(&node.pair.server, &containers::config(&keys), &[])?;
    wait_for_replicas(&daemon, 3)?;
    let _peers = [&one, &two].map(|it| Front::Nginx.start(&it.guest.host, snippets.0.path()));
    assert_has(
        &daemon.status()?.warnings.concat(),
        &[&name(&taken.guest), "cannot listen on 127.0.0.1:9474"],
    );

    daemon.run(&format!("override --keep-tier 1 --for 1m --replica {}", name(&one.guest)))?;
    assert_has(&call(&node.pair.client, one.guest.at(PORT), "Search")?, &["UNAVAILABLE"]);
    let replicas = || anyhow::Ok(daemon.service()?.replicas.unwrap_or_default());
    let latency = |at: usize| {
        anyhow::Ok(
            replicas()?[at]
                .signals
                .iter()
                .find(|it| it.name.starts_with("latency"))
                .and_then(|it| it.value),
        )
    };
    wait_until("the second's backend is timed", secs(20), || {
        assert_has(&call(&node.pair.client, two.guest.at(PORT), "Search")?, &["OK tier=P3|"]);
        Ok(latency(1)? >= Some(0.04))
    })?;
    assert!(latency(0)? < Some(0.04));
    let shed = |it: &shedder::status::ServiceStatus| it.decide.as_ref().map(|it| it.routes[2].shed);
    assert_eq!(replicas()?.iter().map(shed).collect::<Vec<_>>(), [Some(1), Some(0), None]);
    Ok(())
}
