//! `app` signals that the daemon reads from a metrics page.

use std::{fs, time::Instant};

use anyhow::Result;
use lab::{
    daemon::{Daemon, Files, NO_SIGNALS, shedder},
    host::{NIC, Pair, Process, output},
    page::Page,
    secs, wait_until,
};
use shedder::status::{ServiceStatus, SignalStatus};

use crate::rig::{PORT, Rig, assert_has, need, outcome, web};

crate::tests![
    a_real_prometheus_is_read_with_labels_and_summed,
    a_scraped_value_sheds_outlasts_a_reload_and_cannot_be_reported,
    every_failure_is_unknown_with_its_reason_and_delays_no_other_page,
];

/// A service whose only signals are these, each given as its name, its page and more keys.
pub fn scraping(signals: &[(&str, &str, &str)], keys: &str) -> String {
    let signal = |(name, url, keys): &(_, _, _)| {
        format!(", app.{name} = {{ limit = 64, scrape = \"{url}\", {keys} }}")
    };
    let signals: String = signals.iter().map(signal).collect();
    web(&format!("{keys}\n{}{signals} }}", NO_SIGNALS.trim_end_matches([' ', '}'])))
}

fn wait_for(daemon: &Daemon, name: &str, check: impl Fn(&SignalStatus) -> bool) -> Result<()> {
    let holds =
        |service: &ServiceStatus| service.signals.iter().any(|it| it.name == name && check(it));
    daemon.wait_until(&format!("{name} reads as expected"), secs(30), holds).map(drop)
}

fn is_unknown(why: &str) -> impl Fn(&SignalStatus) -> bool {
    move |signal| {
        signal.value.is_none() && signal.reason.as_ref().is_some_and(|it| it.contains(why))
    }
}

fn doctor(rig: &Rig) -> Result<String> {
    let mut command = rig.pair.server.command(shedder());
    command.args(["doctor", "--iface", NIC, "--config"]).arg(rig.daemon.files.path("shedder.toml"));
    Ok(outcome(&mut command)?.1)
}

fn a_real_prometheus_is_read_with_labels_and_summed() -> Result<()> {
    need(&["prometheus"])?;
    let url = "http://localhost:9090/metrics";
    let signals = [
        ("most", url, "metric = \"prometheus_engine_queries_concurrent_max\""),
        ("all", url, "metric = \"prometheus_sd_discovered_targets\""),
        (
            "one",
            url,
            "metric = \"prometheus_sd_discovered_targets\", labels = { config = \"two\" }",
        ),
        ("counter", url, "metric = \"process_cpu_seconds_total\""),
    ];
    let rig = Rig::new(&scraping(&signals, ""), &[])?;
    wait_for(&rig.daemon, "app.most", is_unknown("Connection refused"))?;

    let files = Files::new("")?;
    let jobs = "scrape_configs: [{ job_name: one, static_configs: [{ targets: ['127.0.0.1:1'] }] },
        { job_name: two, static_configs: [{ targets: ['127.0.0.1:2', '127.0.0.1:3'] }] }]";
    fs::write(files.path("prometheus.yml"), jobs)?;
    let mut command = rig.pair.server.command("prometheus");
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]);
    command.args(["--web.listen-address=[::1]:9090", "--query.max-concurrency=17"]);
    let prometheus = Process::spawn(command.current_dir(files.path("")))?;
    for (name, value) in [("app.most", 17.0), ("app.all", 3.0), ("app.one", 2.0)] {
        wait_for(&rig.daemon, name, |signal| signal.value == Some(value))?;
    }
    assert_has(&doctor(&rig)?, &["signal app.most reads 17 at http", "app.counter is a counter"]);
    drop(prometheus);
    wait_for(&rig.daemon, "app.most", is_unknown("Connection refused"))?;
    assert_has(
        &doctor(&rig)?,
        &["app.most is unknown: cannot read http", "fix: start the application"],
    );
    Ok(())
}

