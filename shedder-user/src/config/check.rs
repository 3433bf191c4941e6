//! From the file's shape to a [`Config`]: defaults and limits.

use std::{collections::BTreeSet, ops::RangeInclusive, time::Duration};

use shedder_common::{
    MAX_GROUPS, MAX_PREFIXES, MAX_SERVICES, Tier,
    rules::{Action, Protocol},
    verdict::MAX_RETRY_AFTER_SECS,
};
use toml::Spanned;

use super::{
    Attach, Combine, Config, Ladder, Law, Listen, MAX_ROUTES, Prefix, Quota, Rate, Service, Shed,
    Source, SourceRule, conflict, decide,
    decode::OrTable,
    dscp,
    error::{Problem, problem},
    file, flags,
    value::{Name, Span, TierName, Untrusted},
};

const MAX_PORT_SPECS: usize = 1024;
const MAX_OBSERVED_SOCKETS: usize = 64;
const MAX_SCRAPED_PAGES: usize = 64;
const MAX_INTERFACES: usize = 64;
/// From TCP's earliest retransmission, to less than an idle connection keeps its slot.
const HOLDS: RangeInclusive<Duration> = Duration::from_millis(200)..=Duration::from_secs(60);
/// From a few of the daemon's ticks, to less than it waits for a timed request.
const WAITS: RangeInclusive<Duration> = Duration::from_millis(50)..=Duration::from_secs(20);
const WAITS_IN_WORDS: &str = "max-wait must be from 50ms to 20s";

fn within_limit(count: usize, limit: usize, what: &str) -> Result<(), Problem> {
    if count > limit {
        let message =
            format!("{count} {what} are more than the limit of {limit}; merge or remove some");
        return Err(Problem { span: None, message });
    }
    Ok(())
}

pub(super) fn config(mut file: file::File, flags: &Source) -> Result<Config, Problem> {
    within_limit(file.service.iter().map(count_ports).sum(), MAX_PORT_SPECS, "port specs")?;
    flags::apply(&mut file, flags);
    within_limit(file.service.len(), MAX_SERVICES, "services")?;
    within_limit(file.quota.len(), MAX_GROUPS, "quota groups")?;
    within_limit(file.interfaces.len(), MAX_INTERFACES, "interfaces")?;
    within_limit(count_prefixes(&file), MAX_PREFIXES, "prefixes")?;
    within_limit(file.service.iter().map(|it| it.route.len()).sum(), MAX_ROUTES, "routes")?;
    if file.service.is_empty() && !flags.kubernetes {
        let message = "nothing is protected; add a [[service]] with `name` and `ports`".into();
        return Err(Problem { span: None, message });
    }
    if let Some(tier) = file.default_tier.as_ref().filter(|tier| tier.get_ref().0 == Tier::P0) {
        return Err(problem(tier, "default-tier P0 would leave nothing to shed; use P1, P2 or P3"));
    }
    conflict::names(file.service.iter().map(|service| &service.name), "service")?;
    conflict::names(file.quota.iter().map(|quota| &quota.name), "quota")?;
    conflict::listeners(&file.service)?;
    for (index, service) in file.service.iter().enumerate() {
        conflict::ports(service, &file.service[..index])?;
    }

    let services: Vec<_> =
        file.service.into_iter().map(|file| service(file, flags)).collect::<Result<_, _>>()?;
    let pages = services.iter().flat_map(|service| &service.scrapes).map(|scrape| &scrape.page);
    within_limit(pages.collect::<BTreeSet<_>>().len(), MAX_SCRAPED_PAGES, "pages to scrape")?;
    file.interfaces.sort();
    file.interfaces.dedup();
    Ok(Config {
        interfaces: file.interfaces,
        default_tier: file.default_tier.map_or(Tier::P2, |tier| tier.get_ref().0),
        trust_dscp: file.trust_dscp,
        untrusted_may_lower: file.untrusted_dscp == Some(Untrusted::Lower),
        exempt: file.exempt,
        node: Vec::new(),
        dscp: dscp::table(&file.dscp)?,
        reply_rate: file.reply_rate.unwrap_or(Rate(100_000.0)),
        quotas: file
            .quota
            .into_iter()
            .map(|file| quota(file, &services))
            .collect::<Result<_, _>>()?,
        services,
    })
}

fn count_ports(service: &file::Service) -> usize {
    service.ports.len() + service.observe_ports.len()
}

