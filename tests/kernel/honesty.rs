//! Quotas, marking at the origin, inheritance and eviction.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, UdpSocket},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, sleep},
};

use anyhow::{Context, Result};
use lab::{
    daemon::{Daemon, NO_SIGNALS, shedder},
    host::{Host, Process, address, output},
    load::{Load, Summary},
    millis,
    peers::Peer,
    secs,
    server::{Server, Style},
    wait_until, wire,
};
use rustix::process::Signal;
use shedder_common::{Tier, socket};

use crate::{
    kit::documented,
    rig::{PORT, Rig, assert_has, at, manual, need, outcome, together, web},
};

crate::tests![
    a_group_that_marks_everything_p0_gets_only_its_quota,
    shares_are_of_the_groups_own_connections_and_only_for_its_services,
    a_server_reads_the_effective_tier_with_and_without_syn_cookies,
    the_database_sheds_the_work_that_began_as_p3,
    curl_under_exec_is_shed,
    no_socket_option_or_nested_exec_raises_the_mark,
    exec_passes_on_status_signals_and_the_invoking_user,
    eviction_closes_p3_connections_and_no_others,
    eviction_honours_dry_run_and_pause,
    documented_gateways_map_paths_to_tiers,
];

fn a_group_that_marks_everything_p0_gets_only_its_quota() -> Result<()> {
    let quotas =
        "[[quota]]\nname = \"greedy\"\nsources = [\"192.0.2.3\"]\nP0 = \"60/s\"\nP1 = \"0/s\"
        [[quota]]\nname = \"honest\"\nsources = [\"192.0.2.2\"]\nP0 = \"200/s\"";
    let rig = Rig::new(&web(quotas), &["--trust-dscp", "192.0.2.0/24"])?;
    let _server = Server::start(&rig.pair.server, Style::Blocked, PORT, 300.0)?;
    let run = |&(host, rate): &(u8, f64)| {
        let load = Load::new(at(false, PORT), &[(secs(6), [rate, 0.0, 0.0, 0.0])]);
        Load { from: Some(address(false, host)), ..load }.run(&rig.pair.client)
    };
    let honest =
        together(&[(3, 600.0), (2, 60.0)], run).pop().context("no run")??.by_tier(secs(0)..secs(6))
            [0];
    let audit: serde_json::Value = serde_json::from_str(&rig.daemon.run("audit --json")?)?;
    let greedy = &audit["groups"][0]["tiers"];
    println!("greedy P0: {}; honest P0: {honest:?}", greedy[0]);
    assert!(
        (288..=432).contains(&greedy[0]["effective"].as_u64().context("no count")?)
            && greedy[1]["effective"] == 0
    );
    let service = rig.daemon.service()?;
    assert!(honest.share() >= 0.99 && service.tiers[0].shed == 0 && service.tiers[2].shed > 1000);
    assert_eq!(audit["services"][0]["most_shed"][0]["source"], "192.0.2.3");
    let text = rig.daemon.run("audit")?;
    assert_has(&text, &["warning: group greedy is over its P0 quota (60/s)"]);
    assert!(!text.contains("group honest is over"));
    assert_has(&rig.scrape()?, &["shedder_quota_demoted_total{group=\"honest\",tier=\"P0\"} 0\n"]);
    Ok(())
}

fn shares_are_of_the_groups_own_connections_and_only_for_its_services() -> Result<()> {
    let more = format!(
        "[[service]]\nname = \"free\"\nports = [81]\n{NO_SIGNALS}
         [[quota]]\nname = \"team\"\nsources = [\"2001:db8::/64\"]\nservices = [\"web\"]\nP0 = \"10%\"\nP1 = \"20%\""
    );
    let rig = Rig::new(&manual(&more), &[])?;
    let _listeners = (rig.listen(PORT)?, rig.listen(81)?);
    for port in [PORT, 81] {
        // Being over quota alone refuses nothing.
        (0..200).try_for_each(|_| {
            wire::connect(&rig.pair.client, at(true, port), None, Some(Tier::P0)).map(drop)
        })?;
    }
    let admitted: Vec<Vec<_>> = rig
        .daemon
        .status()?
        .services
        .iter()
        .map(|service| service.tiers.iter().map(|tier| tier.admitted).collect())
        .collect();
    assert_eq!(admitted, [[23, 43, 134, 0], [200, 0, 0, 0]]);
    assert_has(&rig.daemon.run("audit")?, &["service free: 100% of attempts are P0 or exempt"]);
    Ok(())
}

