//! `observe-sockets`: the queues of Unix listeners.

use std::{
    fs,
    os::unix::{fs::symlink, net::UnixDatagram},
    path::Path,
};

use anyhow::Result;
use lab::{
    cgroup::Cgroup,
    daemon::{Daemon, Files, shedder},
    host::{Host, NIC, Pair, Process, output},
    load::raise_descriptor_limit,
    secs,
};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::rig::{PORT, Rig, assert_has, need, outcome, web};

crate::tests![
    queues_are_read_through_links_by_abstract_name_and_after_a_restart,
    a_missing_socket_is_a_warning_in_status_and_doctor,
    a_containers_socket_is_found_by_its_own_path,
    a_queue_is_followed_among_thousands_of_other_sockets,
];

fn listen(host: &Host, name: &Path) -> Result<Socket> {
    let socket = host.enter(|| Socket::new(Domain::UNIX, Type::STREAM, None))?;
    socket.bind(&SockAddr::unix(name)?)?;
    socket.listen(100)?;
    Ok(socket)
}

/// Connections that wait in a listener's queue, where they stay even when closed.
fn enqueue(host: &Host, name: &Path, count: usize) -> Result<()> {
    let connect = || Socket::new(Domain::UNIX, Type::STREAM, None)?.connect(&SockAddr::unix(name)?);
    Ok(host.enter(|| (0..count).try_for_each(|_| connect()))?)
}

fn observing(names: &[&Path], keys: &str) -> String {
    web(&format!("observe-sockets = {names:?}\nsignals.queue-depth.limit = 1000\n{keys}"))
}

fn wait_for_depth(daemon: &Daemon, depth: f64) -> Result<()> {
    let waited = daemon.wait_until(&format!("{depth} are queued"), secs(10), |service| {
        service.signals.iter().any(|it| it.name == "queue-depth" && it.value == Some(depth))
    });
    waited.map(drop)
}

fn queues_are_read_through_links_by_abstract_name_and_after_a_restart() -> Result<()> {
    let files = Files::new("")?;
    let [bound, real, link, other] =
        ["bound", "real", "link", "other"].map(|name| files.path(name));
    symlink(&real, &link)?;
    let rig = Rig::new(&observing(&[&link, &real, "@pool".as_ref()], ""), &[])?;
    let (host, in_kernel) = (&rig.pair.server, Path::new("\0pool"));
    let _others = (rig.listen(PORT)?, listen(host, &other)?, listen(host, in_kernel)?);
    // Once it is moved, only its device and inode say which listener the file is.
    let first = listen(host, &bound)?;
    fs::rename(&bound, &real)?;
    enqueue(host, &other, 50)?;
    enqueue(host, &link, 3)?;
    enqueue(host, in_kernel, 10)?;
    wait_for_depth(&rig.daemon, 13.0)?;
    first.accept()?;
    wait_for_depth(&rig.daemon, 12.0)?;

    // The old server lingers while its successor takes the name.
    fs::remove_file(&real)?;
    let _second = listen(host, &real)?;
    enqueue(host, &link, 7)?;
    wait_for_depth(&rig.daemon, 17.0)?;
    assert!(!rig.daemon.run("status")?.contains("nothing listens"));
    Ok(())
}

fn a_missing_socket_is_a_warning_in_status_and_doctor() -> Result<()> {
    let files = Files::new("")?;
    let path = files.path("php.sock");
    let rig = Rig::new(&observing(&[&path], ""), &[])?;
    let (host, config) = (&rig.pair.server, rig.daemon.files.path("shedder.toml"));
    let _listener = rig.listen(PORT)?;
    let missing = format!("nothing listens on {}", path.display());
    let doctor = || {
        let mut doctor = host.command(shedder());
        anyhow::Ok(outcome(doctor.args(["doctor", "--iface", NIC, "--config"]).arg(&config))?.1)
    };
    let wait_for_warning = |fix: Option<&str>| {
        rig.daemon.wait_until(&format!("the fix is {fix:?}"), secs(10), |service| {
            let warning = service.warnings.iter().find(|it| it.starts_with(&missing));
            warning.map_or(fix.is_none(), |it| fix.is_some_and(|fix| it.contains(fix)))
        })
    };
    wait_for_warning(Some("correct `observe-sockets`"))?;
    wait_for_depth(&rig.daemon, 0.0)?;
    assert_has(
        &doctor()?,
        &[&format!("warn  service web: {missing}\n      fix: start the server")],
    );
    let checked = output(host.command(shedder()).arg("check").arg(&config))?;
    assert_has(&checked, &[&format!("Unix sockets measured: {}", path.display())]);

    let listener = listen(host, &path)?;
    wait_for_warning(None)?;
    assert_has(&doctor()?, &[&format!("something listens on {}", path.display())]);
    drop(listener);
    wait_for_warning(Some("set `cgroup`")).map(drop)
}

fn a_containers_socket_is_found_by_its_own_path() -> Result<()> {
    need(&["unshare", "mount"])?;
    let (container, cgroup, files) = (Host::new()?, Cgroup::new("unix")?, Files::new("")?);
    // Only the container has this directory's contents, where an absolute link leads to the socket.
    let script = "mount -t tmpfs none \"$0\" && ln -s \"$0/real\" \"$0/link\" && exec sleep 60";
    let mut command = container.command("unshare");
    let process =
        Process::spawn(command.args(["--mount", "sh", "-c", script]).arg(files.path("")))?;
    cgroup.adopt(&process)?;
    let inside = |name| format!("/proc/{}/root{}", process.0.id(), files.path(name).display());
    lab::wait_until("it has started", secs(10), || Ok(fs::read_link(inside("link")).is_ok()))?;
    let _listener = listen(&container, inside("real").as_ref())?;
    enqueue(&container, inside("real").as_ref(), 4)?;

    let config = observing(&[&files.path("link")], &format!("cgroup = \"{}\"", cgroup.name));
    wait_for_depth(&Rig::new(&config, &[])?.daemon, 4.0)
}

fn a_queue_is_followed_among_thousands_of_other_sockets() -> Result<()> {
    raise_descriptor_limit()?;
    let (pair, name) = (Pair::new()?, Path::new("\0pool"));
    let open = || (0..3000).map(|_| UnixDatagram::unbound()).collect::<Result<Vec<_>, _>>();
    let _open = (pair.server.enter(open)?, listen(&pair.server, name)?);
    // More listeners than one reply of the kernel's holds.
    let others = (0..900).map(|number| listen(&pair.server, format!("\0{number}").as_ref()));
    let _others: Vec<_> = others.collect::<Result<_>>()?;
    let daemon = Daemon::start(&pair.server, &observing(&["@pool".as_ref()], ""), &[])?;
    for depth in [2.0, 4.0, 6.0] {
        enqueue(&pair.server, name, 2)?;
        wait_for_depth(&daemon, depth)?;
    }
    Ok(())
}
