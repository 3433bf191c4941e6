//! What happens to a frame.

mod admit;
mod follow;

pub use admit::admit;
pub use follow::follow;

use crate::{
    Dscp, Tier,
    maps::{Maps, Sample, Settings},
    packet::{ACK, Frame, Headers, Packet, RST, SYN, Skip, Tuple, be16, be32},
    reply::Reply,
    rules::{Port, Protocol, Rules, ServiceId, Source},
    watch::Handshake,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    /// Pass with this DSCP, for `inherit`.
    Mark(Dscp),
    Drop,
    Reply(Reply),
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
    /// A later segment of a connection that is being answered with a 503.
    Exchange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub verdict: Verdict,
    pub reason: Reason,
    /// The service that the packet was for, where that was looked up.
    pub service: Option<ServiceId>,
    /// The effective tier of a new connection.
    pub tier: Option<Tier>,
}

impl Outcome {
    #[inline(always)]
    const fn pass(reason: Reason) -> Self {
        Self { verdict: Verdict::Pass, reason, service: None, tier: None }
    }
}

/// What a first look found that a packet needs. Most need nothing.
#[derive(Clone, Copy, Debug)]
pub enum Triage {
    Pass(Reason),
    /// It may be a new connection: see [`admit`].
    Attempt,
    /// It completed a watched handshake, or a feature looks at open connections: see [`follow`].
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
        Triage::Attempt => admit(frame, maps, &headers),
        Triage::Segment(completed) => follow(frame, maps, &headers, completed),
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

#[inline(always)]
fn unparsed(maps: &impl Maps) -> Reason {
    maps.count_unparsed();
    Reason::Skipped(Skip::Unparsed)
}

#[inline(always)]
fn features(maps: &impl Maps) -> u64 {
    maps.settings().map_or(0, |settings| settings.features)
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

/// A packet to a protected port.
struct Arrival<'a> {
    rules: &'a Rules,
    packet: Packet,
    port: Port,
}

impl<'a> Arrival<'a> {
    #[inline(always)]
    fn read(
        frame: &(impl Frame + ?Sized),
        maps: &'a impl Maps,
        headers: &Headers,
    ) -> Result<Self, Reason> {
        let Some(packet) = Packet::read(frame, headers) else { return Err(unparsed(maps)) };
        let Some(rules) = maps.rules() else { return Err(Reason::Unprotected) };
        let tuple = &packet.tuple;
        match rules.port(headers.tcp, tuple.destination_port(), tuple.destination) {
            Some(port) => Ok(Self { rules, packet, port }),
            None => Err(Reason::Unprotected),
        }
    }

    #[inline(always)]
    fn source(&self) -> Option<Source> {
        self.rules.source(self.packet.tuple.source, self.port.service())
    }
}

#[inline(always)]
fn pass_as(rules: &Rules, port: Port, tier: Tier) -> Verdict {
    let inherit = rules.service(port.service()).inherit != 0;
    if inherit && port.is(Protocol::Tcp) { Verdict::Mark(tier.dscp()) } else { Verdict::Pass }
}

#[inline(always)]
fn report(maps: &impl Maps, tuple: &Tuple, service: ServiceId, tier: Tier, refused: bool) {
    let (service, tier, refused) = (service.index() as u8, tier as u8, refused.into());
    maps.report(Sample { tuple: *tuple, at: 0, interface: 0, service, tier, refused });
}
