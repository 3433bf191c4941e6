//! The endpoint at which proxies ask, spoken to directly.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::{fs::MetadataExt, net::UnixStream},
};

use anyhow::Result;
use lab::{
    daemon::{Files, NO_SIGNALS},
    load::raise_descriptor_limit,
    proxies::ROUTES,
    secs,
};
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, outcome};

crate::tests![
    answers_follow_routes_sources_quotas_and_the_operator,
    a_reload_changes_routes_on_open_connections_or_nothing,
    oversized_malformed_and_idle_clients_hold_up_nobody,
];

struct Endpoint {
    rig: Rig,
    sockets: Files,
}

impl Endpoint {
    fn config(sockets: &Files, rest: &str) -> String {
        format!(
            "exempt = ['10.9.0.0/16']\n[[service]]\nname = 'web'\nports = [{PORT}]\n{NO_SIGNALS}
             decide = {{ listen = {:?}, group = '4242', trust-priority = ['10.1.0.0/16'] }}\n{rest}",
            sockets.path("ask")
        )
    }

    fn start(rest: &str) -> Result<Self> {
        let sockets = Files::new("")?;
        Ok(Self { rig: Rig::new(&Self::config(&sockets, rest), &[])?, sockets })
    }

    fn connect(&self) -> Result<UnixStream> {
        let stream = UnixStream::connect(self.sockets.path("ask"))?;
        stream.set_read_timeout(Some(secs(10)))?;
        Ok(stream)
    }

    fn ask(&self, path: &str, headers: &str) -> Result<String> {
        ask(&self.connect()?, path, headers)
    }
}

