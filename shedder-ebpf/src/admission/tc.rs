//! Socket buffers at tc.

use core::{ffi::c_void, mem::offset_of};

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM, TC_ACT_SHOT, TC_ACT_UNSPEC,
        bpf_hdr_start_off::BPF_HDR_START_NET,
    },
    helpers::{
        bpf_l4_csum_replace, bpf_redirect, bpf_skb_change_tail, bpf_skb_load_bytes,
        bpf_skb_load_bytes_relative, bpf_skb_store_bytes,
    },
};
use shedder_common::{
    mark::IpStart,
    packet::{Address, ETHERTYPE_IPV4, ETHERTYPE_IPV6, Network},
    reply::{Buffer, Written},
    rules::Zone,
};

use crate::hook::{Hook, Place, bounds_at, bytes_of, within};

/// In every network namespace.
const LOOPBACK: u32 = 1;

/// The context that the kernel passed, which is valid for the whole run.
#[derive(Clone, Copy)]
pub struct Tc<const INSIDE: bool>(pub *mut __sk_buff);

crate::steps::calls!(Tc<false> = Tc, __sk_buff, tc_send, tc_join, tc_mptcp);
crate::steps::calls!(Tc<true> = Tc, __sk_buff, ct_send, ct_join, ct_mptcp);

/// What `shedder_home` has left, if it ran.
#[inline(always)]
pub fn left_home(skb: *mut __sk_buff) -> Address {
    // SAFETY: the kernel passes a valid context.
    let read = |at: usize| unsafe { (&raw const (*skb).cb[at]).read_volatile() };
    Address::from_words([read(0), read(1), read(2), read(3)])
}

impl<const INSIDE: bool> Place for Tc<INSIDE> {
    const ZONE: Zone = if INSIDE { Zone::Inside } else { Zone::Host };

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn device(self) -> u32 {
        // SAFETY: the context is valid.
        unsafe { (*self.0).ifindex }
    }

    #[inline(always)]
    fn home(self, destination: Address) -> Address {
        if INSIDE
            && let home = left_home(self.0)
            && home.is_alias()
        {
            home
        } else {
            destination
        }
    }

    /// A buffer keeps its socket across a veth, until a stack receives or forwards it.
    #[inline(always)]
    fn is_first_hand(self, source: Address) -> bool {
        // SAFETY: the context is valid, and so is a socket that it names. Its fields are read one by one, as
        // the verifier insists.
        unsafe {
            let Some(socket) = (*self.0).__bindgen_anon_2.sk.as_ref() else { return false };
            let word = |word: &u32| u64::from(u32::from_be(core::ptr::read_volatile(word)));
            if source.is_v4() {
                return word(&socket.src_ip4) == source.low & 0xffff_ffff;
            }
            let [a, b, c, d] = &socket.src_ip6;
            source == Address { high: word(a) << 32 | word(b), low: word(c) << 32 | word(d) }
        }
    }
}

impl<const INSIDE: bool> Hook for Tc<INSIDE> {
    /// On to the next program or filter.
    const PASS: u32 = TC_ACT_UNSPEC as u32;
    const DROP: u32 = TC_ACT_SHOT as u32;
    const MAY_BE_LEFT: bool = true;

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        bounds_at::<{ offset_of!(__sk_buff, data) }, { offset_of!(__sk_buff, data_end) }>(
            self.context(),
        )
    }

    #[inline(always)]
    fn len(self) -> usize {
        // SAFETY: the context is valid.
        unsafe { (*self.0).len as usize }
    }

    #[inline(always)]
    fn bare_network(self) -> Option<Network> {
        let (start, end) = self.bounds();
        // SAFETY: the byte lies within the frame, and the context is valid.
        let ([first], protocol) = unsafe { (*within((start, end), 0)?, (*self.0).protocol) };
        let v6 = match (first >> 4, u16::from_be(protocol as u16)) {
            (4, ETHERTYPE_IPV4) => false,
            (6, ETHERTYPE_IPV6) => true,
            _ => return None,
        };
        // That may be a MAC address. Only with no link header does the whole buffer follow the IP header's start.
        let (last, mut word) = (shedder_common::opaque(end - start) as u32 - 1, 0_u64);
        // SAFETY: the word has room for a byte. The helper checks the offset.
        let failed = unsafe {
            bpf_skb_load_bytes_relative(
                self.0.cast(),
                last,
                (&raw mut word).cast(),
                1,
                BPF_HDR_START_NET,
            )
        };
        (failed == 0).then_some(Network { offset: 0, v6 })
    }

    #[inline(always)]
    fn datagrams(self) -> u16 {
        // SAFETY: the context is valid.
        unsafe { (*self.0).gso_segs as u16 }.max(1)
    }

    #[inline(always)]
    fn is_looped(self) -> bool {
        self.device() == LOOPBACK
    }

    #[inline(always)]
    fn load<const N: usize>(self, offset: usize, to: &mut [u8; N]) -> Option<()> {
        // SAFETY: there is room for that many bytes. The helper checks the offset.
        let failed = unsafe {
            bpf_skb_load_bytes(self.0.cast(), offset as u32, to.as_mut_ptr().cast(), N as u32)
        };
        (failed == 0).then_some(())
    }

    /// A buffer may be shared, and may carry a sum of its bytes.
    #[inline(always)]
    fn in_place<const N: usize>(self, _: usize) -> Option<*mut [u8; N]> {
        None
    }

    #[inline(always)]
    fn store(self, offset: usize, header: &IpStart) {
        let (len, flags) = (header.len() as u32, BPF_F_RECOMPUTE_CSUM.into());
        // SAFETY: the pointer and length are those of `header`.
        unsafe { bpf_skb_store_bytes(self.0, offset as u32, header.as_ptr().cast(), len, flags) };
    }

    #[inline(always)]
    fn turn_round(self, buffer: &mut Buffer, reply: Written) -> Option<u32> {
        // The kernel adds both sums to it, or only the pseudo-header's if it leaves the rest to the device.
        buffer.set_checksum([0; 2]);
        let (at, [segment, pseudo]) = (reply.checksum_at() as u32, reply.sums);
        // SAFETY: the bytes lie within the buffer, and no pointer into the old frame is used again.
        unsafe {
            if bpf_skb_change_tail(self.0, reply.len as u32, 0) != 0 {
                return None;
            }
            let (bytes, len) = bytes_of(buffer, reply);
            let is_written = bpf_skb_store_bytes(self.0, 0, bytes, len, 0) == 0
                && bpf_l4_csum_replace(self.0, at, 0, segment.into(), 0) == 0
                && bpf_l4_csum_replace(self.0, at, 0, pseudo.into(), BPF_F_PSEUDO_HDR.into()) == 0;
            is_written.then(|| bpf_redirect(self.device(), 0) as u32)
        }
    }
}
