//! `allowFrom`: under every handoff, a client that is not listed reaches nothing and wakes nothing.

use nix::sys::signal::Signal;

use crate::rig::{Address, Connection, Project, holds_for, processes, serve, wait_until};

const ALLOWED: &str = "allowFrom = ['127.0.0.2', '127.1.0.0/16']";
const INSIDE: [&str; 3] = ["127.0.0.2", "127.1.0.1", "127.1.255.254"];
const OUTSIDE: [&str; 3] = ["127.0.0.1", "127.0.255.254", "127.2.0.1"];

/// Only `INSIDE` gets through, whether the app sleeps, runs or has been replaced.
#[track_caller]
fn assert_guarded(project: &Project, web: &Address, ask: fn(Connection)) {
    OUTSIDE
        .iter()
        .for_each(|source| web.assert_turns_away(source));
    let app = project.app("web");
    assert_eq!((app.starts, app.connections), (0, 0));
    for _ in 0..3 {
        (INSIDE.iter()).for_each(|source| ask(web.connect_from(source)));
        web.assert_turns_away(OUTSIDE[0]);
        project.zso("restart web").succeeds();
    }
}

fn http(mut client: Connection) {
    client.get_and_keep_alive("/");
}

fn echo(mut client: Connection) {
    client.assert_echoes("hello");
}

/// Many kernels allow a filter on a TCP socket only with a privilege, so zso has two ways. Tries
/// as an ordinary user, and with the tests' own privileges.
#[track_caller]
fn as_each_user(command: &str, keys: &str, test: impl Fn(&Project, &Address)) {
    for project in [Project::new(), Project::keeping_privileges()] {
        let web = project.address();
        project.declare(command, &web, keys);
        project.zso("check").succeeds();
        project.start();
        test(&project, &web);
    }
}

#[test]
fn it_holds_on_a_socket_that_the_app_accepts_from() {
    for (handoff, way) in [("auto", ""), ("fds", "--inherit"), ("stdin", "--stdin")] {
        let keys = format!("handoff = '{handoff}'\n{ALLOWED}");
        as_each_user(&format!("test-server {way}"), &keys, |project, web| {
            assert_guarded(project, web, http);
        });
    }
}

#[test]
fn it_holds_under_connection() {
    let (project, web) = serve("cat", &format!("handoff = 'connection'\n{ALLOWED}"));
    assert_guarded(&project, &web, echo);
}

#[test]
fn it_holds_under_proxy() {
    let project = Project::new();
    let (web, upstream) = (project.address(), project.address());
    let keys = format!("handoff = 'proxy'\nupstream = '{upstream}'\n{ALLOWED}");
    project.declare(&format!("test-server --bind {upstream}"), &web, &keys);
    project.start();
    assert_guarded(&project, &web, http);
}

#[test]
fn zsos_own_probes_and_early_clients_get_through_where_its_address_is_not_listed() {
    let keys = format!("ready.http = '/'\n{ALLOWED}");
    as_each_user("test-server", &keys, |project, web| {
        assert_guarded(project, web, http);
    });
}

#[test]
fn it_holds_on_udp() {
    let project = Project::new();
    let web = project.address();
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server --udp'\nlisten = 'udp:{web}'\n{ALLOWED}"
    ));
    project.start();
    let strangers = OUTSIDE.map(|source| web.udp_from(source));
    strangers.iter().for_each(|client| client.send("psst"));
    holds_for(0.3, "the app sleeps", || project.app("web").starts == 0);
    for source in INSIDE {
        web.udp_from(source).ask("hello");
        strangers.iter().for_each(|client| client.send("psst"));
        web.udp_from(source).ask("hello");
        project.zso("sleep web").succeeds();
    }
    for stranger in strangers {
        stranger.assert_unanswered();
    }
}

#[test]
fn each_family_is_judged_by_its_own_entries_on_a_dual_stack_socket() {
    for (list, six_may, four_may) in [
        ("['::1']", true, false),
        ("'127.0.0.0/8'", false, true),
        ("['::/127', '127.0.0.2']", true, true),
        ("['::2', 'fe80::/10', '10.0.0.0/8']", false, false),
    ] {
        let project = Project::new();
        let web = project.address();
        let keys = format!("handoff = 'connection'\nallowFrom = {list}");
        project.declare("echo hello", &web.on("::"), &keys);
        project.start();
        let clients = [
            (web.on("::1"), "::1", six_may),
            (web, "127.0.0.2", four_may),
        ];
        for (address, source, may) in clients {
            if may {
                assert_eq!(address.connect_from(source).rest(), "hello\n");
            } else {
                address.assert_turns_away(source);
            }
        }
    }
}

#[test]
fn the_longest_list_holds_to_its_last_entry() {
    let list: Vec<_> = (1..=64).map(|n| format!("127.{n}.0.1")).collect();
    for handoff in ["auto", "connection"] {
        let keys = format!("handoff = '{handoff}'\nallowFrom = {list:?}");
        let (command, ask): (_, fn(Connection)) = match handoff {
            "auto" => ("test-server", http),
            _ => ("cat", echo),
        };
        as_each_user(command, &keys, |_, web| {
            web.assert_turns_away("127.65.0.1");
            ask(web.connect_from("127.1.0.1"));
            ask(web.connect_from("127.64.0.1"));
        });
    }
}

#[test]
fn a_refused_client_does_not_get_the_fallback_either() {
    let (project, web) = serve("cat", &format!("handoff = 'connection'\n{ALLOWED}"));
    project.zso("stop web").succeeds();
    OUTSIDE
        .iter()
        .for_each(|source| web.assert_turns_away(source));
}

#[test]
fn it_holds_for_an_app_that_shuts_its_listener_down() {
    for keys in ["", "overlap = true"] {
        let keys = format!("{keys}\n{ALLOWED}");
        as_each_user("test-server --shutdown", &keys, |project, web| {
            assert_guarded(project, web, http);
        });
    }
}

#[test]
fn a_reload_turns_it_on_and_off_for_an_app_that_runs() {
    as_each_user("test-server", "", |project, web| {
        let pid = web.get("/").pid();
        for _ in 0..2 {
            project.declare("test-server", web, ALLOWED);
            project.zso("reload").succeeds();
            web.assert_turns_away(OUTSIDE[0]);
            http(web.connect_from(INSIDE[0]));
            project.declare("test-server", web, "");
            project.zso("reload").succeeds();
            (0..10).for_each(|_| assert_eq!(web.get("/").pid(), pid));
        }
    });
}

#[test]
fn it_holds_for_an_app_that_outlives_a_killed_zso() {
    for restarts in 0..2 {
        as_each_user("test-server", ALLOWED, |project, web| {
            http(web.connect_from(INSIDE[0]));
            (0..restarts).for_each(|_| _ = project.zso("restart web").succeeds());
            let zso = project.supervisor();
            processes::signal(zso, Signal::SIGKILL);
            wait_until("zso to end", || !processes::is_alive(zso));
            // Where there is no filter, they wait in a queue that nobody reads.
            let strangers = [(); 8].map(|()| web.try_send_from(OUTSIDE[0], "/hold"));
            (0..8).for_each(|_| http(web.connect_from(INSIDE[0])));
            holds_for(0.2, "no stranger is heard", || {
                project.events("hold").is_empty()
            });
            drop(strangers);
        });
    }
}
