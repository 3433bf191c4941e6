//! What the terminal and the page both say of an incident. Nothing here is escaped yet.

use super::{Incident, IncidentTier, Refusals};
use crate::text;

impl Incident {
    pub(super) fn title(&self) -> String {
        let Self { number, service, start, seconds, .. } = self;
        let name =
            self.replica.as_ref().map_or(service.clone(), |it| text::replica_label(service, it));
        let end = match (self.ongoing, self.partial) {
            (true, _) => " so far",
            (_, true) => " or more",
            _ => "",
        };
        let dry_run = if self.dry_run { ", dry run" } else { "" };
        format!("Incident {number}: {name}, {seconds:.1}s{end} from {start}{dry_run}")
    }

    pub(super) fn account(&self) -> Vec<String> {
        let Self { unit, cause, unanswered, .. } = self;
        let of_work = if unit == "requests" { " of those that take work" } else { "" };
        let capacity =
            self.capacity.map(|it| format!(" to a capacity of {}/s{of_work}", text::rate(it)));
        let (peak, capacity) = (text::rate(self.peak_offered), capacity.unwrap_or_default());
        let lines = [
            self.finding.as_ref().map(|finding| format!("It began because {finding}.")),
            Some(format!("At that moment: {cause}.")),
            Some(format!("Up to {peak} {unit}/s were offered{capacity}.")),
            (*unanswered > 0)
                .then(|| format!("{unanswered} admitted requests were never answered.")),
            self.doubt.as_ref().map(|doubt| format!("No forecast: {doubt}.")),
        ];
        lines.into_iter().flatten().collect()
    }

    /// What to call a refusal, unless its count would mislead.
    pub(super) fn refusal(&self) -> Option<&'static str> {
        self.doubt.is_none().then_some(if self.dry_run { "would refuse" } else { "refused" })
    }

    pub(super) fn tier_table(&self) -> ([&'static str; 7], Vec<[String; 7]>) {
        let row = |it: &IncidentTier| {
            let unanswered = it.unanswered.unwrap_or(0) as f64;
            let time = |share| it.responses.and_then(|times| times.show(share, unanswered));
            let share = 100.0 * it.refused as f64 / it.asked.max(it.refused).max(1) as f64;
            [
                Some(it.tier.to_string()),
                Some(it.asked.to_string()),
                self.refusal().map(|_| it.served.to_string()),
                self.refusal().map(|_| format!("{} ({share:.0}%)", it.refused)),
                it.unanswered.map(|count| count.to_string()),
                time(0.5),
                time(0.99),
            ]
            .map(|cell| cell.unwrap_or_else(|| "-".into()))
        };
        let [served, refused] =
            if self.dry_run { ["would admit", "would refuse"] } else { ["admitted", "refused"] };
        (
            ["tier", "asked", served, refused, "unanswered", "median", "p99"],
            self.tiers.iter().map(row).collect(),
        )
    }

    pub(super) fn most_refused(&self) -> Vec<([&'static str; 2], Vec<[String; 2]>)> {
        let row = |it: &Refusals| [it.name.clone(), it.refused.to_string()];
        let refusal = if self.dry_run { "would refuse" } else { "refused" };
        let lists = [("source (estimated)", &self.sources), ("route", &self.routes)].into_iter();
        let lists = lists.filter(|(_, all)| !all.is_empty());
        lists.map(|(what, all)| ([what, refusal], all.iter().map(row).collect())).collect()
    }

    /// The seconds from the start that its timeline covers.
    pub(super) fn span(&self) -> Option<[f32; 2]> {
        let span = [self.timeline.first()?.from, self.timeline.last()?.until];
        (span[0] < span[1]).then_some(span)
    }
}
