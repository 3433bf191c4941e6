//! Keeping the programs that time requests wherever the admission program is, and on the loopback.

use std::collections::BTreeMap;

use anyhow::Result;

use super::links::Links;
use crate::{
    config::{Config, Mode},
    datapath::{TimingHooks, TimingLink, remove_leftover_filters},
    engine::Known,
    sockets::interface::{self, Interface},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    /// By the interface's index.
    Protected(u32),
    Loopback,
}

pub struct TimedLinks {
    /// The programs, or why they did not load.
    hooks: Result<TimingHooks, String>,
    has_observed_ports: bool,
    /// Each place's link, or why it has none.
    links: BTreeMap<Place, Result<TimingLink, String>>,
    has_news: bool,
}

fn untimed(why: &str) -> String {
    format!(
        "requests are not timed, so an overload inside a server may go unseen, and only new connections are shed: {why}"
    )
}

impl TimedLinks {
    pub fn new(hooks: Result<TimingHooks>) -> Self {
        if let Err(error) = remove_leftover_filters() {
            log::warn!("{error:#}");
        }
        let hooks = hooks.map_err(|error| format!("{error:#}"));
        if let Err(why) = &hooks {
            log::warn!("{}", untimed(why));
        }
        Self { hooks, has_observed_ports: false, links: BTreeMap::new(), has_news: true }
    }

    pub fn configure(&mut self, config: &Config, admitting: &Links) {
        self.has_observed_ports =
            config.services.iter().any(|it| !it.observe_ports.is_empty() && it.replica.is_none());
        self.follow(admitting, true);
    }

    /// Attaches wherever a link is missing. A failure is tried again only if something has `changed`.
    pub fn follow(&mut self, admitting: &Links, changed: bool) {
        let Ok(hooks) = &self.hooks else { return };
        let is_broken = |link: &Result<TimingLink, _>| link.as_ref().is_ok_and(|it| !it.is_whole());
        let broken = self.links.extract_if(.., |_, link| is_broken(link)).count();
        self.has_news |= broken > 0;
        // On a node, every pod's veth is an event and lengthens the list.
        let is_unused = self.links.is_empty()
            && !self.has_observed_ports
            && admitting.attached().next().is_none();
        if is_unused || !changed && broken == 0 {
            return;
        }
        let Ok(present) = interface::list() else { return };
        let protected: BTreeMap<u32, Mode> =
            admitting.attached().filter_map(|link| Some((link.interface()?, link.mode))).collect();
        let place = |interface: &Interface| match protected.contains_key(&interface.index) {
            true => Some(Place::Protected(interface.index)),
            false => (interface.is_loopback && self.has_observed_ports).then_some(Place::Loopback),
        };
        let wanted: BTreeMap<_, _> =
            present.iter().filter_map(|it| Some((place(it)?, it))).collect();
        let unwanted = self.links.extract_if(.., |place, _| !wanted.contains_key(place));
        self.has_news |= unwanted.count() > 0;
        for (place, interface) in wanted {
            let has_failed = match self.links.get(&place) {
                Some(Ok(_)) => continue,
                earlier => earlier.is_some(),
            };
            let link = match place {
                Place::Protected(index) => hooks.attach(interface, protected[&index]),
                Place::Loopback => hooks.attach_loopback(interface),
            };
            let link = link.map_err(|error| format!("{error:#}"));
            match &link {
                Ok(link) => log::info!("timing requests on {}, by {}", interface.name, link.hook),
                Err(why) if !has_failed => log::warn!("{}", untimed(why)),
                Err(_) => {}
            }
            self.has_news |= link.is_ok() || !has_failed;
            self.links.insert(place, link);
        }
    }

    fn faults(&self) -> impl Iterator<Item = &str> {
        let of_links = self.links.values().filter_map(|link| link.as_ref().err());
        self.hooks.as_ref().err().into_iter().chain(of_links).map(String::as_str)
    }

    /// Whether requests are timed on any protected interface, if links have changed since the last call.
    pub fn take_news(&mut self) -> Option<Known<()>> {
        let is_timed =
            self.links.iter().any(|(place, link)| *place != Place::Loopback && link.is_ok());
        std::mem::take(&mut self.has_news).then(|| match is_timed {
            true => Ok(()),
            false => Err(self.faults().next().unwrap_or("no interface is attached").into()),
        })
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.faults().map(untimed)
    }
}
