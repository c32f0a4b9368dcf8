//! What a command waits for in one app.

use crate::config::Handoff;
use crate::protocol::{AppState, Command};
use crate::supervisor::app::{Listing, ManagedApp};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// That the policy has heard the order.
    Heard,
    /// That the instance with this serial, or a later one, is ready or has failed.
    Start(u64),
    /// That the instance with this serial, and every earlier one, has ended.
    End(u64),
    /// That the instance with this serial has hibernated, or cannot, or has ended.
    Hibernation(u64),
    /// That `offlineDelay` has passed, before the app is taken out of service.
    Offline,
}

/// What has to happen before the order is answered, or why it cannot be given.
pub fn goal(command: Command, app: &ManagedApp, next_serial: u64) -> Result<Goal, String> {
    let newest = app.newest_instance().map(|it| it.id().serial);
    let in_service = app.policy.is_in_service();
    Ok(match (command, app.state()) {
        (Command::WakeFor(_), _) if app.bound.settings().handoff == Handoff::Connection => {
            return Err(
                "runs only while it has a connection, so it cannot be kept awake".to_owned(),
            );
        }
        (Command::WakeFor(_), _) => return goal(Command::Wake, app, next_serial),
        (Command::Wake | Command::Restart { .. }, _) if app.listing != Listing::Current => {
            return Err("is being replaced by a reload; try again when that is done".to_owned());
        }
        (Command::Wake, _) if !in_service => {
            return Err(format!(
                "is out of service; `zso start {}` puts it back",
                app.name()
            ));
        }
        (Command::Hibernate, _) if !app.bound.settings().may_hibernate() => {
            return Err(
                "cannot hibernate under handoff \"connection\" or with a stopCommand".to_owned(),
            );
        }
        (Command::Hibernate, _) if app.policy.is_on_disk() => Goal::Heard,
        (Command::Hibernate, _) => newest.map_or(Goal::Heard, Goal::Hibernation),
        (Command::Wake, AppState::Frozen | AppState::Hibernated) if app.policy.is_hibernating() => {
            Goal::Start(newest.unwrap_or(next_serial))
        }
        (Command::Start, _)
        | (Command::Wake, AppState::Running | AppState::Frozen)
        | (Command::Restart { .. }, AppState::Asleep) => Goal::Heard,
        (Command::Restart { .. }, _) if !in_service => Goal::Heard,
        (Command::Wake, AppState::Starting) => Goal::Start(newest.unwrap_or(next_serial)),
        (Command::Wake | Command::Restart { .. }, _) => Goal::Start(next_serial),
        (Command::Stop { .. } | Command::Sleep { .. }, _) => end_goal(app),
    })
}

pub fn end_goal(app: &ManagedApp) -> Goal {
    (app.newest_instance()).map_or(Goal::Heard, |it| Goal::End(it.id().serial))
}
