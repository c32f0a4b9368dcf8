//! Tells whether a command runs a server that finishes its requests on TERM. The real-server suite
//! checks each one named here. In doubt the answer is no, since a wrong yes would cut requests.

const SERVERS: [&str; 3] = ["gunicorn", "uvicorn", "puma"];

/// Words that only lead to the server, and leave it the process that gets the signal.
const LAUNCHERS: [&str; 4] = ["exec", "env", "bundle", "-m"];

/// The server's name, if it is all that `command` runs.
pub fn server(command: &str) -> Option<&'static str> {
    if command.contains([';', '&', '|', '\n']) {
        return None;
    }
    let leads_on = |word: &str| {
        let program = file_name(word);
        word.contains('=') || LAUNCHERS.contains(&program) || program.starts_with("python")
    };
    let words = shlex::split(command)?;
    let first = words.iter().find(|word| !leads_on(word))?;
    SERVERS.into_iter().find(|&name| name == file_name(first))
}

fn file_name(word: &str) -> &str {
    word.rsplit_once('/').map_or(word, |(_, name)| name)
}
