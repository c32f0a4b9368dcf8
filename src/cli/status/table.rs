//! The table of apps. A row never wraps: on a narrow terminal the lesser columns go first,
//! and then addresses and names are shortened. A pipe gets everything.

use std::cmp::Reverse;
use std::time::Duration;

use anstyle::Style;
use bytesize::ByteSize;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::cli::output::{BOLD, DIM, GREEN, PLAIN, RED, YELLOW};
use crate::config::human;
use crate::protocol::{AppSnapshot, AppState};
use crate::state::text;

const GAP: &str = "  ";
/// One long name or path is cut to this before it costs every row a column.
const PREFERRED_WIDTH: usize = 28;
const MIN_WIDTH: usize = 8;
const MAX_LISTED_AT_START: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum CellType {
    /// Free text, which may be shortened.
    Text,
    State,
    Word,
    Number,
}

struct ColumnSpec {
    title: &'static str,
    kind: CellType,
    /// The highest goes first when room is short; 0 always stays.
    drop_order: u8,
    value: fn(&AppSnapshot) -> Option<String>,
}

#[rustfmt::skip]
const COLUMNS: [ColumnSpec; 13] = [
    ColumnSpec { title: "APP",       kind: CellType::Text,   drop_order: 0, value: |app| Some(app.name.clone()) },
    ColumnSpec { title: "STATE",     kind: CellType::State,  drop_order: 0, value: |app| Some(app.state.to_string()) },
    ColumnSpec { title: "LISTEN",    kind: CellType::Text,   drop_order: 0, value: |app| Some(addresses(app)) },
    ColumnSpec { title: "PID",       kind: CellType::Number, drop_order: 1, value: |app| Some(app.pid?.to_string()) },
    ColumnSpec { title: "STARTS",    kind: CellType::Number, drop_order: 8, value: |app| Some(app.starts.to_string()) },
    ColumnSpec { title: "CONNS",     kind: CellType::Number, drop_order: 2, value: |app| Some(app.connections.to_string()) },
    ColumnSpec { title: "OPEN",      kind: CellType::Number, drop_order: 6, value: |app| Some(app.open.to_string()) },
    ColumnSpec { title: "QUEUED",    kind: CellType::Number, drop_order: 9, value: |app| Some(app.queued.to_string()) },
    ColumnSpec { title: "MEMORY",    kind: CellType::Number, drop_order: 3, value: memory },
    ColumnSpec { title: "LAST STOP", kind: CellType::Word,   drop_order: 10, value: |app| Some(app.last_stop?.to_string()) },
    ColumnSpec { title: "ASLEEP",    kind: CellType::Number, drop_order: 4, value: share_asleep },
    ColumnSpec { title: "LAST SIZE", kind: CellType::Number, drop_order: 5, value: last_size },
    ColumnSpec { title: "WOKEN BY",  kind: CellType::Text,   drop_order: 7, value: |app| Some(text::plain(app.woken_by.as_ref()?)) },
];

struct Column {
    spec: &'static ColumnSpec,
    cells: Vec<String>,
    /// What the widest cell needs.
    full: usize,
    width: usize,
}

pub fn render(apps: &[AppSnapshot], room: Option<usize>) -> String {
    if apps.is_empty() {
        return String::new();
    }
    let mut columns: Vec<_> = COLUMNS.iter().map(|spec| Column::new(spec, apps)).collect();
    if let Some(room) = room {
        fit(&mut columns, room);
    }
    let mut out = row(&columns, |column| (column.spec.title, BOLD));
    for (index, app) in apps.iter().enumerate() {
        out += &row(&columns, |column| match column.spec.kind {
            CellType::State => (&column.cells[index], style_of(app.state)),
            _ => (&column.cells[index], PLAIN),
        });
    }
    let lines = apps
        .iter()
        .flat_map(|app| [error_line(app), waiting_line(app), kept_line(app)]);
    let reasons: String = lines.flatten().collect();
    if !reasons.is_empty() {
        out += &format!("\n{reasons}");
    }
    out
}

/// What listens where, for `zso start`.
pub fn listening(apps: &[AppSnapshot]) -> String {
    let shown = match apps.len() {
        ..=MAX_LISTED_AT_START => apps,
        _ => &apps[..MAX_LISTED_AT_START / 2],
    };
    let width = shown.iter().map(|app| app.name.width()).max().unwrap_or(0);
    let mut out = String::new();
    for app in shown {
        let padding = " ".repeat(width - app.name.width());
        out += &format!(
            "  {BOLD}{}{BOLD:#}{padding}{GAP}{}\n",
            app.name,
            addresses(app)
        );
    }
    if let more @ 1.. = apps.len() - shown.len() {
        out += &format!("  and {more} more apps, which `zso status` lists\n");
    }
    out
}

