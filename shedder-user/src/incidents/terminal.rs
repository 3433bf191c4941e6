//! An incident as text.

use shedder_common::Tier;

use super::{Incident, Point};
use crate::text::{self, printable};

const PLOT_WIDTH: usize = 56;

fn table<const N: usize>((header, rows): ([&str; N], Vec<[String; N]>)) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    text::table("  ", header, &rows)
}

pub fn in_brief(incident: &Incident) -> String {
    let account: String =
        incident.account().iter().map(|it| format!("  {}\n", printable(it))).collect();
    format!("{}\n{account}{}", printable(&incident.title()), table(incident.tier_table()))
}

pub fn in_detail(incident: &Incident) -> String {
    let parts = [in_brief(incident)].into_iter().chain(plot(incident));
    parts.chain(incident.most_refused().into_iter().map(table)).collect::<Vec<_>>().join("\n")
}

fn plot(incident: &Incident) -> Option<String> {
    let [from, until] = incident.span()?;
    let column = |at: f32| ((at - from) / (until - from) * PLOT_WIDTH as f32) as usize;
    // A column has the highest of its points, so that a brief spike shows in a long incident.
    let rates = |count: &dyn Fn(&Point) -> u64| {
        let mut rates = [0.0_f64; PLOT_WIDTH];
        for point in &incident.timeline {
            let width = column(point.until).saturating_sub(column(point.from)).max(1);
            for rate in rates.iter_mut().skip(column(point.from)).take(width) {
                *rate = rate.max(point.rate(count(point)));
            }
        }
        rates
    };
    let by_tier = |counts: &dyn Fn(&Point, usize) -> u64| -> Vec<_> {
        Tier::ALL.map(|tier| (tier.to_string(), rates(&|it| counts(it, tier.index())))).into()
    };
    let (unit, unanswered) = (printable(&incident.unit), rates(&|it| it.unanswered.iter().sum()));
    let mut plots = match incident.refusal() {
        Some(refusal) => vec![
            (format!("{unit} admitted"), by_tier(&|it, tier| it.served[tier])),
            (format!("{unit} {refusal}"), by_tier(&|it, tier| it.refused[tier])),
        ],
        None => vec![(
            format!("{unit} asked"),
            by_tier(&|it, tier| it.served[tier].saturating_add(it.refused[tier])),
        )],
    };
    plots.push(("requests unanswered".into(), vec![("all".into(), unanswered)]));
    let mut out = String::new();
    for (title, rows) in plots {
        let peak = rows.iter().flat_map(|(_, rates)| *rates).fold(0.0, f64::max);
        if peak > 0.0 {
            out += &format!("  {title}, up to {}/s\n", text::rate(peak));
            out.extend(
                rows.iter()
                    .map(|(name, it)| format!("  {name:3} │{}│\n", text::sparkline(*it, peak))),
            );
        }
    }
    let [start, end] = [0.0, incident.seconds as f32].map(|at| column(at).min(PLOT_WIDTH - 1));
    let axis: String =
        (0..PLOT_WIDTH).map(|at| if (start..=end).contains(&at) { '━' } else { '─' }).collect();
    let (first, last) = (format!("{from:+.0}s"), format!("{until:+.0}s"));
    Some(
        out + &format!(
            "      └{axis}┘\n       {first:8}{:^1$}{last:>8}\n",
            "━ the incident",
            PLOT_WIDTH - 16
        ),
    )
}
