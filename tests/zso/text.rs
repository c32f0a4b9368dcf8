//! Names, paths and an app's output stay text: none leaves the state folder, splits a line, or
//! reaches a shell or a terminal.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::thread;

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};

use crate::rig::{Project, assert_mentions, declare, serve, wait_for};

/// It retitles the window, clears the screen in two ways, and goes back over its line.
const ESCAPES: &str = "\u{1b}]0;title\u{7}\u{1b}[2J\u{9b}2J\u{8}\rx";

fn toml_string(text: &str) -> String {
    serde_json::to_string(text).unwrap()
}

/// What a line of shell shows on a terminal that wants no colours.
fn on_terminal(project: &Project, script: &str) -> String {
    let mut screen = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
    grantpt(&screen).and(unlockpt(&screen)).unwrap();
    let mut options = File::options();
    let terminal = options
        .write(true)
        .custom_flags(libc::O_NOCTTY)
        .open(ptsname_r(&screen).unwrap())
        .unwrap();
    let mut shell = (project.command("sh -c").arg(script).env("NO_COLOR", "1"))
        .stdout(terminal.try_clone().unwrap())
        .stderr(terminal)
        .spawn()
        .unwrap();
    let reader = thread::spawn(move || {
        let mut bytes = Vec::new();
        // It ends in an error, when the terminal's last holder has gone.
        let _ = screen.read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).replace("\r\n", "\n")
    });
    wait_for(script, || shell.try_wait().unwrap());
    reader.join().unwrap()
}

#[track_caller]
fn assert_harmless(shown: &str, parts: &[&str]) {
    assert_mentions(shown, parts);
    assert!(
        !shown.contains(|c: char| c.is_control() && c != '\n'),
        "{shown:?}"
    );
}

#[test]
fn a_name_that_is_a_path_or_has_syntax_in_it_is_refused_and_makes_no_file() {
    let project = Project::new();
    for name in [
        "../../up",
        "a/../../../up",
        "a\"} 1\nb",
        "a$(touch up)",
        ESCAPES,
    ] {
        project.configure(format!(
            "[apps.{}]\ncommand = 'cat'\nlisten = 0",
            toml_string(name)
        ));
        assert_harmless(&project.zso("start").exits(2).stderr, &["app name"]);
    }
    assert!(project.state_files().is_empty());
}

#[test]
fn logs_reads_no_file_outside_the_state_folder() {
    let (project, _web) = serve("test-server", "");
    let file = project.write("private.log", "2027-01-01T00:00:00.000Z web | private\n");
    let absolute = file.with_extension("").display().to_string();
    for name in [&absolute, "../../../project/private", "../zso"] {
        let outcome = project.zso(&format!("logs {name}")).exits(2);
        assert_eq!(outcome.stdout, "");
    }
}

#[test]
fn the_longest_names_and_zsos_own_have_their_own_log_metrics_and_health() {
    let longest = |last| format!("{}{last}", "𠀀".repeat(63));
    let names = [
        longest('𠀁'),
        longest('𠀂'),
        "zso".into(),
        "a".into(),
        "a.log".into(),
    ];
    let project = Project::new();
    let (admin, agent) = (project.address(), project.address());
    let apps = names
        .iter()
        .map(|name| format!("[apps.'{name}']\ncommand = 'test-server'\nlisten = 0\n"));
    project.configure(format!(
        "[admin]\nlisten = '{admin}'\nagent = '{agent}'\n{}",
        String::from_iter(apps)
    ));
    project.start();
    for (index, name) in names.iter().enumerate() {
        let reply = project
            .app(name)
            .address(0)
            .get(&format!("/say/word{index}"));
        assert_eq!(&reply.facts().env["ZSO_APP"], name);
        let log = project.wait_for_log(name, &[&format!("{name} | err word{index}")]);
        assert_eq!(log.matches("word").count(), 2, "{log}");

        let series = format!("\nzso_app_starts_total{{app=\"{name}\"}} 1\n");
        assert_mentions(&admin.get("/metrics").body, &[&series]);
        let encoded = String::from_iter(name.bytes().map(|byte| format!("%{byte:02X}")));
        admin.get(&format!("/health/{encoded}"));
        let mut check = agent.connect();
        check.say(&format!("{name}\n"));
        assert_eq!(check.rest(), "up 100%\n");
    }
}

