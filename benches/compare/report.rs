//! Findings as text for the terminal, and as the measured part of docs/performance.md.

use std::path::Path;
use std::process::Command;
use std::time::SystemTime;
use std::{fs, thread};

use anyhow::{Context, Result};
use procfs::{CpuInfo, Current, Meminfo};

use crate::figure::{Figure, Findings, Series, Spread, Table, Target};
use crate::lab::{PATH, output};
use crate::plot;

const BEGIN: &str = "<!-- begin: written by cargo bench -->";
const END: &str = "<!-- end: written by cargo bench -->";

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

pub fn verdict(met: bool) -> &'static str {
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

fn markdown(table: &Table) -> String {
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
    let total = findings.figures.len();
    if total == 0 {
        return String::new();
    }
    let margin = |figure: &Figure| figure.target.margin(figure.spread().median);
    let mut missed: Vec<_> = (findings.figures.iter().filter(|figure| !figure.is_met())).collect();
    missed.sort_by(|a, b| margin(a).total_cmp(&margin(b)));
    let line = |figure: &&Figure| {
        let (result, target) = result(figure);
        format!("  missed: {}: {result}, target {target}\n", figure.what)
    };
    let lines: String = missed.iter().map(line).collect();
    format!("{} of {total} targets met\n{lines}", total - missed.len())
}

pub fn write_docs(findings: &Findings, quick: bool) -> Result<()> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let page = docs.join("performance.md");
    let text = fs::read_to_string(&page)?;
    let (before, after) = (text.split_once(BEGIN))
        .and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)))
        .with_context(|| format!("{} lacks {BEGIN} or {END}", page.display()))?;
    let head = ["What", "zso", "Against", "Result", "Target", "", "Others"];
    let targets = Table {
        title: "Beside the peers".into(),
        head: head.map(String::from).into(),
        rows: (findings.figures.iter().map(|figure| cells(figure).into())).collect(),
    };
    let mut parts = vec![
        setting(quick)?,
        "![How far each result is from its target](performance.svg)\n".into(),
    ];
    parts.extend([&targets].into_iter().chain(&findings.tables).map(markdown));
    let measured = parts.join("\n");
    fs::write(docs.join("performance.svg"), plot::svg(&findings.figures))?;
    fs::write(
        &page,
        format!("{before}{BEGIN}\n\n{measured}\n{END}{after}"),
    )?;
    println!("wrote {}", page.display());
    Ok(())
}

/// The command, the date, the hardware and the peers' versions.
fn setting(quick: bool) -> Result<String> {
    let version = |program: &str, flag: &str| -> Result<String> {
        // xinetd prints its version to stderr.
        let script = format!("{program} {flag} 2>&1");
        let text = output(Command::new("sh").args(["-c", &script]).env("PATH", PATH))?;
        let starts_with_digit = |word: &&str| word.starts_with(|first: char| first.is_numeric());
        let number = text.split_whitespace().find(starts_with_digit);
        Ok(number.unwrap_or("of unknown version").into())
    };
    let cpu = CpuInfo::current()?;
    Ok(format!(
        "Measured on {:.10} with `cargo bench --{} --write`: {} cores of {}, {:.0} GiB, Linux {}, \
         xinetd {}, systemd {}.\n",
        humantime::format_rfc3339(SystemTime::now()).to_string(),
        if quick { " --quick" } else { "" },
        thread::available_parallelism()?,
        cpu.model_name(0).unwrap_or(std::env::consts::ARCH),
        Meminfo::current()?.mem_total as f64 / f64::from(1 << 30),
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim_end(),
        version("xinetd", "-version")?,
        version("systemctl", "--version")?,
    ))
}
