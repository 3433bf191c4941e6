//! The adaptive law on real sockets. The bounds are loose, since the machine may be busy;
//! `cargo xtask bench score` gives the figures.

use std::thread;

use anyhow::Result;
use lab::{
    host::{Process, Side},
    load::{Load, mix},
    secs,
    server::{Server, Style},
    wire,
};
use shedder::status::ServiceStatus;
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, at, web};

crate::tests![
    a_spike_is_shed_from_the_bottom_and_shedding_ends_with_it,
    neighbours_slow_clients_and_floods_shed_nothing,
    an_overloaded_service_sheds_no_other_and_a_stalled_one_nothing,
    retransmitting_clients_go_behind_first_attempts,
];

const CAPACITY: f64 = 200.0;

fn a_spike_is_shed_from_the_bottom_and_shedding_ends_with_it() -> Result<()> {
    for (style, signal) in [
        (Style::Backlog, "queue"),
        (Style::Unread, "queue"),
        (Style::Eager, "cpu"),
        (Style::Eager, "slowdown"),
    ] {
        let others = ["queue", "cpu", "slowdown"].into_iter().filter(|it| *it != signal);
        let others: String = others.map(|it| format!("signals.{it} = false\n")).collect();
        let others = others + "signals.memory-stall = false";
        let rig = Rig::new(&web(&others), &[])?;
        let _server = Server::start(&rig.pair.server, style, PORT, CAPACITY)?;
        let phases = [(secs(1), mix(CAPACITY, 0.6)), (secs(6), mix(CAPACITY, 4.0))];
        let [p0, p1, _, p3] =
            Load::new(at(false, PORT), &phases).run(&rig.pair.client)?.by_tier(secs(4)..secs(7));
        assert!(
            p0.share() > 0.9 && p1.share() > 0.8 && p3.share() < 0.2,
            "{style:?}: {p0:?} {p1:?} {p3:?}\n{}",
            rig.daemon.log()
        );
        let seen = match signal {
            "queue" => "for the server to read them",
            "cpu" => ": cpu is ",
            _ => ": requests take ",
        };
        assert_has(&rig.daemon.log(), &["web: shedding ", seen]);
        rig.daemon.wait_until("shedding ends", secs(10), |service| !service.shedding)?;
    }
    Ok(())
}

fn neighbours_slow_clients_and_floods_shed_nothing() -> Result<()> {
    let rig = Rig::new(&web(""), &["--trust-dscp", "0.0.0.0/0"])?;
    let (client, lasting) = (&rig.pair.client, secs(4));
    let _server = Server::start(&rig.pair.server, Style::Eager, PORT, 4.0 * CAPACITY)?;
    let _hog = Process::spawn(
        Side::Server.pin(rig.pair.server.command("sh").args(["-c", "while :; do :; done"])),
    )?;
    thread::scope(|scope| {
        let others = [
            scope.spawn(|| wire::dawdle(client, at(false, PORT), lasting)),
            scope.spawn(|| wire::flood(client, PORT, Tier::P1, 5000.0, lasting)),
        ];
        Load::new(at(false, PORT), &[(lasting, mix(CAPACITY, 0.7))]).run(client)?;
        others.into_iter().try_for_each(|other| other.join().expect("no panic"))
    })?;
    let service = rig.daemon.service()?;
    assert!(
        service.tiers[1].admitted > 10_000 && service.tiers.iter().all(|tier| tier.shed == 0),
        "{}",
        rig.daemon.log()
    );
    Ok(())
}

fn an_overloaded_service_sheds_no_other_and_a_stalled_one_nothing() -> Result<()> {
    let others =
        "[[service]]\nname = \"well\"\nports = [81]\n[[service]]\nname = \"stalled\"\nports = [82]";
    let rig = Rig::new(&(web("") + others), &[])?;
    let start = |port, capacity| Server::start(&rig.pair.server, Style::Blocked, port, capacity);
    let _servers = (start(PORT, 20.0)?, start(81, 1000.0)?, rig.listen(82)?);
    let load = |port: &u16| {
        Load::new(at(false, *port), &[(secs(5), mix(100.0, 0.7))]).run(&rig.pair.client)
    };
    crate::rig::together(&[PORT, 81, 82], load).into_iter().collect::<Result<Vec<_>>>()?;
    let status = rig.daemon.status()?;
    let has_shed = |service: &ServiceStatus| service.tiers.iter().any(|tier| tier.shed > 0);
    let shedding: Vec<_> = status.services.iter().map(has_shed).collect();
    assert_eq!(shedding, [true, false, false], "{}", rig.daemon.log());
    assert_has(&status.warnings.concat(), &["service stalled: requests wait and none is answered"]);
    Ok(())
}

fn retransmitting_clients_go_behind_first_attempts() -> Result<()> {
    // Capacity falls in the tier. P2's retransmissions count as P3, and P3's go behind it.
    for tier in [Tier::P2, Tier::P3] {
        let rig = Rig::new(&web(""), &[])?;
        let _server = Server::start(&rig.pair.server, Style::Blocked, PORT, CAPACITY)?;
        let mut rates = mix(CAPACITY, 0.5);
        rates[tier.index()] = 2.0 * CAPACITY;
        let phases = [(secs(1), mix(CAPACITY, 0.6)), (secs(8), rates)];
        let load = Load { deadline: lab::millis(3500), ..Load::new(at(false, PORT), &phases) };
        let mut records = load.run(&rig.pair.client)?.0;
        // These came once the law had settled, and gave up before the overload ended.
        records.retain(|it| it.tier == tier && (secs(3)..secs(5)).contains(&it.at));
        let waits = || records.iter().filter_map(|it| Some(it.connected_after? - it.began_after));
        // A connection that took under a second needed no second SYN.
        let first = waits().filter(|wait| *wait < lab::load::DEADLINE).count();
        let (later, retransmitting) = (waits().count() - first, records.len() - first);
        let figures = format!(
            "{tier}: {first} of {} first attempts got in, and {later} of the {retransmitting} that went on retransmitting",
            records.len()
        );
        println!("{figures}");
        // On equal terms more would get in later than at first, since each retransmits several times.
        assert!(
            first >= 50 && retransmitting >= 400 && later < first / 2,
            "{figures}\n{}",
            rig.daemon.log()
        );
        assert!(rig.daemon.service()?.tiers[3].retries > 500);
        assert_has(&rig.scrape()?, &["shedder_retries_total{service=\"web\",tier=\"P3\"}"]);
        rig.daemon.wait_until("shedding ends", secs(10), |service| !service.shedding)?;
    }
    Ok(())
}
