//! The kinds of value that keys take, and the words for each.

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Command,
    Addresses,
    Address,
    Networks,
    Path,
    /// With what it is, in words.
    Text(&'static str),
    Variables,
    Choice(fn() -> Vec<&'static str>),
    Boolean,
    Port,
    Count,
    Number,
    Mode,
    Duration,
    Signal,
    Size,
    /// With an example, and its fields.
    Table(&'static str, fn() -> Vec<About>),
}

/// One field of a table.
#[derive(Clone, Copy)]
pub(super) struct About {
    pub name: &'static str,
    pub kind: Kind,
    pub help: &'static str,
}

impl Kind {
    pub fn forms(self) -> String {
        match self {
            Kind::Command => r#"a shell line such as "node server.js", or a list of arguments"#,
            Kind::Addresses => {
                r#"8080, "0.0.0.0:80", "[::1]:80", "unix:app.sock" or "udp:0.0.0.0:69", or a list or table of these"#
            }
            Kind::Address => r#"8080, "10.0.0.2:80" or "unix:app.sock""#,
            Kind::Networks => r#"a list of addresses and ranges, such as ["127.0.0.1", "10.0.0.0/8"]"#,
            Kind::Path => "a path",
            Kind::Text(what) => what,
            Kind::Variables => r#"a table such as { NODE_ENV = "production" }"#,
            Kind::Choice(words) => return format!("one of {}", words().join(", ")),
            Kind::Boolean => "true or false",
            Kind::Port => "a port from 1 to 65535",
            Kind::Count => "a whole number",
            Kind::Number => "a number",
            Kind::Mode => r#"octal digits such as "0600""#,
            Kind::Duration => r#"seconds, or text such as "90s" or "5 min""#,
            Kind::Signal => r#"a signal's name, such as "INT" or "SIGQUIT""#,
            Kind::Size => r#"bytes, or text such as "512kB" or "1GiB""#,
            Kind::Table(example, fields) => {
                let names: Vec<_> = fields().iter().map(|field| field.name).collect();
                return format!("a table such as {example}, with keys from {}", names.join(", "));
            }
        }
        .to_owned()
    }
}
