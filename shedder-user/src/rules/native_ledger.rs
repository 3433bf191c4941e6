//! The ledger of turns over ordinary memory, for frames in either direction.

use shedder_common::{
    maps::Maps,
    packet::{Frame, Headers},
    timing::{Content, Segment, Side},
    turns::{
        Block, Slot,
        ledger::{self, Ledger, Span},
    },
};

use super::native::NativeMaps;

struct NativeLedger<'a> {
    maps: &'a NativeMaps,
    frame: &'a [u8],
}

impl Ledger for NativeLedger<'_> {
    fn slot(&self, slot: u32) -> Option<&Slot> {
        self.maps.turn(slot)
    }

    fn content(&self, segment: &Segment) -> Content {
        Content::read(segment.len, |at| {
            Frame::bytes(self.frame, (segment.payload + at) as usize).copied()
        })
    }

    fn load(&self, offset: u32, len: usize, block: &mut Block) -> Option<()> {
        let bytes = self.frame.get(offset as usize..)?.get(..len)?;
        bytemuck::bytes_of_mut(&mut block.0)[..len].copy_from_slice(bytes);
        Some(())
    }

    fn step(&self, slot: u32, side: Side, span: Span) -> Option<()> {
        ledger::step(self, slot, side, span)
    }
}

/// Does what the tc programs do with a frame that has passed, of which `frame` may be only the start.
pub fn note_turn(maps: &NativeMaps, frame: &[u8], wire_len: usize) -> Option<()> {
    let headers = Headers::locate(frame).ok().filter(|headers| headers.tcp)?;
    let (rules, keys) = (maps.rules()?, &maps.settings()?.keys);
    [Side::Client, Side::Server].into_iter().find_map(|side| {
        let segment = Segment::read(frame, wire_len as u32, &headers, side)
            .filter(|segment| rules.takes_turns(segment.tuple.destination_port()))?;
        ledger::note(&NativeLedger { maps, frame }, keys, side, &segment)
    })
}
