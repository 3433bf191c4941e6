//! Attaching, failing to, and what the daemon may and may not do once it has.

use std::{
    io::{Read, Write},
    net::TcpStream,
    os::unix::{
        fs::{PermissionsExt, chown},
        net::UnixStream,
    },
};

use anyhow::{Context, Result};
use lab::{
    daemon::{Daemon, Files, shedder},
    host::{Host, NIC, Pair},
    secs, server, wait_until,
    wire::{self, attached_program},
};
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, at, manual, need, outcome, tiers_connecting, web};

crate::tests![
    failures_to_start_name_cause_and_fix_and_attach_nothing,
    another_program_is_named_and_never_replaced,
    run_with_no_port_suggests_a_command,
    auto_falls_back_to_generic_and_native_says_why_not,
    several_interfaces_are_protected_and_can_change_on_reload,
    it_runs_unprivileged_with_three_capabilities_and_names_a_missing_one,
    stalled_and_oversized_clients_lock_nobody_out,
    debug_lines_are_sampled_and_a_stuck_log_stalls_nothing,
    names_stay_text_in_metrics,
];

pub const VIRTIO_TESTS: &[crate::Test] =
    &[("attaching::virtio_sheds_and_resets_in_native_mode", virtio)];

fn fails(host: &Host, config: &str, flags: &[&str], status: i32, parts: &[&str]) -> Result<()> {
    let files = Files::new(config)?;
    let (got, text) = outcome(&mut files.run(host.command(shedder()), flags)?)?;
    assert_has(&text, parts);
    assert_eq!(got, Some(status), "{text}");
    Ok(())
}

fn with_interfaces(names: &str) -> String {
    format!("interfaces = [{names}]\n{}", manual(""))
}

fn failures_to_start_name_cause_and_fix_and_attach_nothing() -> Result<()> {
    let Pair { server, client: _client } = &Pair::new()?;
    server.sh("ip tuntap add tun0 mode tun")?;
    fails(server, &manual("dry_run = true"), &[], 2, &["line 6", "dry_run", "dry-run"])?;
    fails(server, &with_interfaces("\"nic0\", \"eth9\""), &[], 1, &["no interface eth9", "nic0"])?;
    fails(server, &with_interfaces("\"nic0\", \"tun0\""), &[], 1, &["tun0", "no Ethernet header"])?;
    fails(
        server,
        &manual(""),
        &["--pin", "/tmp/not-bpffs"],
        1,
        &["not on a BPF file system", "mount -t bpf"],
    )?;
    let _taken = server.enter(|| server::listen(9473))?;
    fails(server, &manual(""), &[], 1, &["127.0.0.1:9473", "--metrics"])?;
    assert_eq!(attached_program(server, NIC)?, None);
    Ok(())
}

fn another_program_is_named_and_never_replaced() -> Result<()> {
    use aya::programs::{Xdp, XdpMode};
    let Pair { server, client: _client } = &Pair::new()?;
    for mode in [XdpMode::Driver, XdpMode::Skb] {
        let mut helpers = aya::Ebpf::load(shedder::datapath::FLOOR)?;
        let other: &mut Xdp = helpers.program_mut("floor").context("no program")?.try_into()?;
        other.load()?;
        server.enter(|| other.attach(NIC, mode))?;
        fails(
            server,
            &manual(""),
            &[],
            1,
            &["already has the XDP program floor", "never replaces"],
        )?;
        assert_eq!(attached_program(server, NIC)?, Some(other.info()?.id()));
    }
    let _first = Daemon::start(server, &manual(""), &[])?;
    fails(
        server,
        &manual(""),
        &["--metrics", "off"],
        1,
        &["XDP program shedder", "stop the other daemon"],
    )
}

fn run_with_no_port_suggests_a_command() -> Result<()> {
    if std::fs::exists(shedder::config::DEFAULT_PATH)? {
        return Err(crate::rig::Skip("this machine has a configuration of its own".into()).into());
    }
    let Pair { server, client: _client } = &Pair::new()?;
    let _listeners = [22, 5432].map(|port| server.enter(|| server::listen(port)));
    let (status, text) = outcome(server.command(shedder()).arg("run"))?;
    assert_has(&text, &["22, 5432", "shedder run --iface nic0 --port 5432 --dry-run"]);
    assert_eq!(status, Some(2));
    Ok(())
}

