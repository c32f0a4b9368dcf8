//! A server that would notice any harm to its memory.
//!
//! It and two forked workers keep changing pages of every kind, start threads and fork, under a
//! timer's signals. For each client, all three check every page. A process that finds a wrong
//! one records `corrupt` and aborts.

#![allow(unsafe_code)]

mod kernel;
mod region;

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{process, ptr, thread};

use anyhow::Result;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};
use signal_hook::consts::{SIGALRM, SIGTERM};
use signal_hook::iterator::Signals;

pub use self::kernel::Hazard;
use self::region::{Kind, Region};
use crate::{Options, journal, sockets};

const WORKERS: usize = 2;
static TICKS: AtomicU64 = AtomicU64::new(0);

type Regions = Arc<Vec<Mutex<Region>>>;

pub fn serve(size: usize, options: &Options) -> Result<()> {
    let listener = sockets::open(options)?.remove(0);
    // The workers share its pages until they change them.
    let inherited = Region::new(Kind::Anonymous, 256 << 10)?;
    let mut workers = Vec::new();
    for _ in 0..WORKERS {
        let (ours, mut theirs) = UnixStream::pair()?;
        // SAFETY: there is no other thread yet.
        if let ForkResult::Child = unsafe { fork() }? {
            drop((ours, workers, listener));
            let regions = begin_work(inherited, 1 << 20)?;
            while theirs.read_exact(&mut [0]).is_ok() {
                check(&regions);
                theirs.write_all(&[0])?;
            }
            return Ok(());
        }
        workers.push(ours);
    }
    let regions = begin_work(inherited, size)?;
    let _hazard = options.hazard.map(Hazard::take_on).transpose()?;
    let (mut signals, at_exit) = (Signals::new([SIGTERM])?, regions.clone());
    thread::spawn(move || {
        signals.forever().next();
        check(&at_exit);
        journal::record("whole");
        process::exit(0);
    });
    journal::record("start");
    for served in 1.. {
        let (client, _) = listener.socket.accept()?;
        let mut lines = BufReader::new(&client).lines().map_while(Result::ok);
        if !lines.any(|line| line.is_empty()) {
            continue;
        }
        workers.retain_mut(|worker| worker.write_all(&[0]).is_ok());
        check(&regions);
        workers.retain_mut(|worker| worker.read_exact(&mut [0]).is_ok());
        let body = format!("{} {served} {}", process::id(), workers.len());
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}", body.len());
        let _ =
            (&client).write_all(format!("{head}\r\nConnection: close\r\n\r\n{body}").as_bytes());
    }
    Ok(())
}

fn begin_work(inherited: Region, size: usize) -> Result<Regions> {
    let mut regions = vec![Mutex::new(inherited)];
    for (kind, size) in [
        (Kind::Anonymous, size),
        (Kind::Huge, 2 << 20),
        (Kind::File, 256 << 10),
        (Kind::Code, 64 << 10),
        (Kind::Locked, 16 << 10),
        (Kind::Secret, 16 << 10),
        (Kind::Shared, 64 << 10),
    ] {
        regions.push(Mutex::new(Region::new(kind, size)?.kept_from_forks()));
    }
    let regions = Arc::new(regions);
    start_timer()?;
    let mut ring = kernel::EpollRing::new()?;
    let (first, second) = (regions.clone(), regions.clone());
    thread::spawn(move || {
        loop {
            change(&first);
            ring.iter_mut().for_each(kernel::EpollRing::exercise);
            thread::sleep(Duration::from_micros(500));
        }
    });
    thread::spawn(move || {
        for round in 0_u64.. {
            thread::scope(|scope| scope.spawn(|| change(&second)).join().unwrap());
            if round % 32 == 0 {
                fork_and_check(&second[0].lock().unwrap());
            }
            thread::sleep(Duration::from_millis(1));
        }
    });
    Ok(regions)
}

fn start_timer() -> Result<()> {
    let period = libc::timeval {
        tv_sec: 0,
        tv_usec: 2000,
    };
    let timer = libc::itimerval {
        it_interval: period,
        it_value: period,
    };
    let tick = || _ = TICKS.fetch_add(1, Ordering::Relaxed);
    // SAFETY: the handler only counts, and `setitimer` reads one `itimerval`.
    unsafe {
        signal_hook::low_level::register(SIGALRM, tick)?;
        libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut());
    }
    Ok(())
}

fn change(regions: &Regions) {
    for region in regions.iter() {
        region.lock().unwrap().change();
    }
}

/// Never returns if the timer's signals have stopped coming.
fn check(regions: &Regions) {
    let ticks = TICKS.load(Ordering::Relaxed);
    for region in regions.iter() {
        region.lock().unwrap().check();
    }
    while TICKS.load(Ordering::Relaxed) == ticks {
        thread::sleep(Duration::from_micros(200));
    }
}

fn fork_and_check(region: &Region) {
    // SAFETY: unless it finds harm, the child only reads memory and exits.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => drop(waitpid(child, None)),
        ForkResult::Child => {
            region.check();
            // SAFETY: it has no precondition.
            unsafe { libc::_exit(0) }
        }
    }
}

fn corrupt(what: &str) -> ! {
    eprintln!("corrupt: {what}");
    journal::record("corrupt");
    process::abort();
}
