//! What zso keeps on disk for one supervisor: its lock, its control socket and its logs,
//! all in one private folder.

mod folder;
mod lock;
mod logs;
pub mod text;

pub use folder::{ConfigSource, StateFolder};
pub use lock::{Lock, LockHolder};
pub use logs::{LogName, LogReader, Logs, OutputCapture, RunMode, journal};
