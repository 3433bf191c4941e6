//! Incidents: their counts, the directory that keeps them, and their page.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    process::Command,
    thread,
};

use anyhow::Result;
use lab::{
    daemon::{Files, shedder},
    host::{Pair, output},
    load::{Connections, Load, Records},
    millis, secs,
    server::{Server, Style},
    source, wait_until,
};
use rustix::process::{Signal, kill_process};
use serde_json::Value;
use shedder::incidents::{Incident, KEPT, MOST_BYTES, Point, Refusals, Store};
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, at, manual, need, outcome, web};

crate::tests![
    counts_are_the_clients_own_for_connections_and_requests,
    counts_are_the_proxys_own_with_decide,
    they_outlast_a_restart_a_kill_and_damaged_files,
    a_full_or_frozen_disk_costs_only_its_records,
    ten_thousand_of_the_largest_stay_within_the_stated_size,
    version_1_opens_whole_and_its_names_stay_text,
];

const STORED: &str = "tests/fixtures/state-1";

fn listed(rig: &Rig) -> Result<Vec<Incident>> {
    Ok(serde_json::from_str(&rig.daemon.run("incidents --json")?)?)
}

/// With no daemon.
fn from_disk(directory: impl Into<PathBuf>, arguments: &[&str]) -> Result<(Option<i32>, String)> {
    outcome(
        Command::new(shedder())
            .args(["incidents", "--state-dir"])
            .arg(directory.into())
            .args(arguments),
    )
}

#[track_caller]
fn assert_near(what: &str, counted: u64, by_client: usize) {
    print!("{what} {counted}/{by_client} ");
    assert!(by_client > 0 && counted.abs_diff(by_client as u64) * 50 <= by_client as u64, "{what}");
}

/// Sheds P3 under `work`, and returns the incident.
fn under_override<T>(rig: &Rig, work: impl FnOnce() -> Result<T>) -> Result<(T, Incident)> {
    rig.daemon.keep(Tier::P2)?;
    wait_until("it has begun", secs(10), || Ok(!listed(rig)?.is_empty()))?;
    let done = work()?;
    thread::sleep(millis(300));
    Ok((done, listed(rig)?.remove(0)))
}

fn counts_are_the_clients_own_for_connections_and_requests() -> Result<()> {
    for (keys, connections) in [
        ("", Connections::OnePerRequest),
        ("shed = 'auto'", Connections::KeptAlive),
        ("shed = 'requests'", Connections::KeptAlive),
    ] {
        let rig = Rig::new(
            &web(&format!("action = 'http-503'\n{keys}")).replace("[8080]", "[8080, 8081]"),
            &[],
        )?;
        let (_server, _stalled) =
            (Server::start(&rig.pair.server, Style::Eager, PORT, 5000.0)?, rig.listen(8081)?);
        let load =
            |port, rates| Load { connections, ..Load::new(at(false, port), &[(secs(1), rates)]) };
        let ([answered, ignored], incident) = under_override(&rig, || {
            let answered =
                Load { deadline: secs(10), ..load(PORT, [300.0; 4]) }.run(&rig.pair.client)?;
            Ok([answered, load(8081, [60.0, 0.0, 0.0, 0.0]).run(&rig.pair.client)?])
        })?;
        let [good, lost] = [&answered, &ignored].map(|it: &Records| it.by_tier(secs(0)..secs(1)));
        for (tier, (good, lost)) in incident.tiers.iter().zip(good.iter().zip(lost)).take(3) {
            assert_near("served", tier.served, good.served + lost.offered);
            assert_eq!((tier.refused, tier.asked), (0, tier.served));
        }
        assert_near("refused", incident.tiers[3].refused, good[3].offered - good[3].served);
        assert_near("unanswered", incident.tiers[0].unanswered.unwrap_or(0), lost[0].offered);
        assert_eq!(incident.sources[0].name, "192.0.2.2");
        assert_has(
            &rig.daemon.run("status")?,
            &["p99 response: P0 unanswered", "An override is shedding P3,"],
        );
        assert_has(
            &rig.daemon.run("incidents 1")?,
            &["were never answered", "P3  │", "█", "192.0.2.2"],
        );
    }
    Ok(())
}

