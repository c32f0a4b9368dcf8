//! The path of a Unix address stays in place, and an app pays for that only if it has to.

use std::fs;

use nix::sys::signal::Signal;

use crate::rig::{Address, Project, processes, wait_until};

fn serve(switches: &str) -> (Project, Address) {
    let project = Project::new();
    project.write("run/keep", "");
    let web = project.unix_address("run/web.sock");
    project.declare(&format!("test-server --bind {web} {switches}"), &web, "");
    project.start();
    (project, web)
}

#[track_caller]
fn wait_for_path(project: &Project) {
    wait_until("the path", || project.dir().join("run/web.sock").exists());
}

#[test]
fn a_path_that_is_deleted_or_moved_while_its_app_sleeps_comes_back() {
    let (project, web) = serve("");
    let run = project.dir().join("run");
    let mishaps: [&dyn Fn(); 5] = [
        &|| fs::remove_file(run.join("web.sock")).unwrap(),
        &|| fs::rename(run.join("web.sock"), run.join("old.sock")).unwrap(),
        &|| fs::rename(&run, run.with_extension("old")).unwrap(),
        // zso may put the path back while the folder is being emptied.
        &|| wait_until("the deletion", || fs::remove_dir_all(&run).is_ok()),
        &|| fs::remove_file(run.join("web.sock")).unwrap(),
    ];
    for mishap in mishaps {
        mishap();
        project.write("run/keep", "");
        wait_for_path(&project);
        web.get("/");
        project.zso("sleep web").succeeds();
    }
}

#[test]
fn a_reload_fails_while_a_path_cannot_come_back_unless_the_file_gives_it_up() {
    let (project, _web) = serve("");
    wait_until("the deletion", || {
        fs::remove_dir_all(project.dir().join("run")).is_ok()
    });
    let app = project.wait_for_app("web", |app| app.last_error.is_some());
    assert!(app.last_error.unwrap().contains("run/web.sock"));
    let cause = ["run/web.sock", "no such file"];
    project.zso("reload").exits(1).complains(&cause);

    let moved = project.unix_address("web.sock");
    project.declare("test-server --inherit", &moved, "");
    project.zso("reload").succeeds();
    moved.get("/");
}

#[test]
fn an_app_that_leaves_its_path_alone_deletes_other_files_without_zso() {
    let (project, web) = serve("");
    web.get("/");
    project.zso("sleep web").succeeds();
    web.get("/");
    let (zso, file) = (project.supervisor(), project.write("scrap", ""));
    processes::signal(zso, Signal::SIGSTOP);
    wait_until("zso to stop", || {
        processes::read(zso, "stat").contains(") T ")
    });
    let request = web.send("/delete/scrap");
    wait_until("the deletion", || !file.exists());
    processes::signal(zso, Signal::SIGCONT);
    request.reply().served();

    // If it deletes the path after all, that comes back, and the next instance cannot.
    web.get("/delete/run/web.sock");
    wait_for_path(&project);
    for _ in 0..3 {
        project.zso("sleep web").succeeds();
        web.get("/delete/run/web.sock");
        web.get("/");
    }
}

#[test]
fn no_instance_of_an_app_that_deletes_its_path_takes_it_away() {
    let (project, web) = serve("--unlink");
    for _ in 0..3 {
        web.get("/delete/run/web.sock");
        web.get("/");
        project.zso("sleep web").succeeds();
    }
}
