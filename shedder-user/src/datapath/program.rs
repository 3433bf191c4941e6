//! Loading the admission program, and giving it rules.

use std::{
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, MapData},
    programs::Xdp,
};
use shedder_common::{flow::Keys, maps::Settings, rules::Rules};

use super::{
    Counters, Gates, Judge, OpenTiers, Samples,
    inside::InsideHooks,
    object::{
        ADMISSION, ASKING_PROGRAM, CLOCK_PROGRAM, PROGRAM, Plain, TC_PROGRAM, TIMING_PROGRAMS,
        TRACKER_PROGRAM, take_map,
    },
    presence::Presence,
    rivals, sys,
    timing::Timing,
};
use crate::{clock, config::Mode, privileges, rules::Compiled};

pub type DebugLog = aya_log::EbpfLogger<&'static dyn log::Log>;

/// The most instructions that the kernel verifies of one program.
pub const VERIFIER_LIMIT: u32 = 1_000_000;

/// glibc keeps an ended thread's stack, and one of the default size can be a resident huge page.
const VERIFYING_STACK_BYTES: usize = 512 << 10;

/// The loaded admission programs. Until rules are installed they pass everything.
pub struct Program {
    ebpf: Ebpf,
    rules: [Array<MapData, Plain<Rules>>; 2],
    settings_map: Array<MapData, Plain<Settings>>,
    settings: Settings,
    stagings: u64,
    _presences: Vec<Presence>,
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
    /// Loads what a mode may need.
    pub fn load(mode: Mode) -> Result<Loaded> {
        Self::load_beside(&[], mode, Vec::new())
    }

    /// The same, with the programs that time requests verified meanwhile, since a pinned restart has
    /// little time. `pinned` are maps to go on with, by name.
    pub fn load_for_daemon(mode: Mode, pinned: Vec<(&str, PathBuf)>) -> Result<Loaded> {
        Self::load_beside(&[&TIMING_PROGRAMS[..], &[TRACKER_PROGRAM]].concat(), mode, pinned)
    }

    fn load_beside(others: &[&str], mode: Mode, pinned: Vec<(&str, PathBuf)>) -> Result<Loaded> {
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
        for (name, path) in pinned {
            loader.map_pin_path(name, path);
        }
        let mut ebpf = loader.load(ADMISSION).context(REFUSED)?;
        drop(loader);
        let _presences = verify(&mut ebpf, mode, others)?;

        let mut secret = [0; size_of::<Keys>()];
        rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
        let settings = Settings {
            features: 0,
            zero: 0,
            tick_ns: clock::coarse_step().as_nanos() as u64,
            keys: Keys::from_random(secret),
        };
        let debug_log = debug.then(|| DebugLog::init(&mut ebpf)).transpose()?;
        let (mut gates, counters, samples) =
            (Gates::new(&mut ebpf)?, Counters::new(&mut ebpf)?, Samples::new(&mut ebpf)?);
        let open_tiers = OpenTiers::new(&mut ebpf, settings.keys)?;
        let rules = [take_map(&mut ebpf, ".bss.rules0")?, take_map(&mut ebpf, ".bss.rules1")?];
        let mut settings_map: Array<_, _> = take_map(&mut ebpf, ".bss.settings")?;
        // The program's clock stands still without them, and a gate may be written before any rules.
        settings_map.set(0, Plain(settings), 0)?;
        gates.pulse()?;
        Ok(Loaded {
            program: Self { ebpf, rules, settings_map, settings, stagings: 0, _presences },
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

    /// Likewise, the programs for containers.
    pub fn load_inside(&mut self) -> Result<InsideHooks> {
        InsideHooks::load(&mut self.ebpf).context(REFUSED)
    }

    pub fn judge(&self) -> Result<Judge> {
        Judge::new(&self.ebpf)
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

    fn fd(&self, name: &str) -> Result<BorrowedFd<'_>> {
        Ok(self.ebpf.program(name).context("no such program in the BPF object")?.fd()?.as_fd())
    }

    /// An error unless it was loaded for a mode that needs it. Likewise the next.
    pub fn xdp(&self) -> Result<BorrowedFd<'_>> {
        self.fd(PROGRAM)
    }

    pub fn tc(&self) -> Result<BorrowedFd<'_>> {
        self.fd(TC_PROGRAM)
    }

    /// The instructions that the kernel verified of each loaded program.
    pub fn verified_instructions(&self) -> Vec<(&str, u32)> {
        let count = |(name, program): (_, &aya::programs::Program)| {
            Some((name, program.info().ok()?.verified_instruction_count()?))
        };
        let mut counts: Vec<_> = self.ebpf.programs().filter_map(count).collect();
        counts.sort_unstable();
        counts
    }

    /// Runs the XDP program on a frame without any interface. Returns the action and the frame after it.
    pub fn test_run(&self, frame: &[u8]) -> Result<(u32, Vec<u8>)> {
        let mut out = vec![0; frame.len() + 256];
        let run = sys::test_run(self.xdp()?, frame, &mut out, 1)?;
        out.truncate(run.len);
        Ok((run.action, out))
    }
}

/// Has the kernel verify the programs side by side. One of the `others` that it refuses is left for
/// its own loader to report.
fn verify(ebpf: &mut Ebpf, mode: Mode, others: &[&str]) -> Result<Vec<Presence>> {
    let is_needed = |name: &str| match name {
        PROGRAM => mode != Mode::Tc,
        TC_PROGRAM => matches!(mode, Mode::Tc | Mode::Auto),
        _ => name == CLOCK_PROGRAM || name == ASKING_PROGRAM,
    };
    let load = |program: &mut aya::programs::Program| -> Result<u32> {
        match program {
            aya::programs::Program::SchedClassifier(classifier) => classifier.load(),
            _ => <&mut Xdp>::try_from(&mut *program)?.load(),
        }
        .context(REFUSED)?;
        Ok(program.info()?.id())
    };
    let ids = std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for (name, program) in ebpf.programs_mut() {
            let builder = std::thread::Builder::new().stack_size(VERIFYING_STACK_BYTES);
            if is_needed(name) {
                threads.push(builder.spawn_scoped(scope, move || load(program))?);
            } else if others.contains(&name) {
                builder.spawn_scoped(scope, move || load(program))?;
            }
        }
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    // Without them, a second daemon that cannot read programs' names would attach as well.
    Ok(ids.into_iter().filter_map(|id| Presence::announce(rivals::DAEMON, id).ok()).collect())
}

/// Whether an error is the kernel's refusal of the programs, which starting again does not mend.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    error.downcast_ref::<&str>() == Some(&REFUSED)
}

/// A newer compiler can emit code that an older kernel's verifier refuses.
const REFUSED: &str = concat!(
    "the kernel refused the program; shedder needs Linux 6.1 or later with BPF enabled (this was built with ",
    env!("SHEDDER_RUSTC"),
    ")"
);
