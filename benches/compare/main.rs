//! `cargo bench`: zso beside xinetd and systemd, then zso at scale. docs/performance.md has the method.
//!
//! Each row runs as a copy of this program in namespaces of its own, and hands back its tables.

mod client;
mod figure;
mod gauge;
mod lab;
#[path = "../../tests/servers/manager.rs"]
pub mod manager;
mod manual;
mod peers;
mod plot;
mod report;
#[path = "../../tests/rig/mod.rs"]
pub mod rig;
mod rows;
mod sandbox;
mod tool;
mod zso;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use figure::Findings;
use lab::Lab;
use rows::Row;
use sandbox::Sandbox;

/// Measures zso beside its peers, and at scale
#[derive(Parser)]
#[command(bin_name = "cargo bench --")]
struct Options {
    /// The rows to run; all if none is named
    rows: Vec<Row>,
    /// A few seconds a row, for rough figures
    #[arg(long)]
    quick: bool,
    /// Put the tables and plots into docs/, for each part whose rows have all run
    #[arg(long)]
    write: bool,
    /// The zso to measure
    #[arg(long, env = "ZSO_BIN", default_value = env!("CARGO_BIN_EXE_zso"))]
    zso: PathBuf,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
    /// The job of a copy inside the namespaces, as JSON.
    #[arg(long, hide = true)]
    inside: Option<String>,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if let Some(job) = &options.inside {
        let (row, lab): (Row, Lab) = serde_json::from_str(job)?;
        sandbox::furnish()?;
        serde_json::to_writer(io::stdout(), &row.measure(&lab)?)?;
        return Ok(ExitCode::SUCCESS);
    }

    let rows = match options.rows.as_slice() {
        [] => Row::value_variants(),
        named => named,
    };
    let sandbox = Sandbox::new(&options.zso, options.quick)?;
    let (mut parts, mut failed) = (BTreeMap::<_, Findings>::new(), Vec::new());
    for &row in rows {
        let start = Instant::now();
        println!("== {}", row.name());
        match sandbox.run(row) {
            Ok(findings) => {
                print!("{}", report::plain(&findings));
                parts.entry(row.part()).or_default().extend(findings);
            }
            Err(_) if sandbox.interrupted() => return Ok(ExitCode::FAILURE),
            Err(error) => {
                eprintln!("error: {error:#}");
                failed.push(row.name());
            }
        }
        println!("({:.0} s)\n", start.elapsed().as_secs_f64());
    }
    let mut all = Findings::default();
    for (part, findings) in parts {
        let has_run = |row: &Row| rows.contains(row) && !failed.contains(&row.name());
        let mut own = Row::value_variants()
            .iter()
            .filter(|row| row.part() == part);
        if options.write && own.all(has_run) {
            manual::write(part, &findings, options.quick)?;
        }
        all.extend(findings);
    }
    print!("{}", report::summary(&all));
    if !failed.is_empty() {
        eprintln!("error: could not measure {}", failed.join(", "));
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}
