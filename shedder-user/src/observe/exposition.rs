//! Summing series on a page in Prometheus's text format, or in OpenMetrics.

use crate::{config::Series, engine::Known};

const BLANK: [char; 2] = [' ', '\t'];

/// The sum of the series that match, unless there is none or one of them is not a reading.
pub fn sum(page: &str, series: &Series) -> Known<f64> {
    let (mut sum, mut has_metric) = (None, false);
    for line in page.lines() {
        let Some(rest) = line.trim_start_matches(BLANK).strip_prefix(&series.metric) else {
            continue;
        };
        if !rest.is_empty() && !rest.starts_with([' ', '\t', '{']) {
            continue;
        }
        has_metric = true;
        let (labels, value) = sample(rest).ok_or_else(|| {
            format!("a line of {} is not in Prometheus's text format", series.metric)
        })?;
        // To Prometheus, a label that is absent is empty.
        let of = |wanted: &str| labels.iter().find(|it| it.0 == wanted).map_or("", |it| &it.1);
        if series.labels.iter().all(|(name, value)| of(name) == value) {
            *sum.get_or_insert(0.0) += value;
            if value < 0.0 || !sum.is_some_and(f64::is_finite) {
                return Err(format!("{series} is {value}, which is not a reading").into());
            }
        }
    }
    sum.ok_or_else(|| match has_metric {
        true => format!("the page has no {series}; check `labels`").into(),
        false => format!("the page has no {}; check `metric`", series.metric).into(),
    })
}

/// Whether the page declares that the metric only ever grows.
pub fn is_counter(page: &str, metric: &str) -> bool {
    // OpenMetrics declares a counter without its suffix.
    let names = [metric, metric.strip_suffix("_total").unwrap_or(metric)];
    let declares =
        |line: &str, name| line.split_ascii_whitespace().eq(["#", "TYPE", name, "counter"]);
    page.lines().any(|line| names.iter().any(|name| declares(line, name)))
}

/// The labels and the value that follow a metric's name. A timestamp or an exemplar is ignored.
fn sample(text: &str) -> Option<(Vec<(&str, String)>, f64)> {
    let (mut rest, mut labels) = (text.trim_start_matches(BLANK), Vec::new());
    if let Some(inside) = rest.strip_prefix('{') {
        rest = inside.trim_start_matches(BLANK);
        while !rest.starts_with('}') {
            let (name, after) = rest.split_once('=')?;
            let (value, after) = quoted(after.trim_start_matches(BLANK))?;
            labels.push((name.trim_end_matches(BLANK), value));
            rest = after.trim_start_matches([' ', '\t', ',']);
        }
        rest = &rest[1..];
    }
    Some((labels, rest.split_ascii_whitespace().next()?.parse().ok()?))
}

