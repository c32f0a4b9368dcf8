//! A bounded queue of lines with a writer thread behind it. `push` never waits for I/O.
//!
//! When the queue is full, the apps that wrote most lose their oldest lines. So a flood from one
//! app never drops the newest lines of any app.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use nix::sys::signal::{SigSet, SigmaskHow};

use super::line::{Origin, count_lines};

const STACK_SIZE: usize = 128 << 10;
/// A chunk's own size and the allocator's share, so that many short lines count too.
const CHUNK_OVERHEAD: usize = 96;

/// Whole lines of one origin.
pub(super) struct Chunk {
    pub origin: Origin,
    /// How many lines were dropped just before these.
    pub dropped: u64,
    pub lines: Vec<u8>,
}

impl Chunk {
    fn size(&self) -> usize {
        self.lines.len() + CHUNK_OVERHEAD
    }
}

/// Runs on the writer thread, and may block.
pub(super) trait Sink: Send {
    fn write(&mut self, batch: Vec<Chunk>);
}

#[derive(Clone)]
pub(super) struct LogQueue(Arc<QueueInner>);

struct QueueInner {
    thread_name: &'static str,
    cap: usize,
    state: Mutex<QueueState>,
    sink: Mutex<Box<dyn Sink>>,
    filled: Condvar,
    emptied: Condvar,
}

#[derive(Default)]
struct QueueState {
    chunks: Vec<Chunk>,
    size: usize,
    has_thread: bool,
    writing: bool,
}

impl LogQueue {
    pub fn new(thread_name: &'static str, cap: usize, sink: impl Sink + 'static) -> LogQueue {
        LogQueue(Arc::new(QueueInner {
            thread_name,
            cap,
            state: Mutex::default(),
            sink: Mutex::new(Box::new(sink)),
            filled: Condvar::new(),
            emptied: Condvar::new(),
        }))
    }

    pub fn push(&self, origin: Origin, mut lines: Vec<u8>) {
        if lines.is_empty() {
            return;
        }
        lines.shrink_to_fit();
        let chunk = Chunk {
            origin,
            dropped: 0,
            lines,
        };
        let mut state = lock(&self.0.state);
        let is_waiting = state.chunks.is_empty() && !state.writing;
        state.size += chunk.size();
        state.chunks.push(chunk);
        if state.size > self.0.cap {
            state.chunks = drop_oldest(mem::take(&mut state.chunks), self.0.cap / 2);
            state.size = state.chunks.iter().map(Chunk::size).sum();
        }
        self.ensure_thread(&mut state);
        drop(state);
        if is_waiting {
            self.0.filled.notify_one();
        }
    }

    /// Roughly the bytes that wait for the writer.
    pub fn size(&self) -> usize {
        lock(&self.0.state).size
    }

    pub fn flush(&self, timeout: Duration) {
        let mut state = lock(&self.0.state);
        self.ensure_thread(&mut state);
        let busy = |state: &mut QueueState| state.writing || !state.chunks.is_empty();
        drop(self.0.emptied.wait_timeout_while(state, timeout, busy));
    }

    /// If the machine has no thread to spare, the lines wait and the next call tries again.
    fn ensure_thread(&self, state: &mut QueueState) {
        if state.has_thread || state.chunks.is_empty() {
            return;
        }
        // A thread inherits its mask, so it never has a moment in which it could take a
        // signal that is meant for the loop.
        let Ok(mask) = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK) else {
            return;
        };
        let shared = self.0.clone();
        state.has_thread = thread::Builder::new()
            .name(self.0.thread_name.into())
            .stack_size(STACK_SIZE)
            .spawn(move || shared.write_forever())
            .is_ok();
        let _ = mask.thread_set_mask();
    }
}

impl QueueInner {
    fn write_forever(&self) {
        let mut sink = lock(&self.sink);
        loop {
            let mut state = lock(&self.state);
            state.writing = false;
            if state.chunks.is_empty() {
                self.emptied.notify_all();
            }
            let mut state = self
                .filled
                .wait_while(state, |state| state.chunks.is_empty())
                .unwrap_or_else(PoisonError::into_inner);
            state.writing = true;
            state.size = 0;
            // The list itself goes along, so an idle queue holds no memory.
            let batch = mem::take(&mut state.chunks);
            drop(state);
            sink.write(batch);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Cuts `chunks` down to about `target`, by allowing every origin the same share of its
/// newest lines.
fn drop_oldest(chunks: Vec<Chunk>, target: usize) -> Vec<Chunk> {
    let mut sizes = HashMap::<Origin, usize>::new();
    for chunk in &chunks {
        *sizes.entry(chunk.origin.clone()).or_default() += chunk.size();
    }
    let mut share = target;
    while sizes.values().map(|&w| w.min(share)).sum::<usize>() > target {
        share /= 2;
    }

    let mut gaps = HashMap::<Origin, u64>::new();
    let mut kept = Vec::new();
    for mut chunk in chunks {
        let left = sizes.entry(chunk.origin.clone()).or_default();
        let excess = left.saturating_sub(share);
        *left -= chunk.size();
        let newest = *left == 0;
        if excess >= chunk.lines.len() && !newest {
            *gaps.entry(chunk.origin).or_default() += chunk.dropped + count_lines(&chunk.lines);
            continue;
        }
        // Cutting before the line that `excess` falls in always leaves the last line.
        let within = excess.min(chunk.lines.len() - 1);
        let cut = memchr::memrchr(b'\n', &chunk.lines[..within]).map_or(0, |end| end + 1);
        chunk.dropped += count_lines(&chunk.lines[..cut]);
        chunk.dropped += gaps.remove(&chunk.origin).unwrap_or(0);
        chunk.lines.drain(..cut);
        chunk.lines.shrink_to_fit();
        kept.push(chunk);
    }
    kept
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{SyncSender, sync_channel};

    use super::super::LogName;
    use super::*;

    /// Blocks until the test takes the chunk, as a stuck disk would.
    impl Sink for SyncSender<Chunk> {
        fn write(&mut self, batch: Vec<Chunk>) {
            for chunk in batch {
                let _ = self.send(chunk);
            }
        }
    }

    fn app(name: &str) -> Origin {
        Origin::App(LogName {
            app: name.into(),
            size: None,
        })
    }

    #[test]
    fn a_stuck_writer_costs_a_flood_its_oldest_lines_and_nobody_their_last_words() {
        const CAP: usize = 64 << 10;
        let (sink, written) = sync_channel(0);
        let queue = LogQueue::new("test", CAP, sink);
        for n in 0..20_000 {
            if n == 5_000 {
                queue.push(app("quiet"), b"panic\n".to_vec());
            }
            queue.push(app("loud"), format!("{n}\n{n}\n").into_bytes());
            assert!(queue.size() <= CAP);
        }
        queue.flush(Duration::ZERO);

        let (mut seen, mut dropped, mut quiet) = (0, 0, Vec::new());
        for chunk in written.iter() {
            if chunk.origin == app("quiet") {
                quiet.extend(chunk.lines);
                continue;
            }
            seen += count_lines(&chunk.lines);
            dropped += chunk.dropped;
            if chunk.lines == b"19999\n19999\n" {
                break;
            }
        }
        assert_eq!(quiet, b"panic\n");
        assert!(dropped > 0);
        assert_eq!(seen + dropped, 40_000);
    }
}
