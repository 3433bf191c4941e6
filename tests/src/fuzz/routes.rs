//! The decision endpoint's matching, against a plain backend's reading of the same request.

use std::sync::LazyLock;

use shedder::{config::Source, routes::Router};
use shedder_common::Tier;

pub const CONFIG: &str = "[[service]]\nname = 'shop'\nports = [443]\ndecide = { listen = '/run/a.sock', trust-priority = ['10.0.0.0/8'] }
[[service.route]]\npath = '/search'\ntier = 3\n[[service.route]]\npath = '/checkout'\ntier = 0
[[service.route]]\nmethods = ['GET']\nhosts = ['shop']\nheaders = { x-plan = ['gold'] }\ntier = 1";

static ROUTER: LazyLock<Router> = LazyLock::new(|| {
    let config = Source::default().parse(CONFIG).expect("it is valid");
    Router::new(config.services[0].clone().into(), config.default_tier).expect("it has `decide`")
});

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "/checkout/a/../%2e%2e/search?x\nx-plan:gold, free\nhost:shop:443",
        "/checkout//a;b/./c%2Fd\nx-forwarded-for:[::1]:80, 10.0.0.1\nx-priority:P1\nx-retry-attempt:1",
        "https://shop/\\search#\nx_plan:gold\nx-forwarded-method:HEAD\nx-forwarded-port:443\nx-forwarded-host:SHOP.",
    ];
    seeds.map(Vec::from).into()
}

/// The first segment, after decoding once and resolving dots, as nginx does. `None` above the root.
fn first_segment(target: &[u8]) -> Option<Vec<u8>> {
    let (mut rest, mut path) = (target.split(|byte| b"?#".contains(byte)).next()?, Vec::new());
    while let [byte, after @ ..] = rest {
        let escaped =
            after.get(..2).filter(|hex| *byte == b'%' && hex.iter().all(u8::is_ascii_hexdigit));
        path.push(
            escaped
                .and_then(|hex| u8::from_str_radix(str::from_utf8(hex).ok()?, 16).ok())
                .unwrap_or(*byte),
        );
        rest = &after[escaped.map_or(0, <[u8]>::len)..];
    }
    let mut kept = Vec::new();
    for segment in path.split(|byte| *byte == b'/') {
        match segment {
            b"" | b"." => {}
            b".." => _ = kept.pop()?,
            _ => kept.push(segment),
        }
    }
    Some(kept.first().map_or(Vec::new(), |first| first.to_vec()))
}

/// The input is a target, and then a header on each line.
pub fn check(input: &[u8]) -> bool {
    let mut lines = input.split(|byte| *byte == b'\n');
    let target = lines.next().unwrap_or_default();
    let add = |question: http::request::Builder, line: &[u8]| match line
        .iter()
        .position(|byte| *byte == b':')
    {
        Some(colon) => question.header(&line[..colon], &line[colon + 1..]),
        None => question,
    };
    let Ok(question) =
        lines.fold(http::Request::get("/").header("x-forwarded-uri", target), add).body(())
    else {
        return false;
    };
    let reading = ROUTER.read(&question.into_parts().0, None);
    let is_trusted = reading.source.to_string().starts_with("10.");
    assert!(is_trusted || reading.claims.inherited.is_none(), "a stranger's X-Priority counts");
    let least = match first_segment(target).filter(|_| target.starts_with(b"/")).as_deref() {
        Some(b"search") => Tier::P3,
        Some(b"checkout") | None => Tier::P0,
        Some(_) => Tier::P1,
    };
    assert!(
        reading.claims.inherited.is_some() || reading.claims.tier(None) >= least,
        "it outranks what is served"
    );
    true
}
