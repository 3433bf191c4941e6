//! The manual's recipes for pools, as printed.

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
    thread,
};

use anyhow::{Context, Result};
use lab::{
    daemon::{Daemon, NO_SIGNALS},
    database::{Bottleneck, Client, Database},
    host::{Host, Process},
    peers::{Peer, wait_for_listener},
    secs,
    servers::Kind,
    source, wait_until,
};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::rig::{Rig, documented, need};

crate::tests![
    a_refused_p3_takes_no_server_out_of_nginx_or_haproxy,
    held_transactions_own_no_lock_and_are_applied_once,
    a_refusal_under_tls_frees_its_lock_and_the_server_setting_ends_an_orphaned_query,
    refusing_one_grpc_channel_leaves_the_other_alone,
];

const PAGE: &str = "docs/requests.md";

fn shop(action: &str) -> Result<String> {
    Ok(documented(PAGE, "toml")?.replace("http-503", action) + NO_SIGNALS)
}

fn a_refused_p3_takes_no_server_out_of_nginx_or_haproxy() -> Result<()> {
    need(&["nginx", "haproxy", "curl"])?;
    for (proxy, action) in [("nginx", "http-503"), ("nginx", "reset"), ("haproxy", "http-503")] {
        let (rig, other) = (Rig::new(&shop(action)?, &[])?, Host::new()?);
        let gateway = &rig.pair.client;
        gateway.join("uplink1", &other, "nic1", "203.0.113")?;
        let spare =
            Daemon::start(&other, &format!("interfaces = [\"nic1\"]\n{}", shop(action)?), &[])?;
        let site = "server { listen 8080; listen 8081; listen 8083; return 200; }";
        let _servers =
            [Peer::nginx(&rig.pair.server, 8083, site)?, Peer::nginx(&other, 8083, site)?];
        let start = if proxy == "nginx" { Peer::nginx } else { Peer::haproxy };
        let _proxy = start(gateway, 80, &documented(PAGE, proxy)?)?;
        let keep = |tier| rig.daemon.keep(tier).and_then(|()| spare.keep(tier));
        let codes = |paths: &str| {
            gateway.sh(&format!(
                "curl -s -m 5 -o /dev/null -w '%{{http_code}} ' 'http://127.0.0.1/{paths}'"
            ))
        };

        assert_eq!(codes("{reports,checkout}/[1-10]")?, "200 ".repeat(20));
        keep(Tier::P2)?;
        let refused = if action == "reset" { "502 " } else { "503 " };
        assert_eq!(codes("{reports,checkout}/[1-20]")?, refused.repeat(20) + &"200 ".repeat(20));
        keep(Tier::P3)?;
        assert_eq!(codes("reports/[1-10]")?, "200 ".repeat(10), "{proxy} with {action}");
        for tiers in [rig.daemon.service()?.tiers, spare.service()?.tiers] {
            assert!(tiers[3].requests_shed > 0 && tiers[0].requests_admitted >= 10, "{tiers:?}");
        }
    }
    Ok(())
}

fn held_transactions_own_no_lock_and_are_applied_once() -> Result<()> {
    need(&["pgbench", "pgbouncer"])?;
    for kind in [Kind::Postgres, Kind::PgbouncerByTransaction] {
        let database = Database::start(kind, Bottleneck::Lock)?;
        let daemon = database.protect(false)?;
        let (batch, shop) = thread::scope(|scope| {
            let batch =
                scope.spawn(|| database.transfer(Client::Batch, "--client 5 --transactions 60"));
            let is_busy = || Ok(daemon.service()?.tiers[3].requests_admitted > 20);
            wait_until("the batch is under way", secs(20), is_busy)?;
            daemon.keep(Tier::P2)?;
            let are_held = || Ok(daemon.service()?.tiers[3].requests_shed == 5);
            wait_until("all five are held", secs(20), are_held)?;
            // Behind a held lock, this would wait until the batch was reset.
            let shop = database.transfer(Client::Shop, "--client 2 --transactions 20")?;
            daemon.keep(Tier::P3)?;
            anyhow::Ok((batch.join().expect("no panic")?, shop))
        })?;
        assert_eq!((batch.0.len(), shop.0.len()), (300, 40));
        database.audit(&[&batch, &shop])?;
    }
    Ok(())
}

