//! Which attributes exist, what becomes of those that zso lacks, and how a service's own
//! combine with the defaults.

use std::collections::{HashMap, HashSet};

use super::syntax::{Attribute, Operator};
use crate::config::{Diagnostic, Error, quoted, suggest};
use crate::import::input::Location;
use crate::import::service::Collector;

#[derive(Clone, Copy)]
enum Handling {
    /// Carried over; it takes one line.
    Single,
    /// Carried over; lines add to it and take from it.
    Set,
    Dropped(&'static str),
}

const LOGS: Handling = Handling::Dropped("zso keeps its own log of each app");
const BANNER: Handling = Handling::Dropped("zso sends clients nothing of its own");
const QUEUES: Handling =
    Handling::Dropped("zso queues clients, and never turns them away for load");

#[rustfmt::skip]
const ATTRIBUTES: &[(&[&str], Handling)] = &[
    (&["id", "type", "flags", "disable", "socket_type", "protocol", "wait", "port", "bind", "v6only"], Handling::Single),
    (&["server", "server_args", "redirect", "libwrap", "user", "group", "groups", "instances"], Handling::Single),
    (&["access_times", "rpc_version", "rpc_number", "deny_time", "nice", "umask"], Handling::Single),
    (&["rlimit_as", "rlimit_cpu", "rlimit_data", "rlimit_files", "rlimit_rss", "rlimit_stack"], Handling::Single),
    (&["only_from", "no_access", "env", "enabled", "disabled"], Handling::Set),
    (&["log_type", "log_on_success", "log_on_failure"], LOGS),
    (&["banner", "banner_success", "banner_fail"], BANNER),
    (&["cps", "per_source", "max_load"], QUEUES),
    (&["passenv"], Handling::Dropped("an app with a user gets a minimal environment; add to it with env")),
    (&["mdns"], Handling::Dropped("zso announces nothing")),
];

/// The lines of one block, by attribute.
pub struct Attributes<'a>(HashMap<&'a str, Vec<&'a Attribute>>);

impl<'a> Attributes<'a> {
    /// An unknown attribute is an error, as it may be a misspelt restriction.
    pub fn check(
        lines: &'a [Attribute],
        collector: &mut Collector,
    ) -> Result<Attributes<'a>, Error> {
        let mut by_name: HashMap<_, Vec<&Attribute>> = HashMap::new();
        for line in lines {
            let (name, place) = (line.name.as_str(), &line.place);
            let earlier = by_name.entry(name).or_default();
            match ATTRIBUTES.iter().find(|(names, _)| names.contains(&name)) {
                None => return Err(place.locate(unknown(name))),
                Some((_, Handling::Dropped(why))) => {
                    collector.warn(place, format!("{name} is dropped: {why}"))
                }
                Some((_, Handling::Single)) if line.operator != Operator::Set => {
                    return Err(place.error(format!("{name} takes only \"=\"")));
                }
                Some((_, Handling::Single)) if !earlier.is_empty() => {
                    return Err(
                        place.error(format!("{name} is already set at {}", earlier[0].place))
                    );
                }
                Some((_, Handling::Single | Handling::Set)) => {}
            }
            earlier.push(line);
        }
        Ok(Attributes(by_name))
    }

    pub fn lines(&self, name: &str) -> &[&'a Attribute] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    /// Every word of every line.
    pub fn words(&self, name: &str) -> HashSet<&'a str> {
        let words = self.lines(name).iter().flat_map(|line| &line.values);
        words.map(String::as_str).collect()
    }
}

fn unknown(name: &str) -> Diagnostic {
    let error = Diagnostic::new(format!("unknown attribute {}", quoted(name)));
    let known = ATTRIBUTES.iter().flat_map(|(names, _)| *names);
    suggest(error, name, known.copied())
}

/// A service's attributes over the defaults.
pub struct MergedAttributes<'a> {
    pub place: &'a Location,
    pub own: Attributes<'a>,
    pub defaults: &'a Attributes<'a>,
}

impl<'a> MergedAttributes<'a> {
    pub fn get(&self, name: &str) -> Option<&'a Attribute> {
        let own = self.own.lines(name).first();
        own.or(self.defaults.lines(name).first()).copied()
    }

    /// What `read` makes of an attribute's one word.
    pub fn value<T>(
        &self,
        name: &str,
        read: impl FnOnce(&'a str) -> Result<T, Diagnostic>,
    ) -> Result<Option<T>, Error> {
        self.get(name).map(|line| line.value(read)).transpose()
    }

    pub fn word(&self, name: &str) -> Result<Option<&'a str>, Error> {
        self.value(name, Ok)
    }

    pub fn missing(&self, name: &str) -> Error {
        self.place
            .error(format!("the service has no {name} attribute"))
    }

    /// The words of `type` or `flags`, in upper case.
    pub fn keywords(&self, name: &str, known: &[&str]) -> Result<Vec<String>, Error> {
        let Some(line) = self.get(name) else {
            return Ok(Vec::new());
        };
        let words: Vec<String> = line.values.iter().map(|word| word.to_uppercase()).collect();
        match words.iter().find(|word| !known.contains(&word.as_str())) {
            Some(word) => Err(line
                .place
                .error(format!("{name} cannot be {}", quoted(word)))),
            None => Ok(words),
        }
    }
}

impl Attribute {
    pub fn value<'a, T>(
        &'a self,
        read: impl FnOnce(&'a str) -> Result<T, Diagnostic>,
    ) -> Result<T, Error> {
        let value = match &self.values[..] {
            [word] => read(word),
            _ => Err(Diagnostic::new("it takes exactly one value")),
        };
        value.map_err(|error| {
            self.place
                .locate(error.context(format!("bad {}", self.name)))
        })
    }
}

pub fn yes_or_no(word: &str) -> Result<bool, Diagnostic> {
    match word.to_lowercase().as_str() {
        "yes" => Ok(true),
        "no" => Ok(false),
        _ => Err(Diagnostic::bad_value(word, "is not yes or no")),
    }
}

/// `None` for UNLIMITED.
pub fn limit<T: std::str::FromStr>(word: &str) -> Result<Option<T>, Diagnostic> {
    if word.eq_ignore_ascii_case("unlimited") {
        return Ok(None);
    }
    let error = |_| Diagnostic::bad_value(word, "is not a whole number or UNLIMITED");
    word.parse().map(Some).map_err(error)
}
