//! A virtual machine that is a Kubernetes node: containerd, a kubelet, and the images.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{
    architecture::Architecture,
    files::{copy_with_libraries, empty},
    image, package,
    shell::which,
    vm,
};

const MODULES: [&str; 9] = [
    "virtio_pci",
    "virtio_net",
    "veth",
    "bridge",
    "overlay",
    "inet_diag",
    "tcp_diag",
    "sch_ingress",
    "cls_bpf",
];
const PROGRAMS: [&str; 8] =
    ["busybox", "dash", "ip", "containerd", "containerd-shim-runc-v2", "ctr", "runc", "kubelet"];
const PLUGINS: [&str; 3] = ["bridge", "host-local", "loopback"];

/// Returns its kernel and its initial file system.
pub fn build(series: &str, shedder: &Path) -> Result<[PathBuf; 2]> {
    let (kernel, release) = vm::kernel(series)?;
    let root = empty(kernel.join("root"))?;
    let find = |name| {
        which(name).with_context(|| format!("{name} is not on the PATH; see docs/contributing.md"))
    };
    for name in PROGRAMS {
        copy_with_libraries(&find(name)?, &root.join("usr/bin").join(name), &root)?;
    }
    for name in PLUGINS {
        // iproute2 has a `bridge` too.
        copy_with_libraries(
            &find("host-local")?.with_file_name(name),
            &root.join("opt/cni/bin").join(name),
            &root,
        )?;
    }
    package::image(&[(Architecture::OWN, shedder)], &root.join("shedder.tar"))?;
    image::build(
        &[(Architecture::OWN, &find("busybox")?)],
        "test",
        &["sleep", "3600"],
        &root.join("busybox.tar"),
    )?;
    let initramfs = vm::pack(&kernel, &release, &MODULES, include_str!("../vm/node.sh"))?;
    Ok([kernel.join(format!("boot/vmlinuz-{release}")), initramfs])
}
