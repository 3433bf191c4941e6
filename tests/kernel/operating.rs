//! From a first configuration to the morning after: `init`, `incidents`, headroom and response times.

use std::{fs, thread};

use anyhow::{Context, Result};
use lab::{
    daemon::{Files, shedder},
    host::{Pair, Process, output},
    load::mix,
    millis,
    peers::{Peer, wait_for_listener},
    secs, server,
    servers::{Kind, Running, Spec, threads::Quirk},
    source,
};
use shedder::incidents::Incident;

use crate::rig::{Rig, assert_has, need, web};

crate::tests![
    init_writes_what_check_and_doctor_accept,
    init_and_doctor_find_what_stands_behind_a_proxy,
    doctor_has_no_false_warning_for_containers_or_a_lowered_port,
    two_overloads_are_two_incidents_and_leave_headroom,
];

/// The report, and its warnings.
fn doctor(pair: &Pair, files: &Files) -> Result<(String, Vec<String>)> {
    let mut command = pair.server.command(shedder());
    command
        .arg("doctor")
        .arg("--config")
        .arg(files.path("shedder.toml"))
        .arg("--socket")
        .arg(files.path("none"));
    let report = output(&mut command)?;
    let warnings = report.lines().filter(|line| line.starts_with("warn"));
    let warnings = warnings.map(String::from).collect();
    Ok((report, warnings))
}

fn init_writes_what_check_and_doctor_accept() -> Result<()> {
    need(&["nginx", "sshd", "pg_lsclusters"])?;
    let (pair, files) = (Pair::new()?, Files::new("")?);
    let _postgres = Running::start(Spec::of(Kind::Postgres), &pair)?;
    let _nginx = Peer::nginx(
        &pair.server,
        80,
        "server { listen 80; listen [::]:443; listen 127.0.0.1:81; }",
    )?;
    let sshd = "mount -t tmpfs tmpfs /run; mkdir /run/sshd; ssh-keygen -qt ed25519 -N '' -f key
        exec $(command -v sshd) -Deq -f /dev/null -h $PWD/key -p 22 -p 2222";
    let _sshd = Process::spawn(
        pair.server
            .command("unshare")
            .args(["--mount", "sh", "-ec", sshd])
            .current_dir(files.path("")),
    )?;
    wait_for_listener(&pair.server, 2222)?;
    for forwards in ["0", "1"] {
        pair.server.sysctl("ipv4/ip_forward", forwards)?;
        let text = output(pair.server.command(shedder()).arg("init"))?;
        assert_has(
            &text,
            &["[\"nic0\"]", "Port 22 is left", "Port 2222 is left", "Port 81 is left"],
        );
        files.configure(&text)?;
        let config = shedder::config::Source::default().parse(&text)?;
        let found: Vec<_> = config
            .services
            .iter()
            .map(|it| (&*it.name, shedder::text::list(&it.ports), it.dry_run))
            .collect();
        assert_eq!(
            found,
            [("nginx", "80/tcp, 443/tcp".into(), true), ("postgres", "8080/tcp".into(), true)]
        );
        output(pair.server.command(shedder()).arg("check").arg(files.path("shedder.toml")))?;
        // Only the operator knows who checks health.
        files.configure(&text.replace("exempt = []", "exempt = ['192.0.2.9']"))?;
        assert_eq!(doctor(&pair, &files)?.1, [""; 0]);
    }
    Ok(())
}

fn init_and_doctor_find_what_stands_behind_a_proxy() -> Result<()> {
    need(&["nginx", "php", "python3"])?;
    let (pair, files) = (Pair::new()?, Files::new("")?);
    let _php = Running::start(Spec::of(Kind::Php), &pair)?;
    let script = source("tests/fixtures/sites/backend.py");
    let _python = Peer::start(&pair.server, 9000, "", "python3", &[&script.to_string_lossy()])?;
    let text = output(pair.server.command(shedder()).arg("init"))?;
    assert_has(&text, &["observe-ports = [9000]\n", "observe-sockets = [", "php.sock\"]"]);
    let (start, route) = text.split_at(text.find("# decide").expect("a commented route"));
    let config = shedder::config::Source::default()
        .parse(&(start.to_owned() + &route.replacen("# ", "", 4)))?;
    assert_eq!(config.services[0].decide.as_ref().map(|it| it.routes.len()), Some(1));

    let advises = |text: &str| {
        files.configure(text)?;
        anyhow::Ok(
            doctor(&pair, &files)?.0.contains("add `observe-ports = [9000]` and `observe-sockets"),
        )
    };
    assert!(!advises(&text)? && advises(&text.replace("\nobserve-", "\n# observe-"))?);
    Ok(())
}

