//! The BPF maps, and the verdict logic's access to them.

use core::{cell::UnsafeCell, mem::MaybeUninit};

use aya_ebpf::{
    bindings::{
        BPF_F_CURRENT_NETNS, BPF_RB_NO_WAKEUP, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT, bpf_sock_tuple,
        xdp_md,
    },
    btf_maps::{Array, PerCpuArray, RingBuf},
    helpers::{bpf_jiffies64, bpf_ktime_get_ns, bpf_sk_release, bpf_skc_lookup_tcp},
    macros::btf_map,
};
use aya_log_ebpf::{
    debug,
    macro_support::{Level, level_enabled},
};
use shedder_common::{
    MAX_GROUPS, MAX_SERVICES, Tier, bucket,
    counters::{GroupCounters, ServiceCounters, TurnCounters},
    fair::{self, USAGE_SLOTS},
    gate::Gate,
    maps::{
        AllServices, EXCHANGE_SLOTS, FLOW_SLOTS, GroupShared, Maps, Nanos, OPEN_SLOTS, Sample,
        Settings, Shared, WATCH_SLOTS, Word,
    },
    mptcp::{LISTENER_SLOTS, ListenerSlot},
    opaque,
    packet::Tuple,
    reply::Buffer,
    rules::{GroupId, Rules, ServiceId},
    turns::{self, TURN_SLOTS},
};

/// Ten debug lines a second.
const LOG_GAP: Nanos = 100_000_000;

/// Global data, which the program addresses without a lookup. Each section is a map of its own.
#[repr(transparent)]
struct Global<T>(UnsafeCell<MaybeUninit<T>>);

// SAFETY: what the program itself changes is in `Word`s, which are made for sharing.
unsafe impl<T> Sync for Global<T> {}

impl<T> Global<T> {
    const fn zeroed() -> Self {
        Self(UnsafeCell::new(MaybeUninit::zeroed()))
    }

    #[inline(always)]
    fn get(&self) -> &T {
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
static BUCKETS: Global<[Shared; MAX_SERVICES]> = Global::zeroed();
static ALL_SERVICES: Global<AllServices> = Global::zeroed();
static FLOWS: Global<[Word; FLOW_SLOTS]> = Global::zeroed();
static WATCHES: Global<[Word; WATCH_SLOTS]> = Global::zeroed();

#[btf_map]
static KEEP_TIER: PerCpuArray<Gate, MAX_SERVICES> = PerCpuArray::new();
#[btf_map]
static COUNTERS: PerCpuArray<ServiceCounters, MAX_SERVICES> = PerCpuArray::new();
#[btf_map]
static GROUP_COUNTERS: PerCpuArray<GroupCounters, MAX_GROUPS> = PerCpuArray::new();
#[btf_map]
static TURN_COUNTERS: PerCpuArray<TurnCounters, MAX_SERVICES> = PerCpuArray::new();
#[btf_map]
pub static TURNS: Array<turns::Slot, TURN_SLOTS> = Array::new();
#[btf_map]
static USAGE: Array<Word, USAGE_SLOTS> = Array::new();
#[btf_map]
static UNPARSED: PerCpuArray<u64, 1> = PerCpuArray::new();
#[btf_map]
static QUOTAS: Array<GroupShared, MAX_GROUPS> = Array::new();
#[btf_map]
static EXCHANGES: Array<[Word; 2], EXCHANGE_SLOTS> = Array::new();
#[btf_map]
static OPEN: Array<Word, OPEN_SLOTS> = Array::new();
#[btf_map]
pub static LISTENERS: Array<ListenerSlot, LISTENER_SLOTS> = Array::new();
#[btf_map]
static SAMPLES: RingBuf<Sample, { 1 << 17 }> = RingBuf::new();
#[btf_map]
static NEXT_LOG: Array<Word, 1> = Array::new();
#[btf_map]
static SCRATCH: PerCpuArray<Word, 1> = PerCpuArray::new();
#[btf_map]
static REPLY: PerCpuArray<Buffer, 1> = PerCpuArray::new();

#[inline(always)]
fn with_mut<T, R, const N: usize>(
    map: &PerCpuArray<T, N>,
    index: usize,
    update: impl FnOnce(&mut T) -> R,
) -> Option<R> {
    // SAFETY: the value is this CPU's own, XDP does not nest, and no caller nests on one map.
    map.get_ptr_mut(index as u32).map(|value| update(unsafe { &mut *value }))
}

#[inline(always)]
pub fn with_reply_buffer(fill: impl FnOnce(&mut Buffer) -> Option<()>) -> Option<()> {
    with_mut(&REPLY, 0, fill)?
}

/// Passes a value through memory, so that the verifier forgets which path it came by and checks what
/// follows only once. Calls would do the same, but their frames together exceed the stack.
#[inline(always)]
pub fn launder(value: u64) -> Option<u64> {
    let word = SCRATCH.get(0)?;
    word.set(value);
    Some(word.get())
}

/// The last value that was laundered, likewise.
#[inline(always)]
pub fn relaunder() -> Option<u64> {
    SCRATCH.get(0).map(Word::get)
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
pub fn rules() -> Option<&'static Rules> {
    let is_first = SETTINGS.get().features & Settings::SECOND_RULES == 0;
    let rules = if is_first { FIRST_RULES.get() } else { SECOND_RULES.get() };
    // SAFETY: the address is unchanged. Hiding it keeps the compiler from choosing again at each use.
    unsafe { (opaque(core::ptr::from_ref(rules) as usize) as *const Rules).as_ref() }
}

#[inline(always)]
pub fn flow(slot: u32) -> Option<&'static Word> {
    FLOWS.get().get(slot as usize)
}

pub struct Kernel {
    context: *mut xdp_md,
}

impl Kernel {
    #[inline(always)]
    pub fn new(context: *mut xdp_md) -> Self {
        Self { context }
    }
}

impl Maps for Kernel {
    #[inline(always)]
    fn now(&self) -> Nanos {
        now()
    }

