//! Finding the file, and where the state goes.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use crate::rig::{Address, Project, declare, serve};

fn app_named(name: &str) -> String {
    format!("[apps.{name}]\ncommand = 'test-server'\nlisten = 0\n")
}

#[test]
fn the_flag_beats_the_variable_which_beats_the_nearest_file() {
    let project = Project::new();
    project.configure(app_named("outer"));
    project.write("a/zso.toml", app_named("inner"));
    project.write("a/b/c/empty", "");
    project.write("variable.toml", app_named("by-variable"));
    project.write("flag.toml", app_named("by-flag"));
    for (script, name) in [
        ("zso status", "outer"),
        ("cd a/b/c && zso status", "inner"),
        ("ZSO_CONFIG=variable.toml zso status", "by-variable"),
        (
            "ZSO_CONFIG=variable.toml zso status -c flag.toml",
            "by-flag",
        ),
        ("zso -c flag.toml status", "by-flag"),
    ] {
        project.shell(script).exits(3).says(&[name]);
    }
}

#[test]
fn any_path_to_the_file_leads_to_its_supervisor_and_a_stop_says_which() {
    let (project, web) = serve("test-server", "");
    web.get("/");
    project.shell("ln -s project ../link").succeeds();
    project
        .shell("cd .. && zso status -c link/./zso.toml")
        .succeeds();
    let stop = project.shell("mkdir sub && cd sub && zso stop").succeeds();
    stop.says(&["zso.toml"]);
    project.assert_no_process();
}

#[test]
fn two_files_have_a_supervisor_each() {
    let (project, web) = serve("test-server", "");
    project.write("other.toml", app_named("other"));
    project.zso("start -c other.toml").succeeds();
    assert_eq!(project.processes().len(), 2);
    project.zso("stop -c other.toml").succeeds();
    project.assert_only_the_supervisor_runs();
    web.get("/");
}

#[test]
fn a_file_that_is_not_there_is_named() {
    let project = Project::new();
    project
        .zso("start -c gone.toml")
        .exits(2)
        .complains(&["gone.toml"]);
    let system_file = Path::new("/etc/zso/zso.toml").exists();
    let check = project.zso("check").says(&["zso.toml"]);
    assert!(system_file || check.status.code() == Some(2), "{check:?}");
}

#[test]
fn a_parent_file_counts_only_if_it_is_the_users_own() {
    let project = Project::keeping_privileges();
    let file = project.write("zso.toml", app_named("planted"));
    project.write("sub/empty", "");
    // Only root can give a file away; for anyone else it stays their own, and must be found.
    let given_away = chown(file, Some(12345), None).is_ok();
    let status = project.shell("cd sub && zso status");
    assert_eq!(status.stdout.contains("planted"), !given_away, "{status:?}");
}

#[test]
fn root_alone_refuses_a_world_writable_file() {
    for project in [Project::new(), Project::keeping_privileges()] {
        let file = project.write("zso.toml", app_named("web"));
        fs::set_permissions(file, Permissions::from_mode(0o666)).unwrap();
        let start = project.zso("start");
        match project.uid() {
            0 => start.exits(2).complains(&["zso.toml", "writ"]),
            _ => start.succeeds(),
        };
    }
}

#[test]
fn state_is_private_and_none_is_put_beside_the_app() {
    let (project, web) = serve("test-server", "");
    web.get("/say/hello");
    assert_eq!(fs::read_dir(project.dir()).unwrap().count(), 1);
    let folders: Vec<_> = fs::read_dir(project.state_dir()).unwrap().collect();
    assert_eq!(folders.len(), 1);
    let folder = folders[0].as_ref().unwrap().metadata().unwrap();
    assert_eq!(folder.permissions().mode() & 0o777, 0o700);
}

#[test]
fn state_goes_to_xdg_state_home_or_else_under_the_home_directory() {
    for (setting, folder) in [
        ("export XDG_STATE_HOME=$HOME/xdg", "home/xdg/zso"),
        ("true", "home/.local/state/zso"),
    ] {
        let (project, _) = declare("test-server", "");
        let script = format!("unset ZSO_STATE_DIR; {setting}; zso start && zso status && zso stop");
        project.shell(&script).succeeds();
        assert_eq!(
            fs::read_dir(project.root().join(folder)).unwrap().count(),
            1
        );
    }
}

#[test]
fn paths_longer_than_a_socket_address_work() {
    let project = Project::new();
    let deep = "a folder with a long name/".repeat(12);
    let file = project.write(
        format!("{deep}zso.toml"),
        "[apps.web]\ncommand = 'test-server --bind unix:web.sock --unlink'\nlisten = 'unix:web.sock'",
    );
    let zso = |command| {
        let script = format!("cd '{deep}' && ZSO_STATE_DIR=\"$PWD/state\" zso {command}");
        project.shell(&script).succeeds()
    };
    let web = Address::Unix(file.with_file_name("web.sock"));
    zso("start");
    let old = web.get("/").pid();
    zso("restart");
    assert_ne!(web.get("/").pid(), old);
    zso("stop");
    project.assert_no_process();
}
