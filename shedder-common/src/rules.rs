//! A configuration compiled into one immutable block that the verdict reads without locks.

use bytemuck::{Pod, Zeroable};

use crate::{Dscp, MAX_GROUPS, MAX_PREFIXES, MAX_SERVICES, Tier, packet::Address, quota::Quota};

/// Search tree nodes. Every prefix makes at most two; the rest are for destinations on many ports.
pub const MAX_NODES: usize = 1 << 15;
/// The depth of a balanced tree with that many nodes.
const MAX_DEPTH: usize = 15;

/// A service's index in the maps. It stays the same across reloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServiceId(u8);

impl ServiceId {
    #[inline(always)]
    pub const fn from_bits(bits: u64) -> Self {
        Self((bits % MAX_SERVICES as u64) as u8)
    }

    #[inline(always)]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// A quota group's index in the maps. It stays the same across reloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u8);

impl GroupId {
    #[inline(always)]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// What counts as a new connection on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Protocol {
    Tcp = 1,
    Quic = 2,
    Udp = 3,
}

/// How a TCP connection is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Drop,
    Reset,
    Http503,
}

/// A place in a search tree: a node to visit, or a 15-bit answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Link(u16);

impl Link {
    const NODE: u16 = 1 << 15;

    pub const fn to_node(index: u16) -> Self {
        Self(index | Self::NODE)
    }

    pub const fn node(self) -> Option<u16> {
        if self.0 & Self::NODE == 0 { None } else { Some(self.0 & !Self::NODE) }
    }

    pub const fn to_answer(answer: u16) -> Self {
        Self(answer & !Self::NODE)
    }
}

/// Splits the address space in two at `pivot`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Node {
    pub pivot: Address,
    pub below: Link,
    pub at_or_above: Link,
    pub padding: u32,
}

/// Where to enter a tree, for each of many equal spans of one family's addresses. It spares the
/// levels that all of a span would go through alike, which is mostly all of them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Entrances {
    /// The first span ends two to the power of `shift` above this, and the last takes all the rest.
    pub base: u64,
    pub shift: u64,
    pub links: [Link; Entrances::SPANS],
}

impl Entrances {
    pub const SPANS: usize = 1 << 12;

    #[inline(always)]
    fn link(&self, key: u64) -> Link {
        if key < self.base {
            return self.links[0];
        }
        let span = (key - self.base) >> (self.shift % 64);
        if span >= Self::SPANS as u64 {
            return self.links[Self::SPANS - 1];
        }
        self.links[crate::opaque(span as usize) % Self::SPANS]
    }
}

/// What is protected at a destination. One number, so that it stays in a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port(u16);

impl Port {
    const PROBED: u16 = 1 << 12;

    pub const fn new(service: ServiceId, protocol: Protocol, tier: Tier) -> Self {
        Self((protocol as u16) << 10 | (service.0 as u16) << 2 | tier as u16)
    }

    /// The same, as a port that the node checks the health of.
    pub const fn probed(self) -> Self {
        Self(self.0 | Self::PROBED)
    }

    #[inline(always)]
    pub const fn is_probed(self) -> bool {
        self.0 & Self::PROBED != 0
    }

    /// The tree answer for this port. Zero stands for an unprotected one.
    pub const fn answer(self) -> u16 {
        self.0
    }

    #[inline(always)]
    pub const fn service(self) -> ServiceId {
        ServiceId::from_bits(self.0 as u64 >> 2)
    }

    #[inline(always)]
    pub const fn is(self, protocol: Protocol) -> bool {
        self.0 >> 10 & 3 == protocol as u16
    }

    #[inline(always)]
    pub const fn tier(self) -> Tier {
        Tier::from_bits(self.0 as u64)
    }
}

/// A tier or none, in three bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct MaybeTier(u8);

impl MaybeTier {
    pub const fn new(tier: Option<Tier>) -> Self {
        match tier {
            Some(tier) => Self(4 | tier as u8),
            None => Self(0),
        }
    }