fn a_server_reads_the_effective_tier_with_and_without_syn_cookies() -> Result<()> {
    let quota = "inherit = true\n[[quota]]\nname = \"none\"\nsources = [\"192.0.2.2\", \"2001:db8::2\"]\nP0 = \"0/s\"";
    let mut rig = Rig::new(&manual(quota), &[])?;
    let listener = rig.listen(PORT)?;
    for (cookies, v6) in [("0", false), ("0", true), ("2", false), ("2", true)] {
        rig.pair.server.sysctl("ipv4/tcp_syncookies", cookies)?;
        let ways = [
            (2, Some(Tier::P3), Tier::P3),
            (2, Some(Tier::P0), Tier::P1),
            (2, None, Tier::P2),
            (3, Some(Tier::P0), Tier::P2),
        ];
        for (host, mark, effective) in ways {
            let _client =
                wire::connect(&rig.pair.client, at(v6, PORT), Some(address(v6, host)), mark)?;
            assert_eq!(
                socket::tier(&listener.accept()?.0)?,
                Some(effective),
                "cookies {cookies}, IPv6 {v6}, host {host}, {mark:?}"
            );
        }
    }
    rig.daemon.run("override --keep-tier 0 --for 500ms")?;
    let retried = rig.pair.client.enter(|| wire::socket(at(false, PORT), None, Some(Tier::P1)))?;
    retried.connect_timeout(&at(false, PORT).into(), secs(5))?;
    assert_eq!(socket::tier(&listener.accept()?.0)?, Some(Tier::P2), "a retransmission");
    rig.daemon.process.stop(Signal::TERM)?;
    assert_eq!(rig.pair.server.sh("cat /proc/sys/net/ipv4/tcp_reflect_tos")?, "0\n");
    Ok(())
}

/// The middle host: makes one call for each request, in the request's own tier.
fn relay(host: &Host, listener: &TcpListener, database: SocketAddr) {
    let call = |mut accepted: std::net::TcpStream| -> std::io::Result<()> {
        let mut request = [0; 256];
        let len = accepted.read(&mut request)?;
        let tier = socket::tier(&accepted)?.unwrap_or(Tier::P2).for_child(Tier::P0);
        let mut onward = wire::connect(host, database, None, Some(tier))?;
        onward.write_all(&request[..len])?;
        std::io::copy(&mut onward, &mut accepted).map(drop)
    };
    thread::scope(|scope| {
        listener
            .incoming()
            .map_while(Result::ok)
            .for_each(|accepted| drop(scope.spawn(move || call(accepted))))
    });
}

fn the_database_sheds_the_work_that_began_as_p3() -> Result<()> {
    let (rig, database) = (Rig::new(&web("inherit = true"), &[])?, Host::new()?);
    let middle = &rig.pair.server;
    middle.join("uplink1", &database, "nic1", "203.0.113")?;
    let config = "interfaces = [\"nic1\"]\ntrust-dscp = [\"203.0.113.2\"]\n[[service]]\nname = \"db\"\nports = [5432]\naction = \"reset\"";
    let (_server, guard) = (
        Server::start(&database, Style::Blocked, 5432, 100.0)?,
        Daemon::start(&database, config, &[])?,
    );
    let listener = rig.listen(PORT)?;
    let [p0, _, _, p3] = thread::scope(|scope| {
        scope.spawn(|| relay(middle, &listener, ([203, 0, 113, 1], 5432).into()));
        let records =
            Load::new(at(false, PORT), &[(secs(5), [40.0, 0.0, 0.0, 300.0])]).run(&rig.pair.client);
        socket2::SockRef::from(&listener).shutdown(std::net::Shutdown::Both)?;
        records
    })?
    .by_tier(secs(1)..secs(5));
    println!("began as P0: {p0:?}; began as P3: {p3:?}");
    assert!(p0.share() >= 0.99 && p3.share() < 0.4);
    let shed = |daemon: &Daemon| {
        daemon
            .service()
            .map(|service| service.tiers.iter().map(|tier| tier.shed > 0).collect::<Vec<_>>())
    };
    assert_eq!(
        (shed(&rig.daemon)?, shed(&guard)?),
        (vec![false; 4], vec![false, false, false, true])
    );
    Ok(())
}

fn exec(host: &Host, tier: &str) -> Command {
    let mut command = host.command(shedder());
    command.args(["exec", "--tier", tier, "--"]);
    command
}

