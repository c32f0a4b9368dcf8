//! Writes the apps' output and zso's events to the log files and the console, and reads them back.
//!
//! A caller only appends to a bounded queue. One thread writes the files and another the console,
//! so a slow disk or an unread pipe blocks neither the event loop nor the other thread.

mod capture;
mod console;
mod files;
pub mod journal;
mod line;
mod logger;
mod queue;
mod read;

pub use capture::OutputCapture;
pub use line::LogName;
pub use logger::{Logs, RunMode};
pub use read::LogReader;
