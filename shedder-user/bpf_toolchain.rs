//! How the BPF crate is compiled on stable Rust. Shared by the build script and xtask.

use std::{
    env::consts::ARCH,
    path::{Path, PathBuf},
    process::Command,
};

/// Arguments to `rustup`.
pub const INSTALL_RUST_SRC: [&str; 3] = ["component", "add", "rust-src"];
/// Arguments to `cargo`. This release uses rustc's own LLVM; later ones need the system's.
/// LLVM does all the work, so optimising the rest would only make the install longer.
pub const INSTALL_LINKER: [&str; 6] =
    ["install", "bpf-linker", "--version", "0.10.4", "--locked", "--debug"];

/// Where the source of `core` belongs: BPF has no prebuilt one.
pub fn rust_src(rustc: &str) -> PathBuf {
    let output = Command::new(rustc).args(["--print", "sysroot"]).output();
    let sysroot = output.map(|output| output.stdout).unwrap_or_default();
    Path::new(String::from_utf8_lossy(&sysroot).trim()).join("lib/rustlib/src/rust")
}

pub fn has_linker() -> bool {
    Command::new("bpf-linker").arg("--version").output().is_ok_and(|output| output.status.success())
}

/// Points a `cargo build` or `cargo clippy` at the BPF programs, and returns the target's name.
pub fn configure(cargo: &mut Command, target_dir: &Path) -> &'static str {
    let target =
        if cfg!(target_endian = "big") { "bpfeb-unknown-none" } else { "bpfel-unknown-none" };
    let rustflags = [
        &format!("--cfg=bpf_target_arch=\"{ARCH}\""),
        "-Ctarget-cpu=v3",
        "-Clink-arg=--btf",
        // Without this, every header field is loaded byte by byte.
        "-Clink-arg=--cpu-features=+allows-misaligned-mem-access",
    ];
    cargo
        .args(["--package", "shedder-ebpf", "--bins", "--features", "programs"])
        .args(["--profile", "bpf", "--target", target, "-Zbuild-std=core", "--target-dir"])
        .arg(target_dir)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    target
}
