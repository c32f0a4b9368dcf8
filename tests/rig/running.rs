//! A command that a test started, and how it ended. No wait here is without a deadline.

use std::io::Read;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use nix::sys::signal::Signal;

use super::{assert_mentions, processes, wait_for, wait_until};

/// Killed when dropped.
pub struct Running {
    line: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    pub fn spawn(command: &mut Command) -> Running {
        Running::with_input(command, Stdio::null())
    }

    pub fn with_input(command: &mut Command, input: impl Into<Stdio>) -> Running {
        let mut running = Running::start(command, input.into());
        running.stdout = Capture::of(running.child.stdout.take().unwrap());
        running.stderr = Capture::of(running.child.stderr.take().unwrap());
        running
    }

    /// Its output goes to pipes that stay open and that nobody reads.
    pub fn unread(command: &mut Command) -> Running {
        Running::start(command, Stdio::null())
    }

    fn start(command: &mut Command, input: Stdio) -> Running {
        let words: Vec<_> = command.get_args().collect();
        let line = format!("{:?} {words:?}", command.get_program());
        let child = command
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {line}: {error}"));
        Running {
            line,
            child,
            stdout: Capture::default(),
            stderr: Capture::default(),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        processes::signal(self.pid(), signal);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Both streams, so far.
    pub fn output(&self) -> String {
        self.stdout.text() + &self.stderr.text()
    }

    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        let what = format!("{} to print {text:?}", self.line);
        wait_until(&what, || self.output().contains(text));
    }

    /// Waits as a shell's `$(…)` does: for the exit, and until nobody holds the pipes.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        let status = wait_for(&format!("{} to exit", self.line), || {
            self.child.try_wait().unwrap()
        });
        wait_until(&format!("the output of {} to end", self.line), || {
            self.stdout.has_ended() && self.stderr.has_ended()
        });
        Outcome {
            line: self.line.clone(),
            status,
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- {}\n{}", self.line, ending(&self.output()));
        }
    }
}

/// As much of a log as is worth printing with a failure.
pub(super) fn ending(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(40)..].join("\n")
}

#[derive(Default)]
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Capture {
    fn of(mut pipe: impl Read + Send + 'static) -> Capture {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = Arc::clone(&bytes);
        let reader = Some(thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                sink.lock().unwrap().extend_from_slice(&buffer[..length]);
            }
        }));
        Capture { bytes, reader }
    }

    fn has_ended(&self) -> bool {
        self.reader.as_ref().is_none_or(JoinHandle::is_finished)
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}

#[derive(Debug)]
pub struct Outcome {
    line: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Outcome {
        let (line, output) = (&self.line, self.output());
        assert_eq!(self.status.code(), Some(code), "{line} printed:\n{output}");
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Outcome {
        self.exits(0)
    }

    /// Asserts that stderr has each of `parts`.
    #[track_caller]
    pub fn complains(self, parts: &[&str]) -> Outcome {
        assert_mentions(&self.stderr, parts);
        self
    }

    /// Asserts that one stream or the other has each of `parts`.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Outcome {
        assert_mentions(&self.output(), parts);
        self
    }

    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}
