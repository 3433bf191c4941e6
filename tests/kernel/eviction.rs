//! Closing open connections.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, sleep},
};

use anyhow::Result;
use lab::{
    daemon::Daemon,
    host::address,
    load::{Load, Summary},
    millis, secs,
    server::{Server, Style},
    wire,
};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::rig::{PORT, Rig, at, web};

crate::tests![
    eviction_closes_p3_connections_and_no_others,
    by_default_a_crowd_on_open_connections_is_held,
    eviction_honours_dry_run_and_pause,
    a_pause_of_the_server_closes_and_refuses_nothing
];

/// Seconds for the law to be sure of an overload, to close enough, and for the backlog to drain.
const SETTLING: u64 = 7;

/// It goes before other processes, so that a busy machine does not take its capacity.
fn start_server(rig: &Rig) -> Result<Server> {
    let server = Server::start(&rig.pair.server, Style::Eager, PORT, 200.0)?;
    // Once it answers, it has all its threads.
    wire::keep_alive_request(&mut rig.connect(Tier::P0)?)?;
    rig.pair.server.sh(&format!("renice -n -20 -p $(ls /proc/{}/task)", server.0.0.id()))?;
    Ok(server)
}

struct Hogged {
    /// New P1 connections, once [`SETTLING`] is over.
    newcomers: Summary,
    /// Whether each of the open P0, P1 and exempt connections survived.
    protected_survive: bool,
    rig: Rig,
}

/// P3 keep-alive clients, which come back when closed, saturate a server while new P1 clients arrive.
fn hogged(keys: &str, prepare: impl FnOnce(&Daemon) -> Result<()>, lasting: u64) -> Result<Hogged> {
    let rig = Rig::new(&web(keys), &["--exempt", "192.0.2.4"])?;
    let (client, is_over) = (&rig.pair.client, AtomicBool::new(false));
    let _server = start_server(&rig)?;
    let exempt = wire::connect(client, at(false, PORT), Some(address(false, 4)), Some(Tier::P3))?;
    let mut protected = [rig.connect(Tier::P0)?, rig.connect(Tier::P1)?, exempt];
    let hogs: Vec<_> = (0..250).map(|_| rig.connect(Tier::P3)).collect::<Result<_, _>>()?;
    prepare(&rig.daemon)?;
    let records = thread::scope(|scope| {
        for first in hogs {
            scope.spawn(|| {
                let mut stream = Ok(first);
                while !is_over.load(Ordering::Relaxed) {
                    if !stream.as_mut().is_ok_and(|stream| wire::keep_alive_request(stream).is_ok())
                    {
                        sleep(millis(500));
                        stream = rig.connect(Tier::P3);
                    }
                }
            });
        }
        let records =
            Load::new(at(false, PORT), &[(secs(lasting), [0.0, 40.0, 0.0, 0.0])]).run(client);
        is_over.store(true, Ordering::Relaxed);
        records
    })?;
    let protected_survive =
        protected.iter_mut().all(|stream| wire::keep_alive_request(stream).is_ok());
    Ok(Hogged {
        newcomers: records.by_tier(secs(SETTLING)..secs(lasting))[1],
        protected_survive,
        rig,
    })
}

fn eviction_closes_p3_connections_and_no_others() -> Result<()> {
    let with = hogged("shed = 'connections'\nevict = [\"P3\"]", |_| Ok(()), SETTLING + 8)?;
    let evicted: Vec<_> =
        with.rig.daemon.service()?.tiers.iter().map(|tier| tier.evicted).collect();
    println!("with evict: {:?}, evicted {evicted:?}", with.newcomers);
    assert!(with.newcomers.share() > 0.99 && with.protected_survive, "{}", with.rig.daemon.log());
    assert!(evicted[..3] == [0; 3] && evicted[3] > 100);
    drop(with);
    let without = hogged("shed = 'connections'", |_| Ok(()), SETTLING + 2)?;
    println!("without: {:?}", without.newcomers);
    assert!(without.newcomers.share() < 0.5 && without.rig.daemon.service()?.tiers[3].evicted == 0);
    Ok(())
}

fn by_default_a_crowd_on_open_connections_is_held() -> Result<()> {
    let Hogged { newcomers, protected_survive, rig } = hogged("", |_| Ok(()), SETTLING + 4)?;
    assert!(newcomers.share() > 0.95 && protected_survive, "{newcomers:?}\n{}", rig.daemon.log());
    let tiers = rig.daemon.service()?.tiers;
    assert!(tiers[3].requests_shed > 100 && tiers[3].evicted == 0 && tiers[0].requests_shed == 0);
    let incidents: serde_json::Value = serde_json::from_str(&rig.daemon.run("incidents --json")?)?;
    assert!(incidents[0]["rule"].is_string(), "{incidents}");
    Ok(())
}

fn eviction_honours_dry_run_and_pause() -> Result<()> {
    let dry = hogged("evict = [\"P3\"]\ndry-run = true", |_| Ok(()), SETTLING)?.rig.daemon;
    let p3 = &dry.service()?.tiers[3];
    assert!(p3.evicted == 0 && p3.would_evict > 0, "{}{}", dry.log(), dry.run("status")?);
    drop(dry);
    let paused = hogged("evict = [\"P3\"]", |daemon| daemon.run("pause").map(drop), SETTLING)?
        .rig
        .daemon
        .service()?;
    assert_eq!((paused.tiers[3].evicted, paused.tiers[3].would_evict), (0, 0));
    Ok(())
}

fn a_pause_of_the_server_closes_and_refuses_nothing() -> Result<()> {
    let rig = Rig::new(&web("evict = [\"P3\"]"), &[])?;
    let server = start_server(&rig)?;
    let open: Vec<_> = (0..100).map(|_| rig.connect(Tier::P3)).collect::<Result<_, _>>()?;
    // 30% of capacity: 40 requests a second on new connections, and 20 on the open ones.
    let load = Load { deadline: secs(5), ..Load::new(at(false, PORT), &[(secs(12), [10.0; 4])]) };
    let (records, survivors) = thread::scope(|scope| {
        let newcomers = scope.spawn(|| load.run(&rig.pair.client));
        let user = |(mut stream, place): (_, u32)| {
            scope.spawn(move || {
                [millis(50) * place, secs(5), secs(5)].into_iter().all(|pause| {
                    sleep(pause);
                    wire::keep_alive_request(&mut stream).is_ok()
                })
            })
        };
        let users: Vec<_> = open.into_iter().zip(0..).map(user).collect();
        sleep(secs(4));
        server.0.signal(Signal::STOP)?;
        sleep(millis(1500));
        server.0.signal(Signal::CONT)?;
        let survivors = users.into_iter().flat_map(|user| user.join()).filter(|it| *it).count();
        anyhow::Ok((newcomers.join().expect("no panic")?, survivors))
    })?;
    let tiers = rig.daemon.service()?.tiers;
    let harmed: u64 = tiers.iter().map(|tier| tier.shed + tier.evicted).sum();
    let failed = records.0.iter().filter(|record| record.latency.is_none()).count();
    assert_eq!((survivors, harmed, failed), (100, 0, 0), "{}", rig.daemon.log());
    Ok(())
}
