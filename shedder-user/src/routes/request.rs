//! Reading the original request out of a proxy's question.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use hyper::{
    HeaderMap,
    header::{HOST, HeaderName, HeaderValue},
    http::{request::Parts, uri::Authority},
};
use shedder_common::{Tier, verdict::Claims};

use super::{
    set::{Matches, Set},
    table::{Key, Routed, Table},
};
use crate::config::{Decide, Service};

static METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
static METHOD_OVERRIDE: HeaderName = HeaderName::from_static("x-http-method-override");
static URI: HeaderName = HeaderName::from_static("x-forwarded-uri");
static FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static PORT: HeaderName = HeaderName::from_static("x-forwarded-port");
static PRIORITY: HeaderName = HeaderName::from_static("x-priority");
static RETRY: HeaderName = HeaderName::from_static("x-retry-attempt");
static GRPC_RETRY: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");

/// Beyond this many values of one key, it may be any.
const MAX_VALUES: usize = 16;
/// The source of a request that names none.
const NOBODY: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub source: IpAddr,
    pub claims: Claims,
    /// The index of the route that gave `claims.routed`.
    pub route: Option<usize>,
    pub is_ambiguous: bool,
}

pub struct Router {
    service: Arc<Service>,
    default_tier: Tier,
    /// For a question that names no port: the lowest of the service's.
    port_tier: Tier,
    table: Table,
}

fn values<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers.get_all(name).into_iter().map(HeaderValue::as_bytes)
}

/// Proxies join repeated headers with commas.
fn items(value: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
}

fn parse<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Of the values of one key, any of which a backend may take.
fn any_of(key: &Key, mut readings: impl Iterator<Item = Matches>) -> Matches {
    let some =
        readings.by_ref().take(MAX_VALUES).reduce(Matches::or).unwrap_or_else(|| key.absent());
    if readings.next().is_some() { key.unknown() } else { some }
}

/// Splits `http://host/path`.
fn split_absolute(target: &[u8]) -> Option<(&[u8], &[u8])> {
    let start = target.iter().position(|byte| *byte == b'/').filter(|at| *at > 0)?;
    let rest = target[start - 1..].strip_prefix(b"://")?;
    Some(rest.split_at(rest.iter().position(|byte| b"/?#".contains(byte)).unwrap_or(rest.len())))
}

impl Router {
    /// `None` unless the service has `decide`.
    pub fn new(service: Arc<Service>, default_tier: Tier) -> Option<Self> {
        let table = Table::new(&service.decide.as_ref()?.routes);
        let port_tier = service.ports.iter().map(|spec| spec.tier.unwrap_or(default_tier)).max()?;
        Some(Self { service, default_tier, port_tier, table })
    }

    pub fn decide(&self) -> &Decide {
        self.service.decide.as_ref().expect("`new` saw it")
    }

    /// `peer` is who asks, unless that is over a Unix socket.
    pub fn read(&self, question: &Parts, peer: Option<IpAddr>) -> Reading {
        let headers = &question.headers;
        let source = match values(headers, &FOR).last().and_then(|value| items(value).next_back()) {
            Some(last) => parse(last).or_else(|| Some(parse::<SocketAddr>(last)?.ip())),
            None => peer,
        };
        let source = source.map(|source| source.to_canonical());
        let is_trusted = || {
            source.is_some_and(|source| {
                self.decide().trust_priority.iter().any(|it| it.contains(source))
            })
        };
        let inherited = values(headers, &PRIORITY)
            .flat_map(items)
            .filter_map(parse::<Tier>)
            .max()
            .filter(|_| is_trusted());
        let is_positive = |count: &[u8]| {
            count.iter().all(u8::is_ascii_digit) && count.iter().any(|it| *it != b'0')
        };
        let attempts = values(headers, &RETRY).chain(values(headers, &GRPC_RETRY));
        let is_retry = attempts.flat_map(items).any(is_positive);
        let port =
            values(headers, &PORT).last().and_then(parse).and_then(|port| self.tier_of_port(port));
        let reading = self.reading(self.route(question), port.unwrap_or(self.port_tier));
        Reading {
            source: source.unwrap_or(NOBODY),
            claims: Claims { inherited, is_retry, ..reading.claims },
            ..reading
        }
    }

