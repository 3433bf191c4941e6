//! Boots Debian's kernels under QEMU, and runs the kernel tests and the systemd unit there.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    files::{copy, copy_with_libraries, empty, write},
    package::install,
    shell::{output, run, target_dir, which},
};

const MODULES: [&str; 14] = [
    "virtio_pci",
    "virtio_net",
    "veth",
    "inet_diag",
    "tcp_diag",
    "udp_diag",
    "sch_ingress",
    "cls_bpf",
    "tun",
    "bridge",
    "vxlan",
    "bonding",
    "8021q",
    "ipip",
];
pub const FILTERS: &str = "verdicts:: replies:: turns:: requests::after_a_reset lifecycle:: timing:: timing_links:: joins:: \
    devices:: neighbours:: containers::replicas_ deciding::answers virtio";
/// These load every program, and put traffic through each kind of hook.
pub const QUICK_FILTERS: &str = "verdicts::named verdicts::every_program timing::new_and neighbours::however \
    containers::replicas_ deciding::answers virtio";
const PROGRAMS: [&str; 6] = ["busybox", "dash", "ip", "tc", "ethtool", "systemctl"];
const SYSTEMD: [&str; 2] = ["/lib/systemd/systemd", "/lib/systemd/systemd-executor"];
/// Each must be in the console's output: a machine that hangs or crashes says neither.
const VERDICTS: [&str; 2] = ["VERDICT tests 0", "VERDICT unit 0"];

/// Downloads and unpacks the newest cloud kernel of a series, once. Returns its directory and release.
pub fn kernel(series: &str) -> Result<(PathBuf, String)> {
    let directory = target_dir().join("vm").join(series);
    if !directory.join("ready").exists() {
        let pattern =
            format!(r"^linux-image-{}\.[0-9].*-cloud-amd64-unsigned$", series.replace('.', r"\."));
        let listing = output(Command::new("apt-cache").args(["search", "--names-only", &pattern]))?;
        let numbers = |name: &&str| {
            name.split(|c: char| !c.is_ascii_digit())
                .filter_map(|part| part.parse().ok())
                .collect::<Vec<u32>>()
        };
        let newest = listing.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
        let package = newest.with_context(|| {
            format!("apt knows no Debian cloud kernel {series}; run `apt-get update` on Debian 12")
        })?;
        fs::create_dir_all(&directory)?;
        let unpack = format!(
            "rm -rf ./*; apt-get download -qq {package}; dpkg -x ./*.deb .; rm ./*.deb; [ -d lib ] || ln -s usr/lib lib"
        );
        run(Command::new("sh").args(["-ec", &unpack]).current_dir(&directory))?;
    }
    prepare_modules(&directory).map(|release| (directory, release))
}

/// Indexes the modules of an unpacked kernel, and returns its release.
pub fn prepare_modules(directory: &Path) -> Result<String> {
    let release = fs::read_dir(directory.join("lib/modules"))?
        .next()
        .context("the kernel has no modules")??
        .file_name()
        .to_string_lossy()
        .into_owned();
    output(
        Command::new(which("depmod").context("no depmod")?).arg("-b").arg(directory).arg(&release),
    )?;
    write(&directory.join("ready"), "")?;
    Ok(release)
}

fn initramfs(
    kernel: &Path,
    release: &str,
    (tests, filters): (&Path, &str),
    built: &Path,
) -> Result<PathBuf> {
    let root = empty(kernel.join("root"))?;
    install(&built.join("shedder"), &root)?;
    let programs =
        PROGRAMS.map(|name| (which(name).unwrap_or_default(), format!("usr/bin/{name}")));
    let own = [(tests.into(), "usr/bin/tests"), (built.join("shedder-lab"), "usr/bin/shedder-lab")];
    let systemd = SYSTEMD.map(|path| (PathBuf::from(path), &path[1..]));
    for (from, to) in programs
        .into_iter()
        .chain(own.into_iter().chain(systemd).map(|(from, to)| (from, to.into())))
    {
        if from.exists() {
            copy_with_libraries(&from, &root.join(to), &root)?;
        }
    }
    write(&root.join("check-unit"), include_str!("../vm/check-unit.sh"))?;
    pack(
        kernel,
        release,
        &MODULES,
        &format!("FILTERS='{filters}'\n{}", include_str!("../vm/init.sh")),
    )
}

/// Makes an initial file system of the `root` beside a kernel, with these modules and this first script.
pub fn pack(kernel: &Path, release: &str, modules: &[&str], init: &str) -> Result<PathBuf> {
    let root = kernel.join("root");
    let mut modprobe = Command::new(which("modprobe").context("no modprobe")?);
    modprobe
        .args([
            "--all",
            "--show-depends",
            "--ignore-install",
            "--set-version",
            release,
            "--dirname",
        ])
        .arg(kernel)
        .args(modules);
    let (listing, mut seen) = (output(&mut modprobe)?, Vec::new());
    for module in listing.lines().filter_map(|line| line.strip_prefix("insmod ")?.split(' ').next())
    {
        if !seen.contains(&module) {
            let name = Path::new(module).file_name().unwrap_or_default().display();
            copy(module.as_ref(), &root.join(format!("modules/{:02}-{name}", seen.len())))?;
            seen.push(module);
        }
    }
    write(&root.join("init"), include_str!("../vm/boot.sh").to_owned() + init)?;
    output(
        Command::new("sh")
            .args(["-ec", "chmod +x init; find . | cpio --quiet -o -H newc -R 0:0 > ../initramfs"])
            .current_dir(&root),
    )?;
    Ok(kernel.join("initramfs"))
}

pub fn test(series: &str, tests: &Path, built: &Path, filters: &str) -> Result<()> {
    let (kernel, release) = kernel(series)?;
    let initramfs = initramfs(&kernel, &release, (tests, filters), built)?;
    let machine = ("qemu-system-x86_64 -smp 2,maxcpus=4", "console=ttyS0 possible_cpus=4");
    boot(series, machine, [&kernel.join(format!("boot/vmlinuz-{release}")), &initramfs], &VERDICTS)
}

/// Runs a machine, given as QEMU's arguments and the kernel's, until it ends.
pub fn boot(
    label: &str,
    (machine, parameters): (&str, &str),
    [kernel, initramfs]: [&Path; 2],
    verdicts: &[&str],
) -> Result<()> {
    eprintln!("xtask: booting {}", kernel.display());
    let mut qemu = Command::new("timeout");
    qemu.arg("1800").args(machine.split(' '));
    qemu.args("-accel tcg -m 2048 -nodefaults -display none -serial stdio -no-reboot".split(' '));
    // Two NICs on a hub that leads nowhere else.
    for nic in ["a", "b"] {
        qemu.args([
            "-netdev",
            &format!("hubport,id={nic},hubid=0"),
            "-device",
            &format!("virtio-net-pci,netdev={nic},romfile="),
        ]);
    }
    qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs);
    qemu.args(["-append", &format!("{parameters} quiet panic=-1 mitigations=off")]);
    let mut machine =
        qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;
    let mut missing = verdicts.to_vec();
    for line in BufReader::new(machine.stdout.take().context("no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        println!("[{label}] {line}");
        missing.retain(|verdict| !line.ends_with(verdict));
    }
    machine.wait()?;
    ensure!(missing.is_empty(), "the machine {label} did not report {missing:?}");
    Ok(())
}
