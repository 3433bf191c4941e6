//! Findings about the configured services: their listeners, signals and health checks.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use shedder_common::Tier;

use super::{
    containers,
    findings::{Findings, cause_and_fix},
    proxies,
};
use crate::{
    cli::check::decide_warnings,
    clock,
    config::{Attach, Config, Service, SignalKind, Source},
    daemon::forwarding_warning,
    discovery::{Locator, SocketTables},
    engine::Engine,
    observe::{CensusSubject, CensusTaker, Files, Finding, ResourceReader, Watcher, take_censuses},
    procfs::Roots,
    text,
};

/// Enough for every signal's window to fill.
const READINGS: usize = 6;

pub fn examine(findings: &mut Findings, config: Option<&Config>) -> Result<()> {
    let Some(config) = config else {
        findings.warn(
            "configuration",
            "there is none, so listeners and health checks were not checked",
            "give --config FILE",
        );
        let host_wide = "[[service]]\nname = \"host\"\nports = [1]\nsignals = { queue = false, slowdown = false, cpu-stall.limit = 1, io-stall.limit = 1 }";
        signals(findings, &Source::default().parse(host_wide)?.services);
        return Ok(());
    };
    match forwarding_warning(config) {
        Some(warning) => {
            let (cause, fix) = cause_and_fix(&warning, "set `addresses`");
            findings.warn("forwarding", cause, fix);
        }
        None => {
            findings.ok("forwarding", "connections that only pass through this host are not shed")
        }
    }
    for service in &config.services {
        health_checks(findings, config, service);
        for warning in decide_warnings(service) {
            let (cause, fix) = cause_and_fix(&warning, "see `shedder check`");
            findings.warn("decide", cause, fix);
        }
    }
    let (inside, on_host): (Vec<_>, _) =
        config.services.iter().cloned().partition(|it| it.attach == Attach::Inside);
    proxies::examine(findings, &on_host)?;
    let replicas = inside.iter().filter_map(|service| containers::examine(findings, service));
    let examined: Vec<_> = on_host.into_iter().chain(replicas).collect();
    signals(findings, &examined);
    Ok(())
}

fn health_checks(findings: &mut Findings, config: &Config, service: &Service) {
    // A source rule outranks the port's tier.
    let lowering = service.rules.iter().filter(|rule| rule.tier != Tier::P0);
    let by_port = match lowering.flat_map(|rule| &rule.sources).next() {
        None => "a P0 port".into(),
        Some(source) => {
            format!("a P0 port, but not from a source that a rule lowers, like {source}")
        }
    };
    let ways = [
        (!config.exempt.is_empty(), "an exempt source"),
        (service.ports.iter().any(|spec| spec.tier == Some(Tier::P0)), &*by_port),
        (service.rules.iter().any(|rule| rule.tier == Tier::P0), "a P0 rule"),
        (
            service.decide.iter().flat_map(|it| &it.routes).any(|route| route.tier == Tier::P0),
            "a P0 route",
        ),
    ];
    let ways = text::list(ways.into_iter().filter(|way| way.0).map(|way| way.1));
    let subject = format!("service {}", service.name);
    if ways.is_empty() {
        let unless = if config.trust_dscp.is_empty() { "" } else { " unless they are marked P0" };
        let when = if service.dry_run { "once dry-run ends, " } else { "" };
        let found = format!(
            "{when}health checks would be shed{unless}, and a balancer would then drop this host"
        );
        findings.warn(
            &subject,
            &found,
            "list the checkers in `exempt`, or give them a P0 port or rule",
        );
    } else {
        findings.ok(
            &subject,
            &format!(
                "health checks are safe if they come by {ways}; `shedder explain` confirms it"
            ),
        );
    }
}

fn signals(findings: &mut Findings, services: &[Service]) {
    let (roots, mut tables) = (Roots::default(), SocketTables::default());
    let prepare = |service: &Service| {
        let scope = Locator::default().locate(clock::now(), service, &roots, &mut tables);
        let (taker, mut watcher) = (&mut CensusTaker::default(), Watcher::default());
        let subject = CensusSubject { service, scope: &scope, taker };
        let found = take_censuses(vec![subject], &roots, &mut tables, |_, _| {});
        found.into_iter().for_each(|(_, finding)| watcher.take(finding));
        watcher.take(Finding::Scope(scope.clone()));
        let engine = Engine::new(Arc::new(service.clone()), clock::coarse_step());
        (scope, watcher, ResourceReader::default(), engine)
    };
    let mut subjects: Vec<_> = services.iter().map(prepare).collect();
    for _ in 0..READINGS {
        std::thread::sleep(Duration::from_millis(101));
        let (now, mut files) = (clock::now(), Files::under(&roots));
        for (service, (scope, watcher, reader, engine)) in services.iter().zip(&mut subjects) {
            watcher.take(Finding::Resources(reader.read(now, service, scope, &mut files)));
            engine.step(now, &watcher.observe(now, service, Default::default(), &mut tables));
        }
    }
    for (service, (scope, _, _, engine)) in services.iter().zip(subjects) {
        let subject = format!("service {}", service.name);
        for found in scope.iter().flat_map(|scope| tables.unix_endpoints(clock::now(), scope)) {
            match found.map_err(|why| why.to_string()) {
                Ok(it) => findings
                    .ok(&subject, &format!("something listens on {}", it.place.name(service))),
                Err(why) => {
                    let (cause, fix) = cause_and_fix(&why, "correct `observe-sockets`");
                    findings.warn(&subject, cause, fix);
                }
            }
        }
        if let Some(scope) =
            scope.ok().filter(|_| service.has_signal(|kind| *kind == SignalKind::Queue))
        {
            let endpoints = tables.endpoints(clock::now(), service, &scope).unwrap_or_default();
            listeners(findings, &subject, service, &endpoints);
            findings.ok(&subject, &format!("signals are read for {}", scope.describe()));
        }
        for (signal, value) in engine.summary(clock::now()).signals {
            let (name, unit) = (&signal.kind, signal.kind.unit());
            if matches!(name, SignalKind::App(name) if service.scrapes.iter().any(|it| it.signal == *name))
            {
                continue;
            }
            match value.map_err(|why| why.to_string()) {
                Ok(value) => findings.ok(
                    &subject,
                    &format!(
                        "signal {name} reads {}, limit {}",
                        unit.show(value),
                        unit.show(signal.limit)
                    ),
                ),
                Err(_) if matches!(name, SignalKind::App(_)) => {
                    findings.ok(&subject, &format!("signal {name} comes from `shedder report`"))
                }
                Err(_) if name.is_timed() => findings.ok(
                    &subject,
                    &format!("signal {name} comes from the requests that the daemon times"),
                ),
                Err(why) => {
                    let (cause, fix) =
                        cause_and_fix(&why, "make that readable, or turn the signal off");
                    findings.warn(&subject, &format!("signal {name} is unknown: {cause}"), fix);
                }
            }
        }
    }
}

fn listeners(
    findings: &mut Findings,
    subject: &str,
    service: &Service,
    endpoints: &[crate::sockets::Socket],
) {
    for spec in service.ports.iter().chain(&service.observe_ports) {
        if endpoints.iter().any(|endpoint| spec.covers(endpoint.tcp, endpoint.id.local().port())) {
            findings.ok(subject, &format!("something listens on {spec}"));
        } else {
            findings.warn(
                subject,
                &format!("nothing listens on {spec}"),
                "start the server or correct the port; a port that DNAT forwards has no listener",
            );
        }
    }
}