fn curl_under_exec_is_shed() -> Result<()> {
    need(&["curl"])?;
    let rig = Rig::new(&manual("action = \"reset\""), &[])?;
    let _server = Server::start(&rig.pair.server, Style::Blocked, PORT, 1000.0)?;
    rig.daemon.keep(Tier::P2)?;
    for v6 in [false, true] {
        let (client, curl) = (&rig.pair.client, format!("curl -sS http://{}/", at(v6, PORT)));
        assert_eq!(
            outcome(exec(client, "P3").args(["sh", "-c", &format!("{curl}; exit $?")]))?.0,
            Some(7),
            "could not connect"
        );
        assert_eq!(output(exec(client, "P1").args(curl.split(' ')))?, "ok\n");
        assert_eq!(client.sh(&curl)?, "ok\n");
        let (status, text) = outcome(exec(client, "P3").arg(lab::binary("shedder-lab")).args([
            "call",
            &at(v6, PORT).to_string(),
            "P0",
        ]))?;
        assert!(status == Some(1) && text.contains("refused"), "{text}");
    }
    let tiers = rig.daemon.service()?.tiers;
    assert_eq!(
        tiers.iter().map(|tier| (tier.admitted, tier.shed)).collect::<Vec<_>>(),
        [(0, 0), (2, 0), (2, 0), (0, 4)]
    );
    Ok(())
}

fn no_socket_option_or_nested_exec_raises_the_mark() -> Result<()> {
    need(&["python3"])?;
    let rig = Rig::new(&manual("").replace("[8080]", "[\"9/udp\"]"), &[])?;
    let receiver = rig.pair.server.enter(|| UdpSocket::bind("[::]:9"))?;
    receiver.set_read_timeout(Some(secs(3)))?;
    let (client, mut expected) = (&rig.pair.client, [0; 4]);
    // The tier of `exec`, of one inside it, the program's own mark, and the tier that results.
    let ways = [
        ("P2", None, Tier::P0, 2),
        ("P1", None, Tier::P3, 3),
        ("P2", Some("P0"), Tier::P0, 2),
        ("P1", Some("P3"), Tier::P0, 3),
        ("P1", None, Tier::P1, 1),
    ];
    for (outer, inner, own, effective) in ways {
        let mut command = exec(client, outer);
        if let Some(inner) = inner {
            command.arg(shedder()).args(["exec", "--tier", inner, "--"]);
        }
        output(
            command
                .arg("python3")
                .arg(lab::source("tests/fixtures/marks.py"))
                .arg(own.dscp().traffic_class().to_string()),
        )?;
        // They arrive only if their checksums are still right.
        (0..6).try_for_each(|_| receiver.recv(&mut [0; 16]).map(drop))?;
        expected[effective] += 6;
        assert_eq!(
            rig.daemon.service()?.tiers.iter().map(|tier| tier.admitted).collect::<Vec<_>>(),
            expected,
            "{outer} {inner:?} {own}"
        );
    }
    Ok(())
}

fn exec_passes_on_status_signals_and_the_invoking_user() -> Result<()> {
    let host = Host::new()?;
    let status = |script: &str| {
        outcome(exec(&host, "P3").args(["sh", "-c", script])).map(|outcome| outcome.0)
    };
    assert_eq!([status("exit 42")?, status("kill -9 $$")?], [Some(42), Some(137)]);
    assert_eq!(outcome(exec(&host, "P3").arg("no-such-command"))?.0, Some(127));
    assert_eq!(output(exec(&host, "P3").args(["id", "-u"]).env("SUDO_UID", "65534"))?, "65534\n");

    // As under `ip netns exec`, which hides the cgroup file systems.
    let hidden = format!(
        "mount -t sysfs sysfs /sys && {} exec --tier P3 -- cat /proc/self/cgroup",
        shedder().display()
    );
    assert_has(
        &output(host.command("unshare").args(["--mount", "sh", "-c", &hidden]))?,
        &["/shedder-exec-"],
    );

    let script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done";
    let mut waiting = Process::spawn(
        exec(&host, "P3").args(["sh", "-c", script]).stdout(std::process::Stdio::piped()),
    )?;
    waiting.0.stdout.take().context("no pipe")?.read_exact(&mut [0; 6])?;
    assert_eq!(waiting.stop(Signal::TERM)?.code(), Some(7));
    Ok(())
}

struct Hogged {
    /// New P1 connections, from 3 s after they began.
    newcomers: Summary,
    /// Whether each of the open P0, P1 and exempt connections survived.
    protected_survive: bool,
    rig: Rig,
}