/// Returns the head of the answer.
fn ask(mut stream: &UnixStream, path: &str, headers: &str) -> Result<String> {
    write!(stream, "GET {path} HTTP/1.1\r\nHost: shop\r\n{}\r\n", headers.replace('\n', "\r\n"))?;
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    Ok(lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n"))
}

fn answers_follow_routes_sources_quotas_and_the_operator() -> Result<()> {
    let rest = "[[service.rule]]\nsources = ['10.2.0.0/16', '192.0.2.2']\ntier = 'P3'\n[[quota]]\nname = 'q'\nsources = ['10.3.0.0/16']\nP0 = '1/s'";
    let endpoint = Endpoint::start(&format!("{ROUTES}{rest}"))?;
    let (daemon, file) = (&endpoint.rig.daemon, endpoint.sockets.path("ask").metadata()?);
    assert_eq!((file.mode() & 0o777, file.gid()), (0o660, 4242));
    for (path, headers, tier) in [
        ("/checkout/pay", "", "P0"),
        ("/checkouts", "", "P2"),
        ("/", "X-Plan: enterprise\n", "P1"),
        ("/checkout", "X-Forwarded-Uri: /search?q=/checkout\n", "P3"),
        ("/", "X-Forwarded-For: 10.9.0.1, 10.2.0.1\n", "P3"),
        ("/search", "X-Forwarded-For: 10.1.0.1\nX-Priority: P1\n", "P1"),
        ("/search", "X-Forwarded-For: 10.4.0.1\nX-Priority: P1\n", "P3"),
        ("/checkout", "X-Retry-Attempt: 2\n", "P1"),
        ("/checkout", "Grpc-Previous-Rpc-Attempts: 1\n", "P1"),
    ] {
        assert_has(&endpoint.ask(path, headers)?, &["200 OK", &format!("X-Priority: {tier}")]);
    }
    let greedy = (0..30).map(|_| endpoint.ask("/checkout", "X-Forwarded-For: 10.3.0.1\n"));
    assert_has(&greedy.collect::<Result<String>>()?, &["X-Priority: P0", "X-Priority: P1"]);

    daemon.keep(Tier::P0)?;
    assert_has(&endpoint.ask("/search", "")?, &["503", "Retry-After: ", "X-Reason: load-shedding"]);
    assert_has(&endpoint.ask("/checkout", "")?, &["200 OK"]);
    assert_has(&endpoint.ask("/search", "X-Forwarded-For: 10.9.0.1\n")?, &["200 OK"]);
    // Its requests may be P0 or for a static file, so a connection gets in, whatever a rule says of its source.
    let _listener = endpoint.rig.listen(PORT)?;
    assert_eq!(endpoint.rig.tiers_connecting(), 4);
    assert_has(
        &endpoint.rig.scrape()?,
        &["shedder_requests_shed_total{service=\"web\",tier=\"P3\"} 1\n"],
    );
    assert_has(&daemon.run("audit")?, &["/search"]);
    assert_has(
        &daemon.run("explain --from 192.0.2.2 --port 8080 --path /checkout/../search")?,
        &["P3"],
    );
    for (wanted, status) in [("429", " 429 "), ("403", " 403 "), ("200", " 503 "), ("500", " 503 ")]
    {
        assert_has(&endpoint.ask("/search", &format!("X-Refuse-Status: {wanted}\n"))?, &[status]);
    }
    let call = endpoint.ask("/search", "Content-Type: Application/gRPC+proto\n")?;
    assert_has(&call, &["503", "Grpc-Status: 14", "Grpc-Message: ", "Grpc-Retry-Pushback-Ms: "]);
    daemon.run("pause")?;
    assert_has(&endpoint.ask("/search", "")?, &["200 OK"]);
    Ok(())
}

fn a_reload_changes_routes_on_open_connections_or_nothing() -> Result<()> {
    let mut endpoint = Endpoint::start(ROUTES)?;
    let (open, daemon) = (endpoint.connect()?, &endpoint.rig.daemon);
    let raised = Endpoint::config(
        &endpoint.sockets,
        &format!("dry-run = true\n{}", ROUTES.replace("P3", "P1")),
    );
    daemon.files.configure(&raised.replace("/ask", "/absent\\u0000/ask"))?;
    assert_eq!(outcome(&mut daemon.command("reload"))?.0, Some(2));
    daemon.files.configure(&raised.replace("4242", "no-such-group"))?;
    assert_has(&outcome(&mut daemon.command("reload"))?.1, &["no group \"no-such-group\""]);
    assert_has(&ask(&open, "/search", "")?, &["P3"]);

    daemon.files.configure(&raised)?;
    daemon.run("reload")?;
    daemon.keep(Tier::P0)?;
    assert_has(&ask(&open, "/search", "")?, &["200 OK", "P1"]);
    assert_eq!(daemon.service()?.tiers[1].requests_would_shed, 1);
    endpoint.rig.daemon.process.stop(rustix::process::Signal::TERM)?;
    assert!(!endpoint.sockets.path("ask").exists());
    Ok(())
}

fn oversized_malformed_and_idle_clients_hold_up_nobody() -> Result<()> {
    raise_descriptor_limit()?;
    let endpoint = Endpoint::start(ROUTES)?;
    let (daemon, proxy) = (&endpoint.rig.daemon, endpoint.connect()?);
    assert_has(&ask(&proxy, "/", "")?, &["200 OK"]);
    let ticks = daemon.status()?.ticks;
    // More than it keeps, and every other one in the middle of a question.
    let idle = (0..2500).map(|index| {
        let mut stream = endpoint.connect()?;
        stream.write_all(&b"GET /\x1b[2J"[..index % 2 * 5]).map(|()| stream).map_err(Into::into)
    });
    let idle: Vec<_> = idle.collect::<Result<_>>()?;
    let (long, many) = (format!("X-Long: {}\n", "x".repeat(1 << 20)), "X-Many: 1\n".repeat(300));
    for (path, headers, status) in
        [("/", &*long, "431"), ("/", &many, "431"), ("/\x1b[2J", "", "400")]
    {
        daemon.keep(Tier::P3)?;
        assert_has(&endpoint.ask(path, headers)?, &[status]);
        daemon.keep(Tier::P2)?;
        assert_has(&endpoint.ask(path, headers)?, &["503", "X-Reason"]);
    }
    assert_has(&ask(&proxy, "/checkout", "")?, &["200 OK"]);
    assert!(daemon.process.descriptors()?.len() < 2300);
    assert_eq!((&idle[2499]).read(&mut [0])?, 0, "a client that never asks is closed");
    assert!(daemon.status()?.ticks > ticks && !daemon.log().contains('\x1b'));
    Ok(())
}
