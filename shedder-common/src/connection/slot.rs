//! What is remembered of an open connection.

use bytemuck::{Pod, Zeroable};

use super::sampling::Sampling;
use crate::{
    Tier,
    packet::{Packet, is_after},
    protocol::{self, Dialog, Protocol, Side, Stream, http1, tls},
    rules::{MaybeTier, ServiceId},
    word::{Flag, Nanos, Volatile},
};

/// Redis's clients write a long pipeline in parts of at least this many bytes, which may each end
/// with a command. What follows one is taken for more of it, unless that comes this much later.
const PIPELINE_PART: u16 = 4096;
const PIPELINE_GAP_MILLIS: u32 = 1000;
/// A SYN pays for a first request that follows the handshake or the login within this long. A pool
/// opens well before it asks, and the first requests of a surge would otherwise all go unjudged.
const PAID_MILLIS: u32 = 250;

#[inline(always)]
pub(crate) const fn millis(now: Nanos) -> u32 {
    (now / 1_000_000) as u32
}

/// What the verdict has done with the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Hold(u8);

impl Hold {
    pub const NONE: Self = Self(0);
    /// A request has been refused, and none of it has passed.
    pub const HELD: Self = Self(1);
    /// Likewise, and the client has closed its side since.
    pub const ABANDONED: Self = Self(2);
    /// The client has been reset or given a 503.
    pub const CUT: Self = Self(3);
}

/// Its two directions, and the verdict, may be on different CPUs at once.
#[derive(Zeroable)]
#[repr(C, align(8))]
pub struct Slot {
    /// Of the addresses and ports. Odd, or zero for nobody's.
    pub(super) fingerprint: Volatile<u32>,
    pub(super) id: Volatile<u32>,
    /// Where the server had got to when the client last sent data.
    pub(super) heard: Volatile<u32>,
    /// When the client's turn began, or its last piece was reported.
    pub(crate) touched: Volatile<u32>,
    pub(crate) client: Stream,
    pub(crate) server: Stream,
    pub(crate) dialog: Dialog,
    pub(super) port: Volatile<u16>,
    pub(super) service: Volatile<u8>,
    pub(super) tier: Volatile<MaybeTier>,
    pub(super) is_observed: Flag,
    pub(super) is_multipath: Flag,
    /// Its handshake was seen, and it has neither begun a request nor lain idle.
    pub(super) is_new: Flag,
    /// The server can send no more.
    pub(super) is_closed: Flag,

    // What sizes and gaps show, for protocols that cannot be read.
    /// The bytes in the client's last segment, and in its whole turn.
    pub(super) last_len: Volatile<u16>,
    pub(super) turn_len: Volatile<u16>,
    /// The length of the server's last segment, if that may be a ping.
    pub(super) ping_len: Volatile<u8>,
    /// Whether each side's last segment may have ended a write.
    pub(super) client_is_whole: Flag,
    pub(super) server_is_whole: Flag,
    /// How many more turns of an older connection may be of a protocol that is yet to be recognised.
    pub(super) doubts: Volatile<u8>,

    // What the daemon is told.
    pub(super) sampling: Volatile<Sampling>,
    pub(super) is_reported: Flag,
    /// The daemon may have a request open.
    pub(super) is_pending: Flag,
    /// How many more pieces of this turn may be reported however soon they come.
    pub(super) pieces: Volatile<u8>,
    /// What has been reported of this answer.
    pub(super) said: Volatile<u8>,

    // The verdict's own.
    pub(crate) hold: Volatile<Hold>,
    /// The tier of the last request, after the quota.
    pub(crate) held_tier: Volatile<u8>,
    /// The seconds in the 503 that it was cut with, or zero for a reset.
    pub(crate) retry_after: Volatile<u16>,
    /// Where the last request that was admitted begins, which tc may not have seen yet. Once it is
    /// cut, where the 503 does.
    pub(crate) judged_at: Volatile<u32>,
}

const _: () = assert!(size_of::<Slot>() == 128);

