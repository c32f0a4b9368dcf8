//! The forms of `listen`, with `backlog` and `socketMode`.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;

use socket2::{Domain, SockAddr, Socket, Type};

use crate::rig::{Project, serve};

fn start_with(project: &Project, listen: &str, keys: &str) {
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server --inherit'\nlisten = {listen}\n{keys}"
    ));
    project.start();
}

#[test]
fn a_port_with_no_address_is_open_on_loopback_alone() {
    for form in ["PORT", "'PORT'", "':PORT'", "'localhost:PORT'"] {
        let project = Project::new();
        let web = project.address();
        start_with(&project, &form.replace("PORT", &web.port().to_string()), "");
        assert_eq!(project.app("web").address(0), web);
        web.get("/");
        web.assert_not_widened();
    }
}

#[test]
fn each_address_takes_the_clients_that_it_names_and_no_others() {
    for (host, expected) in [
        ("[::1]", [false, false, true]),
        ("0.0.0.0", [true, true, false]),
        ("[::]", [true, true, true]),
    ] {
        let project = Project::new();
        let web = project.address();
        start_with(&project, &format!("'{host}:{}'", web.port()), "");
        // The second round runs on the lane that the sleep adds.
        for _ in 0..2 {
            let served = ["127.0.0.1", "127.0.0.2", "::1"].map(|ip| web.on(ip).try_instance());
            assert_eq!(served.map(|by| by.is_ok()), expected, "{host}");
            project.zso("sleep web").succeeds();
        }
    }
}

#[test]
fn port_0_shows_as_the_real_port_in_status_and_to_the_app() {
    let project = Project::new();
    start_with(&project, "0", "");
    let web = project.app("web").address(0);
    assert_eq!(web.get("/").facts().env["PORT"], web.port().to_string());
}

#[test]
fn a_list_gives_descriptors_in_its_order_and_any_of_them_wakes_the_app() {
    let project = Project::new();
    let all = [
        project.address(),
        project.unix_address("a"),
        project.address(),
    ];
    start_with(
        &project,
        &format!("['{}', 'unix:a', '{}']", all[0], all[2]),
        "",
    );
    for (index, address) in all.iter().enumerate() {
        let facts = address.get("/").facts();
        assert_eq!(facts.source, format!("descriptor {}", 3 + index));
        assert_eq!(facts.env["LISTEN_FDS"], "3");
        project.zso("sleep web").succeeds();
    }
}

#[test]
fn a_table_names_the_descriptors() {
    let project = Project::new();
    let (public, admin) = (project.address(), project.address());
    let table = format!("{{ public = '{public}', admin = '{admin}' }}");
    start_with(&project, &table, "");
    for (name, address) in [("public", public), ("admin", admin)] {
        let facts = address.get("/").facts();
        let mut names = facts.env["LISTEN_FDNAMES"].split(':');
        let index = names.position(|given| given == name).unwrap();
        assert_eq!(facts.source, format!("descriptor {}", 3 + index));
    }
}

#[test]
fn a_unix_socket_keeps_its_mode_across_instances_and_goes_with_zso() {
    for (keys, mode) in [("", 0o660), ("socketMode = '0606'", 0o606)] {
        let project = Project::new();
        start_with(&project, "'unix:web.sock'", keys);
        for _ in 0..3 {
            let socket = project.dir().join("web.sock").metadata().unwrap();
            assert_eq!(socket.permissions().mode() & 0o777, mode);
            project.unix_address("web.sock").get("/");
            project.zso("sleep web").succeeds();
        }
        project.stop();
        assert_eq!(fs::read_dir(project.dir()).unwrap().count(), 1);
    }
}

#[test]
fn backlog_bounds_the_queue() {
    let project = Project::new();
    let web = project.unix_address("web.sock");
    project.declare("sleep 1000", &web, "backlog = 4");
    project.start();
    let _queued: Vec<_> = (0..5).map(|_| web.connect()).collect();
    let extra = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
    extra.set_nonblocking(true).unwrap();
    let path = SockAddr::unix(project.dir().join("web.sock")).unwrap();
    assert_eq!(
        extra.connect(&path).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
}

#[test]
fn a_second_zso_cannot_join_a_port_that_has_two_lanes() {
    let (project, web) = serve("test-server", "");
    web.get("/");
    project.zso("restart").succeeds();
    let other = Project::new();
    other.declare("test-server", &web, "");
    other.zso("start").exits(1).complains(&["in use"]);
    assert_eq!(web.get("/").facts().dir, project.dir());
}
