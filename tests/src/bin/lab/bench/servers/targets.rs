//! What shedder is held to.

use lab::secs;

use super::{
    cases::{Case, Incident, Traffic},
    outcome::Outcome,
};

/// The targets that a run with shedder missed. `bare` is the same round's run with no shedder.
pub fn missed(case: &Case, run: &Outcome, bare: Option<&Outcome>) -> Vec<&'static str> {
    let targets =
        if case.is_overload() { of_overload(case, run) } else { of_look_alike(case, run, bare) };
    targets
        .into_iter()
        .chain([("status", run.is_consistent)])
        .filter(|(_, is_met)| !is_met)
        .map(|(name, _)| name)
        .collect()
}

fn of_overload(case: &Case, run: &Outcome) -> Vec<(&'static str, bool)> {
    let mut targets = vec![
        ("goodput", run.goodput >= 90.0),
        ("P0", run.served[0] >= 99.9),
        ("P1", run.served[1] >= 99.0),
        ("p99", run.p0_p99 <= 2.0 * run.calm_p0_p99 + 50.0),
    ];
    targets.push(match case.incident {
        Incident::LateStart => {
            ("recovery", run.recovered_after.is_some_and(|after| after <= 1000.0))
        }
        _ => ("onset", run.p0_from_onset >= 99.0),
    });
    targets.push(("503", case.proxy().is_none() || run.odd_replies == 0));
    if case.is_spike() && case.requests.is_none() && case.proxy().is_none() {
        let patience = (5e3 * case.server.cost.as_secs_f64()).max(300.0);
        targets.push(("settle", run.settled_after <= patience));
        targets.push(("back", run.back_after.is_some_and(|after| after <= 2000.0)));
    }
    targets
}

fn of_look_alike(case: &Case, run: &Outcome, bare: Option<&Outcome>) -> Vec<(&'static str, bool)> {
    let mut targets = vec![("refused", run.refused <= 0.1)];
    if case.traffic == Traffic::Multiplexed {
        targets.push(("blind", run.blind_after.is_some_and(|after| after <= secs(10))));
    }
    // If nothing was refused, two runs differ by chance, as in which listener a connection gets.
    if let Some(bare) = bare.filter(|_| run.refused > 0.0) {
        let names = ["P0 worse", "P1 worse", "P2 worse", "P3 worse"];
        targets
            .extend((0..4).map(|tier| (names[tier], run.served[tier] >= bare.served[tier] - 2.0)));
    }
    targets
}
