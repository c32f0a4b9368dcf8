//! `hosts` and `[routes]`: the file that zso writes, and `onChange`. tests/servers has the real
//! web servers that read it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::rig::{Project, assert_mentions, declare, holds_for, wait_until};

const WIKI: &str = "[apps.wiki]\ncommand = 'test-server'\nhosts = ['wiki.example.com']\n";
const BLOG: &str = "[apps.blog]\ncommand = 'test-server'\nhosts = 'Blog.Example.com.'\n";

fn configure(project: &Project, on_change: &str, apps: &str) {
    project.configure(format!(
        "[routes]\nformat = 'caddy'\nfile = 'sites'\nonChange = {on_change:?}\n{apps}"
    ));
}

fn read(project: &Project, name: &str) -> String {
    fs::read_to_string(project.dir().join(name)).unwrap_or_default()
}

#[test]
fn an_app_with_hosts_gets_a_loopback_port_that_reloads_keep() {
    let project = Project::new();
    configure(&project, "", WIKI);
    project.start();
    let wiki = project.app("wiki").address(0);
    wiki.assert_not_widened();
    let routes = read(&project, "sites");
    assert_mentions(&routes, &["wiki.example.com", &wiki.to_string()]);

    // With the second change, the app is replaced as a whole.
    for keys in ["idleTimeout = 60", "ready.http = '/'"] {
        wiki.get("/");
        configure(&project, "", &format!("{BLOG}{WIKI}{keys}"));
        project.zso("reload").succeeds();
        assert_eq!(project.app("wiki").address(0), wiki);
        let blog = project.app("blog").address(0).to_string();
        let routes = read(&project, "sites");
        assert_mentions(&routes, &["blog.example.com {", &blog, &wiki.to_string()]);
    }
}

#[test]
fn the_file_is_replaced_and_on_change_runs_only_if_the_routes_change() {
    let project = Project::new();
    let on_change = "grep -c example sites >> seen";
    let inode = || project.dir().join("sites").metadata().unwrap().ino();
    configure(&project, on_change, WIKI);
    project.shell("umask 077; zso start").succeeds();
    assert_eq!(read(&project, "seen"), "1\n");
    let mode = project.dir().join("sites").metadata().unwrap().mode();
    assert_eq!(mode & 0o777, 0o644);

    let first = inode();
    configure(&project, on_change, &format!("{WIKI}idleTimeout = 5"));
    project.zso("reload").succeeds();
    assert_eq!((inode(), &*read(&project, "seen")), (first, "1\n"));

    configure(&project, on_change, &format!("{WIKI}{BLOG}"));
    project.zso("reload").succeeds();
    assert_ne!(inode(), first);
    configure(&project, on_change, BLOG);
    project.zso("reload").succeeds();
    assert_eq!(read(&project, "seen"), "1\n2\n1\n");
    assert!(!read(&project, "sites").contains("wiki"));
}

#[test]
fn an_on_change_that_fails_is_reported_and_tried_again_by_the_next_reload() {
    let project = Project::new();
    configure(&project, "sleep 100 & cat permit", WIKI);
    let failure = ["onChange", "exited with status 1", "permit: No such file"];
    project.zso("start").succeeds().complains(&failure);
    project.zso("status").succeeds().complains(&failure);
    project.zso("reload").exits(1).complains(&failure);
    project.write("permit", "");
    project.zso("reload").succeeds();
    assert!(project.snapshot()["routes"]["error"].is_null());
    project.assert_only_the_supervisor_runs();
}

#[test]
fn clients_are_served_while_on_change_runs_and_a_stop_leaves_nothing_of_it() {
    let project = Project::new();
    configure(&project, "touch begun; yes", WIKI);
    let mut start = project.spawn("zso start");
    wait_until("onChange", || project.dir().join("begun").exists());
    project.app("wiki").address(0).get("/");
    holds_for(0.2, "the start waits", || start.is_running());
    project.zso("stop --now").succeeds();
    start.wait().succeeds();
    project.assert_no_process();
}

