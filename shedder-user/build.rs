//! Builds the BPF objects that the binary embeds.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

#[path = "bpf_toolchain.rs"]
mod bpf_toolchain;

fn main() -> ExitCode {
    for input in ["../shedder-ebpf", "../shedder-common", "../Cargo.toml", "bpf_toolchain.rs"] {
        println!("cargo::rerun-if-changed={input}");
    }
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            println!("cargo::error={message}");
            ExitCode::FAILURE
        }
    }
}

fn variable(name: &str) -> Result<String, String> {
    env::var(name).map_err(|error| format!("{name}: {error}"))
}

/// Names every missing tool at once, since each attempt first compiles the dependencies.
fn check_tools(rustc: &str) -> Result<(), String> {
    let mut missing = Vec::new();
    if !bpf_toolchain::rust_src(rustc).exists() {
        // Under `cargo +VERSION`, the toolchain in use is not the one that rustup would add it to.
        let toolchain = env::var("RUSTUP_TOOLCHAIN").map(|name| format!(" --toolchain {name}"));
        let fix = bpf_toolchain::INSTALL_RUST_SRC.join(" ") + &toolchain.unwrap_or_default();
        missing.push(("rust-src", format!("rustup {fix}")));
    }
    if !bpf_toolchain::has_linker() {
        missing.push(("bpf-linker", format!("cargo {}", bpf_toolchain::INSTALL_LINKER.join(" "))));
    }
    if missing.is_empty() {
        return Ok(());
    }
    let (tools, fixes): (Vec<_>, Vec<_>) = missing.into_iter().unzip();
    Err(format!("the BPF program needs {}; run: {}", tools.join(" and "), fixes.join(" && ")))
}

fn build() -> Result<(), String> {
    let rustc = variable("RUSTC")?;
    check_tools(&rustc)?;
    let version = Command::new(rustc).arg("-V").output().map_err(|error| error.to_string())?;
    println!("cargo::rustc-env=SHEDDER_RUSTC={}", String::from_utf8_lossy(&version.stdout).trim());
    let out = PathBuf::from(variable("OUT_DIR")?);
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. One directory serves every profile and clippy.
    let target_dir = out.ancestors().nth(4).unwrap_or(&out).join("bpf-objects");
    let mut cargo = Command::new(variable("CARGO")?);
    let target = bpf_toolchain::configure(cargo.arg("build"), &target_dir);
    // Its output would be taken for instructions to cargo.
    let status = cargo.stdout(std::io::stderr()).status().map_err(|error| error.to_string())?;
    if !status.success() {
        return Err("the BPF programs did not compile; the compiler's output is below".into());
    }
    let built = target_dir.join(Path::new(target).join("bpf"));
    for object in ["admission", "marking", "home", "floor"] {
        fs::copy(built.join(object), out.join(object)).map_err(|error| error.to_string())?;
    }
    Ok(())
}