/// The string that the text begins with, and what follows it.
fn quoted(text: &str) -> Option<(String, &str)> {
    let (mut chars, mut value) = (text.strip_prefix('"')?.chars(), String::new());
    loop {
        match chars.next()? {
            '"' => return Some((value, chars.as_str())),
            '\\' => match chars.next()? {
                'n' => value.push('\n'),
                escaped @ ('\\' | '"') => value.push(escaped),
                other => value.extend(['\\', other]),
            },
            plain => value.push(plain),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    fn read(page: &str, labels: &[(&str, &str)]) -> Result<f64, String> {
        let labels = labels.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        sum(page, &Series { metric: "m".into(), labels }).map_err(|why| why.to_string())
    }

    #[test]
    fn both_formats_are_read_with_their_optional_parts() {
        let page = "# HELP m m 100\n# TYPE m gauge\nm 1\r\n  m\t{ a = \"x\" , } 2e0 1700000000000\n\
                    m{a=\"x\",b=\"} 9\"} +4.0 17.5 # {trace=\"t\"} 50\nm{} 8\nm_sum 16\nam 32\n# EOF\n";
        assert_eq!(read(page, &[]), Ok(15.0));
        assert_eq!(read(page, &[("a", "x")]), Ok(6.0));
        assert_eq!(read(page, &[("a", "x"), ("b", "")]), Ok(2.0));
    }

    #[test]
    fn what_is_not_a_reading_is_unknown_rather_than_zero() {
        for (page, why) in [
            ("<html>m 1</html>", "check `metric`"),
            ("# TYPE m gauge\n", "check `metric`"),
            ("m{a=\"y\"} 1", "no m{a=\"x\"}; check `labels`"),
            ("m{a=\"x\"} NaN", "is NaN"),
            ("m{a=\"x\"} +Inf", "is inf"),
            ("m{a=\"x\"} 5\nm{a=\"x\",b=\"1\"} -1", "is -1"),
            ("m{a=\"x\"} 1\nm{a=\"x", "not in Prometheus's text format"),
            ("m{a=\"x\"} 1,5", "not in Prometheus's text format"),
            ("m", "not in Prometheus's text format"),
        ] {
            let read = read(page, &[("a", "x")]);
            assert!(read.as_ref().is_err_and(|it| it.contains(why)), "{page}: {read:?}");
        }
        assert_eq!(read("m{a=\"y\"} NaN\nm{a=\"x\"} 0", &[("a", "x")]), Ok(0.0));
    }

    #[test]
    fn a_counter_is_known_by_its_declaration() {
        assert!(is_counter("# TYPE m_total counter", "m_total"));
        assert!(is_counter("# TYPE m counter", "m_total"));
        assert!(!is_counter("# TYPE m_total gauge\n# TYPE n counter", "m_total"));
    }

    /// Values made of the characters that mean something in the format.
    fn labels() -> impl Strategy<Value = BTreeMap<&'static str, String>> {
        let pieces = ["x", "\"", "\\", "\n", "} 1", ",", "=", "#", "é", "\",a=\""];
        let value = prop::collection::vec(prop::sample::select(pieces.to_vec()), 1..3);
        let name = prop::sample::select(vec!["a", "aa", "b"]);
        prop::collection::btree_map(name, value.prop_map(|pieces| pieces.concat()), 0..3)
    }

    fn line(metric: &str, labels: &BTreeMap<&str, String>, value: u16) -> String {
        let escape =
            |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let labels: Vec<_> =
            labels.iter().map(|(name, it)| format!("{name}=\"{}\"", escape(it))).collect();
        format!("{metric}{{{}}} {value}\n", labels.join(","))
    }

    proptest! {
        #![proptest_config(crate::engine::seeded())]

        #[test]
        fn the_sum_is_of_exactly_the_series_that_match(
            all in prop::collection::vec(
                (prop::sample::select(vec!["m", "m_sum", "mm"]), labels(), any::<u16>()), 1..30),
            chosen: prop::sample::Index,
            kept in 0..3_usize,
        ) {
            let page: String = all.iter().map(|(name, labels, it)| line(name, labels, *it)).collect();
            let wanted = chosen.get(&all).1.iter().take(kept);
            let wanted: Vec<_> = wanted.map(|(name, value)| (*name, value.as_str())).collect();
            let matching = all.iter().filter(|(name, labels, _)| {
                *name == "m" && wanted.iter().all(|(name, it)| labels.get(name).is_some_and(|v| v == it))
            });
            let expected = matching.map(|it| f64::from(it.2)).reduce(|sum, it| sum + it);
            prop_assert_eq!(read(&page, &wanted).ok(), expected);
        }

        #[test]
        fn any_text_is_a_reading_or_unknown(page in "(m|m\\{a=\"|[-0-9e \"\\\\{},=é\n]|NaN|Inf){0,30}") {
            prop_assert!(read(&page, &[]).ok().is_none_or(|sum| sum.is_finite() && sum >= 0.0));
        }
    }
}