fn a_scraped_value_sheds_outlasts_a_reload_and_cannot_be_reported() -> Result<()> {
    let pair = Pair::new()?;
    let page = Page::start(&pair.server, "waiting 1\n")?;
    let (url, metric) = (page.url()?, "metric = \"waiting\"");
    let config = scraping(&[("pool", &url, metric), ("again", &url, metric)], "law = \"ladder\"");
    let start = Instant::now();
    let rig = Rig { daemon: Daemon::start(&pair.server, &config, &[])?, pair };
    let _listener = rig.listen(PORT)?;
    wait_for(&rig.daemon, "app.pool", |signal| signal.value == Some(1.0))?;
    page.show("waiting 128\n");
    rig.daemon.wait_until("it sheds", secs(5), |service| service.keep_tier == 0)?;
    rig.daemon.run("reload")?;
    assert_eq!(rig.tiers_connecting(), 1);

    let (code, text) = outcome(&mut rig.daemon.command("report pool 0"))?;
    assert_has(&text, &[&format!("service web reads app.pool from {url}; remove its `scrape`")]);
    assert_eq!((code, rig.daemon.service()?.decisions.len()), (Some(2), 1));
    let mut check = rig.pair.server.command(shedder());
    let checked = output(check.arg("check").arg(rig.daemon.files.path("shedder.toml")))?;
    assert_has(&checked, &[&format!("app.pool is the sum of waiting at {url}")]);

    // The two signals share each request.
    wait_until("it has scraped often", secs(20), || Ok(page.requests() > 30))?;
    assert!(page.requests() as f64 <= 2.0 + 10.0 * start.elapsed().as_secs_f64());
    assert!(!rig.daemon.log().contains("unknown"), "{}", rig.daemon.log());
    page.show("other 1\n");
    rig.daemon.wait_until("it fails open", secs(10), |service| !service.shedding).map(drop)
}

fn every_failure_is_unknown_with_its_reason_and_delays_no_other_page() -> Result<()> {
    let pair = Pair::new()?;
    let [page, other] = [(); 2].map(|()| Page::start(&pair.server, "m 1\n"));
    let (page, other, metric) = (page?, other?, "metric = \"m\"");
    let config = scraping(&[("a", &page.url()?, metric), ("b", &other.url()?, metric)], "");
    let daemon = Daemon::start(&pair.server, &config, &[])?;
    let redirect = format!("HTTP/1.1 302 Found\r\nLocation: {}\r\n\r\n", other.url()?);
    let huge = format!("HTTP/1.1 200 OK\r\n\r\nm 1\n{}", "#\n".repeat(3 << 20));
    for (response, why) in [
        ("HTTP/1.1 500 Internal Server Error\r\n\r\nm 1\n", "it answers 500"),
        (&redirect, "it answers 302"),
        ("HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nm 12", "cut short"),
        ("SSH-2.0-OpenSSH\r\n", "plain HTTP/1"),
        ("HTTP/1.1 200 OK\r\n\r\nn 1\n", "the page has no m"),
        ("HTTP/1.0 200 OK\r\n\r\nm NaN\n", "m is NaN"),
        (
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nm -\r\n2\r\n3\n\r\n0\r\n\r\n",
            "m is -3",
        ),
        (&huge, "over 4 MiB"),
    ] {
        page.answer(Some(response));
        wait_for(&daemon, "app.a", is_unknown(why))?;
    }
    page.answer(None);
    let before = page.requests();
    wait_until("a request hangs", secs(10), || Ok(page.requests() > before))?;
    let before = other.requests();
    wait_for(&daemon, "app.a", is_unknown("it took over 2s"))?;
    assert!(other.requests() > before + 2 && daemon.signal("app.b")? == Some(1.0));
    page.show("m 0\n");
    wait_for(&daemon, "app.a", |signal| signal.value == Some(0.0))
}
