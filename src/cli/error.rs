//! The errors of a command, and their exit codes.

use std::process::ExitCode;

use crate::config;
use crate::state::ConfigSource;

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    Failed(anyhow::Error),
    /// A failure that has already been printed.
    Reported,
    /// Bad usage or a bad file.
    Usage(String),
    NotRunning(String),
}

impl Error {
    pub fn unknown_app(name: &str, nearest: Option<&str>, source: &ConfigSource) -> Error {
        let hint = match nearest {
            Some(nearest) => format!("did you mean {nearest:?}?"),
            None => "`zso status` lists the apps".into(),
        };
        Error::Usage(format!("no app {name:?} for {source}\n  {hint}"))
    }

    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self {
            Error::Failed(_) | Error::Reported => 1,
            Error::Usage(_) => 2,
            Error::NotRunning(_) => 3,
        })
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Error {
        Error::Failed(error)
    }
}

impl From<config::Error> for Error {
    fn from(error: config::Error) -> Error {
        Error::Usage(error.to_string())
    }
}
