//! `zso logs`: prints the log files, so it needs no supervisor. A terminal gets no escape
//! sequence but colours; a pipe gets the bytes as they are.

use std::collections::VecDeque;
use std::io::{self, BufWriter, ErrorKind, StdoutLock, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::anyhow;
use clap::Args;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::output::{self, DIM};
use super::{Result, client, since, target};
use crate::state::text::EscapeFilter;
use crate::state::{ConfigSource, LogReader, StateFolder};

const LINES_BEFORE_FOLLOWING: usize = 10;
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug, Args)]
pub struct LogsArgs {
    /// The app [default: all apps and zso itself, merged by time]
    app: Option<String>,

    /// Go on printing new lines until interrupted
    #[arg(short, long)]
    follow: bool,

    /// Print only the last N lines [default: all, or 10 with --follow alone]
    #[arg(short = 'n', long, value_name = "N")]
    lines: Option<usize>,

    /// Print only lines since a duration ago or a local time: 2h, 22:30, yesterday, "2027-01-02 03:00"
    #[arg(long, value_name = "TIME", value_parser = since::parse, allow_hyphen_values = true)]
    since: Option<SystemTime>,
}

pub fn execute(file: Option<&Path>, arguments: LogsArgs) -> Result {
    let folder = match target::supervisor(file)? {
        Some(folder) => folder,
        None => Some(target::folder(ConfigSource::Flags(
            target::working_directory()?,
        ))?)
        .filter(|folder| folder.path().exists())
        .ok_or_else(target::no_file)?,
    };
    match &arguments.app {
        Some(app) if !LogReader::has_log(&folder, app) => check_app(&folder, app)?,
        // Tell a mistyped file from one that has not been started.
        None if !folder.path().exists() => drop(target::load(&folder)?),
        _ => {}
    }
    let mut reader = LogReader::new(&folder, arguments.app.as_deref());
    let mut printer = Printer {
        stdout: BufWriter::with_capacity(64 << 10, io::stdout().lock()),
        filter: EscapeFilter::of_stdout(),
        printed: 0,
    };
    match print(&mut reader, &mut printer, &arguments) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            let folder = folder.path().display();
            Err(anyhow!("cannot print the logs in {folder}: {error}").into())
        }
        Ok(()) if printer.printed == 0 && arguments.lines.is_none() && !arguments.follow => {
            output::note(
                match arguments.since.map(humantime::format_rfc3339_seconds) {
                    Some(since) => format!("nothing has been logged since {since}"),
                    None => "nothing has been logged yet".to_owned(),
                },
            );
            Ok(())
        }
        _ => Ok(()),
    }
}

/// An app with no log may not have run yet, or may be mistyped.
fn check_app(folder: &StateFolder, app: &str) -> Result {
    let names = [app.to_owned()];
    if client::connect(folder, &names, false)?.is_some() {
        return Ok(());
    }
    let config = target::load(folder)?;
    let known = config.as_ref().map(target::app_names).unwrap_or_default();
    target::check_names(&names, &known, folder.source())
}

fn print(reader: &mut LogReader, printer: &mut Printer, arguments: &LogsArgs) -> io::Result<()> {
    if let Some(since) = arguments.since {
        reader.skip_to(since)?;
    }
    let default = (arguments.follow && arguments.since.is_none()).then_some(LINES_BEFORE_FOLLOWING);
    if let Some(count) = arguments.lines.or(default) {
        // The last lines of all logs together are among the last lines of each.
        reader.skip_to_last(count)?;
        let mut last = VecDeque::new();
        reader.read(|line| {
            last.push_back(line.to_vec());
            last.drain(..last.len().saturating_sub(count));
            Ok(())
        })?;
        last.iter().try_for_each(|line| printer.line(line))?;
    } else {
        reader.read(|line| printer.line(line))?;
    }
    printer.stdout.flush()?;

    let mut pause = Duration::ZERO;
    while arguments.follow && sleep_while_stdout_is_open(pause) {
        let (began, before) = (Instant::now(), printer.printed);
        reader.read(|line| printer.line(line))?;
        printer.stdout.flush()?;
        // Looking at thousands of idle logs takes at most a tenth of a core.
        pause = match printer.printed - before {
            0 => SHORTEST_PAUSE.max(began.elapsed() * 9),
            _ => SHORTEST_PAUSE / 10,
        };
    }
    Ok(())
}

/// Sleeps, unless the reader of stdout goes away, as `head` does.
fn sleep_while_stdout_is_open(pause: Duration) -> bool {
    let stdout = io::stdout();
    let mut hang_up = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    poll(
        &mut hang_up,
        PollTimeout::try_from(pause).unwrap_or(PollTimeout::MAX),
    ) != Ok(1)
}

struct Printer {
    stdout: BufWriter<StdoutLock<'static>>,
    filter: EscapeFilter,
    printed: u64,
}

impl Printer {
    fn line(&mut self, line: &[u8]) -> io::Result<()> {
        self.printed += 1;
        let line = self.filter.show(line);
        match memchr::memchr(b' ', &line) {
            Some(end) if self.filter == EscapeFilter::Coloured => {
                let time = String::from_utf8_lossy(&line[..end]);
                write!(self.stdout, "{DIM}{time}{DIM:#}")?;
                self.stdout.write_all(&line[end..])
            }
            _ => self.stdout.write_all(&line),
        }
    }
}
