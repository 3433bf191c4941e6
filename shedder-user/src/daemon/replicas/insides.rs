//! Keeping the programs attached to the interfaces of one container's network namespace.

use std::{collections::BTreeMap, fs, io, time::Duration};

use anyhow::{Context, Result};

use crate::{
    daemon::reflect,
    datapath::{InsideHooks, InsideLink, Treatment, remove_leftover_filters},
    sockets::{
        Namespace,
        interface::{self, Framing, Interface},
    },
};

/// All that is wanted in a namespace.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    pub namespace: Namespace,
    pub treatment: Treatment,
    pub inherits: bool,
    /// When it was last looked into, which is when its links are checked too.
    pub seen_at: Duration,
}

#[derive(Default)]
pub struct Inside {
    /// By the interface's index.
    links: BTreeMap<u32, InsideLink>,
    /// What was last brought about, and when.
    done: Option<(Treatment, bool, Duration)>,
    pub failure: Option<String>,
}

impl Inside {
    pub fn is_due(&self, wanted: &Wanted) -> bool {
        self.done != Some((wanted.treatment, wanted.inherits, wanted.seen_at))
    }

    pub fn is_new(&self) -> bool {
        self.done.is_none()
    }

    pub fn untimed(&self) -> Option<String> {
        self.links.values().find_map(|link| link.untimed.clone())
    }

    pub fn bring_about(&mut self, wanted: &Wanted, hooks: &InsideHooks) {
        let outcome = wanted.namespace.enter(|| Ok(self.attach(wanted, hooks)));
        let outcome = outcome.map_err(|error: io::Error| error.into()).and_then(|it| it);
        // A container that has just gone is no fault.
        self.failure =
            outcome.err().filter(|_| wanted.namespace.is_current()).map(|it| format!("{it:#}"));
        self.done = Some((wanted.treatment, wanted.inherits, wanted.seen_at));
    }

    fn attach(&mut self, wanted: &Wanted, hooks: &InsideHooks) -> Result<()> {
        match self.done {
            None => _ = remove_leftover_filters()?,
            Some((earlier, ..)) if earlier != wanted.treatment => self.links.clear(),
            Some(_) => self.links.retain(|_, link| link.is_whole()),
        }
        let is_wanted = |it: &Interface| match it.is_loopback {
            true => wanted.treatment.home.is_some(),
            false => it.framing != Framing::Other,
        };
        let usable = interface::list()?.into_iter().filter(|it| it.is_up && is_wanted(it));
        for interface in usable {
            if let std::collections::btree_map::Entry::Vacant(place) =
                self.links.entry(interface.index)
            {
                place.insert(hooks.attach(&interface, wanted.treatment)?);
            }
        }
        if wanted.inherits {
            fs::write(reflect::SWITCH, "1")
                .context("cannot set its net.ipv4.tcp_reflect_tos, for `inherit`")?;
        }
        Ok(())
    }
}
