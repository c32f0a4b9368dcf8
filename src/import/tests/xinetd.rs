use super::{Etc, Imported, service};

fn file(defaults: &str, lines: &str) -> Etc {
    let text = format!("{}defaults {{\n{defaults}\n}}\n", service("ssh", lines));
    Etc::new().with("xinetd.conf", &text)
}

#[track_caller]
fn good(defaults: &str, lines: &str) -> Imported {
    file(defaults, lines).good("xinetd.conf")
}

#[test]
fn a_service_keeps_its_address_and_clients() {
    const ONE: &str = "only_from = 10.0.0.1";
    for (defaults, lines, listen, allowed) in [
        ("", "", "[::]:22", "-"),
        ("", "flags = IPv4\nport = 2222", "0.0.0.0:2222", "-"),
        ("v6only = yes", "flags = IPv6", "[::]:22", "::/0"),
        ("bind = 127.0.0.1", "", "127.0.0.1:22", "-"),
        ("bind = 127.0.0.1", "interface = ::1", "[::1]:22", "-"),
        ("", "bind = gate\nflags = IPv6", "[fd00::1]:22", "-"),
        ("", "only_from = 10.1.0.0 # lab", "[::]:22", "10.1.0.0/16"),
        ("", "only_from = 0.0.0.0", "[::]:22", "0.0.0.0/0"),
        (
            "",
            "only_from = 10.{1,3}",
            "[::]:22",
            "10.1.0.0/16 10.3.0.0/16",
        ),
        (
            "",
            "only_from = localhost",
            "[::]:22",
            "127.0.0.1/32 ::1/128",
        ),
        ("", "no_access = 128.0.0.0/1", "[::]:22", "0.0.0.0/1 ::/0"),
        ("", "no_access =", "[::]:22", "-"),
        ("", "only_from = ::/0", "[::]:22", "-"),
        (
            "flags = IPv4",
            "only_from = ::/0 10.0.0.1",
            "0.0.0.0:22",
            "10.0.0.1/32",
        ),
        (
            "no_access = 10.0.0.1",
            "only_from = 10.0.0.0/30",
            "[::]:22",
            "10.0.0.0/32 10.0.0.2/31",
        ),
        (ONE, "only_from = fd00::/8", "[::]:22", "fd00::/8"),
        (ONE, "only_from += ::1", "[::]:22", "10.0.0.1/32 ::1/128"),
        (
            "only_from = ::1\nonly_from = ::2",
            "only_from -= ::2",
            "[::]:22",
            "::1/128",
        ),
    ] {
        let app = good(defaults, lines);
        assert_eq!(
            [app.all("listen"), app.all("allowFrom")],
            [listen, allowed],
            "{lines}"
        );
    }
}

#[test]
fn a_service_that_admits_nobody_is_not_opened() {
    for lines in [
        "only_from =",
        "instances = 0",
        "disable = YES",
        "flags = DISABLE",
        "only_from = ::1\nno_access = ::/0",
    ] {
        file("", lines).fails("xinetd.conf", "xinetd.conf", "is left out");
    }
    for defaults in ["disabled = www\ndisabled = ssh", "enabled = www"] {
        file(defaults, "").fails("xinetd.conf", "xinetd.conf", "it is disabled");
    }
}

#[test]
fn a_restriction_that_zso_lacks_fails_with_its_line() {
    for (line, cause) in [
        ("access_times = 8:00-17:00", "opening hours"),
        ("only_from = .example.com", "not a numeric address"),
        ("no_access = gate", "not a numeric address"),
        ("flags = IDONLY", "IDONLY"),
        ("flags = sensor", "SENSOR"),
        ("only_form = 10.0.0.1", "did you mean \"only_from\""),
        ("only_from 10.0.0.1", "expected NAME = VALUE"),
        ("user = root", "already set at xinetd.conf:5"),
        (
            "umask = 077\nflags = NAMEINARGS\nserver_args = other",
            "NAMEINARGS",
        ),
    ] {
        file("", line).fails("xinetd.conf", "xinetd.conf:7", cause);
    }
    let many: String = (0..65).map(|n| format!(" 10.0.{n}.1")).collect();
    file("", &format!("only_from ={many}")).fails("xinetd.conf", "xinetd.conf:1", "64");
}

#[test]
fn a_server_gains_no_groups() {
    let file = |lines| Etc::new().with("x", &service("ssh", lines).replace("nobody", "backup"));
    file("").fails("x", "x:5", "supplementary groups");
    assert_eq!(file("groups = yes").good("x").all("user"), "backup");
}

#[test]
fn the_server_keeps_its_settings() {
    let app = good(
        "instances = 30\ncps = 50 10",
        "server_args = -i \"x\"\ngroup = 12\nenv = A=1 B=x=y\nenv += A=2\nflags = REUSE KEEPALIVE",
    );
    assert_eq!(app.all("command"), "/usr/sbin/sshd -i \"x\"");
    assert_eq!(app.all("env"), "{ A = \"2\", B = \"x=y\" }");
    assert_eq!([app.all("group"), app.all("maxConnections")], ["12", "30"]);
    app.warns(&[
        "xinetd.conf:15: cps is dropped",
        "xinetd.conf:11: the flag KEEPALIVE is dropped",
    ]);

    let app = good(
        "",
        "flags = NAMEINARGS\nserver_args = other -i\ninstances = UNLIMITED",
    );
    assert_eq!(
        [app.all("program"), app.all("command")],
        ["/usr/sbin/sshd", "other -i"]
    );
    assert_eq!(app.all("maxConnections"), "0");

    let app = good("", "redirect = gate 23");
    assert_eq!(
        [app.all("handoff"), app.all("upstream")],
        ["proxy", "10.0.0.1:23"]
    );
}

#[test]
fn a_service_file_is_under_the_defaults_however_it_is_named() {
    let etc = Etc::new()
        .with(
            "xinetd.conf",
            "defaults\n{\nbind = 10.0.0.1\n}\nincludedir xinetd.d",
        )
        .with("xinetd.d/ssh", &service("ssh", ""))
        .with("xinetd.d/ssh.dpkg-old", "junk")
        .with("xinetd.d/ssh~", "junk");
    for name in ["xinetd.conf", "xinetd.d", "xinetd.d/ssh"] {
        assert_eq!(etc.good(name).all("listen"), "10.0.0.1:22", "{name}");
    }
}

#[test]
fn includes_are_bounded() {
    let etc = Etc::new().with("a", "include b").with("b", "\ninclude ./a");
    etc.fails("a", "b:2", "includes itself");
    etc.with("c", "include gone")
        .fails("c", "c:1", "gone: cannot read");

    let chain = |length, times| {
        let file = |etc: Etc, n| {
            etc.with(
                &format!("f{n}"),
                &format!("include f{}\n", n + 1).repeat(times),
            )
        };
        (0..length)
            .fold(Etc::new(), file)
            .with(&format!("f{length}"), "")
    };
    chain(20, 1).fails("f0", "f16:1", "nested more than 16 deep");
    let error = chain(10, 10).import("f0").err().unwrap();
    assert!(error.contains("more than 20000 files"), "{error}");
}