fn a_refusal_under_tls_frees_its_lock_and_the_server_setting_ends_an_orphaned_query() -> Result<()>
{
    need(&["psql"])?;
    let database = Database::start(Kind::Postgres, Bottleneck::Lock)?;
    let daemon = database.protect(false)?;
    let session = |statements: &str| {
        let mut psql = database.command(Client::Batch, "psql");
        psql.envs([("PGUSER", "batch"), ("PGSSLMODE", "require")]).arg("-Xq").stdin(Stdio::piped());
        let mut psql = Process::spawn(psql.stdout(Stdio::null()).stderr(Stdio::null()))?;
        psql.0.stdin.take().context("no input")?.write_all(statements.as_bytes())?;
        let sleeps = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        wait_until("it sleeps", secs(20), || Ok(database.ask(sleeps)? == "1")).map(|_| psql)
    };
    let locks = "SELECT 1; BEGIN; UPDATE accounts SET balance = 7; SELECT pg_sleep(1); SELECT now(); COMMIT;";
    let takes_lock =
        "SET lock_timeout = '4s'; SELECT max(balance) FROM (SELECT * FROM accounts FOR UPDATE) a";
    let _batch = session(locks)?;
    daemon.keep(Tier::P2)?;
    assert_eq!(database.ask(takes_lock)?, "SET\n0");

    database.ask(&documented(PAGE, "sql")?)?;
    let running = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'batch'";
    for is_evicted in [true, false] {
        let mut batch = daemon.keep(Tier::P3).and_then(|()| session("SELECT pg_sleep(60);"))?;
        daemon.keep(Tier::P2)?;
        if is_evicted {
            database.pair.server.sh("ss --kill dst 10.0.7.4")?;
        } else {
            // Ctrl-C needs a new connection, which is refused, and so the user quits.
            let refused = daemon.service()?.tiers[3].shed;
            batch.signal(Signal::INT)?;
            daemon
                .wait_until("the cancel is refused", secs(10), |it| it.tiers[3].shed > refused)?;
            batch.stop(Signal::KILL)?;
        }
        wait_until("the query ends", secs(10), || Ok(database.ask(running)? == "0"))?;
    }
    Ok(())
}

fn refusing_one_grpc_channel_leaves_the_other_alone() -> Result<()> {
    need(&["/usr/bin/python3", "/usr/share/doc/python3-grpcio/copyright"])?;
    refuse_a_channel("reset", "UNAVAILABLE")?;
    refuse_a_channel("drop", "DEADLINE_EXCEEDED")
}

fn refuse_a_channel(action: &str, failure: &str) -> Result<()> {
    let rig = Rig::new(&(shop(action)?.replace(NO_SIGNALS, "") + "max-hold = \"1m\""), &[])?;
    let python = |host: &Host, role: &str| {
        let mut command = host.command("/usr/bin/python3");
        command
            .arg(source("tests/fixtures/channels.py"))
            .args([role, &documented(PAGE, "python")?]);
        Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))
    };
    let _server = python(&rig.pair.server, "serve")?;
    wait_for_listener(&rig.pair.server, 8083)?;
    let mut client = python(&rig.pair.client, "call")?;
    let mut answers = BufReader::new(client.0.stdout.take().context("no output")?).lines();
    let mut call = |channel: &str, seconds: u8| {
        writeln!(client.0.stdin.as_mut().context("no input")?, "{channel} {seconds}")?;
        anyhow::Ok(answers.next().context("the client has ended")??)
    };
    for channel in ["checkout", "reports"].repeat(3) {
        assert_eq!(call(channel, 20)?, "OK");
    }
    rig.daemon.keep(Tier::P2)?;
    wait_until("a call fails", secs(10), || Ok(call("reports", 1)? == failure))?;
    assert_eq!(call("checkout", 20)?, "OK");
    let warnings = || anyhow::Ok(rig.daemon.service()?.warnings.concat());
    if action == "drop" {
        wait_until("it warns of holding", secs(20), || {
            Ok(call("checkout", 20)? == "OK" && warnings()?.contains("holds many"))
        })?;
    }
    assert!(!warnings()?.contains("unnoticed"));
    rig.daemon.keep(Tier::P3)?;
    wait_until("the channel works again", secs(30), || Ok(call("reports", 20)? == "OK"))?;
    let service = rig.daemon.service()?;
    assert_eq!(service.tiers[3].admitted == 1, action == "drop");
    Ok(())
}
