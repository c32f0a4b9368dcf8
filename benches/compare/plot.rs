//! One bar a figure: how many times better or worse than its target it is, with the spread.

use crate::figure::Figure;
use crate::report::result;

const WIDTH: f64 = 1040.0;
const LINE: f64 = 24.0;
const TOP: f64 = 48.0;
/// Where a result that just meets its target stands.
const MIDDLE: f64 = 590.0;
const DOUBLING: f64 = 56.0;
/// Bars end at this many doublings either way.
const REACH: i32 = 3;

fn x(margin: f64) -> f64 {
    let reach = f64::from(REACH);
    MIDDLE + DOUBLING * margin.log2().clamp(-reach, reach)
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x:.0}' y='{y:.0}' text-anchor='{anchor}'>{words}</text>\n")
}

pub fn svg(figures: &[Figure]) -> String {
    let bottom = TOP + LINE * figures.len() as f64;
    let height = bottom + 12.0;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='{WIDTH}' height='{height}' fill='white'/>\n"
    );
    svg += &text(MIDDLE - 24.0, 16.0, "end", "worse than the target");
    svg += &text(MIDDLE + 24.0, 16.0, "start", "better than the target");
    for step in -REACH..=REACH {
        let at = x(2f64.powi(step));
        let (colour, label) = match step {
            0 => ("black", "target".into()),
            _ => ("#ddd", format!("{}×", 1 << step.abs())),
        };
        svg += &format!("<path d='M{at} {TOP}V{bottom}' stroke='{colour}'/>\n");
        svg += &text(at, TOP - 8.0, "middle", &label);
    }
    for (index, figure) in figures.iter().enumerate() {
        let y = TOP + LINE * (index as f64 + 0.5);
        let spread = figure.spread();
        let [low, median, high] =
            [spread.low, spread.median, spread.high].map(|value| x(figure.target.margin(value)));
        let colour = if figure.is_met() {
            "#5aa9d6"
        } else {
            "#e8833a"
        };
        svg += &format!(
            "<path d='M{MIDDLE} {y}H{median:.1}' stroke='{colour}' stroke-width='14'/>\n\
             <path d='M{low:.1} {y}H{high:.1}' stroke='black'/>\n"
        );
        let (result, target) = result(figure);
        let label = figure.what.replace('`', "");
        svg += &text(x(0.0) - 12.0, y + 4.0, "end", &label);
        let outcome = format!("{result}; {target}");
        svg += &text(x(f64::INFINITY) + 12.0, y + 4.0, "start", &outcome);
    }
    svg + "</svg>\n"
}
