//! Reads the time of `zso logs --since` as people type it. With no zone, it is local time.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::config::duration;
use crate::sys::time::utc_offset;

const DAY: i64 = 24 * 3600;
const FORMS: &str = "give a duration such as 2h, a time such as 22:30 or \"yesterday 9am\", \
                     or a date such as \"2027-01-02 03:00\"";

pub fn parse(text: &str) -> Result<SystemTime, String> {
    parse_at(text, SystemTime::now(), utc_offset)
}

/// `local` gives the seconds by which local time is ahead of UTC at some time.
fn parse_at(text: &str, now: SystemTime, local: fn(i64) -> i64) -> Result<SystemTime, String> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("now") {
        return Ok(now);
    }
    if let Some(time) = moment(&text.to_lowercase(), seconds(now), local) {
        return Ok(time);
    }
    let span = text.strip_prefix('-').unwrap_or(text);
    let span = span.strip_suffix("ago").unwrap_or(span).trim();
    // With no unit, 22.30 or 2027 may as well be a time or a year.
    let has_unit = span.ends_with(char::is_alphabetic);
    let span = duration(span).ok().filter(|_| has_unit).ok_or(FORMS)?;
    Ok((now - span).max(UNIX_EPOCH))
}

fn seconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs() as i64
}

/// A day, a time of day, or both, and perhaps a zone.
fn moment(text: &str, now: i64, local: fn(i64) -> i64) -> Option<SystemTime> {
    if let Some(number) = text.strip_prefix('@') {
        return Some(UNIX_EPOCH + Duration::from_secs(number.parse::<u32>().ok()?.into()));
    }
    let (text, zone) = split_zone(text)?;
    let offset = |time| zone.unwrap_or_else(|| local(time));
    let today = (now + offset(now)).div_euclid(DAY) * DAY;
    let (day, rest) = if let Some(rest) = text.strip_prefix("today") {
        (Some(today), rest)
    } else if let Some(rest) = text.strip_prefix("yesterday") {
        (Some(today - DAY), rest)
    } else if let Some((date, rest)) = text.split_at_checked(10).filter(|it| it.0.contains('-')) {
        let midnight = humantime::parse_rfc3339(&format!("{date}T00:00:00Z")).ok()?;
        (Some(seconds(midnight)), rest.trim_start_matches('t'))
    } else {
        (None, text)
    };
    let clock = match rest.trim() {
        "" => day.map(|_| Duration::ZERO)?,
        rest => time_of_day(rest)?,
    };
    // Where a change of the clocks makes it happen twice or never, the earlier reading holds.
    let on = |day: i64| {
        let civil = day + clock.as_secs() as i64;
        let readings = [-DAY, DAY].map(|shift| civil - offset(civil + shift));
        let real = readings.into_iter().filter(|&it| it + offset(it) == civil);
        real.min().unwrap_or(readings[0].min(readings[1]))
    };
    let time = match day {
        Some(day) => on(day),
        None if on(today) <= now => on(today),
        None => on(today - DAY),
    };
    Some(UNIX_EPOCH + Duration::new(time.max(0) as u64, clock.subsec_nanos()))
}

/// Takes `z`, `utc`, `+01:00` or `-0500` off the end, as seconds ahead of UTC.
fn split_zone(text: &str) -> Option<(&str, Option<i64>)> {
    if let Some(rest) = ["z", "utc"].iter().find_map(|it| text.strip_suffix(it)) {
        return Some((rest.trim_end(), Some(0)));
    }
    // The hyphens of a date come before any colon.
    let Some(sign) = (text.rfind(['+', '-'])).filter(|&sign| text[..sign].contains(':')) else {
        return Some((text, None));
    };
    let digits = text[sign + 1..].replacen(':', "", 1);
    let (hours, minutes) = digits.split_at_checked(2)?;
    let minutes = if minutes.is_empty() { "0" } else { minutes };
    let ahead = i64::from(below(24, hours)? * 3600 + below(60, minutes)? * 60);
    let offset = if text[sign..].starts_with('-') {
        -ahead
    } else {
        ahead
    };
    Some((text[..sign].trim_end(), Some(offset)))
}

