//! `attach = "inside"`.

use std::io::{Read, Write};

use anyhow::{Context, Result};
use lab::{
    cgroup::Cgroup,
    containers::{self, config, name, tenant, wait_for_replicas},
    daemon::{Daemon, NO_SIGNALS, shedder},
    host::{Host, NIC, Pair, Process},
    load::Load,
    node::{Node, PORT, Tenant},
    secs,
    server::{self, Server, Style},
    wait_until, wire,
};
use rustix::process::Signal;
use shedder_common::{Tier, socket};

use crate::{
    rig::{assert_has, at, manual, need, outcome, tiers_connecting},
    timing_links::programs_on,
};

crate::tests![
    replicas_are_shed_apart_and_shown_under_their_service,
    containers_with_one_address_are_shed_and_timed_apart,
    the_host_network_and_other_services_are_left_alone,
    requests_eviction_and_inherit_work_through_dnat,
    real_containers_are_each_held_by_their_own_signals,
    starts_and_stops_leave_nothing_behind,
];

fn connecting(node: &Node, tenants: &[&Tenant]) -> Vec<usize> {
    tenants.iter().map(|it| tiers_connecting(&node.pair.client, it.guest.at(PORT))).collect()
}

fn replicas_are_shed_apart_and_shown_under_their_service() -> Result<()> {
    need(&["tc"])?;
    let node = Node::new()?;
    let mut daemon = Daemon::start(&node.pair.server, &config(NO_SIGNALS), &[])?;
    assert_eq!(daemon.service()?.replicas.map(|all| all.len()), Some(0));
    let [one, two] = [tenant(&node)?, tenant(&node)?];
    let _listeners = [&one, &two].map(|it| it.guest.host.enter(|| server::listen(PORT)));
    wait_for_replicas(&daemon, 2)?;
    daemon.run(&format!("override --replica {} --keep-tier 1 --for 1h", name(&two.guest)))?;
    assert_eq!(connecting(&node, &[&one, &two]), [4, 2]);
    assert_eq!(tiers_connecting(&one.guest.host, two.guest.at(PORT)), 2, "from a neighbour");

    let service = daemon.service()?;
    let replicas = service.replicas.context("no replicas")?;
    assert_eq!((service.keep_tier, service.tiers[3].admitted, service.tiers[3].shed), (1, 1, 2));
    assert_eq!(
        replicas.iter().map(|it| (it.name.clone(), it.keep_tier)).collect::<Vec<_>>(),
        [(name(&one.guest), 3), (name(&two.guest), 1)]
    );
    let series = format!(
        "shedder_shed_total{{service=\"shop\",replica=\"{}\",tier=\"P3\"}} 2",
        name(&two.guest)
    );
    assert_has(
        &crate::rig::scrape(&node.pair.server)?,
        &[&series, "shedder_replicas{service=\"shop\"} 2"],
    );
    assert_has(
        &daemon.run("status")?,
        &["attached inside 2 replicas", &format!("{}  shedding P3 and P2", name(&two.guest))],
    );
    let question = format!("explain --from 192.0.2.2 --to {} --port {PORT}", two.guest.address);
    assert_has(&daemon.run(&question)?, &["now: refused (drop)"]);
    let (status, text) =
        outcome(&mut daemon.command("override --replica nine --keep-tier 1 --for 1h"))?;
    assert!(status == Some(2) && text.contains(&name(&one.guest)), "{text}");

    daemon.run("override --service shop --keep-tier 2 --for 1h")?;
    let three = tenant(&node)?;
    let _listener = three.guest.host.enter(|| server::listen(PORT))?;
    wait_for_replicas(&daemon, 3)?;
    daemon.files.configure(
        &config(NO_SIGNALS).replace("[8080,", "['8080=P3',").replace("0.0.0.0/0", "10.0.0.1"),
    )?;
    assert_eq!(connecting(&node, &[&one, &two, &three]), [3, 3, 3]);
    daemon.run("reload")?;
    assert_eq!(connecting(&node, &[&one, &three]), [0, 0]);

    // What a killed daemon leaves, its successor removes.
    for (signal, left) in [(Signal::KILL, 3), (Signal::TERM, 0)] {
        daemon.process.stop(signal)?;
        if left > 0 {
            daemon.restart(&node.pair.server, &[])?;
            wait_for_replicas(&daemon, 3)?;
        }
        assert_eq!(programs_on(&one.guest.host, "eth0")?, left);
    }
    Ok(())
}

fn containers_with_one_address_are_shed_and_timed_apart() -> Result<()> {
    let host = Host::new()?;
    let daemon = Daemon::start(&host, &config(NO_SIGNALS), &[])?;
    let mut twins = Vec::new();
    for name in ["one", "two", "three"] {
        let (pair, cgroup) = (Pair::new()?, Cgroup::new(&format!("docker-{name}.scope"))?);
        let server = Server::start(&pair.server, Style::Eager, PORT, 1000.0)?;
        cgroup.adopt(&server.0)?;
        twins.push((server, cgroup, pair));
        wait_for_replicas(&daemon, twins.len())?;
    }
    let replicas = || daemon.service()?.replicas.context("no replicas");
    let connecting = |(.., pair): &(_, _, Pair)| tiers_connecting(&pair.client, at(false, PORT));
    for (name, keep) in [("two", 1), ("three", 2)] {
        let full = replicas()?.into_iter().find(|it| it.name.contains(name)).context(name)?.name;
        daemon.run(&format!("override --replica {full} --keep-tier {keep} --for 1h"))?;
    }
    assert_eq!(twins.iter().map(connecting).collect::<Vec<_>>(), [4, 2, 3]);

    Load::new(at(false, PORT), &[(secs(1), [50.0, 0.0, 0.0, 0.0])]).run(&twins[1].2.client)?;
    let metrics = crate::rig::scrape(&host)?;
    let is_count = |line: &&str| line.starts_with("shedder_response_seconds_count");
    let timed: Vec<_> = metrics.lines().filter(is_count).filter(|it| !it.ends_with(" 0")).collect();
    assert!(timed.len() == 1 && timed[0].contains("two"), "{timed:?}");

    // The second takes over the address.
    twins.remove(0);
    wait_for_replicas(&daemon, 2)?;
    assert_eq!(twins.iter().map(connecting).collect::<Vec<_>>(), [2, 3]);
    Ok(())
}

