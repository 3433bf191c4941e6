//! The files that ship with the binary: the dashboard, the alert rules and the unit.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use lab::{
    daemon::{Files, shedder},
    host::output,
    load::{Load, mix},
    peers::Prometheus,
    secs,
    server::{Server, Style},
    source,
};
use serde_json::Value;

use crate::rig::{PORT, Rig, assert_has, at, need, outcome, web};

crate::tests![
    prometheus_scrapes_a_loaded_daemon_and_every_dashboard_query_has_data,
    the_alert_rules_pass_their_tests,
    the_unit_verifies_and_is_hardened
];

fn prometheus_scrapes_a_loaded_daemon_and_every_dashboard_query_has_data() -> Result<()> {
    need(&["prometheus", "promtool", "curl"])?;
    let rig = Rig::new(
        &web(
            "shed = \"requests\"\n[[quota]]\nname = \"q\"\nsources = [\"192.0.2.2\"]\nP0 = \"10/s\"",
        ),
        &[],
    )?;
    let host = &rig.pair.server;
    let _server = Server::start(host, Style::Blocked, PORT, 200.0)?;
    let prometheus = Prometheus::start(host)?;
    let has_data = |query: &str| prometheus.has_data(query);
    Load::new(at(false, PORT), &[(secs(2), mix(200.0, 0.7)), (secs(6), mix(200.0, 4.0))])
        .run(&rig.pair.client)?;
    assert!(has_data("max_over_time(shedder_shedding[1m]) == 1")?);

    let dashboard: Value =
        serde_json::from_str(&fs::read_to_string(source("shedder-user/dist/dashboard.json"))?)?;
    let panels = dashboard["panels"].as_array().context("no panels")?;
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array()).flatten() {
        let query = target["expr"].as_str().context("no query")?;
        assert!(
            has_data(
                &query
                    .replace("$instance", ".*")
                    .replace("$service", ".*")
                    .replace("$replica", ".*")
                    .replace("$__rate_interval", "1m")
            )?,
            "{query}"
        );
    }
    assert_eq!(host.sh("curl -sS 127.0.0.1:9473/metrics | promtool check metrics 2>&1")?, "");
    let (scraped, manual) = (rig.scrape()?, fs::read_to_string(source("docs/metrics.md"))?);
    for name in scraped.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "{name} is not documented");
    }
    Ok(())
}

fn the_alert_rules_pass_their_tests() -> Result<()> {
    need(&["promtool"])?;
    assert_has(
        &output(
            Command::new("promtool")
                .args(["test", "rules"])
                .arg(source("tests/fixtures/alerts-test.yml")),
        )?,
        &["SUCCESS"],
    );
    Ok(())
}

fn the_unit_verifies_and_is_hardened() -> Result<()> {
    need(&["systemd-analyze"])?;
    let (files, unit) =
        (Files::new("")?, fs::read_to_string(source("shedder-user/dist/shedder.service"))?);
    fs::write(
        files.path("shedder.service"),
        unit.replace("/usr/bin/shedder", &shedder().to_string_lossy()),
    )?;
    let analyze = |arguments: &[&str]| {
        outcome(Command::new("systemd-analyze").args(arguments).arg(files.path("shedder.service")))
    };
    assert_eq!(analyze(&["verify", "--man=no"])?, (Some(0), String::new()));
    let (status, report) = analyze(&["security", "--offline=true", "--threshold=30"])?;
    println!("{}", report.trim().lines().last().unwrap_or_default());
    assert_eq!(status, Some(0), "{report}");
    Ok(())
}
