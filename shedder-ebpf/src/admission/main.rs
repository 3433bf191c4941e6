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
mod timing;
mod xdp;

use aya_ebpf::{
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};

use crate::{hook::Hook, tc::Tc, xdp::Xdp};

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
