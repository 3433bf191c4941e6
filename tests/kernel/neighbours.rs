//! Sharing an interface with other programs, and leaving it as it was found.

use std::thread::sleep;

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::Array,
    programs::{
        LinkOrder, SchedClassifier, TcAttachType,
        tc::{self, NlOptions, TcAttachOptions},
    },
};
use lab::{
    daemon::{AUTO, Daemon, shedder},
    host::{Host, NIC, Pair, UPLINK, output},
    millis, secs, server, wait_until, wire,
};
use rustix::process::Signal;
use shedder::datapath::FLOOR;
use shedder_common::{Tier, socket};

use crate::{
    devices::{assert_sheds, config},
    rig::{PORT, Rig, assert_has, at, manual, need, outcome, tiers_connecting},
    timing_links::programs_on,
};

crate::tests![
    it_sheds_beside_xdp_filter,
    it_stays_ahead_of_a_program_that_ends_the_line,
    however_it_ends_nothing_refuses_and_others_filters_stay,
    exec_marks_ahead_of_another_program_or_says_why_not,
];

const TC: [&str; 2] = ["--mode", "tc"];

/// A program that counts SYNs and lets no later one run.
struct Neighbour(Ebpf);

impl Neighbour {
    /// As early in line as it can get.
    fn attach(host: &Host, name: &str, side: TcAttachType) -> Result<Self> {
        let mut ebpf = Ebpf::load(FLOOR)?;
        let program: &mut SchedClassifier =
            ebpf.program_mut("end_of_line").context("no program")?.try_into()?;
        program.load()?;
        host.enter(|| {
            let first = TcAttachOptions::TcxOrder(LinkOrder::first());
            if program.attach_with_options(name, side, first).is_err() {
                // It may be there.
                let _ = tc::qdisc_add_clsact(name);
                let first =
                    TcAttachOptions::Netlink(NlOptions { priority: 1, ..NlOptions::default() });
                let link = program.attach_with_options(name, side, first)?;
                // aya would remove it in whichever namespace drops it.
                std::mem::forget(program.take_link(link)?);
            }
            anyhow::Ok(())
        })?;
        Ok(Self(ebpf))
    }

    fn syns(&self) -> Result<u64> {
        Ok(Array::try_from(self.0.map("SYNS_SEEN").context("no map")?)?.get(&0, 0)?)
    }
}

fn it_sheds_beside_xdp_filter() -> Result<()> {
    need(&["xdp-filter"])?;
    let Pair { client, server } = &Pair::new()?;
    server.sh(&format!("xdp-filter load -f tcp {NIC}; xdp-filter port 81"))?;
    let (theirs, _listener) =
        (wire::attached_program(server, NIC)?, server.enter(|| server::listen(81))?);
    let daemon = Daemon::start(server, &config(&[NIC]), &AUTO)?;
    assert_sheds(&daemon, [client, server], &["192.0.2.1"])?;
    drop(daemon);
    assert_eq!(
        (tiers_connecting(client, at(false, 81)), wire::attached_program(server, NIC)?),
        (0, theirs)
    );
    server.sh(&format!("xdp-filter unload {NIC}")).map(drop)
}

fn it_stays_ahead_of_a_program_that_ends_the_line() -> Result<()> {
    let pair = Pair::new()?;
    let earlier = Neighbour::attach(&pair.server, NIC, TcAttachType::Ingress)?;
    let flags = [&TC[..], &["--pin", "/sys/fs/bpf/ahead"]].concat();
    let mut rig = Rig { daemon: Daemon::start(&pair.server, &manual(""), &flags)?, pair };
    let _listener = rig.listen(PORT)?;
    rig.daemon.keep(Tier::P1)?;
    assert_eq!((rig.tiers_connecting(), earlier.syns()?), (2, 2));

    let later = Neighbour::attach(&rig.pair.server, NIC, TcAttachType::Ingress)?;
    rig.daemon.status()?;
    assert_eq!((rig.tiers_connecting(), later.syns()?), (2, 2));
    rig.daemon.process.stop(Signal::TERM)?;
    rig.daemon.restart(&rig.pair.server, &flags)?;
    rig.daemon.keep(Tier::P2)?;
    assert_eq!((rig.tiers_connecting(), later.syns()?), (3, 5));
    assert_eq!(rig.daemon.service()?.tiers[0].admitted, 3);
    Ok(())
}

fn however_it_ends_nothing_refuses_and_others_filters_stay() -> Result<()> {
    need(&["tc"])?;
    let (Pair { client, server }, pin) = (&Pair::new()?, ["--pin", "/sys/fs/bpf/ending"]);
    let neighbour = Neighbour::attach(server, NIC, TcAttachType::Ingress)?;
    let (listener, theirs) = (server.enter(|| server::listen(PORT))?, programs_on(server, NIC)?);
    for (signal, flags) in
        [(Signal::TERM, &[][..]), (Signal::KILL, &[]), (Signal::KILL, &pin), (Signal::TERM, &pin)]
    {
        let mut daemon = Daemon::start(server, &config(&[NIC]), &[&TC, flags].concat())?;
        assert_eq!(programs_on(server, NIC)?, theirs + 3);
        daemon.keep(Tier::P0)?;
        daemon.process.stop(signal)?;
        assert!(flags.is_empty() || programs_on(server, NIC)? > theirs, "it is pinned");
        if (signal, flags) == (Signal::TERM, &[][..]) {
            assert_eq!(programs_on(server, NIC)?, theirs);
        } else {
            sleep(millis(2100));
        }
        let seen = neighbour.syns()?;
        let _client = wire::connect(client, at(false, PORT), None, None)?;
        assert_eq!((socket::tier(&listener.accept()?.0)?, neighbour.syns()?), (None, seen + 1));
    }
    output(server.command(shedder()).arg("detach").args(pin))?;
    wait_until("only the other is left", secs(5), || Ok(programs_on(server, NIC)? == theirs))
        .map(drop)
}

fn exec_marks_ahead_of_another_program_or_says_why_not() -> Result<()> {
    need(&["tc"])?;
    let rig = Rig::new(&manual("action = 'reset'"), &[])?;
    rig.daemon.keep(Tier::P2)?;
    let call = || {
        let mut call = rig.pair.client.command(shedder());
        call.args(["exec", "--tier", "P3", "--"]).arg(lab::binary("shedder-lab"));
        outcome(call.args(["call", "192.0.2.1:8080", "P0"])).map(|(_, text)| text)
    };
    let shed = || anyhow::Ok(rig.daemon.service()?.tiers[3].shed);
    rig.pair.client.sh(&format!("tc qdisc add dev {UPLINK} ingress"))?;
    let said = call()?;
    if shed()? == 0 {
        assert_has(&said, &["cannot attach the marking program to uplink0", "use `clsact`"]);
    }
    rig.pair.client.sh(&format!("tc qdisc delete dev {UPLINK} ingress"))?;
    let (neighbour, before) =
        (Neighbour::attach(&rig.pair.client, UPLINK, TcAttachType::Egress)?, shed()?);
    call()?;
    assert_eq!((shed()?, neighbour.syns()?), (before + 1, 1));
    Ok(())
}
