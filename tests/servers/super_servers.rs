//! One file under the real xinetd or inetd and, imported, under zso: the same clients get in, and
//! the program finds what the old daemon put in its environment.

use std::collections::BTreeSet;
use std::ops::RangeFrom;

use nix::unistd::{Uid, User};

use crate::lan::{Lan, SERVER};
use crate::rig::wait_for;
use crate::site::Site;

/// Both daemons listen here in turn, on a machine of the test's own.
const PORT: u16 = 7000;

/// What clients of these addresses hear: nothing if they are refused.
type Answers = [BTreeSet<String>; 3];

fn answers(lan: &Lan, ports: &mut RangeFrom<u16>) -> Answers {
    let (server, client) = (&lan.network.server, &lan.network.client);
    [(server, "127.0.0.1"), (server, "[::1]"), (client, SERVER)].map(|(machine, host)| {
        let from = ports.next().unwrap();
        let curl = format!("curl -sg --http0.9 --local-port {from} http://{host}:{PORT}/");
        let heard = lan.run(machine, &curl).stdout;
        let heard = heard.replace(&from.to_string(), "the client's port");
        // inetd keeps room for its process title in this one.
        let lines = heard
            .lines()
            .filter(|line| !line.starts_with("inetd_dummy="));
        lines.map(str::to_owned).collect()
    })
}

/// `daemon` is its command but for the file, and `package` its name and version in Debian 12.
#[track_caller]
fn compare(daemon: &str, package: [&str; 2], file: &str, variables: &[&str], has_ipv6: bool) {
    let program = daemon.split(' ').next().unwrap();
    let lan = Lan::of(Site::needing(&[program, "curl"]));
    let (project, server) = (&lan.site.project, &lan.network.server);
    let user = User::from_uid(Uid::from_raw(project.uid()))
        .unwrap()
        .unwrap();
    // It reads the request first, so that closing does not reset the connection.
    let script = "while read -r line && [ ${#line} -gt 1 ]; do :; done\n\
                  echo served; /usr/bin/tr '\\0' '\\n' < /proc/$$/environ";
    let script = project.write("facts.sh", script);
    let file = (file.replace("@USER@", &user.name))
        .replace("@PORT@", &PORT.to_string())
        .replace("@SCRIPT@", script.to_str().unwrap());
    let file = project.write("etc/services.conf", file);

    // openbsd-inetd crashes with no variable at all.
    let line = format!("sh -c 'exec env -i PWD=/ \"$(command -v $0)\" \"$@\"' {daemon}");
    let old = project.spawn(&server.as_user(&format!("{line} {}", file.display())));
    let mut ports = 20000..;
    let before = wait_for("the daemon serves those that it should", || {
        let heard = answers(&lan, &mut ports);
        let served = heard.each_ref().map(|lines| lines.contains("served"));
        (served == [true, has_ipv6, true]).then_some(heard)
    });
    drop(old);
    for name in variables {
        let is_set = |line: &String| line.starts_with(&format!("{name}="));
        assert!(before[2].iter().any(is_set), "{name}: {before:?}");
    }

    let [name, version] = package;
    let status = format!("Package: {name}\nStatus: install ok installed\nVersion: {version}\n");
    project.write("var/lib/dpkg/status", status);
    let imported = project.zso("import --etc etc etc/services.conf").succeeds();
    assert_eq!(imported.stderr, "");
    lan.start(&imported.stdout);
    for (before, after) in before.iter().zip(answers(&lan, &mut ports)) {
        assert_eq!(before.is_empty(), after.is_empty(), "{before:?} {after:?}");
        assert!(before.is_subset(&after), "{before:?} {after:?}");
    }
    project.zso("stop").succeeds();
}

fn inetd_line(protocol: &str) -> String {
    format!("@PORT@ stream {protocol} nowait @USER@ /bin/sh sh @SCRIPT@\n")
}

#[test]
fn a_service_behaves_as_under_xinetd() {
    for (flags, has_ipv6) in [("", true), ("flags = IPv4", false)] {
        let file = format!(
            "service facts\n{{\ntype = UNLISTED\nsocket_type = stream\nwait = no\nuser = @USER@\n\
             port = @PORT@\nserver = /bin/sh\nserver_args = @SCRIPT@\nenv = A=b\n{flags}\n}}\n"
        );
        let (package, variables) = (["xinetd", "1:2.3.15.3-1"], ["REMOTE_HOST", "A"]);
        compare("xinetd -dontfork -f", package, &file, &variables, has_ipv6);
    }
}

#[test]
fn a_service_behaves_as_under_gnu_inetd() {
    let daemon = "inetutils-inetd --debug --pidfile --environment";
    let variables = [
        "PROTO",
        "TCPLOCALIP",
        "TCPLOCALPORT",
        "TCPREMOTEIP",
        "TCPREMOTEPORT",
    ];
    for (protocol, has_ipv6) in [("tcp", false), ("tcp6", true)] {
        let package = ["inetutils-inetd", "2:2.4-2"];
        compare(daemon, package, &inetd_line(protocol), &variables, has_ipv6);
    }
}

#[test]
fn a_service_behaves_as_under_openbsd_inetd() {
    for (protocol, has_ipv6) in [("tcp", true), ("tcp4", false)] {
        let package = ["openbsd-inetd", "0.20221205-2"];
        compare(
            "openbsd-inetd -i",
            package,
            &inetd_line(protocol),
            &[],
            has_ipv6,
        );
    }
}
