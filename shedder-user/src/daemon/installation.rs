//! What the daemon has put in the kernel, and changing it in two steps: prepare, then commit.

use anyhow::{Context, Result};

use super::{
    links::{Change, Links},
    plan::Plan,
    reflect::Reflection,
    timed_links::TimedLinks,
};
use crate::{
    config::{Config, Mode},
    datapath::{Counters, Memories, Pins, Program, Staged, TimingHooks},
    rules::Compiled,
};

pub struct Installation {
    program: Program,
    pub links: Links,
    pub timed: TimedLinks,
    pins: Option<Pins>,
    reflection: Reflection,
}

/// A new configuration that no packet is judged by yet. Dropping it undoes all that was done for it.
pub struct Prepared {
    rules: Staged,
    links: Change,
    reflection: Reflection,
}

impl Installation {
    pub fn new(
        mut program: Program,
        timing: Result<TimingHooks>,
        mut pins: Option<Pins>,
        mode: Mode,
        (plan, compiled): (&Plan, &Compiled),
        counters: &Counters,
    ) -> Result<Self> {
        program.install(compiled)?;
        let reflection = Reflection::provide_for(&plan.config)?;
        let mut links = Links::new(mode);
        let change = links.prepare(&plan.config.interfaces, &program, pins.as_ref())?;
        change.take_over(&program)?;
        links.commit(change);
        if let Some(pins) = &mut pins {
            pins.keep_links(links.attached())?;
            pins.keep_counters(counters, &plan.ids)?;
        }
        Ok(Self { program, links, timed: TimedLinks::new(timing), pins, reflection })
    }

    /// Where the engines leave their memories, if anything is pinned.
    pub fn memories(&self) -> Option<Memories> {
        let memories = self.pins.as_ref()?.memories().context("a restart will not be seamless");
        memories.inspect_err(|error| log::warn!("{error:#}")).ok()
    }

    pub fn prepare(&mut self, plan: &Plan, compiled: &Compiled) -> Result<Prepared> {
        // Attaching can stall a NIC, so it comes last.
        Ok(Prepared {
            rules: self.program.stage(compiled)?,
            reflection: Reflection::provide_for(&plan.config)?,
            links: self.links.prepare(&plan.config.interfaces, &self.program, None)?,
        })
    }

    /// Only the first step can fail, and then nothing has changed.
    pub fn commit(&mut self, prepared: Prepared) -> Result<()> {
        self.program.switch(prepared.rules)?;
        self.links.commit(prepared.links);
        self.reflection.absorb(prepared.reflection);
        Ok(())
    }

    /// Brings the pins up to date, with the names of `renamed` if it is given.
    pub fn pin(&mut self, renamed: Option<&Plan>) {
        let Some(pins) = &mut self.pins else { return };
        let names = renamed.map_or(Ok(()), |plan| pins.record(&plan.ids));
        let pinned = names.and_then(|()| pins.keep_links(self.links.attached()));
        if let Err(error) = pinned.context("a restart will not be seamless") {
            log::warn!("{error:#}");
        }
    }

    /// Attaches again where a link was lost. `changed` says that the kernel reported a change to some interface.
    pub fn repair_links(&mut self, changed: bool) {
        let has_moved = self.links.repair(&self.program, changed);
        self.timed.follow(&self.links, changed || has_moved);
        if self.links.keep_first(&self.program) || has_moved {
            self.pin(None);
        }
    }

    /// Times the requests that a configuration in force asks for.
    pub fn time(&mut self, config: &Config) {
        self.timed.configure(config, &self.links);
        self.repair_links(false);
    }

    pub fn leave(mut self) {
        if self.pins.is_some() {
            self.reflection.leave_on();
            self.links.leave();
            log::info!(
                "stopping; the pinned program stays attached, and admits everything within 2 s"
            );
        } else {
            drop(self.links);
            log::info!("detached");
        }
    }
}
