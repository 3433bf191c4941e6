//! One case, once, on fresh hosts.

use std::{
    fmt, fs,
    net::TcpListener,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use lab::{
    daemon::{Daemon, Files, shedder},
    host::{CROWD, Host, Pair},
    load::Protocol,
    millis,
    peers::Peer,
    proxies::{Proxy, ROUTES},
    server::listen,
    servers::{Capacity, METRICS, PORT, Running},
};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{
    cases::{Case, Extra, Incident, Traffic},
    gateway::Gateway,
    outcome::Outcome,
    plan::{Plan, STUCK_PORT},
    timeline::{self, Timeline, sleep_until},
};
use crate::bench::figures::Steal;

/// When the daemon is restarted, after the onset: inside the measured window.
const RESTART_AFTER: Duration = millis(2500);
/// When a daemon that starts late is to be ready, after the onset.
const LATE_START_AFTER: Duration = millis(1200);
/// For the client to draw its schedule.
const LEAD: Duration = millis(150);
/// The CPU that a request beyond capacity takes, on a slow virtual machine.
const EXCESS_COST: Duration = Duration::from_micros(250);
/// What a trial takes even with no load.
const BASE_CPU: f64 = 0.06;

pub struct Trial<'a> {
    pub case: &'a Case,
    pub plan: Plan,
    pub round: usize,
    pub has_shedder: bool,
    /// Where to keep the daemon's log and the timeline.
    pub logs: Option<&'a Path>,
}

impl fmt::Display for Trial<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let guard = if self.has_shedder { "shedder" } else { "none" };
        write!(out, "{}.{guard}.{}", self.case.name, self.round)
    }
}

impl Trial<'_> {
    /// The share of the servers' CPU that it needs. Starting a program midway takes all of it.
    pub fn cpu(&self) -> f64 {
        let starts_program = match self.case.incident {
            Incident::Restart => true,
            Incident::PinnedRestart | Incident::LateStart => self.has_shedder,
            _ => false,
        };
        let Capacity { rate, cpu } = self.plan.capacity;
        let peak = self.plan.peak_rate();
        // Under TLS most of the work is the handshake, which comes before any queue.
        let shakes_hands = matches!(self.plan.load.protocol, Protocol::Tls | Protocol::Http2);
        let each = if shakes_hands { cpu / rate } else { EXCESS_COST.as_secs_f64() };
        let excess =
            (peak - rate).max(0.0) * each * if self.case.gateway.is_some() { 2.0 } else { 1.0 };
        if starts_program { 1.0 } else { BASE_CPU + cpu * (peak / rate).min(1.0) + excess }
    }

    /// Defaults, with the client's marks trusted.
    fn config(&self, server: &Running) -> String {
        let case = self.case;
        if let Some(proxy) = case.proxy() {
            let (directory, group) = (
                server.directory(),
                if proxy == Proxy::Nginx { ", group = 'www-data'" } else { "" },
            );
            return format!(
                "[[service]]\nname = 'web'\nports = [{PORT}]\nobserve-sockets = ['{}/php.sock']\ndecide = {{ listen = '{}'{group} }}\n{ROUTES}",
                directory.display(),
                proxy.asks_at(directory)
            );
        }
        let ports =
            if case.traffic == Traffic::StuckPort { vec![PORT, STUCK_PORT] } else { vec![PORT] };
        let signals = case.signal.map_or(String::new(), |signal| match signal {
            Extra::Latency(limit) => {
                format!("signals.latency = {{ limit = \"{}ms\" }}", limit.as_millis())
            }
            Extra::Scraped => format!(
                "signals.app.waiting = {{ limit = {}, scrape = \"http://{METRICS}/metrics\", \
                 metric = \"pool_waiting\" }}",
                case.server.workers
            ),
        });
        let keys = [
            Some(format!("name = 'web'\nports = {ports:?}\n{signals}")),
            case.requests.map(|action| format!("shed = 'requests'\naction = '{action}'")),
            case.fair_share.then(|| "fair-share = true".into()),
            case.gateway.map(|_| Gateway::rules()),
        ];
        let keys: Vec<_> = keys.into_iter().flatten().collect();
        format!("trust-dscp = ['192.0.2.0/24', '{CROWD}']\n[[service]]\n{}", keys.join("\n"))
    }

    fn keep(&self, extension: &str, text: impl FnOnce() -> String) -> Result<()> {
        let Some(logs) = self.logs else { return Ok(()) };
        Ok(fs::write(logs.join(format!("{self}.{extension}")), text())?)
    }
}

/// The daemon of a trial, which may start late, twice or never.
struct Guard {
    /// Until the daemon has them.
    files: Option<Files>,
    daemon: Option<Daemon>,
    /// In the benchmark's own bpffs.
    pins: TempDir,
}

