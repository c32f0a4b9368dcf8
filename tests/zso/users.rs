//! `user`, `group` and `socketOwner`, and how far a root zso trusts what lies in an app's folder.
//!
//! Run as root, each test checks what it names. Run as anyone else, it checks that the same file
//! is refused because it needs root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use nix::unistd::{User, geteuid};

use crate::rig::{Address, Project, Running};

const SECRET: &str = "SECRET=for root alone\n";

/// An account that every Linux system has, other than the one that runs the tests.
fn other_user() -> User {
    (["nobody", "daemon", "bin"].into_iter())
        .filter_map(|name| User::from_name(name).unwrap())
        .find(|user| user.uid != geteuid())
        .unwrap()
}

/// A project whose zso runs with the tests' own privileges, and whose app `web` belongs to
/// [`other_user`] and has the folder `app`.
struct Tenancy {
    project: Project,
    user: User,
}

impl Tenancy {
    fn new() -> Tenancy {
        let tenancy = Tenancy {
            project: Project::keeping_privileges(),
            user: other_user(),
        };
        tenancy.project.write("app/.keep", "");
        tenancy.project.write("private/secret", SECRET);
        fs::set_permissions(tenancy.path("private"), Permissions::from_mode(0o700)).unwrap();
        tenancy
    }

    fn path(&self, name: &str) -> PathBuf {
        self.project.dir().join(name)
    }

    /// Writes the file, and runs `test` as root; anyone else must be told that it takes root.
    #[track_caller]
    fn declare(&self, command: &str, listen: &Address, keys: &str, test: impl FnOnce(&Project)) {
        let (name, folder) = (&self.user.name, self.path("app"));
        let keys = format!("user = '{name}'\ndir = 'app'\nenv.TEST_ROOT = {folder:?}\n{keys}");
        let bin = self.project.root().join("bin/test-server");
        let command = command.replace("test-server", bin.to_str().unwrap());
        self.project.declare(&command, listen, &keys);
        if geteuid().is_root() {
            chown(folder, Some(self.user.uid.as_raw()), None).unwrap();
            test(&self.project);
        } else {
            assert_needs_root(&self.project);
        }
    }

    /// A symlink as the app's user would leave it.
    fn link(&self, name: &str, target: &str) {
        // zso would put a socket back that had only been deleted.
        let new = self.path(name).with_extension("new");
        symlink(self.path(target), &new).unwrap();
        lchown(&new, Some(self.user.uid.as_raw()), None).unwrap();
        fs::rename(new, self.path(name)).unwrap();
    }

    #[track_caller]
    fn assert_private_folder_untouched(&self) {
        let secret = self.path("private/secret");
        assert_eq!(fs::read_to_string(&secret).unwrap(), SECRET);
        assert_eq!(owner_and_mode(&secret), (0, 0, 0o644));
        assert_eq!(fs::read_dir(self.path("private")).unwrap().count(), 1);
    }
}

#[track_caller]
fn assert_needs_root(project: &Project) {
    for command in ["check", "start"] {
        let refusal = project.zso(command).complains(&["web", "as root"]);
        assert!(!refusal.status.success(), "{refusal:?}");
    }
    project.assert_no_process();
}

fn owner_and_mode(path: &Path) -> (u32, u32, u32) {
    let file = path.symlink_metadata().unwrap();
    (file.uid(), file.gid(), file.mode() & 0o777)
}

/// The client gets the fallback, and the reason, which is returned, is no secret.
#[track_caller]
fn assert_start_fails(project: &Project, web: &Address) -> String {
    web.send("/").reply().assert_fallback();
    let told = project.zso("status web").output() + &project.zso("logs").output();
    assert!(!told.contains("for root alone"), "{told}");
    project.app("web").last_error.unwrap()
}

#[test]
fn an_ordinary_user_cannot_ask_for_another_user_group_or_socket_owner() {
    let project = Project::new();
    for key in ["user", "group", "socketOwner"] {
        let keys = format!("{key} = 'daemon'");
        project.declare("test-server", &project.unix_address("web.sock"), &keys);
        assert_needs_root(&project);
    }
}

#[test]
fn a_user_or_group_that_does_not_exist_is_named() {
    let project = Project::keeping_privileges();
    for key in ["user", "group", "socketOwner"] {
        let keys = format!("{key} = 'no-such-name'");
        project.declare("test-server", &project.unix_address("web.sock"), &keys);
        project.zso("check").exits(2).complains(&["no-such-name"]);
    }
}

#[test]
fn the_app_runs_as_its_user_with_a_minimal_environment_and_still_gets_its_socket() {
    let tenancy = Tenancy::new();
    let (web, user) = (tenancy.project.address(), &tenancy.user);
    tenancy.declare("test-server", &web, "", |project| {
        project.shell("ROOTS_TOKEN=1 zso start").succeeds();
        let facts = web.get("/").facts();
        assert_eq!(facts.uid, user.uid.as_raw());
        assert_eq!(facts.source, format!("bind {web}"));
        assert_eq!(facts.env["USER"], user.name);
        assert_eq!(Path::new(&facts.env["HOME"]), user.dir);
        assert!(facts.env.contains_key("PATH"));
        assert_eq!(facts.env.get("ROOTS_TOKEN"), None);
    });
}

