//! Turns an inetd.conf, xinetd's files or a zero.config into the text of a zso.toml.
//!
//! No service is opened to a client that could not reach it before: a restriction that has no
//! equivalent is an error with its line, and whatever else is lost comes back as a warning.
//! Nothing is written, and the text has passed the loader.

mod daemon;
mod inetd;
mod input;
mod ip_set;
mod render;
mod service;
mod system;
mod tcp_wrappers;
#[cfg(test)]
mod tests;
mod xinetd;
mod zero;

use std::path::Path;

use crate::config::{Diagnostic, Error};
use input::{IncludeStack, InputFile};
use service::Collector;
use system::SystemFiles;

pub struct Imported {
    pub toml: String,
    /// What was dropped or changed, each with its file and line.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Inetd,
    Xinetd,
    Zero,
}

/// `command` is for a zero.config, which names none. `etc` stands for /etc.
pub fn import(path: &Path, command: &[String], etc: &Path) -> Result<Imported, Error> {
    convert(path, command, &SystemFiles::read(etc)?)
}

fn convert(path: &Path, command: &[String], system: &SystemFiles) -> Result<Imported, Error> {
    let whole = |error: Diagnostic| error.in_file(path, &[]);
    let mut includes = IncludeStack::default();
    let source = (!path.is_dir()).then(|| includes.read(path)).transpose()?;
    let format = source.as_ref().map_or(Format::Xinetd, format_of);
    if format == Format::Zero && command.is_empty() {
        return Err(whole(
            Diagnostic::new("a zero.config does not say what to run").hint(
                "add the command, as in `zso import config/zero.config -- java -jar app.jar`",
            ),
        ));
    }
    if format != Format::Zero && !command.is_empty() {
        return Err(whole(
            Diagnostic::new("the file names its own commands")
                .hint("a command after `--` is for a zero.config only"),
        ));
    }

    let mut collector = Collector::default();
    match (format, &source) {
        (Format::Inetd, Some(source)) => inetd::read(source, system, &mut collector),
        (Format::Zero, Some(source)) => {
            zero::read(source, command, system, includes, &mut collector)
        }
        _ => xinetd::read(path, source.as_ref(), system, includes, &mut collector),
    }?;
    let Collector {
        services, warnings, ..
    } = collector;
    if services.is_empty() {
        let error = Diagnostic::new("there is no enabled service that zso can run");
        return Err(whole(match warnings.is_empty() {
            true => error,
            false => error.hint(warnings.join("\n  ")),
        }));
    }
    let toml = render::checked(service::into_apps(services))?;
    Ok(Imported { toml, warnings })
}

/// The first line that is no comment tells the formats apart.
fn format_of(source: &InputFile) -> Format {
    let Some((_, line)) = source.lines().next() else {
        let is_zero = source.path.extension().is_some_and(|end| end == "config");
        return if is_zero { Format::Zero } else { Format::Inetd };
    };
    if inetd::is_entry(line) {
        Format::Inetd
    } else if xinetd::is_directive(line) {
        Format::Xinetd
    } else if zero::is_statement(line) {
        Format::Zero
    } else {
        Format::Inetd
    }
}
