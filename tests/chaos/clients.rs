//! The clients, and the account of what they lost. Anything but the app's whole answer is a loss.
//!
//! They crowd round a few apps at a time, so that those are busy while the others freeze and sleep.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use fastrand::Rng;

use crate::apps::{Door, name};
use crate::cuts::Cuts;
use crate::kills::Kill;
use crate::rig::{DEADLINE, Project};
use crate::traffic::{Kind, Visit, draw_length};
use crate::waits::Waits;

/// The most datagrams that are unanswered at once. A default receive buffer holds about 250.
const WINDOW: usize = 64;

/// Names one connection or datagram, whose request is `/TICKET`.
pub type Ticket = u64;

pub struct Crowd {
    doors: Vec<Door>,
    popular: [AtomicUsize; 6],
    remaining: AtomicU64,
    waiting: Mutex<BTreeMap<Ticket, Client>>,
    window: AtomicUsize,
    served: AtomicU64,
    datagrams_served: AtomicU64,
    drain_timeout: Duration,
    recalled: AtomicBool,
    waits: Mutex<Waits>,
    cuts: Mutex<Cuts>,
    lost_to_kills: AtomicU64,
    /// Those that have yet to be held against the kills.
    losses: Mutex<Vec<Loss>>,
    kills: Mutex<Vec<Kill>>,
}

#[derive(Clone, Copy)]
pub struct Client {
    pub app: usize,
    /// The peer that the app sees if nothing is between them: a port, or on a Unix socket a pid.
    pub origin: Option<u32>,
    pub kind: Kind,
}

pub struct Loss {
    pub visit: Visit,
    pub error: io::Error,
}

