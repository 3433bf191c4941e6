//! Three ways to read a frame, in the forms that the verifier accepts.

use shedder_common::{
    opaque,
    packet::{Frame, Headers, Network, Packet, Skip},
};

use crate::{
    hook::{Hook, within},
    maps::Scratch,
};

#[inline(always)]
fn network_of(hook: impl Hook, frame: &impl Frame) -> Result<Network, Skip> {
    match hook.bare_network() {
        Some(network) => Ok(network),
        None => Network::past_ethernet(frame),
    }
}

/// The first buffer alone, which nearly always has the headers.
pub struct Linear<H> {
    hook: H,
    bounds: (usize, usize),
}

impl<H: Hook> Linear<H> {
    #[inline(always)]
    pub fn new(hook: H) -> Self {
        Self { hook, bounds: hook.bounds() }
    }
}

impl<H: Hook> Frame for Linear<H> {
    #[inline(always)]
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        // SAFETY: the bytes lie within the frame.
        Some(unsafe { &*within(self.bounds, offset)? })
    }

    #[inline(always)]
    fn reaches(&self, len: usize) -> bool {
        opaque(self.bounds.1 - self.bounds.0) >= len || self.hook.len() >= len
    }

    #[inline(always)]
    fn network(&self) -> Result<Network, Skip> {
        network_of(self.hook, self)
    }
}

/// All of the buffers.
#[derive(Clone, Copy)]
pub struct Whole<H> {
    pub hook: H,
    pub scratch: *mut Scratch,
}

impl<H: Hook> Frame for Whole<H> {
    #[inline(always)]
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        /// The verifier allows a pointer only so far into a frame.
        const NEAR: usize = 0x7fff;
        let near =
            if offset <= NEAR { within(self.hook.bounds(), opaque(offset) & NEAR) } else { None };
        let bytes = match near {
            Some(bytes) => bytes,
            None => {
                // SAFETY: the scratch is this CPU's own, and nothing else refers to this part of it.
                let copy = unsafe { &mut (*self.scratch).bytes }.first_chunk_mut()?;
                self.hook.load(offset, copy)?;
                copy
            }
        };
        // SAFETY: the bytes lie within the frame or the scratch, and callers are done with them by the next call.
        Some(unsafe { &*bytes })
    }

    #[inline(always)]
    fn reaches(&self, len: usize) -> bool {
        Linear::new(self.hook).reaches(len)
    }

    #[inline(always)]
    fn network(&self) -> Result<Network, Skip> {
        network_of(self.hook, self)
    }
}

/// A frame whose headers have been read into the scratch.
#[derive(Clone, Copy)]
pub struct Parsed<H>(pub Whole<H>);

impl<H: Hook> Frame for Parsed<H> {
    #[inline(always)]
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        self.0.bytes(offset)
    }

    #[inline(always)]
    fn reaches(&self, len: usize) -> bool {
        self.0.reaches(len)
    }

    #[inline(always)]
    fn packet(&self, _: &Headers) -> Option<Packet> {
        // SAFETY: the scratch is this CPU's own.
        Some(unsafe { (*self.0.scratch).packet })
    }

    #[inline(always)]
    fn datagrams(&self) -> u16 {
        self.0.hook.datagrams()
    }

    #[inline(always)]
    fn is_looped(&self) -> bool {
        self.0.hook.is_looped()
    }
}
