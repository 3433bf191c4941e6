//! Which route gives a request its tier. The tier itself comes from the endpoint's own logic.

use hyper::{Request, http::request::Parts};
use shedder_common::{Tier, rules::Source};

use super::{
    Explanation, HttpRequest, Protected, Question,
    steps::{matching, quota_step, unmarked_step},
};
use crate::{
    config::{Config, ConfigError, Quota, Service},
    routes::Router,
};

/// What the shipped snippets would send.
fn as_asked(question: &Question) -> Result<Parts, ConfigError> {
    let HttpRequest { method, path, host, headers } = question.request.clone().unwrap_or_default();
    let fault = |what: &dyn std::fmt::Display| {
        ConfigError(format!("{what}; write them like --path /checkout --header 'X-Plan: gold'"))
    };
    if !path.starts_with('/') && !path.contains("://") {
        return Err(fault(&"a path starts with a slash"));
    }
    let mut asked = Request::builder();
    for header in &headers {
        let (name, value) = header
            .split_once([':', '='])
            .ok_or_else(|| fault(&format!("{header:?} has no value")))?;
        asked = asked.header(name.trim(), value.trim());
    }
    let mut asked = asked.body(()).map_err(|error| fault(&error))?.into_parts().0;
    let verified = [
        ("x-forwarded-method", Some(method.trim().to_uppercase())),
        ("x-forwarded-uri", Some(path)),
        ("x-forwarded-host", host),
        ("x-forwarded-for", Some(question.from.to_string())),
        ("x-forwarded-port", Some(question.port.to_string())),
    ];
    for (name, value) in verified {
        match value {
            Some(value) => {
                asked.headers.insert(name, value.trim().try_into().map_err(|error| fault(&error))?)
            }
            None => asked.headers.remove(name),
        };
    }
    Ok(asked)
}

pub fn explain(
    config: &Config,
    (service, port_tier): (&Service, Option<Tier>),
    (source, quota): (Source, Option<&Quota>),
    question: &Question,
    mut steps: Vec<String>,
) -> Result<Explanation, ConfigError> {
    let router = Router::new(service.clone().into(), config.default_tier).expect("it decides");
    let (asked, from) = (as_asked(question)?, question.from);
    let reading = router.read(&asked, None);
    let (claims, decide) = (reading.claims, router.decide());
    if question.request.is_none() {
        steps.push(
            "its proxy asks about each request; this is for GET /, and --path asks about another"
                .into(),
        );
    }
    if reading.is_ambiguous {
        steps
            .push("backends read this request in different ways, so the lowest tier counts".into());
    }
    steps.extend(reading.route.map(|index| {
        let route = &decide.routes[index];
        format!("route {} makes it {}: {route}", index + 1, route.tier)
    }));
    steps.extend(
        claims
            .port
            .map(|_| format!("with no route, {}", unmarked_step(config, service, port_tier, from))),
    );
    steps.extend(match (claims.inherited, matching(&decide.trust_priority, from)) {
        (Some(tier), Some(prefix)) => {
            Some(format!("X-Priority makes it {tier}: trust-priority has {prefix}"))
        }
        _ if !asked.headers.contains_key("x-priority") => None,
        (_, Some(_)) => Some("X-Priority is ignored: it names no tier".into()),
        (_, None) => Some(format!("X-Priority is ignored: {from} is not in trust-priority")),
    });
    let mut tier = claims.tier(source.rule());
    if let Some(prefix) = matching(&config.exempt, from) {
        steps.push(format!("{from} is exempt, by {prefix}"));
        tier = Tier::P0;
    } else {
        steps.extend(quota_step(quota, tier));
        if claims.is_retry {
            tier = tier.for_retry();
            steps.push(format!("being a retry makes it {tier}"));
        }
    }
    let (action, dry_run) = (format!("status {}", decide.refuse_status), service.dry_run);
    Ok(Explanation {
        steps,
        protected: Some(Protected { service: service.name.clone(), tier, action, dry_run }),
    })
}
