//! Closing open connections. Only one whose tier the XDP program recorded is ever a candidate.

use std::{collections::HashMap, io};

use shedder_common::{Tier, packet::Tuple};

use crate::{
    config::Service,
    datapath::OpenTiers,
    engine::EvictionOrder,
    sockets::{Diag, Socket, SocketId},
};

/// What eviction has done, by tier.
#[derive(Clone, Debug, Default)]
pub struct Closed {
    pub evicted: [u64; 4],
    pub would_evict: [u64; 4],
    pub failure: Option<String>,
}

#[derive(Clone, Copy)]
enum Known {
    /// Kept here because the kernel's table forgets in time.
    Tier(Tier),
    /// Of unknown tier, or already counted by a dry run.
    Spared,
}

#[derive(Default)]
pub struct Evictor {
    known: HashMap<u64, Known>,
    /// For each tier, with the busiest last.
    candidates: [Vec<SocketId>; 4],
    closed: Closed,
}

/// One pass over the open connections.
pub struct Review<'a> {
    evictor: &'a mut Evictor,
    tiers: &'a [Tier],
    table: &'a OpenTiers,
    known: HashMap<u64, Known>,
    found: Vec<(std::time::Duration, Tier, SocketId)>,
}

impl Review<'_> {
    pub fn consider(&mut self, socket: &Socket) {
        // One that is still in the accept queue costs the server nothing yet.
        if self.tiers.is_empty() || socket.inode == 0 {
            return;
        }
        let known = self.evictor.known.get(&socket.id.cookie()).copied().unwrap_or_else(|| {
            self.table
                .tier(&Tuple::new(socket.id.peer(), socket.id.local()))
                .map_or(Known::Spared, Known::Tier)
        });
        self.known.insert(socket.id.cookie(), known);
        if let Known::Tier(tier) = known
            && self.tiers.contains(&tier)
        {
            let info = socket.info.unwrap_or_default();
            self.found.push((info.since_data_received.min(info.since_data_sent), tier, socket.id));
        }
    }

    pub fn finish(mut self) {
        self.found.sort_unstable_by_key(|(idle, ..)| std::cmp::Reverse(*idle));
        let of_tier = |wanted| {
            self.found.iter().filter(|found| found.1 == wanted).map(|found| found.2).collect()
        };
        (self.evictor.known, self.evictor.candidates) = (self.known, Tier::ALL.map(of_tier));
    }
}

impl Evictor {
    pub fn review<'a>(&'a mut self, tiers: &'a [Tier], table: &'a OpenTiers) -> Review<'a> {
        Review { evictor: self, tiers, table, known: HashMap::new(), found: Vec::new() }
    }

    pub fn closed(&self) -> Closed {
        self.closed.clone()
    }

    pub fn evictable(&self) -> [usize; 4] {
        self.candidates.each_ref().map(Vec::len)
    }

    pub fn close(
        &mut self,
        service: &Service,
        EvictionOrder { tier, count }: EvictionOrder,
        diag: io::Result<&mut Diag>,
    ) {
        let candidates = &mut self.candidates[tier.index()];
        let chosen = candidates.split_off(candidates.len().saturating_sub(count));
        if !service.evict.contains(&tier) || chosen.is_empty() {
            return;
        }
        let name = &service.name;
        if service.dry_run {
            self.known.extend(chosen.iter().map(|id| (id.cookie(), Known::Spared)));
            self.closed.would_evict[tier.index()] += chosen.len() as u64;
            log::info!(
                "service {name}: would close {} open {tier} connections (dry run)",
                chosen.len()
            );
            return;
        }
        let mut closed = 0;
        let outcome = diag.and_then(|diag| {
            chosen
                .iter()
                .try_for_each(|id| diag.destroy(id).map(|was_open| closed += u64::from(was_open)))
        });
        self.closed.evicted[tier.index()] += closed;
        self.closed.failure = outcome.err().map(|error| {
            format!("cannot evict: {error}; it needs CAP_NET_ADMIN and a kernel with CONFIG_INET_DIAG_DESTROY")
        });
        match &self.closed.failure {
            None => log::info!(
                "service {name}: closed {closed} open {tier} connections, since the overload goes on"
            ),
            Some(why) => {
                log::error!("service {name}: {why}");
                // With nothing that can be closed, higher tiers must not stay shielded.
                self.known.values_mut().for_each(|known| *known = Known::Spared);
                self.candidates = Default::default();
            }
        }
    }
}
