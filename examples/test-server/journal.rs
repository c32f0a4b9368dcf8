//! The two files through which a test follows and paces the server.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, process, thread};

pub fn file(name: &str) -> PathBuf {
    PathBuf::from(env::var_os("TEST_ROOT").unwrap_or_default()).join(name)
}

/// Appends `PID EVENT` in one write, so that the lines of several processes do not mix.
pub fn record(event: &str) {
    let line = format!("{} {event}\n", process::id());
    OpenOptions::new()
        .create(true)
        .append(true)
        .open(file("journal"))
        .and_then(|mut journal| journal.write_all(line.as_bytes()))
        .expect("cannot write the journal");
}

pub fn wait_at_gate() {
    wait_at("gate");
}

pub fn wait_at(gate: &str) {
    while !file(gate).exists() {
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn wait_while(name: &str) {
    while file(name).exists() {
        thread::sleep(Duration::from_millis(5));
    }
}
