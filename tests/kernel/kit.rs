//! The operator's tools, and the files that ship with the binary.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use anyhow::{Context, Result};
use lab::{
    daemon::{Files, shedder},
    host::{NIC, Pair, Process, output},
    load::{Load, mix},
    secs,
    server::{self, Server, Style},
    source, wait_until, wire,
};
use serde_json::Value;
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, at, captures, manual, need, outcome, web};

crate::tests![
    replay_agrees_with_tshark_on_new_tcp_connections,
    replay_refuses_only_client_initials_and_queries,
    prometheus_scrapes_a_loaded_daemon_and_every_dashboard_query_has_data,
    the_alert_rules_pass_their_tests,
    the_unit_verifies_and_is_hardened,
    doctor_gives_fixes_and_attaches_nothing,
    explain_says_what_would_happen_now,
    top_fits_resizes_and_outlives_the_daemon,
];

/// The first block of code in this language on a page of the manual.
pub fn documented(page: &str, language: &str) -> Result<String> {
    let text = fs::read_to_string(source(page))?;
    let block =
        text.split_once(&format!("```{language}\n")).and_then(|(_, rest)| rest.split_once("```"));
    Ok(block.with_context(|| format!("{page} has no {language} block"))?.0.into())
}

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

fn prometheus_scrapes_a_loaded_daemon_and_every_dashboard_query_has_data() -> Result<()> {
    need(&["prometheus", "promtool", "curl"])?;
    let rig =
        Rig::new(&web("[[quota]]\nname = \"q\"\nsources = [\"192.0.2.2\"]\nP0 = \"10/s\""), &[])?;
    let (host, files) = (&rig.pair.server, &rig.daemon.files);
    let _server = Server::start(host, Style::Blocked, PORT, 200.0)?;
    let scraping = "scrape_configs: [{ job_name: shedder, scrape_interval: 1s, static_configs: [{ targets: ['127.0.0.1:9473'] }] }]";
    fs::write(files.path("prometheus.yml"), scraping)?;
    let mut prometheus = host.command("prometheus");
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
        "--log.level=error",
    ]);
    let _prometheus = Process::spawn(prometheus.current_dir(files.path("")))?;
    let has_data = |query: &str| {
        let answer = outcome(host.command("curl").args([
            "-s",
            "127.0.0.1:9090/api/v1/query",
            "--data-urlencode",
            &format!("query={query}"),
        ]))?
        .1;
        anyhow::Ok(answer.contains("\"value\"") && !answer.contains("NaN"))
    };
    wait_until("Prometheus has scraped", secs(30), || has_data("up == 1"))?;
    Load::new(at(false, PORT), &[(secs(3), mix(200.0, 4.0))]).run(&rig.pair.client)?;
    assert!(has_data("max_over_time(shedder_shedding[1m]) == 1")?);

    let dashboard: Value =
        serde_json::from_str(&fs::read_to_string(source("shedder-user/dist/dashboard.json"))?)?;
    let panels = dashboard["panels"].as_array().context("no panels")?;
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array()).flatten() {
        let query = target["expr"].as_str().context("no query")?;
        assert!(
            has_data(
                &query
                    .replace("$instance", ".*")
                    .replace("$service", ".*")
                    .replace("$__rate_interval", "1m")
            )?,
            "{query}"
        );
    }
    assert_eq!(host.sh("curl -sS 127.0.0.1:9473/metrics | promtool check metrics 2>&1")?, "");
    let (scraped, manual) = (rig.scrape()?, fs::read_to_string(source("docs/metrics.md"))?);
    for name in scraped.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "{name} is not documented");
    }
    Ok(())
}

fn the_alert_rules_pass_their_tests() -> Result<()> {
    need(&["promtool"])?;
    assert_has(
        &output(
            Command::new("promtool")
                .args(["test", "rules"])
                .arg(source("tests/fixtures/alerts-test.yml")),
        )?,
        &["SUCCESS"],
    );
    Ok(())
}

fn the_unit_verifies_and_is_hardened() -> Result<()> {
    need(&["systemd-analyze"])?;
    let (files, unit) =
        (Files::new("")?, fs::read_to_string(source("shedder-user/dist/shedder.service"))?);
    fs::write(
        files.path("shedder.service"),
        unit.replace("/usr/bin/shedder", &shedder().to_string_lossy()),
    )?;
    let analyze = |arguments: &[&str]| {
        outcome(Command::new("systemd-analyze").args(arguments).arg(files.path("shedder.service")))
    };
    assert_eq!(analyze(&["verify", "--man=no"])?, (Some(0), String::new()));
    let (status, report) = analyze(&["security", "--offline=true", "--threshold=30"])?;
    println!("{}", report.trim().lines().last().unwrap_or_default());
    assert_eq!(status, Some(0), "{report}");
    Ok(())
}

