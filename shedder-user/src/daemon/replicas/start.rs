//! The replicas thread, and the supervisor's end of it.

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::JoinHandle,
    time::Duration,
};

use anyhow::Result;
use tokio::sync::watch;

use super::{keeper::Keeper, roster::Roster};
use crate::{
    config::{Attach, Config, Source},
    daemon::{pace::Pace, threads},
    datapath::Program,
    kubernetes::{self, Cluster, Complaints},
    privileges::{self, Capability},
    text,
};

/// A new container is to be protected within a second.
const PACE: Pace = Pace::between(Duration::from_millis(200), Duration::from_millis(600));

enum Message {
    Configure(Arc<Config>),
    Cluster(Cluster),
    Stop,
}

/// The default is for a daemon that attaches inside nothing.
#[derive(Default)]
pub struct Replicas {
    inbox: Option<Sender<Message>>,
    /// The keeper's is the first.
    handles: Vec<JoinHandle<()>>,
}

impl Replicas {
    /// Nothing is attached until it is configured.
    pub fn start(
        program: &mut Program,
        source: &Source,
        written: &Config,
        kept: Capability,
    ) -> Result<(Self, watch::Receiver<Arc<Roster>>)> {
        let (outbox, rosters) = watch::channel(Arc::default());
        if !source.kubernetes && !written.has_service(Attach::Inside) {
            return Ok((Self::default(), rosters));
        }
        privileges::require(
            &[Capability::SYS_ADMIN, Capability::SYS_PTRACE],
            "attaching inside containers",
        )?;
        let (inbox, messages) = mpsc::channel();
        let (mut handles, mut complaints) = (Vec::new(), None);
        if source.kubernetes {
            let inbox = inbox.clone();
            let (watcher, to_pods) = kubernetes::watcher(source.clone(), move |it| {
                _ = inbox.send(Message::Cluster(it))
            })?;
            // It reads outsiders' text, and needs no privilege but to read its credentials.
            handles.push(threads::spawn(
                "kubernetes",
                kept & Capability::DAC_READ_SEARCH,
                || {},
                watcher,
            )?);
            complaints = Some(to_pods);
        }
        let keeper = Keeper::new(program.load_inside()?);
        let work = move || run(keeper, &messages, &outbox, complaints.as_ref());
        handles.insert(0, threads::spawn("replicas", kept, || {}, work)?);
        Ok((Self { inbox: Some(inbox), handles }, rosters))
    }

    pub fn is_running(&self) -> bool {
        self.inbox.is_some()
    }

    pub fn are_alive(&self) -> bool {
        !self.handles.iter().any(JoinHandle::is_finished)
    }

    pub fn configure(&self, written: &Arc<Config>) {
        // A thread that has gone ends the daemon.
        self.inbox.iter().for_each(|inbox| _ = inbox.send(Message::Configure(written.clone())));
    }

    /// Returns once everything is detached.
    pub fn stop(self) {
        self.inbox.iter().for_each(|inbox| _ = inbox.send(Message::Stop));
        self.handles.into_iter().take(1).for_each(|keeper| _ = keeper.join());
    }
}

fn run(
    mut keeper: Keeper,
    messages: &Receiver<Message>,
    outbox: &watch::Sender<Arc<Roster>>,
    complaints: Option<&Complaints>,
) {
    let (mut pace, mut written, mut cluster, mut refusals) =
        (PACE, None, Cluster::default(), Vec::new());
    loop {
        let first = match messages.recv_timeout(pace.wait()) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        for message in first.into_iter().chain(messages.try_iter()) {
            match message {
                Message::Configure(config) => written = Some(config),
                Message::Cluster(news) => cluster = news,
                Message::Stop => return,
            }
            pace.hurry();
        }
        let mut findings = None;
        pace.when_due(|now| findings = written.as_ref().map(|it| keeper.round(now, it, &cluster)));
        let Some(findings) = findings else { continue };
        if findings.is_unfinished {
            pace.hurry();
        }
        for refusal in findings.refusals.iter().filter(|it| !refusals.contains(*it)) {
            complaints.into_iter().for_each(|complaints| _ = complaints.send(refusal.clone()));
        }
        refusals = findings.refusals;
        let earlier = outbox.borrow().clone();
        if *earlier != findings.roster {
            announce(&earlier, &findings.roster);
            outbox.send_replace(Arc::new(findings.roster));
        }
    }
}

fn announce(earlier: &Roster, roster: &Roster) {
    for (one, other, what) in
        [(roster, earlier, "protected"), (earlier, roster, "no longer protected")]
    {
        for replica in one.members.iter().map(|member| &member.replica) {
            let is_it = |it: &crate::config::Replica| {
                (&it.service, &it.name) == (&replica.service, &replica.name)
            };
            if !other.members.iter().any(|member| is_it(&member.replica)) {
                log::info!(
                    "service {}: {what}",
                    text::replica_label(&replica.service, &replica.name)
                );
            }
        }
    }
    for warning in roster.warnings.iter().filter(|it| !earlier.warnings.contains(it)) {
        log::warn!("{warning}");
    }
}
