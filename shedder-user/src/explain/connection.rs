//! Which rule gives a connection its tier. The tier itself comes from the kernel's own logic.

use shedder_common::{
    Dscp, Tier,
    classify::{Marking, classify, is_marked},
    packet::Address,
    rules::{Action, Protocol, Zone},
};

use super::{
    Explanation, Protected, Question, request,
    steps::{matching, quota_step, unmarked_step},
};
use crate::{
    config::{ActionName, Config, ConfigError, NamedDscp, Service, Shed},
    rules::{Ids, compile},
};

pub fn explain(config: &Config, question: &Question) -> Result<Explanation, ConfigError> {
    let Question { from, to, port, tcp, dscp, .. } = *question;
    let dscp = Dscp::new(dscp).ok_or_else(|| ConfigError("a DSCP is 0 to 63".into()))?;
    let spec_of =
        |service: &Service| service.ports.iter().copied().find(|spec| spec.covers(tcp, port));
    let listing = || config.services.iter().filter(|service| spec_of(service).is_some());
    if let Some(scoped) = listing().find(|service| to.is_none() && !service.addresses.is_empty()) {
        let name = &scoped.name;
        return Err(ConfigError(format!(
            "service {name:?} protects port {port} only at some addresses; give --to IP"
        )));
    }

    let ids = Ids::default().carried_to(config);
    let rules = compile(config, &ids)?.rules;
    let found =
        rules.port(Zone::Host, tcp, port, Address::from(to.unwrap_or(from))).and_then(|found| {
            let service =
                listing().find(|service| ids.service(&service.name) == found.service())?;
            Some((found, service, spec_of(service)?, rules.source(from.into(), found.service())?))
        });
    let Some((found, service, spec, source)) = found else {
        let at =
            to.filter(|_| listing().count() > 0).map(|to| format!(" at {to}")).unwrap_or_default();
        let step =
            format!("no service protects {} port {port}{at}", if tcp { "TCP" } else { "UDP" });
        return Ok(Explanation { steps: vec![step], protected: None });
    };

    let mut steps = vec![format!("port {port} is in service {:?}, listed as {spec}", service.name)];
    let quota = config.quotas.iter().find(|quota| Some(ids.group(&quota.name)) == source.group());
    if question.request.is_some() && service.decide.is_none() {
        return Err(ConfigError(format!(
            "service {:?} has no `decide`, so it does not see paths, methods, hosts or headers; leave them out",
            service.name
        )));
    }
    if service.decide.is_some() && (question.request.is_some() || dscp == Dscp::UNMARKED) {
        return request::explain(config, (service, spec.tier), (source, quota), question, steps);
    }
    let (mut tier, marking) = classify(&rules, found, source, dscp);
    if let Some(prefix) = matching(&config.exempt, from) {
        steps.push(format!("{from} is exempt, by {prefix}"));
        tier = Tier::P0;
    } else {
        steps.push(unmarked_step(config, service, spec.tier, from));
        let (mark, marked) = (NamedDscp(dscp), rules.dscp_tier(dscp).unwrap_or(tier));
        steps.extend(match (marking, matching(&config.trust_dscp, from)) {
            (Marking::Trusted, Some(prefix)) => {
                Some(format!("DSCP {mark} makes it {marked}: trust-dscp has {prefix}"))
            }
            (Marking::Lowered, _) => {
                Some(format!("DSCP {mark} lowers it to {marked}: untrusted-dscp is \"lower\""))
            }
            (Marking::Ignored, _) => {
                Some(format!("DSCP {mark} ({marked}) is ignored: {from} is not in trust-dscp"))
            }
            _ => (dscp != Dscp::UNMARKED).then(|| format!("DSCP {mark} is mapped to no tier")),
        });
        steps.extend(quota_step(quota, tier));
    }
    let action =
        if spec.protocol == Protocol::Tcp { service.actions[tier.index()] } else { Action::Drop };
    if tcp && service.shed == Shed::Requests {
        let fate = match action {
            Action::Drop => {
                format!("held for up to {}", humantime::format_duration(service.max_hold))
            }
            Action::Reset => "reset".into(),
            Action::Http503 => "given a 503 in plain HTTP/1, and otherwise reset".into(),
        };
        steps.push(format!("its later requests need a token too; a refused one is {fate}"));
    }
    if service.decide.is_some() {
        if !is_marked(marking as usize) {
            return request::explain(
                config,
                (service, spec.tier),
                (source, quota),
                question,
                steps,
            );
        }
        steps.push(
            "the connection is refused only while all of that tier is; --path asks about a request"
                .into(),
        );
    }
    let (service, dry_run) = (service.name.clone(), service.dry_run);
    Ok(Explanation {
        steps,
        protected: Some(Protected {
            service,
            tier,
            action: ActionName::from(action).to_string(),
            dry_run,
        }),
    })
}