#[test]
fn it_keeps_none_of_roots_groups_or_capabilities() {
    const IDS: &str = "id -u; id -ru; id -G; grep -E 'Cap(Prm|Eff)' /proc/self/status | cut -f2";
    let tenancy = Tenancy::new();
    let (web, User { name, uid, .. }) = (tenancy.project.address(), &tenancy.user);
    tenancy.declare(IDS, &web, "handoff = 'connection'", |project| {
        project.start();
        let groups = project.shell(&format!("id -G {name}")).succeeds().stdout;
        let none = "0000000000000000\n".repeat(2);
        let expected = format!("{uid}\n{uid}\n{groups}{none}");
        assert_eq!(web.connect().rest(), expected);
    });
}

#[test]
fn group_replaces_the_users_own() {
    let tenancy = Tenancy::new();
    let web = tenancy.project.address();
    let keys = "handoff = 'connection'\ngroup = 'daemon'";
    tenancy.declare("id -gn; id -rgn", &web, keys, |project| {
        project.start();
        assert_eq!(web.connect().rest(), "daemon\ndaemon\n");
    });
}

#[test]
fn its_checks_and_its_stop_command_run_as_the_user_too() {
    let tenancy = Tenancy::new();
    let (web, upstream) = (tenancy.project.address(), tenancy.project.address());
    let keys = format!(
        "handoff = 'proxy'\nupstream = '{upstream}'\nidleTimeout = 0.1\n\
         ready.command = 'touch ready; test -e journal'\nbusy = 'touch busy; false'\n\
         stopCommand = 'touch stop; kill $(cut -d\" \" -f1 journal)'"
    );
    let command = format!("test-server --bind {upstream}");
    tenancy.declare(&command, &web, &keys, |project| {
        project.start();
        web.get("/");
        project.wait_for_state("web", "asleep");
        for trace in ["app/ready", "app/busy", "app/stop"] {
            let (owner, ..) = owner_and_mode(&tenancy.path(trace));
            assert_eq!(owner, tenancy.user.uid.as_raw(), "{trace}");
        }
    });
}

#[test]
fn a_unix_socket_belongs_to_the_apps_user_or_to_socket_owner_through_restarts() {
    let daemon = User::from_name("daemon").unwrap().unwrap();
    let user = other_user();
    for (keys, uid, gid) in [
        ("", user.uid, user.gid),
        ("socketOwner = 'daemon:daemon'", daemon.uid, daemon.gid),
        ("socketOwner = ':daemon'", user.uid, daemon.gid),
    ] {
        let tenancy = Tenancy::new();
        let web = Address::Unix(tenancy.path("app/web.sock"));
        tenancy.declare("test-server --inherit", &web, keys, |project| {
            project.start();
            for _ in 0..3 {
                let found = owner_and_mode(&tenancy.path("app/web.sock"));
                assert_eq!(found, (uid.as_raw(), gid.as_raw(), 0o660), "{keys}");
                web.get("/");
                project.zso("restart web").succeeds();
            }
        });
    }
}

#[test]
fn an_env_file_that_was_swapped_for_a_symlink_is_read_with_the_users_rights() {
    let tenancy = Tenancy::new();
    let web = tenancy.project.address();
    tenancy.project.write("app/.env", "SECRET=mine\n");
    tenancy.declare("test-server", &web, "envFile = '.env'", |project| {
        project.start();
        assert_eq!(web.get("/").facts().env["SECRET"], "mine");
        project.zso("sleep web").succeeds();
        tenancy.link("app/.env", "private/secret");
        let error = assert_start_fails(project, &web);
        assert!(
            error.contains(".env") && error.contains("denied"),
            "{error}"
        );
    });
}

#[test]
fn an_env_file_expands_the_users_variables_and_none_of_roots() {
    let tenancy = Tenancy::new();
    let web = tenancy.project.address();
    tenancy
        .project
        .write("app/.env", "A=${TOKEN:-unset}\nB=${HOME}\n");
    tenancy.declare("test-server", &web, "envFile = '.env'", |project| {
        project.shell("TOKEN=secret zso start").succeeds();
        let env = web.get("/").facts().env;
        assert_eq!(env["A"], "unset");
        assert_eq!(Path::new(&env["B"]), tenancy.user.dir);
    });
}

#[test]
fn an_env_file_must_be_a_regular_file_of_bounded_size() {
    for swap in ["mkfifo", "ln -s /dev/zero", "truncate -s 4G"] {
        let tenancy = Tenancy::new();
        let web = tenancy.project.address();
        tenancy.project.write("app/.env", "");
        tenancy.declare("test-server", &web, "envFile = '.env'", |project| {
            project.start();
            let script = format!("rm app/.env && {swap} app/.env");
            project.shell(&script).succeeds();
            let error = assert_start_fails(project, &web);
            assert!(error.contains(".env"), "{error}");
        });
    }
}

