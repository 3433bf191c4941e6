//! libFuzzer on the target that `SHEDDER_FUZZ` names. Without that, it writes each target's seeds
//! below the directory given, and prints their names.

#![no_main]

use std::{env, fs, path::PathBuf, sync::LazyLock};

use anyhow::{Context, Result};
use lab::fuzz::{TARGETS, Target};

fn write_seeds() -> Result<()> {
    let corpora = PathBuf::from(env::args_os().nth(1).context("give a directory")?);
    for target in &TARGETS {
        let corpus = corpora.join(target.name);
        fs::create_dir_all(&corpus)?;
        for (index, seed) in (target.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed)?;
        }
        println!("{}", target.name);
    }
    Ok(())
}

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("SHEDDER_FUZZ") else {
        write_seeds().expect("the seeds can be written");
        std::process::exit(0)
    };
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!(
            "there is no target {name:?}; name one of {}",
            TARGETS.map(|it| it.name).join(", ")
        );
        std::process::exit(2)
    })
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |input: &[u8]| {
    (TARGET.check)(input);
});
