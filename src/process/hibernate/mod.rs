//! Moves the private memory of a suspended process tree to a file, and back.
//!
//! No process ever runs with a page missing. Every thread is seized first and stays so, which
//! CONT cannot undo. A page is released only once the file is on the disk. The threads are let go
//! only when all pages are back, or after KILL; and if zso dies, the kernel kills them.
//!
//! A seized thread obeys only the thread that seized it, so each hibernation has one of its own,
//! and none waits for another.

mod hazards;
mod held;
mod image;
mod pages;
mod probe;
mod save;

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;
use std::{io, thread};

use self::held::Held;
pub use self::probe::check_hibernation;
use self::save::{Saving, Written};
use super::seize::become_tracer;
use super::tree::Tree;
use crate::sys::heap;

/// For a process to stop, and to show that it responds.
const TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_micros(500);

/// What a hibernation reports. Each but `Saved` is its last word.
pub enum HibernationEvent {
    /// This many bytes of memory have been freed.
    Saved(u64),
    /// The processes are whole, and still suspended.
    NotSaved(anyhow::Error),
    /// The same, after [`Hibernation::restore`].
    Restored,
    /// The processes lack their memory for good, and stand still until they are killed.
    Lost(anyhow::Error),
}

/// One hibernation of one tree. To drop it kills the processes, unless they are whole.
pub struct Hibernation(Sender<Message>);

enum Message {
    Restore,
    Discard,
    Written(anyhow::Result<Written>),
}

/// Why a save has ended early.
enum Interruption {
    Restore,
    Discard,
    Failure(anyhow::Error),
}

impl From<anyhow::Error> for Interruption {
    fn from(error: anyhow::Error) -> Interruption {
        Interruption::Failure(error)
    }
}

impl Hibernation {
    /// Saves `tree`, which has been told to stop, to a nameless file in `folder`.
    pub fn begin(
        tree: Tree,
        folder: PathBuf,
        has_adoption_filter: bool,
        report: impl Fn(HibernationEvent) + Send + 'static,
    ) -> io::Result<Hibernation> {
        let (sender, receiver) = mpsc::channel();
        let inbox = Inbox {
            sender: sender.clone(),
            receiver,
        };
        let saving = Saving {
            folder,
            has_adoption_filter,
        };
        thread::Builder::new().spawn(move || run(tree, saving, &inbox, report))?;
        Ok(Hibernation(sender))
    }

    /// Puts the memory back. It does not wait for the disk to take a save that is under way.
    pub fn restore(&self) {
        // The save may just have failed, which has the same effect.
        let _ = self.0.send(Message::Restore);
    }
}

impl Drop for Hibernation {
    fn drop(&mut self) {
        let _ = self.0.send(Message::Discard);
    }
}

fn run(tree: Tree, saving: Saving, inbox: &Inbox, report: impl Fn(HibernationEvent)) {
    let mut held = Held::default();
    let end = match save(&mut held, tree, saving, inbox) {
        Ok(bytes) => {
            heap::trim();
            report(HibernationEvent::Saved(bytes));
            inbox.wait()
        }
        Err(interruption) => interruption,
    };
    let event = match end {
        Interruption::Discard => return,
        Interruption::Restore => HibernationEvent::Restored,
        Interruption::Failure(error) => HibernationEvent::NotSaved(error),
    };
    match held.restore() {
        // To free the file takes a while, which the app need not wait for.
        Ok(_image) => report(event),
        Err(error) => {
            // So the cause is known before the processes end.
            report(HibernationEvent::Lost(error));
            while !matches!(inbox.wait(), Interruption::Discard) {}
        }
    }
}

fn save(held: &mut Held, tree: Tree, saving: Saving, inbox: &Inbox) -> Result<u64, Interruption> {
    become_tracer()?;
    let targets = held.seize(tree, inbox)?;
    let sender = inbox.sender.clone();
    let _writer = saving.begin(targets, move |it| drop(sender.send(Message::Written(it))))?;
    let written = match inbox.receiver.recv() {
        Ok(Message::Written(result)) => result?,
        Ok(Message::Restore) => return Err(Interruption::Restore),
        Ok(Message::Discard) | Err(_) => return Err(Interruption::Discard),
    };
    let bytes = written.bytes;
    held.release(written, inbox).map(|()| bytes)
}

struct Inbox {
    sender: Sender<Message>,
    receiver: Receiver<Message>,
}

impl Inbox {
    fn check(&self) -> Result<(), Interruption> {
        match self.receiver.try_recv() {
            Err(TryRecvError::Empty) | Ok(Message::Written(_)) => Ok(()),
            Ok(Message::Restore) => Err(Interruption::Restore),
            Ok(Message::Discard) | Err(TryRecvError::Disconnected) => Err(Interruption::Discard),
        }
    }

    fn wait(&self) -> Interruption {
        match self.receiver.recv() {
            Ok(Message::Written(_)) => self.wait(),
            Ok(Message::Restore) => Interruption::Restore,
            Ok(Message::Discard) | Err(_) => Interruption::Discard,
        }
    }
}
