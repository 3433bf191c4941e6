//! `shedder replay`.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufWriter, IsTerminal, Read, Seek, Write},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use shedder_common::{
    Tier,
    packet::{Headers, SYN, Skip},
    rules::ServiceId,
    verdict::{Outcome, Reason, Verdict, decide},
};

use crate::{
    capture::{self, Captured, Ending},
    config::Source,
    rules::{Ids, compile, native::NativeMaps},
    text,
};

/// Run a packet capture through the kernel's own verdict logic; needs no privileges
#[derive(clap::Args)]
pub struct Replay {
    /// A pcap or pcapng file, or - for standard input
    capture: PathBuf,
    /// The configuration to apply
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The lowest tier to admit: 3 is every tier, 0 only P0
    #[arg(long, value_name = "N")]
    keep_tier: Tier,
    /// Print a line of JSON for each frame; the summary then goes to standard error
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
struct Summary {
    frames: u64,
    /// Those whose headers the snap length cut.
    too_short: u64,
    /// Admitted, refused, and admitted only by dry-run.
    attempts: BTreeMap<(ServiceId, Tier), [u64; 3]>,
}

fn verdict_name(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Pass | Verdict::Mark(_) => "pass",
        Verdict::Drop => "drop",
        Verdict::Reply(reply) if reply.flags & SYN != 0 || reply.retry_after != 0 => "http-503",
        Verdict::Reply(_) => "reset",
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
        Reason::Exchange => "refused-connection",
    }
}

/// Whether the snap length cut the frame before its TCP flags or UDP ports.
fn is_too_short(frame: &Captured) -> bool {
    frame.kept < frame.wire_len
        && match Headers::locate(frame) {
            Ok(headers) => frame.kept < headers.transport + if headers.tcp { 14 } else { 4 },
            Err(skip) => skip == Skip::Unparsed || frame.kept < 34,
        }
}

/// Shows on a terminal how far through a file the reader is.
struct Progress<'a> {
    file: Option<&'a File>,
    shown_at: Instant,
}

impl Progress<'_> {
    fn show(&mut self, frames: u64) -> io::Result<()> {
        if frames.is_multiple_of(1 << 14)
            && self.shown_at.elapsed() > Duration::from_millis(250)
            && io::stderr().is_terminal()
        {
            let done = self.file.and_then(|mut file| {
                (100 * file.stream_position().ok()?).checked_div(file.metadata().ok()?.len())
            });
            let percent = done.map(|percent| format!(", {percent}%")).unwrap_or_default();
            self.shown_at = Instant::now();
            // The cursor stays at the start of the line, so whatever comes next writes over it.
            write!(io::stderr(), "{frames} frames{percent}\x1b[K\r")?;
        }
        Ok(())
    }
}

impl Replay {
    pub fn run(self) -> Result<()> {
        let config = Source::file(&self.config).load()?;
        let ids = Ids::default().carried_to(&config);
        let mut maps = NativeMaps::new(compile(&config, &ids)?);
        let shown = self.capture.display();
        let file = (self.capture.as_os_str() != "-").then(|| File::open(&self.capture)).transpose();
        let file = file.with_context(|| format!("cannot open {shown}"))?;
        let input: Box<dyn Read> =
            file.as_ref().map_or_else(|| Box::new(io::stdin()) as _, |file| Box::new(file) as _);

        let mut progress = Progress { file: file.as_ref(), shown_at: Instant::now() };
        let (mut out, mut scratch) =
            (BufWriter::with_capacity(1 << 16, io::stdout().lock()), Vec::new());
        let (mut summary, mut now, mut renew_at) =
            (Summary::default(), Duration::ZERO, Duration::ZERO);
        let ending = capture::read(input, |record| {
            // Merged captures are not always in order, and the kernel's clock never goes back.
            now = now.max(record.time).min(Duration::from_secs(1 << 33));
            maps.set_time(now.as_nanos() as u64);
            if now >= renew_at {
                maps.set_keep_tier(self.keep_tier);
                renew_at = now + Duration::from_secs(1);
            }
            let frame = record.frame(&mut scratch)?;
            let outcome = (!is_too_short(&frame)).then(|| decide(&frame, &maps));
            summary.add(outcome);
            if self.json {
                write_line(&mut out, summary.frames, outcome, &ids)?;
            }
            Ok(progress.show(summary.frames)?)
        });
        out.flush()?;
        let ending = ending.with_context(|| format!("{shown}, after {} frames", summary.frames))?;
        let summary = summary.render(&ids, self.keep_tier);
        if self.json {
            io::stderr().write_all(summary.as_bytes())
        } else {
            out.write_all(summary.as_bytes()).and_then(|()| out.flush())
        }?;
        if ending == Ending::CutOff {
            writeln!(
                io::stderr(),
                "warning: the capture is cut off in the middle of a packet; all before that was read"
            )?;
        }
        Ok(())
    }
}

fn write_line(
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
    out.write_all(b"}\n")
}

impl Summary {
    fn add(&mut self, outcome: Option<Outcome>) {
        self.frames += 1;
        self.too_short += u64::from(outcome.is_none());
        if let Some(Outcome { service: Some(service), tier: Some(tier), reason, .. }) = outcome {
            let column = match reason {
                Reason::Refused => 1,
                Reason::DryRun => 2,
                _ => 0,
            };
            self.attempts.entry((service, tier)).or_default()[column] += 1;
        }
    }

    fn render(&self, ids: &Ids, keep: Tier) -> String {
        let row = |((service, tier), counts): (&(ServiceId, Tier), &[u64; 3])| {
            let [admitted, refused, dry_run] = counts.map(|count| count.to_string());
            [
                ids.service_name(*service).unwrap_or_default().into(),
                tier.to_string(),
                admitted,
                refused,
                dry_run,
            ]
        };
        let rows: Vec<_> = self.attempts.iter().map(row).collect();
        let attempts: u64 = self.attempts.values().flatten().sum();
        let mut out = format!(
            "{} frames, of which {attempts} are new connections to protected ports; keep-tier {}\n",
            self.frames,
            keep.index()
        );
        if !rows.is_empty() {
            out += &text::table(
                "  ",
                ["service", "tier", "admitted", "refused", "refused but for dry-run"],
                &rows,
            );
        }
        if self.too_short > 0 {
            out += &format!(
                "{} frames were captured too short to judge; use a snap length of 128 or more\n",
                self.too_short
            );
        }
        out
    }
}
