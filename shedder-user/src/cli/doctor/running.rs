//! What only a running daemon can know, since it takes traffic to see.

use super::findings::{Findings, cause_and_fix};
use crate::cli::client::Daemon;

pub fn examine(findings: &mut Findings, daemon: &Daemon) {
    // `doctor` is mostly run before there is one.
    let Ok(status) = daemon.status() else { return };
    for service in &status.flattened().services {
        for warning in &service.warnings {
            let (cause, fix) = cause_and_fix(warning, "see `shedder status`");
            findings.warn(&format!("service {}", service.name), cause, fix);
        }
    }
}
