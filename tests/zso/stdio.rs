//! An app's standard descriptors serve it as a terminal's would.

use nix::unistd::geteuid;

use crate::rig::{Project, holds_for, serve, wait_until};

#[test]
fn an_apps_input_never_ends_and_that_of_a_hook_or_check_is_empty() {
    let command = "exec 9<&0; (cat <&9; touch ended) & exec test-server";
    let keys =
        "hooks.starting = 'cat'\nhealth = { command = 'cat && touch checked', interval = 0.1 }";
    let (project, web) = serve(command, keys);
    web.get("/");
    wait_until("a check", || project.dir().join("checked").exists());
    holds_for(0.2, "the input is open", || {
        !project.dir().join("ended").exists()
    });
}

#[test]
fn an_app_of_another_user_and_its_hook_can_open_their_streams_by_name() {
    let project = Project::keeping_privileges();
    let (web, server) = (project.address(), project.root().join("bin/test-server"));
    let user = if geteuid().is_root() {
        "user = 'nobody'"
    } else {
        ""
    };
    let command = format!(
        "echo one >/dev/stdout && echo two >/dev/stderr && exec {} </dev/stdin",
        server.display()
    );
    let keys =
        format!("{user}\nenv.TEST_ROOT = 'open'\nhooks.starting = 'echo three >/dev/stderr'");
    project.declare(&command, &web, &keys);
    project.shell("mkdir -m 777 open").succeeds();
    project.start();
    web.get("/");
    for line in ["one", "two", "three"] {
        project.wait_for_log("web", &[line]);
    }
}

#[test]
fn python_is_told_not_to_buffer_unless_the_app_says_otherwise() {
    for (keys, value) in [("", "1"), ("env.PYTHONUNBUFFERED = ''", "")] {
        let (_project, web) = serve("test-server", keys);
        assert_eq!(web.get("/").facts().env["PYTHONUNBUFFERED"], value);
    }
}
