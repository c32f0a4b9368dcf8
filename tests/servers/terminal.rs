//! Programs that count on what a terminal or a login gives them.

use nix::unistd::geteuid;

use crate::rig::{Project, serve};

#[test]
fn what_python_prints_is_seen_at_once() {
    let server = "import http.server as h, os; \
        s = h.HTTPServer(('127.0.0.1', int(os.environ['PORT'])), h.SimpleHTTPRequestHandler); \
        print('now serving'); s.serve_forever()";
    let command = format!("python3 -c \"{server}\"");
    let (_project, web) = serve(&command, "ready.log = 'now serving'");
    web.get("/");
}

#[test]
fn a_server_that_exits_at_the_end_of_its_input_is_served() {
    let server = "process.stdin.on('end', process.exit).resume(); setTimeout(() => \
        require('http').createServer((_, r) => r.end()).listen(process.env.PORT), 200)";
    let (_project, web) = serve(&format!("node -e \"{server}\""), "");
    web.get("/");
}

/// Anyone but root would be asked for a password, so there a shell resets the limits.
#[test]
fn a_daemon_behind_runuser_or_su_belongs_to_its_instance() {
    let root = geteuid().is_root();
    let wrappers: &[_] = match root {
        true => &["runuser -u nobody -- sh -c", "su -s /bin/sh nobody -c"],
        false => &["ulimit -w unlimited; sh -c"],
    };
    for wrapper in wrappers {
        for is_proxied in [false, root] {
            let project = Project::keeping_privileges();
            let (web, server) = (project.address(), project.root().join("bin/test-server"));
            let mut keys = "ready.notify = true\nenv.TEST_ROOT = 'open'\n".to_owned();
            if is_proxied {
                keys += &format!("handoff = 'proxy'\nupstream = '{}'", project.address());
            }
            let daemon = format!("{} --daemonize --notify READY=1", server.display());
            project.declare(&format!("{wrapper} '{daemon}'"), &web, &keys);
            project.shell("mkdir -m 777 open && zso start").succeeds();
            let first = web.get("/").pid();
            project.zso("restart web").succeeds();
            assert_ne!(web.get("/").pid(), first);
            project.stop();
        }
    }
}
