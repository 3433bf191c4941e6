//! Programs for the benchmarks to measure others against, and for the tests to stand beside.

#![no_std]
#![no_main]

mod runtime;

use aya_ebpf::{
    EbpfContext,
    bindings::{
        TC_ACT_OK, TC_ACT_UNSPEC,
        xdp_action::{XDP_ABORTED, XDP_PASS},
    },
    macros::{classifier, map, xdp},
    maps::{Array, ProgramArray},
    programs::{TcContext, XdpContext},
};

/// A tail call must agree with its caller on multi-buffer support, so there is one of each.
#[map]
static NEXT: ProgramArray = ProgramArray::with_max_entries(1, 0);
#[map]
static NEXT_FRAGS: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[map]
static NEXT_TC: ProgramArray = ProgramArray::with_max_entries(1, 0);
#[map]
static SYNS_SEEN: Array<u64> = Array::with_max_entries(1, 0);

#[xdp]
fn floor(_: XdpContext) -> u32 {
    XDP_PASS
}

#[classifier]
fn floor_tc(_: TcContext) -> i32 {
    TC_ACT_UNSPEC
}

/// Counts IPv4 SYNs, and lets no later program run, as Cilium's do.
#[classifier]
fn end_of_line(context: TcContext) -> i32 {
    if (context.load(23), context.load(47)) == (Ok(6_u8), Ok(2_u8))
        && let Some(seen) = SYNS_SEEN.get_ptr_mut(0)
    {
        // SAFETY: the pointer is to the map's value.
        unsafe { *seen += 1 };
    }
    TC_ACT_OK
}

#[xdp]
fn vary(context: XdpContext) -> u32 {
    vary_and_call(&context, (context.data(), context.data_end()), &NEXT);
    XDP_ABORTED
}

#[xdp(frags)]
fn vary_frags(context: XdpContext) -> u32 {
    vary_and_call(&context, (context.data(), context.data_end()), &NEXT_FRAGS);
    XDP_ABORTED
}

#[classifier]
fn vary_tc(context: TcContext) -> i32 {
    vary_and_call(&context, (context.data(), context.data_end()), &NEXT_TC);
    TC_ACT_OK
}

/// A test run repeats one frame, which shedder would take for a retransmission. This gives it a new
/// sequence number each time.
#[inline(always)]
fn vary_and_call(context: &impl EbpfContext, (start, end): (usize, usize), next: &ProgramArray) {
    if start + 62 > end {
        return;
    }
    // SAFETY: every access is within the 62 bytes checked above.
    unsafe {
        let is_v6 = *((start + 12) as *const u8) == 0x86;
        let seq = (start + if is_v6 { 58 } else { 38 }) as *mut u32;
        seq.write_unaligned(seq.read_unaligned().wrapping_add(0x9e37_79b1));
        next.tail_call(context, 0);
    }
}
