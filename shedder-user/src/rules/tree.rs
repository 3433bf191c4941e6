//! Flattening overlapping prefixes into balanced search trees over disjoint ranges.

use std::collections::BTreeSet;

use shedder_common::{
    packet::Address,
    rules::{Entrances, Link, MAX_NODES, Node},
};

use crate::config::{ConfigError, Prefix};

/// The node array that all trees share.
pub(super) struct Forest<'a> {
    nodes: &'a mut [Node; MAX_NODES],
    used: usize,
}

impl<'a> Forest<'a> {
    pub fn new(nodes: &'a mut [Node; MAX_NODES]) -> Self {
        Self { nodes, used: 0 }
    }

    /// Builds a tree whose answer for an address is `answer` of the claims that cover it, in order.
    pub fn plant<T>(
        &mut self,
        claims: &[(Prefix, T)],
        mut answer: impl FnMut(&mut dyn Iterator<Item = &T>) -> u16,
    ) -> Result<Link, ConfigError> {
        let mut edges = vec![(0, None)];
        for (index, (prefix, _)) in claims.iter().enumerate() {
            for range in prefix.ranges() {
                edges.push((*range.start(), Some(index)));
                edges.extend(range.end().checked_add(1).map(|past| (past, Some(index))));
            }
        }
        edges.sort_unstable();

        let mut covering = BTreeSet::new();
        let mut ranges: Vec<(u128, u16)> = Vec::new();
        for together in edges.chunk_by(|left, right| left.0 == right.0) {
            for index in together.iter().filter_map(|edge| edge.1) {
                if !covering.remove(&index) {
                    covering.insert(index);
                }
            }
            let answer = answer(&mut covering.iter().map(|&index| &claims[index].1));
            if ranges.last().is_none_or(|last| last.1 != answer) {
                ranges.push((together[0].0, answer));
            }
        }
        if self.used + ranges.len() - 1 > MAX_NODES {
            return Err(ConfigError(format!(
                "the prefixes need more than the limit of {MAX_NODES} search nodes; list fewer \
                 `addresses`, or use fewer different port tiers with them"
            )));
        }
        Ok(self.grow(&ranges))
    }

    /// For the first tree that was planted.
    pub fn entrances(&self, root: Link) -> [Entrances; 2] {
        let pivots = || self.nodes[..self.used].iter().map(|node| node.pivot);
        let v4 = pivots().filter(|pivot| pivot.is_v4()).map(|pivot| pivot.low);
        let v6 = pivots().map(|pivot| pivot.high).filter(|high| *high != 0);
        [self.divide(root, v4.collect(), 0), self.divide(root, v6.collect(), 64)]
    }

    /// Spreads the spans over `keys`, which are addresses without their lowest `dropped` bits.
    fn divide(&self, root: Link, keys: BTreeSet<u64>, dropped: u32) -> Entrances {
        let [first, last] = [keys.first(), keys.last()].map(|key| key.copied().unwrap_or(0));
        // With a span to spare on either side.
        let fits = |shift: &u64| (last - first) >> shift < Entrances::SPANS as u64 - 3;
        let shift = (0..64).find(fits).unwrap_or_default();
        let base = first.saturating_sub(1 << shift);
        let start = |span: usize| match span {
            0 => 0,
            Entrances::SPANS => 1 << 64,
            _ => (u128::from(base) + ((span as u128) << shift)).min(u64::MAX.into()),
        };
        let links = std::array::from_fn(|span| {
            let last = start(span + 1).max(start(span) + 1) - 1;
            // The greatest key may be in a span that the next also starts at.
            let last = if last == u128::from(u64::MAX - 1) { last + 1 } else { last };
            self.descend(root, start(span) << dropped, last << dropped | ((1 << dropped) - 1))
        });
        Entrances { base, shift, links }
    }

    /// As far as the ways of two addresses are one.
    fn descend(&self, mut link: Link, first: u128, last: u128) -> Link {
        while let Some(node) = link.node().map(|index| self.nodes[usize::from(index)]) {
            link = match node.pivot.to_bits() {
                pivot if last < pivot => node.below,
                pivot if first >= pivot => node.at_or_above,
                _ => break,
            };
        }
        link
    }

    fn grow(&mut self, ranges: &[(u128, u16)]) -> Link {
        if let [(_, answer)] = ranges {
            return Link::to_answer(*answer);
        }
        let index = self.used;
        self.used += 1;
        let (below, above) = ranges.split_at(ranges.len() / 2);
        self.nodes[index] = Node {
            pivot: Address::from_bits(above[0].0),
            below: self.grow(below),
            at_or_above: self.grow(above),
            padding: 0,
        };
        Link::to_node(index as u16)
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::prelude::*;
    use shedder_common::rules::ServiceId;

    use crate::{
        config::{Prefix, Source},
        rules::{Ids, compile},
    };

    /// Near the ends of both families too.
    fn any_address() -> impl Strategy<Value = IpAddr> {
        let near = |bits: u128, shift: u32, is_high: bool| {
            if is_high { !(bits >> shift) } else { bits >> shift }
        };
        (any::<u128>(), 0..128_u32, any::<[bool; 2]>()).prop_map(
            move |(bits, shift, [is_high, v6])| match v6 {
                true => IpAddr::from(near(bits, shift, is_high).to_be_bytes()).to_canonical(),
                false => IpAddr::from((near(bits, shift, is_high) as u32).to_be_bytes()),
            },
        )
    }

    proptest! {
        #![proptest_config(crate::engine::seeded())]

        #[test]
        fn entering_by_a_span_finds_what_a_linear_search_does(
            listed in prop::collection::vec((any_address(), 0..20_u8), 0..12),
            others in prop::collection::vec(any_address(), 50),
        ) {
            let prefix = |(address, free): &(IpAddr, u8)| format!("{address}/{}", if address.is_ipv4() { 32 - free } else { 128 - 6 * free });
            let prefixes: Vec<_> = listed.iter().map(prefix).collect();
            let config = Source::default().parse(&format!("exempt = {prefixes:?}\n[[service]]\nname = 'a'\nports = [1]")).unwrap();
            let rules = compile(&config, &Ids::default().carried_to(&config)).unwrap().rules;
            let ends = config.exempt.iter().flat_map(|it| Prefix::ranges(*it)).flat_map(|it| [*it.start(), *it.end()]);
            let edges = ends.flat_map(|end| [end.wrapping_sub(1), end, end.wrapping_add(1)]);
            for address in edges.map(|bits| IpAddr::from(bits.to_be_bytes())).chain(others) {
                let found = rules.source(address.into(), ServiceId::from_bits(0)).unwrap().is_exempt();
                prop_assert_eq!(found, config.exempt.iter().any(|it| it.contains(address)), "{}", address);
            }
        }
    }
}
