use super::*;
use crate::config::{CommandLine, Flags, from_flags};

fn flags(command: &[&str]) -> Flags {
    Flags {
        listen: vec!["8080".into(), "unix:web.sock".into()],
        command: command.iter().map(|&word| word.into()).collect(),
        ..Flags::default()
    }
}

#[test]
fn flags_give_the_same_app_as_keys() {
    let keys =
        "dir = '/srv/web'\nidleTimeout = 300\nmaxRequests = 9\nappPort = 3000\nhandoff = 'fds'";
    let flags = Flags {
        idle_timeout: Some("5m".into()),
        max_requests: Some("9".into()),
        app_port: Some("3000".into()),
        handoff: Some("fds".into()),
        ..flags(&["server"])
    };
    let app = &from_flags(&flags, "/srv/web".as_ref()).unwrap().apps[0];
    assert_eq!(&*app.name, "web");
    assert_eq!(app.describe(), web(keys).describe());
}

#[test]
fn only_a_single_word_with_shell_syntax_is_a_line() {
    for (words, is_line) in [
        (&["./server"][..], false),
        (&["echo", "$A; b"], false),
        (&["node server.js"], true),
        (&["$SERVER"], true),
    ] {
        let app = &from_flags(&flags(words), "/".as_ref()).unwrap().apps[0];
        assert_eq!(
            matches!(app.command, CommandLine::Line(_)),
            is_line,
            "{words:?}"
        );
    }
}

#[test]
fn an_error_names_the_flag() {
    let good = || flags(&["server"]);
    for (flags, flag, cause) in [
        (
            Flags {
                handoff: Some("proxy".into()),
                ..good()
            },
            "--handoff",
            "only a zso.toml",
        ),
        (
            Flags {
                idle_timeout: Some("5M".into()),
                ..good()
            },
            "--idle-timeout",
            "months",
        ),
        (
            Flags {
                max_requests: Some("many".into()),
                ..good()
            },
            "--max-requests",
            "whole number",
        ),
        (
            Flags {
                listen: vec![],
                ..good()
            },
            "--listen",
            "no address",
        ),
        (
            Flags {
                listen: vec!["80".into(), ":80".into()],
                ..good()
            },
            "--listen",
            "twice",
        ),
        (flags(&[]), "-- COMMAND", "empty"),
    ] {
        assert_refused(from_flags(&flags, "/".as_ref()), flag, cause);
    }
}
