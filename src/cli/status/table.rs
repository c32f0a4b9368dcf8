//! The table of apps. A row never wraps: on a narrow terminal the lesser columns go first,
//! and then addresses and names are shortened. A pipe gets everything.

use std::cmp::Reverse;

use anstyle::Style;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::{memory, style_of};
use crate::cli::output::{BOLD, PLAIN, RED, YELLOW};
use crate::protocol::AppSnapshot;
use crate::state::text;

const GAP: &str = "  ";
/// One long name or path is cut to this before it costs every row a column.
const ROOMY: usize = 28;
const NARROWEST: usize = 8;
const MOST_LISTED_AT_START: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Free text, which may be shortened.
    Text,
    State,
    Word,
    Number,
}

struct Spec {
    title: &'static str,
    kind: Kind,
    /// The highest goes first when room is short; 0 always stays.
    spare: u8,
    value: fn(&AppSnapshot) -> Option<String>,
}

#[rustfmt::skip]
const SPECS: [Spec; 10] = [
    Spec { title: "APP",       kind: Kind::Text,   spare: 0, value: |app| Some(app.name.clone()) },
    Spec { title: "STATE",     kind: Kind::State,  spare: 0, value: |app| Some(app.state.to_string()) },
    Spec { title: "LISTEN",    kind: Kind::Text,   spare: 0, value: |app| Some(addresses(app)) },
    Spec { title: "PID",       kind: Kind::Number, spare: 1, value: |app| Some(app.pid?.to_string()) },
    Spec { title: "STARTS",    kind: Kind::Number, spare: 5, value: |app| Some(app.starts.to_string()) },
    Spec { title: "CONNS",     kind: Kind::Number, spare: 2, value: |app| Some(app.connections.to_string()) },
    Spec { title: "OPEN",      kind: Kind::Number, spare: 4, value: |app| Some(app.open.to_string()) },
    Spec { title: "QUEUED",    kind: Kind::Number, spare: 6, value: |app| Some(app.queued.to_string()) },
    Spec { title: "MEMORY",    kind: Kind::Number, spare: 3, value: memory },
    Spec { title: "LAST STOP", kind: Kind::Word,   spare: 7, value: |app| Some(app.last_stop?.to_string()) },
];

struct Column {
    spec: &'static Spec,
    cells: Vec<String>,
    /// What the widest cell needs.
    full: usize,
    width: usize,
}

pub fn render(apps: &[AppSnapshot], room: Option<usize>) -> String {
    if apps.is_empty() {
        return String::new();
    }
    let mut columns: Vec<_> = SPECS.iter().map(|spec| Column::new(spec, apps)).collect();
    if let Some(room) = room {
        fit(&mut columns, room);
    }
    let mut out = row(&columns, |column| (column.spec.title, BOLD));
    for (index, app) in apps.iter().enumerate() {
        out += &row(&columns, |column| match column.spec.kind {
            Kind::State => (&column.cells[index], style_of(app.state)),
            _ => (&column.cells[index], PLAIN),
        });
    }
    let lines = apps
        .iter()
        .flat_map(|app| [error_line(app), waiting_line(app)]);
    let reasons: String = lines.flatten().collect();
    if !reasons.is_empty() {
        out += &format!("\n{reasons}");
    }
    out
}

/// What listens where, for `zso start`.
pub fn listening(apps: &[AppSnapshot]) -> String {
    let shown = match apps.len() {
        ..=MOST_LISTED_AT_START => apps,
        _ => &apps[..MOST_LISTED_AT_START / 2],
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
    Some(format!("{RED}{}:{RED:#} {first}\n", app.name))
}

fn waiting_line(app: &AppSnapshot) -> Option<String> {
    let what = text::plain(app.waiting_for.as_ref()?);
    Some(format!(
        "{YELLOW}{}:{YELLOW:#} waiting for {what}\n",
        app.name
    ))
}

impl Column {
    fn new(spec: &'static Spec, apps: &[AppSnapshot]) -> Column {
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
    let is_text = |column: &&mut Column| column.spec.kind == Kind::Text;

    for column in columns.iter_mut().filter(is_text) {
        column.width = column.full.min(ROOMY);
    }
    while total(columns) > room {
        let most_spare = columns.iter().map(|c| c.spec.spare).max().unwrap_or(0);
        if most_spare > 0 {
            columns.retain(|column| column.spec.spare != most_spare);
            continue;
        }
        match columns.iter_mut().filter(is_text).max_by_key(|c| c.width) {
            Some(widest) if widest.width > NARROWEST => widest.width -= 1,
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
            Kind::Number => format!("{padding}{style}{text}{style:#}"),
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

#[cfg(test)]
mod tests {
    use anstream::adapter::strip_str;

    use super::super::example;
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
APP   STATE    LISTEN           PID  STARTS  CONNS  OPEN  QUEUED    MEMORY  LAST STOP
web   running  127.0.0.1:5000  4250       3    212     2       0  40.0 MiB  maxRequests
維基  running  127.0.0.1:5000     -       3    212     2       0  40.0 MiB  maxRequests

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
        assert_eq!(plain(&apps, Some(400)), plain(&apps, None));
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
