//! Reading a socket buffer in the forms that the verifier accepts.

use core::mem::offset_of;

use aya_ebpf::{bindings::__sk_buff, helpers::bpf_skb_load_bytes};
use shedder_common::{
    mptcp::Mptcp,
    opaque,
    packet::Frame,
    timing::{Content, Details, Segment},
};

use crate::packed::unpack;

/// The linear part of a buffer, which has the headers.
pub struct SkbFrame {
    skb: *mut __sk_buff,
    start: usize,
    end: usize,
}

impl SkbFrame {
    #[inline(always)]
    pub fn new(skb: *mut __sk_buff) -> Self {
        let (start, end): (usize, usize);
        // SAFETY: the kernel passes a valid context. The verifier turns these two 32-bit loads into
        // pointers, which the compiler must not then treat as 32-bit numbers.
        unsafe {
            core::arch::asm!(
                "{start} = *(u32 *)({skb} + {data})",
                "{end} = *(u32 *)({skb} + {data_end})",
                skb = in(reg) skb,
                data = const offset_of!(__sk_buff, data),
                data_end = const offset_of!(__sk_buff, data_end),
                start = out(reg) start,
                end = lateout(reg) end,
                options(pure, readonly, nostack),
            );
        }
        Self { skb, start, end }
    }

    #[inline(always)]
    pub fn len(&self) -> u32 {
        // SAFETY: the context is valid.
        unsafe { (*self.skb).len }
    }
}

impl Frame for SkbFrame {
    #[inline(always)]
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        let at = self.start + offset;
        // SAFETY: no frame is at address zero, and the bytes are checked to lie within it.
        unsafe {
            core::hint::assert_unchecked(at != 0);
            if opaque(at + N) > self.end { None } else { Some(&*(at as *const [u8; N])) }
        }
    }

    #[inline(always)]
    fn reaches(&self, len: usize) -> bool {
        self.len() as usize >= len
    }
}

pub struct SkbDetails {
    pub skb: *mut __sk_buff,
    /// Packed.
    pub headers: u64,
}

impl Details for SkbDetails {
    #[inline(always)]
    fn content(&self, segment: &Segment) -> Content {
        Content(read_content(self.skb, segment.payload, segment.len))
    }

    #[inline(always)]
    fn mptcp(&self) -> Mptcp {
        Mptcp(read_option(self.skb, self.headers))
    }

    #[inline(always)]
    fn ending(&self, segment: &Segment) -> Option<[u8; 6]> {
        load(self.skb, segment.payload + segment.len.checked_sub(6)?)
    }
}

/// A global function, as is the next, so that its loop is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
pub fn read_content(skb: *mut __sk_buff, payload: u32, len: u32) -> u64 {
    Content::read(len, |offset| load(skb, payload.wrapping_add(offset))).0
}

/// Up to eight bytes, from the pages too.
#[inline(always)]
fn load<const N: usize>(skb: *mut __sk_buff, offset: u32) -> Option<[u8; N]> {
    const { assert!(N <= 8) };
    // A word, since clearing an array would take a call.
    let mut word = 0_u64;
    // SAFETY: the word has room for that many bytes. The helper checks the offset.
    let failed =
        unsafe { bpf_skb_load_bytes(skb.cast(), offset, (&raw mut word).cast(), N as u32) };
    word.to_ne_bytes().first_chunk().copied().filter(|_| failed == 0)
}

#[unsafe(no_mangle)]
#[inline(never)]
fn read_option(skb: *mut __sk_buff, headers: u64) -> u32 {
    Mptcp::read(&SkbFrame::new(skb), unpack(headers).transport).0
}
