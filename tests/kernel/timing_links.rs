//! Where the daemon times requests, and what it does where it cannot.

use std::net::TcpStream;

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{LinkOrder, SchedClassifier, TcAttachType, tc::TcAttachOptions},
};
use lab::{
    daemon::{Daemon, Files, shedder},
    host::{Host, NIC, Pair, output},
    secs, server,
    timed::Timed,
    wait_until,
};
use rustix::process::Signal;
use shedder::datapath::{FLOOR, Hook, remove_leftover_filters};
use shedder_common::Tier;

use crate::{
    rig::{PORT, Rig, assert_has, at, manual, need},
    sockets::{Ends, GET, OK},
};

crate::tests![
    timing_follows_interfaces_and_reloads,
    it_runs_with_one_warning_where_it_cannot_attach,
    nothing_stays_attached_however_the_daemon_ends,
    filters_share_their_qdisc_and_are_missed_when_it_goes,
];

/// How many programs are on an interface's two hooks, by tcx or as filters.
pub fn programs_on(host: &Host, name: &str) -> Result<usize> {
    let by_tcx =
        |side| host.enter(|| SchedClassifier::query_tcx(name, side).map_or(0, |it| it.1.len()));
    let filters =
        host.sh(&format!("for it in ingress egress; do tc filter show dev {name} $it; done"))?;
    Ok(by_tcx(TcAttachType::Ingress)
        + by_tcx(TcAttachType::Egress)
        + filters.matches(" handle ").count())
}

fn timing_follows_interfaces_and_reloads() -> Result<()> {
    need(&["tc"])?;
    let (pair, files) = (Pair::new()?, Files::new(&manual(""))?);
    let (client, host) = (&pair.client, &pair.server);
    let mut command = files.run(host.command(shedder()), &[])?;
    let daemon = Daemon::launch(command.env("RUST_LOG", "trace"), files)?;
    let open = |from: &Host, port| {
        let listener = host.enter(|| server::listen(port))?;
        let mut ends =
            Ends::accept(from.enter(|| TcpStream::connect(at(false, port)))?, &listener)?;
        ends.ask(GET).map(|_| ends)
    };
    let expect = |event: &str, count| {
        let seen = || Ok(daemon.log().matches(&format!("kind: {event}")).count() == count);
        wait_until(event, secs(10), seen).with_context(|| daemon.log())
    };
    open(client, PORT)?.answer(OK)?;
    expect("Answered", 1)?;
    assert_eq!((programs_on(host, NIC)?, programs_on(host, "lo")?), (2, 0));

    // A request whose answer may now go unseen is ended.
    let _waiting = open(client, PORT)?;
    expect("Asked", 2)?;
    host.sh(&format!("ip link delete {NIC}"))?;
    expect("Forgotten", 1)?;
    pair.plug_in()?;
    wait_until("it is attached", secs(10), || Ok(programs_on(host, NIC)? == 2))?;
    daemon.status()?;
    open(client, PORT)?.answer(OK)?;
    expect("Answered", 2)?;

    daemon.files.configure(&manual("observe-ports = [9000]"))?;
    daemon.run("reload")?;
    daemon.status()?;
    open(host, 9000)?.answer(OK)?;
    expect("Answered", 3)?;
    let _waiting = open(host, 9000)?;
    expect("Asked", 5)?;
    daemon.files.configure(&manual(""))?;
    daemon.run("reload")?;
    expect("Forgotten", 2)?;
    assert_eq!((programs_on(host, NIC)?, programs_on(host, "lo")?), (2, 0));
    Ok(())
}

/// Fills the interface's tcx hook, or where there is none gives it a qdisc with no egress side.
fn obstruct(host: &Host) -> Result<Vec<Ebpf>> {
    let mut others = Vec::new();
    loop {
        let mut other = Ebpf::load(FLOOR)?;
        let program: &mut SchedClassifier =
            other.program_mut("floor_tc").context("no program")?.try_into()?;
        program.load()?;
        let last = TcAttachOptions::TcxOrder(LinkOrder::last());
        if host.enter(|| program.attach_with_options(NIC, TcAttachType::Ingress, last)).is_err() {
            break;
        }
        others.push(other);
    }
    if others.is_empty() {
        host.sh(&format!("tc qdisc add dev {NIC} ingress"))?;
    }
    Ok(others)
}

fn it_runs_with_one_warning_where_it_cannot_attach() -> Result<()> {
    need(&["tc"])?;
    let pair = Pair::new()?;
    let others = obstruct(&pair.server)?;
    let rig = Rig { daemon: Daemon::start(&pair.server, &manual(""), &[])?, pair };
    let (_listener, host) = (rig.listen(PORT)?, &rig.pair.server);
    rig.daemon.run("reload")?;
    rig.daemon.keep(Tier::P1)?;
    assert_eq!(rig.tiers_connecting(), 2);
    assert_has(&rig.daemon.status()?.warnings.concat(), &["requests are not timed", NIC]);
    assert_eq!(rig.daemon.log().matches("requests are not timed").count(), 1);
    assert_eq!(programs_on(host, NIC)?, others.len());

    if others.is_empty() {
        host.sh(&format!("tc qdisc delete dev {NIC} ingress"))?;
    }
    drop(others);
    rig.daemon.run("reload")?;
    assert_eq!(programs_on(host, NIC)?, 2);
    assert!(!rig.daemon.status()?.warnings.concat().contains("not timed"));
    Ok(())
}

fn nothing_stays_attached_however_the_daemon_ends() -> Result<()> {
    need(&["tc"])?;
    let flags = ["--pin", "/sys/fs/bpf/timing"];
    let mut rig = Rig::new(&manual("observe-ports = [9000]"), &flags)?;
    let host = &rig.pair.server;
    let programs = || anyhow::Ok((programs_on(host, NIC)?, programs_on(host, "lo")?));
    for (signal, is_graceful) in [(Signal::KILL, false), (Signal::TERM, true)] {
        rig.daemon.process.stop(signal)?;
        assert!(!is_graceful || programs()? == (0, 0));
        rig.daemon.restart(host, &flags)?;
        assert_eq!(programs()?, (2, 1));
    }
    rig.daemon.process.stop(Signal::KILL)?;
    output(host.command(shedder()).arg("detach").args(flags))?;
    assert_eq!(programs()?, (0, 0));
    Ok(())
}

fn filters_share_their_qdisc_and_are_missed_when_it_goes() -> Result<()> {
    need(&["tc"])?;
    let pair = Pair::new()?;
    let (host, qdisc) = (&pair.server, |what| pair.server.sh(&format!("tc qdisc {what}")));
    let timed = Timed::new(host, &manual(""))?;
    qdisc(format!("add dev {NIC} ingress"))?;
    let refusal = timed.attach(host, Some(Hook::Clsact)).err().context("it attached")?;
    assert_has(&format!("{refusal:#}"), &["use `clsact` in its place"]);
    qdisc(format!("delete dev {NIC} ingress"))?;

    let [first, second] = [(); 2].map(|()| timed.attach(host, Some(Hook::Clsact)));
    let (first, second) = (first?, second?);
    assert_eq!(host.enter(remove_leftover_filters)?, 0, "live filters were removed");
    drop(first);
    assert!(second.is_whole() && programs_on(host, NIC)? == 2);
    qdisc(format!("delete dev {NIC} clsact"))?;
    assert!(!second.is_whole());
    Ok(())
}
