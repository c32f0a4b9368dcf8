//! Puts what has happened to an instance into words. These functions only make text.

use std::time::Duration;

use bytesize::ByteSize;
use http::StatusCode;

use crate::config::{Address, Handoff, Settings, human};
use crate::policy::{BreakerTrip, Cut, Failure};
use crate::process::Exit;
use crate::protocol::StopReason;
use crate::state::text::count;

/// What is known of an instance that has failed.
#[derive(Default)]
pub struct Evidence<'a> {
    pub exit: Option<&'a Exit>,
    /// It has given the sign that `ready` asks for.
    pub has_sign: bool,
    /// With which it has answered a probe.
    pub bad_status: Option<u16>,
    pub hint: Option<&'a str>,
    /// What may be why it still runs and accepts nothing. One that has exited knows better itself.
    pub guess: Option<&'a str>,
}

fn limit(limit: Option<Duration>) -> String {
    human(limit.unwrap_or_default())
}

pub fn failed(failure: Failure, evidence: Evidence<'_>, settings: &Settings) -> String {
    let timeout = limit(settings.start_timeout);
    let upstream = settings
        .upstream
        .as_ref()
        .map(ToString::to_string)
        .unwrap_or_default();
    let (before, lacking) = match (&settings.ready, settings.handoff) {
        (Some(_), _) if !evidence.has_sign => {
            ("it was ready", "gave no sign of being ready".into())
        }
        (_, Handoff::Proxy) => (
            "it took a connection",
            format!("nothing listened on {upstream}"),
        ),
        _ => ("it accepted a connection", "accepted no connection".into()),
    };
    let error = match (failure, evidence.exit) {
        (Failure::NeverReady, _) => {
            let answer = bad_answer("ready", evidence.bad_status);
            format!("failed to start: {lacking} within {timeout} (startTimeout){answer}")
        }
        (Failure::Hung, _) => {
            return format!(
                "left its clients waiting for {timeout} (startTimeout) while it served none"
            );
        }
        (Failure::Unreachable, _) => return format!("no longer takes connections on {upstream}"),
        (Failure::Evicted, _) => {
            let lease = limit(settings.health.as_ref().map(|health| health.lease));
            let answer = bad_answer("health", evidence.bad_status);
            return format!("passed no health check for {lease}, and is replaced{answer}");
        }
        (_, Some(Exit::NeverRan(cause))) => return format!("failed to start: {cause}"),
        (Failure::ExitedEarly, Some(exit)) => format!("failed to start: {exit} before {before}"),
        (Failure::ExitedEarly, None) => {
            format!("failed to start: shut its socket down before {before}")
        }
        (Failure::Crashed, Some(exit)) => format!("crashed: {exit}"),
        (Failure::Crashed, None) => "crashed: ended".to_owned(),
    };
    let by_handoff = match (settings.handoff, evidence.exit) {
        _ if failure == Failure::Crashed => None,
        _ if failure == Failure::NeverReady && evidence.guess.is_some() => evidence.guess,
        (Handoff::Fds, _) => Some(
            "with handoff = \"fds\" the app must accept on descriptor 3; \"auto\" also serves one that binds by itself",
        ),
        (Handoff::Proxy, Some(exit)) if exit.is_success() && !settings.is_external() => {
            Some("a command that only starts the server elsewhere needs a stopCommand")
        }
        _ => None,
    };
    (evidence.hint.or(by_handoff)).map_or(error.clone(), |hint| format!("{error}; {hint}"))
}

/// `table` is the key of the probe.
fn bad_answer(table: &str, status: Option<u16>) -> String {
    let Some(status) = status.and_then(|status| StatusCode::from_u16(status).ok()) else {
        return String::new();
    };
    let (code, reason) = (
        status.as_u16(),
        status.canonical_reason().unwrap_or("as its status"),
    );
    // These are how Django, Rails and servers with virtual hosts turn down a name.
    let hint = match code {
        400 | 403 | 404 | 421 => {
            format!("; if the app serves only certain host names, set {table}.host")
        }
        _ => String::new(),
    };
    format!("; {table}.http got {code} {reason}{hint}")
}