/// Such as `22:30`, `9:05:07.250` or `9am`.
fn time_of_day(text: &str) -> Option<Duration> {
    let mut halves = [("am", 0), ("pm", 12)].into_iter();
    let half = halves.find_map(|(word, hours)| Some((text.strip_suffix(word)?.trim_end(), hours)));
    let mut parts = half.map_or(text, |it| it.0).splitn(3, ':');
    let hours = match half {
        Some((_, hours)) => below(13, parts.next()?)? % 12 + hours,
        None if text.contains(':') => below(24, parts.next()?)?,
        None => return None,
    };
    let minutes = below(60, parts.next().unwrap_or("0"))?;
    let seconds = parts.next().unwrap_or("0");
    let (seconds, fraction) = seconds.split_once(['.', ',']).unwrap_or((seconds, "0"));
    let seconds = hours * 3600 + minutes * 60 + below(60, seconds)?;
    let nanos = below(1_000_000_000, &format!("{fraction:0<9}"))?;
    Some(Duration::new(seconds.into(), nanos))
}

fn below(limit: u32, digits: &str) -> Option<u32> {
    digits.parse().ok().filter(|&number| number < limit)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn utc(text: &str) -> SystemTime {
        humantime::parse_rfc3339_weak(text).unwrap()
    }

    fn berlin(time: i64) -> i64 {
        let summer = ["2026-03-29 01:00:00", "2026-10-25 01:00:00"].map(|it| seconds(utc(it)));
        if (summer[0]..summer[1]).contains(&time) {
            7200
        } else {
            3600
        }
    }

    /// At half past midnight on 3 January, local time.
    fn read(text: &str) -> Result<SystemTime, String> {
        parse_at(text, utc("2027-01-02 23:30:00"), berlin)
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for (text, expected) in [
            ("now", "2027-01-02 23:30:00"),
            ("90s", "2027-01-02 23:28:30"),
            ("-2h", "2027-01-02 21:30:00"),
            ("-1 hour 10 min", "2027-01-02 22:20:00"),
            ("1 day ago", "2027-01-01 23:30:00"),
            ("99 years", "1970-01-01 00:00:00"),
            ("Today", "2027-01-02 23:00:00"),
            ("yesterday", "2027-01-01 23:00:00"),
            ("yesterday 9 PM", "2027-01-02 20:00:00"),
            ("12:10am", "2027-01-02 23:10:00"),
            ("22:30", "2027-01-02 21:30:00"),
            ("22:30 UTC", "2027-01-02 22:30:00"),
            ("2026-07-01", "2026-06-30 22:00:00"),
            ("2026-07-01 3:05:07", "2026-07-01 01:05:07"),
            ("2026-10-25 02:30", "2026-10-25 00:30:00"),
            ("2026-10-25 03:30", "2026-10-25 02:30:00"),
            ("2026-03-29 02:30", "2026-03-29 00:30:00"),
            ("2027-01-02T09:43:31.204Z", "2027-01-02 09:43:31.204"),
            ("2027-01-02T09:43:31+05:30", "2027-01-02 04:13:31"),
            ("2027-01-02 09:43 -0500", "2027-01-02 14:43:00"),
            ("@86400", "1970-01-02 00:00:00"),
        ] {
            assert_eq!(read(text), Ok(utc(expected)), "{text}");
        }
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        for text in [
            "",
            "soon",
            "22.30",
            "2027",
            "24:00",
            "13pm",
            "2027-02-30",
            "01/02/2027",
            "5M",
            "9:00 CET",
        ] {
            assert_eq!(read(text), Err(FORMS.to_owned()), "{text}");
        }
    }

    proptest! {
        #[test]
        fn no_text_panics(text in "(2027-01-02|9999-12-31|today|[-+:., tzé@]|[0-9]{1,3}|pm){0,9}") {
            let _ = read(&text);
        }
    }
}
