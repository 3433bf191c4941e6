//! What the daemon may do, and what clients, logs and names cannot do to it.

use std::{
    io::{Read, Write},
    net::TcpStream,
    os::unix::{
        fs::{PermissionsExt, chown},
        net::UnixStream,
    },
};

use anyhow::Result;
use lab::{
    daemon::{Daemon, Files, shedder},
    host::{NIC, Pair},
    secs, wait_until,
    wire::{self, attached_program},
};
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, manual, need, outcome, web};

crate::tests![
    it_runs_unprivileged_with_three_capabilities_and_names_a_missing_one,
    stalled_and_oversized_clients_lock_nobody_out,
    debug_lines_are_sampled_and_a_stuck_log_stalls_nothing,
    names_stay_text_in_metrics
];

fn it_runs_unprivileged_with_three_capabilities_and_names_a_missing_one() -> Result<()> {
    need(&["setpriv"])?;
    const NOBODY: u32 = 65534;
    let pair = Pair::new()?;
    let command = |files: &Files, capabilities: &[&str]| {
        // The build directory may be closed to other users.
        std::fs::copy(shedder(), files.path("shedder"))?;
        chown(files.path(""), Some(NOBODY), Some(NOBODY))?;
        let set: String = capabilities.iter().map(|name| format!(",+{name}")).collect();
        let mut command = pair.server.command("setpriv");
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=KILL"]);
        command
            .args([format!("--inh-caps=-all{set}"), format!("--ambient-caps=-all{set}")])
            .arg(files.path("shedder"));
        files.run(command, &[])
    };
    let keys = "inherit = true
        signals.app.own = { limit = 9, scrape = 'http://localhost:9473/metrics', metric = 'shedder_paused' }";
    let (needed, files) = (["bpf", "net_admin", "perfmon"], Files::new(&web(keys))?);
    for missing in needed {
        let (status, text) = outcome(&mut command(
            &files,
            &needed.into_iter().filter(|name| *name != missing).collect::<Vec<_>>(),
        )?)?;
        assert_has(&text, &[&format!("needs CAP_{},", missing.to_uppercase()), "sudo"]);
        assert_eq!((status, attached_program(&pair.server, NIC)?), (Some(1), None));
    }
    let rig = Rig { daemon: Daemon::launch(&mut command(&files, &needed)?, files)?, pair };
    let _listener = rig.listen(PORT)?;
    rig.daemon.run("reload")?;
    rig.daemon.keep(Tier::P1)?;
    assert_eq!(rig.tiers_connecting(), 2);
    rig.daemon.wait_until("every signal is known", secs(5), |service| {
        service.signals.iter().all(|signal| signal.value.is_some())
    })?;
    assert_eq!(
        rig.daemon.files.path("control.sock").metadata()?.permissions().mode() & 0o777,
        0o600
    );

    // Root keeps CAP_DAC_READ_SEARCH, CAP_NET_ADMIN, CAP_SYS_PTRACE and CAP_BPF, in every thread.
    let as_root = Rig::new(&web(""), &[])?;
    for task in std::fs::read_dir(format!("/proc/{}/task", as_root.daemon.process.0.id()))? {
        assert_has(
            &std::fs::read_to_string(task?.path().join("status"))?,
            &["CapPrm:\t0000008000081004", "NoNewPrivs:\t1"],
        );
    }
    Ok(())
}

fn stalled_and_oversized_clients_lock_nobody_out() -> Result<()> {
    let rig = Rig::new(&manual(""), &[])?;
    let (socket, before) =
        (rig.daemon.files.path("control.sock"), rig.daemon.process.descriptors()?.len());
    let stall = |_| {
        anyhow::Ok((
            UnixStream::connect(&socket)?,
            rig.pair.server.enter(|| TcpStream::connect("127.0.0.1:9473"))?,
        ))
    };
    let mut stalled: Vec<_> = (0..100).map(stall).collect::<Result<_>>()?;
    assert_has(&rig.scrape()?, &["200 OK"]);
    rig.daemon.status()?;
    assert!(rig.daemon.process.descriptors()?.len() <= before + 2 * 32 + 4);

    let (mut greedy, mut answer) = (UnixStream::connect(&socket)?, [0; 80]);
    // The daemon stops reading at its limit.
    let _ = greedy.write_all(&vec![b' '; 1 << 20]);
    let len = greedy.read(&mut answer)?;
    assert_has(&String::from_utf8_lossy(&answer[..len]), &["64 KiB"]);

    let newest = &mut stalled[99].1;
    newest.set_read_timeout(Some(secs(10)))?;
    assert_eq!(newest.read(&mut [0])?, 0, "a silent metrics client is closed in time");
    Ok(())
}

fn debug_lines_are_sampled_and_a_stuck_log_stalls_nothing() -> Result<()> {
    let rig = Rig::new(&manual(""), &["--log-level", "debug"])?;
    rig.daemon.keep(Tier::P0)?;
    let start = std::time::Instant::now();
    wire::flood(&rig.pair.client, PORT, Tier::P3, 5000.0, secs(1))?;
    let lines = rig.daemon.log().matches("refused P2 from 198.51.100.").count();
    assert!(
        (1..=2 + start.elapsed().as_millis() as usize / 100).contains(&lines),
        "{}",
        rig.daemon.log()
    );

    let (pair, files, (_unread, pipe)) = (Pair::new()?, Files::new(&manual(""))?, std::io::pipe()?);
    let notified = std::os::unix::net::UnixDatagram::bind(files.path("notify"))?;
    let mut command = files.run(pair.server.command("sh"), &[])?;
    let arguments: Vec<_> = command.get_args().map(ToOwned::to_owned).collect();
    command = pair.server.command("sh");
    command
        .args(["-c", "WATCHDOG_PID=$$ exec \"$@\"", "sh"])
        .arg(shedder())
        .args(arguments)
        .stderr(pipe);
    command.env("NOTIFY_SOCKET", files.path("notify")).env("WATCHDOG_USEC", "2000000");
    let mut rig = Rig { daemon: Daemon::launch(&mut command, files)?, pair };
    let _listener = rig.listen(PORT)?;
    notified.set_read_timeout(Some(secs(5)))?;
    for expected in ["READY=1", "WATCHDOG=1"] {
        let mut message = [0; 32];
        let len = notified.recv(&mut message)?;
        assert_has(&String::from_utf8_lossy(&message[..len]), &[expected]);
    }
    drop(notified);
    wait_until("lines are dropped", secs(30), || {
        (0..500).try_for_each(|_| rig.daemon.keep(Tier::P1))?;
        Ok(rig.daemon.status()?.dropped_log_lines > 0)
    })?;
    assert_eq!(rig.tiers_connecting(), 2);
    assert!(rig.daemon.process.stop(rustix::process::Signal::TERM)?.success());
    Ok(())
}

fn names_stay_text_in_metrics() -> Result<()> {
    let rig = Rig::new("[[service]]\nname = 'a\"} 1 \\n{é'\nports = [80]", &[])?;
    assert_has(&rig.scrape()?, &["shedder_keep_tier{service=\"a\\\"} 1 \\\\n{é\"} 3\n"]);
    Ok(())
}
