//! What a pod's author may ask for. That is not the node's administrator, so it is a short list.

use std::path::Path;

use shedder_common::Tier;
use toml::Spanned;

use super::{
    Attach, ConfigError, Listen, PortSpec, Service, Source, check, conflict,
    error::{Problem, problem},
    file,
    value::TierName,
};

pub const PORTS: &str = "shedder/ports";
pub const CONFIG: &str = "shedder/config";
pub const TIER: &str = "shedder/tier";

const MAX_BYTES: usize = 8192;
const MAX_ROUTES: usize = 64;
/// The daemon must not lend a pod its right to the ports below.
const LEAST_DECIDE_PORT: u16 = 1024;
const MAX_PORTS: usize = 16;
const MAX_PREFIXES: usize = 32;
/// None names a path, socket, URL or cgroup, or changes a sysctl.
const KEYS: [&str; 16] = [
    "action",
    "combine",
    "decide",
    "dry-run",
    "evict",
    "fair-share",
    "ladder",
    "law",
    "max-hold",
    "max-wait",
    "observe-ports",
    "retry-after",
    "route",
    "rule",
    "shed",
    "signals",
];
/// Stands for the keys that an annotation does not give.
const PREAMBLE: &str = "name = 'pod'\nports = []\n";

fn cleaned<'t>(annotation: &str, text: &'t str) -> Result<&'t str, ConfigError> {
    if text.len() > MAX_BYTES {
        return Err(ConfigError(format!(
            "{annotation}: longer than the limit of {MAX_BYTES} bytes; shorten it"
        )));
    }
    Ok(text.trim_start_matches('\u{feff}'))
}

pub fn tier(text: &str) -> Result<Tier, ConfigError> {
    let tier = cleaned(TIER, text)?.parse().map(|TierName(tier)| tier);
    tier.map_err(|cause| ConfigError(format!("{TIER}: {cause}")))
}

fn ports(text: &str) -> Result<Vec<Spanned<PortSpec>>, ConfigError> {
    let fail = |cause: String| ConfigError(format!("{PORTS}: {cause}"));
    let parse =
        |item: &str| item.parse().map_err(|cause| fail(format!("{:?}: {cause}", item.trim())));
    let items = cleaned(PORTS, text)?.split([',', '\n']).filter(|item| !item.trim().is_empty());
    let specs: Vec<PortSpec> = items.map(parse).collect::<Result<_, _>>()?;
    match specs.iter().map(|spec| spec.bounds().len()).sum() {
        0 => Err(fail("it lists no port; write it like \"8080, 8443=P1\"".into())),
        1..=MAX_PORTS => Ok(specs.into_iter().map(|spec| Spanned::new(0..0, spec)).collect()),
        count => {
            Err(fail(format!("{count} ports are more than the limit of {MAX_PORTS}; list fewer")))
        }
    }
}

fn settings(text: &str) -> Result<file::Service, Problem> {
    let keys: std::collections::BTreeMap<Spanned<String>, serde::de::IgnoredAny> =
        toml::from_str(text)?;
    if let Some(key) = keys.keys().find(|key| !KEYS.contains(&key.get_ref().as_str())) {
        let name: String = key.get_ref().chars().take(40).collect();
        let message = format!("{name:?} is not allowed here; a pod may set {}", KEYS.join(", "));
        let span = key.span().start + PREAMBLE.len()..key.span().end + PREAMBLE.len();
        return Err(problem(&Spanned::new(span, ()), message));
    }
    Ok(toml::from_str(&format!("{PREAMBLE}{text}"))?)
}

