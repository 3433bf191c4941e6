//! MPTCP connections that add a path while new connections are refused.

use std::thread::sleep;

use anyhow::{Context, Result};
use lab::{
    frame::Frame,
    host::{Host, UPLINK},
    millis, secs, wait_until, wire,
};
use shedder_common::Tier;
use socket2::Protocol;

use crate::{
    rig::{PORT, Rig, at, manual},
    sockets::{Ends, GET, OK, listen, network_counter, socket},
};

crate::tests![a_real_join_passes_and_a_made_up_one_opens_nothing];

fn connect(rig: &Rig, protocol: Protocol) -> Result<socket2::Socket> {
    let client = socket(&rig.pair.client, protocol)?;
    client.connect_timeout(&at(false, PORT).into(), millis(400))?;
    Ok(client)
}

/// Sends SYNs with MP_JOIN and a token that no connection has.
fn send_made_up_joins(client: &Host, count: usize) -> Result<()> {
    let wire = wire::packet_socket(client, UPLINK, false)?;
    for _ in 0..count {
        let mut syn = Frame::syn(false, PORT).sent_by([198, 51, 100, 1].into());
        syn.tcp_options.extend([30, 12, 0x10, 0, 1, 2, 3, 4, 5, 6, 7, 8]);
        wire.send(&syn.bytes())?;
        sleep(millis(1));
    }
    Ok(())
}

fn a_real_join_passes_and_a_made_up_one_opens_nothing() -> Result<()> {
    let rig = Rig::new(&manual(""), &[])?;
    let (client, server) = (&rig.pair.client, &rig.pair.server);
    let shed = || anyhow::Ok(rig.daemon.service()?.tiers[2].shed);
    let count = |name| network_counter(server, name);
    let wait_for = |what, expected, found: &dyn Fn() -> Result<u64>| {
        wait_until(what, secs(10), || Ok(found()? == expected))
            .with_context(|| format!("{:?}", found()))
    };

    // A plain listener would take them for new connections, and so does shedder.
    let plain = listen(socket(server, Protocol::TCP)?)?;
    drop(Ends::accept(connect(&rig, Protocol::MPTCP)?.into(), &plain)?);
    rig.daemon.keep(Tier::P0)?;
    send_made_up_joins(client, 10)?;
    wait_for("all are refused", 10, &shed)?;
    drop(plain);

    rig.daemon.keep(Tier::P3)?;
    for host in [client, server] {
        host.sh("ip mptcp limits set subflows 2")?;
    }
    let listener = listen(socket(server, Protocol::MPTCP)?)?;
    let mut ends = Ends::accept(connect(&rig, Protocol::MPTCP)?.into(), &listener)?;
    ends.ask(GET)?;
    ends.answer(OK)?;
    rig.daemon.keep(Tier::P0)?;
    client.sh(&format!("ip mptcp endpoint add 192.0.2.3 dev {UPLINK} subflow"))?;
    wait_for("the path is added", 1, &|| count("MPJoinAckRx"))?;
    assert!(connect(&rig, Protocol::MPTCP).is_err(), "a new connection got through");
    assert_eq!(shed()?, 11);

    // This listener resets them itself, and past a budget it is spared even that.
    let start = std::time::Instant::now();
    send_made_up_joins(client, 500)?;
    wait_for("each is refused by one or the other", 511, &|| {
        Ok(shed()? + count("MPJoinNoTokenFound")?)
    })?;
    let budget = 102.0 + 100.0 * start.elapsed().as_secs_f64();
    assert!((100..=budget as u64).contains(&count("MPJoinNoTokenFound")?));
    listener.set_nonblocking(true)?;
    assert!(listener.accept().is_err());

    // A plain listener that takes the port over gives itself away with its first SYN-ACK.
    drop(listener);
    ends.ask(GET)?;
    drop(ends);
    sleep(secs(1));
    let (_plain, before) = (listen(socket(server, Protocol::TCP)?)?, shed()?);
    send_made_up_joins(client, 1)?;
    sleep(millis(300));
    send_made_up_joins(client, 10)?;
    wait_for("the rest are refused", before + 10, &shed).map(drop)
}
