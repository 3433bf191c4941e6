//! The steps of [`verdict::decide`], arranged for speed and for the verifier.
//!
//! A first look ends most packets' run. The others leave their headers in this CPU's scratch, so that
//! the verifier forgets how they were found, and checks all that follows only once.

use core::ops::ControlFlow::{self, Break, Continue};

use shedder_common::{
    Dscp, Tier,
    maps::Maps,
    mark,
    mptcp::Mptcp,
    opaque,
    packet::{Frame, Headers, Network},
    rules::ServiceId,
    verdict::{self, Outcome, Triage, Verdict},
};

use crate::{
    frame::{Linear, Parsed, Whole},
    hook::Hook,
    kernel::Kernel,
    maps::{self, Scratch},
    packed::{pack, unpack},
};

/// Spare bits of packed headers, for what the first look found.
const ATTEMPT: u64 = 1 << 2;
const ONLY_TURN: u64 = 1 << 3;

/// The rare steps, as global functions. The kernel verifies each only once, and so they can take
/// only the context and numbers.
pub trait Calls: Hook {
    fn send(self) -> u32;
    /// Nonzero if a SYN passes as an MPTCP join.
    fn join(self, option: u32) -> u32;
    fn mptcp(self) -> u32;
}

macro_rules! calls {
    (@global $hook:ty = $new:ident, $context:ty, $name:ident = $step:ident($($number:ident),*)) => {
        #[unsafe(no_mangle)]
        #[inline(never)]
        fn $name(context: *mut $context, $($number: u32),*) -> u32 {
            // Were it unused, callers would not pass it, and the verifier requires it.
            let hook: $hook = $new(core::hint::black_box(context));
            $crate::steps::$step(hook, $($number),*).unwrap_or(0)
        }
    };
    ($hook:ty = $new:ident, $context:ty, $send:ident, $join:ident, $mptcp:ident) => {
        $crate::steps::calls!(@global $hook = $new, $context, $send = send());
        $crate::steps::calls!(@global $hook = $new, $context, $join = join(option));
        $crate::steps::calls!(@global $hook = $new, $context, $mptcp = mptcp());

        impl $crate::steps::Calls for $hook {
            #[inline(always)]
            fn send(self) -> u32 {
                $send(self.0)
            }

            #[inline(always)]
            fn join(self, option: u32) -> u32 {
                $join(self.0, option)
            }

            #[inline(always)]
            fn mptcp(self) -> u32 {
                $mptcp(self.0)
            }
        }
    };
}
pub(crate) use calls;

#[inline(always)]
pub fn run<H: Calls>(hook: H) -> u32 {
    let (frame, is_ethernet) = (Linear::new(hook), hook.bare_network().is_none());
    // Nearly all traffic takes one of two copies of the first look in which every offset is a constant.
    // None makes a call: with return thunks, a call costs as much as the rest.
    let looked = if is_ethernet && let Some(headers) = Headers::locate_plain_tcp(&frame, false) {
        look(hook, &frame, &headers)
    } else if is_ethernet && let Some(headers) = Headers::locate_plain_tcp(&frame, true) {
        look(hook, &frame, &headers)
    } else {
        let Some(scratch) = maps::scratch() else { return H::PASS };
        let frame = Whole { hook, scratch };
        let Ok(headers) = verdict::locate(&frame, &Kernel(hook)) else { return H::PASS };
        // SAFETY: the scratch is this CPU's own.
        let found = unsafe { &(*scratch).headers };
        found.set(pack(&headers));
        look(hook, &frame, &unpack(found.get()))
    };
    match looked {
        Break(action) => action,
        Continue(_) if H::MAY_BE_LEFT && !maps::has_daemon() => H::PASS,
        Continue(scratch) => judge(Parsed(Whole { hook, scratch: opaque(scratch as usize) as _ })),
    }
}

/// Breaks with an action, or continues with the scratch filled in.
#[inline(always)]
fn look<H: Hook>(hook: H, frame: &impl Frame, headers: &Headers) -> ControlFlow<u32, *mut Scratch> {
    let maps = Kernel(hook);
    let triage = verdict::triage(frame, &maps, headers);
    // The owner of a completed handshake takes the place of the source address.
    let owner = |(service, tier): (ServiceId, Tier)| 1 << 10 | service.index() << 2 | tier.index();
    let found = match triage {
        Triage::Pass(_) => return Break(H::PASS),
        Triage::Attempt => {
            if headers.tcp && verdict::refuse_flood(frame, &maps, headers).is_some() {
                return Break(H::DROP);
            }
            ATTEMPT
        }
        Triage::Turn => ONLY_TURN,
        Triage::Segment(completed) => (completed.map_or(0, owner) as u64) << 32,
    };
    let Some(scratch) = maps::scratch() else { return Break(H::PASS) };
    let Some(packet) = frame.packet(headers) else {
        maps.count_unparsed();
        return Break(H::PASS);
    };
    // SAFETY: the scratch is this CPU's own, and nothing refers to it.
    unsafe {
        (*scratch).packet = packet;
        (*scratch).headers.set(pack(&Headers { source_tail: 0, ..*headers }) | found);
    }
    Continue(scratch)
}

