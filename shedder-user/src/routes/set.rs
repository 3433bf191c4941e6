//! Sets of routes, by their places in the configuration.

use std::{
    array::from_fn,
    ops::{BitAnd, BitOr},
};

use crate::config::MAX_ROUTES;

#[derive(Clone, Copy, Debug, Default)]
pub struct Set([u64; MAX_ROUTES / 64]);

impl Set {
    pub const ALL: Self = Self([u64::MAX; _]);

    pub fn insert(&mut self, route: usize) {
        self.0[route / 64] |= 1 << (route % 64);
    }

    pub fn first(&self) -> Option<usize> {
        let word = self.0.iter().position(|word| *word != 0)?;
        Some(64 * word + self.0[word].trailing_zeros() as usize)
    }
}

impl BitAnd for Set {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(from_fn(|word| self.0[word] & other.0[word]))
    }
}

impl BitOr for Set {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(from_fn(|word| self.0[word] | other.0[word]))
    }
}

/// The routes that match however a backend reads the request, and those that match for some backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct Matches {
    pub surely: Set,
    pub maybe: Set,
}

impl Matches {
    pub fn certain(routes: Set) -> Self {
        Self { surely: routes, maybe: routes }
    }

    /// Of two readings, either of which a backend may take.
    pub fn or(self, other: Self) -> Self {
        Self { surely: self.surely & other.surely, maybe: self.maybe | other.maybe }
    }

    /// Of two keys, both of which must match.
    pub fn and(self, other: Self) -> Self {
        Self { surely: self.surely & other.surely, maybe: self.maybe & other.maybe }
    }
}