#[test]
fn a_fallback_file_that_was_swapped_for_a_symlink_is_read_with_the_users_rights() {
    let tenancy = Tenancy::new();
    let web = tenancy.project.address();
    tenancy.project.write("app/down.txt", "back soon");
    let keys = "fallback = { status = 503, file = 'down.txt' }";
    tenancy.declare("test-server", &web, keys, |project| {
        project.start();
        project.zso("stop web").succeeds();
        assert_eq!(web.send("/").reply().body, "back soon");
        tenancy.link("app/down.txt", "private/secret");
        let reply = web.send("/").reply();
        assert_eq!(reply.status, 503);
        assert!(!reply.body.contains("SECRET"), "{reply:?}");
    });
}

#[test]
fn dir_is_entered_with_the_users_rights() {
    let tenancy = Tenancy::new();
    let web = tenancy.project.address();
    tenancy.declare("cat secret", &web, "", |project| {
        project.write("private/open/secret", SECRET);
        project.start();
        fs::remove_dir_all(tenancy.path("app")).unwrap();
        tenancy.link("app", "private/open");
        let error = assert_start_fails(project, &web);
        assert!(error.contains("denied"), "{error}");
    });
}

#[test]
fn a_socket_path_that_was_swapped_for_a_symlink_is_not_followed() {
    let tenancy = Tenancy::new();
    let web = Address::Unix(tenancy.path("app/web.sock"));
    tenancy.declare("test-server --inherit", &web, "", |project| {
        tenancy.link("app/web.sock", "private/secret");
        project.zso("start").exits(1).complains(&["web.sock"]);
        tenancy.assert_private_folder_untouched();

        fs::remove_file(tenancy.path("app/web.sock")).unwrap();
        project.start();
        web.get("/");
        tenancy.link("app/web.sock", "private/secret");
        project.zso("sleep web").succeeds();
        project.stop();
        tenancy.assert_private_folder_untouched();
    });
}

#[test]
fn a_sockets_folder_may_be_a_symlink_only_if_root_owns_it() {
    let tenancy = Tenancy::new();
    let web = Address::Unix(tenancy.path("app/run/web.sock"));
    tenancy.declare("test-server --inherit", &web, "", |project| {
        tenancy.link("app/run", "private");
        project.zso("start").exits(1).complains(&["run", "link"]);
        tenancy.assert_private_folder_untouched();

        project
            .shell("rm app/run && mkdir run && ln -s ../run app/run")
            .succeeds();
        project.start();
        web.get("/");
    });
}

#[test]
fn a_sockets_folder_that_is_swapped_later_leads_zso_nowhere_else() {
    let tenancy = Tenancy::new();
    let web = Address::Unix(tenancy.path("app/run/secret"));
    tenancy.project.write("app/run/.keep", "");
    tenancy.declare("test-server --inherit", &web, "", |project| {
        project.start();
        web.get("/");
        fs::rename(tenancy.path("app/run"), tenancy.path("app/old")).unwrap();
        tenancy.link("app/run", "private");
        project.zso("sleep web").succeeds();
        project.stop();
        tenancy.assert_private_folder_untouched();
    });
}

#[test]
fn the_apps_user_cannot_command_zso_even_if_the_state_folder_is_opened_up() {
    let tenancy = Tenancy::new();
    let web = tenancy.project.address();
    tenancy.declare("test-server", &web, "", |project| {
        project.start();
        let supervisor = project.supervisor();
        project.shell("chmod -R a+rwX $ZSO_STATE_DIR").succeeds();
        let mut stop = project.command("zso stop web");
        let outcome = Running::spawn(stop.uid(tenancy.user.uid.as_raw())).wait();
        project.shell("chmod -R go= $ZSO_STATE_DIR").succeeds();
        assert!(!outcome.status.success(), "{outcome:?}");
        assert_eq!(project.supervisor(), supervisor);
        web.get("/");
    });
}

/// The app cannot be moved, and would see zso's uid on a relayed connection.
#[test]
fn an_early_unix_client_of_another_user_is_not_relayed_under_zsos_uid() {
    let project = Project::new();
    let web = project.unix_address("web.sock");
    let keys = "ready.notify = true\nsocketMode = '0666'";
    project.declare("test-server --inherit --loading --seccomp", &web, keys);
    project.start();
    let early = web.send("/");
    project.wait_for_event("start");
    project.open_gate();
    let same_user = project.uid() == geteuid().as_raw();
    assert_eq!(early.reply().status, if same_user { 200 } else { 503 });
    project.wait_for_state("web", "running");
    web.get("/");
}

#[test]
fn an_app_of_another_user_hibernates_and_wakes() {
    let tenancy = Tenancy::new();
    let web = tenancy.project.address();
    let command = "test-server --memory 4";
    tenancy.declare(command, &web, "hibernateAfter = 0.1", |project| {
        project.zso("check").succeeds();
        project.start();
        let before = crate::hibernation::check(&web);
        project.wait_for_state("web", "hibernated");
        assert_eq!(crate::hibernation::check(&web), before);
    });
}