fn counts_are_the_proxys_own_with_decide() -> Result<()> {
    let keys = format!(
        "action = 'reset'\nobserve-ports = [9000]\ndecide.port = 9474\n{}",
        lab::proxies::ROUTES
    );
    let rig = Rig::new(&web(&keys), &[])?;
    let _listeners = (rig.listen(PORT)?, rig.listen(9000)?);
    let send = |port: u16, path: &str| {
        let mut stream = rig.pair.server.enter(|| TcpStream::connect(("127.0.0.1", port)))?;
        stream.write_all(
            format!("GET {path} HTTP/1.1\r\nHost: shop\r\nConnection: close\r\n\r\n").as_bytes(),
        )?;
        anyhow::Ok(stream)
    };
    let ((), incident) = under_override(&rig, || {
        let mut handed_on = Vec::new();
        for path in ["/checkout", "/search", "/search"].repeat(30) {
            let mut answer = String::new();
            send(9474, path)?.read_to_string(&mut answer)?;
            handed_on.extend(answer.contains("200 OK").then(|| send(9000, path)).transpose()?);
        }
        assert!((0..29).all(|_| rig.connect(Tier::P3).is_err()), "its mark is shed");
        thread::sleep(millis(200));
        Ok(())
    })?;
    let counts = (incident.tiers[0].served, incident.tiers[3].refused, incident.unanswered);
    assert_eq!(counts, (30, 60 + 29, 30));
    assert!(
        matches!(&incident.routes[..], [Refusals { name, refused: 60 }] if name.contains("/search"))
    );
    Ok(())
}

fn they_outlast_a_restart_a_kill_and_damaged_files() -> Result<()> {
    let files = Files::new("")?;
    let state = files.path("state");
    let flags = ["--state-dir", &*state.to_string_lossy()].map(str::to_owned);
    let flags = flags.each_ref().map(String::as_str);
    let mut rig = Rig::new(&web("action = 'reset'"), &flags)?;
    let _server = Server::start(&rig.pair.server, Style::Blocked, PORT, 200.0)?;
    let phases = [(secs(1), lab::load::mix(200.0, 0.6)), (secs(3), lab::load::mix(200.0, 4.0))];
    Load::new(at(false, PORT), &phases).run(&rig.pair.client)?;
    let before = listed(&rig)?.remove(0);
    let rival = Files::new(&manual(""))?;
    assert_has(
        &outcome(
            rival.run(rig.pair.server.command(shedder()), &flags)?.args(["--metrics", "off"]),
        )?
        .1,
        &["a running daemon is using"],
    );
    rig.daemon.process.stop(Signal::TERM)?;
    assert_has(&from_disk(&state, &["1"])?.1, &["Incident 1: web", "It began because"]);
    let mode = |path| state.join(path).metadata().map(|it| it.mode() & 0o777);
    assert_eq!([mode("")?, mode("incidents")?, mode("incidents/1.json")?], [0o700, 0o700, 0o600]);

    rig.daemon.restart(&rig.pair.server, &flags)?;
    let after = listed(&rig)?.remove(0);
    assert!(
        after.start == before.start && after.tiers[3].refused >= before.tiers[3].refused.max(1)
    );
    let capacity = rig.daemon.service()?.measured_capacity;
    assert!(capacity.is_some_and(|it| (100.0..300.0).contains(&it)), "{capacity:?}");
    rig.daemon.keep(Tier::P1)?;
    wait_until("it is stored", secs(10), || Ok(state.join("incidents/2.json").exists()))?;
    rig.daemon.process.stop(Signal::KILL)?;

    let whole = fs::read_to_string(state.join("incidents/1.json"))?;
    let (torn, newer) =
        (&whole[..whole.len() / 2], whole.replace("\"version\":1", "\"version\":2"));
    for (name, text) in [
        ("incidents/draft", torn),
        ("incidents/3.json", torn),
        ("incidents/4.json", &newer),
        ("capacity.json", "\0"),
    ] {
        fs::write(state.join(name), text)?;
    }
    let (status, text) = from_disk(&state, &[])?;
    assert_eq!(status, Some(0));
    assert_has(
        &text,
        &["Incident 2: ", "or more", "3.json: it is damaged", "4.json: its format is version 2"],
    );
    rig.daemon.restart(&rig.pair.server, &flags)?;
    rig.daemon.keep(Tier::P1)?;
    wait_until("the next is stored", secs(10), || Ok(state.join("incidents/5.json").exists()))?;
    let all: Vec<_> = listed(&rig)?.iter().map(|it| (it.number, it.ongoing)).collect();
    assert_eq!(all, [(1, false), (2, false), (5, true)]);
    assert_eq!(outcome(&mut rig.daemon.command("incidents 9"))?.0, Some(2));
    Ok(())
}

