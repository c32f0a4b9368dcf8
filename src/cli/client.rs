//! The client side of the control socket. The lock says whether a supervisor runs. If one runs and
//! does not answer, the command fails after a timeout.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};

use super::{Error, Result, output, target};
use crate::protocol::{Reply, Request, Snapshot};
use crate::state::{Lock, LockHolder, StateFolder};

const REPLY_TIMEOUT: Duration = Duration::from_secs(8);
/// How long the lock may be held with no control socket: by a start that is still binding,
/// or by a command that ends leftovers.
const START_TIMEOUT: Duration = Duration::from_secs(30);
pub const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// A supervisor that has just answered.
pub struct RunningSupervisor {
    pub folder: StateFolder,
    pub holder: LockHolder,
    pub snapshot: Snapshot,
}

/// Asks for the status of `apps`. `None` if no supervisor runs. One that is starting or
/// exiting is waited for.
pub fn connect(
    folder: &StateFolder,
    apps: &[String],
    details: bool,
) -> Result<Option<RunningSupervisor>> {
    let apps = apps.to_vec();
    let request = Request::Status { apps, details };
    let began = Instant::now();
    while let Some(holder) = Lock::holder(folder).with_context(|| target::unusable(folder))? {
        if let Some(mut replies) = Replies::to(&request, folder, holder, Some(REPLY_TIMEOUT))?
            && let Some(Reply::Snapshot(snapshot)) = replies.next()?
        {
            let folder = folder.clone();
            return Ok(Some(RunningSupervisor {
                folder,
                holder,
                snapshot,
            }));
        }
        if began.elapsed() > START_TIMEOUT {
            return Err(timed_out(folder, holder, START_TIMEOUT));
        }
        thread::sleep(RETRY_INTERVAL);
    }
    Ok(None)
}

/// As [`connect`], but it is an error if no supervisor runs.
pub fn connect_or_fail(file: Option<&Path>, apps: &[String]) -> Result<RunningSupervisor> {
    let folder = target::supervisor(file)?.ok_or_else(|| target::not_running(None))?;
    connect(&folder, apps, false)?.ok_or_else(|| target::not_running(Some(&folder)))
}

impl RunningSupervisor {
    /// Waits until the web server has been told of its routes, and warns if that has failed.
    pub fn wait_for_routes(&self) -> Result {
        let mut routes = self.snapshot.routes.clone();
        while routes.as_ref().is_some_and(|routes| routes.updating) {
            thread::sleep(RETRY_INTERVAL * 2);
            routes = connect(&self.folder, &[], false)?.and_then(|it| it.snapshot.routes);
        }
        (routes.and_then(|routes| routes.error).into_iter()).for_each(output::warning);
        Ok(())
    }

    /// The replies may take as long as a drain does. `None` if the supervisor has just gone.
    pub fn send(&self, request: &Request) -> Result<Option<Replies<'_>>> {
        Replies::to(request, &self.folder, self.holder, None)
    }
}

pub struct Replies<'a> {
    stream: BufReader<UnixStream>,
    folder: &'a StateFolder,
    holder: LockHolder,
}

impl<'a> Replies<'a> {
    fn to(
        request: &Request,
        folder: &'a StateFolder,
        holder: LockHolder,
        timeout: Option<Duration>,
    ) -> Result<Option<Replies<'a>>> {
        let mut line = serde_json::to_vec(request).context("cannot encode the request")?;
        line.push(b'\n');
        let send = || {
            let Some(mut stream) = folder.connect_control(REPLY_TIMEOUT)? else {
                return Ok(None);
            };
            stream.set_read_timeout(timeout)?;
            stream.write_all(&line)?;
            let stream = BufReader::new(stream);
            Ok(Some(Replies {
                stream,
                folder,
                holder,
            }))
        };
        send().or_else(|error| none_if_closed(error, folder, holder))
    }

    /// `None` when the supervisor has closed the connection. Progress is printed, and a
    /// refusal is an error.
    pub fn next(&mut self) -> Result<Option<Reply>> {
        let Replies { folder, holder, .. } = *self;
        loop {
            let mut line = Vec::new();
            if let Err(error) = self.stream.read_until(b'\n', &mut line) {
                return none_if_closed(error, folder, holder);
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
                    let source = folder.source();
                    return Err(Error::unknown_app(&name, nearest.as_deref(), source));
                }
                reply => return Ok(Some(reply)),
            }
        }
    }
}

fn none_if_closed<T>(
    error: io::Error,
    folder: &StateFolder,
    holder: LockHolder,
) -> Result<Option<T>> {
    match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(None),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            Err(timed_out(folder, holder, REPLY_TIMEOUT))
        }
        _ => Err(anyhow!(
            "cannot reach zso ({holder}) for {}: {error}",
            folder.source()
        )
        .into()),
    }
}

fn timed_out(folder: &StateFolder, holder: LockHolder, waited: Duration) -> Error {
    Error::Failed(anyhow!(
        "zso ({holder}) for {} did not answer within {} s\n  \
         if it is suspended, send it CONT; if it hangs, send it KILL and run `zso stop`",
        folder.source(),
        waited.as_secs()
    ))
}
