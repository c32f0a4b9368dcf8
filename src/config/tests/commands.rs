use std::process::{self, Stdio};

use super::*;
use crate::config::{CommandLine, program_paths};

fn argv(line: &str) -> Vec<String> {
    CommandLine::Line(line.into()).argv()
}

#[test]
fn plain_words_are_split_as_the_shell_splits_them() {
    for arguments in [
        "a  b\tc",
        "'a b' \"c d\" e\\ f",
        "'' \"\"",
        "'$A;' \"\\$B \\\" \\n\"",
        "a \\\n  b\\\nc",
        "a#b # it's a comment",
        "--dir=~/x A=b",
        "é '日 本'",
    ] {
        let line = format!("printf '<%s>' {arguments}");
        let argv = argv(&line);
        assert_eq!(argv[0], "printf", "{line}");
        let shell = process::Command::new("/bin/sh")
            .args(["-c", &line])
            .output()
            .unwrap();
        let ours: String = argv[2..].iter().map(|word| format!("<{word}>")).collect();
        assert_eq!(ours.as_bytes(), shell.stdout, "{line}");
    }
}

#[test]
fn a_simple_command_replaces_its_shell() {
    for (before, command) in [
        ("", "server --port $PORT"),
        ("", "~/bin/server"),
        ("", "java -jar *.jar"),
        ("", "server >> log 2>&1"),
        ("", "server -w $(nproc | tr -d ')') \"${A:-a;b}\" `a; b`"),
        ("", "$SERVER"),
        ("A=1 B='x y' ", "server C=2"),
        ("2> log A=$(a b) ", "server"),
    ] {
        assert_eq!(
            argv(&format!("{before}{command}")),
            ["/bin/sh", "-c", &format!("{before}exec {command}")]
        );
    }
}

#[test]
fn the_server_is_the_first_process_and_gets_leading_variables() {
    let argv = argv("A='x y' sh -c 'echo $$ $A' 2>&1");
    let child = process::Command::new(&argv[0])
        .args(&argv[1..])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let expected = format!("{} x y\n", child.id());
    assert_eq!(
        child.wait_with_output().unwrap().stdout,
        expected.as_bytes()
    );
}

#[test]
fn a_compound_command_reaches_the_shell_as_typed() {
    for line in [
        "make && server",
        "a; b",
        "a | b",
        "server &",
        "a\nb",
        "a # x\nb",
        "(server)",
        "{ server; }",
        "! server",
        "cd site",
        "exec server",
        "A=1 exec server",
        "exit 3",
        ". ./env",
        "if a; then b; fi",
        "A=1",
        "server <<END\nit's\nEND",
        "server &> log",
    ] {
        assert_eq!(argv(line), ["/bin/sh", "-c", line]);
    }
}

#[test]
fn a_list_is_the_exact_argv() {
    let config = TestDir::new()
        .load("[apps.a]\nlisten = 1\ncommand = ['echo', '$A b', 10]")
        .unwrap();
    assert_eq!(config.apps[0].command.argv(), ["echo", "$A b", "10"]);
    assert_eq!(config.apps[0].command.to_string(), "echo '$A b' 10");
}

#[test]
fn programs_are_looked_up_as_execvp_does() {
    let paths = |program| program_paths(program, Some("/bin::tools".as_ref()));
    assert_eq!(paths("x"), ["/bin/x", "x", "tools/x"].map(PathBuf::from));
    assert_eq!(paths("./x"), [PathBuf::from("./x")]);
    assert!(program_paths("x", None).contains(&"/usr/bin/x".into()));
}