impl Loss {
    fn of(visit: &Visit, error: io::Error) -> Loss {
        let mut visit = visit.clone();
        visit.during.end = Instant::now();
        Loss { visit, error }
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
    pub fn new(
        doors: Vec<Door>,
        connections: u64,
        bound: Duration,
        drain_timeout: Duration,
    ) -> Crowd {
        Crowd {
            popular: std::array::from_fn(|place| (place % doors.len()).into()),
            cuts: Cuts::new(doors.len(), drain_timeout).into(),
            doors,
            remaining: connections.into(),
            waiting: Mutex::default(),
            window: WINDOW.into(),
            served: 0.into(),
            datagrams_served: 0.into(),
            drain_timeout,
            recalled: false.into(),
            waits: Waits::new(bound, drain_timeout).into(),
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
        rng.usize(..self.doors.len())
    }

    pub fn app_with_a_long_connection(&self, rng: &mut Rng) -> Option<usize> {
        let mut clients = self.waiting();
        clients.retain(|_, client| client.kind != Kind::Request);
        rng.choice(clients.values()).map(|client| client.app)
    }

    /// The clients that have come and have no answer yet.
    pub fn waiting(&self) -> BTreeMap<Ticket, Client> {
        self.waiting.lock().unwrap().clone()
    }

    /// Makes the long connections end now, for as long as `action` takes.
    pub fn without_long_connections<T>(&self, action: impl FnOnce() -> T) -> T {
        self.recalled.store(true, SeqCst);
        let result = action();
        self.recalled.store(false, SeqCst);
        result
    }

    /// One client's life. Its connections are all long ones, or all of one request.
    pub fn visit(&self, udp: &UdpSocket, stays_long: bool, mut rng: Rng) {
        let is_recalled = || self.recalled.load(SeqCst) || self.is_done();
        loop {
            if stays_long {
                thread::sleep(Duration::from_millis(rng.u64(..200)));
            }
            let next = (self.remaining).fetch_update(SeqCst, SeqCst, |n| n.checked_sub(1));
            let Ok(ticket) = next else { return };
            if rng.u8(..200) == 0 {
                self.popular[rng.usize(..self.popular.len())].store(self.any_app(&mut rng), SeqCst);
            }
            let (app, began) = (self.busy_app(&mut rng), Instant::now());
            let kind = match self.doors[app] {
                Door::Stream(_) if stays_long => Kind::draw_long(&mut rng),
                _ => Kind::Request,
            };
            let mut visit = Visit::new(app, ticket, kind, began);
            let arrive = |origin| {
                (self.waiting.lock().unwrap()).insert(ticket, Client { app, origin, kind });
            };
            let outcome = match &self.doors[app] {
                Door::Stream(address) => {
                    let leave_at = began + draw_length(self.drain_timeout, &mut rng);
                    let stays = || Instant::now() < leave_at && !is_recalled();
                    visit.make(address, arrive, stays, &mut rng)
                }
                Door::Udp(address) => self.within_window(|| {
                    send(udp, *address, ticket)?;
                    arrive(None);
                    receive(udp, ticket, || {
                        self.excuses(&Loss::of(&visit, io::Error::other("silence")))
                    })?;
                    visit.wait = Some(began..Instant::now());
                    Ok(())
                }),
            };
            self.waiting.lock().unwrap().remove(&ticket);
            visit.during.end = Instant::now();
            self.waits.lock().unwrap().record(&visit);
            match outcome {
                Ok(()) => {
                    if self.served.fetch_add(1, SeqCst) % 100_000 == 99_999 {
                        println!("so far: {self}");
                    }
                }
                Err(error) => {
                    self.losses.lock().unwrap().push(Loss::of(&visit, error));
                    // Refusals are so quick that they would use up the run while zso is dead.
                    thread::sleep(Duration::from_millis(100));
                }
            }
        }
    }

    fn within_window(&self, exchange: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        while (self.window)
            .fetch_update(SeqCst, SeqCst, |room| room.checked_sub(1))
            .is_err()
        {
            thread::sleep(Duration::from_millis(1));
        }
        let outcome = exchange();
        self.window.fetch_add(1, SeqCst);
        self.datagrams_served
            .fetch_add(outcome.is_ok().into(), SeqCst);
        outcome
    }

    fn excuses(&self, loss: &Loss) -> bool {
        self.kills
            .lock()
            .unwrap()
            .iter()
            .any(|kill| kill.explains(loss, self.drain_timeout))
    }

    /// How many clients a killed app had in its queue, and how many the apps of a killed zso held.
    pub fn outlived_kills(&self) -> (usize, usize) {
        let kills = self.kills.lock().unwrap();
        kills.iter().fold((0, 0), |sums, kill| match kill {
            Kill::App { queued, .. } => (sums.0 + queued, sums.1),
            Kill::Zso { held, .. } => (sums.0, sums.1 + held.len()),
        })
    }

    pub fn note(&self, kill: Kill) {
        self.kills.lock().unwrap().push(kill);
    }

    /// Adds what a zso has counted, at the end of its life.
    pub fn note_counted_cuts(&self, counts: &[u64]) {
        self.cuts.lock().unwrap().add_counted(counts);
    }

    /// Not to be called during a kill.
    pub fn assert_nothing_lost(&self, project: &Project) {
        let losses = std::mem::take(&mut *self.losses.lock().unwrap());
        for loss in losses {
            if self.excuses(&loss) {
                self.lost_to_kills.fetch_add(1, SeqCst);
            } else if !self.cuts.lock().unwrap().admit(&loss, project) {
                let what = format!("was lost: {}", loss.error);
                self.fail(project, &loss.visit, &what);
            }
        }
    }

    /// The checks that need the whole run.
    pub fn assert_cuts_counted_and_waits_bounded(&self, project: &Project) {
        let uncounted = self.cuts.lock().unwrap().uncounted();
        if let Some((visit, what)) = uncounted {
            self.fail(project, &visit, &what);
        }
        let stalled = (self.waits.lock().unwrap()).judge(&self.kills.lock().unwrap());
        if let Some((visit, what)) = stalled {
            self.fail(project, &visit, &what);
        }
    }

    fn fail(&self, project: &Project, visit: &Visit, what: &str) -> ! {
        let (name, Range { start, end }) = (name(visit.app), &visit.during);
        panic!(
            "client {} of {name} ({:?}), which came at {} and stayed {:?}, {what}\n\
             until then: {self}\n{}\n{}",
            visit.ticket,
            visit.kind,
            humantime::format_rfc3339_millis(std::time::SystemTime::now() - start.elapsed()),
            *end - *start,
            project.zso(&format!("status {name}")).output(),
            project.zso(&format!("logs {name} -n 60")).output(),
        );
    }
}

/// The socket is connected so that it hears of a closed port.
fn send(udp: &UdpSocket, address: SocketAddr, ticket: Ticket) -> io::Result<()> {
    udp.connect(address)?;
    udp.send(format!("/{ticket}").as_bytes()).map(drop)
}

/// Nothing announces the loss of a datagram, so the wait also ends once a kill would explain it.
fn receive(udp: &UdpSocket, ticket: Ticket, is_excused: impl Fn() -> bool) -> io::Result<()> {
    let (began, echo, mut buffer) = (Instant::now(), format!(" /{ticket}"), [0; 64]);
    udp.set_read_timeout(Some(Duration::from_millis(100)))?;
    loop {
        match udp.recv(&mut buffer) {
            Ok(length) if buffer[..length].ends_with(echo.as_bytes()) => return Ok(()),
            // The late answer to one that was given up.
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            Err(_) if is_excused() => return Err(io::Error::other("no answer")),
            Err(error) if began.elapsed() > DEADLINE => return Err(error),
            Err(_) => {}
        }
    }
}

impl fmt::Display for Crowd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} clients served, {:?} of them on UDP, {:?} lost to kills; {}; {}",
            self.served,
            self.datagrams_served,
            self.lost_to_kills,
            self.cuts.lock().unwrap(),
            self.waits.lock().unwrap()
        )
    }
}
