//! `[routes]`: how the web server learns which host names lead to which app.

use std::num::NonZeroU16;
use std::path::PathBuf;

use ecow::EcoString;

use super::CommandLine;

/// Lower-case ASCII letters, digits, `-`, `_` and dots, after a `*.` if it is a wildcard.
pub type HostName = EcoString;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RouteSettings {
    pub format: RouteFormat,
    pub file: PathBuf,
    /// Of plain HTTP. `None` is the web server's own choice.
    pub port: Option<NonZeroU16>,
    /// Lines in the web server's own language, for every site.
    pub directives: String,
    pub on_change: Option<CommandLine>,
}

impl RouteSettings {
    /// The file's first words, by which zso knows that it may replace it.
    pub const MARK: &str = "# Written by zso";

    /// Those on which the web server takes visitors, unless its own settings say otherwise.
    pub fn ports(&self) -> Vec<u16> {
        self.port.map_or(vec![80, 443], |port| vec![port.get()])
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RouteFormat {
    Caddy,
    Nginx,
}

impl RouteFormat {
    pub const NAMES: &[(&str, RouteFormat)] =
        &[("caddy", RouteFormat::Caddy), ("nginx", RouteFormat::Nginx)];
}