fn auto_falls_back_to_generic_and_native_says_why_not() -> Result<()> {
    let Pair { client, server } = &Pair::new()?;
    let _listener = server.enter(|| server::listen(PORT))?;
    let set_mtu = |mtu: u32| {
        client
            .sh(&format!("ip link set uplink0 mtu {mtu}"))
            .and(server.sh(&format!("ip link set {NIC} mtu {mtu}")))
    };
    set_mtu(9000)?;
    drop(Daemon::start(server, &manual(""), &["--mode", "native"])?);

    server.sh(&format!("ip link add br0 address 02:00:00:00:00:02 type bridge; ip link set {NIC} master br0; ip link set br0 up"))?;
    server.sh(&format!("ip address flush dev {NIC}; ip address add 192.0.2.1/24 dev br0"))?;
    fails(
        server,
        &with_interfaces("\"br0\""),
        &["--mode", "native"],
        1,
        &["a bridge device has no native XDP", "--mode auto"],
    )?;
    let daemon = Daemon::start(server, &with_interfaces("\"br0\""), &["--action", "http-503"])?;
    assert_eq!(daemon.status()?.interfaces[0].mode.as_deref(), Some("generic"));
    assert_has(&daemon.log(), &["generic mode"]);
    daemon.keep(Tier::P0)?;
    let (mut stream, mut response) =
        (wire::connect(client, at(false, PORT), None, None)?, String::new());
    stream.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
    stream.read_to_string(&mut response)?;
    assert_has(&response, &["503 Service Unavailable"]);
    Ok(())
}

fn several_interfaces_are_protected_and_can_change_on_reload() -> Result<()> {
    let (Pair { client, server }, far) = (&Pair::new()?, Host::new()?);
    far.join("uplink1", server, "nic1", "203.0.113")?;
    let _listener = server.enter(|| server::listen(PORT))?;
    let daemon = Daemon::start(
        server,
        &with_interfaces("\"nic0\", \"nic1\""),
        &["--trust-dscp", "0.0.0.0/0"],
    )?;
    daemon.keep(Tier::P1)?;
    let connecting = || {
        [
            tiers_connecting(client, at(false, PORT)),
            tiers_connecting(&far, ([203, 0, 113, 1], PORT).into()),
        ]
    };
    assert_eq!(connecting(), [2, 2]);
    for (names, succeeds, expected) in [
        ("\"nic1\"", true, [4, 2]),
        ("\"nic0\", \"nic7\"", false, [4, 2]),
        ("\"nic0\"", true, [2, 4]),
    ] {
        daemon.files.configure(&with_interfaces(names))?;
        assert_eq!((daemon.run("reload").is_ok(), connecting()), (succeeds, expected), "{names}");
    }
    Ok(())
}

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
    let (needed, files) = (["bpf", "net_admin", "perfmon"], Files::new(&web("inherit = true"))?);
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

/// The virtual machine's two NICs are joined to each other and to nothing else.
fn virtio() -> Result<()> {
    let cpus = |kind| std::fs::read_to_string(format!("/sys/devices/system/cpu/{kind}"));
    // Later kernels do not count QEMU's absent CPUs as possible.
    if std::fs::read_to_string("/proc/sys/kernel/osrelease")?.starts_with("6.1.") {
        assert_ne!(
            cpus("possible")?,
            cpus("online")?,
            "the machine should have CPUs that are not online"
        );
    }
    let (client, server) = (Host::new()?, Host::new()?);
    for (host, name, number) in [(&server, "eth0", 1), (&client, "eth1", 2)] {
        lab::host::output(std::process::Command::new("ip").args([
            "link",
            "set",
            name,
            "netns",
            &host.path(),
        ]))?;
        host.sh(&format!("ip address add 192.0.2.{number}/24 dev {name}; ip link set {name} up"))?;
    }
    let _listener = server.enter(|| server::listen(PORT))?;
    let daemon = Daemon::start(
        &server,
        &with_interfaces("\"eth0\""),
        &["--mode", "native", "--action", "reset"],
    )?;
    wait_until("the link is up", secs(20), || Ok(tiers_connecting(&client, at(false, PORT)) == 4))?;
    daemon.keep(Tier::P1)?;
    assert_eq!(tiers_connecting(&client, at(false, PORT)), 2);
    let refused = wire::connect(&client, at(false, PORT), None, Some(Tier::P3))
        .err()
        .context("P3 connected")?;
    assert_eq!(refused.kind(), std::io::ErrorKind::ConnectionRefused);
    Ok(())
}
