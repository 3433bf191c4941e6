//! Requests timed on real sockets. `cargo xtask vm` runs these on older kernels.

use std::{
    io::Read,
    net::{Shutdown, TcpListener, TcpStream},
    thread::sleep,
    time::Duration,
};

use anyhow::Result;
use lab::{host::NIC, millis, timed::find_interface};
use shedder::{datapath::Hook, engine::request::RequestKind};
use shedder_common::{
    Tier,
    connection::{Event, RING_BYTES},
};
use socket2::{Protocol, SockRef};

use crate::{
    rig::{PORT, at},
    sockets::{Ends, GET, OK, Stage, asked, listen, network_counter, socket},
};

crate::tests![
    new_and_kept_alive_requests_are_timed_by_either_hook,
    servers_that_speak_first_are_bound_to_a_device_or_use_mptcp_are_timed,
    a_client_that_gives_up_is_told_from_a_server_that_closes,
    an_upload_waits_from_its_end,
    only_observed_ports_are_timed_on_the_loopback,
    a_full_ring_ends_the_open_requests,
];

fn listen_on_both(stage: &Stage) -> Result<TcpListener> {
    Ok(stage.pair.server.enter(|| lab::server::listen(PORT))?)
}

fn new_and_kept_alive_requests_are_timed_by_either_hook() -> Result<()> {
    for hook in [None, Some(Hook::Clsact)] {
        let mut stage = Stage::new("", hook)?;
        let listener = listen_on_both(&stage)?;
        for (v6, tier) in [(false, Tier::P0), (true, Tier::P3)] {
            let mut ends = stage.open(&listener, v6, tier)?;
            // The tier is the one that the connection was admitted at.
            shedder_common::socket::stamp(&ends.client, Tier::P1)?;
            for round in 0..10 {
                stage.expect_timed(&mut ends, asked(tier, round == 0))?;
            }
        }
        assert_eq!(stage.timed.tick().0.untimed_share, Some(0.0));
    }
    Ok(())
}

fn servers_that_speak_first_are_bound_to_a_device_or_use_mptcp_are_timed() -> Result<()> {
    let mut stage = Stage::new("", None)?;
    for (greeting, device, protocol) in [
        (&b"* OK ready\r\n"[..], None, Protocol::TCP),
        (b"", Some(NIC.as_bytes()), Protocol::TCP),
        (b"", None, Protocol::MPTCP),
        (b"220 ready\r\n", None, Protocol::MPTCP),
    ] {
        let (client, server) =
            (socket(&stage.pair.client, protocol)?, socket(&stage.pair.server, protocol)?);
        device.map(|name| server.bind_device(Some(name))).transpose()?;
        let listener = listen(server)?;
        client.connect(&at(false, PORT).into())?;
        let mut ends = Ends::accept(client.into(), &listener)?;
        ends.answer(greeting)?;
        for first in [true, false] {
            stage.expect_timed(&mut ends, asked(Tier::P2, first))?;
        }
    }
    assert_eq!(network_counter(&stage.pair.server, "MPCapableSYNRX")?, 2);
    Ok(())
}

fn a_client_that_gives_up_is_told_from_a_server_that_closes() -> Result<()> {
    use RequestKind::{Answered, Closed, Completed, Forgotten, GaveUp};
    let (mut stage, first) = (Stage::new("", None)?, asked(Tier::P2, true));
    let waiting = |stage: &Stage, protocol| {
        let listener = listen(socket(&stage.pair.server, protocol)?)?;
        let client = socket(&stage.pair.client, protocol)?;
        client.connect(&at(false, PORT).into())?;
        let mut ends = Ends::accept(client.into(), &listener)?;
        ends.ask(GET).map(|_| ends)
    };

    let Ends { client, mut server } = waiting(&stage, Protocol::TCP)?;
    SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
    drop(client);
    assert!(server.read(&mut [0]).is_err());
    assert_eq!(stage.kinds(), [first, GaveUp, Forgotten]);

    for protocol in [Protocol::TCP, Protocol::MPTCP] {
        let mut ends = waiting(&stage, protocol)?;
        ends.client.shutdown(Shutdown::Write)?;
        assert_eq!(ends.server.read(&mut [0])?, 0);
        ends.answer(OK)?;
        assert_eq!(stage.kinds(), [first, GaveUp, Answered, Completed], "{protocol:?}");

        let Ends { mut client, server } = waiting(&stage, protocol)?;
        drop(server);
        assert_eq!(client.read(&mut [0])?, 0);
        assert_eq!(stage.kinds(), [first, Closed], "{protocol:?}");
    }
    Ok(())
}

fn an_upload_waits_from_its_end() -> Result<()> {
    let mut stage = Stage::new("", None)?;
    let listener = listen_on_both(&stage)?;
    let mut ends = stage.open(&listener, true, Tier::P1)?;
    ends.ask(b"PUT / HTTP/1.1\r\nContent-Length: 200000\r\nExpect: 100-continue\r\n\r\n")?;
    ends.answer(b"HTTP/1.1 100 Continue\r\n\r\n")?;
    let mut last_piece = Duration::ZERO;
    for _ in 0..10 {
        sleep(millis(40));
        last_piece = *ends.ask(&[7; 20_000])?.start();
    }
    ends.answer(OK)?;
    let events = stage.events();
    let kinds: Vec<_> = events.iter().map(|event| event.kind).collect();
    assert_eq!(kinds, [asked(Tier::P1, true), RequestKind::Answered, RequestKind::Completed]);
    assert!(events[0].at >= last_piece, "{events:?}");
    Ok(())
}

fn only_observed_ports_are_timed_on_the_loopback() -> Result<()> {
    let mut stage = Stage::new("observe-ports = [9000]", None)?;
    let (server, hooks) = (&stage.pair.server, &stage.timed.timing.hooks);
    let loopback = find_interface(server, "lo")?;
    let _link = server.enter(|| hooks.attach_loopback(&loopback))?;
    let [protected, observed] = [PORT, 9000].map(|port| {
        let listener = server.enter(|| lab::server::listen(port))?;
        Ends::accept(server.enter(|| TcpStream::connect(("127.0.0.1", port)))?, &listener)
    });
    protected?.ask(GET)?;
    let kind =
        RequestKind::Asked { tier: Tier::P2, port: 9000, weight: 1.0, first: true, observed: true };
    stage.expect_timed(&mut observed?, kind)
}

fn a_full_ring_ends_the_open_requests() -> Result<()> {
    let mut stage = Stage::new("", None)?;
    let listener = listen_on_both(&stage)?;
    let [mut slow, mut busy] =
        [stage.open(&listener, false, Tier::P1)?, stage.open(&listener, false, Tier::P1)?];
    slow.ask(GET)?;
    assert_eq!(stage.kinds(), [asked(Tier::P1, true)]);
    // Slowly enough for every one to be reported.
    for _ in 0..RING_BYTES / size_of::<Event>() / 2 {
        busy.ask(GET)?;
        sleep(Duration::from_micros(130));
        busy.answer(OK)?;
    }
    slow.answer(OK)?;
    assert_eq!(stage.kinds(), [RequestKind::Forgotten]);
    stage.expect_timed(&mut slow, asked(Tier::P1, false))
}
