//! The local time zone, as the C library reads it from `TZ` or /etc/localtime.

use std::mem::MaybeUninit;

/// By how many seconds local time is ahead of UTC, at this many seconds after 1970.
// `time_t` and `long` differ between targets.
#[allow(clippy::unnecessary_cast)]
pub fn utc_offset(time: i64) -> i64 {
    let mut parts = MaybeUninit::<libc::tm>::uninit();
    // SAFETY: both pointers are valid for the call, which fills `parts` unless it returns null.
    let parts = unsafe { libc::localtime_r(&(time as _), parts.as_mut_ptr()).as_ref() };
    parts.map_or(0, |parts| parts.tm_gmtoff as i64)
}
