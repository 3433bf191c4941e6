//! Running other programs.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

#[derive(Clone, Copy)]
pub enum Profile {
    Demo,
    Test,
    Release,
}

impl Profile {
    pub fn flag(self) -> Option<&'static str> {
        [Some("--profile=demo"), None, Some("--release")][self as usize]
    }

    pub fn directory(self) -> PathBuf {
        target_dir().join(["demo", "debug", "release"][self as usize])
    }
}

pub fn cargo(subcommand: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace()).arg(subcommand);
    // What `cargo run` set for xtask would make some build scripts run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The `PATH`, with the directories that only root usually has.
fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

pub fn which(program: &str) -> Option<PathBuf> {
    env::split_paths(&search_path())
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
}

/// A command that runs as root, through sudo unless we are root already.
pub fn as_root(program: impl AsRef<OsStr>) -> Result<Command> {
    as_root_with(&[], program)
}

/// Likewise, with `NAME=VALUE` settings, which sudo would strip from the environment.
pub fn as_root_with(settings: &[&str], program: impl AsRef<OsStr>) -> Result<Command> {
    let mut command = if rustix::process::geteuid().is_root() {
        Command::new("env")
    } else {
        let sudo = which("sudo")
            .context("this needs root and there is no sudo; install it, or run as root")?;
        eprintln!("xtask: using sudo to run {}", program.as_ref().display());
        let mut sudo = Command::new(sudo);
        sudo.arg("env");
        sudo
    };
    let is_passed_on =
        |name: &String| name.starts_with("SHEDDER_") || ["CI", "RUST_LOG"].contains(&name.as_str());
    let variables =
        env::vars().filter(|(name, _)| is_passed_on(name)).chain([("PATH".into(), search_path())]);
    command.args(variables.map(|(name, value)| format!("{name}={value}")));
    command.args(settings).arg(program);
    Ok(command)
}

fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = [program].into_iter().chain(command.get_args()).map(OsStr::to_string_lossy);
    words.filter(|word| !word.starts_with("PATH=")).collect::<Vec<_>>().join(" ")
}

/// Says what it runs, and fails if that does.
pub fn run(command: &mut Command) -> Result<()> {
    let line = describe(command);
    eprintln!("xtask: {line}");
    let status = command.status().with_context(|| format!("cannot start `{line}`"))?;
    ensure!(status.success(), "`{line}` failed with {status}");
    Ok(())
}

pub fn output(command: &mut Command) -> Result<String> {
    let line = describe(command);
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot start `{line}`"))?;
    ensure!(output.status.success(), "`{line}` failed with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
