//! Reloads, restarts, a flood of sources, and then steady traffic under random faults.

use std::{
    io::{PipeReader, Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    thread::sleep,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use lab::{
    cgroup::Cgroup,
    daemon::{Daemon, Files, shedder},
    endurance::{self, PORT},
    host::{Pair, Process},
    millis, secs, wire,
};
use rustix::process::Signal;
use shedder_common::Tier;

const PIN: &str = "/sys/fs/bpf/soak";

#[derive(clap::Args)]
pub struct Soak {
    #[arg(long, default_value_t = 10)]
    minutes: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Leave out the reloads, restarts and flood of sources that come first
    #[arg(long)]
    only_faults: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Fault {
    Stop,
    BadReload,
    Reload,
    CgroupComesOrGoes,
    LogPipeFills,
    LogPipeDrains,
    StalledClients,
    Flood,
    /// Last, so that it can be left out.
    Kill,
}

struct Rig<'a> {
    pair: &'a Pair,
    daemon: Daemon,
    config: String,
    /// The daemon's standard error, which is read only now and then.
    log: PipeReader,
    cgroup: Option<Cgroup>,
    stalled: Vec<std::os::fd::OwnedFd>,
}

fn command(pair: &Pair, files: &Files) -> Result<(std::process::Command, PipeReader)> {
    let (log, writer) = std::io::pipe()?;
    rustix::fs::fcntl_setfl(&log, rustix::fs::OFlags::NONBLOCK)?;
    let mut command =
        files.run(pair.server.command(shedder()), &["--pin", PIN, "--log-level", "debug"])?;
    command.stderr(writer);
    Ok((command, log))
}

impl Rig<'_> {
    fn inflict(&mut self, fault: Fault, random: &mut fastrand::Rng) -> Result<()> {
        let Self { pair, daemon, .. } = self;
        match fault {
            Fault::Kill => {
                daemon.process.stop(Signal::KILL)?;
                let (mut command, log) = command(pair, &daemon.files)?;
                (daemon.process, self.log) = (Process::spawn(&mut command)?, log);
                daemon.wait_for_start()?;
            }
            Fault::Stop => {
                daemon.process.signal(Signal::STOP)?;
                sleep(millis(random.u64(..3000)));
                daemon.process.signal(Signal::CONT)?;
            }
            Fault::BadReload => {
                daemon.files.configure(&self.config.replace("ports", "prots"))?;
                ensure!(daemon.run("reload").is_err(), "a bad file was accepted");
                daemon.files.configure(&self.config)?;
            }
            Fault::Reload => daemon.process.signal(Signal::HUP)?,
            Fault::CgroupComesOrGoes => {
                self.cgroup = self.cgroup.is_none().then(|| Cgroup::new("soak")).transpose()?
            }
            // Each override logs a line: more than the pipe and the daemon's queue hold together.
            Fault::LogPipeFills => (0..2500).try_for_each(|_| daemon.keep(Tier::P0))?,
            // This ends with an error once the pipe is empty.
            Fault::LogPipeDrains => _ = self.log.read_to_end(&mut Vec::new()),
            Fault::StalledClients => {
                self.stalled.clear();
                for _ in 0..50 {
                    let mut control = UnixStream::connect(daemon.files.path("control.sock"))?;
                    let mut metrics = pair.server.enter(|| TcpStream::connect("127.0.0.1:9473"))?;
                    // The daemon may have closed either already.
                    let _ = (control.write_all(b"{\"comm"), metrics.write_all(b"GET /met"));
                    self.stalled.extend([control.into(), metrics.into()]);
                }
            }
            Fault::Flood => wire::flood(&pair.client, PORT, Tier::P3, 10_000.0, secs(1))?,
        }
        daemon.keep(Tier::P0)
    }

    fn end_of_log(&mut self) -> String {
        let mut log = Vec::new();
        while self.log.read_to_end(&mut log).is_err() && log.len() > 60_000 {
            log.drain(..log.len() - 2000);
            sleep(millis(100));
        }
        String::from_utf8_lossy(&log[log.len().saturating_sub(2000)..]).into()
    }

    /// Resident megabytes, descriptors, bytes of BPF objects, and pins.
    fn footprint(&mut self) -> Result<(f64, usize, u64, usize)> {
        self.stalled.clear();
        sleep(secs(1));
        let (process, pins) = (&self.daemon.process, std::fs::read_dir(PIN)?.count());
        Ok((
            process.resident_megabytes()?,
            process.descriptors()?.len(),
            process.locked_bpf_bytes()?,
            pins,
        ))
    }
}

impl Soak {
    pub fn run(self) -> Result<()> {
        if !self.only_faults {
            println!("1,000 reloads and 100 pinned restarts: {:?}", endurance::churn(1000, 100)?);
            println!(
                "10,000,000 sources, (resident MB, BPF bytes): {:.1?}",
                endurance::distinct_sources(10_000_000)?
            );
        }
        let pair = &Pair::new()?;
        let config = format!(
            "trust-dscp = [\"192.0.2.2\"]\n[[service]]\nname = \"echo\"\nports = [{PORT}]\nsignals.latency.limit = \"1s\"
             [[service]]\nname = \"caged\"\nports = [81]\ncgroup = \"{}\"",
            Cgroup::name_for("soak")
        );
        let files = Files::new(&config)?;
        let (mut command, log) = command(pair, &files)?;
        let mut rig = Rig {
            pair,
            daemon: Daemon::launch(&mut command, files)?,
            config,
            log,
            cgroup: None,
            stalled: Vec::new(),
        };
        let (mut random, mut counts, mut footprints) =
            (fastrand::Rng::with_seed(self.seed), std::collections::BTreeMap::new(), Vec::new());
        let faults = Fault::value_variants();
        let steady = endurance::under_traffic(pair, || {
            // A kill would hide a leak, so one process lives through the last three fifths.
            for fifth in 0..5 {
                let start = Instant::now();
                while start.elapsed() < secs(self.minutes * 12) {
                    let fault = faults[random.usize(..faults.len() - usize::from(fifth >= 2))];
                    rig.inflict(fault, &mut random).with_context(|| {
                        format!("{fault:?}; the log ends:\n{}", rig.end_of_log())
                    })?;
                    *counts.entry(fault).or_insert(0) += 1;
                    sleep(millis(random.u64(..1000)));
                }
                footprints.push(rig.footprint()?);
                println!("(resident MB, descriptors, BPF bytes, pins): {:.1?}", footprints[fifth]);
            }
            Ok(())
        })?;
        println!("{} minutes of {counts:?}: {steady:?}", self.minutes);
        let (warm, last) = (footprints[2], footprints[4]);
        // The survey thread may have a file or two open at the moment of counting.
        ensure!(
            last.0 < warm.0 + 1.0 && last.1 <= warm.1 + 2 && (last.2, last.3) == (warm.2, warm.3),
            "the footprint grew"
        );
        Ok(())
    }
}
