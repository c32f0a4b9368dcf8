//! What an app has done since zso started: who last woke it, how large it was, and for how long
//! it has slept. Sleeping apps keep this, so it is small and in one piece, and needs no timer.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::config::AppName;
use crate::listen::Client;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum WakeCause {
    /// A client of the address with this index, of whom no more is known.
    ClientOf(usize),
    Client(Option<(IpAddr, u16)>, Option<(NonZeroU32, ProcessName)>),
    NeededBy(AppName),
    /// A command or a key, such as `zso wake`.
    Named(&'static str),
}

/// As the kernel keeps it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProcessName([u8; 15]);

impl ProcessName {
    fn new(name: &str) -> ProcessName {
        let mut bytes = name.bytes();
        ProcessName(std::array::from_fn(|_| bytes.next().unwrap_or(0)))
    }
}

impl fmt::Display for ProcessName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A process chooses its own name, which must not pass for a second line.
        let name = String::from_utf8_lossy(&self.0);
        f.write_str(&name.trim_end_matches('\0').replace(char::is_control, "?"))
    }
}

impl WakeCause {
    pub fn of(Client { address, process }: Client) -> Option<WakeCause> {
        let address = address.map(|it| (it.ip(), it.port()));
        let process =
            process.and_then(|(pid, name)| Some((NonZeroU32::new(pid)?, ProcessName::new(&name))));
        (address.is_some() || process.is_some()).then_some(WakeCause::Client(address, process))
    }

    /// `listen` is the app's addresses.
    pub fn describe(&self, listen: &[String]) -> String {
        match *self {
            WakeCause::ClientOf(index) if index < listen.len() => {
                format!("a client of {}", listen[index])
            }
            WakeCause::ClientOf(_) | WakeCause::Client(None, None) => "a client".to_owned(),
            WakeCause::Client(Some(address), None) => SocketAddr::from(address).to_string(),
            WakeCause::Client(Some(address), Some((pid, name))) => {
                format!("{} ({name}, pid {pid})", SocketAddr::from(address))
            }
            WakeCause::Client(None, Some((pid, name))) => format!("{name} (pid {pid})"),
            WakeCause::NeededBy(ref app) => format!("{app}, which needs it"),
            WakeCause::Named(name) => name.to_owned(),
        }
    }
}

/// Its times are the milliseconds since zso started.
#[derive(Debug, Default)]
pub struct History {
    pub woken_by: Option<WakeCause>,
    /// In seconds since 1970.
    woken_at: u32,
    last_kibibytes: u32,
    /// When the file first had the app.
    added_at: u64,
    /// For how long it has been awake. While it is, less the time of the wake.
    awake_for: i64,
    is_awake: bool,
}

impl History {
    pub fn added_at(now: Duration) -> History {
        History {
            added_at: now.as_millis() as u64,
            ..History::default()
        }
    }

    pub fn on_wake(&mut self, cause: WakeCause) {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        (self.woken_by, self.woken_at) = (Some(cause), now.as_secs() as u32);
    }

    pub fn woken_at(&self) -> Option<SystemTime> {
        let time = UNIX_EPOCH + Duration::from_secs(self.woken_at.into());
        self.woken_by.as_ref().map(|_| time)
    }

    pub fn is_awake(&self) -> bool {
        self.is_awake
    }

    pub fn toggle_awake(&mut self, now: Duration) {
        let now = now.as_millis() as i64;
        self.awake_for += if self.is_awake { now } else { -now };
        self.is_awake = !self.is_awake;
    }

    /// For how long it has been asleep, and awake.
    pub fn times(&self, now: Duration) -> [Duration; 2] {
        let now = now.as_millis() as u64;
        let awake = (if self.is_awake { now } else { 0 }).saturating_add_signed(self.awake_for);
        [now.saturating_sub(self.added_at + awake), awake].map(Duration::from_millis)
    }

    pub fn last_bytes(&self) -> u64 {
        u64::from(self.last_kibibytes) << 10
    }

    pub fn set_last_bytes(&mut self, bytes: u64) {
        self.last_kibibytes = u32::try_from(bytes >> 10).unwrap_or(u32::MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_asleep_counts_from_when_the_app_was_added() {
        let at = Duration::from_secs;
        let mut history = History::added_at(at(100));
        assert_eq!(history.times(at(110)), [at(10), at(0)]);
        [110, 115, 130]
            .into_iter()
            .for_each(|it| history.toggle_awake(at(it)));
        assert_eq!(history.times(at(132)), [at(25), at(7)]);
        history.toggle_awake(at(133));
        assert_eq!(history.times(at(200)), [at(92), at(8)]);
    }

    #[test]
    fn a_sleeping_app_keeps_little() {
        assert!(size_of::<History>() <= 80, "{}", size_of::<History>());
    }

    #[test]
    fn a_process_name_stays_text() {
        let client = Client {
            address: None,
            process: Some((7, "a\n\x1b[2J".into())),
        };
        assert_eq!(
            WakeCause::of(client).unwrap().describe(&[]),
            "a??[2J (pid 7)"
        );
    }
}
