//! Names and ports that clash with each other, or with the host's own traffic.

use std::{collections::BTreeSet, fs, ops::RangeInclusive};

use toml::Spanned;

use super::{
    Listen, PortSpec, Prefix, Shed,
    error::{Problem, problem},
    file,
    value::Name,
};

pub(super) fn names<'a>(
    names: impl Iterator<Item = &'a Spanned<Name>>,
    what: &str,
) -> Result<(), Problem> {
    let mut seen = BTreeSet::new();
    match names.into_iter().find(|name| !seen.insert(name.get_ref())) {
        Some(name) => Err(problem(
            name,
            format!("a second {what} is named {:?}; rename one", name.get_ref().0),
        )),
        None => Ok(()),
    }
}

/// Among the services on the host. A container has a network of its own.
pub(super) fn listeners(services: &[file::Service]) -> Result<(), Problem> {
    let (mut seen, on_host) = (BTreeSet::new(), || services.iter().filter(|it| !it.is_inside()));
    for decide in on_host().filter_map(|service| service.decide.as_ref()) {
        let listen = decide.listen()?;
        if !seen.insert(listen.get_ref().clone()) {
            return Err(problem(&listen, "another service decides there; give each its own"));
        }
        on_host().try_for_each(|service| as_load(&listen, service))?;
    }
    Ok(())
}

fn as_load(listen: &Spanned<Listen>, service: &file::Service) -> Result<(), Problem> {
    let Listen::Loopback(address) = listen.get_ref() else { return Ok(()) };
    let mut specs = service.ports.iter().chain(&service.observe_ports).map(Spanned::get_ref);
    specs.find(|spec| spec.covers(true, address.port())).map_or(Ok(()), |spec| {
        let message = format!(
            "a service has {spec}, so questions would count as its load; listen on another port"
        );
        Err(problem(listen, message))
    })
}

/// Keys that would judge a request by its connection, although its route may rank higher.
pub(super) fn with_decide(service: &file::Service) -> Result<(), Problem> {
    service.decide.iter().try_for_each(|decide| as_load(&decide.listen()?, service))?;
    match (&service.decide, &service.shed, service.evict.first()) {
        (Some(_), Some(shed), _) if *shed.get_ref() == Shed::Requests => {
            Err(problem(shed, "`decide` already sheds each request; remove `shed = \"requests\"`"))
        }
        (Some(_), _, Some(tier)) => {
            Err(problem(tier, "with `decide`, one connection carries every tier; remove `evict`"))
        }
        _ => Ok(()),
    }
}

fn ephemeral_ports() -> RangeInclusive<u16> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut bounds = text.split_whitespace().filter_map(|bound| bound.parse().ok());
    bounds.next().unwrap_or(32768)..=bounds.next().unwrap_or(60999)
}

fn share_a_destination(left: &[Prefix], right: &[Prefix]) -> bool {
    left.is_empty()
        || right.is_empty()
        || left.iter().any(|left| right.iter().any(|right| left.overlaps(*right)))
}

pub(super) fn ports(service: &file::Service, earlier: &[file::Service]) -> Result<(), Problem> {
    if service.ports.is_empty() {
        return Err(problem(&service.name, "this service has no ports; list some, like [8080]"));
    }
    let ephemeral = ephemeral_ports();
    for (index, written) in service.ports.iter().enumerate() {
        let spec = written.get_ref();
        let (bounds, low, high) = (spec.bounds(), ephemeral.start(), ephemeral.end());
        if !spec.is_tcp() && spec.is_range() && bounds.start() <= high && bounds.end() >= low {
            let message = format!(
                "{spec} overlaps the ephemeral ports {low}-{high}, where replies to this host's own \
                 requests arrive; list the server's ports one by one"
            );
            return Err(problem(written, message));
        }
        let contradicts = |other: &&PortSpec| {
            let is_nested = other.bounds().len() != bounds.len();
            spec.overlap(other).is_some()
                && (other.protocol != spec.protocol || !is_nested && other.tier != spec.tier)
        };
        if let Some(other) = service.ports[..index].iter().map(Spanned::get_ref).find(contradicts) {
            return Err(problem(written, format!("{spec} contradicts {other}; keep one of them")));
        }
    }
    // Containers have ports of their own.
    for other in earlier.iter().filter(|other| !other.is_inside() && !service.is_inside()) {
        let clash = service.ports.iter().find_map(|written| {
            let port =
                other.ports.iter().find_map(|spec| spec.get_ref().overlap(written.get_ref()))?;
            Some((written, port))
        });
        if let Some((written, port)) = clash
            && share_a_destination(&service.addresses, &other.addresses)
        {
            let message = format!(
                "port {port} is already in service {:?}; list it once, or give the two services \
                 different `addresses`",
                other.name.get_ref().0
            );
            return Err(problem(written, message));
        }
    }
    Ok(())
}
