//! The results as an SVG chart: a row for each case, with throughput beside latency.

use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::results::{CaseResult, Labels, format_settings};
use crate::units::{Ring, nanoseconds, si};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const TEXT_COLOUR: RGBColor = RGBColor(0x24, 0x29, 0x2f);
const GRID_COLOUR: RGBColor = RGBColor(0xe4, 0xe7, 0xeb);

// In pixels.
const HEADING: u32 = 64;
const CAPTION: u32 = 26;
const ROW: u32 = 30;
const AXIS: u32 = 34;
const PANELS: [u32; 2] = [440, 400];
const GUTTER: u32 = 28;
const FONT: u32 = 16;

pub fn render_svg(results: &[CaseResult]) -> anyhow::Result<String> {
    let Labels { own, shared } = Labels::new(results);
    let labels = own.iter().map(|settings| format_settings(settings)).collect_vec();
    // The viewer chooses the font, so its width is an estimate.
    let margin = 32 + 7 * labels.iter().map(String::len).max().unwrap_or(0) as u32;
    let height = HEADING + CAPTION + ROW * results.len() as u32 + AXIS;
    let size = (margin + PANELS[0] + PANELS[1], height);

    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let title = ("sans-serif", 22, FontStyle::Bold).into_font().color(&TEXT_COLOUR);
        page.draw_text("Virtqueue throughput and latency", &title, (16, 12))?;
        page.draw_text(&format_settings(&shared), &text_style(HPos::Left), (16, 44))?;
        for (row, label) in (0..).zip(&labels) {
            let middle = HEADING + CAPTION + ROW * row + ROW / 2;
            page.draw_text(label, &text_style(HPos::Right), (margin as i32 - 10, middle as i32))?;
        }
        let (left, right) = page.margin(HEADING, 0, margin, 0).split_horizontally(PANELS[0]);
        draw_throughput(&left, results)?;
        draw_latency(&right, results)?;
        page.present()?;
    }
    Ok(svg)
}

fn draw_throughput(area: &Area<'_>, results: &[CaseResult]) -> anyhow::Result<()> {
    let fastest = results.iter().flat_map(|result| &result.rounds).copied().fold(0.0, f64::max);
    // The medians form a column past the longest range, so that none reads as a range's label.
    let edge = fastest * 1.2;
    let mut chart = create_panel(area, "Requests a second: median, and range of rounds")?
        .build_cartesian_2d(0.0..edge, row_range(results))?;
    let label = |&rate: &f64| if rate == 0.0 { "0".into() } else { trim_zeroes(&si(rate)) };
    chart
        .configure_mesh()
        .disable_y_mesh()
        .x_labels(6)
        .max_light_lines(0)
        .bold_line_style(GRID_COLOUR)
        .label_style(text_style(HPos::Center))
        .x_label_formatter(&label)
        .draw()?;
    for (y, result) in row_centres(results) {
        let median = result.requests_per_second;
        let (low, high) = result.rounds.iter().copied().minmax().into_option().unwrap_or_default();
        let plot = chart.plotting_area();
        plot.draw(&Rectangle::new(
            [(0.0, y - 0.33), (median, y + 0.33)],
            ring_colour(result).filled(),
        ))?;
        plot.draw(&PathElement::new([(low, y), (high, y)], TEXT_COLOUR))?;
        for end in [low, high] {
            plot.draw(&PathElement::new([(end, y - 0.14), (end, y + 0.14)], TEXT_COLOUR))?;
        }
        plot.draw(
            &(EmptyElement::at((edge, y)) + Text::new(si(median), (0, 0), text_style(HPos::Right))),
        )?;
    }
    Ok(())
}

fn draw_latency(area: &Area<'_>, results: &[CaseResult]) -> anyhow::Result<()> {
    // The axis counts powers of ten, from a whole one to a whole one.
    let powers = |result: &CaseResult| result.latencies().map(|time| (time.max(1) as f64).log10());
    let (low, high) = results.iter().flat_map(powers).minmax().into_option().unwrap_or_default();
    let (low, high) = ((low - 0.05).floor(), (high + 0.05).ceil());
    let mut chart = create_panel(area, "Latency: ● p50, ○ p99, × p99.9 (log scale)")?
        .build_cartesian_2d(low..high, row_range(results))?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .x_labels((high - low) as usize + 1)
        .max_light_lines(0)
        .bold_line_style(GRID_COLOUR)
        .label_style(text_style(HPos::Center))
        .x_label_formatter(&|&power| trim_zeroes(&nanoseconds(10_f64.powf(power))))
        .draw()?;
    for (y, result) in row_centres(results) {
        let [p50, p99, p999] = powers(result).map(|power| (power, y));
        let (plot, stroke) = (chart.plotting_area(), ring_colour(result).stroke_width(2));
        plot.draw(&PathElement::new([p50, p999], ring_colour(result)))?;
        plot.draw(&Cross::new(p999, 4, stroke))?;
        plot.draw(&Circle::new(p99, 5, WHITE.filled()))?;
        plot.draw(&Circle::new(p99, 5, stroke))?;
        plot.draw(&Circle::new(p50, 5, stroke.filled()))?;
    }
    Ok(())
}

fn create_panel<'a, 'b>(
    area: &'a Area<'b>,
    caption: &str,
) -> anyhow::Result<ChartBuilder<'a, 'static, SVGBackend<'b>>> {
    area.draw_text(caption, &text_style(HPos::Left), (0, CAPTION as i32 / 2))?;
    let mut builder = ChartBuilder::on(area);
    builder.margin_top(CAPTION).margin_right(GUTTER).x_label_area_size(AXIS);
    Ok(builder)
}

/// The vertical axis. Rows count down from 0.
fn row_range(results: &[CaseResult]) -> std::ops::Range<f64> {
    -(results.len() as f64)..0.0
}

fn row_centres(results: &[CaseResult]) -> impl Iterator<Item = (f64, &CaseResult)> {
    results.iter().enumerate().map(|(row, result)| (-0.5 - row as f64, result))
}

/// Blue and orange stay apart in the common kinds of colour blindness.
fn ring_colour(result: &CaseResult) -> RGBColor {
    match result.case.ring {
        Ring::Split => RGBColor(0x4c, 0x8f, 0xd0),
        Ring::Packed => RGBColor(0xee, 0x92, 0x30),
    }
}

fn text_style(anchor: HPos) -> TextStyle<'static> {
    ("sans-serif", FONT).into_font().color(&TEXT_COLOUR).pos(Pos::new(anchor, VPos::Center))
}

/// Removes the zeroes after the decimal point of a round `number`.
fn trim_zeroes(number: &str) -> String {
    number.replace(".00", "").replace(".0 ", " ")
}
