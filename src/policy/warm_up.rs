//! The share of new clients that an instance gets during `warmUp`.

use std::time::Duration;

use crate::config::Settings;
use crate::protocol::Share;

const LEAST_SHARE: f64 = 0.01;

/// How much of the load an instance can take that has been getting clients for `time`.
pub fn share_after(time: Duration, settings: &Settings) -> Share {
    let fraction = settings
        .warm_up
        .map_or(1.0, |warm_up| time.div_duration_f64(warm_up));
    Share::of(fraction.powi(2).max(LEAST_SHARE))
}
