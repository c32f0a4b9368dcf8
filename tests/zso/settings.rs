//! The keys that shape an app's process, and the ways in which people write the file.

use crate::rig::{Project, declare, serve};

#[test]
fn an_array_is_the_exact_argv() {
    let project = Project::new();
    project.configure("[apps.web]\ncommand = ['test-server', 'a b', '$PORT', '*', '']\nlisten = 0");
    project.start();
    let facts = project.app("web").address(0).get("/").facts();
    assert_eq!(facts.args, ["a b", "$PORT", "*", ""]);
}

#[test]
fn a_simple_command_line_is_read_as_a_shell_would_and_has_no_shell_above_it() {
    let (project, web) = serve("MODE=fast test-server --inherit 'a b' $PORT", "");
    let facts = web.get("/").facts();
    assert_eq!(facts.args, ["--inherit", "a b", &web.port().to_string()]);
    assert_eq!(facts.env["MODE"], "fast");
    assert_eq!(facts.source, "descriptor 3");
    assert_eq!(project.app("web").pid, Some(facts.pid));
}

#[test]
fn a_command_line_may_be_a_whole_script() {
    let (project, web) = serve("mkdir sub && cd sub && test-server | cat", "");
    assert_eq!(web.get("/").facts().dir, project.dir().join("sub"));
    project.stop();
}

#[test]
fn dir_starts_at_the_file_and_the_other_paths_at_dir() {
    let project = Project::new();
    project.write("site/app.env", "FROM=site");
    project.configure(
        "[apps.web]\ncommand = '../../bin/test-server --inherit'\ndir = 'site'\n\
         listen = 'unix:web.sock'\nenvFile = 'app.env'",
    );
    project
        .shell("cd .. && zso start -c project/zso.toml")
        .succeeds();
    let facts = project.unix_address("site/web.sock").get("/").facts();
    assert_eq!(facts.dir, project.dir().join("site"));
    assert_eq!(facts.env["FROM"], "site");
}

#[test]
fn a_tilde_is_the_home_directory() {
    let (project, web) = serve("test-server", "dir = '~'");
    assert_eq!(web.get("/").facts().dir, project.root().join("home"));
}

#[test]
fn env_adds_to_the_environment_of_zso_with_its_keys_as_typed() {
    let keys = "env = { mixed_Case = 'a b', WORKERS = 4, SHARED = 'app' }";
    let (project, web) = declare("test-server", keys);
    project.shell("OWN=zso SHARED=zso zso start").succeeds();
    let env = web.get("/").facts().env;
    let values = ["mixed_Case", "WORKERS", "SHARED", "OWN"].map(|name| &*env[name]);
    assert_eq!(values, ["a b", "4", "app", "zso"]);
}

#[test]
fn env_file_is_read_at_each_start() {
    let (project, web) = declare("test-server", "envFile = '.env'");
    project.write(".env", "# the first\nexport SECRET=\"one two\"\n");
    project.start();
    assert_eq!(web.get("/").facts().env["SECRET"], "one two");
    project.write(".env", "\u{feff}SECRET=three\r\n");
    project.zso("restart").succeeds();
    assert_eq!(web.get("/").facts().env["SECRET"], "three");
}

#[test]
fn defaults_apply_where_an_app_says_nothing() {
    let project = Project::new();
    project.configure(
        "[defaults]\nidleTimeout = 60\nmaxRequests = 7\n\
         [apps.web]\ncommand = 'test-server'\nlisten = 0\n\
         [apps.api]\ncommand = 'test-server'\nlisten = 0\nidleTimeout = 90\nmaxRequests = 0",
    );
    project.start();
    let [web, api] = ["web", "api"].map(|name| project.app(name).address(0).get("/").facts().env);
    assert_eq!(
        [&web["ZSO_IDLE_TIMEOUT"], &web["ZSO_MAX_REQUESTS"]],
        ["60", "7"]
    );
    assert_eq!(api["ZSO_IDLE_TIMEOUT"], "90");
    assert_eq!(api.get("ZSO_MAX_REQUESTS"), None);
}

#[test]
fn keys_and_durations_mean_the_same_however_they_are_spelt() {
    for line in [
        "idle_timeout = '300'",
        "idle-timeout = '5 min'",
        "IdleTimeout = '300s'",
        "idleTimeout = 300.0",
    ] {
        let (_project, web) = serve("test-server", line);
        assert_eq!(
            web.get("/").facts().env["ZSO_IDLE_TIMEOUT"],
            "300",
            "{line}"
        );
    }
}

#[test]
fn a_file_saved_on_windows_with_a_name_in_any_script_works() {
    let project = Project::new();
    project.configure("\u{feff}[apps.\"Büro-网.1\"]\r\ncommand = 'test-server'\r\nlisten = 0\r\n");
    project.start();
    let facts = project
        .app("Büro-网.1")
        .address(0)
        .get("/say/hello")
        .facts();
    assert_eq!(facts.env["ZSO_APP"], "Büro-网.1");
    project.wait_for_log("Büro-网.1", &["out hello"]);
}

#[test]
fn a_comment_in_an_env_file_ends_at_any_kind_of_line_end() {
    let (project, web) = declare("test-server", "envFile = '.env'");
    project.write(".env", "# one\rA=1\r# two\r\nB=2\n");
    project.start();
    let env = web.get("/").facts().env;
    assert_eq!([&env["A"], &env["B"]], ["1", "2"]);
}

#[test]
fn an_app_gets_the_users_glibc_settings_and_none_of_zsos() {
    for users in [None, Some("glibc.malloc.top_pad=4096")] {
        let (project, web) = declare("test-server", "");
        let prefix = users.map_or(String::new(), |value| format!("GLIBC_TUNABLES={value}"));
        project.shell(&format!("{prefix} zso start")).succeeds();
        let env = web.get("/").facts().env;
        let tunables = env.iter().filter(|(name, _)| name.contains("TUNABLES"));
        let values: Vec<&str> = tunables.map(|(_, value)| value.as_str()).collect();
        assert_eq!(values, Vec::from_iter(users));
    }
}
