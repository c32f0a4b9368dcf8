//! Kills, and exactly which clients each of them may lose.
//!
//! | Killed | May be lost                                                                        |
//! |--------|------------------------------------------------------------------------------------|
//! | An app | Those that its processes had taken, and under `proxy` those in their own queue     |
//! | zso    | Those that were queued or relayed, or came before the next zso ran                 |

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::Signal;

use crate::apps::{Apps, name};
use crate::clients::{Crowd, Loss, Ticket};
use crate::ledger::Ledger;
use crate::rig::{Project, processes, wait_until};
use crate::traffic::overlap;

pub enum Kill {
    App {
        app: usize,
        held: BTreeSet<Ticket>,
        /// For as long as zso could relay a client to a listener of the killed.
        upstream: Option<Range<Instant>>,
        /// How many clients were in zso's queue, and so have to be served.
        queued: usize,
    },
    Zso {
        /// Until the next zso ran.
        during: Range<Instant>,
        /// The clients that an app had to itself, and so has to serve.
        held: BTreeSet<Ticket>,
    },
}

impl Kill {
    /// No kill excuses a hang or a wrong peer, and an app's does not close its sockets.
    pub fn explains(&self, Loss { visit, error }: &Loss, drain_timeout: Duration) -> bool {
        let meets = |span| overlap(&visit.during, span);
        match (self, error.kind()) {
            (_, ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::InvalidData) => false,
            // The count of its last cuts dies with it.
            (Kill::Zso { during, held }, _) => {
                meets(during) && (!held.contains(&visit.ticket) || visit.may_be_cut(drain_timeout))
            }
            (Kill::App { .. }, ErrorKind::ConnectionRefused | ErrorKind::NotFound) => false,
            (
                Kill::App {
                    app,
                    held,
                    upstream,
                    ..
                },
                _,
            ) => {
                *app == visit.app
                    && (held.contains(&visit.ticket) || upstream.as_ref().is_some_and(meets))
            }
        }
    }

    /// Nothing is killed if the app has no process, or it cannot be told what they hold.
    pub fn of_app(
        project: &Project,
        apps: &Apps,
        app: usize,
        crowd: &Crowd,
        rng: &mut Rng,
    ) -> Option<Kill> {
        let ledger = Ledger::of(project, app);
        let closed = ledger.close()?;
        // A queue builds up meanwhile.
        sleep(Duration::from_millis(rng.u64(..5)));
        let mark = format!("ZSO_APP={}\0", name(app));
        let mut pids = project.processes();
        pids.retain(|&pid| processes::read(pid, "environ").contains(&mark));

        let mut waiting = crowd.waiting();
        waiting.retain(|_, client| client.app == app);
        let taken = ledger.taken(|ticket| waiting.contains_key(&ticket));
        // Under `connection` a process is born with its client, and takes no lock to name it.
        pids.retain(|&pid| {
            let line = processes::read(pid, "cmdline");
            let program = line.split('\0').next().unwrap();
            (program.ends_with("/test-server") || program == "test-server")
                && !line.contains("--one-client")
                || taken.iter().any(|taken| taken.pid == pid)
        });
        if pids.is_empty() {
            return None;
        }
        let is_upstream = (pids.iter()).any(|&pid| ledger.has_bound(pid, apps.upstream(app)));

        let began = Instant::now();
        kill(&pids);
        drop(closed);
        // A process closes its sockets after it has lost its program, and before it can be reaped.
        let are_gone = || !(pids.iter()).any(|pid| fs::exists(format!("/proc/{pid}")).unwrap());
        wait_until("the app's processes to be reaped", are_gone);
        let held = taken.iter().filter(|taken| pids.contains(&taken.pid));
        Some(Kill::App {
            app,
            held: held.map(|taken| taken.ticket).collect(),
            upstream: is_upstream.then(|| began..Instant::now()),
            queued: usize::from(!is_upstream) * waiting.len().saturating_sub(taken.len()),
        })
    }

    /// Starts the next zso too, once the apps have had the chance to finish what they hold.
    pub fn of_zso(project: &Project, apps: &Apps, crowd: &Crowd, rng: &mut Rng) -> Kill {
        let (supervisor, old) = (project.supervisor(), project.processes());
        let waiting = crowd.waiting();
        let busy: BTreeSet<_> = waiting.values().map(|client| client.app).collect();
        let of_app = |app| Ledger::of(project, app).taken(|ticket| waiting.contains_key(&ticket));
        let mut held: Vec<_> = busy.into_iter().flat_map(of_app).collect();
        held.retain(|taken| taken.peer.is_none() || taken.peer == waiting[&taken.ticket].origin);

        let began = Instant::now();
        crowd.note_counted_cuts(&apps.cuts());
        kill(&[supervisor]);
        wait_until("the apps to finish without zso", || {
            // One that zso was checking for clients stays suspended.
            held.retain(|taken| !processes::read(taken.pid, "status").contains("State:\tT"));
            let waiting = crowd.waiting();
            !held.iter().any(|taken| waiting.contains_key(&taken.ticket))
        });
        if rng.bool() {
            project.stop();
        }
        project.start();
        let mut left = project.processes();
        left.retain(|pid| old.contains(pid));
        assert!(left.is_empty(), "left:\n{}", processes::describe(&left));
        Kill::Zso {
            during: began..Instant::now(),
            held: held.iter().map(|taken| taken.ticket).collect(),
        }
    }
}

fn kill(pids: &[u32]) {
    for &pid in pids {
        processes::signal(pid, Signal::SIGKILL);
    }
    wait_until("the killed to die", || {
        !pids.iter().copied().any(processes::is_alive)
    });
}
