//! Findings as text for the terminal, with their targets.

use crate::figure::{Figure, Findings, Series, Spread, Table, Target};

/// About three digits, with thousands set apart.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size if size.is_infinite() => value.to_string(),
        ..0.1 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        ..999.5 => format!("{value:.0}"),
        size => {
            let (thousands, rest) = ((value.round() / 1e3).trunc(), size.round() % 1e3);
            format!("{thousands},{rest:03}")
        }
    }
}

pub fn with_spread(spread: &Spread, unit: &str) -> String {
    let [low, median, high] = [spread.low, spread.median, spread.high].map(number);
    if low == high {
        format!("{median} {unit}")
    } else {
        format!("{median} {unit} ({low} to {high})")
    }
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

/// What the target is for, then the target.
pub fn result(figure: &Figure) -> (String, String) {
    let unit = figure.reference.as_ref().map_or(&*figure.unit, |_| "×");
    let target = match figure.target {
        Target::AtMost(limit) => format!("≤ {limit} {unit}"),
        Target::AtLeast(limit) => format!("≥ {limit} {unit}"),
    };
    (with_spread(&figure.spread(), unit), target)
}

/// What, zso, the reference, the result, the target, the verdict, the others.
fn cells(figure: &Figure) -> [String; 7] {
    let amount = |series: &Series| format!("{} {}", number(series.median()), figure.unit);
    let named = |series: &Series| format!("{} {}", series.name, amount(series));
    let Spread { low, high, .. } = figure.spread();
    let steady = figure.target.is_met_by(low) == figure.target.is_met_by(high);
    let doubt = if steady { "" } else { ", not in every round" };
    let (result, target) = result(figure);
    let others: Vec<_> = figure.others.iter().map(named).collect();
    [
        figure.what.clone(),
        amount(&figure.zso),
        figure.reference.as_ref().map(named).unwrap_or_default(),
        result,
        target,
        format!("{}{doubt}", verdict(figure.is_met())),
        others.join("; "),
    ]
}

pub fn markdown(table: &Table) -> String {
    let width = |column: usize| {
        let cells = (table.rows.iter().chain([&table.head])).map(|row| row[column].chars().count());
        cells.max().unwrap_or(0).max(3)
    };
    let widths: Vec<usize> = (0..table.head.len()).map(width).collect();
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    let line = |row: &Vec<String>| {
        let pad = |(cell, &width)| format!("| {cell:width$} ");
        row.iter().zip(&widths).map(pad).collect::<String>() + "|\n"
    };
    let lines = [&table.head, &rule].into_iter().chain(&table.rows);
    format!("### {}\n\n", table.title) + &lines.map(line).collect::<String>()
}

pub fn plain(findings: &Findings) -> String {
    let describe = |figure| {
        let [what, zso, reference, result, target, verdict, others] = cells(figure);
        let values = [format!("zso {zso}"), reference, others];
        let values: Vec<_> = values.into_iter().filter(|text| !text.is_empty()).collect();
        let values = values.join("; ");
        format!("{what}\n    {result}, target {target}: {verdict}\n    {values}\n")
    };
    let figures = findings.figures.iter().map(describe);
    (figures.chain(findings.tables.iter().map(markdown))).collect()
}

/// The missed targets, the widest gap first.
pub fn summary(findings: &Findings) -> String {
    let all = || findings.figures.iter().chain(&findings.checks);
    let total = all().count();
    if total == 0 {
        return String::new();
    }
    let margin = |figure: &Figure| figure.target.margin(figure.spread().median);
    let mut missed: Vec<_> = all().filter(|figure| !figure.is_met()).collect();
    missed.sort_by(|a, b| margin(a).total_cmp(&margin(b)));
    let line = |figure: &&Figure| {
        let (result, target) = result(figure);
        format!("  missed: {}: {result}, target {target}\n", figure.what)
    };
    let lines: String = missed.iter().map(line).collect();
    format!("{} of {total} targets met\n{lines}", total - missed.len())
}
