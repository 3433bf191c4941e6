//! Findings about the kernel and this process's privileges.

use super::findings::Findings;
use crate::{
    datapath::{self, Program},
    privileges::{self, Capability},
};

pub fn examine(findings: &mut Findings) {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> =
        release.split(['.', '-']).take(2).filter_map(|part| part.parse().ok()).collect();
    if version[..] >= [6, 1][..] {
        findings.ok("kernel", &format!("Linux {release}"));
    } else {
        findings.fail("kernel", &format!("Linux {release} is too old"), "boot Linux 6.1 or later");
    }

    let missing = privileges::missing(&privileges::TO_LOAD);
    if missing.is_empty() {
        findings.ok("capabilities", "CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON are held");
        match Program::load(None) {
            Ok(_) => findings.ok("XDP program", "the kernel accepts it"),
            Err(error) => findings.fail(
                "XDP program",
                &error.root_cause().to_string(),
                "use a kernel with BPF and its JIT enabled",
            ),
        }
    } else {
        findings.fail(
            "capabilities",
            &format!("this process lacks {}", privileges::names(missing)),
            "run with sudo, or grant them",
        );
    }
    if !privileges::missing(&[Capability::SYS_NICE]).is_empty() {
        findings.warn(
            "priority",
            "without CAP_SYS_NICE the control thread may be late on a busy host",
            "grant it, or set LimitRTPRIO=1",
        );
    }
    if datapath::is_on_bpffs("/sys/fs/bpf".as_ref()) {
        findings.ok("bpffs", "mounted at /sys/fs/bpf, so --pin can be used");
    } else {
        findings.warn(
            "bpffs",
            "not mounted, which matters only for --pin",
            "mount -t bpf bpf /sys/fs/bpf",
        );
    }
}