fn the_host_network_and_other_services_are_left_alone() -> Result<()> {
    let node = Node::new()?;
    let (inside, host) = (tenant(&node)?, &node.pair.server);
    let cgroup = Cgroup::new("docker-host.scope")?;
    let on_host = Process::spawn(host.command("sleep").arg("60"))?;
    cgroup.adopt(&on_host)?;
    let beside = manual("addresses = ['192.0.2.1']")
        .replace(crate::rig::TRUST, "")
        .replace("[8080]", "[8080, 9000]");
    let both = format!("interfaces = ['{NIC}']\n{}\n{beside}", config(NO_SIGNALS));
    let daemon = Daemon::start(host, &both, &[])?;
    let _listeners = [(host, PORT), (&inside.guest.host, PORT), (&inside.guest.host, 9000)]
        .map(|(it, port)| it.enter(|| server::listen(port)));
    let says = || Ok(daemon.status()?.warnings.concat().contains("on the host's network"));
    wait_until("it says so", secs(10), says)?;
    wait_for_replicas(&daemon, 1)?;
    assert_eq!(programs_on(host, "cni0")?, 0);

    daemon.files.configure(&both.replace("addresses = ['192.0.2.1']", ""))?;
    daemon.run("reload")?;
    daemon.run("override --service web --keep-tier 0 --for 1h")?;
    let from_node = [PORT, 9000].map(|port| tiers_connecting(host, inside.guest.at(port)));
    assert_eq!((tiers_connecting(&node.pair.client, at(false, PORT)), from_node), (1, [4, 4]));

    let mut doctor = host.command(shedder());
    let (status, report) =
        outcome(doctor.arg("doctor").arg("--config").arg(daemon.files.path("shedder.toml")))?;
    assert_has(&report, &["now: 1;", "is on the host's network"]);
    assert_eq!(status, Some(0));
    let second = Daemon::start(host, &config(NO_SIGNALS), &["--metrics", "off"])?;
    wait_until("a second daemon keeps out", secs(10), || {
        Ok(second.status()?.warnings.concat().contains("stop the other daemon"))
    })
    .map(drop)
}

fn requests_eviction_and_inherit_work_through_dnat() -> Result<()> {
    need(&["nft"])?;
    let node = Node::new()?;
    let (inside, signals) =
        (tenant(&node)?, NO_SIGNALS.replace('}', ", app.load = { limit = 1 } }"));
    node.publish(80, &inside.guest, false)?;
    let keys =
        format!("shed = 'requests'\naction = 'reset'\ninherit = true\nevict = ['P3']\n{signals}");
    let daemon = Daemon::start(&node.pair.server, &config(&keys), &[])?;
    let listener = inside.guest.host.enter(|| server::listen(PORT))?;
    wait_for_replicas(&daemon, 1)?;
    daemon.wait_until("it is located", secs(10), |it| {
        it.replicas.iter().flatten().all(|it| it.scope.is_some())
    })?;
    let open = |tier| {
        let (mut near, mut far) = (
            wire::connect(&node.pair.client, at(false, 80), None, Some(tier))?,
            listener.accept()?.0,
        );
        assert_eq!(socket::tier(&far)?, Some(tier));
        far.set_read_timeout(Some(secs(30)))?;
        near.write_all(b"?").and_then(|()| far.read_exact(&mut [0]))?;
        far.write_all(b"!").and_then(|()| near.read_exact(&mut [0]))?;
        anyhow::Ok((near, far))
    };
    let ((mut near, mut far), (_idle, mut evicted)) = (open(Tier::P2)?, open(Tier::P3)?);
    daemon.keep(Tier::P1)?;
    near.write_all(b"?")?;
    let is_closed = |stream: &mut std::net::TcpStream| {
        stream.read(&mut [0]).is_err_and(|it| it.kind() != std::io::ErrorKind::WouldBlock)
    };
    assert!(is_closed(&mut near) && is_closed(&mut far));

    daemon.run(&format!("report load 9 --ttl 1m --replica {}", name(&inside.guest)))?;
    assert!(is_closed(&mut evicted));
    daemon.wait_until("it is counted", secs(5), |it| it.tiers[3].evicted == 1).map(drop)
}

fn real_containers_are_each_held_by_their_own_signals() -> Result<()> {
    need(&["runc", "nft"])?;
    let outcomes = containers::overload(secs(4), 1)?;
    let refused: Vec<_> = outcomes.iter().map(|(_, refused)| *refused).collect();
    assert!(refused[2] > 1000 && refused[0] + refused[1] < refused[2] / 20, "{refused:?}");
    assert!(outcomes[2].0.by_tier(secs(5)..secs(7))[0].share() > 0.5);
    Ok(())
}

fn starts_and_stops_leave_nothing_behind() -> Result<()> {
    need(&["curl"])?;
    containers::churn(20, 5).map(|times| assert_eq!(times.len(), 4))
}
