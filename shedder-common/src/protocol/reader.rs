//! What a reader has before it.

use super::{
    dialog::Dialog,
    stream::{Side, Stream},
};

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub side: Side,
    pub stream: &'a Stream,
    /// The other direction.
    pub peer: &'a Stream,
    pub dialog: &'a Dialog,
    /// The bytes of the segment from the field's start on.
    pub left: u32,
}

impl Reader<'_> {
    #[inline(always)]
    pub fn is_client(&self) -> bool {
        self.side == Side::Client
    }
}
