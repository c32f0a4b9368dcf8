//! The commands' end of the control socket. The lock says whether a supervisor runs; one that
//! runs and does not answer is an error, never a hang.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};

use super::{Error, Result, output, target};
use crate::protocol::{Reply, Request, Snapshot};
use crate::state::{Folder, Holder, Lock};

const ANSWER_TIME: Duration = Duration::from_secs(8);
/// How long the lock may be held with no control socket: by a start that is still binding,
/// or by a command that ends leftovers.
const START_TIME: Duration = Duration::from_secs(30);
pub const RETRY: Duration = Duration::from_millis(10);

/// A supervisor that has just answered.
pub struct Running {
    pub folder: Folder,
    pub holder: Holder,
    pub snapshot: Snapshot,
}

/// Asks for the status of `apps`. `None` if no supervisor runs. One that is starting or
/// exiting is waited for.
pub fn reach(folder: &Folder, apps: &[String], details: bool) -> Result<Option<Running>> {
    let apps = apps.to_vec();
    let request = Request::Status { apps, details };
    let began = Instant::now();
    while let Some(holder) = Lock::holder(folder).with_context(|| target::unusable(folder))? {
        if let Some(mut replies) = Replies::to(&request, folder, holder, Some(ANSWER_TIME))?
            && let Some(Reply::Snapshot(snapshot)) = replies.next()?
        {
            let folder = folder.clone();
            return Ok(Some(Running {
                folder,
                holder,
                snapshot,
            }));
        }
        if began.elapsed() > START_TIME {
            return Err(silent(folder, holder, START_TIME));
        }
        thread::sleep(RETRY);
    }
    Ok(None)
}

impl Running {
    /// The replies may take as long as a drain does. `None` if the supervisor has just gone.
    pub fn send(&self, request: &Request) -> Result<Option<Replies<'_>>> {
        Replies::to(request, &self.folder, self.holder, None)
    }
}

pub struct Replies<'a> {
    stream: BufReader<UnixStream>,
    folder: &'a Folder,
    holder: Holder,
}

impl<'a> Replies<'a> {
    fn to(
        request: &Request,
        folder: &'a Folder,
        holder: Holder,
        patience: Option<Duration>,
    ) -> Result<Option<Replies<'a>>> {
        let mut line = serde_json::to_vec(request).context("cannot encode the request")?;
        line.push(b'\n');
        let send = || {
            let Some(mut stream) = folder.connect_control(ANSWER_TIME)? else {
                return Ok(None);
            };
            stream.set_read_timeout(patience)?;
            stream.write_all(&line)?;
            let stream = BufReader::new(stream);
            Ok(Some(Replies {
                stream,
                folder,
                holder,
            }))
        };
        send().or_else(|error| gone_or_broken(error, folder, holder))
    }

    /// `None` when the supervisor has closed the connection. Progress is printed, and a
    /// refusal is an error.
    pub fn next(&mut self) -> Result<Option<Reply>> {
        let Replies { folder, holder, .. } = *self;
        loop {
            let mut line = Vec::new();
            if let Err(error) = self.stream.read_until(b'\n', &mut line) {
                return gone_or_broken(error, folder, holder);
            }
            if !line.ends_with(b"\n") {
                return Ok(None);
            }
            let reply = serde_json::from_slice(&line).with_context(|| {
                format!("cannot understand zso ({holder}), which may be another version")
            })?;
            match reply {
                Reply::Progress(progress) => output::note(progress),
                Reply::Refused(reason) => return Err(anyhow!(reason).into()),
                Reply::UnknownApp { name, nearest } => {
                    return Err(Error::unknown_app(
                        &name,
                        nearest.as_deref(),
                        folder.source(),
                    ));
                }
                reply => return Ok(Some(reply)),
            }
        }
    }
}

fn gone_or_broken<T>(error: io::Error, folder: &Folder, holder: Holder) -> Result<Option<T>> {
    match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(None),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => Err(silent(folder, holder, ANSWER_TIME)),
        _ => Err(anyhow!(
            "cannot reach zso ({holder}) for {}: {error}",
            folder.source()
        )
        .into()),
    }
}

fn silent(folder: &Folder, holder: Holder, waited: Duration) -> Error {
    Error::Failed(anyhow!(
        "zso ({holder}) for {} did not answer within {} s\n  \
         if it is suspended, send it CONT; if it hangs, send it KILL and run `zso stop`",
        folder.source(),
        waited.as_secs()
    ))
}
