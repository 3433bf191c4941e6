//! What the timing programs read of a socket buffer beyond its headers.

use aya_ebpf::{bindings::__sk_buff, helpers::bpf_skb_load_bytes};
use shedder_common::{
    mptcp::Mptcp,
    timing::{Content, Details, Segment, Side},
};

use crate::{frame::Linear, hook::Hook, packed::unpack, tc::Tc};

/// `headers` are packed.
#[inline(always)]
pub fn read_segment(skb: *mut __sk_buff, headers: u64, side: Side) -> Option<Segment> {
    Segment::read(
        &Linear::new(Tc::<false>(skb)),
        Tc::<false>(skb).len() as u32,
        &unpack(headers),
        side,
    )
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
    Mptcp::read(&Linear::new(Tc::<false>(skb)), unpack(headers).transport).0
}