/// A small file system of our own.
struct Disk(Files);

impl Disk {
    fn new() -> Result<Self> {
        let disk = Self(Files::new("")?);
        disk.sh(
            "truncate -s 16M image; mkfs.ext4 -q -m 0 image; mkdir disk; mount -o loop image disk",
        )?;
        Ok(disk)
    }

    fn sh(&self, script: &str) -> Result<String> {
        output(Command::new("sh").args(["-ec", script]).current_dir(self.0.path("")))
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = self
            .sh("mountpoint -q disk; fsfreeze --unfreeze disk 2>&1 || true; umount --lazy disk");
    }
}

fn a_full_or_frozen_disk_costs_only_its_records() -> Result<()> {
    need(&["mkfs.ext4", "fsfreeze"])?;
    let mut rig = Rig::new(&manual(""), &[])?;
    // Dropped first, since a daemon cannot die while it waits for a frozen disk.
    let disk = Disk::new()?;
    let state = disk.0.path("disk/state");
    let flags = ["--state-dir", &state.to_string_lossy()].map(str::to_owned);
    let flags = flags.each_ref().map(String::as_str);
    let _listener = rig.listen(PORT)?;
    let warns =
        |rig: &Rig| anyhow::Ok(rig.daemon.status()?.warnings.concat().contains("No space left"));
    disk.sh("dd if=/dev/zero of=disk/filler bs=1k 2>&1 || true")?;
    rig.daemon.process.stop(Signal::TERM)?;
    rig.daemon.restart(&rig.pair.server, &flags)?;
    rig.daemon.keep(Tier::P1)?;
    wait_until("it warns", secs(10), || warns(&rig))?;
    assert_eq!(rig.tiers_connecting(), 2);
    disk.sh("rm disk/filler")?;
    wait_until("it is stored", secs(20), || {
        Ok(state.join("incidents/1.json").exists() && !warns(&rig)?)
    })?;

    disk.sh("fsfreeze --freeze disk")?;
    let is_waiting = || {
        let threads = disk.sh(&format!("cat /proc/{}/task/*/stat", rig.daemon.process.0.id()))?;
        Ok(threads.contains("(archive) D"))
    };
    wait_until("a write waits", secs(20), is_waiting)?;
    // Past a lease, so it has been renewed.
    thread::sleep(millis(2200));
    assert_eq!(rig.tiers_connecting(), 2);
    let ticks = rig.daemon.status()?.ticks;
    wait_until("it ticks on", secs(10), || Ok(rig.daemon.status()?.ticks > ticks + 5))?;
    assert!(listed(&rig)?[0].ongoing);
    kill_process(rustix::process::Pid::from_child(&rig.daemon.process.0), Signal::KILL)?;
    disk.sh("fsfreeze --unfreeze disk")?;
    rig.daemon.process.0.wait()?;
    assert_has(&from_disk(&state, &["1"])?.1, &["Incident 1: web", "or more"]);
    Ok(())
}

