//! `include`: further files, each with its own folder and defaults.

use std::fs;
use std::os::unix::fs::lchown;

use crate::rig::{Project, assert_mentions};

fn app(name: &str) -> String {
    format!("[apps.{name}]\ncommand = 'test-server'\nlisten = 0\n")
}

fn names(project: &Project) -> Vec<String> {
    project.apps().into_iter().map(|app| app.name).collect()
}

#[track_caller]
fn refuses(project: &Project, parts: &[&str]) {
    project.zso("check").exits(2).complains(parts);
}

#[test]
fn each_app_runs_in_its_files_folder_with_the_defaults_above_it() {
    let project = Project::new();
    project.configure(
        "include = ['sites/*/zso.toml', 'enabled/*']\n[defaults]\nenv = { A = 'main', B = 'main' }",
    );
    let app = |name| {
        format!(
            "[apps.{name}]\ncommand = 'echo $A $B >seen; exec test-server --inherit'\nlisten = 'unix:s'\n"
        )
    };
    project.write("sites/a/zso.toml", app("a") + "[defaults]\nenv.B = 'own'");
    project.write("sites/b/zso.toml", app("b"));
    project.write("linked/zso.toml", app("c"));
    let link = "mkdir sites/empty enabled && ln -s ../linked/zso.toml enabled/c";
    project.shell(link).succeeds();
    project.start();
    for (folder, seen) in [
        ("sites/a", "main own\n"),
        ("sites/b", "main main\n"),
        ("linked", "main main\n"),
    ] {
        project
            .unix_address(&format!("{folder}/s"))
            .get("/")
            .served();
        let file = project.dir().join(folder).join("seen");
        assert_eq!(fs::read_to_string(file).unwrap(), seen);
    }
}

#[test]
fn a_dir_in_defaults_starts_at_the_file_that_sets_it() {
    let project = Project::new();
    project.configure("include = 'more/a.toml'\n[defaults]\ndir = 'work'");
    project.write("more/a.toml", app("a"));
    refuses(&project, &["project/work"]);
}

#[test]
fn patterns_skip_hidden_and_closed_places_and_read_each_file_once() {
    let project = Project::new();
    let patterns = "include = ['*.toml', '~/mine/*.toml', 'deep/**/*.toml', 'none/*.toml']\n";
    project.write("odd [x]/zso.toml", format!("{patterns}{}", app("main")));
    for (file, text) in [
        ("b.toml", format!("include = '*.toml'\n{}", app("b"))),
        ("a.toml", format!("include = 'zso.toml'\n{}", app("a"))),
        (".swap.toml", "broken".into()),
        ("deep/x/y/d.toml", app("d")),
        ("deep/.git/e.toml", "broken".into()),
    ] {
        project.write(format!("odd [x]/{file}"), text);
    }
    project.write("../home/mine/c.toml", app("c"));
    let script = "cd odd*/deep && mkdir -m 0 shut && ln -s .. x/up";
    project.shell(script).succeeds();
    let status = project.zso("status --json -c 'odd [x]'").exits(3);
    let status: serde_json::Value = serde_json::from_str(&status.stdout).unwrap();
    let apps = status["apps"].as_array().unwrap();
    let names: Vec<_> = apps.iter().map(|app| &app["name"]).collect();
    assert_eq!(names, ["main", "a", "b", "c", "d"]);
    project.shell("rmdir odd*/deep/shut").succeeds();
}

#[test]
fn a_folder_with_no_file_yet_is_served() {
    let project = Project::new();
    project.configure("include = 'apps/*.toml'");
    project.start();
    assert!(names(&project).is_empty());
    project.zso("status").succeeds();
}

#[test]
fn an_error_names_the_file_and_line_that_have_it() {
    let project = Project::new();
    project.configure(format!("\ninclude = 'more/*.toml'\n{}", app("web")));
    for (text, parts) in [
        (
            app("a") + "idleTimout = 1",
            ["more/a.toml:4", "idleTimeout"],
        ),
        (app("a") + "fallback.app = 'x'", ["more/a.toml:4", "no app"]),
        (format!("\n{}", app("web")), ["more/a.toml:2", "zso.toml:3"]),
        ("\n\n[limits]".into(), ["more/a.toml:3", "main file"]),
        (
            "include = 'b.toml'".into(),
            ["more/a.toml:1", "more/b.toml"],
        ),
        ("include = '../more'".into(), ["more/a.toml:1", "a folder"]),
        ("include = '[a'".into(), ["more/a.toml:1", "bad include"]),
        (app("a") + "include = 'b'", ["more/a.toml:4", "first table"]),
    ] {
        project.write("more/a.toml", text);
        refuses(&project, &parts);
    }
    project.write("more/a.toml", app("a") + "fallback.app = 'web'");
    project.zso("check").succeeds().says(&["2 apps"]);
}

#[test]
fn depth_size_and_search_are_bounded() {
    let project = Project::new();
    project.configure("include = '1.toml'");
    for level in 1..=9 {
        let text = format!("include = '{}.toml'", level + 1);
        project.write(format!("{level}.toml"), text);
    }
    refuses(&project, &["8.toml:1", "8 deep"]);

    project.configure("include = 'big/*'");
    for number in 0..5 {
        project.write(format!("big/{number}"), "#".repeat(15 << 20));
    }
    refuses(&project, &["big/4", "64 MiB"]);

    project.configure("include = 'maze/*/*/*/*/x.toml'");
    let links = "mkdir maze && for n in $(seq 200); do ln -s . maze/$n; done";
    project.shell(links).succeeds();
    // A debug build on a busy machine may take longer than the rig waits.
    let check = project.command("zso check").output().unwrap();
    let complaint = String::from_utf8_lossy(&check.stderr);
    assert_mentions(&complaint, &["zso.toml:1", "1000000 names"]);
}

#[test]
fn ten_thousand_files_are_read() {
    let project = Project::new();
    project.configure("include = 'apps/*.toml'");
    for number in 0..10_000 {
        project.write(format!("apps/{number}.toml"), app(&format!("a{number}")));
    }
    project.zso("check").succeeds().says(&["10000 apps"]);
}

#[test]
fn a_file_or_link_of_another_user_is_refused() {
    let project = Project::keeping_privileges();
    if project.uid() != 0 {
        eprintln!("not checked: only root can make a file of another user");
        return;
    }
    project.configure("include = 'apps/*'");
    let file = project.write("apps/a.toml", app("a"));
    lchown(&file, Some(12345), None).unwrap();
    refuses(&project, &["zso.toml:1", "apps/a.toml", "uid 12345"]);

    project.write("own.toml", app("a"));
    project.shell("ln -sf ../own.toml apps/a.toml").succeeds();
    project.zso("check").succeeds();
    lchown(&file, Some(12345), None).unwrap();
    refuses(&project, &["symlink", "uid 12345"]);
}