    #[inline(always)]
    pub const fn get(self) -> Option<Tier> {
        if self.0 & 4 == 0 { None } else { Some(Tier::from_bits(self.0 as u64)) }
    }
}

/// All that the configuration says about one source, for one service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Source {
    flags: u8,
    group: u8,
}

impl Source {
    const EXEMPT: u8 = 1 << 3;
    const TRUSTED: u8 = 1 << 4;
    const GROUPED: u8 = 1 << 5;
    const NODE: u8 = 1 << 6;

    pub fn new(exempt: bool, trusted: bool, rule: Option<Tier>, group: Option<GroupId>) -> Self {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let flags = MaybeTier::new(rule).0
            | flag(exempt, Self::EXEMPT)
            | flag(trusted, Self::TRUSTED)
            | flag(group.is_some(), Self::GROUPED);
        Self { flags, group: group.map_or(0, |group| group.0) }
    }

    /// The same, at one of the node's own addresses.
    pub const fn at_node(self) -> Self {
        Self { flags: self.flags | Self::NODE, ..self }
    }

    #[inline(always)]
    pub const fn is_at_node(self) -> bool {
        self.flags & Self::NODE != 0
    }

    #[inline(always)]
    pub(crate) const fn exempted(self) -> Self {
        Self { flags: self.flags | Self::EXEMPT, ..self }
    }

    #[inline(always)]
    pub const fn is_exempt(self) -> bool {
        self.flags & Self::EXEMPT != 0
    }

    #[inline(always)]
    pub const fn is_trusted(self) -> bool {
        self.flags & Self::TRUSTED != 0
    }

    /// The tier of the first `[[service.rule]]` that matches.
    #[inline(always)]
    pub const fn rule(self) -> Option<Tier> {
        MaybeTier(self.flags).get()
    }

    #[inline(always)]
    pub const fn group(self) -> Option<GroupId> {
        if self.flags & Self::GROUPED == 0 { None } else { Some(GroupId(self.group)) }
    }
}

/// A service's settings that the verdict needs.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Service {
    /// An [`Action`] for each tier, two bits each.
    pub actions: u8,
    pub dry_run: u8,
    pub inherit: u8,
    /// Nonzero if the daemon needs the tier of open connections.
    pub evicts: u8,
    /// Nonzero if a proxy asks about each request, and connections need no token.
    pub decides: u8,
    /// A bit for each tier whose connections need a token, and are dropped without one.
    pub dropped: u8,
    pub retry_after_secs: u16,
    /// How long a turn may be held. Zero unless requests are always shed.
    pub max_hold_millis: u32,
}

impl Service {
    #[inline(always)]
    pub const fn is_asked(&self) -> bool {
        self.decides != 0
    }

    #[inline(always)]
    pub const fn sheds_requests(&self) -> bool {
        self.max_hold_millis != 0
    }

    #[inline(always)]
    pub const fn simply_drops(&self, tier: Tier) -> bool {
        self.dropped >> tier as u8 & 1 != 0
    }

    pub fn pack_actions(actions: [Action; 4]) -> u8 {
        actions.iter().rev().fold(0, |bits, &action| bits << 2 | action as u8)
    }

    #[inline(always)]
    pub const fn action(&self, tier: Tier) -> Action {
        match self.actions >> (2 * tier as u8) & 3 {
            1 => Action::Reset,
            2 => Action::Http503,
            _ => Action::Drop,
        }
    }
}

/// Whose interface a packet is on. Each has ports of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Host,
    /// In a replica's network namespace. The destination address says which.
    Inside,
}

/// The compiled configuration. All zeroes protect nothing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rules {
    pub dscp: [MaybeTier; 64],
    pub untrusted_may_lower: u64,
    /// The time that one reply uses up of the reply budget.
    pub reply_cost_ns: u64,
    pub services: [Service; MAX_SERVICES],
    /// Into the tree that answers with an index into `sources`: by all of an IPv4 address, and by
    /// the upper half of an IPv6 one.
    pub source_tree: [Entrances; 2],
    pub quotas: [[Quota; 4]; MAX_GROUPS],
    /// For each zone, for UDP and TCP, by port: a [`Port`], or a tree of them over the destination address.
    pub ports: [[[Link; 1 << 16]; 2]; 2],
    /// By TCP port: the [`Port`] of a listener that is measured but not shed, or zero.
    pub observed: [u16; 1 << 16],
    /// The same in replicas, as a tree over their addresses.
    pub observed_inside: [Link; 1 << 16],
    /// By TCP port: the features of [`Settings`](crate::maps::Settings) that look at its open connections.
    pub features: [u8; 1 << 16],
    pub nodes: [Node; MAX_NODES],
    pub sources: [[Source; MAX_SERVICES]; MAX_PREFIXES + 1],
}

