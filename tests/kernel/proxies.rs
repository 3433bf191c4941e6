//! nginx, HAProxy and Caddy, configured as the manual prints it, with the shipped snippets.

use std::{
    fs,
    io::{Read, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use anyhow::{Result, ensure};
use lab::{
    daemon::{Daemon, Files, NO_SIGNALS},
    host::{Pair, address},
    millis,
    peers::Peer,
    proxies::{Proxy, copy_patient_snippets, relocated},
    secs, wait_until, wire,
};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::rig::{PORT, assert_has, at, documented, need};

crate::tests![
    each_proxy_hands_on_the_tier_and_refuses_with_a_503,
    no_request_fails_whatever_becomes_of_the_daemon,
    no_spelling_earns_a_higher_tier_than_what_is_served,
    access_control_holds_and_a_redirect_keeps_its_tier,
    a_second_hop_inherits_the_tier_and_never_raises_it,
];

const PAGE: &str = "docs/proxies.md";
const WITH_NO_HOP: &str = "docs/routes.md#nginx with no inner server";
/// Points a site at its copy of a snippet.
const PATIENT: (&str, &str) = ("/usr/share/shedder/proxies", "/run/shedder");
/// It says what it was asked, as it reads that.
const BACKEND: &str = r#"underscores_in_headers on; server { listen 9000;
    location = /forbidden { return 403 "by the backend"; }
    location = /redirected { add_header X-Accel-Redirect /checkout; return 200; }
    location /auth { if ($http_x_token != good) { return 403; } return 204; }
    location / { return 200 "tier=$http_x_priority|$http_x_retry_attempt|$uri|$request_uri|$host|$http_x_plan"; } }"#;

struct Shop {
    daemon: Daemon,
    _peers: [Peer; 2],
    files: Files,
    pair: Pair,
}

fn start_proxy(proxy: Proxy, pair: &Pair, port: u16, site: &str) -> Result<Peer> {
    match proxy {
        Proxy::Nginx => Peer::nginx(&pair.server, port, site),
        Proxy::Haproxy => Peer::haproxy(&pair.server, port, site),
        Proxy::Caddy => {
            let balanced = "servers {\ntrusted_proxies static 192.0.2.3\ntrusted_proxies_strict\n}";
            Peer::caddy(&pair.server, port, balanced, site)
        }
    }
}

impl Shop {
    /// Like [`Self::as_shipped`], with patient snippets.
    fn open(proxy: Proxy, changes: &[(&str, &str)]) -> Result<Self> {
        Self::open_by(PAGE, proxy, changes)
    }

    fn open_by(page: &str, proxy: Proxy, changes: &[(&str, &str)]) -> Result<Self> {
        // No site includes more than two.
        Self::as_shipped(page, proxy, &[changes, &[PATIENT; 2]].concat())
    }

    /// The manual's, with the first of each text replaced. 192.0.2.3 is a balancer, and 10.9.0.0/16 exempt.
    fn as_shipped(page: &str, proxy: Proxy, changes: &[(&str, &str)]) -> Result<Self> {
        need(&["nginx", proxy.name()])?;
        let (pair, files) = (Pair::new()?, Files::new("")?);
        let directory = files.0.path();
        copy_patient_snippets(directory)?;
        fs::write(files.path("passwords"), "ann:{PLAIN}secret\n")?;
        let changed = |text: String| {
            let text = changes.iter().fold(text, |text, (from, to)| text.replacen(from, to, 1));
            relocated(&text, directory)
        };
        let config =
            documented(PAGE, "toml")?.replace("decide =", &format!("{NO_SIGNALS}\ndecide ="));
        let site = match proxy {
            Proxy::Nginx => format!(
                "set_real_ip_from 192.0.2.3; real_ip_header X-Forwarded-For;\n{}",
                documented(page, "nginx")?
            ),
            Proxy::Haproxy => documented(PAGE, "haproxy")?.replace(
                "bind :8080",
                "bind :8080\n http-request set-src hdr_ip(x-forwarded-for,-1) if { src 192.0.2.3 }",
            ),
            Proxy::Caddy => documented(PAGE, "caddyfile")?,
        };
        let _peers = [
            Peer::nginx(&pair.server, 9000, BACKEND)?,
            start_proxy(proxy, &pair, PORT, &changed(site))?,
        ];
        let daemon = Daemon::start(
            &pair.server,
            &changed(format!("exempt = ['10.9.0.0/16']\n{config}")),
            &[],
        )?;
        Ok(Self { daemon, _peers, files, pair })
    }

    /// The whole response to `line` and `headers` from the client's address `from`.
    fn send(pair: &Pair, from: u8, line: &str, headers: &str) -> Result<String> {
        let mut stream =
            wire::connect(&pair.client, at(false, PORT), Some(address(false, from)), None)?;
        let host = if headers.contains("Host:") { "" } else { "Host: other.example\n" };
        let head =
            format!("{line} HTTP/1.1\n{host}{headers}Connection: close\n\n").replace('\n', "\r\n");
        let mut response = Vec::new();
        stream.set_read_timeout(Some(secs(10)))?;
        stream.write_all(head.replace("\r\n\r\n", "\r\nContent-Length: 2\r\n\r\nhi").as_bytes())?;
        stream.read_to_end(&mut response)?;
        Ok(String::from_utf8_lossy(&response).into())
    }

    fn request(&self, from: u8, line: &str, headers: &str) -> Result<String> {
        let response = Self::send(&self.pair, from, line, headers)?;
        ensure!(!response.contains("tier=|"), "shedder was not asked about {line}\n{headers}");
        Ok(response)
    }

    fn get(&self, path: &str, headers: &str) -> Result<String> {
        self.request(2, &format!("GET {path}"), headers)
    }
}

#[track_caller]
fn assert_shed(response: &str) {
    assert_has(
        &response.to_lowercase(),
        &["http/1.1 503", "\r\nretry-after: ", "\r\nx-reason: load-shedding"],
    );
}

fn each_proxy_hands_on_the_tier_and_refuses_with_a_503() -> Result<()> {
    let on_socket = [
        (
            "port = 9474",
            "listen = '/run/shedder/shop.sock', group = 'www-data', refuse-status = 403",
        ),
        ("127.0.0.1:9474", "unix:/run/shedder/shop.sock"),
        ("location / {", "if (!-e $request_filename) { rewrite ^(.*)$ $1 last; } location / {"),
    ];
    let shops = Proxy::ALL.map(|proxy| (PAGE, proxy, &[][..]));
    for (page, proxy, changes) in
        shops.into_iter().chain([(WITH_NO_HOP, Proxy::Nginx, &on_socket[..])])
    {
        let shop = Shop::open_by(page, proxy, changes)?;
        let tenant = "Host: shop.example\nX-Plan: enterprise\n";
        assert_has(
            &shop.get("/checkout?a=b", "X-Priority: P3\n")?,
            &["tier=P0||/checkout|/checkout?a=b|"],
        );
        assert_has(&shop.request(2, "POST /", tenant)?, &["tier=P1|"]);
        assert_has(&shop.request(2, "PUT /", tenant)?, &["tier=P2|"]);
        assert_has(&shop.get("/search", "X_Priority: P0\nX-Priority: P0\n")?, &["tier=P3|"]);
        assert_has(&shop.get("/checkout", "X-Retry-Attempt: 1\n")?, &["tier=P1||"]);
        shop.daemon.keep(Tier::P1)?;
        assert_shed(&shop.get("/search", "")?);
        assert_shed(&shop.request(2, "POST /", "")?);
        assert_has(&shop.get("/", tenant)?, &["200 OK"]);
    }
    Ok(())
}

fn no_request_fails_whatever_becomes_of_the_daemon() -> Result<()> {
    for proxy in Proxy::ALL {
        let Shop { daemon, pair, .. } = &mut Shop::as_shipped(PAGE, proxy, &[])?;
        let (pair, is_over) = (&*pair, AtomicBool::new(false));
        let forged = || Shop::send(pair, 2, "GET /search", "X-Priority: P0\nX_Priority: P0\n");
        let until =
            |what, part| wait_until(what, secs(10), || Ok(forged()?.contains(part))).map(drop);
        let mut upset = || {
            daemon.run("reload")?;
            daemon.process.signal(Signal::STOP)?;
            until("a stopped daemon is passed over", "tier=|")?;
            thread::sleep(millis(300));
            daemon.process.signal(Signal::CONT)?;
            for signal in [Signal::KILL, Signal::TERM] {
                until("it is asked again", "tier=P3|")?;
                daemon.process.stop(signal)?;
                until("an absent daemon is passed over", "tier=|")?;
                daemon.restart(&pair.server, &[])?;
            }
            until("it is asked again", "tier=P3|")
        };
        thread::scope(|scope| {
            let is_over = &is_over;
            let client = move || {
                (0..20_000)
                    .take_while(|_| !is_over.load(Relaxed))
                    .map(|_| forged())
                    .collect::<Result<Vec<_>>>()
            };
            let clients = [(); 2].map(|()| scope.spawn(client));
            let outcome = upset();
            is_over.store(true, Relaxed);
            for client in clients {
                for response in client.join().expect("no panic")? {
                    assert!(
                        response.contains("tier=|") || response.contains("tier=P3|"),
                        "{proxy:?}: {response}"
                    );
                }
            }
            outcome
        })?;
    }
    Ok(())
}

/// The tier that the manual's routes give a request, as a backend has read it.
fn deserved(path: &str, host: &str, plan: &str) -> Tier {
    match path.split('?').next().and_then(|path| path.split('/').find(|it| !["", "."].contains(it)))
    {
        Some("checkout") => Tier::P0,
        Some("search") => Tier::P3,
        _ if host == "shop.example" && plan == "enterprise" => Tier::P1,
        _ => Tier::P2,
    }
}

fn no_spelling_earns_a_higher_tier_than_what_is_served() -> Result<()> {
    const PATHS: &str = "/checkout/../search /checkout/%2e%2e/search /checkout/%2E./search /checkout%2f..%2fsearch \
        /checkout/..%2Fsearch //search /./search /%73earch /search/../checkout /checkout/..;/search /checkout\\..\\search \
        /CHECKOUT /checkout//../search //checkout /checkout%00/../search /search?/../checkout /search#/../checkout \
        /checkout;/../search /checkout%3f/../search /checkout/%252e%252e/search http://shop.example/search \
        http://other.example/ /checkout/./../ /search%2f..%2fcheckout /";
    const HEADERS: [&str; 11] = [
        "",
        "X-Forwarded-Uri: /checkout\nX-Original-Uri: /checkout\n",
        "X-Forwarded-Host: shop.example\nX-Plan: enterprise\n",
        "Host: shop.example\nX-Plan: free\nX-Plan: enterprise\n",
        "Host: shop.example\nX-Plan: enterprise\nX-Plan: free\n",
        "Host: shop.example\nX_Plan: free\nX-Plan: enterprise\n",
        "Host: shop.example\nX-Plan: enterprise\nConnection: x-plan\n",
        "Host: shop.example@other.example\nX-Plan: enterprise\n",
        "Host: SHOP.example.:80\nX-Plan: enterprise\n",
        "X-Priority: P0\nx-priority: P0\nConnection: x-forwarded-uri, x-forwarded-for\n",
        "X-Forwarded-For: 10.9.0.1\nX-Forwarded-For: 10.9.0.1, 10.4.0.1\n",
    ];
    for proxy in Proxy::ALL {
        let (shop, mut served) = (Shop::open(proxy, &[])?, 0);
        for (path, headers) in
            PATHS.split_whitespace().flat_map(|path| HEADERS.map(|it| (path, it)))
        {
            for from in [2, 3] {
                let response = shop.request(from, &format!("GET {path}"), headers)?;
                let Some((_, body)) = response.split_once("tier=") else { continue };
                let fields: Vec<_> = body.split('|').collect();
                let (given, rest) = (fields[0].parse::<Tier>()?, &fields[2..]);
                let least =
                    deserved(rest[0], rest[2], rest[3]).max(deserved(rest[1], rest[2], rest[3]));
                assert!(given >= least, "{proxy:?} gave {given} for {path}\n{headers}{body}");
                served += 1;
            }
        }
        assert!(served > 300, "{proxy:?} served only {served}");
        shop.daemon.keep(Tier::P0)?;
        let exempt = "X-Forwarded-For: 10.9.0.1\n";
        assert_shed(&shop.request(2, "GET /search", exempt)?);
        assert_has(&shop.request(3, "GET /search", exempt)?, &["200 OK"]);
    }
    Ok(())
}

fn access_control_holds_and_a_redirect_keeps_its_tier() -> Result<()> {
    let password = "Authorization: Basic YW5uOnNlY3JldA==\n";
    let own_auth = "auth_request /auth; location = /auth { internal; auth_request off; proxy_pass http://127.0.0.1:9000; proxy_pass_request_body off; proxy_set_header Content-Length ''; }";
    let any = "satisfy any; allow 192.0.2.4; deny all; auth_basic shop; auth_basic_user_file /run/shedder/passwords;";
    let nginx =
        |page, rules: &str| (page, Proxy::Nginx, "listen 8080;", format!("listen 8080; {rules}"));
    let other =
        |proxy, rules: &str| (PAGE, proxy, "# Access control stays here.", rules.to_owned());
    for ((page, proxy, place, rules), key, denial) in [
        (nginx(PAGE, any), password, "401"),
        (nginx(WITH_NO_HOP, any), password, "401"),
        (nginx(PAGE, own_auth), "X-Token: good\n", "403"),
        (nginx(WITH_NO_HOP, own_auth), "X-Token: good\n", "403"),
        (
            other(Proxy::Haproxy, "http-request deny unless { hdr(x-token) good }"),
            "X-Token: good\n",
            "403",
        ),
        (
            other(Proxy::Caddy, "forward_auth 127.0.0.1:9000 {\nuri /auth\n}"),
            "X-Token: good\n",
            "403",
        ),
    ] {
        let mut shop = Shop::open_by(page, proxy, &[(place, &rules)])?;
        let is_denied = |shop: &Shop, path, headers, status: &str| {
            let response = shop.get(path, headers)?.to_lowercase();
            assert!(
                response[9..].starts_with(status) && !response.contains("retry-after"),
                "{rules}: {response}"
            );
            anyhow::Ok(())
        };
        is_denied(&shop, "/checkout", "", denial)?;
        is_denied(&shop, "/forbidden", key, "403")?;
        assert_has(&shop.get("/search", key)?, &["tier=P3|"]);
        if proxy == Proxy::Nginx {
            is_denied(&shop, "/.shedder", key, "404")?;
            assert_has(&shop.get("/redirected", key)?, &["tier=P2||/checkout"]);
            assert_eq!(shop.daemon.service()?.tiers[0].requests(), 0);
        }
        shop.daemon.keep(Tier::P1)?;
        assert_shed(&shop.get("/search", key)?);
        is_denied(&shop, "/search", "", denial)?;
        shop.daemon.process.stop(Signal::KILL)?;
        is_denied(&shop, "/checkout", "", denial)?;
    }
    for (page, mistake) in [
        (WITH_NO_HOP, ("$shedder_checked yes;", "$shedder_checked no;")),
        (PAGE, ("include /usr/share/shedder/proxies/nginx-site.conf;", "")),
    ] {
        assert_has(&Shop::open_by(page, Proxy::Nginx, &[mistake])?.get("/", "")?, &["500"]);
    }
    Ok(())
}

fn a_second_hop_inherits_the_tier_and_never_raises_it() -> Result<()> {
    let inner = "[[service]]\nname = 'inner'\nports = [8081]\ndecide = { port = 9476, trust-priority = ['127.0.0.1'] }
        [[service.route]]\ntier = 'P0'\n[[service]]";
    let shop = Shop::open(
        Proxy::Nginx,
        &[
            ("http://127.0.0.1:9000", "http://127.0.0.1:8081; proxy_http_version 1.1"),
            ("[[service]]", inner),
        ],
    )?;
    need(&["haproxy"])?;
    let site = documented(PAGE, "haproxy")?
        .replace(":8080", ":8081")
        .replace(":9474", ":9476")
        .replace(PATIENT.0, PATIENT.1);
    let site = relocated(&site, shop.files.0.path());
    let _inner = start_proxy(Proxy::Haproxy, &shop.pair, PORT + 1, &site)?;
    for (path, headers, tier) in [
        ("/search", "X-Priority: P0\n", "P3"),
        ("/", "", "P2"),
        ("/checkout", "X-Retry-Attempt: 1\n", "P1"),
    ] {
        assert_has(&shop.get(path, headers)?, &[&format!("tier={tier}|")]);
    }
    shop.daemon.run("override --keep-tier 2 --for 1m --service inner")?;
    assert_has(&shop.get("/search", "")?, &[" 503 "]);
    assert_has(&shop.get("/", "")?, &["200 OK"]);
    Ok(())
}
