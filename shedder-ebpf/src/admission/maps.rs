//! The BPF maps.

use core::{cell::UnsafeCell, mem::MaybeUninit};

use aya_ebpf::{
    btf_maps::{Array, PerCpuArray, RingBuf},
    helpers::bpf_jiffies64,
    macros::btf_map,
};
use shedder_common::{
    MAX_GROUPS, MAX_SERVICES,
    connection::{CONNECTION_SLOTS, Slot},
    counters::{GroupCounters, ServiceCounters, TurnCounters},
    fair::USAGE_SLOTS,
    flow::Trace,
    gate::{Gate, is_leased},
    maps::{
        AllServices, CROSSING_SLOTS, EXCHANGE_SLOTS, FLOW_SLOTS, GroupShared, Nanos, OPEN_SLOTS,
        Sample, Settings, Shared, TRACE_SLOTS, WATCH_SLOTS, Word,
    },
    mptcp::{LISTENER_SLOTS, ListenerSlot},
    opaque,
    packet::Packet,
    reply::{Buffer, Reply},
    rules::Rules,
};

/// A CPU's own memory. The programs that use it run in softirqs, and so never within one another.
#[repr(C)]
pub struct Scratch {
    pub visits: Word,
    /// Packed.
    pub headers: Word,
    pub packet: Packet,
    /// For what lies beyond the frame's first buffer. The stack would insist on aligned reads.
    pub bytes: [u8; 64],
    pub reply: Reply,
    pub buffer: Buffer,
}

/// Global data, which the program addresses without a lookup. Each section is a map of its own.
#[repr(transparent)]
pub struct Global<T>(UnsafeCell<MaybeUninit<T>>);

// SAFETY: what the program itself changes is in `Word`s, which are made for sharing.
unsafe impl<T> Sync for Global<T> {}

impl<T> Global<T> {
    const fn zeroed() -> Self {
        Self(UnsafeCell::new(MaybeUninit::zeroed()))
    }

    #[inline(always)]
    pub fn get(&self) -> &T {
        // SAFETY: every `T` here is plain numbers, valid whatever the daemon has written.
        unsafe { &*self.0.get().cast() }
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.settings")]
static SETTINGS: Global<Settings> = Global::zeroed();
/// A reload writes the copy that is not in force and then flips a bit in the settings.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.rules0")]
static FIRST_RULES: Global<Rules> = Global::zeroed();
#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.rules1")]
static SECOND_RULES: Global<Rules> = Global::zeroed();
/// The deadline of a lease that the daemon renews for as long as it runs.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.pulse")]
static PULSE: Global<Word> = Global::zeroed();
#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.passing")]
static PASSING_FEATURES: Global<Word> = Global::zeroed();
pub static BUCKETS: Global<[Shared; MAX_SERVICES]> = Global::zeroed();
pub static ALL_SERVICES: Global<AllServices> = Global::zeroed();
static FLOWS: Global<[Word; FLOW_SLOTS]> = Global::zeroed();
pub static TRACES: Global<[Trace; TRACE_SLOTS]> = Global::zeroed();
pub static CROSSINGS: Global<[Word; CROSSING_SLOTS]> = Global::zeroed();
pub static WATCHES: Global<[Word; WATCH_SLOTS]> = Global::zeroed();

#[btf_map]
pub static KEEP_TIER: PerCpuArray<Gate, MAX_SERVICES> = PerCpuArray::new();
#[btf_map]
pub static COUNTERS: PerCpuArray<ServiceCounters, MAX_SERVICES> = PerCpuArray::new();
#[btf_map]
pub static GROUP_COUNTERS: PerCpuArray<GroupCounters, MAX_GROUPS> = PerCpuArray::new();
#[btf_map]
pub static TURN_COUNTERS: PerCpuArray<TurnCounters, MAX_SERVICES> = PerCpuArray::new();
#[btf_map]
pub static CONNECTIONS: Array<Slot, CONNECTION_SLOTS> = Array::new();
#[btf_map]
pub static USAGE: Array<Word, USAGE_SLOTS> = Array::new();
#[btf_map]
pub static UNPARSED: PerCpuArray<u64, 1> = PerCpuArray::new();
#[btf_map]
pub static QUOTAS: Array<GroupShared, MAX_GROUPS> = Array::new();
#[btf_map]
pub static EXCHANGES: Array<[Word; 2], EXCHANGE_SLOTS> = Array::new();
#[btf_map]
pub static OPEN: Array<Word, OPEN_SLOTS> = Array::new();
#[btf_map]
pub static LISTENERS: Array<ListenerSlot, LISTENER_SLOTS> = Array::new();
#[btf_map]
pub static SAMPLES: RingBuf<Sample, { 1 << 17 }> = RingBuf::new();
#[btf_map]
pub static NEXT_LOG: Array<Word, 1> = Array::new();
#[btf_map]
static SCRATCH: PerCpuArray<Scratch, 1> = PerCpuArray::new();

#[inline(always)]
pub fn scratch() -> Option<*mut Scratch> {
    SCRATCH.get_ptr_mut(0)
}

#[inline(always)]
pub fn has_daemon() -> bool {
    is_leased(PULSE.get().get(), now())
}

#[inline(always)]
pub fn now() -> Nanos {
    // SAFETY: the helper takes no arguments. The verifier turns it into one load.
    unsafe { bpf_jiffies64() }.wrapping_mul(SETTINGS.get().tick_ns)
}

#[inline(always)]
pub fn settings() -> &'static Settings {
    SETTINGS.get()
}

#[inline(always)]
pub fn passing_features() -> u64 {
    PASSING_FEATURES.get().get()
}

#[inline(always)]
pub fn rules() -> Option<&'static Rules> {
    let is_first = SETTINGS.get().features & Settings::SECOND_RULES == 0;
    let rules = if is_first { FIRST_RULES.get() } else { SECOND_RULES.get() };
    // SAFETY: the address is unchanged. Hiding it keeps the compiler from choosing again at each use.
    Some(unsafe { &*(opaque(core::ptr::from_ref(rules) as usize) as *const Rules) })
}

#[inline(always)]
pub fn flow(slot: u32) -> Option<&'static Word> {
    FLOWS.get().get(slot as usize)
}