fn addresses(app: &AppSnapshot) -> String {
    text::plain(&app.listen.join(", "))
}

fn error_line(app: &AppSnapshot) -> Option<String> {
    let first = text::plain(app.last_error.as_ref()?.lines().next()?);
    let said = (app.details.as_ref()).and_then(|details| own_error(&details.last_lines));
    let said = said.map_or(String::new(), |line| format!("  | {}\n", text::plain(line)));
    Some(format!("{RED}{}:{RED:#} {first}\n{said}", app.name))
}

/// The line that most likely says what went wrong. A stack trace or a farewell often follows it.
fn own_error(lines: &[String]) -> Option<&str> {
    let mut lines = lines.iter().rev().filter(|line| !line.trim().is_empty());
    let names_an_error = |line: &&String| {
        let line = line.to_lowercase();
        ["error", "exception", "fatal", "panic"]
            .iter()
            .any(|word| line.contains(word))
    };
    let is_outdented = |line: &&String| !line.starts_with(char::is_whitespace);
    let errors = || lines.clone().filter(names_an_error);
    let best = errors().find(is_outdented).or_else(|| errors().next());
    Some(best.or_else(|| lines.next())?.trim())
}

fn waiting_line(app: &AppSnapshot) -> Option<String> {
    let what = text::plain(app.waiting_for.as_ref()?);
    Some(format!(
        "{YELLOW}{}:{YELLOW:#} waiting for {what}\n",
        app.name
    ))
}

fn kept_line(app: &AppSnapshot) -> Option<String> {
    let left = human(Duration::try_from_secs_f64(app.kept_awake_seconds?).ok()?);
    Some(format!(
        "{GREEN}{}:{GREEN:#} kept awake for another {left}\n",
        app.name
    ))
}

impl Column {
    fn new(spec: &'static ColumnSpec, apps: &[AppSnapshot]) -> Column {
        let cell = |app| (spec.value)(app).unwrap_or_else(|| "-".into());
        let cells: Vec<_> = apps.iter().map(cell).collect();
        let widths = cells.iter().map(|cell| cell.width());
        let full = widths.fold(spec.title.len(), usize::max);
        Column {
            spec,
            cells,
            full,
            width: full,
        }
    }
}

fn fit(columns: &mut Vec<Column>, room: usize) {
    let total =
        |columns: &[Column]| columns.iter().map(|c| c.width + GAP.len()).sum::<usize>() - GAP.len();
    let is_text = |column: &&mut Column| column.spec.kind == CellType::Text;

    for column in columns.iter_mut().filter(is_text) {
        column.width = column.full.min(PREFERRED_WIDTH);
    }
    while total(columns) > room {
        let first_to_drop = columns.iter().map(|c| c.spec.drop_order).max().unwrap_or(0);
        if first_to_drop > 0 {
            columns.retain(|column| column.spec.drop_order != first_to_drop);
            continue;
        }
        match columns.iter_mut().filter(is_text).max_by_key(|c| c.width) {
            Some(widest) if widest.width > MIN_WIDTH => widest.width -= 1,
            _ => break,
        }
    }
    while total(columns) < room {
        let cut = columns.iter_mut().filter(|c| c.width < c.full);
        match cut.max_by_key(|column| Reverse(column.width)) {
            Some(narrowest) => narrowest.width += 1,
            None => break,
        }
    }
}

fn row<'a>(columns: &'a [Column], cell: impl Fn(&'a Column) -> (&'a str, Style)) -> String {
    let cells = columns.iter().map(|column| {
        let (text, style) = cell(column);
        let text = shorten(text, column.width);
        let padding = " ".repeat(column.width.saturating_sub(text.width()));
        match column.spec.kind {
            CellType::Number => format!("{padding}{style}{text}{style:#}"),
            _ => format!("{style}{text}{style:#}{padding}"),
        }
    });
    cells.collect::<Vec<_>>().join(GAP).trim_end().to_owned() + "\n"
}