    #[inline(always)]
    fn settings(&self) -> Option<&Settings> {
        Some(settings())
    }

    #[inline(always)]
    fn rules(&self) -> Option<&Rules> {
        rules()
    }

    #[inline(always)]
    fn gate(&self, service: ServiceId) -> Option<&Gate> {
        KEEP_TIER.get(service.index() as u32)
    }

    #[inline(always)]
    fn shared(&self, service: ServiceId) -> Option<&Shared> {
        BUCKETS.get().get(service.index())
    }

    #[inline(always)]
    fn all_services(&self) -> &AllServices {
        ALL_SERVICES.get()
    }

    #[inline(always)]
    fn group_shared(&self, group: GroupId) -> Option<&GroupShared> {
        QUOTAS.get(group.index() as u32)
    }

    #[inline(always)]
    fn flow(&self, slot: u32) -> Option<&Word> {
        flow(slot)
    }

    #[inline(always)]
    fn watch(&self, slot: u32) -> Option<&Word> {
        WATCHES.get().get(slot as usize)
    }

    #[inline(always)]
    fn exchange(&self, slot: u32) -> Option<&[Word; 2]> {
        EXCHANGES.get(slot)
    }

    #[inline(always)]
    fn open(&self, slot: u32) -> Option<&Word> {
        OPEN.get(slot)
    }

    #[inline(always)]
    fn listener(&self, slot: u32) -> Option<&ListenerSlot> {
        LISTENERS.get(slot)
    }

    #[inline(always)]
    fn count(&self, service: ServiceId, update: impl FnOnce(&mut ServiceCounters)) {
        with_mut(&COUNTERS, service.index(), update);
    }

    #[inline(always)]
    fn turn(&self, slot: u32) -> Option<&turns::Slot> {
        TURNS.get(slot)
    }

    #[inline(always)]
    fn usage(&self, slot: u16) -> Option<&Word> {
        USAGE.get(slot.into())
    }

    #[inline(always)]
    fn admits_fairly(&self, service: ServiceId, tier: Tier, allowance: u32, source: u64) -> bool {
        let owner = (service.index() << 2 | tier.index()) as u64;
        admits_fairly(self.context, owner, allowance, source) != 0
    }

