//! Incidents as one HTML page, which has no script and loads nothing.

use shedder_common::Tier;

use super::{Incident, Point};
use crate::text::{self, printable};

const HEAD: &str = include_str!("page-head.html");
/// A plot's area, within margins for its axes.
const WIDTH: f32 = 880.0;
const HEIGHT: f64 = 110.0;

/// A band's class in the style sheet, and its top at each point.
type Series = (String, Vec<f64>);

fn escaped(text: &str) -> String {
    html_escape::encode_text(&printable(text)).into()
}

pub fn page(incidents: &[Incident]) -> String {
    let sections: String = incidents.iter().rev().map(section).collect();
    let sections = if incidents.is_empty() { "<p>No incident is recorded.</p>" } else { &sections };
    format!("{HEAD}{sections}\n</html>\n")
}

fn section(incident: &Incident) -> String {
    let account: String = incident.account().iter().map(|it| escaped(it) + " ").collect();
    let lists: String = incident.most_refused().into_iter().map(table).collect();
    format!(
        "<section>\n<h2>{}</h2>\n<p>{account}</p>\n<div class=tables>{}{lists}</div>\n{}</section>\n",
        escaped(&incident.title()),
        table(incident.tier_table()),
        plots(incident).unwrap_or_default()
    )
}

fn table<const N: usize>((header, rows): ([&str; N], Vec<[String; N]>)) -> String {
    let row = |cells: &[String; N]| {
        format!("<tr>{}", cells.each_ref().map(|it| format!("<td>{}", escaped(it))).concat())
    };
    let (header, rows) = (header.map(|it| format!("<th>{it}")).concat(), rows.iter().map(row));
    format!("<table><tr>{header}{}</table>\n", rows.collect::<String>())
}

fn plots(incident: &Incident) -> Option<String> {
    let plot = Plot { incident, span: incident.span()? };
    let each =
        |value: &dyn Fn(&Point) -> f64| incident.timeline.iter().map(value).collect::<Vec<_>>();
    // The lowest tier is drawn first and tallest, and those above it over it.
    let stacked = |count: &dyn Fn(&Point, usize) -> u64| -> Vec<Series> {
        let top =
            |tier: Tier| each(&|it| (0..=tier.index()).map(|tier| it.rate(count(it, tier))).sum());
        Tier::ALL.into_iter().rev().map(|tier| (tier.to_string(), top(tier))).collect()
    };
    let unit = escaped(&incident.unit);
    let mut out = match incident.refusal() {
        Some(refusal) => {
            plot.draw(&format!("{unit} a second: admitted"), &stacked(&|it, tier| it.served[tier]))
                + &plot.draw(
                    &format!("{unit} a second: {refusal}"),
                    &stacked(&|it, tier| it.refused[tier]),
                )
        }
        None => plot.draw(
            &format!("{unit} a second: asked"),
            &stacked(&|it, tier| it.served[tier].saturating_add(it.refused[tier])),
        ),
    };
    let (mut unanswered, mut times) = (stacked(&|it, tier| it.unanswered[tier]), Vec::new());
    for tier in Tier::ALL.into_iter().rev() {
        let millis = |it: &Point| {
            it.response_seconds[tier.index()].map_or(f64::NAN, |it| 1e3 * f64::from(it))
        };
        times.push((format!("{tier} line"), each(&millis)));
    }
    if !incident.has_times_by_tier() {
        unanswered = vec![("all".into(), unanswered.swap_remove(0).1)];
        times.iter_mut().for_each(|(class, _)| *class = "all line".into());
    }
    out += &plot.draw("mean response time, in milliseconds", &times);
    Some(out + &plot.draw("requests a second: never answered", &unanswered))
}

struct Plot<'a> {
    incident: &'a Incident,
    span: [f32; 2],
}

/// The least of 1, 2, 5, 10, 20 and so on that is at least `value`.
fn round_up(value: f64) -> f64 {
    let decade = 10_f64.powf(value.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|it| it * decade)
        .find(|it| *it >= value)
        .unwrap_or(10.0 * decade)
}

impl Plot<'_> {
    fn x(&self, seconds: f32) -> f32 {
        (WIDTH * (seconds - self.span[0]) / (self.span[1] - self.span[0])).clamp(0.0, WIDTH)
    }

    /// Nothing, if all is zero.
    fn draw(&self, title: &str, series: &[Series]) -> String {
        let peak = series.iter().flat_map(|(_, values)| values).copied().fold(0.0, f64::max);
        if peak == 0.0 {
            return String::new();
        }
        let top = round_up(peak);
        let [start, end] = [0.0, self.incident.seconds as f32].map(|it| self.x(it));
        let legend = Tier::ALL.map(|tier| format!("<b class={tier}>{tier}</b>")).concat();
        let legend = if series[0].0.starts_with("all") { "" } else { &legend };
        let paths: String = series.iter().map(|it| self.path(it, top)).collect();
        format!(
            "<figure><figcaption>{title}{legend}</figcaption><svg viewBox='-60 -8 960 138' role=img>\
             <rect class=incident x={start:.1} width={:.1} height={HEIGHT} />{paths}{}</svg></figure>\n",
            end - start,
            self.axes(top)
        )
    }

    fn path(&self, (class, values): &Series, top: f64) -> String {
        let is_line = class.ends_with("line");
        let mut steps = if is_line { String::new() } else { format!("M0 {HEIGHT}") };
        let mut is_joined = !is_line;
        for (point, value) in self.incident.timeline.iter().zip(values) {
            let verb = if std::mem::replace(&mut is_joined, value.is_finite()) { 'L' } else { 'M' };
            if value.is_finite() {
                let (from, until) = (self.x(point.from), self.x(point.until));
                steps += &format!("{verb}{from:.1} {:.1}H{until:.1}", HEIGHT * (1.0 - value / top));
            }
        }
        let close = if is_line { String::new() } else { format!("V{HEIGHT}Z") };
        format!("<path class='{class}' d='{steps}{close}'/>")
    }

    fn axes(&self, top: f64) -> String {
        let level = |share: f64| {
            let (y, value) = (HEIGHT * (1.0 - share), text::rate(share * top));
            format!("<path class=grid d='M0 {y}H{WIDTH}'/><text class=y x=-6 y={y}>{value}</text>")
        };
        let step = round_up(f64::from(self.span[1] - self.span[0]) / 12.0).max(1.0) as f32;
        let times = (0..=12_u8).map(|it| step * ((self.span[0] / step).ceil() + f32::from(it)));
        let time =
            |at: f32| format!("<text x={:.1} y={}>{}s</text>", self.x(at), HEIGHT + 15.0, at + 0.0);
        [0.0, 0.5, 1.0].map(level).concat()
            + &times.filter(|at| *at <= self.span[1]).map(time).collect::<String>()
    }
}
