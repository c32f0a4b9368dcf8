//! Results to stdout, messages to stderr. Colour reaches only a terminal that wants it, and
//! a reader that has gone away is no error.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use anstream::stream::RawStream;
use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use log::Level;

use super::{Error, Result};
use crate::state::{journal, text};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const RED: Style = AnsiColor::Red.on_default();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();

/// `text` ends with its own newline. It may have styles, so the caller must strip the escape
/// sequences of any text from an app.
pub fn result(text: &str) -> Result {
    let stdout = io::stdout();
    written(AutoStream::new(stdout, colour(&io::stdout())).write_all(text.as_bytes()))
}

/// What a write to stdout means for the command.
pub fn written(outcome: io::Result<()>) -> Result {
    match outcome {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow::anyhow!("cannot write to stdout: {error}").into())
        }
        _ => Ok(()),
    }
}

pub fn note(message: impl Display) {
    print_message(Level::Info, PLAIN, "", message);
}

pub fn warning(message: impl Display) {
    print_message(Level::Warn, YELLOW.bold(), "warning: ", message);
}

pub fn error(message: impl Display) {
    print_message(Level::Error, RED.bold(), "error: ", message);
}

pub fn failure(failure: &Error) {
    match failure {
        Error::Failed(cause) => error(format_args!("{cause:#}")),
        Error::Usage(message) => error(message),
        Error::NotRunning(message) => note(message),
        Error::Reported => {}
    }
}

fn print_message(level: Level, style: Style, label: &str, message: impl Display) {
    if journal::receives(io::stderr()) {
        let entries = journal::entries(level, format!("{label}{message}").lines());
        let _ = io::stderr().write_all(entries.as_bytes());
        return;
    }
    let mut lines = format!("{style}{label}{style:#}");
    for line in message.to_string().lines() {
        lines += &(text::plain(line) + "\n");
    }
    let _ = AutoStream::new(io::stderr(), colour(&io::stderr())).write_all(lines.as_bytes());
}

fn colour(stream: &(impl RawStream + IsTerminal)) -> ColorChoice {
    if IsTerminal::is_terminal(stream) {
        ColorChoice::Auto
    } else {
        ColorChoice::Never
    }
}

/// The columns of stdout, if it is a terminal.
pub fn width() -> Option<usize> {
    terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into())
}
