//! `shed = "requests"` on real sockets.

use std::{
    io::{ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    thread::{self, sleep},
};

use anyhow::Result;
use lab::{
    host::address,
    integrity,
    load::{Connections, Load, mix},
    millis, secs,
    server::{RESPONSE, Server, Style},
    wire,
};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, at, manual, need, web};

crate::tests![
    a_held_request_arrives_once_the_gate_opens_however_it_does,
    a_request_held_too_long_is_reset,
    after_a_reset_or_503_the_server_has_seen_nothing_and_its_socket_is_gone,
    dry_run_quotas_and_exemptions_apply_and_every_view_counts_requests,
    admitted_exchanges_arrive_byte_for_byte,
    the_law_protects_a_server_from_kept_alive_pools,
    without_it_status_names_the_setting_and_higher_tiers_still_connect,
];

const GET: &[u8] = b"GET /keep HTTP/1.1\r\n\r\n";

fn rig(keys: &str, flags: &[&str]) -> Result<(Rig, TcpListener)> {
    let rig = Rig::new(&manual(keys), &[&["--shed", "requests"], flags].concat())?;
    let listener = rig.listen(PORT)?;
    rig.daemon.wait_until("the listener is found", secs(10), |service| service.scope.is_some())?;
    Ok((rig, listener))
}

/// Both ends of a connection that has carried one request.
struct Ends {
    client: TcpStream,
    server: TcpStream,
}

impl Ends {
    fn new(client: TcpStream, listener: &TcpListener) -> Result<Self> {
        let mut ends = Self { client, server: listener.accept()?.0 };
        ends.server.set_read_timeout(Some(secs(20)))?;
        ends.exchange().map(|()| ends)
    }

    fn exchange(&mut self) -> Result<()> {
        self.client.write_all(GET)?;
        self.answer()
    }

    fn answer(&mut self) -> Result<()> {
        self.server.read_exact(&mut [0; GET.len()])?;
        self.server.write_all(RESPONSE)?;
        Ok(self.client.read_exact(&mut [0; RESPONSE.len()])?)
    }

    fn ask_in_vain(&mut self) -> Result<()> {
        self.client.write_all(GET)?;
        sleep(millis(300));
        self.server.set_nonblocking(true)?;
        assert_eq!(self.server.peek(&mut [0]).map_err(|it| it.kind()), Err(ErrorKind::WouldBlock));
        Ok(self.server.set_nonblocking(false)?)
    }

    #[track_caller]
    fn assert_server_is_gone(&mut self) {
        let read = self.server.read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(read, Err(ErrorKind::ConnectionAborted));
    }
}

fn a_held_request_arrives_once_the_gate_opens_however_it_does() -> Result<()> {
    let (rig, listener) = rig("max-hold = \"1m\"", &[])?;
    let mut high = Ends::new(rig.connect(Tier::P1)?, &listener)?;
    let client = wire::connect(&rig.pair.client, at(true, PORT), None, Some(Tier::P2))?;
    let mut low = Ends::new(client, &listener)?;
    for opening in ["override --clear", "pause", "a lapsed lease"] {
        rig.daemon.run("resume").and_then(|_| rig.daemon.keep(Tier::P1))?;
        low.ask_in_vain().and_then(|()| high.exchange())?;
        match opening {
            "a lapsed lease" => rig.daemon.process.signal(Signal::STOP)?,
            command => _ = rig.daemon.run(command)?,
        }
        low.answer()?;
    }
    Ok(())
}

fn a_request_held_too_long_is_reset() -> Result<()> {
    let (rig, listener) = rig("max-hold = \"1s\"", &[])?;
    let mut ends = Ends::new(rig.connect(Tier::P3)?, &listener)?;
    rig.daemon.keep(Tier::P2).and_then(|()| ends.ask_in_vain())?;
    assert_eq!(ends.client.read(&mut [0]).map_err(|it| it.kind()), Err(ErrorKind::ConnectionReset));
    ends.assert_server_is_gone();
    Ok(())
}

fn after_a_reset_or_503_the_server_has_seen_nothing_and_its_socket_is_gone() -> Result<()> {
    let (rig, listener) = rig("action = { P2 = \"reset\", P3 = \"http-503\" }", &[])?;
    for (v6, tier) in [false, true].into_iter().flat_map(|v6| [(v6, Tier::P2), (v6, Tier::P3)]) {
        rig.daemon.keep(Tier::P3)?;
        let client = wire::connect(&rig.pair.client, at(v6, PORT), None, Some(tier))?;
        let (mut ends, mut answer) = (Ends::new(client, &listener)?, String::new());
        ends.exchange().and_then(|()| rig.daemon.keep(Tier::P1))?;
        ends.client.write_all(GET)?;
        let read = ends.client.read_to_string(&mut answer).map_err(|error| error.kind());
        if tier == Tier::P2 {
            assert_eq!(read, Err(ErrorKind::ConnectionReset));
        } else {
            assert!(read.is_ok() && answer.starts_with("HTTP/1.1 503 "), "{read:?} {answer}");
            assert_has(&answer, &["\r\nRetry-After: ", "\r\nX-Reason: load-shedding\r\n"]);
        }
        ends.assert_server_is_gone();
    }
    let replies = rig.daemon.service()?.replies;
    assert_eq!((replies.reset, replies.http_503), (2, 2));
    Ok(())
}

