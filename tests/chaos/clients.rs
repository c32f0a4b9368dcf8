//! The clients, and the account of what they lost. Anything but the app's whole answer is a loss.
//!
//! They crowd round a few apps at a time, so that those are busy while the others freeze and sleep.

use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use fastrand::Rng;

use crate::apps::name;
use crate::rig::{Address, Project};

pub struct Crowd {
    addresses: Vec<Address>,
    popular: [AtomicUsize; 6],
    remaining: AtomicU64,
    served: AtomicU64,
    longest_wait_ms: AtomicU64,
    lost_to_kills: AtomicU64,
    /// Those that have yet to be held against the kills.
    losses: Mutex<Vec<Loss>>,
    kills: Mutex<Vec<Kill>>,
}

struct Loss {
    app: usize,
    during: Range<Instant>,
    error: io::Error,
}

pub struct Kill {
    /// `None` for zso itself.
    pub app: Option<usize>,
    /// Until the app's processes were dead, or the next zso ran.
    pub during: Range<Instant>,
}

impl Kill {
    /// No kill excuses a hang, and an app's does not close its sockets.
    fn explains(&self, loss: &Loss) -> bool {
        let coincides = loss.during.start < self.during.end && self.during.start < loss.during.end;
        coincides
            && match loss.error.kind() {
                ErrorKind::WouldBlock | ErrorKind::TimedOut => false,
                ErrorKind::ConnectionRefused | ErrorKind::NotFound => self.app.is_none(),
                _ => self.app.is_none_or(|app| app == loss.app),
            }
    }
}

/// Sends the clients home when dropped, so that a failure ends the run.
pub struct Dismissal<'a>(&'a Crowd);

impl Drop for Dismissal<'_> {
    fn drop(&mut self) {
        self.0.remaining.store(0, SeqCst);
    }
}

impl Crowd {
    pub fn new(addresses: Vec<Address>, connections: u64) -> Crowd {
        Crowd {
            popular: std::array::from_fn(|place| (place % addresses.len()).into()),
            addresses,
            remaining: connections.into(),
            served: 0.into(),
            longest_wait_ms: 0.into(),
            lost_to_kills: 0.into(),
            losses: Mutex::default(),
            kills: Mutex::default(),
        }
    }

    pub fn dismissal(&self) -> Dismissal<'_> {
        Dismissal(self)
    }

    pub fn is_done(&self) -> bool {
        self.remaining.load(SeqCst) == 0
    }

    pub fn busy_app(&self, rng: &mut Rng) -> usize {
        self.popular[rng.usize(..self.popular.len())].load(SeqCst)
    }

    pub fn any_app(&self, rng: &mut Rng) -> usize {
        rng.usize(..self.addresses.len())
    }

    /// One client's life.
    pub fn visit(&self, mut rng: Rng) {
        while (self
            .remaining
            .fetch_update(SeqCst, SeqCst, |n| n.checked_sub(1)))
        .is_ok()
        {
            if rng.u8(..200) == 0 {
                self.popular[rng.usize(..self.popular.len())].store(self.any_app(&mut rng), SeqCst);
            }
            let (app, began) = (self.busy_app(&mut rng), Instant::now());
            match ask(&self.addresses[app], &mut rng) {
                Ok(()) => {
                    if self.served.fetch_add(1, SeqCst) % 100_000 == 99_999 {
                        println!("so far: {self}");
                    }
                    (self.longest_wait_ms).fetch_max(began.elapsed().as_millis() as u64, SeqCst);
                }
                Err(error) => {
                    let during = began..Instant::now();
                    (self.losses.lock().unwrap()).push(Loss { app, during, error });
                    // Refusals are so quick that they would use up the run while zso is dead.
                    thread::sleep(Duration::from_millis(100));
                }
            }
        }
    }

    pub fn note(&self, kill: Kill) {
        self.kills.lock().unwrap().push(kill);
    }

    /// Not to be called during a kill.
    pub fn assert_nothing_lost(&self, project: &Project) {
        let losses = std::mem::take(&mut *self.losses.lock().unwrap());
        for loss in losses {
            if (self.kills.lock().unwrap().iter()).any(|kill| kill.explains(&loss)) {
                self.lost_to_kills.fetch_add(1, SeqCst);
                continue;
            }
            let (name, Range { start, end }) = (name(loss.app), loss.during);
            panic!(
                "a client of {name} that came at {} was lost after {:?}: {}\nuntil then: {self}\n{}\n{}",
                humantime::format_rfc3339_millis(std::time::SystemTime::now() - start.elapsed()),
                end - start,
                loss.error,
                project.zso(&format!("status {name}")).output(),
                project.zso(&format!("logs {name} -n 40")).output(),
            );
        }
    }
}

/// One client in fifty hesitates between its connection and its request.
fn ask(address: &Address, rng: &mut Rng) -> io::Result<()> {
    let mut connection = address.try_connect()?;
    if rng.u8(..50) == 0 {
        thread::sleep(Duration::from_millis(rng.u64(..30)));
    }
    (connection.socket).write_all(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
    match connection.try_reply()? {
        reply if reply.status == 200 => Ok(()),
        reply => Err(io::Error::other(format!("{reply:?}"))),
    }
}

impl fmt::Display for Crowd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} connections served, {:?} lost to kills, longest wait {:?} ms",
            self.served, self.lost_to_kills, self.longest_wait_ms
        )
    }
}
