//! The XDP program: runs the shared verdict logic and carries out the verdict.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod frame;
mod maps;
#[path = "../runtime.rs"]
mod runtime;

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
    maps::Maps,
    mark,
    packet::{Headers, Network, Packet},
    reply::Reply,
    rules::ServiceId,
    verdict::{self, Outcome, Triage, Verdict},
};

use crate::{frame::XdpFrame, maps::Kernel};

#[xdp(frags)]
#[inline(always)]
fn shedder(context: XdpContext) -> u32 {
    let frame = XdpFrame::new(context.ctx);
    // Nearly all traffic takes one of two copies of the logic in which every offset is a constant,
    // and which make no call: with return thunks, a call costs as much as the rest.
    if let Some(headers) = Headers::locate_plain_tcp(&frame, false) {
        return handle(context.ctx, &frame, &headers, |headers| {
            admit_here(context.ctx, &frame, headers)
        });
    }
    if let Some(headers) = Headers::locate_plain_tcp(&frame, true) {
        return handle(context.ctx, &frame, &headers, |headers| {
            admit_here(context.ctx, &frame, headers)
        });
    }
    let Ok(headers) = verdict::locate(&frame, &Kernel::new(context.ctx)) else { return XDP_PASS };
    handle(context.ctx, &frame, &headers, |headers| admit(context.ctx, pack(headers)))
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

#[inline(always)]
fn handle(
    context: *mut xdp_md,
    frame: &XdpFrame,
    headers: &Headers,
    admit: impl FnOnce(&Headers) -> u32,
) -> u32 {
    match verdict::triage(frame, &Kernel::new(context), headers) {
        Triage::Pass(_) => XDP_PASS,
        Triage::Attempt => admit(headers),
        Triage::Segment(completed) => {
            let owner =
                |(service, tier): (ServiceId, Tier)| 1 << 8 | service.index() << 2 | tier.index();
            follow(context, pack(headers), completed.map_or(0, owner) as u64)
        }
    }
}

#[inline(always)]
fn admit_here(context: *mut xdp_md, frame: &XdpFrame, headers: &Headers) -> u32 {
    carry_out(context, pack(headers), verdict::admit(frame, &Kernel::new(context), headers))
}

// These three are global functions, which the kernel verifies once rather than for each way of
// reaching them. Such functions take only the context and numbers.

#[unsafe(no_mangle)]
#[inline(never)]
fn admit(context: *mut xdp_md, headers: u64) -> u32 {
    admit_here(context, &XdpFrame::new(context), &unpack(headers))
}

#[unsafe(no_mangle)]
#[inline(never)]
fn follow(context: *mut xdp_md, headers: u64, owner: u64) -> u32 {
    let completed =
        (owner != 0).then_some((ServiceId::from_bits(owner >> 2), Tier::from_bits(owner)));
    let (frame, maps) = (XdpFrame::new(context), Kernel::new(context));
    carry_out(context, headers, verdict::follow(&frame, &maps, &unpack(headers), completed))
}

/// Replaces the frame with the reply to it.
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
fn pack(&Headers { network, transport, tcp, source_tail }: &Headers) -> u64 {
    let flags = u64::from(network.v6) << 1 | u64::from(tcp);
    u64::from(source_tail) << 32 | (transport as u64) << 16 | (network.offset as u64) << 8 | flags
}

#[inline(always)]
fn unpack(bits: u64) -> Headers {
    let network = Network { offset: (bits >> 8) as usize & 0x1f, v6: bits & 2 != 0 };
    let transport = (bits >> 16) as usize & 0x7fff;
    Headers { network, transport, tcp: bits & 1 != 0, source_tail: (bits >> 32) as u32 }
}

#[inline(always)]
fn carry_out(context: *mut xdp_md, headers: u64, outcome: Outcome) -> u32 {
    match outcome.verdict {
        Verdict::Pass => XDP_PASS,
        Verdict::Drop => XDP_DROP,
        Verdict::Mark(dscp) => {
            let network = unpack(headers).network;
            if let Some(header) = XdpFrame::new(context).bytes_mut(network.offset) {
                mark::write(header, network.v6, dscp);
            }
            XDP_PASS
        }
        Verdict::Reply(Reply { flags, seq, ack, mss, retry_after }) => {
            let rest = u32::from(retry_after) << 16 | u32::from(mss) << 8 | u32::from(flags);
            let action = send(context, headers, seq, ack, rest);
            if action != XDP_TX
                && let Some(service) = outcome.service
            {
                Kernel::new(context).count(service, |counters| counters.replies_failed += 1);
            }
            action
        }
    }
}
