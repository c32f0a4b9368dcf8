use nix::sys::stat::Mode;
use nix::unistd::{geteuid, mkfifo};

use super::*;
use crate::config::{read_env_file, verify};

#[test]
fn only_regular_files_are_read() {
    let folder = TestDir::new();
    let fifo = folder.path().join("fifo");
    mkfifo(&fifo, Mode::S_IRWXU).unwrap();
    assert_refused(load(&fifo), "fifo", "not a regular file");
    assert_refused(read_env_file(&fifo, None), "fifo", "not a regular file");
}

#[test]
fn text_that_is_not_utf8_gets_its_line() {
    assert_refused(
        TestDir::new().load(b"\n# caf\xe9"),
        "zso.toml:2",
        "not UTF-8",
    );
}

#[test]
fn only_root_refuses_a_world_writable_file() {
    let result = load(&TestDir::new().write("zso.toml", WEB, 0o666));
    if geteuid().is_root() {
        assert_refused(result, "zso.toml", "world-writable");
    } else {
        result.unwrap();
    }
}

fn problems(keys: &str) -> Vec<String> {
    let folder = TestDir::new();
    folder.write("run", "", 0o755);
    folder.write("data", "", 0o644);
    folder.write("path.env", "PATH=.", 0o644);
    folder.write("bad.env", "\nno value", 0o644);
    verify(&folder.load(format!("[apps.web]\n{keys}")).unwrap())
}

#[test]
fn verify_passes_an_app_that_can_start() {
    for keys in [
        "command = 'sh -c x'",
        "command = './run $PORT'",
        "command = 'cd x && absent'",
        "command = '$SERVER'",
        "command = 'PATH=. run'",
        "command = 'run'\nenv.PATH = '.'",
        "command = 'run'\nenvFile = 'path.env'",
    ] {
        assert_eq!(
            problems(&format!("listen = 'unix:s'\n{keys}")),
            [""; 0],
            "{keys}"
        );
    }
}

#[test]
fn verify_names_what_would_fail() {
    for (keys, cause) in [
        (
            "listen = 1\ncommand = 'sh'\ndir = 'absent'",
            "absent: No such file",
        ),
        (
            "listen = 1\ncommand = 'sh'\ndir = 'data'",
            "Not a directory",
        ),
        (
            "listen = 1\ncommand = 'sh'\nenvFile = 'absent'",
            "absent: cannot read",
        ),
        (
            "listen = 1\ncommand = 'sh'\nenvFile = 'bad.env'",
            "bad.env:2: ",
        ),
        (
            "listen = 1\ncommand = 'sh'\nenv.PATH = '.'",
            "not found on PATH",
        ),
        (
            "listen = 1\ncommand = 'A=1 zso-absent $PORT'",
            "\"zso-absent\" is not found",
        ),
        ("listen = 1\ncommand = 'run'", "write ./run"),
        ("listen = 1\ncommand = './data'", "not an executable"),
        ("listen = 1\ncommand = ['sh run']", "an item of its own"),
        (
            "listen = 'unix:absent/s'\ncommand = 'sh'",
            "absent: No such file",
        ),
        ("listen = 'unix:data'\ncommand = 'sh'", "not a socket"),
    ] {
        let problems = problems(keys);
        assert!(
            matches!(&problems[..], [only] if only.starts_with("app \"web\": ") && only.contains(cause)),
            "{keys}: {problems:?}"
        );
    }
}

#[test]
fn verify_names_a_no_break_space_in_a_command() {
    let problems = problems("listen = 0\ncommand = 'sleep\u{a0}1'");
    assert!(problems[0].contains("no-break space"), "{problems:?}");
}
