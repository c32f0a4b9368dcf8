//! Draws measurements as panels of bars, each with the range of its rounds.

use crate::figure::{Panel, Spread};
use crate::report::number;

const COLUMNS: usize = 2;
const PANEL: f64 = 480.0;
const LABEL: f64 = 200.0;
const LONGEST_BAR: f64 = 200.0;
const LINE: f64 = 20.0;

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    let words = words
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('`', "");
    format!(
        "<text x='{x:.0}' y='{:.0}' {style}>{words}</text>\n",
        y + 4.0
    )
}

fn panel(panel: &Panel, left: f64, top: f64) -> String {
    let spreads = Vec::from_iter(panel.bars.iter().map(|bar| Spread::of(&bar.rounds)));
    let largest = spreads
        .iter()
        .map(|it| it.high)
        .fold(f64::MIN_POSITIVE, f64::max);
    let start = left + LABEL;
    let x = |value: f64| start + LONGEST_BAR * value.max(0.0) / largest;
    let mut svg = text(left + 8.0, top, "font-weight='bold'", &panel.title);
    for (index, (bar, spread)) in panel.bars.iter().zip(spreads).enumerate() {
        let y = top + LINE * (index + 1) as f64;
        let colour = if index == 0 { "#2f7fb8" } else { "#bbb" };
        let [low, median, high] = [spread.low, spread.median, spread.high].map(x);
        svg += &text(start - 8.0, y, "text-anchor='end'", &bar.name);
        svg += &format!(
            "<path d='M{start} {y}H{median:.1}' stroke='{colour}' stroke-width='14'/>\n\
             <path d='M{low:.1} {y}H{high:.1}' stroke='black'/>\n"
        );
        svg += &text(high + 6.0, y, "", &number(spread.median));
    }
    svg
}

pub fn svg(panels: &[Panel]) -> String {
    let (mut body, mut top) = (String::new(), LINE);
    for row in panels.chunks(COLUMNS) {
        for (column, each) in row.iter().enumerate() {
            body += &panel(each, PANEL * column as f64, top);
        }
        let bars = row.iter().map(|it| it.bars.len()).max().unwrap_or(0);
        top += LINE * (bars + 2) as f64;
    }
    let (width, height) = (PANEL * COLUMNS as f64, top - LINE);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='{width}' height='{height}' fill='white'/>\n{body}</svg>\n"
    )
}
