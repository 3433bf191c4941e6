//! Public traces of arrival times and sizes: Azure's LLM inference traces of 2023 (Patel et al.,
//! Splitwise, ISCA 2024), from the folder in `SHEDDER_TRACES`.

use std::{fmt, fs, path::Path, sync::OnceLock};

use anyhow::{Context, Result};
use shedder::engine::tuning::Times;

pub struct Trace {
    pub name: &'static str,
    /// For each request, the gap before it and its size, both over their mean.
    rows: Vec<[Times; 2]>,
}

impl fmt::Debug for Trace {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name)
    }
}

impl Trace {
    /// A very bursty one and a nearly steady one, or `None` if no folder is named.
    pub fn both() -> Result<Option<&'static [Self; 2]>> {
        static BOTH: OnceLock<[Trace; 2]> = OnceLock::new();
        let Some(folder) = std::env::var_os("SHEDDER_TRACES") else { return Ok(None) };
        if BOTH.get().is_none() {
            let both = [Self::read(folder.as_ref(), "code")?, Self::read(folder.as_ref(), "conv")?];
            BOTH.get_or_init(|| both);
        }
        Ok(BOTH.get())
    }

    fn read(folder: &Path, name: &'static str) -> Result<Self> {
        let path = folder.join(format!("AzureLLMInferenceTrace_{name}.csv"));
        let text = fs::read_to_string(&path)
            .with_context(|| format!("cannot read {}; check SHEDDER_TRACES", path.display()))?;
        let read = |(line, number)| {
            let place = || format!("{}:{number}", path.display());
            read_row(line).with_context(|| format!("{} is not `DATE TIME,TOKENS,TOKENS`", place()))
        };
        let rows: Vec<_> = text.lines().zip(1..).skip(1).map(read).collect::<Result<_>>()?;
        let rows: Vec<_> =
            rows.array_windows().map(|[last, it]| [it[0] - last[0], it[1]]).collect();
        let mean =
            |column: usize| rows.iter().map(|row| row[column]).sum::<f64>() / rows.len() as f64;
        let (gap, size) = (mean(0), mean(1));
        Ok(Self { name, rows: rows.iter().map(|row| [row[0] / gap, row[1] / size]).collect() })
    }

    /// It starts over at its end.
    pub(super) fn rows_from(&self, row: usize) -> impl Iterator<Item = [Times; 2]> {
        self.rows.iter().copied().cycle().skip(row % self.rows.len())
    }
}

/// The second of the day, and all the tokens.
fn read_row(line: &str) -> Option<[f64; 2]> {
    let numbers = line.split_once(' ')?.1.split([':', ',']).map(|it| it.trim().parse().ok());
    let [hour, minute, second, read, written]: [f64; 5] =
        numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?;
    Some([3600.0 * hour + 60.0 * minute + second, read + written])
}
