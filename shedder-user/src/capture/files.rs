//! The records of a pcap file, and the blocks of a pcapng file.

use std::{
    io::{BufRead, BufReader, Read},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use super::record::{Record, link_header};

const NOT_A_CAPTURE: &str = "not a pcap or pcapng file; if it is compressed, unpack it first";
/// Far more than any link's largest packet.
const MAX_RECORD_BYTES: usize = 16 << 20;
/// Far more than the options that follow a packet in its block.
const USUAL_OPTION_BYTES: usize = 4096;
const SECTION: [u8; 4] = *b"\n\r\r\n";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ending {
    /// In the middle of a packet.
    pub is_cut_off: bool,
    /// Frames of a link type that is not read, beside others that are.
    pub foreign_frames: u64,
}

struct Input<R> {
    reader: BufReader<R>,
    /// What has been read of the current record.
    bytes: Vec<u8>,
    is_big_endian: bool,
    frames: u64,
}

impl<R: Read> Input<R> {
    /// Reads until the record has `len` bytes. Returns whether there were enough.
    fn fill(&mut self, len: usize) -> Result<bool> {
        while let missing @ 1.. = len.saturating_sub(self.bytes.len()) {
            let buffered = self.reader.fill_buf()?;
            let count = buffered.len().min(missing);
            if count == 0 {
                return Ok(false);
            }
            self.bytes.extend_from_slice(&buffered[..count]);
            self.reader.consume(count);
        }
        Ok(true)
    }

    /// Zero beyond what has been read.
    fn number(&self, at: usize, width: usize) -> usize {
        let field = self.bytes.get(at..at + width).unwrap_or_default().iter();
        let push = |number: usize, byte: &u8| number << 8 | usize::from(*byte);
        if self.is_big_endian { field.fold(0, push) } else { field.rev().fold(0, push) }
    }

    fn ensure_sound(&self, is_sound: bool, len: usize) -> Result<()> {
        let frame = self.frames + 1;
        ensure!(
            is_sound,
            "frame {frame} has a corrupt length ({len} bytes); capture again, or repair it with pcapfix"
        );
        Ok(())
    }
}

/// Some writers give a snap length of zero, or keep more than theirs. So it judges only a record that ends early.
fn snap_limit(snap_len: usize) -> usize {
    if snap_len == 0 { MAX_RECORD_BYTES } else { snap_len }
}

fn unsupported(link: u16) -> String {
    format!(
        "link type {link} is not supported; capture on an Ethernet interface, or with `tcpdump -i any`"
    )
}

/// Gives `on_record` each packet as soon as it has arrived, in fixed memory.
pub fn read(input: impl Read, on_record: impl FnMut(&Record) -> Result<()>) -> Result<Ending> {
    let reader = BufReader::with_capacity(1 << 18, input);
    let mut input = Input { reader, bytes: Vec::new(), is_big_endian: false, frames: 0 };
    ensure!(input.fill(24)?, NOT_A_CAPTURE);
    if input.bytes.starts_with(&SECTION) {
        read_pcapng(input, on_record)
    } else {
        read_pcap(input, on_record)
    }
}

fn read_pcap(
    mut input: Input<impl Read>,
    mut on_record: impl FnMut(&Record) -> Result<()>,
) -> Result<Ending> {
    input.is_big_endian = input.bytes[0] == 0xa1;
    let tick = match input.number(0, 4) {
        0xa1b2_c3d4 => Duration::from_micros(1),
        0xa1b2_3c4d => Duration::from_nanos(1),
        _ => bail!(NOT_A_CAPTURE),
    };
    // The upper bits describe a frame check sequence.
    let link = input.number(20, 4) as u16;
    link_header(link).with_context(|| unsupported(link))?;
    let snap_len = snap_limit(input.number(16, 4));
    loop {
        input.bytes.clear();
        if !input.fill(16)? {
            return Ok(Ending { is_cut_off: !input.bytes.is_empty(), foreign_frames: 0 });
        }
        let [seconds, ticks, len, wire_len] = [0, 4, 8, 12].map(|at| input.number(at, 4));
        input.ensure_sound(len <= MAX_RECORD_BYTES, len)?;
        if !input.fill(16 + len)? {
            input.ensure_sound(len <= wire_len.min(snap_len), len)?;
            return Ok(Ending { is_cut_off: true, foreign_frames: 0 });
        }
        let time = Duration::from_secs(seconds as u64) + tick * ticks as u32;
        on_record(&Record { time, link, bytes: &input.bytes[16..], wire_len })?;
        input.frames += 1;
    }
}

struct Interface {
    link: u16,
    snap_len: usize,
    /// The ticks of its clock.
    per_second: u128,
}

fn interface(input: &Input<impl Read>) -> Interface {
    const RESOLUTION: usize = 9;
    let after = |at: &usize| Some(at + 4 + input.number(at + 2, 2).next_multiple_of(4));
    let mut options =
        std::iter::successors(Some(16), after).take_while(|at| at + 8 < input.bytes.len());
    let power =
        options.find(|at| input.number(*at, 2) == RESOLUTION).map_or(6, |at| input.bytes[at + 4]);
    let base: u128 = if power & 0x80 == 0 { 10 } else { 2 };
    let per_second = base.saturating_pow(u32::from(power & 0x7f));
    Interface { link: input.number(8, 2) as u16, snap_len: input.number(12, 4), per_second }
}

fn read_pcapng(
    mut input: Input<impl Read>,
    mut on_record: impl FnMut(&Record) -> Result<()>,
) -> Result<Ending> {
    const INTERFACE: usize = 1;
    const OLD_PACKET: usize = 2;
    const SIMPLE_PACKET: usize = 3;
    const PACKET: usize = 6;
    let (mut interfaces, mut ending, mut foreign) = (Vec::new(), Ending::default(), None);
    while input.fill(12)? {
        if input.bytes.starts_with(&SECTION) {
            (input.is_big_endian, interfaces) = (input.bytes[8] == 0x1a, Vec::new());
            ensure!(input.number(8, 4) == 0x1a2b_3c4d, NOT_A_CAPTURE);
        }
        let (kind, len) = (input.number(0, 4), input.number(4, 4));
        input.ensure_sound((12..=MAX_RECORD_BYTES).contains(&len) && len % 4 == 0, len)?;
        if !input.fill(len)? {
            let has_own_len = kind == PACKET && input.bytes.len() >= 24;
            let snap_len =
                interfaces.get(input.number(8, 4)).map_or(0, |it: &Interface| it.snap_len);
            let most = input.number(20, 4).min(snap_limit(snap_len)) + USUAL_OPTION_BYTES;
            input.ensure_sound(!has_own_len || len <= most, len)?;
            break;
        }
        input.ensure_sound(input.number(len - 4, 4) == len, len)?;
        let ticks = (input.number(12, 4) as u128) << 32 | input.number(16, 4) as u128;
        let packet = match kind {
            PACKET | OLD_PACKET => {
                let index = input.number(8, if kind == PACKET { 4 } else { 2 });
                Some((index, ticks, 28..28 + input.number(20, 4), input.number(24, 4)))
            }
            SIMPLE_PACKET => {
                Some((0, 0, 12..(12 + input.number(8, 4)).min(len - 4), input.number(8, 4)))
            }
            _ => None,
        };
        interfaces
            .extend((kind == INTERFACE && interfaces.len() < 1 << 16).then(|| interface(&input)));
        if let Some((index, ticks, data, wire_len)) = packet {
            input.ensure_sound(data.start <= data.end && data.end <= len - 4, data.len())?;
            let &Interface { link, per_second, .. } =
                interfaces.get(index).context("a packet names an interface that the file lacks")?;
            if link_header(link).is_none() {
                (foreign, ending.foreign_frames) = (Some(link), ending.foreign_frames + 1);
            }
            let time = Duration::from_nanos((ticks * 1_000_000_000 / per_second) as u64);
            on_record(&Record { time, link, bytes: &input.bytes[data], wire_len })?;
            input.frames += 1;
        }
        input.bytes.clear();
    }
    match foreign.filter(|_| ending.foreign_frames == input.frames) {
        Some(link) => bail!(unsupported(link)),
        None => Ok(Ending { is_cut_off: !input.bytes.is_empty(), ..ending }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    fn block(kind: u32, body: &[u32]) -> Vec<u8> {
        let len = 12 + 4 * body.len() as u32;
        words(&[&[kind, len], body, &[len]].concat())
    }

    fn outcome(file: &[u8]) -> Result<(Vec<u128>, Ending), String> {
        let mut times = Vec::new();
        let ending = read(file, |record| {
            times.push(record.time.as_nanos());
            Ok(())
        });
        ending.map(|ending| (times, ending)).map_err(|error| error.to_string())
    }

    #[test]
    fn a_corrupt_length_is_an_error_and_a_cut_is_not() {
        let file = |len| {
            words(&[0xa1b2_c3d4, 0x4_0002, 0, 0, 65535, 1, 0, 1, 4, 4, 0, 0, 2, len, 8, 0, 0])
        };
        assert_eq!(outcome(&file(8)), Ok((vec![1000, 2000], Ending::default())));
        assert!(
            outcome(&file(8)[..66])
                .is_ok_and(|(times, ending)| times.len() == 1 && ending.is_cut_off)
        );
        for len in [900, u32::MAX] {
            assert!(
                outcome(&file(len))
                    .is_err_and(|error| error.contains("frame 2 has a corrupt length"))
            );
        }
    }

    #[test]
    fn a_record_that_ends_early_and_claims_more_than_the_snap_length_is_corrupt() {
        const LEN: u32 = 3 << 20;
        let pcap = words(&[0xa1b2_c3d4, 0x4_0002, 0, 0, 65535, 1, 0, 1, LEN, LEN, 0]);
        let head = [block(0x0a0d_0d0a, &[0x1a2b_3c4d, 1, !0, !0]), block(1, &[1, 65535])].concat();
        for file in [pcap, [head, words(&[6, LEN + 32, 0, 0, 7, LEN, LEN, 0])].concat()] {
            assert!(
                outcome(&file).is_err_and(|error| error.contains("frame 1 has a corrupt length"))
            );
        }
    }

    #[test]
    fn pcapng_is_read_beside_nflog_and_a_latin_1_description() {
        let section = block(0x0a0d_0d0a, &[0x1a2b_3c4d, 1, !0, !0]);
        let described =
            block(1, &[1, 0, 0x4_0003, u32::from_le_bytes(*b"caf\xe9"), 0x1_0009, 9, 0]);
        let (head, packet) = ([section, described, block(1, &[239, 0])].concat(), |on| {
            block(6, &[on, 0, 7, 4, 4, 0])
        });
        let mut file = [head.clone(), packet(1), packet(0)].concat();
        assert_eq!(
            outcome(&file),
            Ok((vec![7000, 7], Ending { is_cut_off: false, foreign_frames: 1 }))
        );
        assert!(
            outcome(&file[..file.len() - 6]).is_err_and(|error| error.contains("link type 239"))
        );
        file[head.len() + 36 + 6] = 1;
        assert!(outcome(&file).is_err_and(|error| error.contains("frame 2 has a corrupt length")));
    }
}
