//! Keys that do not go together: an error where the app sets them, left out of `[defaults]`.

use crate::rig::Project;

#[test]
fn a_key_that_could_not_do_its_job_is_refused() {
    const TCP: &str = "listen = 0";
    const UDP: &str = "listen = 'udp:127.0.0.1:0'";
    const UNIX: &str = "listen = 'unix:web.sock'";
    let project = Project::new();
    for (listen, keys, cause) in [
        (
            TCP,
            "handoff = 'connection'\nidleTimeout = 5",
            "idleTimeout",
        ),
        (TCP, "handoff = 'proxy'", "upstream"),
        (TCP, "upstream = 9", "proxy"),
        (TCP, "maxConnections = 5", "maxConnections"),
        (TCP, "ready.command = 'true'", "proxy"),
        (TCP, "ready = { log = 'up', notify = true }", "ready"),
        (TCP, "socketOwner = 'root'", "Unix"),
        (TCP, "allowFrom = ['127.0.0.1/33']", "127.0.0.1/33"),
        (TCP, "allowFrom = ['office']", "office"),
        (UDP, "handoff = 'connection'", "UDP"),
        (UDP, "ready.notify = true", "UDP"),
        (UNIX, "allowFrom = ['127.0.0.1']", "allowFrom"),
        (UNIX, "[defaults]\nallowFrom = ['127.0.0.1']", "allowFrom"),
        (UNIX, "idleTimeout = 1\nquietTimeout = 5", "TCP"),
        ("listen = [0, 'unix:a']", "handoff = 'stdin'", "one"),
    ] {
        project.configure(format!("[apps.web]\ncommand = 'cat'\n{listen}\n{keys}"));
        for command in ["check", "start"] {
            project
                .zso(command)
                .exits(2)
                .complains(&["zso.toml:", cause]);
        }
    }
    project.assert_no_process();
}

#[test]
fn a_default_that_would_do_nothing_for_an_app_is_left_out() {
    let project = Project::new();
    let web = project.address();
    let keys = "handoff = 'connection'\n[defaults]\nidleTimeout = 0.1\nmaxConnections = 7";
    project.declare("sleep 0.4; echo done", &web, keys);
    project.start();
    assert_eq!(web.connect().rest(), "done\n");
    let status = project.zso("status web").says(&["maxConnections"]).stdout;
    assert!(!status.contains("idleTimeout"), "{status}");
}
