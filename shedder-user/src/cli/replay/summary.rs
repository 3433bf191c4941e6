//! The totals by service and tier.

use std::collections::BTreeMap;

use shedder_common::{
    Tier,
    rules::ServiceId,
    verdict::{Outcome, Reason},
};

use crate::{rules::Ids, text};

#[derive(Default)]
pub struct Summary {
    pub frames: u64,
    /// Those whose headers the snap length cut.
    too_short: u64,
    attempts: Counts,
    turns: Counts,
}

/// Admitted, refused, and admitted only by dry-run.
type Counts = BTreeMap<(ServiceId, Tier), [u64; 3]>;

impl Summary {
    pub fn add(&mut self, outcome: Option<Outcome>) {
        self.frames += 1;
        self.too_short += u64::from(outcome.is_none());
        if let Some(Outcome { service: Some(service), tier: Some(tier), reason, is_turn, .. }) =
            outcome
        {
            let column = match reason {
                Reason::Refused => 1,
                Reason::DryRun => 2,
                _ => 0,
            };
            let counts = if is_turn { &mut self.turns } else { &mut self.attempts };
            counts.entry((service, tier)).or_default()[column] += 1;
        }
    }

    pub fn render(&self, ids: &Ids, keep: Tier) -> String {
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
        let table = |counts: &Counts| {
            let header = ["service", "tier", "admitted", "refused", "refused but for dry-run"];
            text::table("  ", header, &counts.iter().map(row).collect::<Vec<_>>())
        };
        let attempts: u64 = self.attempts.values().flatten().sum();
        let mut out = format!(
            "{} frames, of which {attempts} are new connections to protected ports; keep-tier {}\n",
            self.frames,
            keep.index()
        );
        if attempts > 0 {
            out += &table(&self.attempts);
        }
        if let turns @ 1.. = self.turns.values().flatten().sum::<u64>() {
            out +=
                &format!("{turns} begin a request on an open connection\n{}", table(&self.turns));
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
