//! The server's health. It is sick for as long as a file `sick-PID` or `sick-APP` exists.

use std::time::Duration;
use std::{env, process, thread};

use crate::{journal, notify};

pub fn is_sick() -> bool {
    let app = env::var("ZSO_APP").unwrap_or_default();
    [process::id().to_string(), app]
        .iter()
        .any(|name| journal::file(&format!("sick-{name}")).exists())
}

/// Twice in each `WATCHDOG_USEC`, as sd_watchdog_enabled(3) advises.
pub fn beat() {
    let period = env::var("WATCHDOG_USEC").expect("no WATCHDOG_USEC");
    loop {
        if !is_sick() {
            notify::send("WATCHDOG=1");
        }
        thread::sleep(Duration::from_micros(period.parse().unwrap()) / 2);
    }
}
