//! Handoff `stdin`: the listener is descriptor 0, as for inetd's `wait` services.

use crate::rig::{Load, Project, serve};

const STDIN: &str = "handoff = 'stdin'";

#[test]
fn the_app_accepts_from_descriptor_0_and_sleeps_when_idle() {
    for (project, web) in Project::of_each_transport() {
        let keys = format!("{STDIN}\nidleTimeout = 0.3");
        project.declare("test-server --stdin", &web, &keys);
        project.start();
        let facts = web.get("/").facts();
        assert_eq!(facts.source, "descriptor 0");
        assert_eq!(facts.env.get("LISTEN_FDS"), None);
        assert_eq!(facts.env["ZSO_APP"], "web");

        let app = project.wait_for_state("web", "asleep");
        assert_eq!(app.last_stop.as_deref(), Some("idle"));
        assert_ne!(web.get("/").pid(), facts.pid);
    }
}

#[test]
fn the_listener_blocks_even_if_the_last_instance_made_it_nonblocking() {
    let command = "grep flags /proc/self/fdinfo/0 >> flags; \
                   exec test-server --stdin --clear-flags --exit-after 1";
    let (project, web) = serve(command, STDIN);
    assert_ne!(web.get("/").pid(), web.get("/").pid());
    let recorded = project.shell("cat flags").succeeds().stdout;
    assert_eq!(recorded.lines().count(), 2);
    for line in recorded.lines() {
        let flags = i32::from_str_radix(line.split_whitespace().last().unwrap(), 8).unwrap();
        assert_eq!(flags & libc::O_NONBLOCK, 0, "{recorded}");
    }
}

#[test]
fn the_apps_output_goes_to_the_log() {
    let (project, web) = serve("test-server --stdin", STDIN);
    web.get("/say/hello");
    project.wait_for_log("web", &["out hello"]);
    project.wait_for_log("web", &["err hello"]);
}

#[test]
fn recycles_lose_no_client() {
    let (project, web) = serve("test-server --stdin", &format!("{STDIN}\nmaxRequests = 20"));
    let tally = Load::new(4, 400).against(&web).finish();
    assert!(tally.spread()[0] >= 20, "{tally:?}");
    assert_eq!(project.app("web").last_error, None);
}
