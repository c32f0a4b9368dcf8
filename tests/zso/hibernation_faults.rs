//! Hibernation never corrupts an app, whatever goes wrong at whichever step. The server checks
//! every page of its three processes for each client, and records `corrupt` if one is wrong.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::hibernation::check;
use crate::rig::{Address, Project, declare, processes, serve, wait_until};

const SERVER: &str = "test-server --memory 16";

fn is_traced(pid: u32) -> bool {
    !processes::read(pid, "status").contains("TracerPid:\t0\n")
}

/// Polls far more often than `wait_until`, since a step may take a millisecond.
#[track_caller]
fn watch_for(what: &str, condition: impl Fn() -> bool) {
    wait_until(what, || {
        (0..500).any(|_| {
            thread::sleep(Duration::from_micros(200));
            condition()
        })
    });
}

#[derive(Debug, Clone, Copy)]
enum Step {
    Saving,
    Releasing,
    Hibernated,
    Restoring,
}

const STEPS: [Step; 4] = [
    Step::Saving,
    Step::Releasing,
    Step::Hibernated,
    Step::Restoring,
];

impl Step {
    /// Does `fault` when the server `pid`, which is about to hibernate, has come to this step.
    /// Then returns what a client gets.
    fn inject(
        self,
        project: &Project,
        web: &Address,
        pid: u32,
        fault: impl FnOnce(),
    ) -> Option<String> {
        match self {
            Step::Saving => watch_for("the save", || is_traced(pid)),
            Step::Releasing => watch_for("a release", || processes::own_memory_kb(pid) < 4 << 10),
            Step::Hibernated | Step::Restoring => drop(project.wait_for_state("web", "hibernated")),
        }
        let early = matches!(self, Step::Restoring).then(|| web.send("/"));
        thread::sleep(Duration::from_micros(fastrand::u64(..3000)));
        fault();
        let reply = early.map_or_else(|| web.try_get("/"), |it| it.try_reply());
        Some(reply.ok()?.body)
    }
}

/// The server's own processes, but for the forks that come and go.
fn family(pid: u32) -> Vec<u32> {
    let workers = processes::read(pid, &format!("task/{pid}/children"));
    let workers = workers.split_whitespace().map(|it| it.parse().unwrap());
    [pid].into_iter().chain(workers).collect()
}

/// `ZSO_CYCLES` sets how many there are.
#[test]
fn memory_stays_whole_through_wakes_and_stray_conts_at_any_moment() {
    let cycles = std::env::var("ZSO_CYCLES").map_or(200, |it| it.parse().unwrap());
    let (project, web) = serve("test-server --memory 4", "hibernateAfter = 0.001");
    let (pid, _) = check(&web);
    let family = family(pid);
    for cycle in 0..cycles {
        let step = match cycle % 8 {
            0 => Step::Hibernated,
            1 => Step::Restoring,
            2 | 3 => Step::Saving,
            _ => Step::Releasing,
        };
        let mut others = Vec::new();
        let reply = step.inject(&project, &web, pid, || {
            let continued = family.iter().filter(|_| fastrand::bool());
            continued.for_each(|&pid| processes::signal(pid, Signal::SIGCONT));
            others.extend((0..fastrand::u8(..3)).map(|_| web.send("/")));
        });
        let others = others.into_iter().map(|it| it.reply().body);
        for reply in others.chain([reply.expect("a client was lost")]) {
            let is_whole = reply.starts_with(&format!("{pid} ")) && reply.ends_with(" 2");
            assert!(is_whole, "cycle {cycle}, {step:?}: {reply}");
        }
    }
    assert_eq!(project.wait_for_state("web", "hibernated").last_error, None);
    assert_eq!(project.events("corrupt"), [0; 0]);
}

