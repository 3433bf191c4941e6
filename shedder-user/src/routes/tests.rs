use proptest::prelude::*;
use shedder_common::Tier::{self, *};

use super::Router;
use crate::config::Source;

const SHOP: &str = r#"[[service]]
name = "shop"
ports = [443, "8443=P1"]
decide = { listen = "/run/shop.sock", trust-priority = ["10.0.0.0/8"] }
route = [
  { path = "/checkout/", tier = "P0" },
  { path = "/search", tier = "P3" },
  { path = "/caf%C3%A9", tier = "P1" },
  { path = "/cart", methods = [" post"], tier = "P0" },
  { path = "/feed", methods = ["GET"], tier = "P3" },
  { hosts = ["Pay.example."], tier = "P0" },
  { hosts = ["batch.example"], tier = "P3" },
  { headers = { X-Plan = ["gold", "a, b"] }, tier = "P1" },
  { headers = { x-plan = ["free"] }, tier = "P3" },
]"#;

fn router(text: &str) -> Router {
    let config = Source::default().parse(text).unwrap();
    Router::new(config.services[0].clone().into(), config.default_tier).unwrap()
}

fn read(router: &Router, target: &str, headers: &[&str]) -> super::Reading {
    let question = hyper::Request::get("/").header("x-forwarded-uri", target.as_bytes());
    let add = |question: hyper::http::request::Builder, header: &&str| {
        let (name, value) = header.split_once(": ").unwrap();
        question.header(name, value)
    };
    router.read(&headers.iter().fold(question, add).body(()).unwrap().into_parts().0, None)
}

fn tier(target: &str, headers: &[&str]) -> Tier {
    thread_local!(static ROUTER: Router = router(SHOP));
    ROUTER.with(|router| read(router, target, headers).claims.tier(None))
}

#[test]
fn a_path_gets_the_lowest_tier_that_it_could_mean() {
    let cases = [
        (
            P0,
            "/checkout /checkout/ /checkout/a?b=/../../search //checkout /./checkout /%63heckout /checkout//a",
        ),
        (
            P0,
            "/checkout/a%2Fb /checkout/a;b /checkout/a/../b /checkout/a..b http://h/checkout /checkout/100%25",
        ),
        (P1, "/café /caf%c3%a9/x"),
        (
            P2,
            "/ * /checkouts /CHECKOUT /checkout/.. /checkout/..;/x /checkout%2Fa /x/../checkout /checkout;a",
        ),
        (
            P3,
            "/search /SEARCH /%73earch /%2573earch /search;a /search%2Fa /search#a /search%00 /search/../checkout",
        ),
        (
            P3,
            "/checkout/../search /checkout/%2e%2E/search /checkout%2F..%2Fsearch /checkout/..;/search",
        ),
        (
            P3,
            r"/checkout\..\search /checkout/..%5Csearch /checkout//../search /checkout/#/../../search",
        ),
        (
            P3,
            "/checkout/%252e%252e/search //checkout/search https://h/search /checkout/a%2Fb/../../search",
        ),
    ];
    for (expected, targets) in cases {
        targets.split(' ').for_each(|target| assert_eq!(tier(target, &[]), expected, "{target}"));
    }
    assert_eq!(tier(&format!("/checkout/{}", "a".repeat(20_000)), &[]), P0);
    assert_eq!(tier(&format!("/checkout/{}", r"a/..;\%252e#".repeat(100)), &[]), P3);
}

