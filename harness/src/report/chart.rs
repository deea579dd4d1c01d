//! Timelines as SVG: one column for each run, on shared scales, with the faults shaded.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::figures::Figures;
use super::{RunReport, ScenarioReport};

const WIDTH: u32 = 460;
const HEADING_HEIGHT: u32 = 30;
const LABEL_HEIGHT: u32 = 18;
const LEFT_MARGIN: u32 = 52;
const RIGHT_MARGIN: u32 = 18;
const PANEL_HEIGHT: u32 = 170;
const FONT: &str = "sans-serif";
/// The bottom of the logarithmic scales.
const FLOOR: f64 = 1.0;

// From the Okabe-Ito palette, which stays distinct under colour blindness.
const GREEN: RGBColor = RGBColor(0, 158, 115);
const AMBER: RGBColor = RGBColor(230, 159, 0);
const RUST: RGBColor = RGBColor(190, 60, 0);
const SKY: RGBColor = RGBColor(86, 180, 233);
const NAVY: RGBColor = RGBColor(0, 90, 160);
const GREY: RGBColor = RGBColor(150, 150, 150);
const INK: RGBColor = RGBColor(40, 44, 52);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

struct Panel {
    title: &'static str,
    style: Style,
    series: &'static [Series],
}

enum Style {
    /// Areas, each on top of those before it.
    Stacked,
    /// Lines on a logarithmic scale, as the runs differ by orders of magnitude.
    Logarithmic,
}

struct Series {
    label: &'static str,
    color: RGBColor,
    value: fn(&Figures) -> Option<f64>,
}

const PANELS: [Panel; 3] = [
    Panel {
        title: "Requests/s",
        style: Style::Stacked,
        series: &[
            Series { label: "success", color: GREEN, value: |f| Some(f.rate_of(f.all.success)) },
            Series { label: "shed", color: AMBER, value: |f| Some(f.rate_of(f.all.shed)) },
            Series { label: "errors", color: RUST, value: |f| Some(f.rate_of(f.all.errors)) },
        ],
    },
    Panel {
        title: "Latency, ms",
        style: Style::Logarithmic,
        series: &[
            Series { label: "p90", color: SKY, value: |f| Some(f.all.p90? * 1e3) },
            Series { label: "p99", color: NAVY, value: |f| Some(f.all.p99? * 1e3) },
            Series { label: "own lag", color: GREY, value: |f| Some(f.lag_max? * 1e3) },
        ],
    },
    Panel {
        title: "Backend",
        style: Style::Logarithmic,
        series: &[
            Series { label: "calls/s", color: SKY, value: |f| f.backend_rate },
            Series { label: "in flight", color: NAVY, value: |f| f.backend_in_flight },
        ],
    },
];

/// Draws `runs` side by side, on scales that fit every run of the scenario.
pub fn draw(scenario: &ScenarioReport, runs: &[RunReport]) -> Result<String> {
    let panels: Vec<_> = PANELS.iter().filter_map(|panel| Some((panel, panel.peak(scenario)?))).collect();
    let top = HEADING_HEIGHT + LABEL_HEIGHT * runs.first().map_or(0, |run| run.faults.len() as u32);
    let size = (WIDTH * runs.len() as u32, top + PANEL_HEIGHT * panels.len() as u32);
    let mut svg = String::new();
    let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    root.fill(&WHITE)?;
    for (run, column) in runs.iter().zip(root.split_evenly((1, runs.len().max(1)))) {
        let (heading, body) = column.split_vertically(top);
        let bold = (FONT, 20, FontStyle::Bold).into_font().color(&INK);
        heading.draw_text(&run.arm.to_string(), &bold, (8, 8))?;
        name_faults(&heading, run, scenario.seconds())?;
        for (&(panel, peak), area) in panels.iter().zip(body.split_evenly((panels.len(), 1))) {
            panel.draw_legend(&area)?;
            let plot = Plot { area, panel, scenario, run };
            match panel.style {
                Style::Stacked => plot.draw(0.0..peak * 1.1, (0.0, peak * 1.1))?,
                Style::Logarithmic => plot.draw((FLOOR..peak * 2.0).log_scale(), (FLOOR, peak * 2.0))?,
            }
        }
    }
    root.present()?;
    drop(root);
    Ok(svg)
}

