//! What many tests start from.

use std::{
    fmt,
    net::{SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    process::Command,
    thread,
};

use anyhow::{Result, bail};
pub use lab::documented;
use lab::{
    daemon::{Daemon, NO_SIGNALS},
    host::{Host, Pair, address},
    server, wire,
};
use shedder::{
    config::{Mode, Source},
    datapath::{Loaded, Program, Timing, test_run, test_run_split},
    rules::{Ids, compile, native::NativeMaps, native_tracker::NativeTracker},
};
use shedder_common::{
    Tier,
    gate::Meter,
    protocol::{Marks, Side},
};

pub const PORT: u16 = 8080;
pub const TRUST: &str = "trust-dscp = [\"192.0.2.2\", \"2001:db8::2\"]\n";

/// The test cannot run here.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "skipped: {}", self.0)
    }
}

impl std::error::Error for Skip {}

pub fn need(programs: &[&str]) -> Result<()> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    match programs.iter().find(|program| {
        !std::env::split_paths(&path).any(|directory| directory.join(program).exists())
    }) {
        Some(program) => bail!(Skip(format!("{program} is not installed"))),
        None => Ok(()),
    }
}

pub fn captures() -> Result<Vec<PathBuf>> {
    let Some(directory) = std::env::var_os("SHEDDER_CAPTURES") else {
        bail!(Skip("SHEDDER_CAPTURES does not name a folder of packet captures".into()));
    };
    let paths = std::fs::read_dir(directory)?.flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|kind| kind == "pcap" || kind == "pcapng"))
        .collect();
    paths.sort();
    assert!(!paths.is_empty(), "SHEDDER_CAPTURES has no captures");
    Ok(paths)
}

/// A service `web` on [`PORT`] that trusts the client, with more keys.
pub fn web(keys: &str) -> String {
    format!("{TRUST}[[service]]\nname = \"web\"\nports = [{PORT}]\n{keys}\n")
}

/// The same with no signals, so that only an override sheds.
pub fn manual(keys: &str) -> String {
    web(&format!("{NO_SIGNALS}\n{keys}"))
}

pub fn at(v6: bool, port: u16) -> SocketAddr {
    (address(v6, 1), port).into()
}

/// The exit status and all the output of a command.
pub fn outcome(command: &mut Command) -> Result<(Option<i32>, String)> {
    let output = command.stderr(std::process::Stdio::piped()).output()?;
    Ok((
        output.status.code(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    ))
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// Runs `work` on each item at once.
pub fn together<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no panic")).collect()
    })
}

/// How many tiers, from P0 down, can connect from `client`. Panics if any does out of turn,
/// so it is not for polling while the keep-tier changes.
pub fn tiers_connecting(client: &Host, target: SocketAddr) -> usize {
    let connected =
        together(&Tier::ALL, |tier| wire::connect(client, target, None, Some(*tier)).is_ok());
    assert!(connected.is_sorted_by(|higher, lower| higher >= lower), "{connected:?}");
    connected.iter().filter(|connected| **connected).count()
}

/// A client, and a server with a daemon.
pub struct Rig {
    pub daemon: Daemon,
    pub pair: Pair,
}

impl Rig {
    pub fn new(config: &str, flags: &[&str]) -> Result<Self> {
        let pair = Pair::new()?;
        Ok(Self { daemon: Daemon::start(&pair.server, config, flags)?, pair })
    }

    pub fn listen(&self, port: u16) -> Result<TcpListener> {
        Ok(self.pair.server.enter(|| server::listen(port))?)
    }

    pub fn connect(&self, tier: Tier) -> std::io::Result<TcpStream> {
        wire::connect(&self.pair.client, at(false, PORT), None, Some(tier))
    }

    pub fn tiers_connecting(&self) -> usize {
        tiers_connecting(&self.pair.client, at(false, PORT))
    }

    pub fn scrape(&self) -> Result<String> {
        scrape(&self.pair.server)
    }
}

