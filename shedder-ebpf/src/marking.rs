//! The egress program behind `shedder exec`: caps the tier of all that one cgroup sends.
//!
//! It works on packets rather than sockets, so that no socket option or control message gets past.

#![no_std]
#![no_main]

mod runtime;

use aya_ebpf::{
    Global,
    bindings::{TC_ACT_UNSPEC, bpf_hdr_start_off::BPF_HDR_START_NET},
    helpers::{bpf_skb_ancestor_cgroup_id, bpf_skb_load_bytes_relative, bpf_skb_store_bytes},
    macros::classifier,
    programs::TcContext,
};
use shedder_common::{
    Tier,
    mark::{self, IpStart},
    packet::{ETHERTYPE_IPV4, ETHERTYPE_IPV6},
};

#[unsafe(no_mangle)]
static CGROUP: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static CEILING: Global<u8> = Global::new(3);

/// How deep in the hierarchy the cgroup may be. A cgroup namespace hides its true level.
const MAX_LEVEL: i32 = 32;

#[classifier]
fn shedder_mark(context: TcContext) -> i32 {
    cap(&context, 14);
    // Lets the interface's other programs have their turn.
    TC_ACT_UNSPEC
}

/// For devices whose packets have no link header.
#[classifier]
fn shedder_mark_l3(context: TcContext) -> i32 {
    cap(&context, 0);
    TC_ACT_UNSPEC
}

#[inline(always)]
fn cap(context: &TcContext, ip_offset: u32) {
    let skb = context.skb.skb;
    // SAFETY: the kernel passes a valid context.
    let v6 = match u16::from_be(unsafe { (*skb).protocol } as u16) {
        ETHERTYPE_IPV4 => false,
        ETHERTYPE_IPV6 => true,
        _ => return,
    };
    let is_ours = (1..=MAX_LEVEL)
        // SAFETY: the helper takes the context and any level, and returns 0 past the last.
        .map(|level| unsafe { bpf_skb_ancestor_cgroup_id(skb, level) })
        .take_while(|&id| id != 0)
        .any(|id| id == CGROUP.load());
    if !is_ours {
        return;
    }
    let mut header: IpStart = [0; _];
    let len = size_of::<IpStart>() as u32;
    // SAFETY: `header` has room for `len` bytes.
    let failed = unsafe {
        bpf_skb_load_bytes_relative(
            skb.cast(),
            0,
            header.as_mut_ptr().cast(),
            len,
            BPF_HDR_START_NET,
        )
    };
    if failed == 0 && mark::cap(&mut header, v6, Tier::from_bits(CEILING.load().into())) {
        // SAFETY: `header` holds `len` bytes.
        unsafe { bpf_skb_store_bytes(skb, ip_offset, header.as_ptr().cast(), len, 0) };
    }
}
