//! Quotas.

use anyhow::{Context, Result};
use lab::{
    daemon::NO_SIGNALS,
    host::address,
    load::Load,
    secs,
    server::{Server, Style},
    wire,
};
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, at, manual, together, web};

crate::tests![
    a_group_that_marks_everything_p0_gets_only_its_quota,
    shares_are_of_the_groups_own_connections_and_only_for_its_services
];

fn a_group_that_marks_everything_p0_gets_only_its_quota() -> Result<()> {
    let quotas =
        "max-wait = '300ms'\n[[quota]]\nname = \"greedy\"\nsources = [\"192.0.2.3\"]\nP0 = \"60/s\"\nP1 = \"0/s\"
        [[quota]]\nname = \"honest\"\nsources = [\"192.0.2.2\"]\nP0 = \"200/s\"";
    let rig = Rig::new(&web(quotas), &["--trust-dscp", "192.0.2.0/24"])?;
    let _server = Server::start(&rig.pair.server, Style::Blocked, PORT, 300.0)?;
    let run = |&(host, rate): &(u8, f64)| {
        let load = Load::new(at(false, PORT), &[(secs(6), [rate, 0.0, 0.0, 0.0])]);
        Load { from: Some(address(false, host)), ..load }.run(&rig.pair.client)
    };
    let honest =
        together(&[(3, 600.0), (2, 60.0)], run).pop().context("no run")??.by_tier(secs(0)..secs(6))
            [0];
    let audit: serde_json::Value = serde_json::from_str(&rig.daemon.run("audit --json")?)?;
    let greedy = &audit["groups"][0]["tiers"];
    println!("greedy P0: {}; honest P0: {honest:?}", greedy[0]);
    assert!(
        (288..=432).contains(&greedy[0]["effective"].as_u64().context("no count")?)
            && greedy[1]["effective"] == 0
    );
    let service = rig.daemon.service()?;
    assert!(honest.share() >= 0.99 && service.tiers[0].shed == 0 && service.tiers[2].shed > 1000);
    assert_eq!(audit["services"][0]["most_shed"][0]["source"], "192.0.2.3");
    let text = rig.daemon.run("audit")?;
    assert_has(&text, &["warning: group greedy is over its P0 quota (60/s)"]);
    assert!(!text.contains("group honest is over"));
    assert_has(&rig.scrape()?, &["shedder_quota_demoted_total{group=\"honest\",tier=\"P0\"} 0\n"]);
    Ok(())
}

fn shares_are_of_the_groups_own_connections_and_only_for_its_services() -> Result<()> {
    let more = format!(
        "[[service]]\nname = \"free\"\nports = [81]\n{NO_SIGNALS}
         [[quota]]\nname = \"team\"\nsources = [\"2001:db8::/64\"]\nservices = [\"web\"]\nP0 = \"10%\"\nP1 = \"20%\""
    );
    let rig = Rig::new(&manual(&more), &[])?;
    let _listeners = (rig.listen(PORT)?, rig.listen(81)?);
    for port in [PORT, 81] {
        // Being over quota alone refuses nothing.
        (0..200).try_for_each(|_| {
            wire::connect(&rig.pair.client, at(true, port), None, Some(Tier::P0)).map(drop)
        })?;
    }
    let admitted: Vec<Vec<_>> = rig
        .daemon
        .status()?
        .services
        .iter()
        .map(|service| service.tiers.iter().map(|tier| tier.admitted).collect())
        .collect();
    assert_eq!(admitted, [[23, 43, 134, 0], [200, 0, 0, 0]]);
    assert_has(&rig.daemon.run("audit")?, &["service free: 100% of attempts are P0 or exempt"]);
    Ok(())
}
