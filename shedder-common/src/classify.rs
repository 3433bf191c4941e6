//! The tier that the rules give a connection, before quotas and retries.

use crate::{
    Dscp, Tier,
    rules::{Port, Rules, Source},
};

/// What became of a packet's DSCP. The order is part of the pinned layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marking {
    /// No mapped DSCP, from an untrusted source.
    Absent,
    /// No mapped DSCP, although the source is trusted.
    Missing,
    Trusted,
    /// From an untrusted source, and obeyed because it lowers the tier.
    Lowered,
    Ignored,
    /// The attempt was exempt or a retransmission.
    Unexamined,
}

#[inline(always)]
pub fn classify(rules: &Rules, port: Port, source: Source, dscp: Dscp) -> (Tier, Marking) {
    let unmarked = source.rule().unwrap_or(port.tier());
    match (rules.dscp_tier(dscp), source.is_trusted()) {
        (Some(marked), true) => (marked, Marking::Trusted),
        (None, true) => (unmarked, Marking::Missing),
        (None, false) => (unmarked, Marking::Absent),
        (Some(marked), false) if rules.untrusted_may_lower != 0 && marked > unmarked => {
            (marked, Marking::Lowered)
        }
        (Some(_), false) => (unmarked, Marking::Ignored),
    }
}

/// Whether a mark gave the tier, which a proxy cannot see.
/// `marking` is a [`Marking`] as a number, as the verifier needs it.
#[inline(always)]
pub fn is_marked(marking: usize) -> bool {
    const MARKED: usize = 1 << Marking::Trusted as usize | 1 << Marking::Lowered as usize;
    MARKED >> (marking % 8) & 1 != 0
}

/// The tier of a connection that the table of verdicts does not have.
#[inline(always)]
pub(crate) fn presumed_tier(rules: &Rules, port: Port, source: Source, dscp: Dscp) -> Tier {
    if source.is_exempt() { Tier::P0 } else { classify(rules, port, source, dscp).0 }
}
