//! The egress program behind `shedder exec` and `shedder/tier`: caps the tier of all that one cgroup or pod sends.
//!
//! It works on packets rather than sockets, so that no socket option or control message gets past.

#![no_std]
#![no_main]

mod runtime;

use aya_ebpf::{
    Global,
    bindings::{TC_ACT_UNSPEC, bpf_hdr_start_off::BPF_HDR_START_NET},
    helpers::{
        bpf_skb_ancestor_cgroup_id, bpf_skb_load_bytes, bpf_skb_load_bytes_relative,
        bpf_skb_store_bytes,
    },
    macros::classifier,
    programs::TcContext,
};
use shedder_common::{
    Tier,
    mark::{self, IpStart},
    packet::{ETHERTYPE_IPV4, ETHERTYPE_IPV6},
};

/// Zero for every packet.
#[unsafe(no_mangle)]
static CGROUP: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static CEILING: Global<u8> = Global::new(3);

/// How deep in the hierarchy the cgroup may be. A cgroup namespace hides its true level.
const MAX_LEVEL: i32 = 32;

#[classifier]
fn shedder_mark(context: TcContext) -> i32 {
    cap(&context);
    // Lets the interface's other programs have their turn.
    TC_ACT_UNSPEC
}

#[inline(always)]
fn cap(context: &TcContext) {
    let skb = context.skb.skb;
    // SAFETY: the kernel passes a valid context.
    let v6 = match u16::from_be(unsafe { (*skb).protocol } as u16) {
        ETHERTYPE_IPV4 => false,
        ETHERTYPE_IPV6 => true,
        _ => return,
    };
    let is_ours = CGROUP.load() == 0
        || (1..=MAX_LEVEL)
            // SAFETY: the helper takes the context and any level, and returns 0 past the last.
            .map(|level| unsafe { bpf_skb_ancestor_cgroup_id(skb, level) })
            .take_while(|&id| id != 0)
            .any(|id| id == CGROUP.load());
    if !is_ours {
        return;
    }
    let (mut header, len) = (Aligned([0; _]), size_of::<IpStart>() as u32);
    // SAFETY: `header` has room for `len` bytes.
    let failed = unsafe {
        bpf_skb_load_bytes_relative(
            skb.cast(),
            0,
            header.0.as_mut_ptr().cast(),
            len,
            BPF_HDR_START_NET,
        )
    };
    if failed == 0
        && let Some(offset) = link_header_len(context, &header, v6)
        && mark::cap(&mut header.0, v6, Tier::from_bits(CEILING.load().into()))
    {
        // SAFETY: `header` holds `len` bytes.
        unsafe { bpf_skb_store_bytes(skb, offset, header.0.as_ptr().cast(), len, 0) };
    }
}

/// The verifier insists on aligned reads of the stack.
#[repr(C, align(8))]
struct Aligned(IpStart);

/// Bytes are written by their place in the frame, and devices differ in what comes before the IP header.
/// It is all that the packet's length leaves over; but an aggregate of more than 64 KiB states none.
#[inline(always)]
fn link_header_len(context: &TcContext, Aligned(header): &Aligned, v6: bool) -> Option<u32> {
    let stated = match *header {
        [_, _, _, _, high, low, ..] if v6 => 40 + u32::from(u16::from_be_bytes([high, low])),
        [_, _, high, low, ..] => u16::from_be_bytes([high, low]).into(),
    };
    let words = |bytes: &IpStart| {
        let (words, _) = bytes.as_chunks();
        [0, 1, 2].map(|at| u32::from_ne_bytes(words[at]))
    };
    for offset in [context.len().wrapping_sub(stated), 14, 0] {
        let mut found = Aligned([0; _]);
        let (to, len) = (found.0.as_mut_ptr().cast(), size_of::<IpStart>() as u32);
        // SAFETY: `found` has room for `len` bytes. The helper checks the offset.
        let failed = unsafe { bpf_skb_load_bytes(context.skb.skb.cast(), offset, to, len) };
        let ([a, b, c], [x, y, z]) = (words(&found.0), words(header));
        if failed == 0 && (a, b, c) == (x, y, z) {
            return Some(offset);
        }
    }
    None
}
