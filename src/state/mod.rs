//! What zso keeps on disk for one supervisor: its lock, its control socket and its logs,
//! all in one private folder.

mod folder;
mod lock;
mod logs;

pub use folder::{Folder, Source};
pub use lock::{Holder, Lock};
pub use logs::{Capture, LogName, Logs, Mode, Reader, journal, text};
