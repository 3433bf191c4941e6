//! Running each test in a process of its own. Most of a test's time is spent waiting, so several run at once.

use std::{
    env,
    io::{Read, Seek},
    process::{Command, ExitCode, Stdio},
    sync::{RwLock, atomic::Ordering},
};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::rig::Skip;

/// Tells a child which test to run.
const CHOSEN: &str = "SHEDDER_KERNEL_TEST";
/// The exit status of a child whose test cannot run here.
const SKIPPED: u8 = 77;
const TESTS_AT_ONCE: usize = 4;

static MACHINE: RwLock<()> = RwLock::new(());

#[derive(Clone, Copy)]
pub struct Run {
    pub name: &'static str,
    pub test: fn() -> anyhow::Result<()>,
    pub at_tc: bool,
    pub is_alone: bool,
}

impl Run {
    fn title(&self) -> String {
        format!("{}{}", self.name, if self.at_tc { " at tc" } else { "" })
    }

    fn in_this_process(&self) -> ExitCode {
        lab::daemon::AT_TC.store(self.at_tc, Ordering::Relaxed);
        let unusable = |error| Skip(format!("{error:#}; use `cargo xtask test`")).into();
        match lab::host::private_bpffs().map_err(unusable).and_then(|()| (self.test)()) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) if error.is::<Skip>() && env::var_os("CI").is_none() => {
                eprint!("{error}");
                SKIPPED.into()
            }
            Err(error) => {
                eprintln!("{error:?}");
                ExitCode::FAILURE
            }
        }
    }

    fn in_a_child(&self) -> Result<Completion, Failed> {
        let _turn =
            (self.is_alone.then(|| MACHINE.write()), (!self.is_alone).then(|| MACHINE.read()));
        // A pipe would stay open for as long as anything that the test started.
        let (mut log, mut said) = (tempfile::tempfile()?, String::new());
        let mut child = Command::new(env::current_exe()?);
        child.env(CHOSEN, self.title()).stdin(Stdio::null());
        let status = child.stdout(log.try_clone()?).stderr(log.try_clone()?).status()?;
        log.rewind()?;
        log.read_to_string(&mut said)?;
        match status.code() {
            Some(0) => {
                print!("{said}");
                Ok(Completion::Completed)
            }
            Some(code) if code == i32::from(SKIPPED) => Ok(Completion::ignored_with(said)),
            _ => Err(format!("{said}{status}").into()),
        }
    }
}

pub fn run(mut runs: Vec<Run>) -> ExitCode {
    if let Ok(title) = env::var(CHOSEN) {
        return runs
            .iter()
            .find(|run| run.title() == title)
            .expect("it is listed")
            .in_this_process();
    }
    // An emulated machine has no time to spare.
    let at_once = if env::var_os("SHEDDER_IN_VM").is_some() { 1 } else { TESTS_AT_ONCE };
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(at_once);
    runs.sort_by_key(|run| run.is_alone);
    let trial = |run: Run| Trial::ignorable_test(run.title(), move || run.in_a_child());
    libtest_mimic::run(&arguments, runs.into_iter().map(trial).collect()).exit_code()
}
