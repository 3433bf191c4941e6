//! `shedder replay` against tshark, on public captures.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    process::Command,
};

use anyhow::Result;
use lab::{
    conversation::Conversation,
    daemon::{Files, shedder},
    frame::Frame,
    host::{Process, output},
};
use serde_json::Value;
use shedder_common::packet::{ACK, PSH};

use crate::rig::{assert_has, captures, need, outcome};

crate::tests![
    replay_agrees_with_tshark_on_new_tcp_connections,
    replay_refuses_only_client_initials_and_queries,
    replay_judges_the_requests_of_a_connection_that_is_older_than_the_capture,
    replay_prints_each_frame_of_a_live_capture_at_once,
];

/// The frames that `replay` drops at keep-tier 0 with these ports protected.
fn dropped(capture: &Path, ports: &str) -> Result<BTreeSet<u64>> {
    let files = Files::new(&format!("[[service]]\nname = \"all\"\nports = [{ports}]"))?;
    let mut replay = Command::new(shedder());
    replay
        .arg("replay")
        .arg(capture)
        .args(["--keep-tier", "0", "--json", "--config"])
        .arg(files.path("shedder.toml"));
    let lines: Vec<Value> =
        output(&mut replay)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    assert!(!lines.is_empty(), "{}", capture.display());
    Ok(lines
        .iter()
        .filter(|line| line["verdict"] == "drop")
        .filter_map(|line| line["frame"].as_u64())
        .collect())
}

fn matching(capture: &Path, filter: &str) -> Result<BTreeSet<u64>> {
    let numbers = output(
        Command::new("tshark")
            .args(["-n", "-T", "fields", "-e", "frame.number", "-Y", filter, "-r"])
            .arg(capture),
    )?;
    Ok(numbers.lines().map(str::parse).collect::<Result<_, _>>()?)
}

fn replay_agrees_with_tshark_on_new_tcp_connections() -> Result<()> {
    need(&["tshark"])?;
    // tshark looks inside tunnels, which shedder leaves alone.
    let filter = "tcp.flags.syn == 1 && tcp.flags.ack == 0 && !geneve && !gre && !icmp && !icmpv6";
    for capture in captures()? {
        assert_eq!(
            dropped(&capture, "\"1-65535\", 22, 179")?,
            matching(&capture, filter)?,
            "{}",
            capture.display()
        );
    }
    Ok(())
}

fn replay_refuses_only_client_initials_and_queries() -> Result<()> {
    need(&["tshark"])?;
    // The first packet in the datagram is what counts.
    let filter = "udp.dstport == 443 && udp.payload[0] & 0x80 && !(udp.payload[0] & 0x30) && quic.version == 1 || udp.dstport == 53";
    let mut refused = 0;
    for capture in captures()?.iter().filter(|path| {
        ["quic", "chromium", "dns"].iter().any(|word| path.to_string_lossy().contains(word))
    }) {
        let frames = dropped(capture, "\"443/quic\", \"53/udp\"")?;
        assert_eq!(frames, matching(capture, filter)?, "{}", capture.display());
        refused += frames.len();
    }
    assert!(refused > 0, "the captures have no QUIC or DNS");
    Ok(())
}

fn replay_judges_the_requests_of_a_connection_that_is_older_than_the_capture() -> Result<()> {
    let files = Files::new("[[service]]\nname = 'web'\nports = [80]\nshed = 'requests'")?;
    let (mut talk, request) = (Conversation::new(Frame::syn(false, 80)), b"GET / HTTP/1.1\r\n\r\n");
    let exchange = |_| [talk.send(PSH | ACK, request), talk.answer(b"HTTP/1.1 204 \r\n\r\n")];
    let mut frames: Vec<_> = (0..2).flat_map(exchange).collect();
    frames.extend(std::iter::repeat_n(talk.send(PSH | ACK, request), 2));
    lab::write_capture(&files.path("in.pcap"), frames.iter().map(Frame::bytes))?;
    let mut replay = Command::new(shedder());
    replay.args("replay in.pcap --keep-tier 1 --json --config shedder.toml".split(' '));
    let lines = [
        r#"{"frame": 1, "verdict": "pass", "reason": "established"}"#,
        r#""drop", "reason": "below-keep-tier", "tier": "P2", "service": "web", "request": true}"#,
        r#"{"frame": 6, "verdict": "drop", "reason": "held"}"#,
        "1 begin a request on an open connection",
    ];
    assert_has(&outcome(replay.current_dir(files.path("")))?.1, &lines);
    Ok(())
}

fn replay_prints_each_frame_of_a_live_capture_at_once() -> Result<()> {
    let files = Files::new("[[service]]\nname = 'web'\nports = [80]")?;
    lab::write_capture(&files.path("in.pcap"), [Frame::syn(false, 80).bytes()].iter())?;
    let ((mut ours, theirs), mut replay) = (UnixStream::pair()?, Command::new(shedder()));
    replay.args("replay - --keep-tier 1 --json --config shedder.toml".split(' '));
    replay.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
    let (_replay, mut line) = (Process::spawn(replay.current_dir(files.path("")))?, String::new());
    ours.set_read_timeout(Some(lab::secs(10)))?;
    ours.write_all(&std::fs::read(files.path("in.pcap"))?)?;
    BufReader::new(&ours).read_line(&mut line)?;
    assert_has(&line, &["\"drop\""]);
    Ok(())
}
