//! What the kernel and user space share: tiers, map layouts, and the verdict logic.
//!
//! [`verdict::decide`] is written once against the [`packet::Frame`] and [`maps::Maps`] traits. The
//! XDP and tc programs run it over BPF maps; `shedder replay`, `shedder explain` and the tests run it
//! natively. Functions on that path are `#[inline(always)]` because BPF calls take at most five
//! arguments and share 512 bytes of stack.
//!
//! Applications need only [`Tier`] and the `socket` module.

#![cfg_attr(not(feature = "std"), no_std)]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]

pub mod bucket;
pub mod classify;
pub mod connection;
pub mod counters;
pub mod fair;
pub mod flow;
pub mod gate;
pub mod maps;
pub mod mark;
pub mod mptcp;
pub mod packet;
pub mod protocol;
mod quic;
pub mod quota;
pub mod reply;
pub mod rules;
mod settings;
#[cfg(feature = "std")]
pub mod socket;
mod tier;
pub mod verdict;
pub mod watch;
mod word;

pub use tier::{Dscp, ParseTierError, Tier};

/// The most services and replicas that one daemon protects.
pub const MAX_SERVICES: usize = 256;
/// The most address prefixes in one configuration, counting every list.
pub const MAX_PREFIXES: usize = 4096;
/// The most quota groups.
pub const MAX_GROUPS: usize = 256;

/// On BPF, hides a value from the optimiser, which would otherwise check a bound in a form that the
/// verifier does not recognise, or leave out a check that the verifier needs.
#[doc(hidden)]
#[inline(always)]
pub fn opaque(value: usize) -> usize {
    #[cfg(target_arch = "bpf")]
    let mut value = value;
    #[cfg(target_arch = "bpf")]
    // SAFETY: the instruction changes nothing. An empty one would give BTF two lines at one offset.
    unsafe {
        core::arch::asm!("{0} = {0}", inout(reg) value, options(pure, nomem, nostack));
    }
    value
}

/// Property tests that try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
