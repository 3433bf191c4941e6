//! The line that `--json` prints for each frame.

use std::io::{self, Write};

use shedder_common::{
    packet::Skip,
    verdict::{Outcome, Reason, Verdict},
};

use crate::rules::Ids;

fn verdict_name(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Pass | Verdict::Mark(_) => "pass",
        Verdict::Drop => "drop",
        Verdict::Http503 => "http-503",
        Verdict::Reset => "reset",
    }
}

fn reason_name(reason: Reason) -> &'static str {
    match reason {
        Reason::Skipped(Skip::OtherProtocol) => "other-protocol",
        Reason::Skipped(Skip::LaterFragment) => "later-fragment",
        Reason::Skipped(Skip::Unparsed) => "unparsed",
        Reason::Established => "established",
        Reason::Unprotected => "unprotected",
        Reason::Exempt => "exempt",
        Reason::Admitted => "admitted",
        Reason::AlreadyAdmitted => "already-admitted",
        Reason::DryRun => "dry-run",
        Reason::Refused => "below-keep-tier",
        Reason::Held => "held",
        Reason::Exchange => "refused-connection",
    }
}

/// `outcome` is `None` for a frame that was captured too short to judge.
pub fn write_line(
    out: &mut impl Write,
    frame: u64,
    outcome: Option<Outcome>,
    ids: &Ids,
) -> io::Result<()> {
    let (verdict, reason) = outcome.map_or(("pass", "snap-length"), |outcome| {
        (verdict_name(outcome.verdict), reason_name(outcome.reason))
    });
    write!(out, "{{\"frame\": {frame}, \"verdict\": \"{verdict}\", \"reason\": \"{reason}\"")?;
    if let Some(Outcome { service: Some(service), tier: Some(tier), .. }) = outcome {
        write!(out, ", \"tier\": \"{tier}\", \"service\": ")?;
        serde_json::to_writer(&mut *out, &ids.service_name(service))?;
    }
    if outcome.is_some_and(|outcome| outcome.is_turn) {
        out.write_all(b", \"request\": true")?;
    }
    out.write_all(b"}\n")
}
