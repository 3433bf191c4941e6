//! Looking at a host and its daemon: `doctor`, `explain` and `top`.

use std::process::Command;

use anyhow::{Context, Result};
use lab::{
    daemon::{Daemon, Files, shedder},
    host::{NIC, Pair, output},
    secs,
    server::{self},
    wait_until, wire,
};
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, manual, need, outcome, web};

crate::tests![
    doctor_gives_fixes_and_attaches_nothing,
    explain_says_what_would_happen_now,
    top_fits_resizes_and_outlives_the_daemon,
];

fn doctor_gives_fixes_and_attaches_nothing() -> Result<()> {
    let (Pair { server: host, client }, files) =
        (&Pair::new()?, Files::new(&web("observe-ports = [3000]\naction = \"reset\""))?);
    let _listener = host.enter(|| server::listen(PORT))?;
    let doctor = |name| {
        outcome(
            host.command(shedder())
                .args(["doctor", "--iface", name, "--config"])
                .arg(files.path("shedder.toml")),
        )
    };
    let native = Daemon::start(host, &manual(""), &["--mode", "native"])?;
    assert!(!doctor(NIC)?.1.contains("gro on"));
    client.sh("ethtool -K uplink0 gro off")?;
    assert_has(&doctor(NIC)?.1, &["attached, in native mode", "gro on", "fix: use --mode auto"]);
    drop(native);
    host.sysctl("ipv4/ip_forward", "1")?;
    let (status, report) = doctor(NIC)?;
    let findings = [
        "the kernel accepts it",
        "segmentation offload, which slows bulk transfers, so expect tc mode",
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
    // Nothing listens on port 81, and the advice about that is longer than two lines.
    terminal.wait_for(&["nothing", "CAP_SYS_ADMIN"])?;
    rig.daemon.keep(Tier::P1)?;
    wire::flood(&rig.pair.client, PORT, Tier::P3, 500.0, secs(1))?;
    terminal.wait_for(&["web: shedding P3 and P2", "█", "(keep-tier 1): override"])?;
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
