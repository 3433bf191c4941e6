//! Quota groups: their slots, and how much of each quota is in use.

use std::time::Duration;

use anyhow::Result;
use shedder_common::{
    Tier,
    counters::{GroupCounters, zip_words},
    rules::GroupId,
};

use super::plan::Plan;
use crate::{
    config::{Quota, QuotaLimit},
    datapath::Counters,
    rules::Ids,
    status::{GroupStatus, GroupTierStatus},
};

/// Use is measured over between one and two of these.
const PERIOD: Duration = Duration::from_secs(5);

struct Group {
    id: GroupId,
    config: Quota,
    /// The counters at the start of this period and of the last.
    marks: [(Duration, GroupCounters); 2],
}

#[derive(Default)]
pub struct QuotaHistory(Vec<Group>);

impl QuotaHistory {
    /// `earlier` says whose counts are in the maps.
    pub fn configure(
        &mut self,
        now: Duration,
        plan: &Plan,
        earlier: &Ids,
        totals: &Counters,
    ) -> Result<()> {
        let known = std::mem::take(&mut self.0);
        for config in &plan.config.quotas {
            let id = plan.ids.group(&config.name);
            let known = known.iter().find(|group| group.config.name == config.name);
            if !earlier.groups.contains_key(&config.name) {
                totals.reset_group(id)?;
            }
            let marks = known.map_or([(now, totals.group(id)?); 2], |known| known.marks);
            self.0.push(Group { id, config: config.clone(), marks });
        }
        Ok(())
    }

    /// Starts a new period where one is due.
    pub fn mark(&mut self, now: Duration, totals: &Counters) {
        for group in self.0.iter_mut().filter(|group| now >= group.marks[0].0 + PERIOD) {
            if let Ok(counters) = totals.group(group.id) {
                group.marks = [(now, counters), group.marks[0]];
            }
        }
    }

    pub fn status(&self, now: Duration, totals: &Counters) -> Result<Vec<GroupStatus>> {
        self.0.iter().map(|group| Ok(group.status(now, totals.group(group.id)?))).collect()
    }
}

impl Group {
    fn status(&self, now: Duration, counters: GroupCounters) -> GroupStatus {
        let (then, earlier) = self.marks[1];
        let recent = zip_words(counters, &earlier, u64::saturating_sub)
            .attempts
            .map(|row| row.iter().sum::<u64>() as f64);
        let tier = |tier: Tier| {
            let (at, limit) = (tier.index(), self.config.limits[tier.index()]);
            let allowed = limit.map(|limit| match limit {
                QuotaLimit::Rate(rate) => rate.0 * (now - then).as_secs_f64(),
                QuotaLimit::Share(share) => share * recent.iter().sum::<f64>(),
            });
            let claimed = counters.attempts[at].iter().sum();
            GroupTierStatus {
                tier,
                claimed,
                effective: counters.attempts.iter().map(|row| row[at]).sum(),
                demoted: claimed - counters.attempts[at][at],
                quota: limit.map(|limit| limit.to_string()),
                quota_use: allowed.map(|allowed| recent[at] / allowed.max(1.0)),
            }
        };
        GroupStatus { name: self.config.name.clone(), tiers: Tier::ALL.map(tier).into() }
    }
}
