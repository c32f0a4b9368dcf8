//! Text for people. An app's output is made safe to show: it cannot move the cursor, retitle
//! the window or talk to the terminal in any other way.

use std::borrow::Cow;
use std::io::{self, IsTerminal};

use anstream::adapter::strip_str;
use anstream::{AutoStream, ColorChoice};

const RESET: &str = "\x1b[0m";

/// Such as `1 app` and `2 processes`.
pub fn count(number: u64, thing: &str) -> String {
    let ending = match number {
        1 => "",
        _ if thing.ends_with('s') => "es",
        _ => "s",
    };
    format!("{number} {thing}{ending}")
}

/// Which escape sequences are passed on to stdout.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EscapeFilter {
    /// A file or a pipe, which gets the bytes as the app wrote them.
    Raw,
    Plain,
    Coloured,
}

impl EscapeFilter {
    pub fn of_stdout() -> EscapeFilter {
        if !io::stdout().is_terminal() {
            EscapeFilter::Raw
        } else if AutoStream::choice(&io::stdout()) == ColorChoice::Never {
            EscapeFilter::Plain
        } else {
            EscapeFilter::Coloured
        }
    }

    pub fn show(self, lines: &[u8]) -> Cow<'_, [u8]> {
        let clean = match self {
            EscapeFilter::Raw => return Cow::Borrowed(lines),
            EscapeFilter::Plain => plain,
            EscapeFilter::Coloured => coloured,
        };
        let lines = String::from_utf8_lossy(lines);
        let lines: String = lines.lines().map(|line| clean(line) + "\n").collect();
        Cow::Owned(lines.into_bytes())
    }
}

/// One line with no escape sequences, and no control characters but tabs.
pub fn plain(line: &str) -> String {
    strip_str(line)
        .flat_map(str::chars)
        .map(|c| if c.is_control() && c != '\t' { ' ' } else { c })
        .collect()
}

/// As [`plain`], but colours are kept, and end with the line.
fn coloured(line: &str) -> String {
    let mut out = String::new();
    let mut done = 0;
    for (start, _) in line.match_indices("\x1b[") {
        let parameter = |c: char| c.is_ascii_digit() || c == ';' || c == ':';
        if let Some(rest) = line[start + 2..]
            .trim_start_matches(parameter)
            .strip_prefix('m')
        {
            out += &plain(&line[done..start]);
            done = line.len() - rest.len();
            out += &line[start..done];
        }
    }
    out += &plain(&line[done..]);
    if done > 0 {
        out += RESET;
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_text_has_no_way_to_the_terminal() {
        assert_eq!(plain("a\x1b]0;title\x07b\x1b[31mc\x1b[2J"), "abc");
        assert_eq!(plain("50%\r100%\tdone é"), "50% 100%\tdone é");
        assert!(!plain("\u{9b}2J\x08\x1b").contains(char::is_control));
    }

    #[test]
    fn only_colours_are_kept_and_they_end_with_the_line() {
        assert_eq!(coloured("\x1b[1;31mred\x1b[2J!"), "\x1b[1;31mred!\x1b[0m");
        assert_eq!(coloured("\x1b[>4;2mkeys"), "keys");
    }
}
