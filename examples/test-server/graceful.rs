//! What a graceful server has to know when its signal comes: that it takes no more clients, and
//! which of them it still has.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::sync::{Condvar, Mutex};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::Socket;

pub struct Graceful {
    state: Mutex<State>,
    closed: Condvar,
    /// Hangs up when the shutdown begins.
    shutdown: PipeReader,
}

struct State {
    serving: Option<PipeWriter>,
    open: usize,
}

impl Graceful {
    pub fn new() -> io::Result<Graceful> {
        let (shutdown, serving) = io::pipe()?;
        Ok(Graceful {
            state: Mutex::new(State {
                serving: Some(serving),
                open: 0,
            }),
            closed: Condvar::new(),
            shutdown,
        })
    }

    /// Accepts and counts in one step, so that the shutdown overlooks no client.
    pub fn accept(&self, listener: &Socket) -> io::Result<Socket> {
        let mut state = self.state.lock().unwrap();
        if state.serving.is_none() {
            return Err(io::Error::other("shutting down"));
        }
        listener.set_nonblocking(true)?;
        let (client, _) = listener.accept()?;
        state.open += 1;
        Ok(client)
    }

    pub fn close(&self, client: Socket) {
        drop(client);
        self.state.lock().unwrap().open -= 1;
        self.closed.notify_all();
    }

    pub fn is_shutting_down(&self) -> bool {
        self.state.lock().unwrap().serving.is_none()
    }

    /// Waits between two requests. False if the shutdown came first.
    pub fn wait_for_request(&self, client: &Socket) -> bool {
        let mut fds =
            [client.as_fd(), self.shutdown.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        while poll(&mut fds, PollTimeout::NONE) == Err(Errno::EINTR) {}
        fds[0].any() == Some(true)
    }

    /// Returns once the last connection is closed.
    pub fn shut_down(&self) {
        let mut state = self.state.lock().unwrap();
        state.serving = None;
        drop(self.closed.wait_while(state, |state| state.open > 0));
    }
}
