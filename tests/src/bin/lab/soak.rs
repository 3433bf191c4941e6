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
    containers,
    daemon::{Daemon, Files, shedder},
    endurance::{self, PORT},
    host::{Pair, Process},
    load::{Connections, Load},
    millis,
    node::{Node, Tenant},
    proxies::{LOOPBACK, ROUTES},
    secs,
    servers::{Kind, Spec, threads::Quirk},
    wire,
};
use rustix::process::Signal;
use shedder_common::Tier;

const PIN: &str = "/sys/fs/bpf/soak";
const POOLED: Spec = Spec { cost: millis(1), ..Spec::of(Kind::Threads(Quirk::None)) };
const POOLED_PORT: u16 = 82;

#[derive(clap::Args)]
pub struct Soak {
    #[arg(long, default_value_t = 10)]
    minutes: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Leave out the reloads, restarts and flood of sources that come first
    #[arg(long)]
    only_faults: bool,
    /// Run only the faults, with shedder in tc mode
    #[arg(long)]
    tc: bool,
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
    ReplicaComesOrGoes,
    Requests,
    Questions,
    /// Last, so that it can be left out.
    Kill,
}

struct Rig<'a> {
    node: &'a Node,
    tenant: Option<Tenant>,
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
        let (pair, daemon) = (&self.node.pair, &mut self.daemon);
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
            Fault::ReplicaComesOrGoes => {
                self.tenant =
                    self.tenant.is_none().then(|| containers::tenant(self.node)).transpose()?;
                containers::wait_for_replicas(daemon, self.tenant.iter().count())?;
            }
            Fault::Requests => {
                // The pools fill, and then all but P0's requests are refused.
                daemon.keep(Tier::P3)?;
                let load = POOLED.load(&[(secs(1), [40.0; 4])]);
                let load = Load {
                    connections: Connections::KeptAlive,
                    target: (load.target.ip(), POOLED_PORT).into(),
                    ..load
                };
                let records = std::thread::scope(|scope| {
                    let client = scope.spawn(|| load.run(&pair.client));
                    sleep(millis(400));
                    daemon.keep(Tier::P0).and(client.join().expect("no panic"))
                })?;
                let [p0, .., p3] = records.by_tier(millis(600)..secs(1));
                ensure!(p0.served == p0.offered && p3.served == 0, "P0 {p0:?}, P3 {p3:?}");
            }
            Fault::Questions => {
                for (path, status) in
                    [("/checkout", "200"), ("/search", "503"), ("/\0", "503")].repeat(100)
                {
                    let (mut stream, mut answer) =
                        (pair.server.enter(|| TcpStream::connect(LOOPBACK))?, [0; 12]);
                    stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes())?;
                    stream.read_exact(&mut answer)?;
                    ensure!(
                        answer.ends_with(status.as_bytes()),
                        "{path} got {}",
                        answer.escape_ascii()
                    );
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
        (self.stalled, self.tenant) = (Vec::new(), None);
        containers::wait_for_replicas(&self.daemon, 0)?;
        sleep(secs(3));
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
        lab::daemon::AT_TC.store(self.tc, std::sync::atomic::Ordering::Relaxed);
        if !self.only_faults && !self.tc {
            println!("1,000 reloads and 100 pinned restarts: {:?}", endurance::churn(1000, 100)?);
            println!(
                "10,000,000 sources, (resident MB, BPF bytes): {:.1?}",
                endurance::distinct_sources(10_000_000)?
            );
        }
        let node = &Node::new()?;
        let pair = &node.pair;
        let mut pooled = pair.server.command(lab::binary("shedder-lab"));
        let _pooled =
            Process::spawn(pooled.args(["serve-threads", &POOLED_PORT.to_string(), "10", "none"]))?;
        let config = format!(
            "interfaces = ['nic0']\ntrust-dscp = [\"192.0.2.2\"]\n[[service]]\nname = \"echo\"\nports = [{PORT}]\nsignals.latency.limit = \"1s\"
             [[service]]\nname = \"caged\"\nports = [81]\ncgroup = \"{}\"
             [[service]]\nname = 'pooled'\nports = [{POOLED_PORT}]\nshed = 'requests'\naction = 'http-503'
             [[service]]\nname = 'replicas'\nports = [80]\nattach = 'inside'\ncgroup = '{}'
             [[service]]\nname = 'asked'\nports = [83]\ndecide.listen = '{LOOPBACK}'\n{ROUTES}",
            Cgroup::name_for("soak"),
            Cgroup::name_for("docker-*.scope")
        );
        let files = Files::new(&config)?;
        let (mut command, log) = command(pair, &files)?;
        let mut rig = Rig {
            node,
            tenant: None,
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
            rig.daemon.keep(Tier::P0)?;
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
