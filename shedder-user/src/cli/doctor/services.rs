//! Findings about the configured services: their listeners, signals and health checks.

use std::time::Duration;

use anyhow::Result;
use shedder_common::Tier;

use super::{Findings, cause_and_fix};
use crate::{
    clock,
    config::{Config, Service, SignalKind, Source},
    control::Traffic,
    daemon::forwarding_warning,
    signals::{Host, Sensor, census::Counter, site::Locator},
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
        let host_wide = "[[service]]\nname = \"host\"\nports = [1]\nsignals = { queue = false, cpu-stall.limit = 1, io-stall.limit = 1 }";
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
    }
    signals(findings, &config.services);
    Ok(())
}

fn health_checks(findings: &mut Findings, config: &Config, service: &Service) {
    let ways = [
        (!config.exempt.is_empty(), "an exempt source"),
        (service.ports.iter().any(|spec| spec.tier == Some(Tier::P0)), "a P0 port"),
        (service.rules.iter().any(|rule| rule.tier == Tier::P0), "a P0 rule"),
    ];
    let ways = text::list(ways.into_iter().filter(|way| way.0).map(|way| way.1));
    let subject = format!("service {}", service.name);
    if ways.is_empty() {
        let unless = if config.trust_dscp.is_empty() { "" } else { " unless they are marked P0" };
        let found = format!(
            "health checks would be shed{unless}, and a balancer would then drop this host"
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
    let mut host = Host::default();
    let prepare = |service| {
        let (mut sensor, site) =
            (Sensor::default(), Locator::default().locate(clock::now(), service, &mut host));
        if let Ok(site) = &site {
            sensor.take_census(
                clock::now(),
                Counter::default().count(service, site, &mut host, |_| {}),
            );
        }
        sensor.relocate(site);
        (service, sensor, Vec::new())
    };
    let mut sensors: Vec<_> = services.iter().map(prepare).collect();
    for _ in 0..READINGS {
        std::thread::sleep(Duration::from_millis(101));
        let now = clock::now();
        for (service, sensor, readings) in &mut sensors {
            *readings = sensor.read(now, service, &Traffic::default(), &mut host);
        }
    }
    for (service, sensor, readings) in sensors {
        let subject = format!("service {}", service.name);
        if let Some(site) =
            sensor.site().filter(|_| service.has_signal(|kind| *kind == SignalKind::Queue))
        {
            listeners(
                findings,
                &subject,
                service,
                &host.doors(clock::now(), service, site).unwrap_or_default(),
            );
            findings.ok(&subject, &format!("signals are read for {}", site.describe()));
        }
        for (signal, reading) in service.signals.iter().zip(readings) {
            let (name, unit) = (&signal.kind, signal.kind.unit());
            match reading.value {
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
    doors: &[crate::sockets::Socket],
) {
    for spec in service.ports.iter().chain(&service.observe_ports) {
        if doors.iter().any(|door| spec.covers(door.tcp, door.id.local().port())) {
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
