//! Text for terminals and logs.

use std::fmt::Display;

/// Whether a character shows as itself, rather than steering the terminal or the reading order.
pub fn is_printable(c: char) -> bool {
    !c.is_control() && !matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text on one line, with what is not printable spelled out.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_printable(c) { shown.push(c) } else { shown.extend(c.escape_default()) }
    }
    shown
}

/// The items with commas between them.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn replica_label(service: &str, replica: &str) -> String {
    format!("{service} [{replica}]")
}

/// Rows in aligned columns, each line indented and ended.
pub fn table<const N: usize>(indent: &str, header: [&str; N], rows: &[[String; N]]) -> String {
    let header = header.map(str::to_owned);
    let lines = || [&header].into_iter().chain(rows);
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{indent}{}\n", cells.join("  ").trim_end())
    };
    lines().map(line).collect()
}

/// A count a second. A small one keeps a decimal, so that it does not read as nothing.
pub fn rate(per_second: f64) -> String {
    format!("{per_second:.*}", usize::from(0.0 < per_second && per_second < 9.95))
}

/// Who is shed at a keep-tier. `is_metered` says that only a part of that tier may get in.
pub fn shed_tiers(keep_tier: u8, is_metered: bool) -> &'static str {
    match (keep_tier, is_metered) {
        (0, _) => "all but P0",
        (1, false) => "P3 and P2",
        (1, true) => "P3, P2 and as needed P1",
        (2, false) => "P3",
        (2, true) => "P3 and as needed P2",
        _ => "part of P3",
    }
}

/// What is being done, in a few words.
pub fn stance(shedding: bool, dry_run: bool, keep_tier: u8, is_metered: bool) -> String {
    let whom = shed_tiers(keep_tier, is_metered);
    match (shedding, dry_run) {
        (false, false) => "admitting everything".into(),
        (false, true) => "admitting everything (dry run)".into(),
        (true, false) => format!("shedding {whom} (keep-tier {keep_tier})"),
        (true, true) => format!("would shed {whom} (dry run, keep-tier {keep_tier})"),
    }
}

/// A bar for each value, of which `peak` is the tallest. Only zero is blank.
pub fn sparkline(values: impl IntoIterator<Item = f64>, peak: f64) -> String {
    const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    values.into_iter().map(|value| BARS[((8.0 * value / peak).ceil() as usize).min(8)]).collect()
}
