//! Parses and formats numbers, durations and sizes.

use std::time::Duration;

use bytesize::ByteSize;

use crate::config::error::Diagnostic;

/// Small enough that sums of these can be added to an `Instant`.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
const SHORTEST: Duration = Duration::from_millis(1);

fn refuse_negative(text: &str) -> Result<(), Diagnostic> {
    if text.starts_with('-') {
        Err(Diagnostic::bad_value(text, "is negative"))
    } else {
        Ok(())
    }
}

/// A whole number up to `max`. `100.0` and `1e3` are whole.
pub fn whole(text: &str, max: u64) -> Result<u64, Diagnostic> {
    let text = text.trim();
    refuse_negative(text)?;
    let too_large = || Diagnostic::bad_value(text, &format!("is more than {max}"));
    let number = match (text.parse::<u64>(), text.parse::<f64>()) {
        (Ok(number), _) => number,
        (_, Ok(number)) if number >= u64::MAX as f64 => return Err(too_large()),
        // Where the point groups thousands, 1.000 is not 1.
        (_, Ok(number)) if number.fract() == 0.0 && !text.ends_with(".000") => number as u64,
        _ => return Err(Diagnostic::bad_value(text, "is not a whole number")),
    };
    if number > max {
        Err(too_large())
    } else {
        Ok(number)
    }
}

/// Seconds, or numbers with units in any letter case.
pub fn duration(text: &str) -> Result<Duration, Diagnostic> {
    refuse_negative(text)?;
    if text
        .split(|c: char| !c.is_alphabetic())
        .any(|unit| unit == "M")
    {
        return Err(Diagnostic::bad_value(text, "could be minutes or months")
            .hint("write \"min\" for minutes"));
    }
    let too_long =
        || Diagnostic::bad_value(text, "is longer than 100 years").hint("0 turns the limit off");
    let duration = match text.parse::<f64>() {
        Ok(seconds) if seconds.is_nan() => {
            return Err(Diagnostic::bad_value(text, "is not a duration"));
        }
        Ok(0.0) => return Ok(Duration::ZERO),
        // Rounding must not make 0, which is "off", of a tiny number.
        Ok(seconds) => Duration::try_from_secs_f64(seconds.max(1e-6)).map_err(|_| too_long())?,
        Err(_) if could_overflow(text) => {
            return Err(Diagnostic::bad_value(text, "has too many digits"));
        }
        Err(_) => humantime::parse_duration(&text.to_lowercase())
            .map_err(|_| Diagnostic::bad_value(text, "is not a duration"))?,
    };
    if duration > LONGEST {
        Err(too_long())
    } else if !duration.is_zero() && duration < SHORTEST {
        Err(Diagnostic::bad_value(text, "is shorter than 1 ms"))
    } else {
        Ok(duration)
    }
}

/// humantime panics on a sum that just passes 2⁶⁴ seconds. Within these bounds none comes near.
fn could_overflow(text: &str) -> bool {
    text.len() > 64
        || text
            .split(|c: char| !c.is_ascii_digit())
            .any(|digits| digits.len() > 10)
}

/// Bytes, or a number with a unit: `MB` is 1000², `MiB` is 1024².
pub fn size(text: &str) -> Result<u64, Diagnostic> {
    refuse_negative(text)?;
    if text.parse::<f64>().is_ok() {
        return whole(text, u64::MAX);
    }
    text.parse()
        .map(|ByteSize(bytes)| bytes)
        .map_err(|_| Diagnostic::bad_value(text, "is not a size"))
}

/// A duration for a message, rounded: "96 ms", "1.5 s", "60 s", "5 min".
pub fn human(duration: Duration) -> String {
    let seconds = duration.as_secs_f64();
    let (amount, unit) = match seconds {
        ..0.9995 => (seconds * 1000.0, "ms"),
        ..119.5 => (seconds, "s"),
        ..7170.0 => (seconds / 60.0, "min"),
        ..171_000.0 => (seconds / 3600.0, "h"),
        _ => (seconds / 86400.0, "d"),
    };
    let steps = if amount < 10.0 { 10.0 } else { 1.0 };
    format!("{} {unit}", (amount * steps).round() / steps)
}

/// A duration that reads back as the same value.
pub fn exact_duration(value: Duration) -> String {
    let short = human(value);
    if duration(&short).ok() == Some(value) {
        short
    } else {
        format!("{} s", value.as_secs_f64())
    }
}

/// A size that reads back as the same value.
pub fn exact_size(bytes: u64) -> String {
    let displays = [
        ByteSize(bytes).display().si(),
        ByteSize(bytes).display().iec(),
    ];
    displays
        .iter()
        .map(|display| display.to_string().replace(".0 ", " "))
        .find(|text| size(text).ok() == Some(bytes))
        .unwrap_or_else(|| format!("{bytes} B"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_seconds_or_have_units() {
        for (text, millis) in [
            ("60", 60_000),
            ("0.5", 500),
            ("0", 0),
            ("0s", 0),
            ("90s", 90_000),
            ("90 S", 90_000),
            ("5m", 300_000),
            ("5 Min", 300_000),
            ("2 minutes", 120_000),
            ("1h 30min", 5_400_000),
            ("1.5h", 5_400_000),
            ("250MS", 250),
        ] {
            assert_eq!(
                duration(text).unwrap(),
                Duration::from_millis(millis),
                "{text}"
            );
        }
    }

    #[test]
    fn doubtful_durations_are_refused() {
        for text in [
            "5M",
            "5 M",
            "1h5M",
            "-1",
            "-1s",
            "nan",
            "inf",
            "1e300",
            "1e-30",
            "101y",
            "",
            "soon",
            "1,5",
            "1:30",
            "584542046090y 19767615s 1000ms",
            "18446744073709551615s 999999999ns 1ns",
        ] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_bytes_or_have_units() {
        for (text, bytes) in [
            ("4096", 4096),
            ("1e6", 1_000_000),
            ("10MB", 10_000_000),
            ("10 mb", 10_000_000),
            ("1.5k", 1500),
            ("1GiB", 1 << 30),
        ] {
            assert_eq!(size(text).unwrap(), bytes, "{text}");
        }
        for text in ["-1", "-1MB", "0.5", "nan", "MB", "1,5MB", "10 pages", ""] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn whole_numbers_are_never_rounded() {
        assert_eq!(whole(" 100.0 ", 100).unwrap(), 100);
        for text in ["101", "1.5", "1.000", "1,000", "-1", "nan", "inf", "1e30"] {
            assert!(whole(text, 100).is_err(), "{text}");
        }
    }

    #[test]
    fn messages_round_durations() {
        for (micros, text) in [
            (0, "0 ms"),
            (1240, "1.2 ms"),
            (96_400, "96 ms"),
            (999_900, "1 s"),
            (1_500_000, "1.5 s"),
            (60_020_000, "60 s"),
            (300_000_000, "5 min"),
            (7_200_000_000, "2 h"),
            (259_200_000_000, "3 d"),
        ] {
            assert_eq!(human(Duration::from_micros(micros)), text);
        }
    }

    #[test]
    fn settings_are_shown_without_rounding() {
        assert_eq!(exact_duration(Duration::from_secs(300)), "5 min");
        assert_eq!(exact_duration(Duration::from_secs(301)), "301 s");
        assert_eq!(exact_size(10_000_000), "10 MB");
        assert_eq!(exact_size(1 << 20), "1 MiB");
        assert_eq!(exact_size(1_234_567), "1234567 B");
    }
}
