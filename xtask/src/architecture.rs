//! The processors that shedder is packaged for, and building for the one that this machine lacks.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{
    files::{copy, copy_with_libraries},
    setup,
    shell::{Profile, cargo, output, run, target_dir},
};

/// What Rust's standard library links to.
const LIBRARIES: [&str; 3] = ["libc.so.6", "libm.so.6", "libgcc_s.so.1"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub const OWN: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// As Debian and OCI have it.
    pub fn name(self) -> &'static str {
        ["amd64", "arm64"][self as usize]
    }

    /// As Linux and Rust have it.
    pub fn machine(self) -> &'static str {
        ["x86_64", "aarch64"][self as usize]
    }

    /// Returns the binary, with all features.
    pub fn build(self) -> Result<PathBuf> {
        let mut build = cargo("build");
        build.args(["--release", "--package", "shedder-user", "--all-features"]);
        if self == Self::OWN {
            return run(&mut build).map(|()| Profile::Release.directory().join("shedder"));
        }
        let tools = [
            [
                ("x86_64-linux-gnu-gcc", "gcc-x86-64-linux-gnu"),
                ("/usr/x86_64-linux-gnu/lib/libc.so", "libc6-dev-amd64-cross"),
            ],
            [
                ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
                ("/usr/aarch64-linux-gnu/lib/libc.so", "libc6-dev-arm64-cross"),
            ],
        ][self as usize];
        setup::tools(&tools)?;
        let target = format!("{}-unknown-linux-gnu", self.machine());
        build.args([
            "--target",
            &target,
            "--config",
            &format!("target.{target}.linker='{}'", tools[0].0),
        ]);
        // Its settings differ, so in the usual directory each build would undo the other.
        let directory = target_dir().join("cross");
        build.arg("--target-dir").arg(&directory);
        // The BPF programs need rust-src anyway, so no more has to be downloaded.
        let library =
            output(Command::new("rustc").args(["--print", "target-libdir", "--target", &target]))?;
        if !Path::new(library.trim()).exists() {
            build.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
        }
        run(&mut build).map(|()| directory.join(target).join("release/shedder"))
    }

    /// Copies a program to `to`, and what it needs in order to start to its places under `root`.
    pub fn copy_program(self, program: &Path, to: &Path, root: &Path) -> Result<()> {
        if self == Self::OWN {
            return copy_with_libraries(program, to, root);
        }
        copy(program, to).and_then(|()| self.copy_libraries(root))
    }

    pub fn copy_libraries(self, root: &Path) -> Result<()> {
        let from = PathBuf::from(format!("/usr/{}-linux-gnu", self.machine()));
        let loader = ["lib64/ld-linux-x86-64.so.2", "lib/ld-linux-aarch64.so.1"][self as usize];
        let mut paths = LIBRARIES.iter().map(|name| format!("lib/{name}")).chain([loader.into()]);
        paths.try_for_each(|path| copy(&from.join(&path), &root.join(path)))
    }
}
