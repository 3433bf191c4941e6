//! Answering a refused connection: a reset, or a whole HTTP exchange with one frame out per frame in.

use super::outcome::Verdict;
use crate::{
    bucket,
    flow::{FlowHash, Stamp},
    maps::{EXCHANGE_SLOTS, Maps, Nanos},
    packet::{ACK, Address, FIN, Frame, Headers, PSH, Packet, RST, SYN, Tuple},
    protocol::{http1, proxy_header},
    reply::{self, Reply},
    rules::{Action, Rules, ServiceId},
};

/// The longest `Retry-After`, before jitter, that an exchange has room for.
pub const MAX_RETRY_AFTER_SECS: u32 = 3600;

const EXCHANGE_MILLIS: u64 = 30_000;
/// How much of a request is acknowledged before the host is left to reset it.
const MAX_REQUEST: u32 = 1 << 28;
/// The reply budget's burst. Peers that proved their address get twice as much, so that exchanges
/// under way finish while new SYNs are dropped.
const REPLY_BURST: Nanos = 100_000_000;

/// The first word of an exchange: 30 bits of fingerprint, a stamp, the `Retry-After`, and whether
/// the request is known to be HTTP/1. The second holds both initial sequence numbers.
const FINGERPRINT_SHIFT: u32 = Stamp::BITS + 14;
const IS_HTTP: u64 = 1;

#[inline(always)]
fn is_unicast(address: Address, v6: bool) -> bool {
    if v6 {
        address.high >> 56 != 0xff && (address.high != 0 || address.low >> 48 != 0)
    } else {
        !matches!((address.low >> 24) as u8, 0 | 127 | 224..)
    }
}

/// Whether a reply would go to one host, from one host.
#[inline(always)]
pub(super) fn may_reply(frame: &(impl Frame + ?Sized), headers: &Headers, packet: &Packet) -> bool {
    let (Tuple { source, destination, .. }, network) = (packet.tuple, headers.network);
    packet.flags & RST == 0
        && (network.offset == 0
            || frame.bytes::<8>(0).is_some_and(|macs| (macs[0] | macs[6]) & 1 == 0))
        && (frame.is_looped()
            || is_unicast(source, network.v6) && is_unicast(destination, network.v6))
}

#[inline(always)]
pub(super) fn has_budget(
    maps: &impl Maps,
    rules: &Rules,
    service: ServiceId,
    now: Nanos,
    is_proven: bool,
) -> bool {
    let burst = if is_proven { 2 * REPLY_BURST } else { REPLY_BURST };
    maps.shared(service)
        .is_some_and(|shared| bucket::take(&shared.replies, now, rules.reply_cost_ns, burst))
}

/// The seconds in a `Retry-After`, of which `random` adds up to half so that clients do not return together.
#[inline(always)]
pub(super) fn retry_after(rules: &Rules, service: ServiceId, random: u32) -> u16 {
    let wait = u32::from(rules.service(service).retry_after_secs).min(MAX_RETRY_AFTER_SECS);
    (wait + random % (wait.div_ceil(2) + 1)) as u16
}

/// The reply to a refused SYN, or `None` to drop it.
#[inline(always)]
pub(super) fn refuse(
    frame: &(impl Frame + ?Sized),
    maps: &impl Maps,
    rules: &Rules,
    (headers, packet): (&Headers, &Packet),
    service: ServiceId,
    action: Action,
    now: Nanos,
) -> Option<Verdict> {
    if !may_reply(frame, headers, packet) || !has_budget(maps, rules, service, now, false) {
        maps.count(service, |counters| counters.replies_dropped += 1);
        return None;
    }
    // Data in the SYN is not acknowledged; the client sends it again after the handshake.
    let ack = packet.seq.wrapping_add(1);
    if action == Action::Reset {
        maps.count(service, |counters| counters.resets += 1);
        return answer(maps, Reply::bare(RST | ACK, 0, ack));
    }
    let keys = &maps.settings()?.keys;
    let hash = keys.hash(&packet.tuple, 0);
    let cookie = siphash(keys.cookie, hash.0.wrapping_add(packet.seq.into())) as u32;
    let wait = retry_after(rules, service, cookie);
    let [state, numbers] = maps.exchange(hash.slot::<EXCHANGE_SLOTS>())?;
    let latest = &maps.all_services().latest_exchange;
    if latest.get() != now {
        latest.set(now);
    }
    numbers.set(u64::from(ack) << 32 | u64::from(cookie));
    state.set(hash.0 << FINGERPRINT_SHIFT | Stamp::at(now).bits() << 14 | u64::from(wait) << 1);
    // The MSS option goes only where the SYN had options too, so that the reply is no larger.
    answer(maps, Reply { mss: packet.header_len > 20, ..Reply::bare(SYN | ACK, cookie, ack) })
}

#[inline(always)]
fn answer(maps: &impl Maps, reply: Reply) -> Option<Verdict> {
    Some(Verdict::reply(maps, reply))
}

/// Whether any exchange may be under way.
#[inline(always)]
pub(super) fn is_busy(maps: &impl Maps) -> bool {
    let latest = maps.all_services().latest_exchange.get();
    maps.now().wrapping_sub(latest) <= (EXCHANGE_MILLIS + 1000) * 1_000_000
}

#[inline(always)]
fn belongs(state: u64, hash: FlowHash) -> bool {
    (state ^ hash.0 << FINGERPRINT_SHIFT) >> FINGERPRINT_SHIFT == 0
}

