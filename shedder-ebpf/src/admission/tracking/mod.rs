//! The tc programs that follow connections. They only read packets, and hand every one on.

mod tracker;

use aya_ebpf::{
    bindings::{__sk_buff, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use shedder_common::{
    connection::{self, Scope, Segment},
    opaque,
    packet::{Address, Frame, Headers},
    protocol::Side,
};

use self::tracker::SkbTracker;
use crate::{
    frame::Linear,
    hook::Hook,
    packed::{pack, unpack},
    tc::Tc,
};

#[classifier]
#[inline(always)]
fn shedder_in(context: TcContext) -> i32 {
    look(context.skb.skb, Scope::ProtectedAndObserved, &[Side::Client]);
    TC_ACT_UNSPEC
}

#[classifier]
#[inline(always)]
fn shedder_out(context: TcContext) -> i32 {
    look(context.skb.skb, Scope::ProtectedAndObserved, &[Side::Server]);
    TC_ACT_UNSPEC
}

#[classifier]
#[inline(always)]
fn shedder_ct_in(context: TcContext) -> i32 {
    look(context.skb.skb, Scope::Inside, &[Side::Client]);
    TC_ACT_UNSPEC
}

#[classifier]
#[inline(always)]
fn shedder_ct_out(context: TcContext) -> i32 {
    look(context.skb.skb, Scope::Inside, &[Side::Server]);
    TC_ACT_UNSPEC
}

/// At the loopback's ingress, which both directions pass once.
#[classifier]
#[inline(always)]
fn shedder_local(context: TcContext) -> i32 {
    look(context.skb.skb, Scope::Observed, &[Side::Client, Side::Server]);
    TC_ACT_UNSPEC
}

/// Likewise in a replica, behind `shedder_home`.
#[classifier]
#[inline(always)]
fn shedder_ct_lo(context: TcContext) -> i32 {
    look(context.skb.skb, Scope::ObservedInside, &[Side::Client, Side::Server]);
    TC_ACT_UNSPEC
}

/// What `shedder_home` has left.
#[inline(always)]
fn home(skb: *mut __sk_buff) -> Address {
    // SAFETY: the kernel passes a valid context.
    let read = |at: usize| unsafe { (&raw const (*skb).cb[at]).read_volatile() };
    Address::from_words([read(0), read(1), read(2), read(3)])
}

/// `senders` are those whose packets come this way.
#[inline(always)]
fn look(skb: *mut __sk_buff, scope: Scope, senders: &[Side]) -> Option<()> {
    let frame = Linear::new(Tc::<false>(skb));
    let headers = Headers::locate(&frame).ok().filter(|headers| headers.tcp)?;
    // Or the compiler would mask before swapping bytes, after which older verifiers know no bounds.
    let ports = opaque(u32::from_be_bytes(*frame.bytes(headers.transport)?) as usize);
    let rules = crate::maps::rules()?;
    let port = |side: Side| (if side == Side::Client { ports } else { ports >> 16 }) as u16;
    let side =
        senders.iter().find(|side| connection::is_of_interest(rules, port(**side), scope))?;
    let headers = pack(&headers);
    // Were the result unused, the compiler would drop the return value that the verifier requires.
    core::hint::black_box(match side {
        Side::Client => track_client(skb, headers, scope as u32),
        Side::Server => track_server(skb, headers, scope as u32),
    });
    Some(())
}

/// A global function, as is the next, so that it is verified once however the headers were found.
#[unsafe(no_mangle)]
#[inline(never)]
fn track_client(skb: *mut __sk_buff, headers: u64, scope: u32) -> u32 {
    track(skb, headers, scope, Side::Client).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
fn track_server(skb: *mut __sk_buff, headers: u64, scope: u32) -> u32 {
    track(skb, headers, scope, Side::Server).is_some().into()
}

#[inline(always)]
fn track(skb: *mut __sk_buff, headers: u64, scope: u32, side: Side) -> Option<()> {
    let hook = Tc::<false>(skb);
    let mut segment = Segment::read(&Linear::new(hook), hook.len() as u32, &unpack(headers), side)?;
    let scope = match scope {
        _ if scope == Scope::Observed as u32 => Scope::Observed,
        _ if scope == Scope::Inside as u32 => Scope::Inside,
        _ if scope == Scope::ObservedInside as u32 => Scope::ObservedInside,
        _ => Scope::ProtectedAndObserved,
    };
    if scope == Scope::ObservedInside {
        segment.tuple.destination = home(skb);
    }
    connection::track(&SkbTracker { skb, headers }, scope, side, &segment)
}
