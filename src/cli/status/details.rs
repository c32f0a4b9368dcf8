//! Everything that is known about one app, one item per line. What does not apply is left out.

use std::time::Duration;

use bytesize::ByteSize;

use super::table::{last_size, memory, share_asleep, style_of};
use crate::cli::output::{BOLD, DIM};
use crate::config;
use crate::protocol::{AppSnapshot, AppState, BreakerState};
use crate::state::text;

/// A label and its value, which may have several lines or none.
type Row<'a> = (&'a str, String);

pub fn render(app: &AppSnapshot) -> String {
    let details = app.details.clone().unwrap_or_default();
    let style = style_of(app.state);
    let online = app.state != AppState::Offline;
    let uptime = details
        .uptime_seconds
        .map(|seconds| seconds.max(1.0) as u64);
    let connections = format!(
        "{} in all, {} open, {} queued",
        app.connections, app.open, app.queued
    );
    let on_disk = (app.hibernated_bytes > 0).then_some(ByteSize(app.hibernated_bytes));
    let breaker = (app.breaker != BreakerState::Closed).then_some(app.breaker);
    let instances = app.instances.iter().map(|instance| {
        let pid = instance
            .pid
            .map_or(String::new(), |pid| format!("pid {pid}, "));
        format!(
            "{pid}{}, {}% of new clients",
            instance.state, instance.share
        )
    });
    let rows = [
        ("listen", app.listen.join("\n")),
        row("pid", app.pid),
        ("instances", instances.collect::<Vec<_>>().join("\n")),
        row("waiting for", app.waiting_for.as_ref()),
        row("says", details.status),
        row("up for", uptime.map(Duration::from_secs).map(config::human)),
        row("memory", memory(app)),
        row("on disk", on_disk),
        row("last size", last_size(app)),
        row("asleep", share_asleep(app).map(|it| it + " of the time")),
        row("woken by", details.woken_by),
        row("woken at", app.woken_at.as_ref()),
        row("kept awake by", details.kept_awake_by),
        ("also bound", details.other_ports.join("\n")),
        row("starts", online.then_some(app.starts)),
        row("connections", online.then_some(connections)),
        row("breaker", breaker),
        row("last stop", app.last_stop),
        row("gave way", details.gave_way),
        row("last error", app.last_error.as_ref()),
        ("last lines", details.last_lines.join("\n")),
    ];
    let settings = details.settings.iter();
    let settings: Vec<_> = settings
        .map(|(key, value)| (&**key, value.clone()))
        .collect();

    let mut out = format!(
        "{BOLD}{}{BOLD:#}: {style}{}{style:#}\n",
        app.name, app.state
    );
    out += &list("  ", &rows);
    if !settings.is_empty() {
        out += &format!("  {DIM}settings{DIM:#}\n{}", list("    ", &settings));
    }
    out
}

fn row(label: &str, value: Option<impl ToString>) -> Row<'_> {
    (
        label,
        value.map(|value| value.to_string()).unwrap_or_default(),
    )
}

fn list(indent: &str, rows: &[Row]) -> String {
    let rows = rows.iter().filter(|(_, value)| !value.is_empty());
    let width = rows
        .clone()
        .map(|(label, _)| label.len())
        .max()
        .unwrap_or(0);
    let mut out = String::new();
    for (label, value) in rows {
        for (index, line) in value.lines().enumerate() {
            let label = if index == 0 { label } else { "" };
            out += &format!(
                "{indent}{DIM}{label:width$}{DIM:#}  {}\n",
                text::plain(line)
            );
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use anstream::adapter::strip_str;

    use super::super::table::example;
    use super::*;
    use crate::protocol::AppDetails;

    #[test]
    fn details_show_what_applies() {
        let mut app = example("web");
        app.last_error = Some("exited with code 1".into());
        app.details = Some(AppDetails {
            woken_by: Some("127.0.0.1:40112".into()),
            last_lines: vec!["Traceback".into(), "KeyError".into()],
            settings: vec![("idleTimeout".into(), "60 s".into())],
            ..AppDetails::default()
        });
        assert_eq!(
            strip_str(&render(&app)).to_string(),
            "\
web: running
  listen       127.0.0.1:5000
  pid          4250
  memory       40.0 MiB
  asleep       99% of the time
  woken by     127.0.0.1:40112
  starts       3
  connections  212 in all, 2 open, 0 queued
  last stop    maxRequests
  last error   exited with code 1
  last lines   Traceback
               KeyError
  settings
    idleTimeout  60 s
"
        );
    }
}