/// `None` where the failure has had its line, or each connection has.
pub fn ended(
    reason: StopReason,
    clients: u64,
    gave_way: Option<&str>,
    settings: &Settings,
) -> Option<String> {
    let served = count(clients, "connection");
    Some(match reason {
        StopReason::Idle => format!("asleep after {} idle", limit(settings.idle_timeout)),
        StopReason::MaxRequests => format!("recycled after {served}"),
        StopReason::MaxMemory => {
            let most = ByteSize(settings.max_memory?.get());
            format!("recycled for using more than {most} (maxMemory)")
        }
        StopReason::MaxAge => format!("recycled after {} (maxAge)", limit(settings.max_age)),
        StopReason::Exited if settings.handoff == Handoff::Connection => return None,
        StopReason::Exited => format!("exited by itself after {served}"),
        StopReason::Pressure => format!("stopped {}", gave_way?),
        StopReason::Requested => "stopped on request".to_owned(),
        StopReason::Crashed | StopReason::Unhealthy => return None,
    })
}

pub fn hibernated(bytes: u64, after: Duration, gave_way: Option<&str>) -> String {
    let why = gave_way.map_or(String::new(), |why| format!(" {why}"));
    let (size, time) = (ByteSize(bytes), human(after));
    format!("hibernated{why}: moved {size} to disk in {time}")
}

pub fn unserved(address: &Address, settings: &Settings) -> String {
    format!(
        "accepted nothing on {address} in {}, so clients there get the fallback; \
         have the app listen there too, or take it out of listen",
        limit(settings.start_timeout)
    )
}

pub fn overdue(connections: usize) -> String {
    format!(
        "drainTimeout has passed, and new clients now wait for {}; overlap = true avoids that wait",
        count(connections as u64, "younger connection")
    )
}

pub fn cut(Cut { unfinished, silent }: Cut) -> String {
    let all = count((unfinished + silent) as u64, "connection");
    format!("cut {all} at the stop signal ({unfinished} unfinished, {silent} silent)")
}

/// How long a drain may wait for connections, and the ways around that. `skip` is such as `--now`.
pub fn drain_terms(settings: &Settings, skip: &str) -> String {
    let limit = match settings.drain_timeout {
        Some(limit) => format!("for up to {} each", human(limit)),
        None => "with no limit".to_owned(),
    };
    let graceful = match settings.graceful {
        true => "",
        false => ", and graceful = true leaves them to the app",
    };
    format!("{limit} (drainTimeout); {skip} cuts them{graceful}")
}

/// What asks the app to exit.
pub fn stop_request(settings: &Settings) -> &'static str {
    match settings.stop_command {
        Some(_) => "stopCommand",
        None => settings.stop_signal.as_str(),
    }
}

pub fn killed(settings: &Settings) -> String {
    let request = stop_request(settings);
    format!("did not exit on {request} in time (stopTimeout); sent SIGKILL")
}

pub fn breaker_opened(cause: BreakerTrip, cooldown: Duration) -> String {
    let cause = match cause {
        BreakerTrip::InARow(1) => "failed".to_owned(),
        BreakerTrip::InARow(failures) => format!("failed {failures} times in a row"),
        BreakerTrip::Rate { errors, of } => format!("failed {errors} of its last {of} connections"),
    };
    format!(
        "{cause}; the breaker is open, with a trial in {}",
        human(cooldown)
    )
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn what_the_binds_have_shown_comes_before_general_advice() {
        let settings = Settings {
            handoff: Handoff::Fds,
            ..Settings::default()
        };
        let exit = Exit::Ran(ExitStatusExt::from_raw(3 << 8));
        let explain = |failure, hint| {
            let evidence = Evidence {
                exit: Some(&exit),
                hint,
                guess: Some("set appPort"),
                ..Evidence::default()
            };
            failed(failure, evidence, &settings)
        };
        assert_eq!(
            explain(Failure::ExitedEarly, Some("no seccomp")),
            "failed to start: exited with status 3 before it accepted a connection; no seccomp"
        );
        assert!(explain(Failure::NeverReady, None).ends_with("set appPort"));
        assert!(explain(Failure::ExitedEarly, None).contains("descriptor 3"));
        assert_eq!(
            explain(Failure::Crashed, None),
            "crashed: exited with status 3"
        );
    }

    #[test]
    fn a_graceful_app_is_not_told_to_be_so() {
        let terms = |graceful| {
            drain_terms(
                &Settings {
                    graceful,
                    ..Settings::default()
                },
                "--now",
            )
        };
        assert_eq!(
            terms(true),
            "for up to 30 s each (drainTimeout); --now cuts them"
        );
        assert!(terms(false).contains("graceful = true"));
    }
}
