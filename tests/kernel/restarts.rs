//! What becomes of a closed gate when a pinned daemon stops, and when the next one starts.

use std::{
    fs,
    net::TcpListener,
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::Result;
use lab::{
    daemon::{AT_TC, Daemon, shedder},
    host::{Pair, output},
    millis,
    page::Page,
    secs, wire,
};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::{
    rig::{PORT, Rig, assert_has, at},
    scraping::scraping,
};

crate::tests![
    the_laws_gate_stands_for_the_rest_of_its_lease_and_no_successor_prolongs_it,
    the_next_daemon_carries_on_with_no_gap,
    an_override_a_pause_and_detach_open_the_gate_at_once,
    another_name_or_other_ports_begin_with_an_open_gate,
    pins_with_no_memories_or_unknown_ones_open_whole,
];

/// A lease is 2 s and is renewed five times a second; the rest is slack for a busy machine.
const SURELY_STANDS: Duration = millis(1500);
const SURELY_LAPSED: Duration = millis(2100);

/// With its mode named, a daemon has one admission program verified, not two, and starts in time on a slow machine.
fn flags(pins: &str) -> [&str; 4] {
    ["--pin", pins, "--mode", if AT_TC.load(Ordering::Relaxed) { "tc" } else { "native" }]
}

/// A pinned daemon whose law sheds, because of what a page says.
struct Overloaded {
    rig: Rig,
    page: Page,
    config: String,
    pins: String,
    _listener: TcpListener,
}

impl Overloaded {
    fn new(name: &str) -> Result<Self> {
        let (pair, pins) = (Pair::new()?, format!("/sys/fs/bpf/{name}"));
        let page = Page::start(&pair.server, "m 128\n")?;
        let keys = "law = \"ladder\"\naction = \"reset\"";
        let config = scraping(&[("a", &page.url()?, "metric = \"m\"")], keys);
        let rig = Rig { daemon: Daemon::start(&pair.server, &config, &flags(&pins))?, pair };
        let overloaded = Self { _listener: rig.listen(PORT)?, rig, page, config, pins };
        overloaded.wait_for_shedding().map(|()| overloaded)
    }

    fn wait_for_shedding(&self) -> Result<()> {
        let sheds = self.rig.daemon.wait_until("the law sheds", secs(10), |service| {
            service.keep_tier == 0 && service.pressure.is_some()
        });
        sheds.map(drop)
    }

    fn restart(&mut self) -> Result<()> {
        self.rig.daemon.restart(&self.rig.pair.server, &flags(&self.pins))
    }

    fn admits(&self) -> bool {
        self.rig.connect(Tier::P3).is_ok()
    }

    /// Stops the daemon, and perhaps starts the next, while a P3 client keeps trying. Returns when
    /// that first got in, if it did, and when the next daemon answered; both from the stop.
    fn watch(&mut self, signal: Signal, restarts: bool) -> Result<(Option<Duration>, Duration)> {
        let (Rig { daemon, pair }, is_over) = (&mut self.rig, AtomicBool::new(false));
        let (start, mut admitted_at) = (Instant::now(), None);
        let restarted = thread::scope(|scope| {
            scope.spawn(|| {
                while admitted_at.is_none() && !is_over.load(Ordering::Relaxed) {
                    let tried = wire::connect(&pair.client, at(false, PORT), None, Some(Tier::P3));
                    admitted_at = tried.is_ok().then(|| start.elapsed());
                    sleep(millis(1));
                }
            });
            let mut outcome = daemon.process.stop(signal).map(drop);
            let stopped = Instant::now();
            if restarts {
                outcome = outcome.and_then(|()| daemon.restart(&pair.server, &flags(&self.pins)));
            }
            let restarted = start.elapsed();
            sleep(SURELY_LAPSED.saturating_sub(stopped.elapsed()));
            is_over.store(true, Ordering::Relaxed);
            outcome.map(|()| restarted)
        })?;
        Ok((admitted_at, restarted))
    }
}

fn the_laws_gate_stands_for_the_rest_of_its_lease_and_no_successor_prolongs_it() -> Result<()> {
    for signal in [Signal::TERM, Signal::KILL] {
        for restarts in [false, true] {
            let mut it = Overloaded::new(&format!("standing-{}-{restarts}", signal.as_raw()))?;
            // The last value outlasts this, and the next daemon never gets one.
            it.page.answer(None);
            let (admitted_at, _) = it.watch(signal, restarts)?;
            let stood = admitted_at.is_none_or(|at| at > SURELY_STANDS);
            assert!(stood && it.admits(), "{signal:?}: {admitted_at:?}\n{}", it.rig.daemon.log());
        }
    }
    Ok(())
}

fn the_next_daemon_carries_on_with_no_gap() -> Result<()> {
    let mut it = Overloaded::new("no-gap")?;
    for signal in [Signal::TERM, Signal::KILL] {
        let earlier = it.rig.daemon.log().len();
        let (admitted_at, restarted) = it.watch(signal, true)?;
        let log = it.rig.daemon.log().split_off(earlier);
        println!("{signal:?}: back after {restarted:?}, first admitted at {admitted_at:?}");
        if restarted < SURELY_STANDS {
            assert_has(&log, &["carrying on from the last daemon's keep-tier 0"]);
            assert_eq!(admitted_at, None, "{signal:?}\n{log}");
        } else {
            // Only the lease is promised to a daemon that starts so slowly.
            assert!(admitted_at.is_none_or(|at| at > SURELY_STANDS), "{signal:?}\n{log}");
        }
        it.wait_for_shedding()?;
        assert!(!it.admits());
    }
    Ok(())
}

fn an_override_a_pause_and_detach_open_the_gate_at_once() -> Result<()> {
    let mut it = Overloaded::new("at-once")?;
    it.rig.daemon.keep(Tier::P0)?;
    it.rig.daemon.process.stop(Signal::TERM)?;
    assert!(it.admits(), "an override outlasted its daemon");

    it.restart()?;
    it.wait_for_shedding()?;
    it.page.answer(None);
    it.rig.daemon.process.stop(Signal::KILL)?;
    it.restart()?;
    it.rig.daemon.run("pause")?;
    assert!(it.admits(), "a pause left a carried gate closed");

    it.page.show("m 128\n");
    it.rig.daemon.run("resume")?;
    it.wait_for_shedding()?;
    it.rig.daemon.process.stop(Signal::TERM)?;
    assert!(!it.admits());
    output(it.rig.pair.server.command(shedder()).args(["detach", "--pin", &it.pins]))?;
    assert!(it.admits() && !fs::exists(&it.pins)?);
    Ok(())
}

fn another_name_or_other_ports_begin_with_an_open_gate() -> Result<()> {
    for (from, to) in [("\"web\"", "\"shop\""), ("[8080]", "[8080, 81]")] {
        let mut it = Overloaded::new(&format!("changed-{}", to.len()))?;
        it.page.answer(None);
        it.rig.daemon.files.configure(&it.config.replace(from, to))?;
        it.rig.daemon.process.stop(Signal::TERM)?;
        it.restart()?;
        assert!(it.admits() && !it.rig.daemon.service()?.shedding, "{to}");
    }
    Ok(())
}

fn pins_with_no_memories_or_unknown_ones_open_whole() -> Result<()> {
    let mut it = Overloaded::new("no-memories")?;
    let (link, memories) =
        (wire::pinned_link_id(&it.pins)?, format!("{}/layout-2/MEMORIES", it.pins));
    for (is_unknown, admitted) in [(false, 1), (true, 2)] {
        it.rig.connect(Tier::P0)?;
        it.rig.daemon.process.stop(Signal::TERM)?;
        fs::remove_file(&memories)?;
        if is_unknown {
            aya::maps::Array::<_, u64>::create(1, 0)?.pin(&memories)?;
        }
        it.restart()?;
        let counted = it.rig.daemon.service()?.tiers[0].admitted;
        assert_eq!((counted, wire::pinned_link_id(&it.pins)?), (admitted, link));
        it.wait_for_shedding()?;
        it.rig.daemon.process.stop(Signal::TERM)?;
        assert!(!it.admits(), "the gate was not remembered");
        it.restart()?;
    }
    Ok(())
}
