//! The clients, and the account of what they lost. Anything but the app's whole answer is a loss.
//!
//! They crowd round a few apps at a time, so that those are busy while the others freeze and sleep.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};
use std::{fmt, process, thread};

use fastrand::Rng;

use crate::apps::{Door, name};
use crate::kills::Kill;
use crate::rig::{Address, DEADLINE, Project};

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
    longest_wait_ms: AtomicU64,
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
}

pub struct Loss {
    pub app: usize,
    pub ticket: Ticket,
    pub during: Range<Instant>,
    pub error: io::Error,
}

/// Sends the clients home when dropped, so that a failure ends the run.
pub struct Dismissal<'a>(&'a Crowd);

impl Drop for Dismissal<'_> {
    fn drop(&mut self) {
        self.0.remaining.store(0, SeqCst);
    }
}

impl Crowd {
    pub fn new(doors: Vec<Door>, connections: u64) -> Crowd {
        Crowd {
            popular: std::array::from_fn(|place| (place % doors.len()).into()),
            doors,
            remaining: connections.into(),
            waiting: Mutex::default(),
            window: WINDOW.into(),
            served: 0.into(),
            datagrams_served: 0.into(),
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
        rng.usize(..self.doors.len())
    }

    /// The clients that have come and have no answer yet.
    pub fn waiting(&self) -> BTreeMap<Ticket, Client> {
        self.waiting.lock().unwrap().clone()
    }

    /// One client's life.
    pub fn visit(&self, udp: &UdpSocket, mut rng: Rng) {
        while let Ok(ticket) = (self.remaining).fetch_update(SeqCst, SeqCst, |n| n.checked_sub(1)) {
            if rng.u8(..200) == 0 {
                self.popular[rng.usize(..self.popular.len())].store(self.any_app(&mut rng), SeqCst);
            }
            let (app, began) = (self.busy_app(&mut rng), Instant::now());
            let loss = |error| Loss {
                app,
                ticket,
                during: began..Instant::now(),
                error,
            };
            let arrive = |origin| {
                (self.waiting.lock().unwrap()).insert(ticket, Client { app, origin });
            };
            let outcome = match &self.doors[app] {
                Door::Stream(address) => ask(address, ticket, arrive, &mut rng),
                Door::Udp(address) => self.within_window(|| {
                    send(udp, *address, ticket)?;
                    arrive(None);
                    receive(udp, ticket, || {
                        self.excuses(&loss(io::Error::other("silence")))
                    })
                }),
            };
            self.waiting.lock().unwrap().remove(&ticket);
            match outcome {
                Ok(()) => {
                    if self.served.fetch_add(1, SeqCst) % 100_000 == 99_999 {
                        println!("so far: {self}");
                    }
                    (self.longest_wait_ms).fetch_max(began.elapsed().as_millis() as u64, SeqCst);
                }
                Err(error) => {
                    self.losses.lock().unwrap().push(loss(error));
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
            .any(|kill| kill.explains(loss))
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

    /// Not to be called during a kill.
    pub fn assert_nothing_lost(&self, project: &Project) {
        let losses = std::mem::take(&mut *self.losses.lock().unwrap());
        for loss in losses {
            if self.excuses(&loss) {
                self.lost_to_kills.fetch_add(1, SeqCst);
                continue;
            }
            let (name, Range { start, end }) = (name(loss.app), loss.during);
            panic!(
                "client {} of {name} that came at {} was lost after {:?}: {}\nuntil then: {self}\n{}\n{}",
                loss.ticket,
                humantime::format_rfc3339_millis(std::time::SystemTime::now() - start.elapsed()),
                end - start,
                loss.error,
                project.zso(&format!("status {name}")).output(),
                project.zso(&format!("logs {name} -n 40")).output(),
            );
        }
    }
}

/// One client in fifty hesitates before its request, and as many in the middle of it.
fn ask(
    address: &Address,
    ticket: Ticket,
    arrive: impl Fn(Option<u32>),
    rng: &mut Rng,
) -> io::Result<()> {
    let mut connection = address.try_connect()?;
    let local = connection.socket.local_addr()?.as_socket();
    arrive(Some(
        local.map_or(process::id(), |local| local.port().into()),
    ));
    let request = format!("GET /{ticket} HTTP/1.0\r\nHost: localhost\r\n\r\n");
    let (early, late) = request.split_at(match rng.u8(..50) {
        0 => 0,
        1 => request.find("Host").unwrap(),
        _ => request.len(),
    });
    connection.socket.write_all(early.as_bytes())?;
    if !late.is_empty() {
        thread::sleep(Duration::from_millis(rng.u64(..30)));
        connection.socket.write_all(late.as_bytes())?;
    }
    match connection.try_reply()? {
        reply if reply.status == 200 => Ok(()),
        reply => Err(io::Error::other(format!("{reply:?}"))),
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
            "{:?} clients served, {:?} of them on UDP, {:?} lost to kills, longest wait {:?} ms",
            self.served, self.datagrams_served, self.lost_to_kills, self.longest_wait_ms
        )
    }
}
