//! The test's side of the test server's journal and gate.

use std::fs;

use super::{Address, Connection, Project, Reply, holds_for, wait_for, wait_until};

impl Project {
    /// Each event so far, with the pid that it happened to: `start`, `hold`, `SIGTERM`, `exit`, …
    pub fn journal(&self) -> Vec<(u32, String)> {
        let text = fs::read_to_string(self.root().join("journal")).unwrap_or_default();
        text.lines()
            .filter_map(|line| line.split_once(' '))
            .map(|(pid, event)| (pid.parse().unwrap(), event.to_owned()))
            .collect()
    }

    /// The pids that `event` has happened to, in order.
    pub fn events(&self, event: &str) -> Vec<u32> {
        (self.journal().into_iter())
            .filter_map(|(pid, recorded)| (recorded == event).then_some(pid))
            .collect()
    }

    /// The pid that `event` first happened to.
    #[track_caller]
    pub fn wait_for_event(&self, event: &str) -> u32 {
        wait_for(event, || self.events(event).first().copied())
    }

    /// A request that the app has read, and will answer once the gate opens.
    #[track_caller]
    pub fn request_in_flight(&self, address: &Address) -> Connection {
        self.request_held(address, "/hold")
    }

    /// A request whose `target` makes the app wait at a gate, once it has got there.
    #[track_caller]
    pub fn request_held(&self, address: &Address, target: &str) -> Connection {
        let before = self.events("hold").len();
        let connection = address.send(target);
        wait_until("the app to read the request", || {
            self.events("hold").len() > before
        });
        connection
    }

    /// Asserts that `zso COMMAND` waits for a request in flight, which is held for `seconds`, and
    /// returns the answer.
    #[track_caller]
    pub fn drain_a_request(&self, address: &Address, command: &str, seconds: f64) -> Reply {
        let request = self.request_in_flight(address);
        let mut drain = self.spawn(&format!("zso {command}"));
        holds_for(seconds, "the drain waits", || drain.is_running());
        self.open_gate();
        let reply = request.reply().served();
        drain.wait().succeeds();
        reply
    }

    pub fn open_gate(&self) {
        self.open("gate");
    }

    pub fn open(&self, gate: &str) {
        fs::write(self.root().join(gate), "").unwrap();
    }

    pub fn close_gate(&self) {
        fs::remove_file(self.root().join("gate")).unwrap();
    }

    /// Keeps a `--stallable` server from accepting, so that its clients stay in its lane's queue.
    pub fn stall(&self) {
        fs::write(self.root().join("stall"), "").unwrap();
    }

    pub fn end_stall(&self) {
        fs::remove_file(self.root().join("stall")).unwrap();
    }
}