#[test]
fn a_folder_and_arguments_with_shell_syntax_reach_no_shell() {
    const WORD: &str = "a b;$(touch ran)`touch ran`'\"\n*";
    let word = toml_string(WORD);
    let project = Project::new();
    let web = project.address();
    project.write(format!("{WORD}/.keep"), "");
    project.configure(format!(
        "[defaults]\ndir = {word}\nenv.WORD = {word}\nhooks.starting = 'true && true'\n\
         [apps.list]\ncommand = ['test-server', {word}]\nlisten = '{web}'\n\
         [apps.line]\ncommand = 'test-server \"$WORD\"'\nlisten = 0"
    ));
    project.start();
    for address in [web, project.app("line").address(0)] {
        let facts = address.get("/").facts();
        assert_eq!(
            (facts.dir, facts.args),
            (project.dir().join(WORD), vec![WORD.into()])
        );
    }
    for folder in [project.dir(), project.dir().join(WORD)] {
        assert!(!folder.join("ran").exists());
    }
}

#[test]
fn a_check_path_cannot_add_a_header() {
    for key in ["ready.http", "health.http"] {
        let keys = format!("{key} = \"/ HTTP/1.1\\r\\nX-Added: 1\"");
        let (project, _web) = declare("test-server", &keys);
        project
            .zso("check")
            .exits(2)
            .complains(&["not the path of a URL"]);
    }
}

#[test]
fn output_and_paths_cannot_pass_for_another_apps_line_or_for_a_metric() {
    const FORGED: &str = "\n2027-01-01T00:00:00.000Z other: forged\nzso_forged 1\n";
    let project = Project::new();
    let admin = project.address();
    project.write("words", FORGED);
    project.configure(format!(
        "[admin]\nlisten = '{admin}'\n[apps.web]\ncommand = 'cat words; exit 1'\nlisten = {}",
        toml_string(&format!("unix:a{FORGED}b"))
    ));
    project.start();
    project.zso("wake web").exits(1);
    let log = project.wait_for_log("web", &["failed to start"]);
    assert!(log.matches("other: forged").count() >= 2, "{log}");
    for line in log.lines() {
        let (_time, rest) = line.split_once(' ').unwrap();
        assert!(
            rest.starts_with("web: ") || rest.starts_with("web | "),
            "{line}"
        );
    }
    assert!(!admin.get("/metrics").body.contains("forged"));
    assert_eq!(
        project
            .zso("status")
            .succeeds()
            .stdout
            .matches("\nzso_forged")
            .count(),
        0
    );
}

#[test]
fn no_command_sends_the_terminal_what_an_app_or_a_path_has_in_it() {
    let project = Project::new();
    let folder = format!("odd{ESCAPES}");
    project.write(format!("{folder}/words"), format!("said{ESCAPES}\n"));
    project.write(
        format!("{folder}/zso.toml"),
        "[apps.web]\ncommand = 'cat words; exit 1'\nlisten = 'unix:web.sock'\nbreaker.failures = 1\n\
         [apps.lost]\ncommand = 'cat'\ndir = 'missing'\nlisten = 0",
    );
    for (command, part) in [
        ("check", "missing"),
        ("start", "web.sock"),
        ("start", "odd"),
        ("wake web", "said"),
        ("wake lost", "cannot enter"),
        ("wake nothing", "odd"),
        ("status", "web"),
        ("status web", "said"),
        ("status lost", "cannot enter"),
        ("status web --json", "said"),
        ("list", "web"),
        ("reload", "reloaded"),
        ("stop", "stopped"),
        ("logs", "said"),
        ("status", "web"),
    ] {
        assert_harmless(
            &on_terminal(&project, &format!("cd odd* && zso {command}")),
            &[part],
        );
    }

    let script = "cd odd*; zso run & until zso status >/dev/null 2>&1; do :; done; \
                  zso wake web >/dev/null 2>&1; zso stop >/dev/null; wait";
    assert_harmless(
        &on_terminal(&project, script),
        &["web | said", "listening on"],
    );
    assert_eq!(fs::read_dir(project.dir()).unwrap().count(), 1);
}