fn count_prefixes(file: &file::File) -> usize {
    let in_service = |service: &file::Service| {
        service.addresses.len()
            + service.decide.as_ref().map_or(0, |decide| decide.trust_priority.len())
            + service.rule.iter().map(|rule| rule.sources.get_ref().len()).sum::<usize>()
    };
    file.trust_dscp.len()
        + file.exempt.len()
        + file.service.iter().map(in_service).sum::<usize>()
        + file.quota.iter().map(|quota| quota.sources.get_ref().len()).sum::<usize>()
}

pub(super) fn service(file: file::Service, flags: &Source) -> Result<Service, Problem> {
    if let Some(attach) = file.attach.as_ref().filter(|_| file.is_inside()) {
        let faults = [
            (file.cgroup.is_none(), "needs a `cgroup` glob to find the containers by; add one"),
            (
                !file.addresses.is_empty(),
                "protects each container at its own addresses; remove `addresses`",
            ),
            (
                file.decide
                    .iter()
                    .flat_map(|it| it.listen())
                    .any(|it| matches!(it.get_ref(), Listen::Unix(_))),
                "asks in each container's own network, not at a path; write `decide = { port = 9474 }`",
            ),
            (
                !file.signals.scrapes()?.is_empty(),
                "cannot `scrape`, since one URL reaches one container; use `shedder report --replica`",
            ),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|(is_there, _)| *is_there) {
            return Err(problem(attach, format!("attach = \"inside\" {fault}")));
        }
    }
    if let Some(tier) = file.evict.iter().find(|tier| tier.get_ref().0 == Tier::P0) {
        return Err(problem(tier, "P0 is never evicted; list only P1, P2 or P3"));
    }
    if let Some(spec) = file.observe_ports.iter().find(|spec| spec.get_ref().tier.is_some()) {
        return Err(problem(spec, "observe-ports are never shed, so they take no tier; remove it"));
    }
    within_limit(file.observe_sockets.len(), MAX_OBSERVED_SOCKETS, "observe-sockets")?;
    let has_tcp = file.ports.iter().any(|spec| spec.get_ref().is_tcp());
    if let Some(shed) = file.shed.as_ref().filter(|it| *it.get_ref() == Shed::Requests && !has_tcp)
    {
        return Err(problem(shed, "only TCP has requests to shed; add a TCP port or remove this"));
    }
    if let Some(hold) = file.max_hold.as_ref().filter(|it| !HOLDS.contains(&it.get_ref().0)) {
        return Err(problem(hold, "max-hold must be from 200ms to 1m"));
    }
    if let Some(wait) = file.max_wait.as_ref().filter(|it| !WAITS.contains(&it.get_ref().0)) {
        return Err(problem(wait, WAITS_IN_WORDS));
    }
    conflict::with_decide(&file)?;
    let takes_turns = has_tcp && file.decide.is_none();
    let shed = flags.shed.or(file.shed.map(Spanned::into_inner)).unwrap_or(Shed::Auto);
    let actions = match (flags.action, file.action) {
        (Some(action), _) | (None, Some(OrTable::Plain(action))) => [action.into(); 4],
        (None, Some(OrTable::Table(by_tier))) => Tier::ALL
            .map(|tier| by_tier.get(&TierName(tier)).map_or(Action::Drop, |&name| name.into())),
        (None, None) => [Action::Drop; 4],
    };
    let mut ports: Vec<_> = file.ports.into_iter().map(Spanned::into_inner).collect();
    ports.sort_by_key(|spec| spec.bounds().len());
    let rule =
        |rule: file::Rule| Ok(SourceRule { sources: sources(rule.sources)?, tier: rule.tier.0 });
    let law = flags.law.or(file.law).unwrap_or(Law::Adaptive);
    let combine = file.combine.unwrap_or(Combine::Highest);
    let wants_slowdown = (law, combine) == (Law::Adaptive, Combine::Highest)
        && ports.iter().any(|spec| spec.protocol != Protocol::Udp);
    Ok(Service {
        name: file.name.into_inner().0,
        ports,
        observe_ports: file.observe_ports.into_iter().map(Spanned::into_inner).collect(),
        observe_sockets: file.observe_sockets,
        addresses: file.addresses,
        attach: file.attach.map_or(Attach::Host, Spanned::into_inner),
        replica: None,
        cgroup: file.cgroup.as_ref().map(cgroup).transpose()?,
        actions,
        retry_after: match file.retry_after {
            None => Duration::from_secs(5),
            Some(wait)
                if (1..=MAX_RETRY_AFTER_SECS.into()).contains(&wait.get_ref().0.as_secs()) =>
            {
                wait.get_ref().0
            }
            Some(wait) => return Err(problem(&wait, "retry-after must be from 1s to 1h")),
        },
        shed: if takes_turns { shed } else { Shed::Connections },
        max_wait: flags.max_wait.or(file.max_wait.map(|wait| wait.get_ref().0)),
        max_hold: file.max_hold.map_or(Duration::from_secs(5), |hold| hold.get_ref().0),
        fair_share: file.fair_share,
        dry_run: flags.dry_run || file.dry_run,
        law,
        ladder: ladder(file.ladder)?,
        combine,
        evict: file.evict.iter().map(|tier| tier.get_ref().0).collect(),
        scrapes: file.signals.scrapes()?,
        inherit: file.inherit && !(flags.dry_run || file.dry_run),
        signals: file.signals.check(wants_slowdown)?,
        rules: file.rule.into_iter().map(rule).collect::<Result<_, Problem>>()?,
        decide: decide::check(file.decide, file.route)?,
    })
}

