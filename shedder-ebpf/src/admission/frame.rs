//! Packet access in the forms that the verifier accepts.

use aya_ebpf::{
    bindings::xdp_md,
    helpers::{
        bpf_xdp_adjust_head, bpf_xdp_adjust_tail, bpf_xdp_get_buff_len, bpf_xdp_store_bytes,
    },
};
use shedder_common::{opaque, packet::Frame, reply::Buffer};

/// The first buffer of the frame. Any later ones hold only payload.
pub struct XdpFrame {
    context: *mut xdp_md,
    start: usize,
    end: usize,
}

impl XdpFrame {
    #[inline(always)]
    pub fn new(context: *mut xdp_md) -> Self {
        let (start, end): (usize, usize);
        // SAFETY: the kernel passes a valid context. The verifier turns these two 32-bit loads into
        // pointers, which the compiler must not then treat as 32-bit numbers.
        unsafe {
            core::arch::asm!(
                "{start} = *(u32 *)({context} + 0)",
                "{end} = *(u32 *)({context} + 4)",
                context = in(reg) context,
                start = out(reg) start,
                end = lateout(reg) end,
                options(pure, readonly, nostack),
            );
        }
        Self { context, start, end }
    }

    #[inline(always)]
    fn pointer<const N: usize>(&self, offset: usize) -> Option<*mut [u8; N]> {
        let at = self.start + offset;
        // SAFETY: no frame is at address zero. Knowing it saves a test in every `Option` of these.
        unsafe { core::hint::assert_unchecked(at != 0) };
        if opaque(at + N) > self.end { None } else { Some(at as *mut _) }
    }

    #[inline(always)]
    pub fn bytes_mut<const N: usize>(&mut self, offset: usize) -> Option<&mut [u8; N]> {
        // SAFETY: the bytes lie within the frame, which this program has to itself.
        self.pointer(offset).map(|bytes| unsafe { &mut *bytes })
    }

    #[inline(always)]
    fn len(&self) -> usize {
        // SAFETY: the context is valid.
        unsafe { bpf_xdp_get_buff_len(self.context) as usize }
    }

    /// Makes the frame `len` bytes of `buffer` from `start`.
    #[inline(always)]
    pub fn replace(self, buffer: &Buffer, start: usize, len: usize) -> Option<()> {
        let growth = len as i32 - self.len() as i32;
        // SAFETY: `self` is consumed, so no pointer into the old frame survives. Generic XDP may
        // have no room at the tail, but always has some at the head.
        let resized = unsafe {
            bpf_xdp_adjust_tail(self.context, growth) == 0
                || bpf_xdp_adjust_head(self.context, -growth) == 0
        };
        let len = (opaque(len - 1) & 0xff) + 1;
        let bytes = buffer.0.as_ptr().wrapping_add(opaque(start) & 0x3f);
        // SAFETY: at most 63 + 256 bytes into a buffer of 384.
        (resized && unsafe { bpf_xdp_store_bytes(self.context, 0, bytes as _, len as u32) } == 0)
            .then_some(())
    }
}

impl Frame for XdpFrame {
    #[inline(always)]
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        // SAFETY: the bytes lie within the frame.
        self.pointer(offset).map(|bytes| unsafe { &*bytes })
    }

    #[inline(always)]
    fn reaches(&self, len: usize) -> bool {
        opaque(self.end - self.start) >= len || self.len() >= len
    }
}
