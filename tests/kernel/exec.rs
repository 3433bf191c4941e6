//! Marking at the origin with `shedder exec`.

use std::{
    io::Read,
    net::UdpSocket,
    os::unix::process::ExitStatusExt,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use lab::{
    daemon::shedder,
    host::{Host, Process, output},
    secs,
    server::{Server, Style},
};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, at, manual, need, outcome};

crate::tests![
    curl_under_exec_is_shed,
    no_socket_option_or_nested_exec_raises_the_mark,
    exec_passes_on_status_signals_and_the_invoking_user,
    ignored_signals_interrupts_and_a_kill_are_as_without_exec,
];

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

fn ignored_signals_interrupts_and_a_kill_are_as_without_exec() -> Result<()> {
    let host = Host::new()?;
    let mut immune = host.command("nohup");
    immune.arg(shedder()).args([
        "exec",
        "--tier",
        "P3",
        "--",
        "sh",
        "-c",
        "kill -HUP $PPID $$; sleep 0.2; echo alive",
    ]);
    assert_eq!(output(&mut immune)?, "alive\n");
    let mut interrupted = exec(&host, "P3");
    interrupted.args(["env", "--default-signal=INT", "sh", "-c", "kill -INT $$"]);
    assert_eq!(interrupted.status()?.signal(), Some(libc::SIGINT));

    let script = "(echo ready; sleep 10; echo unmarked) & wait";
    let mut killed =
        Process::spawn(exec(&host, "P3").args(["sh", "-c", script]).stdout(Stdio::piped()))?;
    let (mut out, mut rest) = (killed.0.stdout.take().context("no pipe")?, String::new());
    out.read_exact(&mut [0; 6])?;
    killed.stop(Signal::KILL)?;
    out.read_to_string(&mut rest)?;
    assert_eq!(rest, "");
    Ok(())
}