#[test]
fn routes_that_cannot_be_written_stop_a_start_and_change_nothing_in_a_reload() {
    let project = Project::new();
    let to = |file: &str| format!("[routes]\nformat = 'nginx'\nfile = '{file}'\n{WIKI}");
    project
        .shell("mkdir folder; ln -s x link; echo mine > own")
        .succeeds();
    for (file, cause) in [
        ("missing/sites", "No such file"),
        ("folder", "not a regular file"),
        ("link", "symlink"),
        ("own", "zso did not write"),
    ] {
        project.configure(to(file));
        project.zso("check").exits(2).complains(&[file, cause]);
        project.zso("start").exits(1).complains(&[file, cause]);
        project.assert_no_process();
    }
    project.configure(to("sites"));
    project.start();
    project.configure(to("missing/sites") + BLOG);
    project.zso("reload").exits(2).complains(&["missing/sites"]);
    project.configure(to("own") + BLOG);
    project.zso("reload").exits(2).complains(&["did not write"]);
    assert_eq!(project.apps().len(), 1);
    assert_eq!(read(&project, "own"), "mine\n");
}

#[test]
fn a_name_or_path_that_could_be_read_as_syntax_is_refused_like_other_mistakes() {
    let project = Project::new();
    for (keys, cause) in [
        (r#"hosts = "a {\n respond 200 }""#, "not a host name"),
        ("hosts = 'a;return 200'", "not a host name"),
        ("hosts = '{$HOME}'", "not a host name"),
        ("hosts = '~.*'", "not a host name"),
        ("hosts = ''", "not a host name"),
        ("hosts = 'https://a.example'", "only the name"),
        ("hosts = 'a.example:8080'", "port in [routes]"),
        ("hosts = 'a.example, b.example'", "its own quotes"),
        ("hosts = 'bücher.example'", "xn--"),
        ("hosts = []", "has no \"listen\""),
        ("hosts = ['a', 'A.']", "lists the host a twice"),
        ("hosts = 'WIKI.example.com'", "\"wiki\" and \"web\" both"),
        ("hosts = 'a'\nlisten = 'udp:53'", "TCP or Unix"),
        ("hosts = 'a'\nlisten = 'unix:$x'", "cannot be given"),
        ("hosts = 'a'\nallowFrom = '10.0.0.1'", "keeps out 127.0.0.1"),
        ("listen = 1\n[defaults]\nhosts = 'a'", "cannot be in"),
        ("listen = 1\n[routes]\nfile = 'a'", "no \"format\""),
        ("listen = 1\n[routes]\nformat = 'caddy'", "no \"file\""),
        (
            "listen = 1\n[routes]\nformat = 'caddy'\nfile = 'zso.toml'",
            "this very file",
        ),
        (
            "hosts = 'a'\nlisten = 80\n[routes]\nformat = 'nginx'\nfile = 'a'\nport = 80",
            "web server's port",
        ),
        (
            "listen = 1\nready = { log = 'a', host = 'a' }",
            "needs http",
        ),
        (
            "listen = 1\nhealth = { http = '/', host = \"a\\r\\nB: c\" }",
            "not a host name",
        ),
    ] {
        project.configure(format!("{WIKI}[apps.web]\ncommand = 'true'\n{keys}"));
        let refusal = project.zso("check").exits(2);
        refusal.complains(&["zso.toml:", cause]);
    }
    project.configure(WIKI);
    project.zso("check").succeeds().complains(&["no [routes]"]);
}

#[test]
fn a_probe_names_its_own_host_or_else_the_apps_first() {
    for (keys, host) in [
        ("ready.http = '/'", "localhost"),
        ("ready.http = '/'\nhosts = ['*.a', 'b.a', 'c.a']", "b.a"),
        ("ready = { http = '/', host = 'd:81' }\nhosts = 'a'", "d:81"),
    ] {
        let (project, web) = declare(&format!("test-server --only-host {host}"), keys);
        project.start();
        project.zso("wake web").succeeds();
        assert_eq!(web.send("/").reply().status == 200, host == "localhost");
    }
}

#[test]
fn the_error_of_a_probe_that_never_passes_shows_its_status() {
    let command = "test-server --only-host wiki";
    let (project, web) = declare(command, "ready.http = '/'\nstartTimeout = 2");
    project.start();
    let failure = project.zso("wake web").exits(1);
    failure.complains(&["400 Bad Request", "ready.host"]);

    let health = "health = { http = '/health', interval = 0.1, lease = 2";
    project.declare(command, &web, &format!("{health} }}"));
    project.zso("reload").succeeds();
    project.zso("restart web").succeeds();
    project.zso("wake web").succeeds();
    project.wait_for_log("web", &["400 Bad Request", "health.host"]);

    project.declare(command, &web, &format!("{health}, host = 'wiki' }}"));
    project.zso("reload").succeeds();
    project.zso("restart web").succeeds();
    project.zso("wake web").succeeds();
    project.wait_for_event("check");
}
