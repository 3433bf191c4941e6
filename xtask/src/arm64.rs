//! Installing the arm64 package on Debian's arm64 kernel under QEMU, and shedding with it.

use std::{fs, path::Path, process::Command};

use anyhow::Result;

use crate::{
    architecture::Architecture,
    files::{copy, empty},
    package, setup,
    shell::{run, target_dir},
    vm,
};

const MODULES: [&str; 7] =
    ["virtio_pci", "virtio_net", "veth", "inet_diag", "tcp_diag", "sch_ingress", "cls_bpf"];
/// With lists of its own, so that this machine's apt stays as it is.
const FETCH: &str = r#"mkdir -p lists/partial; : >status
apt() { tool=$1; shift; $tool -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User=root \
  -oDir::State::Lists="$PWD/lists" -oDir::State::status="$PWD/status" -oDir::Cache="$PWD" "$@"; }
apt apt-get update
kernel=$(apt apt-cache depends linux-image-cloud-arm64 | grep -om1 'linux-image-[0-9].*')
apt apt-get download "$kernel" busybox-static dash
for package in ./*.deb; do dpkg --extract "$package" .; done
rm -r ./*.deb lists"#;

pub fn test() -> Result<()> {
    setup::tools(&[setup::VM_TOOLS, &[("qemu-system-aarch64", "qemu-system-arm")]].concat())?;
    let packages = package::build(&[Architecture::Amd64, Architecture::Arm64])?;
    let directory = target_dir().join("vm/arm64");
    if !directory.join("ready").exists() {
        fs::create_dir_all(empty(directory.clone())?)?;
        run(Command::new("sh").args(["-ec", FETCH]).current_dir(&directory))?;
    }
    let (release, root) = (vm::prepare_modules(&directory)?, empty(directory.join("root"))?);
    for program in ["busybox", "dash"] {
        copy(&directory.join("bin").join(program), &root.join("usr/bin").join(program))?;
    }
    Architecture::Arm64.copy_libraries(&root)?;
    let name = format!("shedder_{}_arm64.deb", env!("CARGO_PKG_VERSION"));
    copy(&packages.join(name), &root.join("shedder.deb"))?;
    let initramfs = vm::pack(&directory, &release, &MODULES, include_str!("../vm/arm64.sh"))?;
    let kernel = directory.join(format!("boot/vmlinuz-{release}"));
    let machine = "qemu-system-aarch64 -machine virt -cpu cortex-a72 -smp 2";
    let files: [&Path; 2] = [&kernel, &initramfs];
    vm::boot("arm64", (machine, "console=ttyAMA0"), files, &["VERDICT package 0"])
}