    /// For a question that could not be parsed: the lowest tier that any request could have.
    pub fn unreadable(&self) -> Reading {
        Reading { route: None, ..self.reading(self.table.anything(), self.port_tier) }
    }

    fn reading(&self, routed: Routed, port: Tier) -> Reading {
        let claims = Claims {
            routed: routed.lowest.map(|(tier, _)| tier),
            port: routed.may_be_unrouted.then_some(port),
            ..Claims::default()
        };
        let route = routed.lowest.map(|(_, index)| index);
        Reading { source: NOBODY, claims, route, is_ambiguous: routed.is_ambiguous }
    }

    fn tier_of_port(&self, port: u16) -> Option<Tier> {
        let listed = |tcp| self.service.ports.iter().find(|spec| spec.covers(tcp, port));
        Some(listed(true).or_else(|| listed(false))?.tier.unwrap_or(self.default_tier))
    }

    fn route(&self, question: &Parts) -> Routed {
        let headers = &question.headers;
        let others = self.of_headers(headers).and(self.of_method(question));
        let own = (!headers.contains_key(&URI)).then(|| question.uri.path().as_bytes());
        let mut targets = values(headers, &URI).chain(own);
        let mut routed = None;
        for target in targets.by_ref().take(2) {
            let (host, path) =
                split_absolute(target).map_or((None, target), |(host, path)| (Some(host), path));
            self.table.route(path, others.and(self.of_host(headers, host)), &mut routed);
        }
        routed.filter(|_| targets.next().is_none()).unwrap_or_else(|| self.table.anything())
    }

    fn of_method(&self, question: &Parts) -> Matches {
        let (key, headers) = (&self.table.methods, &question.headers);
        if key.is_unused() {
            return key.absent();
        }
        let own = (!headers.contains_key(&METHOD)).then(|| question.method.as_str().as_bytes());
        let methods = values(headers, &METHOD).chain(own).chain(values(headers, &METHOD_OVERRIDE));
        any_of(
            key,
            methods.flat_map(items).map(|method| {
                let found = key.matches(method);
                // Most backends do all the work of a GET for it.
                let is_head = method.eq_ignore_ascii_case(b"HEAD");
                if is_head {
                    Matches { maybe: found.maybe | key.matches(b"GET").maybe, ..found }
                } else {
                    found
                }
            }),
        )
    }

    fn of_host(&self, headers: &HeaderMap, in_target: Option<&[u8]>) -> Matches {
        let key = &self.table.hosts;
        if key.is_unused() {
            return key.absent();
        }
        let name = if headers.contains_key(&FORWARDED_HOST) { &FORWARDED_HOST } else { &HOST };
        let hosts = values(headers, name).flat_map(items).chain(in_target);
        any_of(
            key,
            hosts.map(|host| match Authority::try_from(host) {
                Ok(parsed) if !host.contains(&b'@') => {
                    key.matches(parsed.host().trim_end_matches('.').to_ascii_lowercase().as_bytes())
                }
                _ => key.unknown(),
            }),
        )
    }

    fn of_headers(&self, headers: &HeaderMap) -> Matches {
        let of_header = |(name, key): &(String, Key)| {
            let of_value = |value: &[u8]| {
                let whole = key.matches(value);
                let parts = value
                    .contains(&b',')
                    .then(|| any_of(key, items(value).map(|it| key.matches(it))));
                parts.map_or(whole, |parts| Matches {
                    surely: whole.surely | parts.surely,
                    maybe: whole.maybe | parts.maybe,
                })
            };
            let found =
                any_of(key, headers.get_all(name).iter().map(|value| of_value(value.as_bytes())));
            // To CGI and PHP, x_plan is x-plan.
            let is_twin = |other: &str| {
                let dashed = |c| if c == b'_' { b'-' } else { c };
                other.len() == name.len()
                    && other != name
                    && other.bytes().map(dashed).eq(name.bytes().map(dashed))
            };
            let twins = headers.iter().filter(|(other, _)| is_twin(other.as_str()));
            any_of(
                key,
                [found].into_iter().chain(twins.map(|(_, value)| of_value(value.as_bytes()))),
            )
        };
        self.table.headers.iter().map(of_header).fold(Matches::certain(Set::ALL), Matches::and)
    }
}
