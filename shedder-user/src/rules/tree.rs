//! Flattening overlapping prefixes into balanced search trees over disjoint ranges.

use std::collections::BTreeSet;

use shedder_common::{
    packet::Address,
    rules::{Link, MAX_NODES, Node},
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
