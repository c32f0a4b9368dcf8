//! What `zso init` has found out about the server of a project.

use std::net::SocketAddr;

use anyhow::anyhow;

use crate::cli::Result;

pub const GIVE_COMMAND: &str = "give the command, as in `zso init -- ./server --port 8000`";

pub struct Server {
    /// Where the command was found.
    pub origin: String,
    /// A line of shell.
    pub command: String,
    /// Where such a server listens by habit.
    pub usual_port: u16,
    pub env_file: Option<&'static str>,
    /// Why a start may take minutes.
    pub slow_start: Option<&'static str>,
    /// For a server that accepts clients before it can serve them.
    pub ready_path: Option<&'static str>,
    pub stack: Option<Stack>,
    /// What to run once, before the first start.
    pub prepare: Vec<String>,
    /// Comments for the file.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

/// Containers that the command starts and leaves running.
pub struct Stack {
    pub stop_command: String,
    pub upstream: SocketAddr,
    /// Of `upstream`, if it speaks HTTP.
    pub url: Option<String>,
    /// The ports that the containers will bind.
    pub taken: Vec<u16>,
}

impl Server {
    pub fn new(origin: &str, command: String) -> Server {
        Server {
            origin: origin.to_owned(),
            command,
            usual_port: 8000,
            env_file: None,
            slow_start: None,
            ready_path: None,
            stack: None,
            prepare: Vec::new(),
            notes: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub fn compiled(origin: &str, command: String) -> Server {
        let note = "This builds first if the code changed. Naming the built program wakes faster.";
        Server {
            usual_port: 8080,
            slow_start: Some("Time for the compiler."),
            notes: vec![note.into()],
            ..Server::new(origin, command)
        }
    }
}

/// `text` as one word of a shell.
pub fn word(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| text.to_owned(), Into::into)
}

pub fn at_most_one(mut found: Vec<String>, what: &str) -> Result<Option<String>> {
    if found.len() > 1 {
        let found = found.join(", ");
        return Err(anyhow!("found several {what}: {found}\n  {GIVE_COMMAND}").into());
    }
    Ok(found.pop())
}
