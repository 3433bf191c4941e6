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

/// What is being done, in a few words.
pub fn stance(shedding: bool, dry_run: bool, keep_tier: u8) -> String {
    let doing = match (shedding, dry_run) {
        (false, false) => "admitting everything",
        (false, true) => "admitting everything (dry-run)",
        (true, false) => "shedding",
        (true, true) => "would be shedding (dry-run)",
    };
    format!("{doing}, keep-tier {keep_tier}")
}
