//! What happens to a frame.

mod admit;
mod arrival;
mod crossing;
mod cut;
mod flood;
mod join;
mod outcome;
mod question;
mod responder;
mod segment;
mod turn;

pub use admit::admit;
use arrival::{features, unparsed};
pub use flood::refuse_flood;
pub use join::{may_be_join, passes_as_join};
pub use outcome::{Outcome, Reason, Verdict};
pub use question::{Answer, Claims, Question, answer};
pub use responder::MAX_RETRY_AFTER_SECS;
pub use segment::segment;
use turn::is_idle;
pub use turn::turn;

use crate::{
    Tier,
    maps::{Maps, Settings},
    mptcp::Mptcp,
    packet::{ACK, Frame, Headers, RST, SYN, Skip, be16, be32},
    rules::ServiceId,
    watch::Handshake,
};

/// The features that need [`turn()`].
pub const ANY_TURNS: u64 = Settings::TURNS | Settings::AUTO_TURNS;

/// What a first look found that a packet needs. Most need nothing.
#[derive(Clone, Copy, Debug)]
pub enum Triage {
    Pass(Reason),
    /// It may be a new connection: see [`admit`].
    Attempt,
    /// It completed a watched handshake, or a feature looks at open connections: see [`segment()`].
    Segment(Option<(ServiceId, Tier)>),
    /// It needs only [`turn()`].
    Turn,
}

/// Decides a frame's fate, and records it. The kernel programs call the same steps one by one.
pub fn decide(frame: &(impl Frame + ?Sized), maps: &impl Maps) -> Outcome {
    let headers = match locate(frame, maps) {
        Ok(headers) => headers,
        Err(skip) => return Outcome::pass(Reason::Skipped(skip)),
    };
    let then_turn = |so_far: Outcome| match turn(frame, maps, &headers) {
        Some(outcome @ Outcome { verdict: Verdict::Pass, .. }) => {
            Outcome { verdict: so_far.verdict, ..outcome }
        }
        outcome => outcome.unwrap_or(so_far),
    };
    let syn = || frame.packet(&headers).filter(|_| headers.tcp);
    match triage(frame, maps, &headers) {
        Triage::Pass(reason) => Outcome::pass(reason),
        Triage::Attempt
            if headers.tcp
                && let Some(outcome) = refuse_flood(frame, maps, &headers) =>
        {
            outcome
        }
        Triage::Attempt
            if syn().is_some_and(|syn| may_be_join(&syn))
                && passes_as_join(frame, maps, &headers, Mptcp::read(frame, headers.transport)) =>
        {
            Outcome::pass(Reason::Established)
        }
        Triage::Attempt => admit(frame, maps, &headers),
        Triage::Segment(completed) => match segment(frame, maps, &headers, completed) {
            passed @ Outcome { reason: Reason::Established, .. } => then_turn(passed),
            answered => answered,
        },
        Triage::Turn => then_turn(Outcome::pass(Reason::Established)),
    }
}

#[inline(always)]
pub fn locate(frame: &(impl Frame + ?Sized), maps: &impl Maps) -> Result<Headers, Skip> {
    let located = Headers::locate(frame);
    if matches!(located, Err(Skip::Unparsed)) {
        maps.count_unparsed();
    }
    located
}

/// The whole cost of an established packet: no clock, no rules, three cached words.
#[inline(always)]
pub fn triage(frame: &(impl Frame + ?Sized), maps: &impl Maps, headers: &Headers) -> Triage {
    if !headers.tcp {
        let wanted = features(maps) & Settings::DATAGRAMS != 0;
        return if wanted { Triage::Attempt } else { Triage::Pass(Reason::Unprotected) };
    }
    let Some(tcp) = frame.bytes::<20>(headers.transport) else {
        return Triage::Pass(unparsed(maps));
    };
    let flags = tcp[13];
    if flags & (SYN | ACK) == SYN {
        return Triage::Attempt;
    }
    // A reset in reply to a SYN-ACK has the same sequence number as a final ACK.
    let completed = if flags & RST == 0 {
        Handshake::new(headers.source_tail, be16(tcp, 0), be32(tcp, 4)).complete(maps)
    } else {
        None
    };
    if completed.is_some() {
        return Triage::Segment(completed);
    }
    let in_force = features(maps) | maps.passing_features();
    if in_force & (Settings::RESPONDER | Settings::INHERIT | ANY_TURNS) == 0 {
        return Triage::Pass(Reason::Established);
    }
    let wanted = in_force & maps.rules().map_or(0, |rules| rules.features_of(be16(tcp, 2)));
    if wanted & Settings::INHERIT != 0
        || wanted & Settings::RESPONDER != 0 && responder::is_busy(maps)
    {
        Triage::Segment(None)
    } else if wanted & ANY_TURNS != 0 {
        match frame.packet(headers) {
            Some(packet) if is_idle(maps, &packet) => Triage::Pass(Reason::Established),
            _ => Triage::Turn,
        }
    } else {
        Triage::Pass(Reason::Established)
    }
}