fn doctor_has_no_false_warning_for_containers_or_a_lowered_port() -> Result<()> {
    let (pair, example) =
        (Pair::new()?, fs::read_to_string(source("shedder-user/dist/examples/containers.toml"))?);
    pair.server.sysctl("ipv4/ip_forward", "1")?;
    assert_eq!(doctor(&pair, &Files::new(&example)?)?.1, [""; 0]);
    pair.server.sysctl("ipv4/ip_forward", "0")?;
    let _listener = pair.server.enter(|| server::listen(81))?;
    let lowered = "[[service]]\nname = 'web'\nports = ['81=P0']\naction = 'reset'\nrule = [{ sources = ['10.0.7.0/24'], tier = 3 }]";
    let (report, warnings) = doctor(&pair, &Files::new(lowered)?)?;
    assert_has(&report, &["a P0 port, but not from a source that a rule lowers, like 10.0.7.0/24"]);
    assert_eq!(warnings, [""; 0]);
    Ok(())
}

fn two_overloads_are_two_incidents_and_leave_headroom() -> Result<()> {
    let (rig, spec) =
        (Rig::new(&web("action = 'reset'"), &[])?, Spec::of(Kind::Threads(Quirk::None)));
    let _server = Running::start(spec, &rig.pair)?;
    let (half, spike) = (mix(200.0, 0.6).map(|rate| rate / 1.2), (secs(5), mix(200.0, 4.0)));
    assert_eq!(rig.daemon.service()?.headroom, None);
    // The gap is a few seconds more than what joins two episodes.
    let load = spec.load(&[(secs(3), half), spike, (secs(15), half), spike]);
    let start =
        (std::time::Instant::now() + millis(200), std::time::SystemTime::now() + millis(200));
    let (records, (calm, log, page)) = thread::scope(|scope| {
        let client = scope.spawn(|| load.run_beside(None, &rig.pair.client, Some(start.0)));
        thread::sleep(millis(22_500));
        let seen = (rig.daemon.service()?, rig.daemon.log(), rig.scrape()?);
        anyhow::Ok((client.join().expect("no panic")?.0, seen))
    })?;
    let told: Vec<_> = log
        .lines()
        .filter(|line| !line.contains("protecting") && line.contains("service web"))
        .collect();
    assert!(told.len() <= 4, "{log}");
    assert_has(&told.concat(), &["web: shedding ", "admitting everything again; shed for"]);
    let headroom = calm.headroom.with_context(|| format!("no headroom\n{log}"))?;
    print!("headroom {headroom:.2} ");
    assert!((0.3..0.7).contains(&headroom), "{headroom}");
    assert!(
        calm.load.is_some_and(|it| (0.3..0.8).contains(&it)) && !calm.load_is_bound,
        "{calm:?}"
    );
    assert_has(&calm.summary, &["No overload", "% of its capacity"]);
    assert_has(
        &page,
        &[
            "shedder_load{service=\"web\"} 0.",
            "shedder_headroom{service=\"web\"} 0.",
            "shedder_response_seconds_bucket{",
        ],
    );
    assert!(
        calm.responses()[0].0.counts[6..].iter().sum::<f64>() > 100.0,
        "a request takes over 50 ms"
    );

    let incidents: Vec<Incident> = serde_json::from_str(&rig.daemon.run("incidents --json")?)?;
    assert_eq!(incidents.len(), 2, "{incidents:?}");
    for (incident, during) in incidents.iter().zip([secs(3)..secs(15), secs(23)..secs(30)]) {
        let within = || records.0.iter().filter(|record| during.contains(&record.at));
        let refused = within().filter(|record| record.connected_after.is_none()).count() as f64;
        let began =
            humantime::parse_rfc3339(&incident.start)?.duration_since(start.1)?.as_secs_f64();
        let is_served = |it: &&lab::load::Record| {
            it.connected_after.is_some()
                && (began..began + incident.seconds).contains(&it.at.as_secs_f64())
        };
        let served = within().filter(is_served).count() as f64;
        let counted = incident
            .tiers
            .iter()
            .fold([0.0; 2], |sum, it| [sum[0] + it.served as f64, sum[1] + it.refused as f64]);
        print!("{counted:?} of [{served}, {refused}] ");
        assert!(
            (counted[0] / served - 1.0).abs() < 0.02 && (counted[1] / refused - 1.0).abs() < 0.02,
            "{incident:?}"
        );
    }
    assert_has(
        &rig.daemon.run("incidents")?,
        &["web, ", "connections/s were offered to a capacity of"],
    );
    assert_has(&rig.daemon.run("status")?, &["headroom ", "p50 response: P0 ≤"]);
    Ok(())
}
