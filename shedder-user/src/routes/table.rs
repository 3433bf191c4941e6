//! Routes indexed by each of their keys, so that matching costs the same however many there are.

use std::{borrow::Cow, collections::HashMap};

use shedder_common::Tier;

use super::{
    path,
    set::{Matches, Set},
};
use crate::config::Route;

/// The routes for each value of one key.
#[derive(Default)]
pub struct Key {
    /// Those that do not have the key.
    any: Set,
    exact: HashMap<Vec<u8>, Set>,
    /// By the value in lower case.
    folded: HashMap<Vec<u8>, Set>,
}

fn lower_case(text: &[u8]) -> Cow<'_, [u8]> {
    if text.iter().any(u8::is_ascii_uppercase) {
        text.to_ascii_lowercase().into()
    } else {
        text.into()
    }
}

impl Key {
    fn of(routes: &[Route], values: impl Fn(&Route) -> &[String]) -> Self {
        let mut key = Self::default();
        for (index, values) in routes.iter().map(values).enumerate() {
            if values.is_empty() {
                key.any.insert(index);
            }
            for value in values.iter().map(String::as_bytes) {
                key.exact.entry(value.into()).or_default().insert(index);
                key.folded.entry(lower_case(value).into()).or_default().insert(index);
            }
        }
        key
    }

    pub fn is_unused(&self) -> bool {
        self.exact.is_empty()
    }

    pub fn absent(&self) -> Matches {
        Matches::certain(self.any)
    }

    pub fn unknown(&self) -> Matches {
        Matches { surely: self.any, maybe: Set::ALL }
    }

    pub fn matches(&self, value: &[u8]) -> Matches {
        let with = |found: Option<&Set>| found.map_or(self.any, |found| self.any | *found);
        Matches {
            surely: with(self.exact.get(value)),
            maybe: with(self.folded.get(&*lower_case(value))),
        }
    }
}

#[derive(Default)]
struct Prefixes {
    ending_here: Set,
    below: HashMap<Vec<u8>, Prefixes>,
}

impl Prefixes {
    fn of(routes: &[Route], spell: fn(&[u8]) -> Cow<[u8]>) -> Self {
        let mut root = Self::default();
        for (index, route) in routes.iter().enumerate() {
            let end = route.segments.iter().fold(&mut root, |node, segment| {
                node.below.entry(spell(segment.as_bytes()).into()).or_default()
            });
            end.ending_here.insert(index);
        }
        root
    }

    fn along<'a>(&self, segments: impl Iterator<Item = Cow<'a, [u8]>>) -> Set {
        let nodes = segments.scan(self, |node, segment| {
            *node = node.below.get(&*segment)?;
            Some(node.ending_here)
        });
        nodes.fold(self.ending_here, |all, more| all | more)
    }
}

/// What the routes make of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Routed {
    /// The lowest tier among the routes that it may be for, and the first of them that has it.
    pub lowest: Option<(Tier, usize)>,
    pub may_be_unrouted: bool,
    /// Whether backends may differ on its route.
    pub is_ambiguous: bool,
}

pub struct Table {
    by_tier: [Set; 4],
    paths: Prefixes,
    folded_paths: Prefixes,
    pub methods: Key,
    pub hosts: Key,
    pub headers: Vec<(String, Key)>,
}

impl Table {
    pub fn new(routes: &[Route]) -> Self {
        let mut by_tier = [Set::default(); 4];
        routes
            .iter()
            .enumerate()
            .for_each(|(index, route)| by_tier[route.tier.index()].insert(index));
        let mut names: Vec<_> = routes.iter().flat_map(|route| route.headers.keys()).collect();
        names.sort();
        names.dedup();
        let header = |name: &String| {
            (
                name.clone(),
                Key::of(routes, |route| route.headers.get(name).map_or(&[], Vec::as_slice)),
            )
        };
        Self {
            by_tier,
            paths: Prefixes::of(routes, |segment| segment.into()),
            folded_paths: Prefixes::of(routes, lower_case),
            methods: Key::of(routes, |route| &route.methods),
            hosts: Key::of(routes, |route| &route.hosts),
            headers: names.into_iter().map(header).collect(),
        }
    }

    fn of_path(&self, segments: &[Cow<[u8]>]) -> Matches {
        Matches {
            surely: self.paths.along(segments.iter().map(|segment| Cow::from(&**segment))),
            maybe: self.folded_paths.along(segments.iter().map(|segment| lower_case(segment))),
        }
    }

    /// A route may be the first to match unless an earlier one surely does.
    fn first(&self, Matches { surely, maybe }: Matches) -> Routed {
        let sure = surely.first();
        let lowest = Tier::ALL.into_iter().rev().find_map(|tier| {
            let index = (maybe & self.by_tier[tier.index()]).first()?;
            sure.is_none_or(|sure| index <= sure).then_some((tier, index))
        });
        Routed {
            lowest,
            may_be_unrouted: sure.is_none(),
            is_ambiguous: lowest.map(|it| it.1) != sure,
        }
    }

    /// Adds what one path may mean to `routed`. `others` is what the request's other keys match.
    pub fn route(&self, target: &[u8], others: Matches, routed: &mut Option<Routed>) {
        let mut add = |one: Routed| *routed = Some(routed.map_or(one, |earlier| earlier.or(one)));
        let first = |segments: &[Cow<[u8]>]| self.first(self.of_path(segments).and(others));
        let mut listed = path::for_each_reading(target, |segments| add(first(segments)));
        // A base URL that ends in a slash is a common slip, so this reading counts only where it finds a route.
        if let Some(rest) = path::after_host(target) {
            listed = listed.and(path::for_each_reading(rest, |segments| {
                let found = first(segments);
                if found.lowest.is_some() && found.lowest != first(&[]).lowest {
                    add(Routed { may_be_unrouted: false, ..found });
                }
            }));
        }
        if listed.is_none() {
            add(self.first(Matches { surely: self.paths.ending_here, maybe: Set::ALL }.and(others)));
        }
    }

    /// For a request of which nothing is known.
    pub fn anything(&self) -> Routed {
        self.first(Matches { surely: Set::default(), maybe: Set::ALL })
    }
}

impl Routed {
    fn or(self, other: Self) -> Self {
        Self {
            lowest: self.lowest.max(other.lowest),
            may_be_unrouted: self.may_be_unrouted || other.may_be_unrouted,
            is_ambiguous: self != other || self.is_ambiguous,
        }
    }
}
