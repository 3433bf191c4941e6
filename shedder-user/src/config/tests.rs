use shedder_common::{
    Tier,
    rules::{Action, Protocol},
};

use super::*;

const EVERYTHING: &str = include_str!("../../../tests/fixtures/everything.toml");
const SERVICE: &str = "[[service]]\nname = \"a\"\nports = [80]\n";

fn parse(text: &str) -> Config {
    Source::default().parse(text).unwrap()
}

fn refusal(text: &str) -> String {
    Source::default().parse(text).unwrap_err().0
}

#[test]
fn every_key_is_read() {
    let config = parse(EVERYTHING);
    let shop = &config.services[0];
    assert_eq!(
        (config.dscp[18], config.dscp[8], config.dscp[1], config.dscp[20]),
        (Some(Tier::P1), None, None, Some(Tier::P2))
    );
    assert_eq!(shop.actions, [Action::Drop, Action::Reset, Action::Http503, Action::Drop]);
    assert_eq!(
        shop.signals.iter().map(|signal| signal.limit).collect::<Vec<_>>(),
        [0.02, 0.2, 0.5, 0.3, 0.25, 100.0, 1000.0, 2.5, 400.0, 64.0]
    );
    assert_eq!(
        config.quotas[0].limits,
        [Some(QuotaLimit::Rate(Rate(5.0))), Some(QuotaLimit::Share(0.1)), None, None]
    );
}

#[test]
fn files_as_people_save_and_type_them_read_the_same() {
    let variants = [
        EVERYTHING.replace('\n', "\r\n"),
        format!("\u{feff}{EVERYTHING}"),
        EVERYTHING.replace("P1", "p1").replace("P3", "sheddable").replace("\"P2\"", "2"),
        EVERYTHING
            .replace("\"AF21\"", "\"af21\"")
            .replace("\"CS1\"", "0x08")
            .replace(", 1]", ", \"0x1\"]"),
        EVERYTHING
            .replace("\"10.0.9.7\"", "\" 10.0.9.7 / 32 \"")
            .replace("10.0.8.0/24", "10.0.8.77/24"),
        EVERYTHING.replace("9000-9099=P3", " 9000 - 9099 / TCP = P3 ").replace("8080", "\"8080\""),
        EVERYTHING
            .replace("20ms", "20 MS")
            .replace("30%", "30 %")
            .replace("5/s", "300 / min")
            .replace("\"ladder\"", "\"Ladder\""),
    ];
    for variant in variants {
        assert_eq!(parse(&variant), parse(EVERYTHING), "{variant}");
    }
}

#[test]
fn a_socket_is_a_path_or_an_abstract_name() {
    let keys = r#"observe-sockets = [" /run/A.sock ", "unix:/run/b.sock", "@c"]"#;
    let sockets = &parse(&format!("{SERVICE}{keys}")).services[0].observe_sockets;
    assert_eq!(crate::text::list(sockets), "/run/A.sock, /run/b.sock, @c");
}

