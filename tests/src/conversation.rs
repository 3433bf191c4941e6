//! The frames of one TCP connection, in both directions.

use shedder_common::packet::{ACK, PSH, SYN};

use crate::frame::Frame;

pub struct Conversation {
    pub syn: Frame,
    /// The bytes that the client has sent, and the sequence number that the server will use next.
    pub sent: u32,
    pub heard: u32,
}

impl Conversation {
    /// Both sides' sequence numbers wrap within their first kilobyte.
    pub fn new(syn: Frame) -> Self {
        let seq = u32::MAX - syn.seq % 1000;
        Self { syn: Frame { seq, ..syn }, sent: 0, heard: seq.wrapping_add(7) }
    }

    pub fn handshake(&self) -> [Frame; 3] {
        [self.syn.clone(), self.syn_ack(), self.syn.then(ACK, 0, self.heard, &[])]
    }

    fn syn_ack(&self) -> Frame {
        let asked = self.syn.then(SYN | ACK, 0, self.heard.wrapping_sub(1), &[]);
        Frame { from: asked.to, to: asked.from, seq: asked.ack, ack: asked.seq, ..asked }
    }

    /// The client's next segment.
    pub fn send(&mut self, flags: u8, payload: &[u8]) -> Frame {
        let frame = self.syn.then(flags, self.sent, self.heard, payload);
        self.sent += payload.len() as u32;
        frame
    }

    /// The server's next segment, which the client's later ones acknowledge.
    pub fn answer(&mut self, payload: &[u8]) -> Frame {
        let asked = self.syn.then(PSH | ACK, self.sent, self.heard, payload);
        self.heard = self.heard.wrapping_add(payload.len() as u32);
        Frame { from: asked.to, to: asked.from, seq: asked.ack, ack: asked.seq, ..asked }
    }
}

/// A TLS record of this type and length. It starts as a ClientHello would.
pub fn record(kind: u8, len: u16) -> Vec<u8> {
    let body = [1, 0, 0, 0, 3, 3].into_iter().chain(std::iter::repeat(0xa5)).take(len.into());
    [kind, 3, 3].into_iter().chain(len.to_be_bytes()).chain(body).collect()
}
