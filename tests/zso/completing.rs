//! Completions and man pages follow the commands.

use std::fs;

use crate::rig::{Project, assert_mentions};

fn project() -> Project {
    let project = Project::new();
    let app = |name| format!("[apps.{name}]\ncommand = 'true'\nlisten = 0\n");
    project.configure(app("web") + &app("wiki") + &app("mail"));
    project.write("other.toml", app("other"));
    project
}

/// What bash offers for the last word of `line`.
#[track_caller]
fn offers(project: &Project, line: &str) -> String {
    let script = format!(
        "source <(zso completions bash)
         COMP_WORDS=({line}) COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)) COMP_TYPE=9
         [[ $(complete -p zso) =~ -F\\ ([^ ]+) ]]
         ${{BASH_REMATCH[1]}} zso \"${{COMP_WORDS[-1]}}\"
         echo \"${{COMPREPLY[*]}}\""
    );
    project.write("tab.bash", script);
    let outcome = project.shell("bash tab.bash").succeeds();
    assert_eq!(outcome.stderr, "");
    outcome.stdout.trim().to_owned()
}

#[test]
fn bash_completes_commands_flags_and_apps() {
    let project = project();
    assert_eq!(offers(&project, "zso sl"), "sleep");
    assert_eq!(offers(&project, "zso logs --fo"), "--follow");
    for command in ["start", "stop", "status", "wake", "restart", "logs"] {
        assert_eq!(offers(&project, &format!("zso {command} w")), "web wiki");
    }
    assert_eq!(offers(&project, "zso wake web m"), "mail");
    assert_eq!(offers(&project, "zso -c other.toml wake o"), "other");
    assert_eq!(offers(&project, "zso wake --config other.toml o"), "other");
}

#[test]
fn a_bad_file_completes_to_nothing_and_in_silence() {
    let project = project();
    project.configure("[apps.web");
    assert_eq!(offers(&project, "zso wake w"), "");
}

#[test]
fn each_command_has_a_man_page_with_its_flags() {
    let project = Project::new();
    project.zso("man man/man1").succeeds();
    let page = |name| fs::read_to_string(project.dir().join("man/man1").join(name)).unwrap();
    assert_mentions(&page("zso.1"), &[r"zso\-start(1)", "ZSO_STATE_DIR"]);
    assert_mentions(&page("zso-logs.1"), &[r"\-\-follow", r"\-\-config"]);
}
