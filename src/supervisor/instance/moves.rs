//! Moves an instance to the other lane. `process/mover.rs` does it, off the loop.

use std::io;
use std::os::fd::BorrowedFd;

use super::Instance;
use crate::process::{ListenerSwap, move_listeners};
use crate::supervisor::context::{Context, Finished};
use crate::supervisor::sockets::bound_app::BoundApp;

impl Instance {
    /// Unless it fails here, the result comes as [`Finished::Move`].
    pub fn begin_move(&self, app: &BoundApp, cx: &mut Context) -> io::Result<()> {
        let copy = |socket: Option<BorrowedFd<'_>>| {
            socket.ok_or(io::ErrorKind::NotFound)?.try_clone_to_owned()
        };
        let swaps = app.listeners.iter().map(|listener| {
            Ok(ListenerSwap {
                old: copy(listener.instance_socket(self.lane()))?,
                new: copy(listener.next_socket(self.lane()))?,
            })
        });
        let swaps = swaps.collect::<io::Result<Vec<_>>>()?;
        let (id, tree, has_filter) = (self.id(), self.tree(cx), self.binds.has_filter());
        (cx.tracer).submit(move || Finished::Move(id, move_listeners(tree, &swaps, has_filter)))
    }

    /// Returns whether its lane has changed. One that was started aside has only got its own.
    pub fn end_move(&mut self, app: &mut BoundApp) -> bool {
        let mut was_aside = false;
        for listener in &mut app.listeners {
            was_aside |= listener.close_aside(self.lane());
        }
        if !was_aside {
            self.handle.lane = !self.lane();
        }
        !was_aside
    }
}
