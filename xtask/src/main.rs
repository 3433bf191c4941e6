//! `cargo xtask`: builds as the user, installs what is missing, and uses sudo only to run.

mod architecture;
mod arm64;
#[path = "../../shedder-user/bpf_toolchain.rs"]
mod bpf_toolchain;
mod files;
mod fuzz;
mod image;
mod node;
mod package;
mod setup;
mod shell;
mod vm;

use std::{ffi::OsString, os::unix::process::CommandExt, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use clap::Parser;
use shell::{Profile, as_root, cargo, run, target_dir};

const KUBERNETES: &str = "--features=shedder-user/kubernetes";

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build target/release/shedder, with the BPF programs embedded
    Build,
    /// Build, then run shedder as root: cargo xtask run -- --iface eth0 --port 8080
    Run {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Overload a server in a network namespace, without shedder and with it
    Demo,
    /// Run every test; those against the kernel run as root
    Test {
        /// Only the tests whose name contains this
        filter: Option<String>,
        /// Only build them
        #[arg(long)]
        no_run: bool,
    },
    /// Check formatting, and run clippy with warnings denied, on the BPF crate too
    Lint,
    /// Run a benchmark: see docs/benchmarks.md
    Bench(LabArguments),
    /// Run the verdict and lifecycle tests, and the systemd unit, on Debian's kernels under QEMU
    Vm {
        #[arg(default_values = ["6.1", "6.12"])]
        series: Vec<String>,
        /// Only a test or two for each program
        #[arg(long)]
        quick: bool,
        /// Only the tests whose name contains one of these words
        #[arg(long, conflicts_with = "quick")]
        only: Option<String>,
    },
    /// Install the chart and the image on a real kubelet under QEMU, and shed on an annotated pod
    Cluster {
        #[arg(default_value = "6.12")]
        series: String,
    },
    /// Build a .deb and a tarball for each architecture, and an OCI image for all, in target/package
    Package {
        #[arg(default_values = ["amd64", "arm64"])]
        architectures: Vec<architecture::Architecture>,
    },
    /// Install the arm64 package on an arm64 kernel under QEMU, and shed with it
    Arm64,
    /// Run steady traffic through a daemon under random faults
    Soak(LabArguments),
    /// Fuzz shedder's parsers with libFuzzer
    Fuzz(fuzz::Fuzz),
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct LabArguments {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

fn main() -> Result<()> {
    if let Some(mut rustc) = fuzz::wrapped_rustc() {
        return hand_over(&mut rustc);
    }
    let task = Task::parse();
    setup::bpf_toolchain()?;
    match task {
        Task::Build => build(Profile::Release)
            .map(|built| eprintln!("xtask: built {}", built.join("shedder").display())),
        Task::Run { arguments } => {
            let mut shedder = as_root(build(Profile::Release)?.join("shedder"))?;
            let names_command =
                arguments.first().is_some_and(|first| !first.to_string_lossy().starts_with('-'));
            hand_over(shedder.args((!names_command).then_some("run")).args(arguments))
        }
        Task::Demo => {
            setup::tools(setup::NETWORK_TOOLS)?;
            let binaries = ["--bin=shedder", "--bin=shedder-lab", "--no-default-features"];
            run(cargo("build").args(binaries).args(Profile::Demo.flag()))?;
            hand_over(as_root(Profile::Demo.directory().join("shedder-lab"))?.arg("demo"))
        }
        Task::Test { no_run: true, .. } => build_tests().map(drop),
        Task::Test { filter, .. } => test(filter.as_deref()),
        Task::Lint => lint(),
        Task::Vm { series, quick, only } => {
            let filters =
                only.as_deref().unwrap_or(if quick { vm::QUICK_FILTERS } else { vm::FILTERS });
            setup::tools(setup::VM_TOOLS)?;
            let (tests, _) = build_tests()?;
            series.iter().try_for_each(|series| {
                vm::test(series, &tests, &Profile::Test.directory(), filters)
            })
        }
        Task::Package { architectures } => package::build(&architectures).map(drop),
        Task::Arm64 => arm64::test(),
        Task::Cluster { series } => {
            setup::tools(
                &[setup::VM_TOOLS, &[("containerd", "containerd"), ("runc", "runc")]].concat(),
            )?;
            let built = build_with_lab(Profile::Test, true)?;
            let machine = node::build(&series, &built.join("shedder"))?;
            hand_over(as_root(built.join("shedder-lab"))?.arg("cluster").args(machine))
        }
        Task::Bench(LabArguments { arguments }) => {
            let tools = arguments.iter().find_map(|argument| match argument.to_str()? {
                "apps" | "calm" | "rehearsal" => Some(setup::APPS),
                "protocols" => Some(setup::PROTOCOLS),
                "score" | "sockets" | "forecast" => Some(setup::NETWORK_TOOLS),
                "servers" | "requests" => Some(setup::SERVERS),
                _ => None,
            });
            lab("bench", tools.unwrap_or(setup::BENCH_TOOLS), &arguments)
        }
        Task::Soak(LabArguments { arguments }) => lab("soak", setup::NETWORK_TOOLS, &arguments),
        Task::Fuzz(fuzz) => fuzz.run(),
    }
}

/// Returns the directory with the binary.
fn build(profile: Profile) -> Result<PathBuf> {
    run(cargo("build").args(["--package", "shedder-user"]).args(profile.flag()))?;
    Ok(profile.directory())
}

fn build_with_lab(profile: Profile, with_kubernetes: bool) -> Result<PathBuf> {
    let flags = profile.flag().into_iter().chain(with_kubernetes.then_some(KUBERNETES));
    run(cargo("build").args(["--bin", "shedder", "--bin", "shedder-lab"]).args(flags))?;
    Ok(profile.directory())
}

/// Becomes the command, so that signals and the exit status are its own.
fn hand_over(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot run {}", command.get_program().display()))
}

fn lab(what: &str, tools: &[setup::Tool], arguments: &[OsString]) -> Result<()> {
    setup::tools(tools)?;
    let with_kubernetes =
        arguments.iter().any(|argument| argument == "containers" || argument == "calls");
    hand_over(
        as_root(build_with_lab(Profile::Release, with_kubernetes)?.join("shedder-lab"))?
            .arg(what)
            .args(arguments),
    )
}

/// Builds the tests. Returns the executable that needs root, and all the others.
fn build_tests() -> Result<(PathBuf, Vec<PathBuf>)> {
    run(cargo("test").args(["--no-run", KUBERNETES]))?;
    let listing = shell::output(cargo("test").args([
        "--no-run",
        KUBERNETES,
        "--quiet",
        "--message-format=json",
    ]))?;
    let executables = listing.lines().filter_map(|artifact| {
        let (profile, rest) = artifact.split_once("\"profile\":")?.1.split_once('}')?;
        let path = rest.split_once("\"executable\":\"")?.1.split_once('"')?.0;
        profile.contains("\"test\":true").then(|| PathBuf::from(path))
    });
    let (mut kernel, others): (Vec<_>, _) = executables.partition(|path| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("kernel-"))
    });
    Ok((kernel.pop().context("cargo built no kernel test")?, others))
}

fn test(filter: Option<&str>) -> Result<()> {
    setup::tools(setup::NETWORK_TOOLS)?;
    let (kernel_tests, others) = build_tests()?;
    others.iter().try_for_each(|tests| run(Command::new(tests).args(filter)))?;
    run(cargo("test").args(["--doc", KUBERNETES]).args(filter))?;
    run(as_root(kernel_tests)?.args(filter))
}

fn lint() -> Result<()> {
    run(cargo("fmt").args(["--all", "--check"]))?;
    run(cargo("clippy").args([
        "--workspace",
        "--all-targets",
        fuzz::FEATURE,
        KUBERNETES,
        "--",
        "--deny",
        "warnings",
    ]))?;
    let mut clippy = cargo("clippy");
    bpf_toolchain::configure(&mut clippy, &target_dir().join("bpf-objects"));
    run(clippy.args(["--", "--deny", "warnings"]))
}
