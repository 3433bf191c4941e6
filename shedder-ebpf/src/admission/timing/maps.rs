//! The maps of the timing programs.

use aya_ebpf::{
    bindings::BPF_RB_NO_WAKEUP,
    btf_maps::{Array, RingBuf},
    helpers::bpf_ktime_get_ns,
    macros::btf_map,
};
use shedder_common::{
    MAX_SERVICES,
    flow::Keys,
    maps::{Nanos, Word},
    mptcp::ListenerSlot,
    rules::{Rules, ServiceId},
    timing::{
        Budgets, OPENING_SLOTS, RING_BYTES, Sampling, Slot, TIMING_SLOTS, TimingEvent, TimingMaps,
    },
};

use crate::maps as admission;

#[btf_map]
static TIMED: Array<Slot, TIMING_SLOTS> = Array::new();
#[btf_map]
static OPENINGS: Array<Word, OPENING_SLOTS> = Array::new();
#[btf_map]
static SAMPLING: Array<Sampling, MAX_SERVICES> = Array::new();
#[btf_map]
static BUDGETS: Array<Budgets, MAX_SERVICES> = Array::new();
#[btf_map]
static TIMINGS: RingBuf<TimingEvent, RING_BYTES> = RingBuf::new();
#[btf_map]
static TIMINGS_LOST: Array<Word, 1> = Array::new();

pub struct Kernel;

impl TimingMaps for Kernel {
    #[inline(always)]
    fn now(&self) -> Nanos {
        admission::now()
    }

    #[inline(always)]
    fn keys(&self) -> Option<&Keys> {
        Some(&admission::settings().keys)
    }

    #[inline(always)]
    fn rules(&self) -> Option<&Rules> {
        admission::rules()
    }

    #[inline(always)]
    fn flow(&self, slot: u32) -> Option<&Word> {
        admission::flow(slot)
    }

    #[inline(always)]
    fn listener(&self, slot: u32) -> Option<&ListenerSlot> {
        admission::LISTENERS.get(slot)
    }

    #[inline(always)]
    fn slot(&self, slot: u32) -> Option<&Slot> {
        TIMED.get(slot)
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
    fn budgets(&self, service: ServiceId) -> Option<&Budgets> {
        BUDGETS.get(service.index() as u32)
    }

    #[inline(always)]
    fn emit(&self, event: TimingEvent) {
        // SAFETY: the helper takes no arguments.
        let event = TimingEvent { at: unsafe { bpf_ktime_get_ns() }, ..event };
        if TIMINGS.output(event, BPF_RB_NO_WAKEUP.into()).is_err()
            && let Some(lost) = TIMINGS_LOST.get(0)
        {
            lost.add(1);
        }
    }
}
