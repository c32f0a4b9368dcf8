//! The one way off the loop, for work that may wait for a disk, the kernel or another process.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use mio::Waker;

type Task<T> = Box<dyn FnOnce() -> T + Send>;

/// Its threads are started as tasks need them, and then last.
pub struct Worker<T> {
    tasks: Sender<Task<T>>,
    queue: Arc<Mutex<Receiver<Task<T>>>>,
    /// With whether it is a task's result.
    outbox: Sender<(T, bool)>,
    results: Receiver<(T, bool)>,
    waker: Arc<Waker>,
    threads: usize,
    most_threads: usize,
    unfinished: usize,
}

impl<T: Send + 'static> Worker<T> {
    /// `waker` is rung after each task.
    pub fn new(most_threads: usize, waker: Arc<Waker>) -> Worker<T> {
        let ((tasks, queue), (outbox, results)) = (mpsc::channel(), mpsc::channel());
        Worker {
            tasks,
            queue: Arc::new(Mutex::new(queue)),
            outbox,
            results,
            waker,
            threads: 0,
            most_threads,
            unfinished: 0,
        }
    }

    /// Fails if there is no thread and none can be started.
    pub fn submit(&mut self, task: impl FnOnce() -> T + Send + 'static) -> io::Result<()> {
        self.find_thread()?;
        self.unfinished += 1;
        self.tasks.send(Box::new(task)).expect("it has the queue");
        Ok(())
    }

    /// As `submit`, but a machine that is out of threads gets the task done on the loop.
    pub fn run(&mut self, task: impl FnOnce() -> T + Send + 'static) {
        if self.find_thread().is_ok() {
            return self.submit(task).expect("there is a thread");
        }
        self.unfinished += 1;
        self.outbox
            .send((task(), true))
            .expect("it has the results");
        let _ = self.waker.wake();
    }

    /// For a thread that lasts and has several things to tell. They come out with the results.
    pub fn mailbox(&self) -> impl Fn(T) + Send + use<T> {
        let (outbox, waker) = (self.outbox.clone(), self.waker.clone());
        move |message| {
            if outbox.send((message, false)).is_ok() {
                let _ = waker.wake();
            }
        }
    }

    fn find_thread(&mut self) -> io::Result<()> {
        if self.threads <= self.unfinished && self.threads < self.most_threads {
            match self.start_thread() {
                Ok(()) => self.threads += 1,
                Err(error) if self.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn start_thread(&self) -> io::Result<()> {
        let (queue, outbox, waker) = (self.queue.clone(), self.outbox.clone(), self.waker.clone());
        let next = move || queue.lock().ok()?.recv().ok();
        let work = move || {
            while let Some(task) = next() {
                if outbox.send((task(), true)).is_ok() {
                    let _ = waker.wake();
                }
            }
        };
        thread::Builder::new().spawn(work).map(drop)
    }

    pub fn next_result(&mut self) -> Option<T> {
        let (result, is_of_task) = self.results.try_recv().ok()?;
        self.unfinished -= usize::from(is_of_task);
        Some(result)
    }
}

#[cfg(test)]
mod tests {
    use mio::{Events, Poll, Token};

    use super::*;

    #[test]
    fn a_task_that_hangs_holds_no_other_up() {
        let mut poll = Poll::new().unwrap();
        let mut worker = Worker::new(2, Waker::new(poll.registry(), Token(0)).unwrap().into());
        let (_release, hang) = mpsc::channel::<u8>();
        worker.run(move || hang.recv().unwrap_or(0));
        worker.run(|| 7);
        while poll.poll(&mut Events::with_capacity(1), None).is_err() {}
        assert_eq!(
            (worker.next_result(), worker.next_result()),
            (Some(7), None)
        );
    }
}
