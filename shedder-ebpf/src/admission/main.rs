//! The XDP program: runs the shared verdict logic and carries out the verdict. The tc programs that
//! time requests are in the same object, to share its rules and tables.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod frame;
mod maps;
mod packed;
#[path = "../runtime.rs"]
mod runtime;
mod timing;

use core::ops::ControlFlow;

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_PASS, XDP_TX},
        xdp_md,
    },
    macros::xdp,
    programs::XdpContext,
};
use shedder_common::{
    Tier,
    maps::{Maps, Settings},
    mark,
    mptcp::Mptcp,
    packet::{Headers, Packet},
    reply::Reply,
    rules::ServiceId,
    verdict::{self, Outcome, Triage, Verdict},
};

use crate::{
    frame::XdpFrame,
    maps::Kernel,
    packed::{pack, unpack},
};

/// A spare bit of packed headers.
const ONLY_TURN: u64 = 1 << 2;

#[xdp(frags)]
#[inline(always)]
fn shedder(context: XdpContext) -> u32 {
    let frame = XdpFrame::new(context.ctx);
    // Nearly all traffic takes one of two copies of the logic in which every offset is a constant.
    // None makes a call to refuse a SYN: with return thunks, a call costs as much as the rest.
    let handled = if let Some(headers) = Headers::locate_plain_tcp(&frame, false) {
        handle(context.ctx, &frame, &headers)
    } else if let Some(headers) = Headers::locate_plain_tcp(&frame, true) {
        handle(context.ctx, &frame, &headers)
    } else {
        let Ok(headers) = verdict::locate(&frame, &Kernel::new(context.ctx)) else {
            return XDP_PASS;
        };
        let Some(headers) = maps::launder(pack(&headers)) else { return XDP_PASS };
        // The old frame's pointers remember how far they were checked.
        handle(context.ctx, &XdpFrame::new(context.ctx), &unpack(headers))
    };
    match handled {
        ControlFlow::Break(action) => action,
        ControlFlow::Continue(state) => {
            let Some(state) = maps::launder(state) else { return XDP_PASS };
            let action =
                if state & ONLY_TURN == 0 { segment(context.ctx, state) } else { XDP_PASS };
            let takes_turns = maps::settings().features & Settings::TURNS != 0;
            if action != XDP_PASS || !takes_turns {
                return action;
            }
            // No closure, which would be a frame of its own, and the two together exceed the stack.
            let Some(state) = maps::relaunder() else { return XDP_PASS };
            turn(context.ctx, state)
        }
    }
}

/// Tells the daemon the time on the admission program's clock, which no system call gives.
#[xdp]
fn read_clock(context: XdpContext) -> u32 {
    let now = Kernel::new(context.ctx).now();
    if let Some(bytes) = XdpFrame::new(context.ctx).bytes_mut(0) {
        *bytes = now.to_ne_bytes();
    }
    XDP_PASS
}

/// Breaks with an action, or continues with what [`segment`] needs.
#[inline(always)]
fn handle(context: *mut xdp_md, frame: &XdpFrame, headers: &Headers) -> ControlFlow<u32, u64> {
    let maps = Kernel::new(context);
    match verdict::triage(frame, &maps, headers) {
        Triage::Pass(_) => ControlFlow::Break(XDP_PASS),
        Triage::Attempt
            if verdict::may_be_join(frame, headers) && join(context, pack(headers)) != 0 =>
        {
            ControlFlow::Break(XDP_PASS)
        }
        Triage::Attempt => {
            ControlFlow::Break(carry_out(context, headers, verdict::admit(frame, &maps, headers)))
        }
        Triage::Turn => ControlFlow::Continue(pack(headers) | ONLY_TURN),
        Triage::Segment(completed) => {
            // The owner of a completed handshake takes the place of the source address.
            let owner =
                |(service, tier): (ServiceId, Tier)| 1 << 8 | service.index() << 2 | tier.index();
            ControlFlow::Continue(pack(&Headers {
                source_tail: completed.map_or(0, owner) as u32,
                ..*headers
            }))
        }
    }
}

#[inline(always)]
fn segment(context: *mut xdp_md, state: u64) -> u32 {
    let (headers, owner) = (unpack(state), state >> 32);
    let completed =
        (owner != 0).then_some((ServiceId::from_bits(owner >> 2), Tier::from_bits(owner)));
    carry_out(
        context,
        &headers,
        verdict::segment(&XdpFrame::new(context), &Kernel::new(context), &headers, completed),
    )
}

/// Replaces the frame with the reply to it. A global function, which the kernel verifies only once,
/// and which can therefore take only the context and numbers.
#[unsafe(no_mangle)]
#[inline(never)]
fn send(context: *mut xdp_md, headers: u64, seq: u32, ack: u32, rest: u32) -> u32 {
    let reply = Reply {
        seq,
        ack,
        flags: rest as u8,
        mss: rest & 1 << 8 != 0,
        retry_after: (rest >> 16) as u16,
    };
    let (frame, headers) = (XdpFrame::new(context), unpack(headers));
    let Some(packet) = Packet::read(&frame, &headers) else { return XDP_DROP };
    let sent = maps::with_reply_buffer(|buffer| {
        let (start, len) = reply.write(&frame, headers.network, &packet.tuple, buffer)?;
        frame.replace(buffer, start, len)
    });
    sent.map_or(XDP_DROP, |()| XDP_TX)
}

#[inline(always)]
fn turn(context: *mut xdp_md, packed: u64) -> u32 {
    let (frame, headers) = (XdpFrame::new(context), unpack(packed));
    let is_multipath = || Mptcp(mptcp_option(context, packed)) != Mptcp::ABSENT;
    match verdict::turn(&frame, &Kernel::new(context), &headers, is_multipath) {
        Some(outcome) => carry_out(context, &headers, outcome),
        None => XDP_PASS,
    }
}

/// Nonzero if a SYN passes as an MPTCP join. Global, as is the next, to be verified once.
#[unsafe(no_mangle)]
#[inline(never)]
fn join(context: *mut xdp_md, headers: u64) -> u32 {
    let option = Mptcp(mptcp_option(context, headers));
    let (frame, maps) = (XdpFrame::new(context), Kernel::new(context));
    verdict::passes_as_join(&frame, &maps, &unpack(headers), option).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
fn mptcp_option(context: *mut xdp_md, headers: u64) -> u32 {
    Mptcp::read(&XdpFrame::new(context), unpack(headers).transport).0
}

#[inline(always)]
fn carry_out(context: *mut xdp_md, headers: &Headers, outcome: Outcome) -> u32 {
    match outcome.verdict {
        Verdict::Pass => XDP_PASS,
        Verdict::Drop => XDP_DROP,
        Verdict::Mark(dscp) => {
            let network = headers.network;
            if let Some(header) = XdpFrame::new(context).bytes_mut(network.offset) {
                mark::write(header, network.v6, dscp);
            }
            XDP_PASS
        }
        Verdict::Reply(Reply { flags, seq, ack, mss, retry_after }) => {
            let rest = u32::from(retry_after) << 16 | u32::from(mss) << 8 | u32::from(flags);
            let action = send(context, pack(headers), seq, ack, rest);
            if action != XDP_TX
                && let Some(service) = outcome.service
            {
                Kernel::new(context).count(service, |counters| counters.replies_failed += 1);
            }
            action
        }
    }
}