fn ten_thousand_of_the_largest_stay_within_the_stated_size() -> Result<()> {
    let directory = tempfile::tempdir_in("/dev/shm")?;
    let (store, small) = (Store::at(directory.path()), Store::at(&source(STORED)).incident(1)?);
    let (counts, refused) = ([99_999_999_999; 4], u64::MAX);
    let point = Point {
        from: 1234567.9,
        until: 1234567.9,
        served: counts,
        refused: counts,
        unanswered: counts,
        response_seconds: [Some(0.012_345_678); 4],
    };
    let names = |name: String| vec![Refusals { name, refused }; 10];
    let mut largest = Incident {
        service: "\"".repeat(320),
        timeline: vec![point; shedder::engine::MOST_MARKS],
        routes: names("\u{1}".repeat(200)),
        sources: names("f".repeat(39)),
        ..small.clone()
    };
    let (_claim, mut small) = (store.claim()?, Incident { timeline: Vec::new(), ..small });
    for number in 1..=10_000 {
        // Only the last ones' size can show.
        let incident = if number > 9800 { &mut largest } else { &mut small };
        incident.number = number;
        store.save_incident(incident).and_then(|()| store.prune())?;
    }
    let files = fs::read_dir(directory.path().join("incidents"))?;
    let sizes: Vec<_> =
        files.map(|it| Ok(it?.metadata()?.len() as usize)).collect::<Result<_>>()?;
    print!("{} bytes ", sizes.iter().sum::<usize>());
    assert!(sizes.len() == KEPT && sizes.iter().sum::<usize>() <= KEPT * MOST_BYTES);
    assert_eq!(store.incident(10_000)?, largest);
    let old = fs::File::open(directory.path().join("incidents/9901.json"))?;
    old.set_modified(std::time::SystemTime::now() - secs(91 * 86_400))?;
    store.prune()?;
    assert_eq!(store.numbers()?, (9902..=10_000).collect::<Vec<_>>());
    Ok(())
}

fn version_1_opens_whole_and_its_names_stay_text() -> Result<()> {
    need(&["chromium"])?;
    let stored = fs::read_to_string(source(STORED).join("incidents/1.json"))?;
    let shown: Value = serde_json::from_str(&from_disk(source(STORED), &["1", "--json"])?.1)?;
    let record = serde_json::from_str::<Value>(&stored)?["record"].take();
    record
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| assert_eq!(&shown[key], value, "{key}"));
    assert_eq!(Store::at(&source(STORED)).capacities()?.len(), 1);

    let (pair, files) = (Pair::new()?, Files::new("")?);
    let listener = pair.server.enter(|| lab::server::listen(PORT))?;
    listener.set_nonblocking(true)?;
    let name = "</td><img src=http://192.0.2.1:8080/><script>console.error(1)</script>\u{1b}[2J";
    let store = Store::at(files.0.path());
    let _claim = store.claim()?;
    store.save_incident(&Incident {
        service: name.into(),
        routes: vec![Refusals { name: name.into(), refused: 1 }],
        ..serde_json::from_value(record)?
    })?;
    assert!(!from_disk(files.path(""), &["1"])?.1.contains('\u{1b}'));
    let page = files.path("page.html").to_string_lossy().into_owned();
    assert_eq!(from_disk(files.path(""), &["--html", &page])?, (Some(0), String::new()));
    let mut chromium = pair.client.command("chromium");
    // The test runs as root, where Chromium has no sandbox.
    chromium.args("--headless --no-sandbox --disable-gpu --disable-background-networking --disable-component-update --no-first-run --enable-logging=stderr --dump-dom".split(' '));
    chromium
        .arg(format!("--user-data-dir={}", files.path("profile").display()))
        .env("HOME", files.path(""));
    let (status, seen) = outcome(chromium.arg(format!("file://{page}")))?;
    assert_has(
        &seen,
        &["&lt;img src=", "<path class=\"P0\"", "<path class=\"P3\"", "a second: refused"],
    );
    assert!(
        status == Some(0) && !["<img", "<script", "CONSOLE"].iter().any(|it| seen.contains(it)),
        "{seen}"
    );
    assert!(listener.accept().is_err(), "it made a request");
    Ok(())
}
