//! `shedder replay`.

mod json;
mod progress;
mod summary;

use std::{
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use progress::Progress;
use shedder_common::{
    Tier,
    packet::{Headers, Skip},
    verdict::{Verdict, decide},
};
use summary::Summary;

use crate::{
    capture::{self, Captured},
    config::{Shed, Source},
    rules::{Ids, compile, native::NativeMaps, native_tracker::NativeTracker},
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

/// Whether the snap length cut the frame before its TCP flags or UDP ports.
fn is_too_short(frame: &Captured) -> bool {
    frame.kept < frame.wire_len
        && match Headers::locate(frame) {
            Ok(headers) => frame.kept < headers.transport + if headers.tcp { 14 } else { 4 },
            Err(skip) => skip == Skip::Unparsed || frame.kept < 34,
        }
}

impl Replay {
    pub fn run(self) -> Result<()> {
        let config = Source::file(&self.config).load()?;
        let ids = Ids::default().carried_to(&config);
        let mut maps = NativeMaps::new(compile(&config, &ids)?);
        let sheds_requests = config.services.iter().any(|service| service.shed == Shed::Requests);
        let tracker = NativeTracker::default();
        let shown = self.capture.display();
        let file = (self.capture.as_os_str() != "-").then(|| File::open(&self.capture)).transpose();
        let file = file.with_context(|| format!("cannot open {shown}"))?;
        let input: Box<dyn Read> =
            file.as_ref().map_or_else(|| Box::new(io::stdin()) as _, |file| Box::new(file) as _);

        // A live capture's next frame may be long in coming.
        let is_live =
            !file.as_ref().is_some_and(|file| file.metadata().is_ok_and(|it| it.is_file()));
        let mut progress = Progress::new(file.as_ref());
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
            let frame = record.frame(&mut scratch);
            let outcome = (!is_too_short(&frame)).then(|| decide(&frame, &maps));
            let passes = |verdict| matches!(verdict, Verdict::Pass | Verdict::Mark(_));
            if sheds_requests && outcome.is_some_and(|outcome| passes(outcome.verdict)) {
                tracker.track(&maps, frame.kept_bytes(), frame.wire_len);
            }
            summary.add(outcome);
            if self.json {
                json::write_line(&mut out, summary.frames, outcome, &ids)?;
                is_live.then(|| out.flush()).transpose()?;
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
        if let count @ 1.. = ending.foreign_frames {
            writeln!(
                io::stderr(),
                "warning: {count} frames are of a link type that is not supported, and count as passed"
            )?;
        }
        if ending.is_cut_off {
            writeln!(
                io::stderr(),
                "warning: the capture is cut off in the middle of a packet; all before that was read"
            )?;
        }
        Ok(())
    }
}