/// Leaves out the middle, since names and addresses tend to differ at their ends.
fn shorten(text: &str, width: usize) -> String {
    fn within(chars: impl Iterator<Item = char>, mut room: usize) -> Vec<char> {
        let fits = |c: &char| {
            let left = room.checked_sub(c.width().unwrap_or(0));
            left.map(|left| room = left).is_some()
        };
        chars.take_while(fits).collect()
    }

    if text.width() <= width {
        return text.into();
    }
    let head = within(text.chars(), (width - 1) / 2);
    let tail = within(text.chars().rev(), width / 2);
    head.iter().chain(&['…']).chain(tail.iter().rev()).collect()
}

pub fn style_of(state: AppState) -> Style {
    match state {
        AppState::Running | AppState::Frozen | AppState::Hibernated => GREEN,
        AppState::Starting | AppState::Draining | AppState::Stopped => YELLOW,
        AppState::Failing => RED,
        AppState::Asleep | AppState::Offline => DIM,
    }
}

pub fn memory(app: &AppSnapshot) -> Option<String> {
    (app.memory_bytes > 0).then(|| ByteSize(app.memory_bytes).to_string())
}

/// Of an app that is not in memory now.
pub fn last_size(app: &AppSnapshot) -> Option<String> {
    let is_away = app.memory_bytes == 0 || app.hibernated_bytes > 0;
    (is_away && app.last_memory_bytes > 0).then(|| ByteSize(app.last_memory_bytes).to_string())
}

/// Rounded down, so that 100% means never awake.
pub fn share_asleep(app: &AppSnapshot) -> Option<String> {
    Some(format!("{}%", (app.share_asleep()? * 100.0).floor()))
}

#[cfg(test)]
pub fn example(name: &str) -> AppSnapshot {
    AppSnapshot {
        name: name.into(),
        state: AppState::Running,
        listen: vec!["127.0.0.1:5000".into()],
        pid: Some(4250),
        starts: 3,
        connections: 212,
        open: 2,
        queued: 0,
        memory_bytes: 40 << 20,
        hibernated_bytes: 0,
        last_memory_bytes: 40 << 20,
        saved_bytes: 0,
        asleep_seconds: 2999.0,
        awake_seconds: 1.0,
        woken_by: Some("zso wake".into()),
        woken_at: None,
        kept_awake_seconds: None,
        breaker: crate::protocol::BreakerState::Closed,
        last_stop: Some(crate::protocol::StopReason::MaxRequests),
        last_error: None,
        waiting_for: None,
        instances: Vec::new(),
        counters: Default::default(),
        details: None,
    }
}

#[cfg(test)]
mod tests {
    use anstream::adapter::strip_str;

    use super::*;

    fn plain(apps: &[AppSnapshot], room: Option<usize>) -> String {
        strip_str(&render(apps, room)).to_string()
    }

    #[test]
    fn a_pipe_gets_every_column_and_errors_follow_the_table() {
        let mut wiki = example("維基");
        wiki.last_error = Some("exited\x1b[2J with code 1\nTraceback".into());
        wiki.pid = None;
        assert_eq!(
            plain(&[example("web"), wiki], None),
            "\
APP   STATE    LISTEN           PID  STARTS  CONNS  OPEN  QUEUED    MEMORY  LAST STOP    ASLEEP  LAST SIZE  WOKEN BY
web   running  127.0.0.1:5000  4250       3    212     2       0  40.0 MiB  maxRequests     99%          -  zso wake
維基  running  127.0.0.1:5000     -       3    212     2       0  40.0 MiB  maxRequests     99%          -  zso wake

維基: exited with code 1
"
        );
    }

    #[test]
    fn a_narrow_terminal_loses_columns_before_it_loses_an_address() {
        assert_eq!(
            plain(&[example("web")], Some(40)),
            "APP  STATE    LISTEN           PID\nweb  running  127.0.0.1:5000  4250\n"
        );
    }

    #[test]
    fn no_row_wraps_and_a_wide_terminal_cuts_nothing() {
        let mut long = example(&"語".repeat(64));
        long.listen
            .push(format!("unix:/{}/app.sock", "deep/".repeat(30)));
        let apps = [example("web"), long];
        for room in 27..400 {
            let table = plain(&apps, Some(room));
            assert!(table.lines().all(|row| row.width() <= room), "{table}");
        }
        assert_eq!(plain(&apps, Some(500)), plain(&apps, None));
    }

    #[test]
    fn a_start_lists_a_few_apps_and_counts_many() {
        let apps = vec![example("web"); 300];
        let lines = |apps| strip_str(&listening(apps)).to_string();
        assert_eq!(lines(&apps[..1]), "  web  127.0.0.1:5000\n");
        assert_eq!(lines(&apps).lines().count(), 7);
        assert!(lines(&apps).contains("and 294 more apps"));
    }
}