impl Guard {
    fn start(&mut self, trial: &Trial, host: &Host) -> Result<()> {
        let (pins, mut flags) = (self.pins.path().join("shedder"), Vec::new());
        if trial.case.incident == Incident::PinnedRestart {
            flags.extend(["--pin", pins.to_str().context("not UTF-8")?]);
        }
        if trial.logs.is_some() {
            flags.extend(["--log-level", "debug"]);
        }
        if let Some(daemon) = &mut self.daemon {
            daemon.process.stop(Signal::TERM)?;
            daemon.restart(host, &flags)?;
        } else if let Some(files) = self.files.take_if(|_| trial.has_shedder) {
            let mut command = files.run(host.command(shedder()), &flags)?;
            self.daemon = Some(Daemon::launch(&mut command, files)?);
        }
        Ok(())
    }
}

/// A trial's hosts, and what runs there.
pub struct Stage<'a> {
    trial: &'a Trial<'a>,
    incident_at: Duration,
    guard: Guard,
    socket: PathBuf,
    server: Running,
    _stuck: Option<TcpListener>,
    _gateway: Option<Peer>,
    pair: Pair,
}

impl<'a> Stage<'a> {
    pub fn set(trial: &'a Trial) -> Result<Self> {
        let (case, pair) = (trial.case, Pair::new()?);
        pair.add_crowd()?;
        let server = Running::start(case.server, &pair)?;
        let files = Files::new(&trial.config(&server))?;
        let socket = files.path("control.sock");
        let _stuck = (case.traffic == Traffic::StuckPort)
            .then(|| pair.server.enter(|| listen(STUCK_PORT)))
            .transpose()?;
        let _gateway = case.gateway.map(|it| it.start(&pair, case.server.workers)).transpose()?;
        let pins = tempfile::Builder::new().prefix("servers-").tempdir_in("/sys/fs/bpf")?;
        let mut guard = Guard { files: Some(files), daemon: None, pins };
        let mut incident_at = trial.plan.event.start;
        if case.incident == Incident::PinnedRestart {
            incident_at += RESTART_AFTER;
        }
        if case.incident != Incident::LateStart {
            guard.start(trial, &pair.server)?;
        } else if trial.has_shedder {
            // The backlog must not depend on how long this machine takes to load the programs.
            let start = Instant::now();
            let rehearsal = Daemon::start(&pair.server, &trial.config(&server), &[])?;
            incident_at = (incident_at + LATE_START_AFTER).saturating_sub(start.elapsed());
            drop(rehearsal);
        }
        Ok(Self { trial, incident_at, guard, socket, server, _stuck, _gateway, pair })
    }

    pub fn play(&mut self) -> Result<Outcome> {
        let (timeline, trial) = (self.record(), self.trial);
        if let Some(daemon) = &self.guard.daemon {
            trial.keep("log", || daemon.log())?;
        }
        let timeline = timeline?;
        trial.keep("timeline", || timeline.text(&trial.plan.event))?;
        if let Some(daemon) = &self.guard.daemon {
            // A daemon that has died refuses nothing, which must not pass for a good result.
            daemon.run("status").with_context(|| daemon.log())?;
        }
        Ok(Outcome::of(trial.case, &trial.plan, &timeline))
    }

    fn record(&mut self) -> Result<Timeline> {
        let Self { trial, incident_at, guard, socket, server, pair, .. } = self;
        let (Plan { load, background, .. }, steal) = (&trial.plan, Steal::start()?);
        let (start, began) = (Instant::now() + LEAD, SystemTime::now() + LEAD);
        thread::scope(|scope| {
            let client =
                scope.spawn(|| load.run_beside(background.as_ref(), &pair.client, Some(start)));
            let watcher = scope.spawn(|| timeline::watch(socket, start, load.lasting()));
            sleep_until(start + *incident_at);
            play_incident(trial, &pair.server, server, guard)?;
            let (records, background) = client.join().expect("no panic")?;
            let statuses = watcher.join().expect("no panic");
            Ok(Timeline { began, records, background, statuses, steal: steal.percent()? })
        })
    }
}

fn signal_all(processes: &[Pid], signal: Signal) -> Result<()> {
    Ok(processes.iter().try_for_each(|pid| kill_process(*pid, signal))?)
}

fn play_incident(
    trial: &Trial,
    host: &Host,
    server: &mut Running,
    guard: &mut Guard,
) -> Result<()> {
    match trial.case.incident {
        Incident::None => Ok(()),
        Incident::Reload(boot) => {
            server.slow_down_boot(boot)?;
            signal_all(&[server.front.master()?], Signal::HUP)
        }
        Incident::Restart => server.front.restart(host),
        Incident::Pause(lasting) => {
            let tree = server.backend.as_ref().unwrap_or(&server.front);
            let workers = Some(tree.workers()?).filter(|it| !it.is_empty());
            let workers = workers.unwrap_or(vec![tree.master()?]);
            signal_all(&workers, Signal::STOP)?;
            thread::sleep(lasting);
            signal_all(&workers, Signal::CONT)
        }
        Incident::StuckWorker => {
            signal_all(&[*server.front.workers()?.first().context("no worker")?], Signal::STOP)
        }
        Incident::PinnedRestart | Incident::LateStart => guard.start(trial, host),
    }
}
