//! What both directions of a connection share: its protocol, and whose turn it is.

use bytemuck::{Pod, Zeroable};

use super::marks::Marks;
use crate::word::{Flag, Volatile};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Protocol(u8);

impl Protocol {
    pub const UNDECIDED: Self = Self(0);
    pub const HTTP1: Self = Self(1);
    pub const HTTP2: Self = Self(2);
    pub const POSTGRES: Self = Self(3);
    pub const MYSQL: Self = Self(4);
    pub const REDIS: Self = Self(5);

    // Those whose requests are guessed.
    pub const TLS: Self = Self(6);
    pub const UNKNOWN: Self = Self(7);
    /// What HTTP has become after a 101.
    pub const UPGRADED: Self = Self(8);
    /// Its opening was not seen, so each turn is a chance to recognise it.
    pub const OLDER: Self = Self(9);

    // Those that are not read.
    /// Until a turn that it can be recognised by.
    pub const LOST: Self = Self(10);
    /// Until a turn that is in the sample.
    pub const RESTING: Self = Self(11);
    /// It has no more requests: a subscription, replication or a cancel.
    pub const SILENT: Self = Self(12);

    #[inline(always)]
    pub const fn is_guessed(self) -> bool {
        Self::TLS.0 <= self.0 && self.0 <= Self::OLDER.0
    }

    #[inline(always)]
    pub const fn is_read(self) -> bool {
        self.0 < Self::LOST.0
    }

    /// Text costs the most to read, and is easily recognised again.
    #[inline(always)]
    pub const fn is_text(self) -> bool {
        matches!(self, Self::HTTP1 | Self::REDIS)
    }
}

#[derive(Zeroable)]
#[repr(C)]
pub(crate) struct Dialog {
    /// The messages that are due an answer, and those that have had it. Each side counts one.
    pub asked: Volatile<u16>,
    pub answered: Volatile<u16>,
    /// The last message whose answer has a form of its own, and which: the reader's choice, or zero.
    special: Volatile<u16>,
    special_form: Volatile<u8>,
    pub protocol: Volatile<Protocol>,
    /// The reader's own, or [`Self::READY`].
    pub phase: Volatile<u8>,
    pub is_transacting: Flag,
    /// It may have transactions that cannot be seen.
    pub may_be_database: Flag,
    /// It was recognised in mid-stream, and no exchange has yet borne that out.
    pub is_on_probation: Flag,
}

impl Dialog {
    pub const READY: u8 = 0;

    #[inline(always)]
    pub fn start(&self, protocol: Protocol, phase: u8) {
        self.answered.set(self.asked.get());
        self.special_form.set(0);
        self.phase.set(phase);
        self.is_transacting.set(false);
        self.is_on_probation.set(false);
        self.protocol.set(protocol);
    }

    #[inline(always)]
    pub fn owed(&self) -> u16 {
        self.asked.get().wrapping_sub(self.answered.get())
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.owed() == 0 && !self.is_transacting.get()
    }

    /// A message begins that is due an answer. It begins a request unless one is open.
    #[inline(always)]
    pub fn ask(&self) -> Marks {
        let was_idle = self.is_idle();
        if self.owed() == 0 {
            self.special_form.set(0);
        }
        self.asked.set(self.asked.get().wrapping_add(1));
        // There is no room to count further.
        Marks::BEGUN.when(was_idle) | Marks::LOST.when(self.owed() == u16::MAX)
    }

    /// Notes the form of the last message's answer. There is room for one.
    #[inline(always)]
    pub fn expect_form(&self, form: u8) -> Marks {
        let age = self.asked.get().wrapping_sub(self.special.get());
        let is_taken = self.special_form.get() != 0 && age < self.owed();
        self.special.set(self.asked.get());
        self.special_form.set(form);
        Marks::LOST.when(is_taken)
    }

    /// The form of the answer that is due next, or zero.
    #[inline(always)]
    pub fn form(&self) -> u8 {
        let is_next = self.special.get() == self.answered.get().wrapping_add(1);
        if is_next { self.special_form.get() } else { 0 }
    }

    /// An answer has ended.
    #[inline(always)]
    pub fn settle(&self) -> Marks {
        self.answered.set(self.answered.get().wrapping_add(1));
        match (self.owed(), self.is_transacting.get()) {
            (0, false) => Marks::COMPLETED | Marks::BREAK,
            (0, true) => Marks::PAUSED | Marks::BREAK,
            _ => Marks::NONE,
        }
    }

    #[inline(always)]
    pub fn fall_silent(&self) -> Marks {
        self.start(Protocol::SILENT, Self::READY);
        Marks::DROPPED
    }
}