#[test]
fn a_scrape_has_addresses_a_path_and_series() {
    let read = |url: &str| {
        let keys = format!(
            "limit = 1, scrape = '{url}', metric = 'm', labels = {{ code = 200, a = ' b' }}"
        );
        let config = parse(&format!("{SERVICE}signals.app.a = {{ {keys} }}"));
        let Scrape { page, series, .. } = &config.services[0].scrapes[0];
        assert_eq!(series.to_string(), r#"m{a=" b", code="200"}"#);
        format!("{} {}", crate::text::list(&page.addresses), page.path)
    };
    assert_eq!(read(" HTTP://LocalHost:90/Stats?a=b "), "127.0.0.1:90, [::1]:90 /Stats?a=b");
    assert_eq!(read("http://[2001:db8::1]"), "[2001:db8::1]:80 /");
    assert_eq!(read("http://[::1]:90/m"), "[::1]:90 /m");
}

#[test]
fn faults_name_the_line_the_cause_and_the_fix() {
    let in_service = |line: &str| (format!("{SERVICE}{line}"), 4);
    let on_top = |line: &str| (format!("{line}\n{SERVICE}"), 1);
    let ports = |ports: &str| (SERVICE.replace("80", ports), 3);
    let app = |keys: &str| in_service(&format!("signals.app.a = {{ limit = 1, {keys} }}"));
    let page = |url: &str| app(&format!("metric = 'm', scrape = '{url}'"));
    let cases = [
        (page("https://127.0.0.1/metrics"), "only plain http"),
        (page("127.0.0.1:9090"), "like \"http://127.0.0.1:9090/metrics\""),
        (page("http://app.example/metrics"), "an IP address or localhost"),
        (page("http://user:secret@127.0.0.1:1/"), "an IP address or localhost"),
        (page("http://127.0.0.1:0/"), "1 to 65535"),
        (page("http://127.0.0.1/a b"), "percent-encoding"),
        (app("scrape = 'http://localhost/'"), "give both"),
        (app("labels = { a = 'b' }"), "give both"),
        (app("scrape = 'http://localhost/', metric = 'm{a=\"b\"}'"), "put any labels in"),
        (app("scrape = 'http://localhost/', metric = 'm', labels.a-b = 'c'"), "a label's name"),
        (in_service("signals.queue.metric = 'm'"), "app.NAME signals only"),
        (in_service("shed = 'request'"), "connections, requests"),
        (in_service("max-hold = '100ms'"), "from 200ms to 1m"),
        (in_service("max-wait = '10ms'"), "from 50ms to 20s"),
        ((SERVICE.replace("80", "'53/udp'") + "shed = ' Requests '", 4), "only TCP"),
        (on_top("dscp.P0 = [184]"), "did you mean 46"),
        (on_top("dscp = { P0 = [8], P1 = [\"cs1\"] }"), "two keys"),
        (on_top("dscp.urgent = [8]"), "P0 to P3 or ignore"),
        (on_top("default-tier = \"P0\""), "nothing to shed"),
        (on_top("exempt = [\"010.0.0.1\"]"), "not an address"),
        (on_top("Exempt = []"), "`exempt`"),
        (ports("0"), "1 to 65535"),
        (ports("\"90-80\""), "write 80-90"),
        (ports("\"80/sctp\""), "/tcp, /quic or /udp"),
        (ports("\"80=P1\", \"80=P2\""), "contradicts"),
        (ports("\"443/quic\", \"443/udp\""), "contradicts"),
        (ports("\"1000-65535/udp\""), "ephemeral"),
        (in_service("evict = [\"P0\"]"), "never evicted"),
        (in_service("action = { P1 = \"rest\" }"), "drop, reset, http-503"),
        (in_service("retry-after = 5"), "a number and a unit"),
        (in_service("cgroup = \"../x\""), "not a cgroup path"),
        (in_service("observe-sockets = [\"php.sock\"]"), "its whole path"),
        (in_service("observe-sockets = [9000]"), "`observe-ports`"),
        (in_service("observe-sockets = [\"@\"]"), "1 to 107 bytes"),
        (in_service("ladder.thresholds = [70, 85, 95]"), "[0.70, 0.85, 0.95]"),
        (in_service("ladder.hysteresis = 0.8"), "never released"),
        (in_service("signals.latency = true"), "no default limit"),
        (in_service("signals.cpu.limit = 80"), "\"30%\" or 0.3"),
        (in_service("signals.queue.limit = \"0s\""), "more than zero"),
        (in_service("signals.queue = { limt = \"1s\" }"), "`limit`"),
        ((SERVICE.replace("\"a\"", "\"\\u001b[2J\""), 2), "no control characters"),
        ((SERVICE.repeat(2), 5), "a second service"),
        (
            (format!("{SERVICE}{}", SERVICE.replace("\"a\"", "\"b\"")), 6),
            "already in service \"a\"",
        ),
        (
            (
                format!(
                    "{SERVICE}[[quota]]\nname = \"q\"\nsources = [\"::1\"]\nservices = [\"b\"]"
                ),
                7,
            ),
            "no [[service]] is named",
        ),
        (
            (format!("{SERVICE}[[quota]]\nname = \"q\"\nsources = [\"::1\"]\nP3 = \"1/s\""), 7),
            "no tier is below P3",
        ),
    ];
    for ((text, line), expected) in cases {
        let message = refusal(&text);
        assert!(
            message.contains(&format!("line {line},")) && message.contains(expected),
            "{text}\n→ {message}"
        );
    }
}

#[test]
fn each_limit_is_reached_and_not_passed() {
    let services = |count: usize| {
        (1..=count)
            .map(|n| format!("[[service]]\nname = \"{n}\"\nports = [{n}]\n"))
            .collect::<String>()
    };
    let prefixes = |count: usize| {
        format!(
            "exempt = [{}]\n{SERVICE}",
            (0..count).map(|n| format!("\"{n:x}::1\",")).collect::<String>()
        )
    };
    let groups = |count: usize| {
        (0..count).fold(SERVICE.to_owned(), |text, n| {
            text + &format!("[[quota]]\nname = \"{n}\"\nsources = [\"::1\"]\n")
        })
    };
    for (limit, text) in
        [(256, &services as &dyn Fn(usize) -> String), (4096, &prefixes), (256, &groups)]
    {
        let config = parse(&text(limit));
        crate::rules::compile(&config, &crate::rules::Ids::default().carried_to(&config)).unwrap();
        assert!(refusal(&text(limit + 1)).contains(&format!("limit of {limit}")));
    }
}

#[test]
fn flags_win_over_the_file_but_never_remove_an_exemption() {
    let flags = Source {
        kubernetes: false,
        interfaces: vec!["eth7".parse().unwrap()],
        ports: vec!["9050=P0".parse().unwrap()],
        trust_dscp: vec!["::1".parse().unwrap()],
        exempt: vec!["::2".parse().unwrap()],
        law: Some(Law::Adaptive),
        action: Some(ActionName::Reset),
        shed: Some(Shed::Requests),
        max_wait: Some(std::time::Duration::from_millis(300)),
        dry_run: true,
        config: None,
    };
    let config = flags.parse(EVERYTHING).unwrap();
    assert_eq!(
        (&config.interfaces, &config.trust_dscp, config.exempt.len()),
        (&flags.interfaces, &flags.trust_dscp, 2)
    );
    let covers = |port| {
        config.services.iter().map(|service| service.observes(true, port)).collect::<Vec<_>>()
    };
    assert_eq!(
        [covers(9049), covers(9050), covers(9051)],
        [[true, false], [false, true], [true, false]]
    );
    assert!(config.services.iter().all(|service| service.dry_run
        && service.law == Law::Adaptive
        && service.max_wait == flags.max_wait
        && service.actions == [Action::Reset; 4]));
    assert_eq!(config.services[1].name, "default");
}

#[test]
fn the_narrowest_spec_applies_and_lifelines_need_naming() {
    let service = parse(&SERVICE.replace("80", "\"1-1000=P3\", \"80=P0\", 179")).services.remove(0);
    let spec = |port| {
        service
            .ports
            .iter()
            .find(|spec| spec.covers(true, port))
            .map(|spec| (spec.protocol, spec.tier))
    };
    let tcp = |tier| Some((Protocol::Tcp, tier));
    assert_eq!(
        [spec(80), spec(81), spec(22), spec(179)],
        [tcp(Some(Tier::P0)), tcp(Some(Tier::P3)), None, tcp(None)]
    );
}

#[test]
fn an_ipv6_prefix_never_covers_ipv4() {
    let covers = |prefix: &str, address: &str| {
        prefix.parse::<Prefix>().unwrap().contains(address.parse().unwrap())
    };
    assert!(
        covers("::/0", "2001:db8::1")
            && covers("::/0", "::1")
            && !covers("::/0", "10.0.0.1")
            && !covers("0.0.0.0/0", "::1")
    );
}

#[test]
fn characters_that_only_look_right_are_named() {
    for (line, found) in [
        ("name = “web”", "line 2, column 8: this is a curly quote (U+201C)"),
        ("name = \"web”", "curly quote (U+201D)"),
        ("name\u{a0}= 'web'", "line 2, column 5: this is a no-break space (U+00A0)"),
        ("name = 'web'\n\u{200b}law = 'ladder'", "invisible character (U+200B)"),
        ("name = 'web'\ndry–run = true", "dash (U+2013)"),
        ("name = 'web'\nlaw = 'lader' # “why”", "line 3, column 7"),
    ] {
        let error =
            Source::default().parse(&format!("[[service]]\n{line}\nports = [80]")).unwrap_err().0;
        assert!(error.contains(found), "{error}");
    }
}
