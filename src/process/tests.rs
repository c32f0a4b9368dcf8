//! Moves real processes. Each test runs the test binary again as its app.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use socket2::{SockRef, Socket, Type};

use super::seize::Seized;
use super::{ListenerSwap, Tree, inspect, move_listeners};
use crate::sys::process::reap;
use crate::sys::socket::inode;

const ROLE: &str = "ZSO_TEST_ROLE";
const PATIENCE: Duration = Duration::from_secs(30);
const GROUP: Ipv4Addr = Ipv4Addr::new(239, 9, 9, 9);
const EPOLL_DATA: u64 = 0xfeed_0000_beef;

/// The command that runs the calling test again, as far as its `play` of this role.
fn rerun(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    let test = thread::current().name().unwrap().to_owned();
    // A child searches all of it while its parent waits in `vfork`, where that cannot be stopped.
    let path = "/none:".repeat(200) + &env::var("PATH").unwrap();
    command
        .args(["--exact", &test, "--nocapture", "--test-threads=2"])
        .env("PATH", path)
        .env(ROLE, role);
    command
}

/// Does nothing unless this process has the role. Its listener is its standard input.
fn play(role: &str, body: impl FnOnce(Socket)) {
    if env::var(ROLE).is_ok_and(|ours| ours == role) {
        body(io::stdin().as_fd().try_clone_to_owned().unwrap().into());
        process::exit(0);
    }
}

fn say_ready() {
    println!("ready");
}

fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

/// An interrupted `accept` would panic here.
fn serve(listener: &Socket) {
    loop {
        listener.accept().unwrap().0.send(b"hello").unwrap();
    }
}

fn ready_and_serve(listener: Socket) {
    say_ready();
    serve(&listener);
}

fn serve_from(epoll: &Epoll, listener: &Socket) {
    listener.set_nonblocking(true).unwrap();
    say_ready();
    loop {
        let mut events = [EpollEvent::empty()];
        if epoll.wait(&mut events, PollTimeout::NONE) != Err(Errno::EINTR) {
            assert_eq!(events[0].data(), EPOLL_DATA);
            while let Ok((client, _)) = listener.accept() {
                client.send(b"hello").unwrap();
            }
        }
    }
}

fn epoll_with(listener: &Socket, flags: EpollFlags) -> Epoll {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
    let event = EpollEvent::new(EpollFlags::EPOLLIN | flags, EPOLL_DATA);
    epoll.add(listener, event).unwrap();
    epoll
}

fn tcp() -> OwnedFd {
    TcpListener::bind("127.0.0.1:0").unwrap().into()
}

fn connect(listener: &OwnedFd) -> Socket {
    let address = SockRef::from(listener).local_addr().unwrap();
    let client = Socket::new(address.domain(), Type::STREAM, None).unwrap();
    client.connect(&address).unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client
}

#[track_caller]
fn assert_served(client: Socket) {
    assert_eq!(io::read_to_string(client).unwrap(), "hello");
}

struct TestApp {
    child: Child,
    swap: ListenerSwap,
}

impl TestApp {
    fn start(processes: usize) -> TestApp {
        TestApp::start_on(tcp(), tcp(), processes)
    }

