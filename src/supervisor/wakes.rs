//! Names the cause of each wake, in the log and in the app's history.
//!
//! A client is looked up off the loop, while the app wakes. Only the line in the log waits for
//! that.

use std::collections::BTreeMap;
use std::time::Duration;

use log::Level;

use super::app::ManagedApp;
use super::apps::Apps;
use super::budget::{CpuBudget, timed};
use super::context::{Context, Finished};
use super::history::WakeCause;
use super::ids::AppId;
use super::reactor::Timer;
use super::sockets::bound_app::BoundApp;
use crate::config::Handoff;
use crate::listen::{Client, ClientQuery, Listener, find_clients};
use crate::protocol::{Lane, StopReason};

/// A lookup takes a core for about a millisecond, which is as long as the smallest servers need to
/// start. Their clients may then be gone; those of any other server still wait.
pub const HEAD_START: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Wakes {
    /// Who has asked for an app's next wake, if not a client.
    expected: BTreeMap<AppId, WakeCause>,
    unlogged: BTreeMap<AppId, Wake>,
    /// One thread does all the lookups that are due, in one pass over the processes.
    is_looking: bool,
    budget: CpuBudget,
}

enum Wake {
    Named,
    /// Its client is to be looked up, or with no `query` is being.
    Unnamed {
        query: Option<ClientQuery>,
        line: Option<String>,
    },
}

impl Wakes {
    /// The first to ask is the cause.
    pub fn expect(&mut self, app: AppId, cause: WakeCause) {
        self.expected.entry(app).or_insert(cause);
    }

    /// What was asked of the app has taken no wake.
    pub fn stop_expecting(&mut self, app: AppId) {
        self.expected.remove(&app);
    }
}

/// Why an app is started that nobody waits for. `dependent` is an app that needs it.
pub fn standing_cause(app: &ManagedApp, dependent: Option<&ManagedApp>) -> WakeCause {
    match (dependent, app.policy.last_stop()) {
        (Some(it), _) => WakeCause::NeededBy(it.bound.config.name.clone()),
        _ if app.policy.kept_until().is_some() => WakeCause::Named("zso wake --for"),
        _ if app.bound.settings().keep_awake => WakeCause::Named("keepAwake"),
        (None, Some(StopReason::Unhealthy | StopReason::Requested)) => {
            WakeCause::Named("a restart")
        }
        // Its signal was lost.
        (None, _) => WakeCause::ClientOf(0),
    }
}

/// For just before the app is started or resumed. With no cause, not even `fallback`, it is resumed
/// only to be stopped. The client is looked up after `delay`.
pub fn begin(app: &BoundApp, fallback: Option<WakeCause>, delay: Duration, cx: &mut Context) {
    end(app, cx);
    let has_client =
        |it: &Listener| (Lane::BOTH.iter()).any(|&lane| it.counters[lane].announced() > 0);
    let client = app.listeners.iter().position(has_client);
    let expected = cx.wakes.expected.remove(&app.id);
    let Some(cause) = expected.or(client.map(WakeCause::ClientOf)).or(fallback) else {
        return;
    };
    let query = match cause {
        // Under `connection` each client has its own line.
        _ if cx.wakes.budget.is_spent() || app.settings().handoff == Handoff::Connection => None,
        WakeCause::ClientOf(index) => ClientQuery::of(&app.listeners[index]),
        WakeCause::Client(..) | WakeCause::NeededBy(_) | WakeCause::Named(_) => None,
    };
    let wake = match query {
        Some(_) => Wake::Unnamed { query, line: None },
        None => Wake::Named,
    };
    cx.wakes.unlogged.insert(app.id, wake);
    cx.stats.get_mut(app.id).history.on_wake(cause);
    cx.reactor.set_timer_within(Timer::Wakes, delay);
}

pub fn look_up(cx: &mut Context) {
    if cx.wakes.is_looking {
        return;
    }
    let due = (cx.wakes.unlogged.iter_mut()).filter_map(|(&id, wake)| match wake {
        Wake::Unnamed { query, .. } => Some((id, query.take()?)),
        Wake::Named => None,
    });
    let (ids, queries): (Vec<_>, Vec<_>) = due.unzip();
    if !ids.is_empty() {
        cx.wakes.is_looking = true;
        cx.worker.run(move || {
            let (clients, took) = timed(|| find_clients(&queries));
            Finished::Clients(ids.into_iter().zip(clients).collect(), took)
        });
    }
}

pub fn on_clients(clients: Vec<(AppId, Client)>, took: Duration, apps: &Apps, cx: &mut Context) {
    cx.wakes.is_looking = false;
    cx.wakes.budget.spend(took);
    for (id, client) in clients {
        // Otherwise the answer is for an earlier wake.
        let (Some(Wake::Unnamed { query: None, line }), Some(app)) =
            (cx.wakes.unlogged.get_mut(&id), apps.get(id))
        else {
            continue;
        };
        let line = line.take();
        cx.wakes.unlogged.insert(id, Wake::Named);
        if let cause @ Some(_) = WakeCause::of(client) {
            cx.stats.get_mut(id).history.woken_by = cause;
        }
        line.into_iter().for_each(|line| log(&app.bound, line, cx));
    }
    look_up(cx);
}

/// Logs that the app has woken, with the cause, once that is known.
pub fn log(app: &BoundApp, text: String, cx: &mut Context) {
    match cx.wakes.unlogged.remove(&app.id) {
        Some(Wake::Unnamed { query, .. }) => {
            let line = Some(text);
            (cx.wakes.unlogged).insert(app.id, Wake::Unnamed { query, line });
        }
        Some(Wake::Named) => log_with_cause(app, &text, cx),
        None => app.log(Level::Info, text, cx),
    }
}

/// Forgets the app's wake. A line that still waits is logged with what is known.
pub fn end(app: &BoundApp, cx: &mut Context) {
    if let Some(Wake::Unnamed {
        line: Some(line), ..
    }) = cx.wakes.unlogged.remove(&app.id)
    {
        log_with_cause(app, &line, cx);
    }
}

fn log_with_cause(app: &BoundApp, line: &str, cx: &Context) {
    if let Some(cause) = &cx.stats.get(app.id).history.woken_by {
        let cause = cause.describe(&app.addresses());
        app.log(Level::Info, format_args!("{line}, for {cause}"), cx);
    }
}
