//! Brings the web server up to date with a file that has been applied: writes the routes, and
//! runs `onChange` if they have changed.

use std::mem::{replace, take};
use std::path::Path;

use super::plan::{AppPlan, Slot};
use crate::config::{CommandLine, RouteSettings};
use crate::listen::Listener;
use crate::process::Launch;
use crate::protocol::RoutesSnapshot;
use crate::routes::{Route, RouteFile, render};
use crate::supervisor::apps::Apps;
use crate::supervisor::context::{Context, Finished};
use crate::supervisor::ids::AppId;
use crate::supervisor::subprocess::Subprocess;

#[derive(Default)]
pub struct Routes {
    settings: Option<RouteSettings>,
    stage: Stage,
    /// `onChange` has not succeeded since the file changed, so the next reload runs it too.
    is_unannounced: bool,
    error: Option<String>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Unwritten(RouteFile),
    Writing,
    Written,
    Announcing(Subprocess),
}

impl Routes {
    /// Call it only while nothing is under way. It must see `apps` before the plans change them.
    pub fn configure(&mut self, settings: Option<RouteSettings>, plans: &[AppPlan], apps: &Apps) {
        (self.settings, self.error) = (settings, None);
        let Some(settings) = &self.settings else {
            return;
        };
        let routes = plans.iter().filter_map(|plan| {
            Route::of(&plan.config, |index| match &plan.slots[index] {
                Slot::Fresh(listener) => Some(listener.address()),
                &Slot::Kept((id, index)) => Some(apps.get(id)?.bound.listeners[index].address()),
            })
        });
        self.stage = Stage::Unwritten(render(settings, &routes.collect::<Vec<_>>()));
    }

    /// Each pair of apps of which the first is the web server, and the second one of its sites.
    pub fn calls(&self, apps: &Apps) -> Vec<(AppId, AppId)> {
        let ports = self
            .settings
            .as_ref()
            .map(RouteSettings::ports)
            .unwrap_or_default();
        let is_its = |it: &Listener| it.address().port().is_some_and(|it| ports.contains(&it));
        let servers = apps
            .iter()
            .filter(|app| app.bound.listeners.iter().any(is_its));
        let sites = || apps.iter().filter(|app| !app.bound.config.hosts.is_empty());
        (servers.flat_map(|server| sites().map(|site| (server.id(), site.id())))).collect()
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle)
    }

    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    pub fn snapshot(&self) -> Option<RoutesSnapshot> {
        Some(RoutesSnapshot {
            file: self.settings.as_ref()?.file.display().to_string(),
            updating: !self.is_idle(),
            error: self.error.clone(),
        })
    }

    /// For before the loop, where a client could wake a web server that reads the file.
    pub fn write_now(&mut self) {
        if let Stage::Unwritten(file) = take(&mut self.stage) {
            self.on_written(file.write());
        }
    }

    pub fn on_written(&mut self, result: Result<bool, String>) {
        match (result, &self.settings) {
            (Ok(true), Some(settings)) => {
                log::info!("wrote the routes to {}", settings.file.display());
                (self.stage, self.is_unannounced) = (Stage::Written, true);
            }
            (Ok(_), _) => self.stage = Stage::Written,
            (Err(error), _) => self.fail(error),
        }
    }

    /// `onChange` may be about an app, so it waits until `are_apps_installed`. Returns whether
    /// anything happened.
    pub fn advance(&mut self, are_apps_installed: bool, cx: &mut Context) -> bool {
        match replace(&mut self.stage, Stage::Idle) {
            Stage::Unwritten(file) => {
                cx.worker.run(move || Finished::Routes(file.write()));
                self.stage = Stage::Writing;
            }
            Stage::Written if are_apps_installed => {
                let command = self.settings.as_ref().and_then(|it| it.on_change.clone());
                match command.filter(|_| self.is_unannounced) {
                    Some(command) => self.announce(&command, cx),
                    None => self.is_unannounced = false,
                }
            }
            stage @ (Stage::Idle | Stage::Writing | Stage::Written | Stage::Announcing(_)) => {
                self.stage = stage;
                return false;
            }
        }
        true
    }

    fn announce(&mut self, command: &CommandLine, cx: &mut Context) {
        let source = cx.state_dir.folder().source().as_file();
        let file = source.expect("only a file has [routes]");
        let dir = file.parent().unwrap_or(Path::new("/"));
        let mut launch = Launch::as_supervisor(command.argv(), dir);
        launch.set("ZSO_CONFIG", file);
        match Subprocess::start(launch, None, cx) {
            Ok(subprocess) => self.stage = Stage::Announcing(subprocess),
            Err(error) => self.fail(format!("cannot start onChange in [routes]: {error}")),
        }
    }

    pub fn on_subprocess(&mut self, cx: &mut Context) {
        if let Stage::Announcing(subprocess) = &mut self.stage
            && let Some(completed) = subprocess.poll(cx)
        {
            match &completed.result {
                Ok(()) => (self.stage, self.is_unannounced) = (Stage::Idle, false),
                Err(cause) => self.fail(format!(
                    "onChange in [routes] failed, so the web server may have old routes: {cause}{}",
                    completed.quoted_output()
                )),
            }
        }
    }

    pub fn cancel(&mut self, cx: &mut Context) {
        if let Stage::Announcing(subprocess) = &mut self.stage {
            subprocess.cancel("zso is stopping", cx);
        }
    }

    fn fail(&mut self, error: String) {
        log::error!("{error}");
        (self.stage, self.error) = (Stage::Idle, Some(error));
    }
}
