//! Findings about the kernel and this process's privileges.

use super::findings::Findings;
use crate::{
    config::Mode,
    datapath::{self, Loaded, Program, VERIFIER_LIMIT},
    privileges::{self, Capability},
};

pub fn examine(findings: &mut Findings) {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    // Distributions backport what is needed, so only loading the programs can tell.
    findings.ok("kernel", &format!("Linux {release}"));

    let missing = privileges::missing(&privileges::TO_LOAD);
    if missing.is_empty() {
        findings.ok("capabilities", "CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON are held");
        match Program::load(Mode::Auto) {
            Ok(Loaded { program, .. }) => examine_programs(findings, program),
            Err(error) => findings.fail(
                "admission program",
                &error.root_cause().to_string(),
                "use Linux 6.1 or later, or a kernel with its BPF features, with the JIT enabled",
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

fn examine_programs(findings: &mut Findings, mut program: Program) {
    let timing = program.load_timing();
    let most = program.verified_instructions().into_iter().map(|(_, count)| count).max();
    let verified =
        most.map(|most| format!(", verifying {most} of at most {VERIFIER_LIMIT} instructions"));
    findings
        .ok("admission program", &format!("the kernel accepts it{}", verified.unwrap_or_default()));
    if let Err(error) = timing {
        findings.warn(
            "timing program",
            &error.root_cause().to_string(),
            "use Linux 6.1 or later, or `slowdown` and `latency` are unknown",
        );
    }
}
