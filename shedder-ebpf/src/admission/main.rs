//! The programs that judge packets, at XDP and at tc. Those that time requests are in the same
//! object, to share its rules and tables.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod frame;
mod hook;
mod kernel;
mod maps;
mod packed;
#[path = "../runtime.rs"]
mod runtime;
mod steps;
mod tc;
mod tracking;
mod xdp;

use aya_ebpf::{
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use shedder_common::verdict::{self, Answer, Question};

use crate::{hook::Hook, kernel::Kernel, tc::Tc, xdp::Xdp};

#[xdp(frags)]
#[inline(always)]
fn shedder(context: XdpContext) -> u32 {
    steps::run(Xdp(context.ctx))
}

#[classifier]
#[inline(always)]
fn shedder_tc(context: TcContext) -> i32 {
    steps::run(Tc::<false>(context.skb.skb)) as i32
}

/// For containers' own interfaces.
#[classifier]
#[inline(always)]
fn shedder_ct(context: TcContext) -> i32 {
    steps::run(Tc::<true>(context.skb.skb)) as i32
}

/// Tells the daemon the time on the admission program's clock, which no system call gives.
#[xdp]
fn read_clock(context: XdpContext) -> u32 {
    let now = maps::now();
    if let Some(bytes) = Xdp(context.ctx).in_place(0) {
        // SAFETY: the bytes lie within the frame, which this program has to itself.
        unsafe { *bytes = now.to_ne_bytes() };
    }
    Xdp::PASS
}

/// The daemon runs this on a question in place of a frame. It is never attached, and uses no scratch.
#[xdp]
fn shedder_ask(context: XdpContext) -> u32 {
    let hook = Xdp(context.ctx);
    let Some(bytes) = hook.in_place::<{ size_of::<Question>() }>(0) else {
        return Answer::IN_DOUBT.0;
    };
    // SAFETY: the bytes lie within the frame, which a test run aligns, and any are a `Question`.
    let question = unsafe { &*bytes.cast::<Question>() };
    verdict::answer(&Kernel(hook), question).unwrap_or(Answer::IN_DOUBT).0
}
