//! What it costs nginx to ask shedder about each request, beside a second nginx that returns 204.

use std::{
    io::{Read, Write},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use lab::{
    daemon::{Daemon, Files, shedder},
    host::{Pair, Side, address, output},
    peers::Peer,
    proxies::relocated,
    wire,
};
use shedder::config::MAX_ROUTES;

use super::{Figures, PORT, interleave, print_header, print_row};

const ASKED: [&str; 3] = ["nobody", "a second nginx", "shedder"];
const TIMED_REQUESTS: usize = 4000;
/// Only the last route matches it.
const PATH: &str = "/shop/1023/item";

fn sites(files: &Files) -> String {
    let asking = |port: u16, upstream: &str| {
        let snippet = |name: &str| {
            let text = std::fs::read_to_string(lab::source("shedder-user/dist/proxies").join(name));
            text.unwrap_or_default().replace("http://shedder/", &format!("http://{upstream}/"))
        };
        format!(
            "upstream {upstream} {{ server unix:/run/shedder/{upstream}.sock max_fails=0; keepalive 64; }}
             server {{ listen {port}; {} location / {{ set $shedder_checked yes; try_files '' @app; }}
               location @app {{ {} }} }}",
            snippet("nginx-server.conf"),
            snippet("nginx-ask.conf").replace("/.shedder;", "/.shedder; try_files '' /ok;"),
        )
        .replace("location @shedder_admit", "location = /ok { return 200 ok; } location @shedder_admit")
    };
    let plain =
        format!("keepalive_requests 1000000000; server {{ listen {PORT}; return 200 ok; }}");
    relocated(&(plain + &asking(PORT + 1, "other") + &asking(PORT + 2, "shop")), &files.path(""))
}

/// The median time of a request that is alone, in microseconds.
fn latency(pair: &Pair, port: u16) -> Result<f64> {
    let mut stream = wire::connect(&pair.client, (address(false, 1), port).into(), None, None)?;
    let (request, mut reply) = (format!("GET {PATH} HTTP/1.1\r\nHost: lab\r\n\r\n"), [0; 1024]);
    let time = |_| {
        let start = Instant::now();
        stream.write_all(request.as_bytes())?;
        let len = stream.read(&mut reply)?;
        ensure!(reply[..len].ends_with(b"ok"), "{}", reply[..len].escape_ascii());
        Ok(start.elapsed().as_secs_f64() * 1e6)
    };
    let times: Vec<_> = (0..TIMED_REQUESTS).map(time).collect::<Result<_>>()?;
    Ok(Figures::of(&times, |time| *time).median())
}

fn throughput(pair: &Pair, port: u16) -> Result<f64> {
    let mut wrk = pair.client.command("wrk");
    wrk.args(["-t1", "-c32", "-d1s", &format!("http://{}:{port}{PATH}", address(false, 1))]);
    let report = output(Side::Client.pin(&mut wrk))?;
    ensure!(!report.contains("Non-2xx"), "{report}");
    let rate = report.split_once("Requests/sec:").and_then(|it| it.1.split_whitespace().next());
    Ok(rate.context("wrk gave no rate")?.parse()?)
}

pub fn run(rounds: usize) -> Result<()> {
    let (pair, files) = (Pair::new()?, Files::new("")?);
    let route = |n| {
        format!(
            "[[service.route]]\npath = '/shop/{n}'\nmethods = ['GET']\nhosts = ['lab']\ntier = {}\n",
            n % 4
        )
    };
    let service = format!(
        "[[service]]\nname = 'web'\nports = [{}]\ndecide.listen = '/run/shedder/shop.sock'\n",
        PORT + 2
    );
    files.configure(&relocated(
        &(service + &(0..MAX_ROUTES).map(route).collect::<String>()),
        &files.path(""),
    ))?;
    let other = format!(
        "keepalive_requests 1000000000; server {{ listen 9000; listen unix:{}; return 204; }}",
        files.path("other.sock").display()
    );
    let _other = Peer::nginx(&pair.server, 9000, &other)?;
    let _front = Peer::nginx(&pair.server, PORT + 2, &sites(&files))?;
    let mut command = files.run(pair.server.command(shedder()), &["--dry-run"])?;
    let daemon = Daemon::launch(Side::Server.pin(&mut command), files)?;

    let runs = interleave(rounds, &[PORT, PORT + 1, PORT + 2], |port, _| {
        Ok([1e6 / throughput(&pair, *port)?, latency(&pair, *port)?])
    })?;
    let asked = daemon.service()?.tiers[3].requests();
    ensure!(asked >= (rounds * TIMED_REQUESTS) as u64, "shedder was asked only {asked} times");
    println!("nginx and whom it asks on one core, with {MAX_ROUTES} routes: median (worst).");
    print_header(&["nginx asks", "CPU µs a request", "over a second nginx", "median latency, µs"]);
    for (name, own) in ASKED.iter().zip(&runs) {
        let ratios: Vec<_> = own.iter().zip(&runs[1]).map(|(own, peer)| own[0] / peer[0]).collect();
        print_row(&[
            (*name).into(),
            Figures::of(own, |run| run[0]).and_highest(1),
            Figures::of(&ratios, |ratio| *ratio).and_highest(2),
            Figures::of(own, |run| run[1]).and_highest(0),
        ]);
    }
    Ok(())
}
