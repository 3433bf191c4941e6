//! The verdict logic's access to the maps, and to the rest of the kernel.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::{
        BPF_F_CURRENT_NETNS, BPF_RB_NO_WAKEUP, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT, bpf_sock_tuple,
    },
    helpers::{bpf_ktime_get_ns, bpf_sk_release, bpf_skc_lookup_tcp},
};
use aya_log_ebpf::{
    debug,
    macro_support::{Level, level_enabled},
};
use shedder_common::{
    Tier, bucket,
    connection::Slot,
    counters::{GroupCounters, ServiceCounters, TurnCounters},
    fair,
    flow::Trace,
    gate::Gate,
    maps::{AllServices, GroupShared, Maps, Nanos, Sample, Settings, Shared, Word},
    mptcp::ListenerSlot,
    packet::{Address, Tuple},
    reply::Reply,
    rules::{GroupId, Rules, ServiceId, Zone},
};

use crate::{hook::Place, maps};

/// Ten debug lines a second.
const LOG_GAP: Nanos = 100_000_000;

pub struct Kernel<P>(pub P);

/// For a step that looks only at maps. The verifier would refuse any use of its context.
#[derive(Clone, Copy)]
struct Nowhere;

impl Place for Nowhere {
    #[inline(always)]
    fn context(self) -> *mut c_void {
        core::ptr::null_mut()
    }

    #[inline(always)]
    fn device(self) -> u32 {
        0
    }
}

#[inline(always)]
pub fn with_mut<T>(own: Option<*mut T>, update: impl FnOnce(&mut T)) {
    if let Some(value) = own {
        // SAFETY: the value is this CPU's own, softirqs do not nest, and no caller nests on one map.
        update(unsafe { &mut *value });
    }
}

impl<P: Place> Maps for Kernel<P> {
    #[inline(always)]
    fn now(&self) -> Nanos {
        maps::now()
    }

    #[inline(always)]
    fn settings(&self) -> Option<&Settings> {
        Some(maps::settings())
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
    fn gate(&self, service: ServiceId) -> Option<&Gate> {
        maps::KEEP_TIER.get(service.index() as u32)
    }

    #[inline(always)]
    fn shared(&self, service: ServiceId) -> Option<&Shared> {
        maps::BUCKETS.get().get(service.index())
    }

    #[inline(always)]
    fn all_services(&self) -> &AllServices {
        maps::ALL_SERVICES.get()
    }

    #[inline(always)]
    fn group_shared(&self, group: GroupId) -> Option<&GroupShared> {
        maps::QUOTAS.get(group.index() as u32)
    }

    #[inline(always)]
    fn flow(&self, slot: u32) -> Option<&Word> {
        maps::flow(slot)
    }

    #[inline(always)]
    fn trace(&self, slot: u32) -> Option<&Trace> {
        maps::TRACES.get().get(slot as usize)
    }

    #[inline(always)]
    fn visits(&self) -> Option<&Word> {
        // SAFETY: the scratch is this CPU's own, and a word may be shared.
        Some(unsafe { &(*maps::scratch()?).visits })
    }

    #[inline(always)]
    fn crossing(&self, slot: u32) -> Option<&Word> {
        maps::CROSSINGS.get().get(slot as usize)
    }

    #[inline(always)]
    fn device(&self) -> u32 {
        self.0.device()
    }

    #[inline(always)]
    fn zone(&self) -> Zone {
        P::ZONE
    }

    #[inline(always)]
    fn home(&self, destination: Address) -> Address {
        self.0.home(destination)
    }

    #[inline(always)]
    fn is_first_hand(&self, source: Address) -> bool {
        self.0.is_first_hand(source)
    }

    #[inline(always)]
    fn watch(&self, slot: u32) -> Option<&Word> {
        maps::WATCHES.get().get(slot as usize)
    }

    #[inline(always)]
    fn exchange(&self, slot: u32) -> Option<&[Word; 2]> {
        maps::EXCHANGES.get(slot)
    }

    #[inline(always)]
    fn open(&self, slot: u32) -> Option<&Word> {
        maps::OPEN.get(slot)
    }

    #[inline(always)]
    fn listener(&self, slot: u32) -> Option<&ListenerSlot> {
        maps::LISTENERS.get(slot)
    }

    #[inline(always)]
    fn count(&self, service: ServiceId, update: impl FnOnce(&mut ServiceCounters)) {
        with_mut(maps::COUNTERS.get_ptr_mut(service.index() as u32), update);
    }

    #[inline(always)]
    fn connection(&self, slot: u32) -> Option<&Slot> {
        maps::CONNECTIONS.get(slot)
    }

    #[inline(always)]
    fn usage(&self, slot: u16) -> Option<&Word> {
        maps::USAGE.get(slot.into())
    }

    #[inline(always)]
    fn admits_fairly(&self, service: ServiceId, tier: Tier, allowance: u32, source: u64) -> bool {
        let owner = (service.index() << 2 | tier.index()) as u64;
        admits_fairly(owner, allowance, source) != 0
    }

    #[inline(always)]
    fn count_turn(&self, service: ServiceId, update: impl FnOnce(&mut TurnCounters)) {
        with_mut(maps::TURN_COUNTERS.get_ptr_mut(service.index() as u32), update);
    }

    #[inline(always)]
    fn count_group(&self, group: GroupId, update: impl FnOnce(&mut GroupCounters)) {
        with_mut(maps::GROUP_COUNTERS.get_ptr_mut(group.index() as u32), update);
    }

    #[inline(always)]
    fn count_unparsed(&self) {
        with_mut(maps::UNPARSED.get_ptr_mut(0), |count| *count += 1);
    }

    #[inline(always)]
    fn prepare(&self, reply: Reply) -> Option<()> {
        // SAFETY: the scratch is this CPU's own, and nothing refers to this part of it.
        unsafe { (*maps::scratch()?).reply = reply };
        Some(())
    }

    #[inline(always)]
    fn report(&self, sample: Sample) {
        // SAFETY: the helper takes no arguments.
        let at = unsafe { bpf_ktime_get_ns() };
        let sample = Sample { at, interface: self.device(), ..sample };
        // The daemon drains the ring on every tick. If it is full, the sample is not worth a wait.
        let _ = maps::SAMPLES.output(sample, BPF_RB_NO_WAKEUP.into());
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
        has_connection(self.0.context(), tuple, v6)
    }
}

/// A global function, as is the next, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
fn admits_fairly(owner: u64, allowance: u32, source: u64) -> u32 {
    let (service, tier) = (ServiceId::from_bits(owner >> 2), Tier::from_bits(owner));
    fair::admits(&Kernel(Nowhere), service, tier, allowance, source).unwrap_or(true).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
fn log_refusal(high: u64, low: u64, port: u32, tier: u32) -> u32 {
    let now = maps::now();
    if !maps::NEXT_LOG.get(0).is_some_and(|next| bucket::take(next, now, LOG_GAP, 0)) {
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
fn has_connection(context: *mut c_void, tuple: &Tuple, v6: bool) -> bool {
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
        let socket = bpf_skc_lookup_tcp(context, key, len, BPF_F_CURRENT_NETNS as u64, 0);
        if socket.is_null() {
            return false;
        }
        let state = (*socket).state;
        bpf_sk_release(socket.cast());
        state != BPF_TCP_LISTEN && state != BPF_TCP_TIME_WAIT
    }
}