/// Gives each fault a row above the panels: a bar as wide as its shade, with its name.
fn name_faults(area: &Area<'_>, run: &RunReport, seconds: f64) -> Result<()> {
    let plot_width = f64::from(WIDTH - LEFT_MARGIN - RIGHT_MARGIN);
    let x = |time: f64| (f64::from(LEFT_MARGIN) + plot_width * (time / seconds).min(1.0)) as i32;
    for (fault, y) in run.faults.iter().zip((HEADING_HEIGHT as i32..).step_by(LABEL_HEIGHT as usize)) {
        let bar = [(x(fault.start), y), (x(fault.end), y + LABEL_HEIGHT as i32 - 2)];
        area.draw(&Rectangle::new(bar, shade()))?;
        // It runs towards the side that has more room.
        let is_early = fault.start < seconds - fault.end;
        let (side, anchor) =
            if is_early { (HPos::Left, x(fault.start) + 3) } else { (HPos::Right, x(fault.end) - 3) };
        let font = (FONT, 15).into_font().color(&INK).pos(Pos::new(side, VPos::Top));
        area.draw_text(&fault.fault, &font, (anchor, y + 3))?;
    }
    Ok(())
}

fn shade() -> ShapeStyle {
    INK.mix(0.13).filled()
}

impl Panel {
    /// The height of a series, counting those beneath it in a stack.
    fn height(&self, series: usize, figures: &Figures) -> Option<f64> {
        match self.style {
            Style::Stacked => self.series[..=series].iter().map(|below| (below.value)(figures)).sum(),
            Style::Logarithmic => Some((self.series[series].value)(figures)?.max(FLOOR)),
        }
    }

    /// `None` if there is nothing to draw.
    fn peak(&self, scenario: &ScenarioReport) -> Option<f64> {
        let moments = scenario.runs.iter().flat_map(|run| &run.timeline);
        let heights =
            moments.flat_map(|figures| (0..self.series.len()).filter_map(|s| self.height(s, figures)));
        Some(heights.reduce(f64::max)?.max(10.0))
    }

    fn draw_legend(&self, area: &Area<'_>) -> Result<()> {
        let font = (FONT, 16).into_font().color(&INK);
        area.draw_text(self.title, &font, (8, 8))?;
        for (series, x) in self.series.iter().zip((150..).step_by(90)) {
            area.draw(&Rectangle::new([(x, 8), (x + 10, 18)], series.color.filled()))?;
            area.draw_text(series.label, &font, (x + 15, 8))?;
        }
        Ok(())
    }
}

/// One panel of one run.
struct Plot<'a, 'svg> {
    area: Area<'svg>,
    panel: &'a Panel,
    scenario: &'a ScenarioReport,
    run: &'a RunReport,
}

impl Plot<'_, '_> {
    fn draw<Y>(&self, scale: Y, (bottom, top): (f64, f64)) -> Result<()>
    where
        Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let mut chart = ChartBuilder::on(&self.area)
            .margin_top(28)
            .margin_right(RIGHT_MARGIN)
            .x_label_area_size(26)
            .y_label_area_size(LEFT_MARGIN)
            .build_cartesian_2d(0.0..self.scenario.seconds(), scale)?;
        (chart.configure_mesh().disable_x_mesh().max_light_lines(0))
            .bold_line_style(INK.mix(0.12))
            .axis_style(INK.mix(0.4))
            .label_style((FONT, 15).into_font().color(&INK))
            .x_labels(9)
            .y_labels(5)
            .x_label_formatter(&|seconds| format!("{seconds} s"))
            .y_label_formatter(&|value| format!("{value:.0}"))
            .draw()?;

        // The tallest of a stack goes first, and the others are painted over it.
        for (index, series) in self.panel.series.iter().enumerate().rev() {
            let steps = self.run.timeline.iter().filter_map(|figures| {
                let height = self.panel.height(index, figures)?;
                Some([(figures.start, height), (figures.end, height)])
            });
            match self.panel.style {
                Style::Stacked => chart.draw_series(AreaSeries::new(steps.flatten(), 0.0, series.color))?,
                Style::Logarithmic => {
                    let middles = steps.map(|[(start, height), (end, _)]| (start.midpoint(end), height));
                    chart.draw_series(LineSeries::new(middles, series.color.stroke_width(2)))?
                }
            };
        }

        let faults = self.run.faults.iter();
        chart.draw_series(
            faults.map(|fault| Rectangle::new([(fault.start, bottom), (fault.end, top)], shade())),
        )?;
        Ok(())
    }
}
