//! The unit of all state that CPUs share.

use core::cell::UnsafeCell;

use bytemuck::{Pod, Zeroable};

/// Nanoseconds.
pub type Nanos = u64;

/// A word that other CPUs may change at any time. Natively it is used from one thread.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Word(UnsafeCell<u64>);

// SAFETY: the only field is a `u64`, for which zero is valid.
unsafe impl Zeroable for Word {}

impl Word {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: the cell is aligned and no reference into it exists; BPF loads a word whole.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        // SAFETY: as in `get`.
        unsafe { self.0.get().write_volatile(value) }
    }

    /// Adds without losing what other CPUs add at the same time.
    #[inline(always)]
    pub fn add(&self, amount: u64) {
        #[cfg(target_arch = "bpf")]
        // SAFETY: the cell is an aligned word of map memory, which an atomic add requires.
        unsafe {
            core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) self.0.get(), in(reg) amount);
        }
        #[cfg(not(target_arch = "bpf"))]
        self.set(self.get().wrapping_add(amount));
    }
}

/// Like a [`Word`], for a smaller number that is only read and written.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Volatile<T>(UnsafeCell<T>);

// SAFETY: the only field is a `T`.
unsafe impl<T: Zeroable> Zeroable for Volatile<T> {}

impl<T: Pod> Volatile<T> {
    #[inline(always)]
    pub(crate) fn get(&self) -> T {
        // SAFETY: the cell is aligned, no reference into it exists, and any bits are a `T`.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub(crate) fn set(&self, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.0.get().write_volatile(value) }
    }
}

/// A [`Volatile`] truth.
#[derive(Debug, Default, Zeroable)]
#[repr(transparent)]
pub(crate) struct Flag(Volatile<u8>);

impl Flag {
    #[inline(always)]
    pub(crate) fn get(&self) -> bool {
        self.0.get() != 0
    }

    #[inline(always)]
    pub(crate) fn set(&self, value: bool) {
        self.0.set(value.into());
    }
}