#[test]
fn so_do_methods_hosts_and_headers() {
    let cases: [(Tier, &str, &[&str]); 22] = [
        (P2, "/cart", &[]),
        (P0, "/cart", &["x-forwarded-method: POST"]),
        (P2, "/cart", &["x-forwarded-method: post"]),
        (P2, "/cart", &["x-forwarded-method: POST", "x-http-method-override: GET"]),
        (P3, "/feed", &["x-forwarded-method: HEAD"]),
        (P0, "/", &["host: PAY.example.:443"]),
        (P2, "/", &["host: pay.example", "x-forwarded-host: other"]),
        (P3, "/", &["x-forwarded-host: pay.example, batch.example"]),
        (P3, "/", &["x-forwarded-host: batch.example@pay.example"]),
        (P3, "http://batch.example/", &["host: pay.example"]),
        (P3, "/search", &["host: pay.example"]),
        (P1, "/", &["x-plan: gold"]),
        (P1, "/", &["x-plan: a, b"]),
        (P1, "/", &["x-plan: gold", "x-plan: gold"]),
        (P2, "/", &["x-plan: GOLD"]),
        (P2, "/", &["x-plan: gold", "x-plan: other"]),
        (P3, "/", &["x-plan: gold, FREE"]),
        (P3, "/", &["x-plan: gold", "x_plan: free"]),
        (P3, "/checkout", &["x-forwarded-uri: /search"]),
        (P1, "/", &["x-forwarded-port: 8443"]),
        (P2, "/", &["x-forwarded-port: 1"]),
        (P0, "/checkout", &["x-forwarded-port: 8443"]),
    ];
    for (expected, target, headers) in cases {
        assert_eq!(tier(target, headers), expected, "{target} {headers:?}");
    }
}

#[test]
fn only_the_last_hop_says_who_is_trusted() {
    let from = |source: &str, claim: &str| {
        tier("/search", &[&format!("x-forwarded-for: {source}"), &format!("x-priority: {claim}")])
    };
    for source in ["10.0.0.1", "192.0.2.1, 10.0.0.1", "::ffff:10.0.0.1", "10.0.0.1:4000"] {
        assert_eq!(
            [from(source, "p0"), from(source, "P0, P1"), from(source, "high")],
            [P0, P1, P3]
        );
    }
    for source in ["192.0.2.1", "10.0.0.1, 192.0.2.1", "10.0.0.1,", "10.0.0.1, unix:"] {
        assert_eq!(from(source, "P0"), P3, "{source}");
    }
    let router = router(SHOP);
    let is_retry =
        |count| read(&router, "/", &[&format!("x-retry-attempt: {count}")]).claims.is_retry;
    assert_eq!(
        ["0", "00", "-1", "x", "1", "99999999999999999999"].map(is_retry),
        [false, false, false, false, true, true]
    );
}

#[test]
fn the_first_of_1024_routes_that_matches_applies() {
    let route = |n| {
        format!(
            "[[service.route]]\npath = '/{}'\ntier = {}\n",
            n % 1000,
            n % 4 + n / 1000 % 2 * (3 - n % 4)
        )
    };
    let text = |count| {
        SHOP.split("route =").next().unwrap().to_owned()
            + &(0..count).map(route).collect::<String>()
    };
    let router = router(&text(1024));
    for n in 0..1000 {
        let reading = read(&router, &format!("/{n}/x"), &[]);
        assert_eq!((reading.route, reading.claims.tier(None).index()), (Some(n), n % 4));
    }
    assert!(Source::default().parse(&text(1025)).unwrap_err().0.contains("limit of 1024"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 4000, ..Default::default() })]

    #[test]
    fn no_path_ranks_above_what_a_plain_or_a_normalising_backend_serves(
        path in r"(/{1,2}(checkout|search|x|\.|\.\.|%2e%2e|%2F|;a)){1,6}",
    ) {
        let of = |first: Option<&str>| match first {
            Some("checkout") => P0,
            Some("search") => P3,
            _ => P2,
        };
        let decoded = path.replace("%2e", ".").replace("%2F", "/");
        let mut stack = Vec::new();
        for segment in decoded.split('/').filter(|it| !matches!(*it, "" | ".")) {
            if segment == ".." { stack.pop(); } else { stack.push(segment) }
        }
        let plain = path.split('/').find(|it| !matches!(*it, "" | "."));
        prop_assert!(tier(&path, &[]) >= of(stack.first().copied()).max(of(plain)));
    }
}
