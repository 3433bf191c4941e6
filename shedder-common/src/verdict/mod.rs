//! What happens to a frame.

mod admit;
mod arrival;
mod join;
mod outcome;
mod segment;

pub use admit::admit;
use arrival::{features, unparsed};
pub use join::{may_be_join, passes_as_join};
pub use outcome::{Outcome, Reason, Verdict};
pub use segment::segment;

use crate::{
    Tier,
    maps::{Maps, Settings},
    mptcp::Mptcp,
    packet::{ACK, Frame, Headers, RST, SYN, Skip, be16, be32},
    rules::ServiceId,
    watch::Handshake,
};

/// What a first look found that a packet needs. Most need nothing.
#[derive(Clone, Copy, Debug)]
pub enum Triage {
    Pass(Reason),
    /// It may be a new connection: see [`admit`].
    Attempt,
    /// It completed a watched handshake, or a feature looks at open connections: see [`segment()`].
    Segment(Option<(ServiceId, Tier)>),
}

/// Decides a frame's fate, and records it. The XDP program calls the same steps one by one.
pub fn decide(frame: &(impl Frame + ?Sized), maps: &impl Maps) -> Outcome {
    let headers = match locate(frame, maps) {
        Ok(headers) => headers,
        Err(skip) => return Outcome::pass(Reason::Skipped(skip)),
    };
    match triage(frame, maps, &headers) {
        Triage::Pass(reason) => Outcome::pass(reason),
        Triage::Attempt
            if may_be_join(frame, &headers)
                && passes_as_join(frame, maps, &headers, Mptcp::read(frame, headers.transport)) =>
        {
            Outcome::pass(Reason::Established)
        }
        Triage::Attempt => admit(frame, maps, &headers),
        Triage::Segment(completed) => segment(frame, maps, &headers, completed),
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

/// The whole cost of an established packet: no clock, no rules, two cached words.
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
    if completed.is_some() || features(maps) & (Settings::RESPONDER | Settings::INHERIT) != 0 {
        Triage::Segment(completed)
    } else {
        Triage::Pass(Reason::Established)
    }
}