    /// Returns once that many processes are ready.
    fn start_on(old: OwnedFd, new: OwnedFd, processes: usize) -> TestApp {
        let mut command = rerun("app");
        command
            .stdin(old.try_clone().unwrap())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let ready = lines.filter(|line| line.as_ref().unwrap() == "ready");
        assert_eq!(ready.take(processes).count(), processes);
        let swap = ListenerSwap { old, new };
        TestApp { child, swap }
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    fn tree(&self) -> Tree {
        Tree(vec![self.pid()]).with_descendants()
    }

    /// Afterwards `swap.old` is the listener that the app should have.
    fn try_move(&mut self) -> anyhow::Result<()> {
        move_listeners(self.tree(), std::slice::from_ref(&self.swap), false)?;
        std::mem::swap(&mut self.swap.old, &mut self.swap.new);
        Ok(())
    }

    #[track_caller]
    fn assert_moves_to_a_queued_client(&mut self) {
        let client = connect(&self.swap.new);
        self.try_move().unwrap();
        assert_served(client);
    }

    #[track_caller]
    fn assert_refused(&mut self, cause: &str) {
        let before = self.descriptors(&self.swap.old);
        let error = format!("{:#}", self.try_move().unwrap_err());
        assert!(error.contains(cause), "{error}");
        assert_eq!(self.descriptors(&self.swap.old), before);
        assert_eq!(self.descriptors(&self.swap.new), []);
    }

    /// Where the tree has the listener, and with which flags.
    fn descriptors(&self, listener: &OwnedFd) -> Vec<(Pid, i32, i32)> {
        let of = |pid| {
            inspect::descriptors(pid)
                .filter(move |&(fd, _)| {
                    inspect::socket_inode(pid, fd) == Some(inode(listener.as_fd()))
                })
                .map(move |(fd, _)| (pid, fd, inspect::descriptor_flags(pid, fd).unwrap()))
        };
        self.tree().0.into_iter().flat_map(of).collect()
    }
}

impl Drop for TestApp {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.tree().signal(Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

/// It inherits the listener, and has `shared` as its standard error.
fn start_worker(shared: impl Into<Stdio>) -> Child {
    rerun("worker").stderr(shared).spawn().unwrap()
}

#[test]
fn a_blocked_accept_goes_on_with_the_new_listener_under_the_same_numbers_and_flags() {
    play("app", ready_and_serve);
    let mut app = TestApp::start(1);
    let before = app.descriptors(&app.swap.old);
    let count = inspect::descriptors(app.pid()).count();
    assert_eq!(before.len(), 2);
    for _ in 0..3 {
        app.assert_moves_to_a_queued_client();
        assert_eq!(app.descriptors(&app.swap.old), before);
        assert_eq!(inspect::descriptors(app.pid()).count(), count);
    }
}

#[test]
fn every_thread_of_a_unix_server_moves() {
    play("app", |listener| {
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| serve(&listener));
            }
            say_ready();
        });
    });
    let unix = |lane| {
        let name = SocketAddr::from_abstract_name(format!("zso-test-{}-{lane}", process::id()));
        UnixListener::bind_addr(&name.unwrap()).unwrap().into()
    };
    let mut app = TestApp::start_on(unix(0), unix(1), 1);
    app.assert_moves_to_a_queued_client();
    let left_behind = connect(&app.swap.new);
    (0..20).for_each(|_| assert_served(connect(&app.swap.old)));
    app.try_move().unwrap();
    assert_served(left_behind);
}

#[test]
fn a_queued_client_wakes_an_edge_triggered_epoll() {
    play("app", |listener| {
        serve_from(&epoll_with(&listener, EpollFlags::EPOLLET), &listener);
    });
    let mut app = TestApp::start(1);
    (0..3).for_each(|_| app.assert_moves_to_a_queued_client());
}

#[test]
fn workers_move_with_an_epoll_that_they_share_and_a_number_that_is_closed() {
    play("worker", |listener| {
        let epoll = io::stderr().as_fd().try_clone_to_owned().unwrap();
        serve_from(&Epoll(epoll), &listener);
    });
    play("app", |listener| {
        let epoll = epoll_with(&listener, EpollFlags::EPOLLEXCLUSIVE);
        let workers = [(); 3].map(|()| start_worker(epoll.0.try_clone().unwrap()));
        drop(listener);
        nix::unistd::dup2_stdin(File::open("/dev/null").unwrap()).unwrap();
        say_ready();
        workers
            .into_iter()
            .for_each(|mut worker| drop(worker.wait()));
    });
    let mut app = TestApp::start(4);
    let worker = inspect::children(app.pid())[0];
    let entries = || {
        let entries = inspect::socket_registrations(worker, libc::STDERR_FILENO).into_iter();
        entries
            .map(|entry| (entry.inode, entry.fd, entry.event.events))
            .collect::<Vec<_>>()
    };
    let (_, fd, events) = entries()[0];
    for _ in 0..3 {
        app.assert_moves_to_a_queued_client();
        assert_eq!(entries(), [(inode(app.swap.old.as_fd()), fd, events)]);
        assert_eq!(app.descriptors(&app.swap.new), []);
    }
}

