//! Frames at XDP.

use core::{ffi::c_void, mem::offset_of};

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_PASS, XDP_TX},
        xdp_md,
    },
    helpers::{
        bpf_xdp_adjust_head, bpf_xdp_adjust_tail, bpf_xdp_get_buff_len, bpf_xdp_load_bytes,
        bpf_xdp_store_bytes,
    },
};
use shedder_common::{
    mark::IpStart,
    packet::Network,
    reply::{Buffer, Written},
};

use crate::hook::{Hook, Place, bounds_at, bytes_of, within};

/// The context that the kernel passed, which is valid for the whole run.
#[derive(Clone, Copy)]
pub struct Xdp(pub *mut xdp_md);

crate::steps::calls!(Xdp = Xdp, xdp_md, xdp_send, xdp_join, xdp_mptcp);

impl Place for Xdp {
    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn device(self) -> u32 {
        // SAFETY: the context is valid.
        unsafe { (*self.0).ingress_ifindex }
    }
}

impl Hook for Xdp {
    const PASS: u32 = XDP_PASS;
    const DROP: u32 = XDP_DROP;
    const MAY_BE_LEFT: bool = false;

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        bounds_at::<{ offset_of!(xdp_md, data) }, { offset_of!(xdp_md, data_end) }>(self.context())
    }

    #[inline(always)]
    fn len(self) -> usize {
        // SAFETY: the context is valid.
        unsafe { bpf_xdp_get_buff_len(self.0) as usize }
    }

    #[inline(always)]
    fn bare_network(self) -> Option<Network> {
        None
    }

    #[inline(always)]
    fn datagrams(self) -> u16 {
        1
    }

    #[inline(always)]
    fn is_looped(self) -> bool {
        false
    }

    #[inline(always)]
    fn load<const N: usize>(self, offset: usize, to: &mut [u8; N]) -> Option<()> {
        // SAFETY: there is room for that many bytes. The helper checks the offset.
        let failed =
            unsafe { bpf_xdp_load_bytes(self.0, offset as u32, to.as_mut_ptr().cast(), N as u32) };
        (failed == 0).then_some(())
    }

    #[inline(always)]
    fn in_place<const N: usize>(self, offset: usize) -> Option<*mut [u8; N]> {
        within(self.bounds(), offset)
    }

    #[inline(always)]
    fn store(self, offset: usize, header: &IpStart) {
        // SAFETY: the pointer and length are those of `header`, which the helper only reads.
        unsafe {
            bpf_xdp_store_bytes(self.0, offset as u32, header.as_ptr() as _, header.len() as u32)
        };
    }

    #[inline(always)]
    fn turn_round(self, buffer: &mut Buffer, reply: Written) -> Option<u32> {
        buffer.set_checksum(reply.sums);
        let growth = reply.len as i32 - self.len() as i32;
        // SAFETY: no pointer into the old frame is used again. Generic XDP may have no room at the
        // tail, but always has some at the head.
        let resized = unsafe {
            bpf_xdp_adjust_tail(self.0, growth) == 0 || bpf_xdp_adjust_head(self.0, -growth) == 0
        };
        let (bytes, len) = bytes_of(buffer, reply);
        // SAFETY: those bytes lie within the buffer.
        (resized && unsafe { bpf_xdp_store_bytes(self.0, 0, bytes, len) } == 0).then_some(XDP_TX)
    }
}
