//! Findings about the `app` signals that are scraped.

use anyhow::Result;

use super::findings::{Findings, cause_and_fix};
use crate::{
    config::{Config, Scrape, Unit},
    observe::{exposition, scrape},
};

pub fn examine(findings: &mut Findings, config: &Config) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut pages = std::collections::BTreeMap::new();
    for service in &config.services {
        let subject = format!("service {}", service.name);
        for Scrape { signal, page, series } in &service.scrapes {
            let text =
                pages.entry(page).or_insert_with(|| runtime.block_on(scrape::fetch(page)).text);
            let read = text.as_ref().map_err(Clone::clone).and_then(|text| {
                Ok((exposition::sum(text, series)?, exposition::is_counter(text, &series.metric)))
            });
            match read.map_err(|why| why.to_string()) {
                Ok((value, false)) => findings.ok(
                    &subject,
                    &format!("signal app.{signal} reads {} at {page}", Unit::Count.show(value)),
                ),
                Ok((_, true)) => findings.warn(
                    &subject,
                    &format!("signal app.{signal} is a counter, so once over its limit it would shed for good"),
                    "name a gauge in `metric`, such as the length of a queue",
                ),
                Err(why) => {
                    let (cause, fix) = cause_and_fix(&why, "check what the application serves there");
                    findings.warn(&subject, &format!("signal app.{signal} is unknown: {cause}"), fix);
                }
            }
        }
    }
    Ok(())
}