impl Rules {
    #[inline(always)]
    pub fn port(&self, zone: Zone, tcp: bool, port: u16, destination: Address) -> Option<Port> {
        let [of_udp, of_tcp] = self.ports_in(zone);
        let table = if tcp { of_tcp } else { of_udp };
        let answer = self.search(table[usize::from(port)], destination);
        (answer != 0).then_some(Port(answer as u16))
    }

    /// Whether a TCP port is protected on any address.
    #[inline(always)]
    pub fn lists_tcp(&self, zone: Zone, port: u16) -> bool {
        self.ports_in(zone)[1][usize::from(port)].0 != 0
    }

    #[inline(always)]
    fn ports_in(&self, zone: Zone) -> &[[Link; 1 << 16]; 2] {
        if zone == Zone::Host { &self.ports[0] } else { &self.ports[1] }
    }

    #[inline(always)]
    pub fn features_of(&self, port: u16) -> u64 {
        self.features[crate::opaque(port.into()) & 0xffff].into()
    }

    /// Whether requests on a service's port may be refused, with these features in force for now.
    #[inline(always)]
    pub(crate) fn has_turns(&self, port: u16, service: ServiceId, passing_features: u64) -> bool {
        self.service(service).sheds_requests() || self.features_of(port) & passing_features != 0
    }

    #[inline(always)]
    pub fn observed_port(&self, port: u16) -> Option<Port> {
        let answer = self.observed[usize::from(port)];
        (answer != 0).then_some(Port(answer))
    }

    /// Whether any replica observes it.
    #[inline(always)]
    pub fn is_observed_inside(&self, port: u16) -> bool {
        self.observed_inside[usize::from(port)].0 != 0
    }

    #[inline(always)]
    pub fn observed_inside(&self, port: u16, replica: Address) -> Option<Port> {
        let answer = self.search(self.observed_inside[usize::from(port)], replica);
        (answer != 0).then_some(Port(answer as u16))
    }

    #[inline(always)]
    pub fn source(&self, address: Address, service: ServiceId) -> Option<Source> {
        let [v4, v6] = &self.source_tree;
        let entrance = if address.is_v4() { v4.link(address.low) } else { v6.link(address.high) };
        let class = self.search(entrance, address);
        self.sources.get(crate::opaque(class))?.get(service.index()).copied()
    }

    #[inline(always)]
    pub fn service(&self, service: ServiceId) -> &Service {
        &self.services[service.index() % MAX_SERVICES]
    }

    #[inline(always)]
    pub fn dscp_tier(&self, dscp: Dscp) -> Option<Tier> {
        self.dscp[usize::from(dscp.value()) % 64].get()
    }

    /// Children are stored rather than computed so that the verifier sees one state per level
    /// instead of one per leaf. Zero if the tree is too deep, which a compiled one is not.
    #[inline(always)]
    fn search(&self, root: Link, address: Address) -> usize {
        let (mut link, mut depth) = (usize::from(root.0), 0);
        while link >= usize::from(Link::NODE) {
            if depth == MAX_DEPTH {
                return 0;
            }
            let node = &self.nodes[link % MAX_NODES];
            let Address { high, low } = node.pivot;
            let is_below = address.high < high || address.high == high && address.low < low;
            link = usize::from(if is_below { node.below.0 } else { node.at_or_above.0 });
            // Unrolled, the loops would be a third of the program, and of the time that it takes to load.
            depth = crate::opaque(depth + 1);
        }
        link
    }
}
