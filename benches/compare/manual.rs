//! Writes the findings into the manual. Each part stands between two comments with its name, so
//! that it can be measured again alone.

use std::path::Path;
use std::process::Command;
use std::time::SystemTime;
use std::{fs, thread};

use anyhow::{Context, Result};
use procfs::{CpuInfo, Current, Meminfo};

use crate::figure::{Figure, Findings, Panel, Series, Table, Target};
use crate::lab::{PATH, output};
use crate::plot;
use crate::report::{markdown, number, with_spread};

/// Replaces the part of docs/performance.md with this name, and its plot, docs/NAME.svg.
pub fn write(part: &str, findings: &Findings, quick: bool) -> Result<()> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let page = docs.join("performance.md");
    let text = fs::read_to_string(&page)?;
    let [begin, end] =
        ["begin", "end"].map(|it| format!("<!-- {it} {part}: written by cargo bench -->"));
    let (before, after) = (text.split_once(&begin))
        .and_then(|(before, rest)| Some((before, rest.split_once(&end)?.1)))
        .with_context(|| format!("{} lacks {begin} or {end}", page.display()))?;

    let mut parts = Vec::new();
    let compared = findings
        .figures
        .iter()
        .filter(|it| it.reference.is_some() && it.contenders().count() > 2);
    let panels = Vec::from_iter(compared.map(panel).chain(findings.panels.clone()));
    if !panels.is_empty() {
        fs::write(docs.join(format!("{part}.svg")), plot::svg(&panels))?;
        parts.push(format!("![The measurements as bars]({part}.svg)\n"));
    }
    if !findings.figures.is_empty() {
        parts.push(markdown(&Table {
            title: "The figures".into(),
            head: ["What", "zso", "Compared with", "Ratio"]
                .map(String::from)
                .into(),
            rows: findings.figures.iter().map(cells).collect(),
        }));
    }
    parts.extend(findings.tables.iter().map(markdown));
    parts.push(setting(quick)?);
    let measured = parts.join("\n");
    fs::write(
        &page,
        format!("{before}{begin}\n\n{measured}\n{end}{after}"),
    )?;
    println!("wrote {part} in {}", page.display());
    Ok(())
}

fn panel(figure: &Figure) -> Panel {
    let better = match figure.target {
        Target::AtMost(_) => "less",
        Target::AtLeast(_) => "more",
    };
    let mut bars = Vec::from_iter(figure.contenders().cloned());
    bars[0].name = "zso".into();
    let title = format!("{}, in {} ({better} is better)", figure.what, figure.unit);
    Panel { title, bars }
}

fn cells(figure: &Figure) -> Vec<String> {
    let amount = |series: &Series| format!("{} {}", number(series.median()), figure.unit);
    let (reference, ratio) = match &figure.reference {
        Some(it) => (
            format!("{} {}", it.name, amount(it)),
            with_spread(&figure.spread(), "×"),
        ),
        None => Default::default(),
    };
    vec![figure.what.clone(), amount(&figure.zso), reference, ratio]
}

/// The date, the hardware and the peers' versions.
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
