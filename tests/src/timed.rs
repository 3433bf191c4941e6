//! Request timing with no daemon, so that its events can be looked at.

use anyhow::{Context, Result};
use shedder::{
    clock,
    config::{Mode, Source},
    datapath::{Hook, Link, Loaded, Program, Timing, TimingLink},
    engine::observation::Requests,
    observe::Conversations,
    rules::{Ids, compile},
    sockets::interface::{self, Interface},
};
use shedder_common::{connection::Sampling, rules::ServiceId};

use crate::host::{Host, NIC};

pub fn find_interface(host: &Host, name: &str) -> Result<Interface> {
    let found = host.enter(interface::list)?.into_iter().find(|found| found.name == name);
    found.with_context(|| format!("no interface {name}"))
}

/// The programs of a configuration with one service, with the XDP program on a host's [`NIC`].
pub struct Timed {
    pub timing: Timing,
    conversations: Conversations,
    service: ServiceId,
    _loaded: (Link, Loaded),
}

impl Timed {
    pub fn new(host: &Host, config: &str) -> Result<Self> {
        let config = Source::default().parse(config)?;
        let ids = Ids::default().carried_to(&config);
        let (mut loaded, nic) = (Program::load(Mode::Native)?, find_interface(host, NIC)?);
        loaded.program.install(&compile(&config, &ids)?)?;
        let link = host.enter(|| Link::attach(&loaded.program, &nic, Mode::Native))?;
        Ok(Self {
            timing: loaded.program.load_timing()?,
            conversations: Conversations::default(),
            service: ids.service(&config.services[0].name),
            _loaded: (link, loaded),
        })
    }

    /// Times requests on [`NIC`], by `hook` or else as the daemon would.
    pub fn attach(&self, host: &Host, hook: Option<Hook>) -> Result<TimingLink> {
        let (hooks, nic) = (&self.timing.hooks, find_interface(host, NIC)?);
        host.enter(|| hooks.attach_by(&nic, Mode::Native, hook))
    }

    /// What has happened since the last call, and the sampling that the daemon would change to.
    pub fn tick(&mut self) -> (Requests, Option<Sampling>) {
        let now = clock::now();
        let drained = self.timing.feed.drain(now);
        if drained.has_gaps {
            self.conversations.forget_all(clock::now());
        }
        let change = self.conversations.hear(now, drained.events).pop();
        (self.conversations.take(self.service), change.map(|(_, sampling)| sampling))
    }

    pub fn set_sampling(&mut self, sampling: Sampling) -> Result<()> {
        self.timing.feed.set_sampling(self.service, sampling)
    }
}