/// Reads the flag.
pub(super) fn max_wait(text: &str) -> Result<Duration, String> {
    let Span(wait) = text.parse()?;
    WAITS.contains(&wait).then_some(wait).ok_or_else(|| WAITS_IN_WORDS.into())
}

fn sources(written: Spanned<Vec<Prefix>>) -> Result<Vec<Prefix>, Problem> {
    if written.get_ref().is_empty() {
        return Err(problem(
            &written,
            "`sources` is empty; for everyone write [\"0.0.0.0/0\", \"::/0\"]",
        ));
    }
    Ok(written.into_inner())
}

fn cgroup(written: &Spanned<String>) -> Result<String, Problem> {
    let path = written.get_ref().trim();
    let path = path.strip_prefix("/sys/fs/cgroup/").unwrap_or(path).trim_matches('/');
    if path.split('/').any(|part| part == "..") || glob::Pattern::new(path).is_err() {
        let message = "not a cgroup path or glob; write it like \"system.slice/shop*.service\"";
        return Err(problem(written, message));
    }
    Ok(path.into())
}

fn ladder(file: file::Ladder) -> Result<Ladder, Problem> {
    let mut thresholds = vec![0.70, 0.85, 0.95];
    if let Some(written) = &file.thresholds {
        thresholds = written.get_ref().iter().map(|threshold| threshold.0).collect();
        let in_range = thresholds.iter().all(|threshold| *threshold > 0.0 && *threshold <= 10.0);
        if !(1..=3).contains(&thresholds.len()) || !thresholds.is_sorted() || !in_range {
            let message = "thresholds are one to three ascending pressures above 0 and up to 10, \
                           where 1.0 is a signal's limit; write them like [0.70, 0.85, 0.95]";
            return Err(problem(written, message));
        }
    }
    let hysteresis = match file.hysteresis {
        Some(written) if written.get_ref().0 >= thresholds[0] => {
            let message =
                "hysteresis must be less than the first threshold, or it is never released";
            return Err(problem(&written, message));
        }
        Some(written) => written.get_ref().0,
        None => (thresholds[0] / 2.0).min(0.10),
    };
    Ok(Ladder {
        thresholds,
        hysteresis,
        hold: file.hold.map_or(Duration::from_secs(1), |hold| hold.0),
    })
}

fn quota(file: file::Quota, services: &[Service]) -> Result<Quota, Problem> {
    if let Some(p3) = &file.p3 {
        return Err(problem(p3, "a quota demotes, and no tier is below P3; remove this line"));
    }
    let is_unknown =
        |name: &&Spanned<Name>| services.iter().all(|service| service.name != name.get_ref().0);
    if let Some(name) = file.services.iter().find(is_unknown) {
        let message = format!("no [[service]] is named {:?}; check the spelling", name.get_ref().0);
        return Err(problem(name, message));
    }
    let mut services: Vec<_> = file.services.into_iter().map(|name| name.into_inner().0).collect();
    services.sort();
    services.dedup();
    Ok(Quota {
        name: file.name.into_inner().0,
        sources: sources(file.sources)?,
        services,
        limits: [file.p0, file.p1, file.p2, None],
    })
}
