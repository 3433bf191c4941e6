//! Goodput by tier as stacked areas, in a panel for each kind of protection.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use shedder_common::Tier;

/// Dark to light, so that the order survives greyscale and colour blindness.
const SHADES: [RGBColor; 4] = [
    RGBColor(8, 48, 107),
    RGBColor(49, 130, 189),
    RGBColor(158, 202, 225),
    RGBColor(253, 174, 107),
];

/// A title, and each tier's goodput at each x.
pub type Panel<'a> = (&'a str, Vec<(f64, [f64; 4])>);

pub fn stacked(path: &Path, x_label: &str, x_max: f64, panels: &[Panel]) -> Result<()> {
    let root = SVGBackend::new(path, (220 * panels.len() as u32, 300)).into_drawing_area();
    root.fill(&WHITE)?;
    let body = root.titled("Goodput by tier, % of the server's capacity", ("sans-serif", 20))?;
    for (index, (area, (title, points))) in
        body.split_evenly((1, panels.len())).iter().zip(panels).enumerate()
    {
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 17))
            .margin(8)
            .x_label_area_size(38)
            .y_label_area_size(28)
            .build_cartesian_2d(0.0..x_max, 0.0..105.0)?;
        let whole = |value: &f64| format!("{value:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh()
            .max_light_lines(0)
            .x_labels(8)
            .y_labels(6)
            .label_style(("sans-serif", 14));
        mesh.x_desc(x_label).x_label_formatter(&whole).y_label_formatter(&whole).draw()?;
        for tier in Tier::ALL.into_iter().rev() {
            let top = points
                .iter()
                .map(|(x, tiers)| (*x, tiers[..=tier.index()].iter().sum::<f64>().min(105.0)));
            let floor = points.last().into_iter().chain(points.first()).map(|(x, _)| (*x, 0.0));
            let shade = SHADES[tier.index()].filled();
            chart
                .draw_series([Polygon::new(top.chain(floor).collect::<Vec<_>>(), shade)])?
                .label(tier.to_string())
                .legend(move |(x, y)| Rectangle::new([(x, y - 6), (x + 14, y + 6)], shade));
        }
        if index == 0 {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::UpperRight)
                .label_font(("sans-serif", 15))
                .draw()?;
        }
    }
    Ok(root.present()?)
}
