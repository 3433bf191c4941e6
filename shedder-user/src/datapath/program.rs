//! Loading the admission program, and giving it rules.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, MapData},
    programs::Xdp,
};
use shedder_common::{flow::Keys, maps::Settings, rules::Rules};

use super::{
    Counters, Gates, OpenTiers, Samples,
    object::{ADMISSION, CLOCK_PROGRAM, PROGRAM, Plain, take_map},
    pins::Pins,
    sys,
    timing::Timing,
};
use crate::{clock, privileges, rules::Compiled};

pub type DebugLog = aya_log::EbpfLogger<&'static dyn log::Log>;

/// The loaded admission program. Until rules are installed it passes everything.
pub struct Program {
    ebpf: Ebpf,
    rules: [Array<MapData, Plain<Rules>>; 2],
    settings_map: Array<MapData, Plain<Settings>>,
    settings: Settings,
    stagings: u64,
}

/// Rules that are written but not in force. Dropping it abandons them.
#[must_use]
pub struct Staged {
    features: u64,
    number: u64,
}

/// All that a load gives, in the parts that different threads use.
pub struct Loaded {
    pub program: Program,
    pub gates: Gates,
    pub counters: Counters,
    pub samples: Samples,
    pub open_tiers: OpenTiers,
    /// Present if debug lines are logged.
    pub debug_log: Option<DebugLog>,
}

impl Program {
    /// Loads the program, counting on in the pinned counters if there are any that it can read.
    pub fn load(pins: Option<&Pins>) -> Result<Loaded> {
        privileges::require(&privileges::TO_LOAD, "loading the XDP program")?;
        let debug = log::log_enabled!(log::Level::Debug);
        // The verifier removes the logging code when this constant is zero.
        let level = if debug { log::Level::Debug as u8 } else { 0 };
        let mut loader = EbpfLoader::new();
        // The program uses no kernel types, and parsing their description takes 20 MB.
        loader.btf(None).verifier_log_level(aya::VerifierLogLevel::STATS).override_global(
            aya_log::LEVEL,
            &level,
            true,
        );
        for (name, path) in pins.into_iter().flat_map(Pins::reusable_maps) {
            loader.map_pin_path(name, path);
        }
        let mut ebpf = loader.load(ADMISSION).context(REFUSED)?;
        drop(loader);
        for name in [PROGRAM, CLOCK_PROGRAM] {
            let program: &mut Xdp =
                ebpf.program_mut(name).context("no program in the BPF object")?.try_into()?;
            program.load().context(REFUSED)?;
        }

        let mut secret = [0; size_of::<Keys>()];
        rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
        let settings = Settings {
            features: 0,
            zero: 0,
            tick_ns: clock::coarse_step().as_nanos() as u64,
            keys: Keys::from_random(secret),
        };
        let debug_log = debug.then(|| DebugLog::init(&mut ebpf)).transpose()?;
        let (gates, counters, samples) =
            (Gates::new(&mut ebpf)?, Counters::new(&mut ebpf)?, Samples::new(&mut ebpf)?);
        let open_tiers = OpenTiers::new(&mut ebpf, settings.keys)?;
        let rules = [take_map(&mut ebpf, ".bss.rules0")?, take_map(&mut ebpf, ".bss.rules1")?];
        let mut settings_map: Array<_, _> = take_map(&mut ebpf, ".bss.settings")?;
        // The program's clock stands still without them, and a gate may be written before any rules.
        settings_map.set(0, Plain(settings), 0)?;
        Ok(Loaded {
            program: Self { ebpf, rules, settings_map, settings, stagings: 0 },
            gates,
            counters,
            samples,
            open_tiers,
            debug_log,
        })
    }

    /// Loads the programs that time requests under these rules. It works once, and needs the same
    /// privileges as [`Self::load`]. After an error the admission program is as it was.
    pub fn load_timing(&mut self) -> Result<Timing> {
        Timing::load(&mut self.ebpf)
    }

    /// Stages new rules and switches to them.
    pub fn install(&mut self, compiled: &Compiled) -> Result<()> {
        let staged = self.stage(compiled)?;
        self.switch(staged)
    }

    /// Writes the copy of the rules that is not in force, which no packet sees.
    pub fn stage(&mut self, compiled: &Compiled) -> Result<Staged> {
        self.stagings += 1;
        let next = !self.settings.features & Settings::SECOND_RULES;
        let rules: &Plain<Rules> = bytemuck::TransparentWrapper::wrap_ref(&*compiled.rules);
        self.rules[usize::from(next != 0)]
            .set(0, rules, 0)
            .context("cannot write the new rules")?;
        Ok(Staged { features: compiled.features | next, number: self.stagings })
    }

    /// Puts the rules last staged in force, in one step. Returns once no packet can still see the
    /// old ones; after an error they stay in force.
    pub fn switch(&mut self, staged: Staged) -> Result<()> {
        ensure!(staged.number == self.stagings, "other rules have been staged since these");
        // Only the lowest byte changes, so the write cannot tear.
        let settings = Settings { features: staged.features, ..self.settings };
        self.settings_map.set(0, Plain(settings), 0).context("cannot switch to the new rules")?;
        self.settings = settings;
        // This waits for an RCU grace period. A kernel with nohz_full CPUs refuses it.
        if rustix::thread::membarrier(rustix::thread::MembarrierCommand::Global).is_err() {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        Ok(())
    }

    fn xdp(&self) -> &Xdp {
        self.ebpf
            .program(PROGRAM)
            .and_then(|program| program.try_into().ok())
            .expect("`load` found it")
    }

    pub fn id(&self) -> Result<u32> {
        Ok(self.xdp().info()?.id())
    }

    /// Runs the program on a frame without any interface. Returns the XDP action and the frame after it.
    pub fn test_run(&self, frame: &[u8]) -> Result<(u32, Vec<u8>)> {
        let mut out = vec![0; frame.len() + 256];
        let run = sys::test_run(self, frame, &mut out, 1)?;
        out.truncate(run.len);
        Ok((run.action, out))
    }
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.xdp().fd().expect("`load` loaded it").as_fd()
    }
}

/// A newer compiler can emit code that an older kernel's verifier refuses.
const REFUSED: &str = concat!(
    "the kernel refused the XDP program; shedder needs Linux 6.1 or later with BPF enabled, ",
    "and to be built with Rust ",
    env!("CARGO_PKG_RUST_VERSION"),
    " (this was built with ",
    env!("SHEDDER_RUSTC"),
    ")"
);