#[test]
fn a_udp_server_moves_with_its_options_unless_it_has_connected() {
    play("app", |socket| {
        socket.set_broadcast(true).unwrap();
        (socket.join_multicast_v4(&GROUP, &Ipv4Addr::LOCALHOST)).unwrap();
        socket.set_recv_buffer_size(40_000).unwrap();
        say_ready();
        let socket = UdpSocket::from(socket);
        loop {
            let (_, client) = socket.recv_from(&mut [0]).unwrap();
            socket.connect(client).unwrap();
            socket.send(b"hello").unwrap();
        }
    });
    let [old, new, client] = [(); 3].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.send_to(b"?", new.local_addr().unwrap()).unwrap();
    let mut app = TestApp::start_on(old.into(), new.into(), 1);
    app.try_move().unwrap();
    assert_eq!(client.recv(&mut [0; 9]).unwrap(), 5);
    let moved = SockRef::from(&app.swap.old);
    assert!(moved.broadcast().unwrap());
    (moved.leave_multicast_v4(&GROUP, &Ipv4Addr::LOCALHOST)).unwrap();
    assert_eq!(moved.recv_buffer_size().unwrap(), 80_000);
    app.assert_refused("its UDP socket is connected");
}

#[test]
fn all_bytes_of_a_blocked_writer_arrive() {
    let bytes: Vec<u8> = (0..251).collect::<Vec<u8>>().repeat(100_000);
    play("app", |listener| {
        say_ready();
        TcpStream::from(listener.accept().unwrap().0)
            .write_all(&bytes)
            .unwrap();
    });
    let mut app = TestApp::start(1);
    let (client, mut received) = (connect(&app.swap.old), Vec::new());
    while (&client)
        .take(2_000_000)
        .read_to_end(&mut received)
        .unwrap()
        > 0
    {
        app.try_move().unwrap();
    }
    assert!(received == bytes);
}

#[test]
fn a_stopped_tree_stays_stopped() {
    play("app", ready_and_serve);
    let mut app = TestApp::start(1);
    app.tree().suspend();
    wait_until(|| app.tree().is_suspended());
    let client = connect(&app.swap.new);
    app.try_move().unwrap();
    wait_until(|| inspect::stat(app.pid()).unwrap().state == 'T');
    app.tree().resume();
    assert_served(client);
}

#[test]
fn no_signal_is_lost() {
    play("app", |listener| {
        let caught = Arc::new(AtomicUsize::new(0));
        signal_hook::flag::register_usize(libc::SIGUSR1, caught.clone(), 1).unwrap();
        say_ready();
        loop {
            wait_until(|| caught.swap(0, Ordering::SeqCst) == 1);
            println!("caught");
            assert!(listener.local_addr().is_ok());
        }
    });
    let mut app = TestApp::start(1);
    let (pid, output) = (app.pid(), app.child.stdout.take().unwrap());
    let signaller = thread::spawn(move || {
        let mut lines = BufReader::new(output).lines();
        for _ in 0..300 {
            for signal in [Signal::SIGSTOP, Signal::SIGUSR1, Signal::SIGCONT] {
                kill(pid, signal).unwrap();
            }
            assert_eq!(lines.next().unwrap().unwrap(), "caught");
        }
    });
    while !signaller.is_finished() {
        app.try_move().unwrap();
    }
    signaller.join().unwrap();
    app.try_move().unwrap();
}

