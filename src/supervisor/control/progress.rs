//! Says what a command that takes its time is waiting for.

use std::time::Duration;

use super::status::load;
use crate::config::{Hook, human};
use crate::listen::SocketTable;
use crate::protocol::{AppState, Lane};
use crate::state::text::count;
use crate::supervisor::engine::Engine;
use crate::supervisor::ids::AppId;
use crate::supervisor::instance::jobs::Purpose;
use crate::supervisor::instance::messages::{drain_terms, stop_request};
use crate::supervisor::observe::connections;

/// How many apps a report names.
const MOST_LINES: usize = 5;

/// The lines that somebody has last been told.
#[derive(Default)]
pub struct ProgressLog(Vec<String>);

impl ProgressLog {
    /// Those of `lines` that are new. A changed count does not make a line new.
    pub fn keep_new(&mut self, lines: Vec<String>) -> Vec<String> {
        let gist = |line: &String| {
            let (name, what) = line.split_once(": ").unwrap_or(("", line));
            name.to_owned() + &what.replace(|it: char| it.is_ascii_digit() || it == 's', "")
        };
        let told = std::mem::replace(&mut self.0, lines.iter().map(gist).collect());
        (lines.into_iter().filter(|line| !told.contains(&gist(line)))).collect()
    }
}

/// `skip` is the way not to wait for connections, such as `--now`.
pub fn lines(
    ids: &[AppId],
    skip: &str,
    offline_delay: Option<Duration>,
    engine: &mut Engine,
) -> Vec<String> {
    let line = |&id: &AppId| {
        let what = match engine.apps.get(id)?.is_going_offline {
            true => offline(offline_delay),
            false => format!("waiting for {}", awaited(id, skip, engine)?),
        };
        Some(format!("{}: {what}", engine.apps.name(id)))
    };
    let mut lines: Vec<_> = ids.iter().take(MOST_LINES).filter_map(line).collect();
    if let Some(more @ 1..) = ids.len().checked_sub(MOST_LINES) {
        lines.push(format!("and {}", count(more as u64, "more app")));
    }
    lines
}

pub fn offline(delay: Option<Duration>) -> String {
    let delay = delay.map_or("off".to_owned(), human);
    format!("waiting for balancers to move away (offlineDelay is {delay}; --now skips it)")
}

fn awaited(id: AppId, skip: &str, engine: &mut Engine) -> Option<String> {
    let (open, queued) = load(id, &SocketTable::default(), engine);
    let app = engine.apps.get(id)?;
    let settings = app.bound.settings();
    let at_most = |key, limit: Option<Duration>| {
        limit.map_or(String::new(), |it| format!(" ({key} is {})", human(it)))
    };
    let start_limit = at_most("startTimeout", settings.start_timeout);
    let hook = engine.jobs.purposes(id).find_map(|purpose| match purpose {
        Purpose::Hook(hook @ (Hook::Starting | Hook::Draining | Hook::Stopped), _) => Some(hook),
        Purpose::Hook(..) | Purpose::Stop | Purpose::Busy | Purpose::Check(_) => None,
    });
    let is_starting = |&lane| app.instance_state(lane) == Some(AppState::Starting);
    Some(
        if let Some(blocked_by) = engine.arbiter.waiting_for(app, &engine.apps) {
            blocked_by
        } else if let Some(hook) = hook {
            format!("its {} hook{start_limit}", hook.name())
        } else if Lane::BOTH.iter().any(is_starting) {
            format!("it to be ready{start_limit}")
        } else if app.policy.is_stopping() {
            let limit = at_most("stopTimeout", settings.stop_timeout);
            format!("it to exit on {}{limit}", stop_request(settings))
        } else if app.policy.is_hibernating() && app.state() == AppState::Frozen {
            "its memory to be written to disk".to_owned()
        } else if app.policy.is_hibernating() {
            "its memory to be read back".to_owned()
        } else if app.policy.is_asked_to_hibernate() && app.state() == AppState::Running {
            format!("a moment with no open connection; it has {open}")
        } else if matches!(app.state(), AppState::Running | AppState::Frozen)
            && app.all_instances().count() == 1
        {
            "the other apps, which may need it".to_owned()
        } else if open > 0 {
            format!(
                "{}, {}",
                count(open, "open connection"),
                drain_terms(settings, skip)
            )
        } else {
            count(queued, "queued client") + &at_most("drainTimeout", settings.drain_timeout)
        },
    )
}

/// What stays on an instance whose replacement is ready, if anything.
pub fn left_behind(id: AppId, lane: Lane, engine: &mut Engine) -> Option<String> {
    let app = engine.apps.get_mut(id)?;
    let held = connections(
        app,
        &SocketTable::default(),
        &engine.jobs,
        &engine.conns,
        &mut engine.cx,
    );
    let staying = match held[lane].iter().filter(|it| it.is_open()).count() {
        0 => return None,
        1 => "1 connection stays".to_owned(),
        open => format!("{open} connections stay"),
    };
    let pid = app.instances[lane].as_ref()?.handle().with_pid(&engine.cx);
    let terms = drain_terms(app.bound.settings(), "--now");
    Some(format!("{staying} on the old instance{pid}, {terms}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_told_again_only_if_more_than_a_count_has_changed() {
        let mut log = ProgressLog::default();
        let mut event = |line: &str| log.keep_new(vec![line.to_owned()]).len();
        assert_eq!(event("web1: waiting for 2 open connections"), 1);
        assert_eq!(event("web1: waiting for 1 open connection"), 0);
        assert_eq!(event("web2: waiting for 1 open connection"), 1);
        assert_eq!(event("web2: waiting for it to be ready"), 1);
    }
}