#[test]
fn a_worker_that_is_killed_at_any_step_leaves_the_others_whole() {
    let (project, web) = serve(SERVER, "hibernateAfter = 0.2");
    for step in STEPS {
        let (pid, _) = check(&web);
        let worker = family(pid)[1];
        let kill = || processes::signal(worker, Signal::SIGKILL);
        step.inject(&project, &web, pid, kill)
            .expect("a client was lost");
        assert_eq!(check(&web), (pid, 1), "{step:?}");
        project.wait_for_state("web", "hibernated");
        assert_eq!(check(&web), (pid, 1), "{step:?}");
        project.zso("sleep web").succeeds();
    }
    assert_eq!(project.events("corrupt"), [0; 0]);
}

#[test]
fn an_instance_whose_first_process_is_killed_at_any_step_is_replaced() {
    let (project, web) = serve(SERVER, "hibernateAfter = 0.2\nbreaker.failures = 100");
    for step in STEPS {
        let (pid, _) = check(&web);
        let all = family(pid);
        // It may have accepted the client of the last step, which then dies with it.
        step.inject(&project, &web, pid, || {
            processes::signal(pid, Signal::SIGKILL)
        });
        wait_until("its end", || !all.iter().any(|&it| processes::is_alive(it)));
        assert_ne!(check(&web).0, pid);
    }
    assert_eq!(project.events("corrupt"), [0; 0]);
}

#[test]
fn when_zso_is_killed_no_process_runs_without_its_memory_and_no_file_is_left() {
    for step in STEPS {
        let (project, web) = serve(SERVER, "hibernateAfter = 0.2");
        let supervisor = project.supervisor();
        let (pid, _) = check(&web);
        let all = family(pid);
        step.inject(&project, &web, pid, || {
            processes::signal(supervisor, Signal::SIGKILL);
            wait_until("its end", || !processes::is_alive(supervisor));
            if let Step::Hibernated = step {
                wait_until("their end", || {
                    !all.iter().any(|&it| processes::is_alive(it))
                });
            }
            all.iter()
                .for_each(|&it| processes::signal(it, Signal::SIGCONT));
            wait_until("whatever is left to serve", || {
                web.try_get("/").is_ok() || web.refuses()
            });
        });
        project.stop();
        assert_eq!(project.events("corrupt"), [0; 0], "{step:?}");
        let size = |file: &PathBuf| file.metadata().unwrap().len();
        assert!(project.state_files().iter().map(size).sum::<u64>() < 1 << 20);
    }
}

/// The file with the memory, as /proc has it.
fn image(project: &Project) -> Option<PathBuf> {
    let files = fs::read_dir(format!("/proc/{}/fd", project.supervisor())).unwrap();
    let is_image = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|it| it.is_file() && it.nlink() == 0)
    };
    files.flatten().map(|it| it.path()).find(is_image)
}

#[test]
fn the_file_has_no_name_and_no_permissions_and_goes_with_the_wake() {
    let (project, web) = serve(SERVER, "");
    check(&web);
    project.zso("hibernate web").succeeds();
    let file = image(&project).unwrap().metadata().unwrap();
    assert_eq!((file.mode() & 0o777, file.len() > 15 << 20), (0, true));
    check(&web);
    wait_until("the file to go", || image(&project).is_none());
}

#[test]
fn a_short_read_kills_it_and_a_new_instance_serves_the_waiting_client() {
    let (project, web) = serve(SERVER, "");
    for lost in [1, 8 << 20] {
        let (pid, _) = check(&web);
        project.zso("hibernate web").succeeds();
        let path = image(&project).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        let file = File::options().write(true).open(path).unwrap();
        file.set_len(file.metadata().unwrap().len() - lost).unwrap();
        drop(file);
        assert_ne!(check(&web).0, pid);
        project.wait_for_log("web", &["crashed", "cannot read its memory back"]);
    }
    assert_eq!(project.events("corrupt"), [0; 0]);
}

#[track_caller]
fn assert_only_freezes(project: &Project, web: &Address, cause: &str) {
    let (pid, _) = check(web);
    let refusal = project.zso("hibernate web").exits(1);
    refusal.complains(&["cannot hibernate", cause]);
    let app = project.app("web");
    assert_eq!((&*app.state, app.hibernated_bytes), ("frozen", 0));
    assert!(app.last_error.unwrap().contains(cause));
    assert_eq!(check(web), (pid, 2));
}