pub fn scrape(host: &Host) -> Result<String> {
    use std::io::{Read, Write};
    let (mut stream, mut text) =
        (host.enter(|| TcpStream::connect("127.0.0.1:9473"))?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n")?;
    stream.read_to_string(&mut text)?;
    Ok(text)
}

/// One configuration in the loaded program and in the native logic, with no interface.
pub struct Twins {
    pub kernel: Loaded,
    pub native: NativeMaps,
    pub ids: Ids,
    mode: Mode,
    tracking: Option<(Timing, NativeTracker)>,
    /// The most bytes that a frame has in its first buffer.
    pub linear: Option<u32>,
}

impl Twins {
    /// At XDP, unless daemons are to start in tc mode.
    pub fn new(config: &str) -> Result<Self> {
        let is_tc = lab::daemon::AT_TC.load(std::sync::atomic::Ordering::Relaxed);
        let mode = if is_tc { Mode::Tc } else { Mode::Native };
        let config = Source::default().parse(config)?;
        let ids = Ids::default().carried_to(&config);
        let (compiled, mut kernel) = (compile(&config, &ids)?, Program::load(mode)?);
        kernel.program.install(&compiled)?;
        Ok(Self {
            kernel,
            native: NativeMaps::new(compiled),
            ids,
            mode,
            tracking: None,
            linear: None,
        })
    }

    /// With the tracker, which [`Self::drops`] gives what passes.
    pub fn tracking(config: &str) -> Result<Self> {
        let mut twins = Self::new(config)?;
        twins.tracking = Some((twins.kernel.program.load_timing()?, NativeTracker::default()));
        Ok(twins)
    }

    /// What the tracker reports of a frame, in the kernel and natively.
    pub fn track(&mut self, side: Side, frame: &[u8]) -> Result<[Vec<Marks>; 2]> {
        let Some((Timing { hooks, feed }, native)) = &mut self.tracking else {
            return Ok([vec![], vec![]]);
        };
        test_run(hooks.program(side), frame, &mut [], 1)?;
        let natively = native.track(&self.native, frame, frame.len());
        Ok([feed.drain(shedder::clock::now()).events, &natively]
            .map(|it| it.iter().map(|it| it.marks).collect()))
    }

    /// Runs a frame through the loaded program under a fresh lease. Returns the action and the frame after it.
    pub fn run(&mut self, keep: Tier, frame: &[u8]) -> Result<(u32, Vec<u8>)> {
        for name in self.ids.services.keys() {
            self.kernel.gates.set(self.ids.service(name), keep, Meter::default())?;
        }
        self.kernel.gates.pulse()?;
        let (is_xdp, mut out) = (self.mode != Mode::Tc, vec![0; frame.len() + 256]);
        let program = if is_xdp { self.kernel.program.xdp()? } else { self.kernel.program.tc()? };
        // The kernel makes no socket buffer of more than a page in one piece.
        let linear = self.linear.or((!is_xdp && frame.len() > 3000).then_some(3000));
        let run = match linear.filter(|linear| frame.len() > *linear as usize) {
            Some(linear) => test_run_split((program, is_xdp), frame, linear, &mut out)
                .map_err(|error| Skip(format!("this kernel runs no split frame: {error}")))?,
            None => test_run(program, frame, &mut out, 1)?,
        };
        out.truncate(run.len);
        Ok((if is_xdp { run.action } else { wire::as_xdp_action(run.action) }, out))
    }

    /// Whether the frame is dropped, on which both must agree. What passes must be unchanged.
    pub fn drops(&mut self, keep: Tier, frame: &[u8], name: &str) -> Result<bool> {
        use shedder_common::verdict::{Verdict, decide};
        self.native.set_keep_tier(keep);
        let (action, after) = self.run(keep, frame)?;
        let natively = match decide(frame, &self.native).verdict {
            Verdict::Drop => wire::XDP_DROP,
            Verdict::Pass => wire::XDP_PASS,
            other => bail!("{name}: {other:?}"),
        };
        assert_eq!(action, natively, "{name} at keep-tier {keep}: {frame:02x?}");
        assert!(after == frame, "{name} was changed");
        if action == wire::XDP_PASS {
            self.track(Side::Client, frame)?;
        }
        Ok(action == wire::XDP_DROP)
    }
}
