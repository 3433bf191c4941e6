//! The line of `status` that says what is happening, why, and what to do.

use crate::{
    config::Service,
    engine::{Authority, Summary, Warning},
    text,
};

pub const DETACHED: &str = "Not protected: no interface is attached. The warnings say why.";

pub fn of(service: &Service, summary: &Summary) -> String {
    let Summary { cause, load, shedding, keep, warnings, .. } = summary;
    let doing = match shedding {
        true => format!("shedding {}", text::shed_tiers(*keep as u8, cause.admitting.is_some())),
        false => "admitting everything".into(),
    };
    let asked = load.map(|load| {
        let at_least = if load.is_bound { "at least " } else { "" };
        format!(" Clients ask for {at_least}{:.0}% of its capacity.", 100.0 * load.times)
    });
    let asked = asked.unwrap_or_default();
    let why = cause.rule.map_or_else(|| cause.to_string(), |rule| rule.finding().into());
    let doubt = warnings.iter().find(|it| matches!(it, Warning::Unpredictable(_)));
    let trouble = warnings.iter().find(|it| it.is_trouble());
    match (cause.authority, *shedding, service.dry_run) {
        (Authority::Pause, ..) => {
            "Paused: everything is admitted, whatever the load. `shedder resume` ends that.".into()
        }
        (Authority::Override, _, false) => {
            format!(
                "An override is {doing}, whatever the load. `shedder override --clear` ends it."
            )
        }
        (Authority::Override, _, true) => {
            format!("Dry run: an override would be {doing}. `shedder override --clear` ends it.")
        }
        (_, true, true) => match doubt {
            Some(doubt) => format!("Overloaded, but nothing is refused: {doubt}."),
            None => format!(
                "Overloaded: {why}.{asked} Without the dry run, shedder would be {doing}; end that to protect the upper tiers."
            ),
        },
        (_, true, false) => match trouble {
            Some(trouble) => format!("Overloaded, and {doing}. That is not enough: {trouble}."),
            None => format!(
                "Overloaded: {why}, so shedder is {doing}.{asked} If it lasts, add capacity; `shedder incidents` shows who is asking."
            ),
        },
        (_, false, _) => match trouble {
            Some(trouble) => format!("Everything is admitted, but it needs a look: {trouble}."),
            None => format!("No overload: everything is admitted.{asked} Nothing to do."),
        },
    }
}