#[inline(always)]
fn found<H>(frame: Parsed<H>) -> u64 {
    // SAFETY: the scratch is this CPU's own.
    unsafe { (*frame.0.scratch).headers.get() }
}

#[inline(always)]
fn judge<H: Calls>(frame: Parsed<H>) -> u32 {
    let (hook, maps, state) = (frame.0.hook, Kernel(frame.0.hook), found(frame));
    if state & ATTEMPT != 0 {
        let may_be_join = frame.packet(&unpack(state)).is_some_and(|it| verdict::may_be_join(&it));
        if may_be_join && hook.join(hook.mptcp()) != 0 {
            return H::PASS;
        }
        return carry_out(frame, verdict::admit(&frame, &maps, &unpack(found(frame))));
    }
    if state & ONLY_TURN == 0 {
        let owner = state >> 32;
        let completed =
            (owner != 0).then_some((ServiceId::from_bits(owner >> 2), Tier::from_bits(owner)));
        let action = carry_out(frame, verdict::segment(&frame, &maps, &unpack(state), completed));
        let in_force = maps::settings().features | maps::passing_features();
        if action != H::PASS || in_force & verdict::ANY_TURNS == 0 {
            return action;
        }
    }
    // No closure, which would be a frame of its own, and the two together exceed the stack.
    match verdict::turn(&frame, &maps, &unpack(found(frame))) {
        Some(outcome) => carry_out(frame, outcome),
        None => H::PASS,
    }
}

#[inline(always)]
fn carry_out<H: Calls>(frame: Parsed<H>, outcome: Outcome) -> u32 {
    match outcome.verdict {
        Verdict::Pass => H::PASS,
        Verdict::Drop => H::DROP,
        Verdict::Mark(dscp) => {
            set_mark(frame.0, unpack(found(frame)).network, dscp);
            H::PASS
        }
        Verdict::Reset | Verdict::Http503 => match frame.0.hook.send() {
            0 => {
                if let Some(service) = outcome.service {
                    Kernel(frame.0.hook).count(service, |counters| counters.replies_failed += 1);
                }
                H::DROP
            }
            action => action,
        },
    }
}

#[inline(always)]
fn set_mark(Whole { hook, scratch }: Whole<impl Hook>, network: Network, dscp: Dscp) -> Option<()> {
    if let Some(header) = hook.in_place(network.offset) {
        // SAFETY: the bytes lie within the frame, which this program has to itself.
        mark::write(unsafe { &mut *header }, network.v6, dscp);
        return Some(());
    }
    // SAFETY: the scratch is this CPU's own, and nothing else refers to this part of it.
    let header = unsafe { &mut (*scratch).bytes }.first_chunk_mut()?;
    hook.load(network.offset, header)?;
    mark::write(header, network.v6, dscp);
    hook.store(network.offset, header);
    Some(())
}

#[inline(always)]
fn recall<H: Hook>(hook: H) -> Option<(Parsed<H>, Headers)> {
    let frame = Parsed(Whole { hook, scratch: maps::scratch()? });
    Some((frame, unpack(found(frame))))
}

/// Replaces the frame with the reply to it, and returns the action that sends that.
#[inline(always)]
pub fn send(hook: impl Hook) -> Option<u32> {
    let (frame, headers) = recall(hook)?;
    // SAFETY: the scratch is this CPU's own, and nothing else refers to these parts of it.
    let (reply, buffer) = unsafe { (&(*frame.0.scratch).reply, &mut (*frame.0.scratch).buffer) };
    let written = reply.write(&frame, headers.network, &frame.packet(&headers)?.tuple, buffer)?;
    hook.turn_round(buffer, written)
}

#[inline(always)]
pub fn join(hook: impl Hook, option: u32) -> Option<u32> {
    let (frame, headers) = recall(hook)?;
    Some(verdict::passes_as_join(&frame, &Kernel(hook), &headers, Mptcp(option)).into())
}

#[inline(always)]
pub fn mptcp(hook: impl Hook) -> Option<u32> {
    let (frame, headers) = recall(hook)?;
    Some(Mptcp::read(&frame, headers.transport).0)
}
