//! Apps that share an `exclusive` name take turns.

use crate::rig::{Load, Project, holds_for, serve_all, wait_until};

const GPU: &str = "exclusive = 'gpu'";

#[track_caller]
fn assert_never_two_at_once(project: &Project) {
    let mut running = None;
    for (pid, event) in project.journal() {
        match &*event {
            "start" => assert_eq!(running.replace(pid), None, "{pid} started too early"),
            "exit" => running = None,
            _ => {}
        }
    }
}

#[test]
fn the_holder_finishes_its_clients_and_exits_before_the_next_starts() {
    let apps = [
        ("llama", GPU),
        ("whisper", GPU),
        ("other", "exclusive = 'tape'"),
    ];
    let (project, [llama, whisper, other]) = serve_all("", apps);
    let held = project.request_in_flight(&llama);
    let waiting = whisper.send("/");
    let why = "waiting for gpu, held by llama";
    project.wait_for_log("whisper", &[why]);
    project.zso("status").says(&[&format!("whisper: {why}")]);
    project.zso("status whisper").says(&["gpu, held by llama"]);

    project.open_gate();
    held.reply().served();
    waiting.reply().served();
    project.wait_for_log("llama", &["stopped to pass gpu on to whisper"]);
    assert_never_two_at_once(&project);
    other.get("/");
    assert_eq!(project.app("whisper").state, "running");
}

#[test]
fn under_constant_load_all_get_turns_and_no_client_is_lost() {
    let low = format!("{GPU}\npriority = 'low'");
    let (project, apps) = serve_all("", [("a", GPU), ("b", GPU), ("c", &low)]);
    let floods = apps.map(|app| Load::steady(4).against(&app));
    wait_until("three turns each", || {
        project.apps().iter().all(|app| app.starts > 3)
    });
    for flood in floods {
        assert!(flood.stop().served.len() >= 3);
    }
    assert_never_two_at_once(&project);
    assert!(project.apps().iter().all(|app| app.last_error.is_none()));
}

#[test]
fn an_idle_keep_alive_connection_does_not_hold_the_turn() {
    let top = "[defaults]\ndrainQuiet = 0.3";
    let (_project, [llama, whisper]) = serve_all(top, [("llama", GPU), ("whisper", GPU)]);
    let mut browser = llama.connect();
    browser.get_and_keep_alive("/");
    whisper.get("/");
}

#[test]
fn a_broken_holder_passes_the_turn_on() {
    let broken = format!("{GPU}\ncommand = 'false'");
    let (_project, [bad, good]) = serve_all("", [("bad", &broken), ("good", GPU)]);
    let (first, second) = (bad.send("/"), good.send("/"));
    second.reply().served();
    first.reply().assert_fallback();
}

#[test]
fn a_keep_awake_app_gives_way_and_does_not_take_the_turn_back_without_a_client() {
    let kept = format!("{GPU}\nkeepAwake = true");
    let brief = format!("{GPU}\nidleTimeout = 0.5");
    let (project, [_, guest]) = serve_all("", [("kept", &kept), ("guest", &brief)]);
    project.wait_for_state("kept", "running");
    guest.get("/");
    project.wait_for_app("kept", |app| app.state == "running" && app.starts == 2);
    assert_eq!(project.app("guest").last_stop.as_deref(), Some("idle"));
    assert_never_two_at_once(&project);
}

#[test]
fn turns_pass_under_load_with_ready_and_with_a_proxy() {
    let ports = Project::new();
    let upstream = ports.address();
    let proxy = format!(
        "handoff = 'proxy'\nupstream = '{upstream}'\ncommand = 'test-server --bind {upstream}'"
    );
    for keys in ["ready = { http = '/' }", &proxy] {
        let keys = format!("{GPU}\n{keys}");
        let (project, apps) = serve_all("", [("a", &keys), ("b", &keys)]);
        let floods = apps.map(|app| Load::steady(4).against(&app));
        wait_until("two turns each", || {
            project.apps().iter().all(|app| app.starts > 2)
        });
        for flood in floods {
            flood.stop();
        }
        assert_never_two_at_once(&project);
    }
}

#[test]
fn a_holder_keeps_its_turn_while_it_has_work_of_its_own() {
    let apps = [
        ("llama", "busy = 'test -e job'"),
        ("hasty", "startTimeout = 2"),
        ("whisper", ""),
    ];
    let (project, [llama, hasty, whisper]) = serve_all(&format!("[defaults]\n{GPU}"), apps);
    let job = project.write("job", "");
    let pid = llama.get("/").pid();
    project.wait_for_state("llama", "running");
    hasty.send("/").reply().assert_fallback();
    assert_eq!(llama.get("/").pid(), pid);
    std::fs::remove_file(job).unwrap();
    whisper.get("/");
    assert_never_two_at_once(&project);
}

#[test]
fn a_turn_cuts_no_work_and_those_who_wait_get_the_fallback_at_their_start_timeout() {
    for target in ["/hold", "/?pause=gate"] {
        let apps = [
            ("llama", "drainTimeout = 0.2"),
            ("hasty", "startTimeout = 1"),
            ("whisper", ""),
        ];
        let (project, [llama, hasty, whisper]) = serve_all(&format!("[defaults]\n{GPU}"), apps);
        let request = project.request_held(&llama, target);
        hasty.send("/").reply().assert_fallback();
        let patient = whisper.send("/");
        holds_for(0.5, "the turn waits", || patient.is_silent());
        assert_eq!(project.events("SIGTERM"), [0; 0]);

        project.open_gate();
        request.reply().served();
        patient.reply().served();
        assert_eq!(project.app("llama").last_error, None);
        assert_never_two_at_once(&project);
    }
}
