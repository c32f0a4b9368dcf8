//! Decides when freed memory goes back to the kernel: when zso falls idle, and after a reload.

/// A few starts leave little, and the next would only have to fetch it again.
const STARTS_PER_TRIM: u64 = 16;

/// What has been freed and not given back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TrimState {
    /// What the starts have left since the instance with this serial.
    Since(u64),
    AfterCommand,
    AfterReload,
}

impl TrimState {
    /// Returns whether to trim now. `last_serial` is that of the last instance.
    pub fn is_due(&mut self, is_answering: bool, all_asleep: bool, last_serial: u64) -> bool {
        let is_due = match *self {
            TrimState::AfterReload => !is_answering,
            _ if is_answering => {
                *self = TrimState::AfterCommand;
                false
            }
            TrimState::AfterCommand => all_asleep,
            TrimState::Since(serial) => all_asleep && last_serial >= serial + STARTS_PER_TRIM,
        };
        if is_due {
            *self = TrimState::Since(last_serial);
        }
        is_due
    }
}