/// P3 keep-alive clients, which come back when closed, saturate a server while new P1 clients arrive.
fn hogged(keys: &str, prepare: impl FnOnce(&Daemon) -> Result<()>, lasting: u64) -> Result<Hogged> {
    let rig = Rig::new(&web(keys), &["--exempt", "192.0.2.4"])?;
    let (client, is_over) = (&rig.pair.client, AtomicBool::new(false));
    let _server = Server::start(&rig.pair.server, Style::Eager, PORT, 200.0)?;
    let exempt = wire::connect(client, at(false, PORT), Some(address(false, 4)), Some(Tier::P3))?;
    let mut protected = [rig.connect(Tier::P0)?, rig.connect(Tier::P1)?, exempt];
    let hogs: Vec<_> = (0..250).map(|_| rig.connect(Tier::P3)).collect::<Result<_, _>>()?;
    prepare(&rig.daemon)?;
    let records = thread::scope(|scope| {
        for first in hogs {
            scope.spawn(|| {
                let mut stream = Ok(first);
                while !is_over.load(Ordering::Relaxed) {
                    if !stream.as_mut().is_ok_and(|stream| wire::keep_alive_request(stream).is_ok())
                    {
                        sleep(millis(500));
                        stream = rig.connect(Tier::P3);
                    }
                }
            });
        }
        let records =
            Load::new(at(false, PORT), &[(secs(lasting), [0.0, 40.0, 0.0, 0.0])]).run(client);
        is_over.store(true, Ordering::Relaxed);
        records
    })?;
    let protected_survive =
        protected.iter_mut().all(|stream| wire::keep_alive_request(stream).is_ok());
    Ok(Hogged { newcomers: records.by_tier(secs(3)..secs(lasting))[1], protected_survive, rig })
}

fn eviction_closes_p3_connections_and_no_others() -> Result<()> {
    let with = hogged("evict = [\"P3\"]", |_| Ok(()), 8)?;
    let evicted: Vec<_> =
        with.rig.daemon.service()?.tiers.iter().map(|tier| tier.evicted).collect();
    println!("with evict: {:?}, evicted {evicted:?}", with.newcomers);
    assert!(with.newcomers.share() >= 0.99 && with.protected_survive, "{}", with.rig.daemon.log());
    assert!(evicted[..3] == [0; 3] && evicted[3] > 100);
    drop(with);
    let without = hogged("", |_| Ok(()), 6)?;
    println!("without: {:?}", without.newcomers);
    assert!(without.newcomers.share() < 0.5 && without.rig.daemon.service()?.tiers[3].evicted == 0);
    Ok(())
}

fn eviction_honours_dry_run_and_pause() -> Result<()> {
    let dry = hogged("evict = [\"P3\"]\ndry-run = true", |_| Ok(()), 3)?.rig.daemon.service()?;
    assert!(dry.tiers[3].evicted == 0 && dry.tiers[3].would_evict > 0, "{:?}", dry.tiers);
    let paused = hogged("evict = [\"P3\"]", |daemon| daemon.run("pause").map(drop), 3)?
        .rig
        .daemon
        .service()?;
    assert_eq!((paused.tiers[3].evicted, paused.tiers[3].would_evict), (0, 0));
    Ok(())
}

fn documented_gateways_map_paths_to_tiers() -> Result<()> {
    need(&["nginx", "haproxy", "curl"])?;
    let rig = Rig::new(&format!("{}{NO_SIGNALS}", documented("docs/tiers.md", "toml")?), &[])?;
    let gateway = &rig.pair.client;
    let _servers = [8080, 8081, 8083]
        .map(|port| Server::start(&rig.pair.server, Style::Blocked, port, 4000.0));
    rig.daemon.keep(Tier::P2)?;
    for program in ["nginx", "haproxy"] {
        let start = if program == "nginx" { Peer::nginx } else { Peer::haproxy };
        let _gateway = start(gateway, 80, &documented("docs/tiers.md", program)?)?;
        let status = |path| {
            gateway.sh(&format!(
                "curl -s -m 5 -o /dev/null -w '%{{http_code}}' http://127.0.0.1{path}"
            ))
        };
        assert_eq!(
            [status("/checkout/pay")?, status("/catalog")?, status("/reports/all")?],
            ["200", "200", "503"],
            "{program}"
        );
    }
    wait_until("all are counted", secs(2), || {
        Ok(rig.daemon.service()?.tiers.iter().map(|tier| tier.admitted).eq([2, 0, 2, 0]))
    })
    .map(drop)
}
