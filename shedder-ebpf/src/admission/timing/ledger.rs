//! Keeping the ledger of turns from socket buffers.

use aya_ebpf::{bindings::__sk_buff, helpers::bpf_skb_load_bytes};
use shedder_common::{
    opaque,
    timing::{Content, Segment, Side},
    turns::{
        BLOCK, Block, Slot,
        ledger::{self, Ledger, Span},
    },
};

use super::skb::{read_content, read_segment};
use crate::maps;

struct SkbLedger(*mut __sk_buff);

impl Ledger for SkbLedger {
    #[inline(always)]
    fn slot(&self, slot: u32) -> Option<&Slot> {
        maps::TURNS.get(slot)
    }

    #[inline(always)]
    fn content(&self, segment: &Segment) -> Content {
        Content(read_content(self.0, segment.payload, segment.len))
    }

    #[inline(always)]
    fn load(&self, offset: u32, len: usize, block: &mut Block) -> Option<()> {
        let len = (opaque(len.wrapping_sub(1)) % BLOCK + 1) as u32;
        // SAFETY: the block has room for that many bytes. The helper checks the offset.
        let failed =
            unsafe { bpf_skb_load_bytes(self.0.cast(), offset, block.0.as_mut_ptr().cast(), len) };
        (failed == 0).then_some(())
    }

    #[inline(always)]
    fn step(&self, slot: u32, side: Side, Span { seq, offset, len }: Span) -> Option<()> {
        let framer = slot << 1 | u32::from(side == Side::Server);
        (step_turn(self.0, framer, seq, offset, len) != 0).then_some(())
    }
}

#[inline(always)]
fn side_of(bits: u32) -> Side {
    if bits & 1 == 0 { Side::Client } else { Side::Server }
}

/// A global function, as is the next, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
pub fn note_turn(skb: *mut __sk_buff, headers: u64, is_server: u32) -> u32 {
    let side = side_of(is_server);
    read_segment(skb, headers, side)
        .and_then(|segment| ledger::note(&SkbLedger(skb), &maps::settings().keys, side, &segment))
        .is_some()
        .into()
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_turn(skb: *mut __sk_buff, framer: u32, seq: u32, offset: u32, len: u32) -> u32 {
    let span = Span { seq, offset, len };
    ledger::step(&SkbLedger(skb), framer >> 1, side_of(framer), span).is_some().into()
}