#[test]
fn a_full_disk_or_a_forbidden_call_leaves_it_frozen_and_whole() {
    for (call, errno, cause) in [
        (libc::SYS_fdatasync, Errno::ENOSPC, "No space left"),
        (libc::SYS_fdatasync, Errno::EIO, "cannot write its memory"),
        (libc::SYS_ptrace, Errno::EPERM, "ptrace is not permitted"),
        (
            libc::SYS_process_vm_readv,
            Errno::EPERM,
            "cannot read the memory",
        ),
        (
            libc::SYS_process_vm_writev,
            Errno::EPERM,
            "could not put its memory back",
        ),
    ] {
        let (project, web) = declare(SERVER, "");
        project.start_refusing("zso start", call, None, errno);
        assert_only_freezes(&project, &web, cause);
    }
}

#[test]
fn a_write_that_fails_half_way_leaves_it_frozen_and_whole() {
    let (project, web) = declare(SERVER, "");
    project.shell("ulimit -f 8192; zso start").succeeds();
    assert_only_freezes(&project, &web, "File too large");
}

#[test]
fn memory_that_the_kernel_may_write_to_stays() {
    let has_rings = io_uring::IoUring::new(1).is_ok();
    let hazards = [
        ("aio", "Linux AIO"),
        ("seccomp", "seccomp filter"),
        ("ring-read", "io_uring"),
        ("ring-buffer", "pinned"),
    ];
    for (hazard, cause) in hazards.into_iter().take(if has_rings { 4 } else { 2 }) {
        let (project, web) = serve(&format!("{SERVER} --hazard {hazard}"), "");
        assert_only_freezes(&project, &web, cause);
    }
}

#[test]
fn a_debugger_keeps_it_in_memory_and_cannot_attach_to_it_on_disk() {
    let (project, web) = declare(SERVER, "");
    // Under Yama only an ancestor may attach.
    let _supervisor = project.run("");
    let (pid, _) = check(&web);
    let worker = Pid::from_raw(family(pid)[2] as i32);
    let attach = || ptrace::seize(worker, ptrace::Options::empty());
    thread::scope(|scope| {
        let command = project.command("zso hibernate web");
        // The thread's end detaches it.
        scope.spawn(|| {
            attach().unwrap();
            let refusal = crate::rig::Running::spawn(&mut { command }).wait();
            refusal.exits(1).complains(&["it is traced by pid"]);
        });
    });
    assert_eq!(check(&web), (pid, 2));
    project.zso("hibernate web").succeeds();
    assert_eq!(attach(), Err(Errno::EPERM));
    assert_eq!(check(&web), (pid, 2));
    project.stop();
}

#[test]
fn check_and_start_say_that_a_state_folder_in_memory_frees_nothing() {
    let (project, web) = declare(SERVER, "hibernateAfter = 600");
    project.zso("check").succeeds();
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    std::os::unix::fs::chown(&folder, Some(project.uid()), None).unwrap();
    let _ = fs::remove_dir_all(project.state_dir());
    std::os::unix::fs::symlink(&folder, project.state_dir()).unwrap();
    let complaint = ["\"web\": cannot hibernate", "tmpfs"];
    project.zso("check").exits(2).complains(&complaint);
    project.zso("start").succeeds().complains(&complaint);
    assert_only_freezes(&project, &web, "tmpfs");
    project.stop();
}

#[test]
fn start_says_that_tracing_is_forbidden_and_the_app_only_freezes() {
    let (project, web) = declare(SERVER, "hibernateAfter = 0.1");
    let line = "sh -c 'zso start 2> said'";
    project.start_refusing(line, libc::SYS_ptrace, None, Errno::EPERM);
    let said = fs::read_to_string(project.dir().join("said")).unwrap();
    assert!(said.contains("ptrace is not permitted"), "{said}");
    let (pid, _) = check(&web);
    let app = project.wait_for_app("web", |app| app.last_error.is_some());
    assert_eq!(app.state, "frozen");
    assert_eq!(check(&web), (pid, 2));
}
