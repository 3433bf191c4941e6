//! Keeping the program attached to the configured interfaces as they come and go.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail};

use crate::{
    config::{InterfaceName, Mode},
    datapath::{Link, Pins, Program},
    sockets::interface::{self, Interface},
    status::InterfaceStatus,
    text,
};

pub struct Links {
    mode: Mode,
    /// Each interface's link, or why it has none.
    links: BTreeMap<InterfaceName, Result<Link, String>>,
}

/// A new set of interfaces. Dropping it undoes all that was done for it.
pub struct Change {
    wanted: Vec<InterfaceName>,
    attached: Vec<(InterfaceName, Link)>,
    /// Pinned links, which still run the last daemon's program.
    inherited: Vec<(InterfaceName, Link)>,
}

fn find<'a>(present: &'a [Interface], name: &InterfaceName) -> Result<&'a Interface> {
    present.iter().find(|interface| interface.is_named(name.as_str())).ok_or_else(|| {
        let names = text::list(present.iter().take(20).map(|interface| &interface.name));
        anyhow!("there is no interface {name}; this network namespace has {names}")
    })
}

fn log_attached(name: &InterfaceName, link: &Link) {
    let hook = link.hook().map(|hook| format!(", by {hook}")).unwrap_or_default();
    let why = link.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
    log::info!("attached to {name} in {} mode{hook}{why}", link.mode);
}

/// Why `auto` is in a pinned link's mode. It keeps any, since a change could leave a gap.
fn why_inherited(link: &Link, interface: &Interface) -> Option<String> {
    let chosen = match link.mode {
        Mode::Native if link.slowdown.is_none() => return None,
        Mode::Tc => Link::why_not_native(interface),
        _ => None,
    };
    chosen.or_else(|| Some("the pinned link is in that mode".into()))
}

impl Change {
    /// Puts `program` on the pinned links.
    pub fn take_over(&self, program: &Program) -> Result<()> {
        self.inherited.iter().try_for_each(|(_, link)| link.switch_to(program))
    }
}

impl Links {
    pub fn new(mode: Mode) -> Self {
        Self { mode, links: BTreeMap::new() }
    }

    /// Attaches to those of `wanted` that are new.
    pub fn prepare(
        &self,
        wanted: &[InterfaceName],
        program: &Program,
        pins: Option<&Pins>,
    ) -> Result<Change> {
        let present = interface::list().context("cannot list the interfaces")?;
        let new = wanted.iter().filter(|name| !self.links.contains_key(name));
        // Attaching can stall a NIC, so a misspelt name is found before any is touched.
        let new: Vec<_> =
            new.map(|name| Ok((name.clone(), find(&present, name)?))).collect::<Result<_>>()?;
        let mut change =
            Change { wanted: wanted.into(), attached: Vec::new(), inherited: Vec::new() };
        for (name, interface) in new {
            match pins.and_then(|pins| pins.link(interface)) {
                Some(link) if self.mode != Mode::Auto && link.mode != self.mode => bail!(
                    "the pinned program is on {name} in {} mode; keep that mode, or run `shedder detach` first",
                    link.mode
                ),
                Some(mut link) => {
                    link.reason =
                        why_inherited(&link, interface).filter(|_| self.mode == Mode::Auto);
                    change.inherited.push((name, link));
                }
                None => change.attached.push((name, Link::attach(program, interface, self.mode)?)),
            }
        }
        Ok(change)
    }

    /// Keeps the new links, and detaches from the interfaces that are no longer wanted.
    pub fn commit(&mut self, change: Change) {
        for (name, link) in change.inherited {
            log::info!("took over the pinned link on {name}, in {} mode", link.mode);
            self.links.insert(name, Ok(link));
        }
        for (name, link) in change.attached {
            log_attached(&name, &link);
            self.links.insert(name, Ok(link));
        }
        for (name, _) in self.links.extract_if(.., |name, _| !change.wanted.contains(name)) {
            log::info!("detached from {name}");
        }
    }

    /// Attaches again wherever a link has been lost. Returns whether any link changed.
    pub fn repair(&mut self, program: &Program, changed: bool) -> bool {
        let index = |link: &Result<Link, String>| link.as_ref().ok().and_then(Link::interface);
        if (!changed || self.links.is_empty())
            && self.links.values().all(|link| index(link).is_some())
        {
            return false;
        }
        let Ok(present) = interface::list() else { return false };
        let mut any_changed = false;
        for (name, link) in &mut self.links {
            let interface = find(&present, name);
            if index(link)
                .is_some_and(|index| interface.as_ref().is_ok_and(|found| found.index == index))
            {
                continue;
            }
            let attempt = interface.and_then(|found| Link::attach(program, found, self.mode));
            match (&attempt, &*link) {
                (Ok(new), _) => log_attached(name, new),
                (Err(error), Ok(_)) => {
                    log::warn!("detached from {name}, and trying again: {error:#}")
                }
                (Err(_), Err(_)) => {}
            }
            any_changed |= attempt.is_ok() || link.is_ok();
            *link = attempt.map_err(|error| format!("{error:#}"));
        }
        any_changed
    }

    /// Gets ahead of the programs that have been put before ours at tc. Returns whether any link changed.
    pub fn keep_first(&mut self, program: &Program) -> bool {
        let mut any_changed = false;
        for (name, link) in &mut self.links {
            if let Ok(link) = link
                && link.is_overtaken()
                && let Some(interface) = link.interface().and_then(interface::get)
            {
                match link.move_to_front(program, &interface) {
                    Ok(()) => log::debug!("moved ahead of another tc program on {name}"),
                    Err(error) => log::warn!("{error:#}"),
                }
                any_changed = true;
            }
        }
        any_changed
    }

    /// Leaves the programs attached for a successor.
    pub fn leave(self) {
        self.links.into_values().flatten().for_each(Link::leave);
    }

    pub fn attached(&self) -> impl Iterator<Item = &Link> {
        self.links.values().flatten()
    }

    pub fn received_packets(&self) -> u64 {
        self.attached()
            .filter_map(|link| Some(interface::get(link.interface()?)?.received_packets))
            .sum()
    }

    pub fn status(&self) -> Vec<InterfaceStatus> {
        let status = |(name, link): (&InterfaceName, &Result<Link, String>)| InterfaceStatus {
            name: name.to_string(),
            attached: link.is_ok(),
            mode: link.as_ref().ok().map(|link| link.mode.to_string()),
        };
        self.links.iter().map(status).collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.links.iter().filter_map(|(name, link)| match link {
            Ok(link) if link.is_outranked() => Some(format!(
                "other tc filters run first on {name}, and what they take is not judged; give them a priority above 1"
            )),
            Ok(Link { mode: Mode::Generic, reason: Some(why), .. }) => Some(format!(
                "{name} is in generic mode, which turns GRO off: {why}; run `shedder detach` and start again"
            )),
            Ok(_) => None,
            Err(why) => Some(format!("{name} is not protected: {why}")),
        })
    }

    /// Why a mode is not native, or what native costs.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.links.iter().filter_map(|(name, link)| match link.as_ref().ok()? {
            Link { mode: Mode::Tc, reason: Some(why), .. } => {
                Some(format!("{name} is in tc mode: {why}"))
            }
            Link { slowdown: Some(cost), reason: Some(why), .. } => {
                Some(format!("{name}: {cost}, but {why}; run `shedder detach` and start again"))
            }
            link => link.slowdown.as_ref().map(|cost| format!("{name}: {cost}; use --mode auto")),
        })
    }
}
