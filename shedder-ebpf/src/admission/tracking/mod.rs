//! The tc programs that follow connections. They only read packets, and hand every one on.

mod tracker;

use aya_ebpf::{
    bindings::{__sk_buff, TC_ACT_UNSPEC},
    btf_maps::ProgramArray,
    macros::{btf_map, classifier},
    programs::TcContext,
};
use shedder_common::{
    connection::{self, Scope, Segment},
    opaque,
    packet::{Address, Frame, Headers},
    protocol::Side,
};

use self::tracker::{FOUND, Found, SkbTracker};
use crate::{
    frame::Linear,
    hook::Hook,
    kernel::with_mut,
    packed::{pack, unpack},
    tc::{Tc, left_home},
};

/// The kernel empties it when the daemon ends.
#[btf_map]
static TRACKER: ProgramArray<1> = ProgramArray::new();

#[classifier]
#[inline(always)]
fn shedder_in(context: TcContext) -> i32 {
    look(context, Scope::ProtectedAndObserved, &[Side::Client])
}

#[classifier]
#[inline(always)]
fn shedder_out(context: TcContext) -> i32 {
    look(context, Scope::ProtectedAndObserved, &[Side::Server])
}

#[classifier]
#[inline(always)]
fn shedder_ct_in(context: TcContext) -> i32 {
    look(context, Scope::Inside, &[Side::Client])
}

#[classifier]
#[inline(always)]
fn shedder_ct_out(context: TcContext) -> i32 {
    look(context, Scope::Inside, &[Side::Server])
}

/// At the loopback's ingress, which both directions pass once.
#[classifier]
#[inline(always)]
fn shedder_local(context: TcContext) -> i32 {
    look(context, Scope::Observed, &[Side::Client, Side::Server])
}

/// Likewise in a replica, behind `shedder_home`.
#[classifier]
#[inline(always)]
fn shedder_ct_lo(context: TcContext) -> i32 {
    look(context, Scope::ObservedInside, &[Side::Client, Side::Server])
}

/// `senders` are those whose packets come this way.
#[inline(always)]
fn look(context: TcContext, scope: Scope, senders: &[Side]) -> i32 {
    let skb = context.skb.skb;
    let is_inside = matches!(scope, Scope::Inside | Scope::ObservedInside);
    let home = if is_inside { left_home(skb) } else { Address::from_bits(0) };
    if home.is_alias() {
        // SAFETY: the context is valid. Or the alias would go with the frame into another replica.
        unsafe { (&raw mut (*skb).cb[0]).write_volatile(0) };
    }
    if note(skb, scope, senders, home).is_some() {
        // SAFETY: nothing that is on the stack needs to be dropped.
        unsafe { TRACKER.tail_call(&context, 0) };
    }
    TC_ACT_UNSPEC
}

#[inline(always)]
fn note(skb: *mut __sk_buff, scope: Scope, senders: &[Side], home: Address) -> Option<()> {
    let frame = Linear::new(Tc::<false>(skb));
    let headers = Headers::locate(&frame).ok().filter(|headers| headers.tcp)?;
    // Or the compiler would mask before swapping bytes, after which older verifiers know no bounds.
    let ports = opaque(u32::from_be_bytes(*frame.bytes(headers.transport)?) as usize);
    let rules = crate::maps::rules()?;
    let port = |side: Side| (if side == Side::Client { ports } else { ports >> 16 }) as u16;
    let side =
        senders.iter().find(|side| connection::is_of_interest(rules, port(**side), scope))?;
    let is_from_client = u32::from(*side == Side::Client);
    let found = Found { headers: pack(&headers), scope: scope as u32, is_from_client, home };
    with_mut(FOUND.get_ptr_mut(0), |own| *own = found);
    Some(())
}

/// The programs above all end in this one, so that the kernel verifies it only once.
#[classifier]
#[inline(always)]
fn shedder_track(context: TcContext) -> i32 {
    if let Some(&Found { headers, scope, is_from_client, .. }) = FOUND.get(0) {
        // Were the result unused, the compiler would drop the return value that the verifier requires.
        core::hint::black_box(match is_from_client {
            0 => track_server(context.skb.skb, headers, scope),
            _ => track_client(context.skb.skb, headers, scope),
        });
    }
    TC_ACT_UNSPEC
}

/// A global function, as is the next, so that each has its own stack.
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
        segment.tuple.destination = FOUND.get(0)?.home;
    }
    connection::track(&SkbTracker { skb, headers }, scope, side, &segment)
}
