//! A thread's state for each service, which follows the service's name across reloads.

use shedder_common::rules::ServiceId;

use crate::daemon::plan::{Plan, Slot};

pub struct PerService<T>(pub Vec<(Slot, T)>);

impl<T> Default for PerService<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> PerService<T> {
    /// Keeps the state of the services that stay, and returns the ids of those that go.
    pub fn configure(&mut self, plan: &Plan, mut new: impl FnMut(&Slot) -> T) -> Vec<ServiceId> {
        let mut earlier = std::mem::take(&mut self.0);
        for slot in plan.slots.iter() {
            let known = earlier.iter().position(|(known, _)| known.is(slot));
            let state = known.map_or_else(|| new(slot), |at| earlier.swap_remove(at).1);
            self.0.push((slot.clone(), state));
        }
        earlier.into_iter().map(|(slot, _)| slot.id).collect()
    }

    /// `None` if a message has outlived its service.
    pub fn get(&mut self, slot: &Slot) -> Option<&mut T> {
        self.0.iter_mut().find(|(known, _)| known.is(slot)).map(|(_, state)| state)
    }

    pub fn by_index(&mut self, index: usize) -> Option<&mut T> {
        self.0.iter_mut().find(|(slot, _)| slot.id.index() == index).map(|(_, state)| state)
    }
}