    #[inline(always)]
    fn count_turn(&self, service: ServiceId, update: impl FnOnce(&mut TurnCounters)) {
        with_mut(&TURN_COUNTERS, service.index(), update);
    }

    #[inline(always)]
    fn count_group(&self, group: GroupId, update: impl FnOnce(&mut GroupCounters)) {
        with_mut(&GROUP_COUNTERS, group.index(), update);
    }

    #[inline(always)]
    fn count_unparsed(&self) {
        with_mut(&UNPARSED, 0, |count| *count += 1);
    }

    #[inline(always)]
    fn report(&self, sample: Sample) {
        // SAFETY: the helper takes no arguments, and the context is valid.
        let (at, interface) = unsafe { (bpf_ktime_get_ns(), (*self.context).ingress_ifindex) };
        let sample = Sample { at, interface, ..sample };
        // The daemon drains the ring on every tick. If it is full, the sample is not worth a wait.
        let _ = SAMPLES.output(sample, BPF_RB_NO_WAKEUP.into());
        if sample.kind == Sample::REFUSAL && level_enabled(Level::Debug) {
            let Tuple { source, .. } = sample.tuple;
            let logged = log_refusal(
                source.high,
                source.low,
                sample.tuple.destination_port().into(),
                sample.tier.into(),
            );
            // Were the result unused, the compiler would drop the return value that the verifier requires.
            core::hint::black_box(logged);
        }
    }

    #[inline(always)]
    fn has_connection(&self, tuple: &Tuple, v6: bool) -> bool {
        has_connection(self.context, tuple, v6)
    }
}

/// A global function, as is the next, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
fn admits_fairly(context: *mut xdp_md, owner: u64, allowance: u32, source: u64) -> u32 {
    let (service, tier) = (ServiceId::from_bits(owner >> 2), Tier::from_bits(owner));
    // An unused argument would be optimised away, and the verifier requires it.
    let maps = Kernel::new(core::hint::black_box(context));
    fair::admits(&maps, service, tier, allowance, source).unwrap_or(true).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
fn log_refusal(high: u64, low: u64, port: u32, tier: u32) -> u32 {
    let now = now();
    if !NEXT_LOG.get(0).is_some_and(|next| bucket::take(next, now, LOG_GAP, 0)) {
        return 0;
    }
    if high == 0 && low >> 32 == 0xffff {
        debug!((), "refused P{} from {:i} to port {}", tier, low as u32, port);
    } else {
        // Read from words, it is aligned, which the verifier insists on for the stack.
        let words = [high.to_be(), low.to_be()];
        // SAFETY: any sixteen bytes are a valid array of them.
        let source = unsafe { *words.as_ptr().cast::<[u8; 16]>() };
        debug!((), "refused P{} from {:i} to port {}", tier, source, port);
    }
    1
}

#[inline(always)]
fn has_connection(context: *mut xdp_md, tuple: &Tuple, v6: bool) -> bool {
    let (source, destination) = (tuple.source, tuple.destination);
    let ports = u64::from(tuple.source_port()) << 48 | u64::from(tuple.destination_port()) << 32;
    // A `bpf_sock_tuple`: both addresses, then both ports, in network order.
    let mut key = [0_u64; 5];
    let len = if v6 {
        key = [source.high, source.low, destination.high, destination.low, ports].map(u64::to_be);
        36
    } else {
        key[0] = (source.low << 32 | destination.low & 0xffff_ffff).to_be();
        key[1] = ports.to_be();
        12
    };
    let key = key.as_mut_ptr().cast::<bpf_sock_tuple>();
    // SAFETY: the key has `len` bytes, and a socket that is found is released once.
    unsafe {
        let socket = bpf_skc_lookup_tcp(context.cast(), key, len, BPF_F_CURRENT_NETNS as u64, 0);
        if socket.is_null() {
            return false;
        }
        let state = (*socket).state;
        bpf_sk_release(socket.cast());
        state != BPF_TCP_LISTEN && state != BPF_TCP_TIME_WAIT
    }
}
