//! Reading pcap and pcapng files as a stream of Ethernet frames.

use std::{
    io::{self, Read},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use pcap_file::{
    DataLink,
    pcap::{PcapReadError, PcapReader, PcapTsResolution},
    pcapng::{Block, PcapNgReadError, PcapNgReader},
};
use shedder_common::packet::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, Frame};

const NOT_A_CAPTURE: &str = "not a pcap or pcapng file; if it is compressed, unpack it first";

/// One packet as it was captured.
pub struct Record<'a> {
    /// Zero if the file does not say.
    pub time: Duration,
    link: DataLink,
    bytes: &'a [u8],
    wire_len: usize,
}

/// A record as an Ethernet frame, of which the capture may have kept only the start.
pub struct Captured<'a> {
    /// Padded with zeroes past `kept`, so that a header which lacks only its end can be read.
    bytes: &'a [u8],
    pub kept: usize,
    pub wire_len: usize,
}

impl Captured<'_> {
    pub fn kept_bytes(&self) -> &[u8] {
        &self.bytes[..self.kept.min(self.bytes.len())]
    }
}

impl Frame for Captured<'_> {
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        Frame::bytes(self.bytes, offset)
    }

    fn reaches(&self, len: usize) -> bool {
        self.wire_len >= len
    }
}

impl Record<'_> {
    pub fn as_ethernet(&self) -> Option<&[u8]> {
        (self.link == DataLink::ETHERNET).then_some(self.bytes)
    }

    /// Other link types get an Ethernet header, built in `scratch`.
    pub fn frame<'a>(&'a self, scratch: &'a mut Vec<u8>) -> Result<Captured<'a>> {
        let missing = self.wire_len.saturating_sub(self.bytes.len());
        if let (Some(bytes), 0) = (self.as_ethernet(), missing) {
            return Ok(Captured { bytes, kept: bytes.len(), wire_len: bytes.len() });
        }
        let field = |at: usize| Frame::bytes::<2>(self.bytes, at).copied().unwrap_or_default();
        let by_version = |at: usize| match self.bytes.get(at).map(|byte| byte >> 4) {
            Some(4) => ETHERTYPE_IPV4.to_be_bytes(),
            Some(6) => ETHERTYPE_IPV6.to_be_bytes(),
            _ => [0; 2],
        };
        let (header_len, ethertype) = match self.link {
            DataLink::ETHERNET => (14, field(12)),
            DataLink::LINUX_SLL => (16, field(14)),
            DataLink::LINUX_SLL2 => (20, field(0)),
            DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => (0, by_version(0)),
            DataLink::NULL | DataLink::LOOP => (4, by_version(4)),
            other => bail!(
                "link type {} ({other:?}) is not supported; capture on an Ethernet interface, or with `tcpdump -i any`",
                u32::from(other)
            ),
        };
        scratch.clear();
        scratch.extend(self.as_ethernet().and_then(<[u8]>::first_chunk).unwrap_or(&[0; 12]));
        scratch.extend(ethertype);
        scratch.extend(self.bytes.get(header_len..).unwrap_or_default());
        let kept = scratch.len();
        scratch.resize(kept + missing.min(64), 0);
        Ok(Captured { bytes: scratch, kept, wire_len: kept + missing })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Complete,
    /// In the middle of a packet.
    CutOff,
}

/// Gives `on_record` each packet in turn, in fixed memory.
pub fn read(mut input: impl Read, on_record: impl FnMut(&Record) -> Result<()>) -> Result<Ending> {
    let mut magic = [0; 4];
    input.read_exact(&mut magic).context(NOT_A_CAPTURE)?;
    let input = magic.chain(input);
    if magic == *b"\n\r\r\n" { read_pcapng(input, on_record) } else { read_pcap(input, on_record) }
}

fn is_end(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::UnexpectedEof
}

fn read_pcap(input: impl Read, mut on_record: impl FnMut(&Record) -> Result<()>) -> Result<Ending> {
    let mut reader = PcapReader::new(input).context(NOT_A_CAPTURE)?;
    let header = reader.header();
    // The upper bits describe a frame check sequence.
    let link = DataLink::from(u32::from(header.datalink) & 0xffff);
    let nanos = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
    while let Some(packet) = reader.next_raw_packet() {
        let packet = match packet {
            Err(PcapReadError::Io(error)) if is_end(&error) => return Ok(Ending::CutOff),
            packet => packet?,
        };
        let time = Duration::from_secs(packet.ts_sec.into())
            + Duration::from_nanos(nanos) * packet.ts_frac;
        on_record(&Record { time, link, bytes: &packet.data, wire_len: packet.orig_len as usize })?;
    }
    Ok(Ending::Complete)
}

fn read_pcapng(
    input: impl Read,
    mut on_record: impl FnMut(&Record) -> Result<()>,
) -> Result<Ending> {
    let mut reader = PcapNgReader::new(input).context(NOT_A_CAPTURE)?;
    while let Some(block) = reader.next_block() {
        let (block, state) = match block {
            Err(PcapNgReadError::Io(error)) if is_end(&error) => return Ok(Ending::CutOff),
            block => block?,
        };
        let (interface, time, wire_len, bytes) = match &block {
            Block::EnhancedPacket(packet) => {
                (packet.interface_id, packet.timestamp, packet.original_len, &packet.data)
            }
            Block::Packet(packet) => {
                (packet.interface_id.into(), packet.timestamp, packet.original_len, &packet.data)
            }
            Block::SimplePacket(packet) => (0, Duration::ZERO, packet.original_len, &packet.data),
            _ => continue,
        };
        let interface = state
            .interfaces()
            .get(interface as usize)
            .context("a packet names an interface that the file lacks")?;
        on_record(&Record { time, link: interface.linktype, bytes, wire_len: wire_len as usize })?;
    }
    Ok(Ending::Complete)
}
