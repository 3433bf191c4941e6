//! What differs between the places where the verdict runs.

use core::ffi::c_void;

use shedder_common::{
    mark::IpStart,
    opaque,
    packet::{Address, Network},
    reply::{Buffer, Written},
    rules::Zone,
};

/// A program's context.
pub trait Place: Copy {
    const ZONE: Zone = Zone::Host;

    fn context(self) -> *mut c_void;
    /// The index of the interface.
    fn device(self) -> u32;

    #[inline(always)]
    fn home(self, destination: Address) -> Address {
        destination
    }

    /// Whether the frame still belongs to the socket that sent it, and that has this address.
    #[inline(always)]
    fn is_first_hand(self, _source: Address) -> bool {
        false
    }
}

/// The frame in a context, and what can be done with it.
pub trait Hook: Place {
    const PASS: u32;
    const DROP: u32;
    /// Whether the program may stay attached, unpinned, after the daemon is killed.
    const MAY_BE_LEFT: bool;

    /// The bounds of the frame's first buffer.
    fn bounds(self) -> (usize, usize);
    /// The length of all its buffers.
    fn len(self) -> usize;
    /// The IP header, if the frame starts with it.
    fn bare_network(self) -> Option<Network>;
    fn datagrams(self) -> u16;
    fn is_looped(self) -> bool;
    /// Copies bytes from any of the buffers.
    fn load<const N: usize>(self, offset: usize, to: &mut [u8; N]) -> Option<()>;
    /// Bytes that may be changed where they lie.
    fn in_place<const N: usize>(self, offset: usize) -> Option<*mut [u8; N]>;
    fn store(self, offset: usize, header: &IpStart);
    /// Makes the frame a reply, and returns the action that sends it back.
    fn turn_round(self, buffer: &mut Buffer, reply: Written) -> Option<u32>;
}

/// Reads the two pointers that start at a constant offset in a context.
#[inline(always)]
pub fn bounds_at<const DATA: usize, const END: usize>(context: *mut c_void) -> (usize, usize) {
    let (start, end): (usize, usize);
    // SAFETY: the kernel passes a valid context. The verifier turns these two 32-bit loads into
    // pointers, which the compiler must not then treat as 32-bit numbers.
    unsafe {
        core::arch::asm!(
            "{start} = *(u32 *)({context} + {data})",
            "{end} = *(u32 *)({context} + {data_end})",
            context = in(reg) context,
            data = const DATA,
            data_end = const END,
            start = out(reg) start,
            end = lateout(reg) end,
            options(pure, readonly, nostack),
        );
    }
    (start, end)
}

#[inline(always)]
pub fn within<const N: usize>((start, end): (usize, usize), offset: usize) -> Option<*mut [u8; N]> {
    let at = start + offset;
    // SAFETY: no frame is at address zero. Knowing it saves a test in every `Option` of these.
    unsafe { core::hint::assert_unchecked(at != 0) };
    if opaque(at + N) > end { None } else { Some(at as *mut _) }
}

/// A reply's bytes and length, with bounds that the verifier sees: at most 63 + 256 into a buffer of 384.
#[inline(always)]
pub fn bytes_of(buffer: &Buffer, reply: Written) -> (*mut c_void, u32) {
    let start = buffer.0.as_ptr().wrapping_add(opaque(reply.start) & 0x3f);
    (start.cast_mut().cast(), (opaque(reply.len - 1) & 0xff) as u32 + 1)
}