/// Ends any exchange on a tuple that a real connection is about to use.
#[inline(always)]
pub(super) fn forget(maps: &impl Maps, hash: FlowHash) {
    if let Some([state, _]) = maps.exchange(hash.slot::<EXCHANGE_SLOTS>())
        && belongs(state.get(), hash)
    {
        state.set(0);
    }
}

/// The verdict if the segment is part of an exchange, or `None` if it is the host's.
///
/// Every frame sent before the client acknowledges the response carries the response, so the
/// client's own retransmissions repair any loss.
#[inline(always)]
pub(super) fn continue_exchange(
    frame: &(impl Frame + ?Sized),
    maps: &impl Maps,
    rules: &Rules,
    (headers, packet): (&Headers, &Packet),
    service: ServiceId,
) -> Option<Verdict> {
    let hash = maps.settings()?.keys.hash(&packet.tuple, 0);
    let [state_word, numbers] = maps.exchange(hash.slot::<EXCHANGE_SLOTS>())?;
    let state = state_word.get();
    if !belongs(state, hash) || packet.flags & (SYN | ACK | RST) != ACK {
        return None;
    }
    let numbers = numbers.get();
    let (request_start, response_start) =
        ((numbers >> 32) as u32, (numbers as u32).wrapping_add(1));
    let wait = (state >> 1) as u16 & 0x1fff;
    let acked = packet.ack.wrapping_sub(response_start);
    let position = packet.seq.wrapping_sub(request_start);
    let now = maps.now();
    if acked > reply::response_len(wait) + 1
        || position > MAX_REQUEST
        || !Stamp::from_bits(state >> 14).is_within(now, EXCHANGE_MILLIS)
        || maps.has_connection(&packet.tuple, headers.network.v6)
    {
        return None;
    }

    let consumed = u32::from(packet.payload_len) + u32::from(packet.flags & FIN);
    if consumed == 0 {
        return Some(Verdict::Drop);
    }
    if !may_reply(frame, headers, packet) || !has_budget(maps, rules, service, now, true) {
        maps.count(service, |counters| counters.replies_dropped += 1);
        return Some(Verdict::Drop);
    }
    let ack = packet.seq.wrapping_add(consumed);
    if state & IS_HTTP == 0 {
        if position != 0 {
            // The start of the request is missing: a duplicate ACK asks for it.
            return answer(maps, Reply::bare(ACK, response_start, request_start));
        }
        if packet.payload_len == 0 {
            return answer(maps, Reply::bare(FIN | ACK, response_start, ack));
        }
        if !starts_like_http1(frame, headers, packet) {
            maps.count(service, |counters| counters.resets += 1);
            return answer(maps, Reply::bare(RST, response_start, 0));
        }
        state_word.set(state | IS_HTTP);
        maps.count(service, |counters| counters.responses_503 += 1);
    }
    answer(
        maps,
        if acked > reply::response_len(wait) {
            Reply::bare(ACK, packet.ack, ack)
        } else {
            Reply { retry_after: wait, ..Reply::bare(FIN | PSH | ACK, response_start, ack) }
        },
    )
}

/// What follows a PROXY header is taken to be HTTP, as the configuration says.
#[inline(always)]
fn starts_like_http1(frame: &(impl Frame + ?Sized), headers: &Headers, packet: &Packet) -> bool {
    match packet.payload::<8>(frame, headers) {
        Some(&start @ [a, b, c, d, ..]) => {
            http1::is_method([a, b, c, d]) || proxy_header::starts_with(start)
        }
        None => {
            packet.payload::<1>(frame, headers).is_some_and(|[first]| first.is_ascii_uppercase())
        }
    }
}

/// SipHash-1-3 of one word.
#[inline(always)]
fn siphash([k0, k1]: [u64; 2], word: u64) -> u64 {
    #[inline(always)]
    fn round([mut a, mut b, mut c, mut d]: [u64; 4]) -> [u64; 4] {
        a = a.wrapping_add(b);
        b = b.rotate_left(13) ^ a;
        c = c.wrapping_add(d);
        d = d.rotate_left(16) ^ c;
        a = a.rotate_left(32).wrapping_add(d);
        d = d.rotate_left(21) ^ a;
        c = c.wrapping_add(b);
        b = b.rotate_left(17) ^ c;
        [a, b, c.rotate_left(32), d]
    }
    #[inline(always)]
    fn absorb([a, b, c, d]: [u64; 4], block: u64) -> [u64; 4] {
        let [a, b, c, d] = round([a, b, c, d ^ block]);
        [a ^ block, b, c, d]
    }
    let [a, b, c, d] =
        [b"somepseu", b"dorandom", b"lygenera", b"tedbytes"].map(|text| u64::from_be_bytes(*text));
    let [a, b, c, d] = absorb(absorb([a ^ k0, b ^ k1, c ^ k0, d ^ k1], word), 8 << 56);
    let [a, b, c, d] = round(round(round([a, b, c ^ 0xff, d])));
    a ^ b ^ c ^ d
}

#[cfg(test)]
mod tests {
    use std::hash::{DefaultHasher, Hasher};

    #[test]
    fn siphash_matches_the_standard_library() {
        // `DefaultHasher::new` is SipHash-1-3 with a key of zeroes.
        for word in [0, 1, 0x0123_4567_89ab_cdef, u64::MAX] {
            let mut reference = DefaultHasher::new();
            reference.write(&word.to_le_bytes());
            assert_eq!(super::siphash([0, 0], word), reference.finish());
        }
    }
}
