//! A verdict, and the reason for it.

use crate::{
    Dscp, Tier,
    maps::Maps,
    packet::{RST, Skip},
    reply::Reply,
    rules::ServiceId,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    /// Pass with this DSCP, for `inherit`.
    Mark(Dscp),
    Drop,
    /// These two send what [`Maps::prepare`] was given. Were that carried here, the compiler could unpack the
    /// other variants' undefined bytes from a register that holds a pointer, which Linux 6.1 refuses.
    Reset,
    /// Any segment of the exchange.
    Http503,
}

impl Verdict {
    #[inline(always)]
    pub(crate) fn reply(maps: &impl Maps, reply: Reply) -> Self {
        match maps.prepare(reply) {
            None => Self::Drop,
            Some(()) if reply.flags & RST != 0 => Self::Reset,
            Some(()) => Self::Http503,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Skipped(Skip),
    /// Not a new connection.
    Established,
    Unprotected,
    Exempt,
    Admitted,
    /// A retransmission of an admitted attempt.
    AlreadyAdmitted,
    /// Would have been refused.
    DryRun,
    Refused,
    /// More of a refused turn, or its retransmission.
    Held,
    /// A later segment of a connection that has been reset, or is being answered with a 503.
    Exchange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub verdict: Verdict,
    pub reason: Reason,
    /// The service that the packet was for, where that was looked up.
    pub service: Option<ServiceId>,
    /// The effective tier of a new connection or turn.
    pub tier: Option<Tier>,
    /// Whether that is a turn.
    pub is_turn: bool,
}

impl Outcome {
    #[inline(always)]
    pub(super) const fn pass(reason: Reason) -> Self {
        Self { verdict: Verdict::Pass, reason, service: None, tier: None, is_turn: false }
    }
}
