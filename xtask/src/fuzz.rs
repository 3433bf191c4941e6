//! Coverage-guided fuzzing on stable Rust: cargo runs rustc through xtask, which instruments our crates.

use std::{env, process::Command};

use anyhow::Result;

use crate::shell::{Profile, cargo, output, run, target_dir};

pub const FEATURE: &str = "--features=shedder-tests/libfuzzer";
const WRAPPING: &str = "XTASK_WRAPS_RUSTC";
const CRATES: [&str; 3] = ["shedder_common", "shedder", "lab"];
const COVERAGE: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=3",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

#[derive(clap::Args)]
pub struct Fuzz {
    /// The parsers [default: all]
    targets: Vec<String>,
    /// For each parser
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// libFuzzer's, where 0 is a random one
    #[arg(long, default_value_t = 0)]
    seed: u32,
}

/// The compiler's command, if cargo has started this process as its wrapper.
pub fn wrapped_rustc() -> Option<Command> {
    env::var_os(WRAPPING)?;
    let words: Vec<_> = env::args_os().skip(1).collect();
    let is_ours = words
        .windows(2)
        .any(|pair| pair[0] == "--crate-name" && CRATES.iter().any(|it| pair[1] == *it));
    let mut rustc = Command::new(words.first()?);
    rustc.args(&words[1..]).args(COVERAGE.iter().filter(|_| is_ours));
    Some(rustc)
}

impl Fuzz {
    pub fn run(self) -> Result<()> {
        // This profile checks for overflow.
        let mut build = cargo("build");
        build.args(["--bin=shedder-fuzz", FEATURE, crate::KUBERNETES]);
        run(build.env("RUSTC_WORKSPACE_WRAPPER", env::current_exe()?).env(WRAPPING, "1"))?;
        let (fuzzer, corpora) =
            (Profile::Test.directory().join("shedder-fuzz"), target_dir().join("fuzz"));
        let all = output(Command::new(&fuzzer).arg(&corpora))?;
        let targets = if self.targets.is_empty() {
            all.lines().map(String::from).collect()
        } else {
            self.targets
        };
        for target in targets {
            let corpus = corpora.join(&target);
            let limits =
                [format!("-max_total_time={}", self.seconds), format!("-seed={}", self.seed)];
            let mut command = Command::new(&fuzzer);
            command.env("SHEDDER_FUZZ", &target).arg(&corpus).args(limits);
            command.args(["-verbosity=0", "-print_funcs=0", "-print_final_stats=1", "-timeout=20"]);
            run(command.arg(format!("-artifact_prefix={}-", corpus.display())))?;
        }
        Ok(())
    }
}
