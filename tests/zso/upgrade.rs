//! `zso upgrade`: the installed program takes over, with the same pid and the same sockets.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;

use nix::sys::signal::Signal;

use crate::hibernation::check;
use crate::rig::{Load, Project, Running, declare, holds_for, processes, wait_until};

/// Where the supervisor's program is installed. The commands use the project's own copy.
const INSTALLED: &str = "./zso";
const LINK: &str = "ln -s ../bin/zso new";
const COPY: &str = "cp ../bin/zso new";

/// `make` is a line of shell that makes the file `new`.
#[track_caller]
fn install(project: &Project, make: &str) {
    let script = format!("{make} && mv new {INSTALLED}");
    project.shell(&script).succeeds();
}

#[track_caller]
fn install_script(project: &Project, script: &str) {
    project.write("script", format!("#!/bin/sh\n{script}\n"));
    install(project, "install script new");
}

#[track_caller]
fn start(project: &Project, arguments: &str) -> u32 {
    install(project, LINK);
    let line = format!("ulimit -Sn 777; {INSTALLED} start {arguments}");
    project.shell(&line).succeeds();
    project.supervisor()
}

fn program_of(pid: u32) -> PathBuf {
    fs::read_link(format!("/proc/{pid}/exe")).unwrap()
}

#[test]
fn the_installed_program_takes_over_and_status_says_when_that_is_due() {
    let (project, web) = declare("test-server", "");
    let pid = start(&project, "");
    let old = web.get("/").facts();
    assert!(project.snapshot()["replacedProgram"].is_null());
    install(&project, COPY);
    let status = project.zso("status").succeeds();
    status.complains(&["project/zso has been replaced", "zso upgrade"]);

    let upgrade = project.zso("upgrade").succeeds();
    upgrade.says(&[&format!("upgraded zso (pid {pid})")]);
    assert_eq!(program_of(pid), project.dir().join("zso"));
    assert!(project.snapshot()["replacedProgram"].is_null());
    assert_eq!(project.events("SIGTERM"), [old.pid]);
    project.assert_only_the_supervisor_runs();

    // Apps get what they got before, and nothing of the handover.
    let new = web.get("/").facts();
    assert!(new.env.keys().eq(old.env.keys()), "{:?}", new.env);
    assert!(processes::read(new.pid, "limits").contains(" 777 "));
    project.zso("reload").succeeds();
    project.stop();
    assert!(web.refuses());
}

#[test]
fn no_client_is_lost_in_a_flood_on_any_kind_of_socket() {
    let project = Project::new();
    let [tcp, slow, each, udp, admin] = [(); 5].map(|()| project.address());
    let unix = project.unix_address("web.sock");
    project.configure(format!(
        "admin.listen = '{admin}'
         [apps]
         tcp = {{ command = 'test-server', listen = '{tcp}' }}
         slow = {{ command = 'test-server', listen = '{slow}', ready.http = '/' }}
         unix = {{ command = 'test-server --inherit', listen = '{unix}' }}
         udp = {{ command = 'test-server --udp', listen = 'udp:{udp}' }}
         each = {{ command = 'test-server --one-client', listen = '{each}', handoff = 'connection' }}
         chosen = {{ command = 'test-server', hosts = 'a.example' }}"
    ));
    let pid = start(&project, "");
    let chosen = project.app("chosen").address(0);
    let mut floods =
        Vec::from([&tcp, &slow, &unix, &each, &chosen].map(|it| Load::steady(2).against(it)));
    floods.push(Load::steady(2).of(move || Ok(udp.udp().ask("hello").to_string())));
    floods.push(Load::steady(2).of(move || Ok(admin.try_get("/health")?.status.to_string())));
    let mut descriptors = Vec::new();
    for _ in 0..5 {
        floods.iter().for_each(|flood| flood.let_pass(20));
        project.zso("upgrade").succeeds();
    }
    for flood in floods {
        flood.let_pass(20);
        flood.stop();
    }
    for _ in 0..2 {
        project.zso("upgrade").succeeds();
        let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
        let links = links.filter_map(|it| fs::read_link(it.ok()?.path()).ok());
        let kept =
            links.filter(|it| it.ends_with("lock") || it.to_string_lossy().contains("memfd"));
        descriptors.push(kept.count());
    }
    assert_eq!((project.supervisor(), descriptors), (pid, vec![1, 1]));
    assert_eq!(project.app("chosen").address(0), chosen);
    project.stop();
    assert!(!project.dir().join("web.sock").exists());
}