impl Slot {
    #[inline(always)]
    pub(super) fn streams(&self, side: Side) -> (&Stream, &Stream) {
        if side == Side::Client {
            (&self.client, &self.server)
        } else {
            (&self.server, &self.client)
        }
    }

    #[inline(always)]
    pub(super) fn service(&self) -> ServiceId {
        ServiceId::from_bits(self.service.get().into())
    }

    #[inline(always)]
    pub(crate) fn tier(&self) -> Tier {
        self.tier.get().get().unwrap_or(Tier::P0)
    }

    #[inline(always)]
    pub(crate) fn idle_millis(&self, now: Nanos) -> u32 {
        millis(now).wrapping_sub(self.touched.get())
    }

    /// Whether its SYN has paid for a request that begins now.
    #[inline(always)]
    pub(super) fn is_paid_for(&self, now: Nanos) -> bool {
        self.is_new.get() && self.idle_millis(now) < PAID_MILLIS
    }

    /// A WebSocket's pong repeats the ping, and has a mask of four bytes.
    #[inline(always)]
    pub(super) fn is_pong(&self, len: u32) -> bool {
        self.ping_len.get() != 0 && u32::from(self.ping_len.get()) + 4 == len
    }

    /// Whether the segment has the next new data, and the client has all that the server has sent.
    #[inline(always)]
    pub(crate) fn is_followed_by(&self, packet: &Packet) -> bool {
        packet.payload_len != 0
            && packet.seq == self.client.end.get()
            && packet.seq != self.judged_at.get()
            && packet.ack == self.server.end.get()
    }

    /// Whether such a segment, with these first bytes, begins a request that may be refused.
    #[inline(always)]
    pub(crate) fn begins_request(&self, packet: &Packet, start: u64, now: Nanos) -> bool {
        let protocol = self.dialog.protocol.get();
        if protocol == Protocol::UNDECIDED {
            return http1::opens_request(start) && !self.is_paid_for(now) && self.may_be_held();
        }
        let said = packet.ack.wrapping_sub(self.heard.get());
        let is_sure = match protocol {
            Protocol::HTTP1 | Protocol::POSTGRES | Protocol::MYSQL => true,
            Protocol::HTTP2 => said != 0,
            _ if !self.client_is_whole.get() => false,
            Protocol::REDIS => {
                self.turn_len.get() < PIPELINE_PART || self.idle_millis(now) >= PIPELINE_GAP_MILLIS
            }
            _ if said == 0 || !self.server_is_whole.get() => false,
            _ if self.is_pong(packet.payload_len.into()) => false,
            Protocol::TLS => said != tls::KEY_UPDATE_RECORD,
            Protocol::OLDER => self.doubts.get() == 0,
            _ => true,
        };
        is_sure
            && !self.is_paid_for(now)
            && self.may_be_held()
            && self.client.is_between_messages()
            && self.server.is_between_messages()
            && protocol::begins_request(&self.dialog, &self.client, start)
    }

    #[inline(always)]
    fn may_be_held(&self) -> bool {
        !self.is_closed.get() && !self.is_multipath.get()
    }

    /// Whether ending the connection now would cut nothing that the server has sent.
    #[inline(always)]
    pub(crate) fn may_end_at(&self, packet: &Packet) -> bool {
        !is_after(self.server.end.get(), packet.ack)
    }

    /// A connection that has yet to speak is judged only if it opens with a method.
    #[inline(always)]
    pub(crate) fn is_http1(&self) -> bool {
        matches!(self.dialog.protocol.get(), Protocol::HTTP1 | Protocol::UNDECIDED)
    }

    /// Plain, or under TLS that offered it and has taken turns.
    #[inline(always)]
    pub(crate) fn is_surely_http1(&self) -> bool {
        self.is_http1()
            || self.dialog.protocol.get() == Protocol::TLS
                && tls::carries_http1(&self.dialog, &self.client)
    }

    /// Holding a statement could keep its transaction's locks from everybody else.
    #[inline(always)]
    pub(crate) fn may_hide_transaction(&self) -> bool {
        self.dialog.protocol.get().is_guessed() && self.dialog.may_be_database.get()
    }
}
