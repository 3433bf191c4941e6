//! Sites in the usual shapes answer the same with shedder as without.

use std::fs;

use anyhow::Result;
use lab::{
    daemon::{Daemon, Files, NO_SIGNALS},
    host::{Pair, output},
    peers::Peer,
    proxies::{SNIPPETS, copy_patient_snippets},
    secs,
    servers::Tree,
    source, wait_until,
};
use serde::Deserialize;
use shedder_common::Tier;

use crate::rig::{PORT, need};

crate::tests![
    debians_nginx,
    conda_forges_nginx,
    debians_haproxy,
    debians_caddy,
    conda_forges_caddy,
];

/// The balancer's port is P1, so its requests outlast a keep-tier of 2 only if that port is the one judged.
const SERVICE: &str =
    "[[service]]\nname = 'shop'\nports = [8080, '8081=P1', '8082=P3']\ndecide.port = 9474";
const ROUTES: &str = "[[service.route]]\npath = '/search'\ntier = 'P3'";

#[derive(Debug, Deserialize, PartialEq)]
struct Visit {
    name: String,
    status: u16,
    headers: Vec<(String, String)>,
    body: String,
    /// What the backend was asked meanwhile.
    seen: Vec<String>,
}

impl Visit {
    fn has(&self, header: &str) -> bool {
        self.headers.iter().any(|(name, _)| name == header)
    }
}

fn debians_nginx() -> Result<()> {
    compare("nginx", "nginx.conf")
}

fn conda_forges_nginx() -> Result<()> {
    compare("nginx-conda", "nginx.conf")
}

fn debians_haproxy() -> Result<()> {
    compare("haproxy", "haproxy.cfg")
}

fn debians_caddy() -> Result<()> {
    compare("caddy-debian", "Caddyfile")
}

fn conda_forges_caddy() -> Result<()> {
    compare("caddy", "Caddyfile")
}

fn compare(program: &str, file: &str) -> Result<()> {
    need(&[program, "php", "python3"])?;
    let (pair, files) = (Pair::new()?, Files::new("")?);
    let (host, here) = (&pair.server, files.0.path());
    output(host.command("cp").arg("-r").arg(source("tests/fixtures/sites/.")).arg(here))?;
    copy_patient_snippets(here)?;
    let fpm = "exec /usr/sbin/php-fpm[0-9]* -R --nodaemonize --prefix $PWD --fpm-config fpm.conf";
    let _php = Tree::start(host, here, &["sh", "-c", fpm])?;
    let _backend =
        Peer::start(host, 9000, "", "python3", &[&files.path("backend.py").to_string_lossy()])?;
    wait_until("php-fpm listens", secs(30), || Ok(files.path("php.sock").exists()))?;
    let start = |left_out: &str| {
        let text = fs::read_to_string(source("tests/fixtures/sites").join(file))?;
        let kept: Vec<_> = text.lines().filter(|line| !line.ends_with(left_out)).collect();
        let here = here.to_string_lossy();
        let site = (kept.join("\n") + "\n").replace("HERE", &here).replace(SNIPPETS, &here);
        match file {
            "nginx.conf" => Peer::nginx_by(program, host, PORT, &site),
            "haproxy.cfg" => Peer::haproxy(host, PORT, &site),
            _ => Peer::caddy_by(program, host, PORT, "", &site),
        }
    };
    let visit = || -> Result<Vec<Visit>> {
        let lines = output(host.command("python3").arg(files.path("visit.py")).arg(file))?;
        Ok(lines.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
    };

    let without = start("# with").and_then(|_proxy| visit())?;
    let count = |status| without.iter().filter(|it| it.status == status).count();
    assert!(count(200) >= 30 && count(101) == 1, "{without:#?}");
    // Before version 2.8, Caddy cannot say at which port a request came.
    let service =
        if program == "caddy-debian" { SERVICE.replace(", '8082=P3'", "") } else { SERVICE.into() };
    let daemon = Daemon::start(host, &format!("{service}\n{NO_SIGNALS}\n{ROUTES}"), &[])?;
    let _proxy = start("# without")?;
    let with = visit()?;
    assert_eq!(with.len(), without.len());
    with.iter().zip(&without).for_each(|(with, without)| assert_eq!(with, without));

    daemon.keep(Tier::P2)?;
    for (shed, before) in visit()?.iter().zip(&with) {
        if shed.name.starts_with("low") {
            let is_marked = shed.has("retry-after") && shed.has("x-reason");
            assert!(shed.status == 503 && shed.body == "busy\n" && is_marked, "{shed:#?}");
            assert!(shed.seen.iter().all(|it| it == "GET /auth"), "{shed:#?}");
            assert_eq!(
                shed.has("access-control-allow-origin"),
                before.has("access-control-allow-origin")
            );
        } else if shed.name.starts_with("hit") {
            assert!(shed.status == 200 && shed.seen.is_empty(), "{shed:#?}");
        } else {
            assert_eq!(shed, before);
        }
    }
    Ok(())
}
