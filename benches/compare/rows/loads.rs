//! What zso spends while its apps are busy, and what that does to another app's wake-up.

use std::fmt::{self, Display, Formatter};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::client::{Call, ask, hold};
use crate::figure::{Figure, Findings, Spread, Table};
use crate::gauge::cpu_during;
use crate::lab::{Lab, wait_until};
use crate::report::{number, with_spread};
use crate::rig::processes;
use crate::zso::{Site, app};

/// So short that zso has to look, again and again, at what keeps each app awake.
const KEYS: &str = "idleTimeout = 1\nmaxRequests = 1000000000";

/// Cold connect to first byte, in milliseconds.
pub struct WakeUps(Spread);

impl WakeUps {
    pub fn worst(&self) -> f64 {
        self.0.high
    }
}

impl Display for WakeUps {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let (median, worst) = (number(self.0.median), number(self.0.high));
        write!(out, "{median} ms, at worst {worst}")
    }
}

/// Wakes an app that exits after each answer, again and again.
pub fn wake_ups(port: u16, span: Duration) -> Result<WakeUps> {
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < 3 || start.elapsed() < span {
        let answer = ask(port)?;
        samples.push(answer.milliseconds);
        wait_until("zso to reap the app", || {
            Ok(processes::read(answer.pid, "stat").is_empty())
        })?;
        sleep(Duration::from_millis(5));
    }
    Ok(WakeUps(Spread::of(&samples)))
}

pub fn loads(lab: &Lab) -> Result<Findings> {
    let (logging, cpu) = under_load(lab, "An app that logs 100 MB/s", 1, 1, "chatty")?;
    let rows = vec![
        under_load(lab, "nothing", 0, 0, "")?.0,
        under_load(lab, "200 apps awake, a connection each", 200, 1, "")?.0,
        under_load(lab, "10,000 open connections on one app", 1, 10_000, "")?.0,
        logging,
    ];
    let head = ["Load", "zso's CPU, of one core", "A wake-up meanwhile"];
    let (title, head) = ("Under load".into(), head.map(String::from).into());
    Ok(Findings {
        checks: vec![Figure::at_most(
            "An app that logs 100 MB/s",
            "% of a core",
            cpu,
            20.0,
        )],
        ..Table { title, head, rows }.into()
    })
}

/// The table's row, and zso's CPU.
fn under_load(
    lab: &Lab,
    what: &str,
    apps: u16,
    clients: usize,
    habit: &str,
) -> Result<(Vec<String>, f64)> {
    let sleeper = lab.next_port() + apps;
    let site = Site::new(lab, apps + 1, |port| {
        let habit = if port == sleeper { "once" } else { habit };
        app(lab, port, &format!("{port} {habit}"), KEYS)
    })?;
    let tool = site.start("zso")?;
    let ports = (tool.port()..sleeper).flat_map(|port| [port].repeat(clients));
    let _held: Vec<Call> = ports.map(hold).collect::<Result<_>>()?;
    // Past the work of the arrivals themselves.
    sleep(Duration::from_millis(lab.effort(100, 1000) as u64));

    let logged = || match habit {
        "chatty" => ask(tool.port()).map(|answer| answer.logged_bytes),
        _ => Ok(0.0),
    };
    let span = Duration::from_millis(lab.effort(1100, 2000) as u64);
    let (start, before, mut shares) = (Instant::now(), logged()?, Vec::new());
    for _ in 0..lab.effort(1, 3) {
        let (share, ()) = cpu_during(&tool.pids, || {
            sleep(span);
            Ok(())
        })?;
        shares.push(share);
    }
    let what = match (logged()? - before) / 1e6 / start.elapsed().as_secs_f64() {
        0.0 => what.into(),
        rate => format!("{what} (reached {})", number(rate)),
    };
    let wake_ups = wake_ups(sleeper, span * lab.effort(1, 2) as u32)?;
    let cpu = Spread::of(&shares);
    Ok((
        vec![what, with_spread(&cpu, "%"), wake_ups.to_string()],
        cpu.median,
    ))
}