fn doctor_gives_fixes_and_attaches_nothing() -> Result<()> {
    let (Pair { server: host, client: _client }, files) =
        (&Pair::new()?, Files::new(&web("observe-ports = [3000]\naction = \"reset\""))?);
    let _listener = host.enter(|| server::listen(PORT))?;
    let doctor = |name| {
        outcome(
            host.command(shedder())
                .args(["doctor", "--iface", name, "--config"])
                .arg(files.path("shedder.toml")),
        )
    };
    host.sysctl("ipv4/ip_forward", "1")?;
    let (status, report) = doctor(NIC)?;
    let findings = [
        "the kernel accepts it",
        "veth has native XDP",
        "gro on",
        "fix: set `addresses`",
        "health checks would be shed",
        "nothing listens on 3000",
        "signal queue reads 0ms",
    ];
    assert_has(&report, &findings);
    assert_eq!(report.matches("\nwarn").count(), report.matches("fix: ").count());
    assert_eq!((status, wire::attached_program(host, NIC)?), (Some(0), None));
    let (status, report) = doctor("eth9")?;
    assert!(
        status == Some(1) && report.contains("FAIL  eth9: there is no such interface"),
        "{report}"
    );
    Ok(())
}

fn explain_says_what_would_happen_now() -> Result<()> {
    let rig = Rig::new(&manual(""), &[])?;
    let question = "explain --from 192.0.2.2 --port 8080 --dscp cs1";
    assert_has(&rig.daemon.run(question)?, &["DSCP CS1 makes it P3", "now: admitted"]);
    rig.daemon.keep(Tier::P2)?;
    assert_has(&rig.daemon.run(question)?, &["now: refused (drop)"]);
    Ok(())
}

/// A tmux server of our own, which ends when dropped.
struct Terminal(Files);

impl Terminal {
    fn tmux(&self, arguments: &[&str]) -> Result<String> {
        output(
            Command::new("tmux")
                .args(["-u", "-f", "/dev/null", "-S"])
                .arg(self.0.path("tmux"))
                .args(arguments),
        )
    }

    fn wait_for(&self, parts: &[&str]) -> Result<()> {
        let screen = || self.tmux(&["capture-pane", "-p"]);
        let shown = wait_until("top shows it", secs(10), || {
            screen().map(|screen| parts.iter().all(|part| screen.contains(part)))
        });
        shown.map(drop).with_context(|| format!("{parts:?} in:\n{}", screen().unwrap_or_default()))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.tmux(&["kill-server"]);
    }
}

fn top_fits_resizes_and_outlives_the_daemon() -> Result<()> {
    need(&["tmux"])?;
    let (mut rig, terminal) = (
        Rig::new(&(web("") + "[[service]]\nname = \"other\"\nports = [81]"), &[])?,
        Terminal(Files::new("")?),
    );
    let top = format!(
        "NO_COLOR=1 {} top --socket {}; echo ended with $?; sleep 20",
        shedder().display(),
        rig.daemon.files.path("control.sock").display()
    );
    terminal.tmux(&["new-session", "-d", "-x", "80", "-y", "24", &top])?;
    terminal.wait_for(&[
        "nic0 attached (native)",
        "> web",
        "memory-stall",
        "shed/s",
        "P3",
        "q quit",
    ])?;
    rig.daemon.keep(Tier::P1)?;
    wire::flood(&rig.pair.client, PORT, Tier::P3, 500.0, secs(1))?;
    terminal.wait_for(&["web: shedding, keep-tier 1", "█", "keep-tier 1: override"])?;
    terminal.tmux(&["send-keys", "Down"])?;
    terminal.wait_for(&["> other"])?;
    for (width, height) in [("20", "5"), ("150", "50"), ("80", "24")] {
        terminal.tmux(&["resize-window", "-x", width, "-y", height])?;
        terminal.wait_for(&["shedder 0", "q quit"])?;
    }
    rig.daemon.process.stop(rustix::process::Signal::KILL)?;
    terminal.wait_for(&["DOES NOT ANSWER"])?;
    rig.daemon.restart(&rig.pair.server, &[])?;
    terminal.wait_for(&["other: admitting everything"])?;
    terminal.tmux(&["send-keys", "q"])?;
    terminal.wait_for(&["ended with 0"])
}
