//! Programs for the benchmarks to measure others against.

#![no_std]
#![no_main]

mod runtime;

use aya_ebpf::{
    bindings::{
        TC_ACT_UNSPEC,
        xdp_action::{XDP_ABORTED, XDP_PASS},
    },
    macros::{classifier, map, xdp},
    maps::ProgramArray,
    programs::{TcContext, XdpContext},
};

/// A tail call must agree with its caller on multi-buffer support, so there is one of each.
#[map]
static NEXT: ProgramArray = ProgramArray::with_max_entries(1, 0);
#[map]
static NEXT_FRAGS: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[xdp]
fn floor(_: XdpContext) -> u32 {
    XDP_PASS
}

#[classifier]
fn floor_tc(_: TcContext) -> i32 {
    TC_ACT_UNSPEC
}

#[xdp]
fn vary(context: XdpContext) -> u32 {
    vary_and_call(&context, &NEXT)
}

#[xdp(frags)]
fn vary_frags(context: XdpContext) -> u32 {
    vary_and_call(&context, &NEXT_FRAGS)
}

/// A test run repeats one frame, which shedder would take for a retransmission. This gives it a new
/// sequence number each time.
#[inline(always)]
fn vary_and_call(context: &XdpContext, next: &ProgramArray) -> u32 {
    let start = context.data();
    if start + 62 > context.data_end() {
        return XDP_ABORTED;
    }
    // SAFETY: every access is within the 62 bytes checked above.
    unsafe {
        let is_v6 = *((start + 12) as *const u8) == 0x86;
        let seq = (start + if is_v6 { 58 } else { 38 }) as *mut u32;
        seq.write_unaligned(seq.read_unaligned().wrapping_add(0x9e37_79b1));
        next.tail_call(context, 0);
    }
    XDP_ABORTED
}
