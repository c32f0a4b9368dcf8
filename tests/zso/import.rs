//! `zso import`: what it prints, and that zso then serves the same clients with the same server.

use std::io::Read;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use nix::unistd::{Uid, User};
use socket2::{Domain, Socket, Type};

use crate::rig::{DEADLINE, Project};

/// Imports with the project's folder for /etc, and starts zso on the result.
#[track_caller]
fn import_and_start(project: &Project, arguments: &str) {
    let imported = project.zso(&format!("import --etc . {arguments}"));
    project.configure(imported.succeeds().stdout);
    project.zso("check").succeeds();
    project.start();
}

fn user(project: &Project) -> String {
    let user = User::from_uid(Uid::from_raw(project.uid())).unwrap();
    user.map_or(project.uid().to_string(), |user| user.name)
}

fn xinetd_service(project: &Project, port: u16, lines: &str) -> String {
    format!(
        "service mine\n{{\ntype = UNLISTED\nsocket_type = stream\nwait = no\nuser = {}\n\
         bind = 127.0.0.1\nport = {port}\n{lines}\n}}\n",
        user(project)
    )
}

/// All that the server on loopback's `port` says to a client at `from`.
fn answer(from: &str, port: u16, patience: Duration) -> std::io::Result<String> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::new(from.parse::<IpAddr>().unwrap(), 0).into())?;
    socket.connect_timeout(&SocketAddr::from(([127, 0, 0, 1], port)).into(), patience)?;
    socket.set_read_timeout(Some(patience))?;
    let mut text = String::new();
    TcpStream::from(socket).read_to_string(&mut text)?;
    Ok(text)
}

#[test]
fn an_inetd_service_gets_its_exact_arguments() {
    let project = Project::new();
    let (port, user) = (project.address().port(), user(&project));
    let script = project.write("argv.sh", "tr '\\0' ' ' < /proc/$$/cmdline");
    let argv = format!("in.mine {} $HOME a\"b\\n ;é", script.display());
    let line = format!("127.0.0.1:{port} stream tcp nowait {user} /bin/sh {argv}\n");
    project.write("inetd.conf", line);
    import_and_start(&project, "inetd.conf");
    assert_eq!(answer("127.0.0.1", port, DEADLINE).unwrap(), argv + " ");
}

#[test]
fn an_xinetd_service_keeps_its_environment_and_limits() {
    let project = Project::new();
    let port = project.address().port();
    let script = project.write(
        "facts.sh",
        "echo $GREETING $PWD $(umask) $(ulimit -n) $(nice)",
    );
    let lines = format!(
        "server = /bin/sh\nserver_args = {}\nenv = GREETING=hello\n\
         umask = 027\nrlimit_files = 77\nnice = 40",
        script.display()
    );
    project.write("mine", xinetd_service(&project, port, &lines));
    import_and_start(&project, "mine");
    let facts = answer("127.0.0.1", port, DEADLINE).unwrap();
    assert_eq!(facts, "hello / 0027 77 19\n");
}

#[test]
fn a_variable_of_the_service_wins_over_the_name_for_the_client() {
    let project = Project::new();
    let port = project.address().port();
    let lines = "server = /usr/bin/printenv\nserver_args = PROTO REMOTE_HOST\nenv = PROTO=gopher";
    project.write("mine", xinetd_service(&project, port, lines));
    import_and_start(&project, "mine");
    let values = answer("127.0.0.2", port, DEADLINE).unwrap();
    assert_eq!(values, "gopher\n127.0.0.2\n");
}

#[test]
fn clients_that_xinetd_refused_are_still_refused() {
    let project = Project::new();
    let port = project.address().port();
    let lines = "server = /bin/echo\nserver_args = in\nno_access = 127.0.0.2";
    project.write("xinetd.d/mine", xinetd_service(&project, port, lines));
    project.write("xinetd.conf", "defaults\n{\nonly_from = 127.0.0.0/29\n}\n");
    project.write("hosts.deny", "echo: 127.0.0.3\n");
    import_and_start(&project, "xinetd.d/mine");

    for refused in ["127.0.0.2", "127.0.0.3", "127.0.0.8"] {
        let said = answer(refused, port, Duration::from_millis(300));
        assert_eq!(said.unwrap_or_default(), "", "{refused}");
    }
    assert_eq!(project.app("mine").starts, 0);
    assert_eq!(answer("127.0.0.4", port, DEADLINE).unwrap(), "in\n");
}

#[test]
fn a_redirect_reaches_its_server() {
    let project = Project::new();
    let (front, back) = (project.address().port(), project.address().port());
    let redirect = xinetd_service(&project, front, &format!("redirect = 127.0.0.1 {back}"));
    let server = xinetd_service(&project, back, "server = /bin/echo\nserver_args = behind");
    project.write("xinetd.conf", redirect + &server);
    import_and_start(&project, "xinetd.conf");
    assert_eq!(answer("127.0.0.1", front, DEADLINE).unwrap(), "behind\n");
}

#[test]
fn a_zero_app_is_served_and_falls_asleep() {
    let project = Project::new();
    let web = project.address();
    let text = format!(
        "\u{feff}# Shop\r\n/config/http/port = {}\r\n/config/http/ipAddress = \"127.0.0.1\"\r\n\
         /config/idleTimeout = 1\r\n",
        web.port()
    );
    project.write("shop/config/zero.config", text);
    let without_command = project.zso("import shop/config/zero.config");
    without_command.exits(2).complains(&["what to run", " -- "]);

    import_and_start(&project, "shop/config/zero.config -- test-server");
    web.get("/").served();
    project.wait_for_state("shop", "asleep");
}

#[test]
fn warnings_go_to_stderr_and_a_failure_prints_no_toml() {
    let project = Project::new();
    let file = |line| xinetd_service(&project, 7000, &format!("server = /bin/cat\n{line}"));
    project.write("mine", file("cps = 5 10"));
    let imported = project.zso("import --etc . mine").succeeds();
    assert!(imported.stdout.starts_with("[apps.mine]\n"));
    imported.complains(&["warning: mine:10: cps is dropped"]);
    project.zso("import --etc . mine -- cat").exits(2);

    project.write("mine", file("access_times = 9:00-17:00"));
    let refused = project.zso("import --etc . mine").exits(2);
    assert_eq!(refused.stdout, "");
    refused.complains(&["error: mine:10: access_times"]);
}

#[test]
fn a_file_that_is_no_configuration_is_refused() {
    let project = Project::new();
    project
        .shell("mkfifo fifo && truncate -s 1G huge && : > empty")
        .succeeds();
    for (file, cause) in [
        ("fifo", "not a regular file"),
        ("huge", "larger than 16 MiB"),
        ("empty", "no enabled service"),
        ("gone", "cannot read"),
    ] {
        let refused = project.zso(&format!("import {file}"));
        refused.exits(2).complains(&[file, cause]);
    }
}

#[test]
fn the_manuals_example_is_what_import_prints() {
    let manual = include_str!("../../docs/migrating.md");
    let block = |fence: &str| {
        manual
            .split(fence)
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap()
    };
    let project = Project::new();
    project.write("services", "rsync 873/tcp\n");
    project.write("inetd.conf", block("```text\n"));
    let imported = project.zso("import --etc . inetd.conf").succeeds();
    assert_eq!(imported.stdout, block("```toml\n"));
}