#[test]
fn a_worker_with_its_own_seccomp_filter_keeps_the_whole_tree_in_place() {
    play("worker", |listener| {
        let rules = [(libc::SYS_connect, vec![])].into();
        let arch = env::consts::ARCH.try_into().unwrap();
        let filter = SeccompFilter::new(
            rules,
            SeccompAction::Allow,
            SeccompAction::KillProcess,
            arch,
        );
        let program = BpfProgram::try_from(filter.unwrap()).unwrap();
        seccompiler::apply_filter_all_threads(&program).unwrap();
        ready_and_serve(listener);
    });
    play("app", |_| drop(start_worker(Stdio::inherit()).wait()));
    let mut app = TestApp::start(1);
    app.assert_refused("it has a seccomp filter of its own");
    assert_served(connect(&app.swap.old));
}

#[test]
fn a_move_that_fails_half_way_is_undone() {
    play("worker", |listener| {
        let high = nix::fcntl::fcntl(&listener, nix::fcntl::F_DUPFD(100)).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, high as u64, high as u64).unwrap();
        serve_from(&epoll_with(&listener, EpollFlags::empty()), &listener);
    });
    play("app", |_| drop(start_worker(Stdio::inherit()).wait()));
    let mut app = TestApp::start(1);
    let _queued = connect(&app.swap.new);
    app.assert_refused("dup3 failed in it");
    assert_served(connect(&app.swap.old));
    let worker = inspect::children(app.pid())[0];
    let epoll = inspect::sockets_and_epolls(worker, -1).1[0];
    assert_eq!(inspect::socket_registrations(worker, epoll).len(), 1);
}

#[test]
fn a_process_that_is_traced_is_refused() {
    play("app", ready_and_serve);
    let mut app = TestApp::start(1);
    let debugger = Seized::new(app.pid(), Instant::now() + PATIENCE).unwrap();
    app.assert_refused("it is traced by pid");
    drop(debugger);
    app.assert_moves_to_a_queued_client();
}

#[test]
fn processes_that_start_and_end_meanwhile_do_not_keep_the_old_listener() {
    play("app", |listener| {
        thread::spawn(|| {
            for round in 0.. {
                let mut child = Command::new("sleep").arg("60").spawn().unwrap();
                thread::sleep(Duration::from_micros(round % 20 * 200));
                child.kill().unwrap();
                assert!(!child.wait().unwrap().success());
            }
        });
        ready_and_serve(listener);
    });
    let mut app = TestApp::start(1);
    for _ in 0..50 {
        app.assert_moves_to_a_queued_client();
        let mut live = app.tree();
        live.0.retain(|&pid| inspect::is_live(pid));
        assert!(
            live.sockets()
                .all(|held| held.inode != inode(app.swap.new.as_fd()))
        );
    }
}

/// Reaping takes every child of a process, so this test needs a process of its own.
#[test]
fn the_loop_reaps_during_a_move_and_gets_only_the_exit() {
    play("app", ready_and_serve);
    play("supervisor", |_| {
        let mut app = TestApp::start(1);
        let pid = app.pid();
        let reaper = thread::spawn(move || {
            loop {
                if let Some(exit) = reap().filter(|exit| exit.0 == pid) {
                    return exit;
                }
                thread::sleep(Duration::from_micros(10));
            }
        });
        (0..10).for_each(|_| app.assert_moves_to_a_queued_client());
        let seized = Seized::new(pid, Instant::now() + PATIENCE).unwrap();
        kill(pid, Signal::SIGKILL).unwrap();
        let (reaped, status) = reaper.join().unwrap();
        assert!(seized.unwrap().was_killed());
        assert_eq!((reaped, status.signal()), (pid, Some(libc::SIGKILL)));
    });
    let output = rerun("supervisor").output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
