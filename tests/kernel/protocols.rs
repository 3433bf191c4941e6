//! What shedder takes for requests, beside what real clients and tshark do.

use std::{fs::File, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result};
use lab::{
    host::output,
    millis,
    protocols::{self, Comparison, Protocol},
    tracked::{Tracked, spans},
};

use crate::rig::{PORT, Rig, need, together, web};

crate::tests![
    http_and_grpc_requests_are_those_of_their_clients_and_tshark,
    so_are_those_of_databases,
    lasting_requests_cause_no_refusal,
];

/// tshark's name for a protocol, and its filters for the frames that ask and that end an answer.
type Dissector = [&'static str; 3];

const HTTP2: Dissector = ["http2", "http2.flags.end_stream == 1", "http2.flags.end_stream == 1"];

/// How close the client's times are is for `bench protocols` to say.
fn compare((protocol, dissector): &(Protocol, Dissector)) -> Result<()> {
    let (folder, name) = (tempfile::tempdir()?, protocol.name);
    let capture = folder.path().join("all.pcapng");
    let Comparison { by_client, by_shedder, least } = protocol.compare(Some(&capture))?;
    assert!(by_client.len() > 90, "{name}");
    assert_eq!(by_shedder.len(), by_client.len(), "{name}: {by_shedder:?}");
    for (number, time) in by_shedder.iter().enumerate() {
        let bounds = least[number].mul_f64(0.9)..=by_client[number];
        assert!(bounds.contains(time), "{name}, {number}: {time:?} is not in {bounds:?}");
    }

    let (ours, theirs) = (replayed(&capture)?, dissected(&capture, dissector)?);
    assert!(ours.len() > 80, "{name}");
    assert_eq!(ours.len(), theirs.len(), "{name}: {ours:?}, and by tshark {theirs:?}");
    // shedder goes by the header of HTTP/2's last frame, and tshark by its end.
    let is_close = |(ours, theirs): (&Duration, &Duration)| {
        ours.abs_diff(*theirs) <= millis(5).max(*theirs / 10)
    };
    assert!(ours.iter().zip(&theirs).all(is_close), "{name}: {ours:?}, and by tshark {theirs:?}");
    Ok(())
}

fn replayed(capture: &Path) -> Result<Vec<Duration>> {
    let mut host = Tracked::new(&web(""));
    shedder::capture::read(File::open(capture)?, |record| {
        host.wait(record.time.saturating_sub(host.now));
        host.carry(record.frame(&mut Vec::new()).kept_bytes());
        Ok(())
    })?;
    Ok(spans(&host.events()).iter().map(|it| it.ended - it.asked).collect())
}

/// Requests come one at a time, so each lasts from its first frame that asks to the last that ends.
fn dissected(capture: &Path, [name, asks, ends]: &Dissector) -> Result<Vec<Duration>> {
    let filter = format!("tcp.dstport == {PORT} && ({asks}) || tcp.srcport == {PORT} && ({ends})");
    let mut tshark = Command::new("tshark");
    tshark.args("-T fields -e tcp.dstport -e frame.time_relative -d".split(' '));
    tshark.args([&format!("tcp.port=={PORT},{name}"), "-Y", &filter, "-r"]).arg(capture);
    let mut requests: Vec<(f64, Option<f64>)> = Vec::new();
    for line in output(&mut tshark)?.lines() {
        let (port, at) = line.split_once('\t').context("no time")?;
        match (port.parse() == Ok(PORT), requests.last_mut()) {
            (true, None | Some((_, Some(_)))) => requests.push((at.parse()?, None)),
            (false, Some((_, ended))) => *ended = Some(at.parse()?),
            _ => {}
        }
    }
    let time = |(asked, ended): (f64, Option<f64>)| Some(Duration::from_secs_f64(ended? - asked));
    Ok(requests.into_iter().filter_map(time).collect())
}

fn http_and_grpc_requests_are_those_of_their_clients_and_tshark() -> Result<()> {
    need(&["node", "tshark", "/usr/share/doc/python3-grpcio/copyright"])?;
    let http1 = ["http", "http.request", "http.response && http.response.code != 103"];
    let all =
        [(protocols::HTTP1, http1), (protocols::HTTP2, HTTP2), (protocols::GRPC_IN_PYTHON, HTTP2)];
    together(&all, compare).into_iter().collect()
}

fn so_are_those_of_databases() -> Result<()> {
    need(&["psql", "/usr/sbin/mariadbd", "redis-server", "/usr/share/doc/php-mysql/copyright"])?;
    need(&[
        "tshark",
        "/usr/share/doc/python3-psycopg/copyright",
        "/usr/share/doc/python3-redis/copyright",
    ])?;
    let all = [
        (
            protocols::POSTGRES,
            ["pgsql", r#"pgsql.type in {"Simple query", "Sync"}"#, "pgsql.status == 73"],
        ),
        (protocols::MARIADB, ["mysql", "mysql.command in {3, 22, 23}", "mysql.stat.it == 0"]),
        (protocols::REDIS, ["resp", "resp", "resp"]),
    ];
    together(&all, compare).into_iter().collect()
}

fn lasting_requests_cause_no_refusal() -> Result<()> {
    need(&["node"])?;
    let linger = |(kind, is_beside_others): &(&str, bool)| {
        // On a busy machine, the other signals may rightly find that the server is short of CPU.
        let rig = Rig::new(&web("signals = { queue = false, cpu = false }"), &[])?;
        let server = protocols::HTTP1.serve(&rig.pair)?;
        let script = format!("node $FIXTURES/web.js linger {kind} {is_beside_others}");
        output(&mut server.shell(&rig.pair.client, &script))?;
        let tier = &rig.daemon.service()?.tiers[2];
        assert!(
            tier.admitted >= 210 && tier.shed == 0,
            "{kind}, {is_beside_others}:\n{}",
            rig.daemon.log()
        );
        Ok(())
    };
    let kinds = ["events", "large", "upload", "socket"];
    [false, true]
        .into_iter()
        .flat_map(|it| together(&kinds.map(|kind| (kind, it)), linger))
        .collect()
}
