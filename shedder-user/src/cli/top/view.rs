//! The screen. Colour only repeats what the words say.

use ratatui::{style::Stylize, text::Line};
use shedder_common::Tier;

use super::history::{History, Rates};
use crate::{
    cli::status::{headline, headroom, responses, verdict},
    status::{ServiceStatus, SignalStatus},
    text::{printable, sparkline},
};

const LISTED_SERVICES: usize = 4;

type Lines = Vec<Line<'static>>;

pub fn screen(history: &History, selected: usize, width: usize, height: usize) -> Lines {
    let status = &history.status;
    let mut lines = vec![Line::from(headline(status)).bold()];
    if let Some(failure) = &history.failure {
        lines.push(
            Line::from("THE DAEMON DOES NOT ANSWER; these are its last figures. Trying again.")
                .red()
                .bold(),
        );
        lines.push(Line::from(printable(failure)).red());
    }
    if status.services.len() > 1 {
        let longest = status.services.iter().map(|service| service.name.chars().count()).max();
        let wide = longest.unwrap_or(0).min(width / 2).max(24);
        let first = selected.saturating_sub(LISTED_SERVICES - 1);
        for (index, service) in status.services.iter().enumerate().skip(first).take(LISTED_SERVICES)
        {
            let marker = if index == selected { '>' } else { ' ' };
            lines.push(coloured(
                format!("{marker} {:wide$.wide$} {}", service.name, service.state()),
                service.shedding,
            ));
        }
    }
    if status.services.is_empty() {
        lines.push("nothing is protected yet".into());
        lines.extend(warnings(&status.warnings, width, height.saturating_sub(lines.len() + 1)));
    }
    if let Some(service) = status.services.get(selected) {
        lines.push(Line::default());
        lines.push(
            coloured(format!("{}: {}", service.name, service.state()), service.shedding).bold(),
        );
        lines.push(verdict(service).into());
        let recent = history.responses.get(&service.name).and_then(|tiers| responses(*tiers, 99));
        lines.extend(headroom(service).into_iter().chain(recent).map(Line::from));
        // The tiers, a decision and the footer keep their room however many signals there are.
        let room = height.saturating_sub(lines.len() + 11).max(1);
        lines.extend(signals(service, width, room));
        lines.extend(tiers(service, history.rates.get(&service.name).into_iter().flatten(), width));
        lines.push(Line::default());
        let room = height.saturating_sub(lines.len() + 1 + service.decisions.len().min(1));
        lines.extend(warnings(&status.warnings, width, room));
        let time_of_day = |at: &str| at.get(11..19).unwrap_or_default().to_owned();
        let decisions = service.decisions.iter().rev();
        lines.extend(
            decisions.map(|event| format!("{} {}", time_of_day(&event.at), event.message).into()),
        );
    }
    lines.resize(height.saturating_sub(1), Line::default());
    let choosing = format!("   ↑↓ service ({} of {})", selected + 1, status.services.len());
    lines.push(
        Line::from(format!(
            "q quit{}   times are UTC",
            if status.services.len() > 1 { &choosing } else { "" }
        ))
        .dim(),
    );
    lines
}

fn coloured(text: String, is_alarming: bool) -> Line<'static> {
    if is_alarming { Line::from(text).red() } else { Line::from(text) }
}

/// Wrapped, because the fix comes at the end of each.
fn warnings(warnings: &[String], width: usize, room: usize) -> Lines {
    let layout = textwrap::Options::new(width).initial_indent("! ").subsequent_indent("  ");
    let mut lines = Vec::new();
    for warning in warnings {
        lines.extend(textwrap::wrap(&printable(warning), &layout).into_iter().map(String::from));
    }
    if lines.len() > room {
        lines.truncate(room.saturating_sub(1));
        lines.push("! `shedder status` has more warnings than fit here".into());
    }
    lines.into_iter().map(|line| Line::from(line).yellow()).collect()
}

fn signals(service: &ServiceStatus, width: usize, room: usize) -> Lines {
    let mut shown: Vec<_> = service.signals.iter().collect();
    if shown.len() > room {
        shown.sort_by(|left, right| {
            right.pressure().unwrap_or(0.0).total_cmp(&left.pressure().unwrap_or(0.0))
        });
        shown.truncate(room);
    }
    let half = width.saturating_sub(46).min(40) / 2;
    let row = |signal: &SignalStatus| {
        let pressure = signal.pressure().unwrap_or(0.0);
        let filled = (pressure * half as f64).round() as usize;
        let side = |from: usize| {
            (from..from + half)
                .map(|cell| if cell < filled { '█' } else { '·' })
                .collect::<String>()
        };
        let (value, limit, over) = (
            signal.shown_value(),
            signal.unit.show(signal.limit),
            if pressure > 1.0 {
                " OVER"
            } else if pressure == 1.0 {
                " FULL"
            } else {
                ""
            },
        );
        coloured(
            format!(
                "{:16.16} {value:>9} {limit:>9}  {}|{}{over}",
                signal.name,
                side(0),
                side(half)
            ),
            pressure >= 1.0,
        )
    };
    let header = format!("{:16} {:>9} {:>9}  {:half$}| limit", "signal", "reading", "limit", "");
    [Line::default(), Line::from(header).underlined()]
        .into_iter()
        .chain(shown.into_iter().map(row))
        .collect()
}

fn tiers<'a>(
    service: &ServiceStatus,
    rates: impl Iterator<Item = &'a Rates>,
    width: usize,
) -> Lines {
    let length = width.saturating_sub(32) / 2;
    let rates: Vec<_> = rates.take(length.max(1)).collect();
    // One scale for all tiers, so that they can be compared.
    let peaks = [0, 1].map(|kind| {
        rates
            .iter()
            .flat_map(|rates| rates.iter())
            .fold(1.0, |peak: f64, tier| peak.max(tier[kind]))
    });
    let row = |tier: Tier| {
        let column = |kind: usize| {
            let graph = sparkline(rates.iter().rev().map(|it| it[tier.index()][kind]), peaks[kind]);
            format!(
                "{graph:>length$} {:>10.0}",
                rates.first().map_or(0.0, |now| now[tier.index()][kind])
            )
        };
        Line::from(format!("{tier:4} {}  {}", column(0), column(1)))
    };
    let (shed, wide) = (if service.dry_run { "would shed/s" } else { "shed/s" }, length + 11);
    let admitted = if service.sheds_requests() { "requests admitted/s" } else { "admitted/s" };
    let header = Line::from(format!("tier {admitted:>wide$}  {shed:>wide$}")).underlined();
    [Line::default(), header].into_iter().chain(Tier::ALL.map(row)).collect()
}