#[test]
fn a_request_in_flight_is_answered_and_new_clients_wait_for_the_new_program() {
    for (project, web) in Project::of_each_transport() {
        project.declare("test-server --inherit", &web, "");
        start(&project, "");
        let request = project.request_in_flight(&web);
        let upgrades = [(); 2].map(|()| project.spawn("zso upgrade"));
        upgrades[0].wait_for_output("waiting for 1 open connection");
        let late = web.send("/");
        project.open_gate();
        request.reply().served();
        late.reply().served();
        for upgrade in upgrades {
            upgrade.wait().succeeds();
        }
    }
}

#[test]
fn nothing_changes_if_the_new_program_does_not_accept_the_file() {
    let (project, web) = declare("test-server", "");
    let pid = start(&project, "");
    let app = web.get("/").pid();
    let refuses = |code, cause| {
        let refusal = project.zso("upgrade").exits(code);
        refusal.complains(&["nothing has changed", cause]);
        assert_eq!((project.supervisor(), web.get("/").pid()), (pid, app));
    };
    project.declare("test-server", &web, "idleTimout = 1");
    refuses(2, "idleTimout");
    project.declare("no-such-server", &web, "");
    refuses(2, "no-such-server");
    let taken = project.address();
    let _stranger = TcpListener::bind(taken.to_string()).unwrap();
    project.declare("test-server", &taken, "");
    refuses(1, "in use");
    project.declare("test-server", &web, &format!("[admin]\nlisten = '{taken}'"));
    refuses(1, "in use");

    project.declare("test-server", &web, "");
    install_script(&project, "echo cannot load libc >&2; exit 127");
    refuses(1, "cannot load libc");
    install_script(&project, "exit 0");
    refuses(1, "not a version of zso");
    fs::remove_file(project.dir().join(INSTALLED)).unwrap();
    refuses(1, "no such file");
}

#[test]
fn the_new_program_serves_the_edited_file_and_leaves_a_stopped_app_stopped() {
    let project = Project::new();
    let [kept, stopped, added] = [(); 3].map(|()| project.address());
    let removed = project.unix_address("old.sock");
    let configure = |name: &str, address: &dyn ToString| {
        project.configure(format!(
            "[apps]
             kept = {{ command = 'test-server', listen = '{kept}', keepAwake = true }}
             stopped = {{ command = 'test-server', listen = '{stopped}', keepAwake = true }}
             {name} = {{ command = 'test-server', listen = '{}' }}",
            address.to_string()
        ))
    };
    configure("removed", &removed);
    start(&project, "");
    project.zso("stop stopped").succeeds();
    configure("added", &added);
    project.zso("upgrade").succeeds();
    project.wait_for_state("kept", "running");
    added.get("/");
    assert!(!project.dir().join("old.sock").exists());
    stopped.send("/").reply().assert_fallback();
    assert_eq!(project.app("stopped").starts, 0);
}

#[test]
fn the_sockets_stay_open_if_the_program_or_the_file_goes_bad_after_the_check() {
    let (project, web) = declare("test-server", "");
    let pid = start(&project, "");
    let upgrade_during = |mishap: &dyn Fn()| {
        let request = project.request_in_flight(&web);
        let upgrade = project.spawn("zso upgrade");
        upgrade.wait_for_output("upgrading to");
        mishap();
        project.open_gate();
        request.reply().served();
        project.close_gate();
        upgrade.wait().exits(1)
    };
    let failure = upgrade_during(&|| install_script(&project, "exit 1"));
    failure.complains(&["still runs its old program"]);
    assert!(project.snapshot()["replacedProgram"].is_string());

    install(&project, LINK);
    let failure = upgrade_during(&|| project.configure("[apps"));
    failure.complains(&["zso reload", "invalid TOML"]);
    let client = web.send("/");
    project.zso("reload").exits(2);
    let taken = project.address();
    let _stranger = TcpListener::bind(taken.to_string()).unwrap();
    let clashing = format!("[apps.other]\ncommand = 'true'\nlisten = '{taken}'");
    project.declare("test-server", &web, &clashing);
    project.zso("reload").exits(1).complains(&["in use"]);
    holds_for(0.2, "the client waits", || client.is_silent());
    project.declare("test-server", &web, "");
    project.zso("reload").succeeds();
    client.reply().served();
    assert_eq!(project.supervisor(), pid);
    assert!(project.snapshot()["upgradeError"].is_null());
}

