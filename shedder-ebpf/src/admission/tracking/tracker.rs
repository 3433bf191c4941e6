//! The tracker's maps, and its access to a socket buffer.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    btf_maps::{Array, PerCpuArray, RingBuf},
    helpers::{bpf_ktime_get_ns, bpf_ringbuf_query, bpf_skb_load_bytes},
    macros::btf_map,
};
use shedder_common::{
    MAX_SERVICES,
    connection::{
        self, Budgets, Event, OPENING_SLOTS, Place, RING_BYTES, Sampling, Slot, Span, Tracker,
    },
    counters::TurnCounters,
    flow::Keys,
    maps::{Nanos, Word},
    mptcp::{ListenerSlot, Mptcp},
    opaque,
    packet::Address,
    protocol::{BLOCK, Block, Marks},
    rules::{Rules, ServiceId},
};

use crate::{frame::Linear, kernel::with_mut, maps, packed::unpack, tc::Tc};

/// What a first look leaves for the tracker.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Found {
    /// Packed.
    pub headers: u64,
    pub scope: u32,
    pub is_from_client: u32,
    pub home: Address,
}

#[btf_map]
pub static FOUND: PerCpuArray<Found, 1> = PerCpuArray::new();
#[btf_map]
static OPENINGS: Array<Word, OPENING_SLOTS> = Array::new();
#[btf_map]
static SAMPLING: Array<Sampling, MAX_SERVICES> = Array::new();
#[btf_map]
static ALARM_GAPS: Array<Nanos, MAX_SERVICES> = Array::new();
#[btf_map]
static BUDGETS: Array<Budgets, MAX_SERVICES> = Array::new();
#[btf_map]
static TIMINGS: RingBuf<Event, RING_BYTES> = RingBuf::new();
#[btf_map]
static TIMINGS_LOST: Array<Word, 1> = Array::new();

pub struct SkbTracker {
    pub skb: *mut __sk_buff,
    /// Packed.
    pub headers: u64,
}

impl Tracker for SkbTracker {
    #[inline(always)]
    fn now(&self) -> Nanos {
        maps::now()
    }

    #[inline(always)]
    fn keys(&self) -> Option<&Keys> {
        Some(&maps::settings().keys)
    }

    #[inline(always)]
    fn alias(&self) -> Option<Address> {
        Some(FOUND.get(0)?.home).filter(|home| home.is_alias())
    }

    #[inline(always)]
    fn passing_features(&self) -> u64 {
        maps::passing_features()
    }

    #[inline(always)]
    fn rules(&self) -> Option<&Rules> {
        maps::rules()
    }

    #[inline(always)]
    fn flow(&self, slot: u32) -> Option<&Word> {
        maps::flow(slot)
    }

    #[inline(always)]
    fn listener(&self, slot: u32) -> Option<&ListenerSlot> {
        maps::LISTENERS.get(slot)
    }

    #[inline(always)]
    fn slot(&self, slot: u32) -> Option<&Slot> {
        maps::CONNECTIONS.get(slot)
    }

    #[inline(always)]
    fn opening(&self, slot: u32) -> Option<&Word> {
        OPENINGS.get(slot)
    }

    #[inline(always)]
    fn sampling(&self, service: ServiceId) -> Option<Sampling> {
        SAMPLING.get(service.index() as u32).copied()
    }

    #[inline(always)]
    fn alarm_gap(&self, service: ServiceId) -> Option<Nanos> {
        ALARM_GAPS.get(service.index() as u32).copied()
    }

    #[inline(always)]
    fn budgets(&self, service: ServiceId) -> Option<&Budgets> {
        BUDGETS.get(service.index() as u32)
    }

    #[inline(always)]
    fn count(&self, service: ServiceId, update: impl FnOnce(&mut TurnCounters)) {
        with_mut(maps::TURN_COUNTERS.get_ptr_mut(service.index() as u32), update);
    }

    #[inline(always)]
    fn emit(&self, event: Event) {
        // SAFETY: the helper takes no arguments.
        let event = Event { at: unsafe { bpf_ktime_get_ns() }, ..event };
        let ring = core::ptr::from_ref(&TIMINGS).cast_mut().cast();
        // SAFETY: the pointer is that of a ring, which the helper only reads.
        let waiting = unsafe { bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA.into()) };
        let wakes = event.is_alarm != 0 || waiting > RING_BYTES as u64 / 4;
        let flags = if wakes { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
        if TIMINGS.output(event, flags.into()).is_err()
            && let Some(lost) = TIMINGS_LOST.get(0)
        {
            lost.add(1);
        }
    }

    #[inline(always)]
    fn mptcp(&self) -> Mptcp {
        Mptcp(read_option(self.skb, self.headers))
    }

    #[inline(always)]
    fn load(&self, offset: u32, len: usize, block: &mut Block) -> Option<()> {
        let len = (opaque(len.wrapping_sub(1)) % BLOCK + 1) as u32;
        let to = block.0.as_mut_ptr().cast();
        // SAFETY: the block has room for that many bytes. The helper checks the offset.
        (unsafe { bpf_skb_load_bytes(self.skb.cast(), offset, to, len) } == 0).then_some(())
    }

    #[inline(always)]
    fn step(&self, place: Place, Span { seq, offset, len }: Span) -> Marks {
        Marks(step_reader(self.skb, place.0, seq, offset, len))
    }

    #[inline(always)]
    fn stride(&self, place: Place, Span { seq, offset, len }: Span) -> Marks {
        Marks(stride_reader(self.skb, place.0, seq, offset, len))
    }

    #[inline(always)]
    fn read(&self, place: Place, Span { seq, offset, len }: Span, known: Marks) {
        let extent = u64::from(offset) << 32 | u64::from(len);
        // Were the result unused, the compiler would drop the return value that the verifier requires.
        core::hint::black_box(read_payload(self.skb, place.0, seq, extent, known.0));
    }

    #[inline(always)]
    fn apply(&self, place: Place, marks: Marks, len: u32) {
        core::hint::black_box(apply_marks(place.0, marks.0, len));
    }
}

/// A global function, as are those below, so that it is verified once. They can take only the context and numbers.
#[unsafe(no_mangle)]
#[inline(never)]
fn step_reader(skb: *mut __sk_buff, place: u32, seq: u32, offset: u32, len: u32) -> u64 {
    connection::step(&SkbTracker { skb, headers: 0 }, Place(place), Span { seq, offset, len }).0
}

#[unsafe(no_mangle)]
#[inline(never)]
fn stride_reader(skb: *mut __sk_buff, place: u32, seq: u32, offset: u32, len: u32) -> u64 {
    connection::stride(&SkbTracker { skb, headers: 0 }, Place(place), Span { seq, offset, len }).0
}

#[unsafe(no_mangle)]
#[inline(never)]
fn read_payload(skb: *mut __sk_buff, place: u32, seq: u32, extent: u64, known: u64) -> u32 {
    let span = Span { seq, offset: (extent >> 32) as u32, len: extent as u32 };
    connection::read(&SkbTracker { skb, headers: 0 }, Place(place), span, Marks(known));
    core::hint::black_box(0)
}

#[unsafe(no_mangle)]
#[inline(never)]
fn apply_marks(place: u32, marks: u64, len: u32) -> u32 {
    let tracker = SkbTracker { skb: core::ptr::null_mut(), headers: 0 };
    connection::apply(&tracker, Place(place), Marks(marks), len).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
fn read_option(skb: *mut __sk_buff, headers: u64) -> u32 {
    Mptcp::read(&Linear::new(Tc::<false>(skb)), unpack(headers).transport).0
}