fn dry_run_quotas_and_exemptions_apply_and_every_view_counts_requests() -> Result<()> {
    let quota = "[[quota]]\nname = \"q\"\nsources = [\"192.0.2.2\"]\nP1 = \"1/h\"";
    let (rig, listener) = rig(quota, &["--dry-run", "--exempt", "192.0.2.4"])?;
    let exempt = wire::connect(&rig.pair.client, at(false, PORT), Some(address(false, 4)), None)?;
    let mut all = [Ends::new(exempt, &listener)?, Ends::new(rig.connect(Tier::P1)?, &listener)?];
    rig.daemon.keep(Tier::P1)?;
    all.iter_mut().try_for_each(|ends| (0..10).try_for_each(|_| ends.exchange()))?;
    // The quota's burst of three is one connection and two requests.
    let service = rig.daemon.service()?;
    let counts = service.tiers.iter().map(|it| [it.requests_admitted, it.requests_would_shed]);
    assert_eq!(counts.collect::<Vec<_>>(), [[11, 0], [3, 0], [0, 8], [0, 0]]);
    assert_eq!((service.tiers[1].admitted, &*service.capacity_unit), (1, "requests"));
    let (scraped, manual) =
        (rig.scrape()?, std::fs::read_to_string(lab::source("docs/metrics.md"))?);
    for series in [
        "admitted_total{service=\"web\",tier=\"P1\"} 3",
        "shed_total{service=\"web\",tier=\"P2\"} 0",
        "would_shed_total{service=\"web\",tier=\"P2\"} 8",
    ] {
        let series = format!("shedder_requests_{series}");
        assert_has(&scraped, &[&series]);
        assert_has(&manual, &[&series[..series.find('{').unwrap_or_default()]]);
    }
    assert_has(&rig.daemon.run("status")?, &["requests  admitted"]);
    let explained = rig.daemon.run(&format!("explain --from 192.0.2.2 --port {PORT}"))?;
    assert_has(&explained, &["a refused one is held for up to 5s"]);
    Ok(())
}

fn admitted_exchanges_arrive_byte_for_byte() -> Result<()> {
    need(&["python3", "nft"])?;
    for action in integrity::ACTIONS {
        let tally = integrity::run(action, 150, 1)?;
        println!("{action}: {tally}");
        assert!(tally.refused > 10 && tally.retransmitted > 10 && tally.kinds.len() > 7);
    }
    Ok(())
}

fn pools(phases: &[(std::time::Duration, [f64; 4])]) -> Load {
    Load { connections: Connections::KeptAlive, ..Load::new(at(false, PORT), phases) }
}

fn the_law_protects_a_server_from_kept_alive_pools() -> Result<()> {
    use lab::servers::{Kind, Running, Spec};
    need(&["node"])?;
    let (spec, rig) = (
        Spec { cost: millis(100), ..Spec::of(Kind::Node) },
        Rig::new(&web("shed = \"requests\""), &[])?,
    );
    let _server = Running::start(spec, &rig.pair)?;
    let load = pools(&[(secs(4), mix(100.0, 0.6)), (secs(6), mix(100.0, 4.0))]);
    let records = Load { cost: spec.load(&[]).cost, ..load }.run(&rig.pair.client)?;
    let shares = records.by_tier(secs(7)..secs(10)).map(|tier| tier.share());
    assert!(
        shares[0] > 0.9 && shares[1] > 0.7 && shares[3] < 0.2,
        "{shares:?}\n{}",
        rig.daemon.log()
    );
    assert!(rig.daemon.service()?.tiers[2..].iter().any(|tier| tier.requests_shed > 0));
    Ok(())
}

fn without_it_status_names_the_setting_and_higher_tiers_still_connect() -> Result<()> {
    let rig = Rig::new(&web("shed = 'connections'"), &[])?;
    let _server = Server::start(&rig.pair.server, Style::Eager, PORT, 100.0)?;
    let crawlers: Vec<_> = (0..100).map(|_| rig.connect(Tier::P3)).collect::<Result<_, _>>()?;
    let users = Load::new(at(false, PORT), &[(secs(11), [5.0, 10.0, 10.0, 0.0])]);
    let service = thread::scope(|scope| {
        let users = scope.spawn(|| users.run(&rig.pair.client));
        sleep(secs(3));
        for mut stream in crawlers {
            scope.spawn(move || (0..6).try_for_each(|_| wire::keep_alive_request(&mut stream)));
        }
        let names_it = |service: &shedder::status::ServiceStatus| {
            assert!(!service.p0_overload);
            service.warnings.concat().contains("set `shed = \"requests\"`")
        };
        rig.daemon.wait_until("status names the setting", secs(8), names_it)?;
        users.join().expect("no panic").and_then(|_| rig.daemon.service())
    })?;
    let refused: Vec<_> = service.tiers.iter().map(|tier| tier.shed).collect();
    assert!(refused[1] < 5 && refused[2] < 5, "{refused:?}\n{}", rig.daemon.log());
    Ok(())
}
