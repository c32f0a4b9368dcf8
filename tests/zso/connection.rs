//! Handoff `connection`: a process for each client, as for inetd's `nowait` services.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::rig::{Address, Connection, Load, Project, holds_for, processes, serve, wait_until};

const EACH: &str = "handoff = 'connection'";

fn talking_to(web: &Address) -> Connection {
    let mut client = web.connect();
    client.assert_echoes("hello\n");
    client
}

#[test]
fn each_client_gets_a_process_on_stdin_and_stdout() {
    for (project, web) in Project::of_each_transport() {
        project.declare("cat", &web, EACH);
        project.start();
        let clients = [talking_to(&web), talking_to(&web)];
        let app = project.wait_for_state("web", "running");
        assert_eq!((app.starts, app.connections, app.open), (2, 2, 2));

        for mut client in clients {
            client.say("last words");
            client.half_close();
            assert_eq!(client.rest(), "last words");
        }
        let app = project.wait_for_state("web", "asleep");
        assert_eq!((app.open, app.last_error), (0, None));
        project.assert_only_the_supervisor_runs();
    }
}

#[test]
fn a_thousand_clients_at_once_are_all_served() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let (project, web) = serve("cat", EACH);
    let mut clients: Vec<_> = (0..1000).map(|_| web.connect()).collect();
    for (number, client) in clients.iter_mut().enumerate() {
        client.say(&number.to_string());
    }
    project.wait_for_app("web", |app| (app.open, app.queued) == (256, 744));

    for (number, mut client) in clients.into_iter().enumerate() {
        client.half_close();
        assert_eq!(client.rest(), number.to_string());
    }
    let app = project.wait_for_state("web", "asleep");
    assert_eq!((app.starts, app.connections), (1000, 1000));
    assert_eq!((&*app.breaker, app.last_error), ("closed", None));
}

#[test]
fn clients_past_max_connections_wait_for_a_place_however_long_it_takes() {
    let keys = format!("{EACH}\nmaxConnections = 2\nstartTimeout = 0.3");
    let (project, web) = serve("cat", &keys);
    let (first, _second) = (talking_to(&web), talking_to(&web));
    let mut third = web.connect();
    third.say("my turn");
    holds_for(1.0, "the third client waits", || third.is_silent());
    let app = project.app("web");
    assert_eq!((app.starts, app.open, app.queued), (2, 2, 1));

    drop(first);
    third.hear("my turn");
}

#[test]
fn the_process_learns_the_clients_address() {
    let project = Project::new();
    let web = project.address();
    project.configure(format!(
        "[apps.web]\ncommand = 'echo $ZSO_APP $REMOTE_ADDR $REMOTE_PORT'\n\
         listen = '[::]:{}'\n{EACH}",
        web.port()
    ));
    project.start();
    for (address, source) in [(web.on("::1"), "::1"), (web, "127.0.0.2")] {
        let mut client = address.connect_from(source);
        let port = client.local_address().port();
        assert_eq!(client.rest(), format!("web {source} {port}\n"));
    }
}

#[test]
fn the_log_has_the_peer_status_and_duration_of_each_connection_and_stderr() {
    let (project, web) = serve("read code; echo grumble >&2; exit $code", EACH);
    for code in [0, 3] {
        let mut client = web.connect();
        client.say(&format!("{code}\n"));
        assert_eq!(client.rest(), "");
        let peer = client.local_address();
        let line = format!("{peer} exited with status {code} after ");
        project.wait_for_log("web", &[&line]);
    }
    project.wait_for_log("web", &["grumble"]);
}

#[test]
fn stop_lets_running_and_queued_clients_finish() {
    let (project, web) = serve("cat", &format!("{EACH}\nmaxConnections = 1"));
    let mut running = talking_to(&web);
    let mut queued = web.connect();
    queued.say("queued");
    queued.half_close();

    let mut stop = project.spawn("zso stop");
    holds_for(0.5, "the stop waits", || stop.is_running());
    running.assert_echoes("still here");
    drop(running);
    assert_eq!(queued.rest(), "queued");
    stop.wait().succeeds();
    project.assert_no_process();
    assert!(web.refuses());
}

#[test]
fn stop_ends_a_connection_that_outlasts_the_drain_with_all_its_processes() {
    let (project, web) = serve("cat | cat", &format!("{EACH}\ndrainTimeout = 0.3"));
    let client = talking_to(&web);
    project.stop();
    client.assert_dropped();
}

#[test]
fn stop_ends_what_a_finished_connection_left_running() {
    let (project, web) = serve("setsid sleep 1000 <&- >&- & echo bye", EACH);
    assert_eq!(web.connect().rest(), "bye\n");
    project.stop();
}

#[test]
fn an_app_out_of_service_gives_the_fallback_and_comes_back() {
    let (project, web) = serve("cat", EACH);
    project.zso("stop web").succeeds();
    web.send("/").reply().assert_fallback();
    project.zso("start web").succeeds();
    talking_to(&web);
}

#[test]
fn many_connections_leave_no_descriptor_and_no_child_in_zso() {
    let (project, web) = serve("echo hello", EACH);
    let zso = project.supervisor();
    assert_eq!(web.connect().rest(), "hello\n");
    project.wait_for_state("web", "asleep");
    let before = processes::descriptor_count(zso);

    let flood = Load::new(4, 300).of(move || Ok(web.try_connect()?.rest()));
    assert_eq!(flood.finish().served, [300]);
    wait_until("zso to let go of every connection", || {
        let children = processes::read(zso, &format!("task/{zso}/children"));
        processes::descriptor_count(zso) <= before && children.is_empty()
    });
}