/// The service that a pod's annotations describe, under the daemon's flags.
pub fn service(
    name: String,
    ports_text: &str,
    config: &str,
    flags: &Source,
) -> Result<Service, ConfigError> {
    let (ports, config) = (ports(ports_text)?, cleaned(CONFIG, config)?);
    let place = |found: Problem| found.or_lookalike(config).locate(Some(Path::new(CONFIG)), config);
    let locate = |found: Problem| {
        let span = found.span.map(|span| span.start.saturating_sub(PREAMBLE.len())..span.end);
        place(Problem { span, ..found })
    };
    // Alone, its faults of syntax have their own places.
    let syntax = toml::from_str::<serde::de::IgnoredAny>(config).map_err(Problem::from);
    syntax.map_err(place)?;
    let file = file::Service { ports, ..settings(config).map_err(locate)? };
    conflict::ports(&file, &[])
        .map_err(|found| ConfigError(format!("{PORTS}: {}", found.message)))?;
    let service = check::service(file, flags).map_err(locate)?;
    let observed: usize = service.observe_ports.iter().map(|spec| spec.bounds().len()).sum();
    let decide = service.decide.as_ref();
    let is_own =
        |listen: &Listen| matches!(listen, Listen::Loopback(it) if it.port() >= LEAST_DECIDE_PORT);
    let faults = [
        (
            decide.is_some_and(|it| !is_own(&it.listen)),
            format!(
                "a pod asks on its own loopback, at a port from {LEAST_DECIDE_PORT}; write `decide = {{ port = 9474 }}`"
            ),
        ),
        (
            decide.is_some_and(|it| it.routes.len() > MAX_ROUTES),
            format!("more than the limit of {MAX_ROUTES} routes; merge some"),
        ),
        (!service.scrapes.is_empty(), "`scrape` is not allowed here; remove it".into()),
        (
            observed > MAX_PORTS,
            format!("more than the limit of {MAX_PORTS} observe-ports; list fewer"),
        ),
        (
            service.source_prefixes().count() > MAX_PREFIXES,
            format!("more than the limit of {MAX_PREFIXES} prefixes; merge some"),
        ),
    ];
    match faults.into_iter().find(|(is_there, _)| *is_there) {
        Some((_, fault)) => Err(ConfigError(format!("{CONFIG}: {fault}"))),
        None => Ok(Service { name, attach: Attach::Inside, ..service }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Shed;

    fn parse(ports: &str, config: &str) -> Result<Service, String> {
        service("a/b".into(), ports, config, &Source::default()).map_err(|error| error.0)
    }

    #[test]
    fn annotations_as_people_type_them_mean_what_clean_ones_do() {
        let clean = parse("8080, 8443=P1", "shed = \"requests\"").unwrap();
        assert_eq!((clean.ports.len(), clean.shed), (2, Shed::Requests));
        assert_eq!(parse(" 8080 ,\r\n8443 = p1,\n", "\u{feff}shed = ' Requests'\r\n"), Ok(clean));
        assert_eq!(tier(" p3\n").unwrap(), Tier::P3);
    }

    #[test]
    fn nothing_outside_the_pod_can_be_named_and_faults_have_their_place() {
        let many = format!("[[rule]]\ntier = 'P3'\nsources = {:?}", vec!["10.0.0.1"; 33]);
        let routes = "decide.port = 9474\n".to_owned() + &"[[route]]\ntier = 'P1'\n".repeat(65);
        let cases = [
            ("80", "cgroup = '*'", "line 1, column 1: \"cgroup\" is not allowed"),
            (
                "80",
                "law = 'ladder'\ninherit = true",
                "line 2, column 1: \"inherit\" is not allowed",
            ),
            ("80", "observe-sockets = ['/run/a']", "not allowed"),
            ("80", "addresses = ['10.0.0.1']", "not allowed"),
            ("80", "name = 'other'", "not allowed"),
            ("80", "[[service]]", "not allowed"),
            (
                "80",
                "signals.app.a = { limit = 1, scrape = 'http://127.0.0.1/', metric = 'a' }",
                "`scrape` is not allowed",
            ),
            ("80", "\nlaw = 'lader'", "line 2, column 7: \"lader\""),
            ("80", "\nlaw = ", "shedder/config, line 2"),
            ("80", "law = \u{201c}ladder\u{201d}", "line 1, column 7: this is a curly quote"),
            ("80", &"#".repeat(9000), "limit of 8192 bytes"),
            ("80", "decide.listen = '/etc/passwd'", "on its own loopback"),
            ("80", "decide.listen = '10.0.0.1:9474'", "give a loopback address"),
            ("80", "decide.port = 443", "a port from 1024"),
            ("80", "decide = { port = 9474, group = 'root' }", "only a Unix socket has a group"),
            ("9474", "decide.port = 9474", "line 1, column 15: a service has 9474/tcp"),
            ("80", &routes, "limit of 64 routes"),
            ("80", &many, "limit of 32 prefixes"),
            ("80", "observe-ports = ['1-999']", "limit of 16"),
            ("1-65535", "", "limit of 16"),
            ("80=P1, 80=P2", "", "shedder/ports: 80/tcp=P2 contradicts"),
            ("http", "", "shedder/ports: \"http\""),
            ("", "", "lists no port"),
        ];
        for (ports, config, expected) in cases {
            let message = parse(ports, config).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_pod_cannot_leave_the_daemons_dry_run() {
        let flags = Source { dry_run: true, ..Source::default() };
        assert!(service("a/b".into(), "80", "dry-run = false", &flags).unwrap().dry_run);
    }
}
