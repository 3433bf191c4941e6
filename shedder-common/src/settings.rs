//! The few words that every packet may need.

use bytemuck::{Pod, Zeroable};

use crate::{flow::Keys, word::Nanos};

/// What a packet is checked against before the rules are needed.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// Which kinds of packet, beside SYNs, any service cares about.
    pub features: u64,
    /// The length of a kernel tick.
    pub tick_ns: Nanos,
    /// Zero, which the verifier does not know: mixing it into a value hides the value.
    pub zero: u64,
    pub keys: Keys,
}

impl Settings {
    pub const DATAGRAMS: u64 = 1;
    pub const RESPONDER: u64 = 2;
    pub const INHERIT: u64 = 4;
    /// Which of the two copies of the rules is in force.
    pub const SECOND_RULES: u64 = 8;
    pub const TURNS: u64 = 16;
    /// There are several interfaces, and a packet may cross two of them.
    pub const STACKED: u64 = 32;
    /// For the ports of `shed = "auto"`. It is in force only while a gate holds requests, or lately did.
    pub const AUTO_TURNS: u64 = 64;
}
