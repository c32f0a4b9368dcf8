//! Older and stricter kernels, and apps that zso may not look into: what can work does, and what
//! cannot names the way out.

use nix::errno::Errno;
use nix::sys::signal::Signal;

use crate::rig::{Address, Project, assert_mentions, declare};
use crate::udp::assert_a_transfer_keeps_it_awake;

const FAILS_AT_ONCE: &str = "breaker.failures = 1";

#[track_caller]
fn assert_fails_and_names_the_handoffs(project: &Project, address: &Address, cause: &str) {
    address.send("/").reply().assert_fallback();
    let error = project.app("web").last_error.unwrap();
    assert_mentions(&error, &[cause, "handoff = \"fds\"", "handoff = \"proxy\""]);
}

#[test]
fn a_bind_is_adopted_on_a_kernel_with_no_killable_wait() {
    for (project, web) in Project::of_each_transport() {
        project.declare(&format!("test-server --unlink --bind {web}"), &web, "");
        let flag = Some(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV);
        project.start_refusing("zso start", libc::SYS_seccomp, flag, Errno::EINVAL);
        let first = web.get("/").facts();
        assert_eq!(first.source, format!("bind {web}"));
        project.zso("restart web").succeeds();
        assert_ne!(web.get("/").pid(), first.pid);
    }
}

#[test]
fn where_no_filter_can_be_loaded_descriptor_3_still_serves() {
    let (project, web) = declare("test-server --inherit", "");
    project.start_refusing("zso start", libc::SYS_seccomp, None, Errno::ENOSYS);
    assert_eq!(web.get("/").facts().source, "descriptor 3");
}

#[test]
fn where_no_filter_can_be_loaded_a_command_that_is_told_its_address_gets_descriptor_3_after_all() {
    let (project, web) = declare("test-server --inherit --bind 127.0.0.1:$PORT", "");
    project.start_refusing("zso start", libc::SYS_seccomp, None, Errno::ENOSYS);
    for starts in [2, 3] {
        assert_eq!(web.get("/").facts().source, "descriptor 3");
        assert_eq!(project.app("web").starts, starts);
        project.zso("sleep web").succeeds();
    }
}

#[test]
fn a_bind_is_adopted_where_process_vm_readv_is_refused() {
    let (project, web) = declare("test-server", "");
    project.start_refusing("zso start", libc::SYS_process_vm_readv, None, Errno::EPERM);
    assert_eq!(web.get("/").facts().source, format!("bind {web}"));
}

#[test]
fn an_epoll_gets_the_listener_where_unshare_is_refused() {
    let (project, web) = declare("test-server --epoll-first", "");
    project.start_refusing("zso start", libc::SYS_unshare, None, Errno::EPERM);
    assert_eq!(web.get("/").facts().source, format!("bind {web}"));
}

#[test]
fn without_pidfd_getfd_a_bind_is_adopted_and_a_drain_waits_for_its_request() {
    for (project, web) in Project::of_each_transport() {
        project.declare(&format!("test-server --bind {web}"), &web, "");
        project.start_refusing("zso start", libc::SYS_pidfd_getfd, None, Errno::EPERM);
        project.drain_a_request(&web, "sleep web", 0.3);
        assert_eq!(project.app("web").last_error, None);
    }
}

#[test]
fn without_pidfd_getfd_a_udp_transfer_keeps_the_app_awake() {
    let project = Project::new();
    let web = project.address();
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server --udp'\nlisten = 'udp:{web}'\nidleTimeout = 0.3"
    ));
    project.start_refusing("zso start", libc::SYS_pidfd_getfd, None, Errno::EPERM);
    assert_a_transfer_keeps_it_awake(&project, &web);
}

#[test]
fn without_pidfd_getfd_an_app_whose_epoll_misses_the_listener_is_told_why() {
    let keys = format!("{FAILS_AT_ONCE}\nstartTimeout = 3");
    // The epoll never speaks once the socket that was added to it has closed.
    let (project, web) = declare("test-server --epoll-first", &keys);
    project.start_refusing("zso start", libc::SYS_pidfd_getfd, None, Errno::EPERM);
    assert_fails_and_names_the_handoffs(&project, &web, "ptrace");
}

#[test]
fn under_a_seccomp_listener_descriptor_3_serves_and_a_bind_is_explained() {
    let keys =
        format!("{FAILS_AT_ONCE}\n[apps.three]\ncommand = 'test-server --inherit'\nlisten = 0");
    let (project, web) = declare("test-server", &keys);
    // The listener is that of another zso, whose app starts this one.
    project.write(
        "outer.toml",
        "[apps.outer]\nlisten = 0\nkeepAwake = true\n\
         command = 'env -u NOTIFY_SOCKET zso run & exec test-server'",
    );
    let outer = project.spawn("zso run --config outer.toml");
    project.wait_for_supervisor();

    let three = project.app("three").address(0);
    assert_eq!(three.get("/").facts().source, "descriptor 3");
    assert_fails_and_names_the_handoffs(&project, &web, "under a seccomp listener");
    project.zso("stop").succeeds();
    outer.signal(Signal::SIGTERM);
    outer.wait().succeeds();
}

#[test]
fn an_app_that_is_not_dumpable_serves_descriptor_3_and_has_its_bind_explained() {
    let keys = format!("{FAILS_AT_ONCE}\n[apps.three]\ncommand = './shut --inherit'\nlisten = 0");
    let (project, web) = declare("./shut", &keys);
    // The kernel hides a process whose user may not read its program.
    project
        .shell("install -m 111 ../bin/test-server shut")
        .succeeds();
    project.start();
    assert_fails_and_names_the_handoffs(&project, &web, "not dumpable");

    let reply = project.drain_a_request(&project.app("three").address(0), "sleep three", 0.3);
    assert_eq!(reply.facts().source, "descriptor 3");
    assert_eq!(project.app("three").last_error, None);
}