#[test]
fn a_stop_ends_an_upgrade_at_any_stage() {
    let (project, web) = declare("test-server", "");
    start(&project, "");
    install_script(&project, "touch $TEST_ROOT/checking; sleep 100");
    let upgrade = project.spawn("zso upgrade");
    wait_until("the check", || project.root().join("checking").exists());
    web.get("/");
    project.zso("stop").succeeds();
    upgrade.wait().exits(1).complains(&["zso is stopping"]);
    project.assert_no_process();

    let pid = start(&project, "");
    let request = project.request_in_flight(&web);
    let upgrade = project.spawn("zso upgrade");
    upgrade.wait_for_output("waiting for");
    let queued = web.send("/");
    let stop = project.spawn("zso stop");
    stop.wait_for_output("waiting for");
    project.open_gate();
    request.reply().served();
    queued.reply().served();
    stop.wait().succeeds();
    upgrade.wait().exits(1).complains(&["has stopped instead"]);
    assert!(!processes::is_alive(pid) && web.refuses());

    // The new program is slow to start, and has neither a handler nor a control socket yet.
    for is_signal in [false, true] {
        let pid = start(&project, "");
        let script =
            "[ $1 = check ] || { touch $TEST_ROOT/slow; until [ -e $TEST_ROOT/go ]; do :; done; }";
        project.shell("rm -f ../slow ../go").succeeds();
        project.write(
            "script",
            format!("#!/bin/bash\n{script}\nexec zso \"$@\"\n"),
        );
        install(&project, "install script new");
        let upgrade = project.spawn("zso upgrade");
        wait_until("the exec", || project.root().join("slow").exists());
        let queued = web.send("/");
        let stop = (!is_signal).then(|| project.spawn("zso stop"));
        if is_signal {
            processes::signal(pid, Signal::SIGHUP);
            processes::signal(pid, Signal::SIGTERM);
        }
        project.open("go");
        queued.reply().served();
        stop.map(|stop| stop.wait().succeeds());
        upgrade.wait();
        wait_until("the stop", || project.processes().is_empty());
    }
}

#[test]
fn zso_run_with_no_file_keeps_its_flags_its_port_and_its_terminal() {
    let project = Project::new();
    install(&project, LINK);
    let flags = "--listen 0 --max-requests 9 -- test-server --instance 'a b'";
    let line = format!("exec {INSTALLED} run {flags}");
    let supervisor = Running::spawn(project.command("sh -c").arg(line));
    project.wait_for_supervisor();
    let web = project.app("project").address(0);
    let old = web.get("/").facts();
    install(&project, COPY);
    project.zso("upgrade").succeeds();
    assert_eq!(program_of(supervisor.pid()), project.dir().join("zso"));
    let new = web.get("/say/again").facts();
    assert_eq!((new.args, new.dir), (old.args, old.dir));
    assert_eq!(new.env["ZSO_MAX_REQUESTS"], "9");
    supervisor.wait_for_output("project | out again");
    supervisor.signal(Signal::SIGINT);
    supervisor.wait().succeeds();
    project.assert_no_process();

    // In the background it has left the folder.
    start(&project, flags);
    project.zso("upgrade").succeeds();
    let web = project.app("project").address(0);
    assert_eq!(web.get("/").facts().dir, project.dir());
}

#[test]
fn a_request_of_the_web_server_still_wakes_a_site_while_the_apps_stop() {
    let project = Project::new();
    let front = project.address();
    project.configure(format!(
        "routes = {{ format = 'caddy', file = 'sites', port = {} }}
         [apps]
         front = {{ command = 'test-server', listen = '{front}' }}
         site = {{ command = 'test-server', hosts = 'a.example' }}",
        front.port()
    ));
    start(&project, "");
    let site = project.app("site").address(0);
    let request = project.request_held(&front, &format!("/hold?ask={site}"));
    let upgrade = project.spawn("zso upgrade");
    upgrade.wait_for_output("waiting for");
    project.open_gate();
    request.reply().served();
    upgrade.wait().succeeds();
    project.assert_only_the_supervisor_runs();
}

#[test]
fn a_hibernated_app_gets_its_memory_back_to_stop_in_good_order() {
    let (project, web) = declare("test-server --memory 8", "");
    start(&project, "");
    for _ in 0..2 {
        let (app, _) = check(&web);
        project.zso("hibernate web").succeeds();
        project.zso("upgrade").succeeds();
        assert_eq!(project.events("whole").last(), Some(&app));
        project.assert_only_the_supervisor_runs();
    }
}

#[test]
fn allow_from_holds_through_an_upgrade() {
    let (project, web) = declare("test-server", "allowFrom = '127.0.0.1'");
    start(&project, "");
    for _ in 0..2 {
        web.get("/");
        project.zso("upgrade").succeeds();
        (0..8).for_each(|_| web.assert_turns_away("127.0.0.2"));
    }
    web.get("/");
}
