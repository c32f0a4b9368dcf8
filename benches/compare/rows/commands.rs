//! Every command and endpoint as the number of apps grows, and what each does to a wake-up.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::loads::{WakeUps, wake_ups};
use crate::client::{Call, ask, get, hold};
use crate::figure::{Figure, Findings, Table, median};
use crate::lab::{Lab, timed};
use crate::report::number;
use crate::tool::Tool;
use crate::zso::{Site, WATCHED, app};

const SIZES: &[u16] = &[1, 100, 1000, 10_000];
const AWAKE_SIZES: &[u16] = &[1, 100, 1000];
/// Ten times the apps may take ten times as long, and a fifth more for caches and noise.
const GROWTH: f64 = 12.0;
const LONGEST_WAKE_UP: f64 = 20.0;

/// A name, and the work, which returns its time in milliseconds.
type Job<'a> = (&'static str, Box<dyn FnMut() -> Result<f64> + Send + 'a>);

fn job<'a, T>(name: &'static str, mut work: impl FnMut() -> Result<T> + Send + 'a) -> Job<'a> {
    (name, Box::new(move || timed(&mut work)))
}

struct Grid {
    sizes: &'static [u16],
    lines: Vec<Line>,
    undisturbed: Option<WakeUps>,
}

struct Line {
    name: &'static str,
    /// The median at each size.
    times: Vec<f64>,
    wake_ups: Option<WakeUps>,
}

impl Line {
    fn last_step(&self) -> f64 {
        self.times[self.times.len() - 1] / self.times[self.times.len() - 2]
    }
}

impl Grid {
    fn new(sizes: &'static [u16]) -> Grid {
        Grid {
            sizes,
            lines: Vec::new(),
            undisturbed: None,
        }
    }

    fn add(&mut self, name: &'static str, samples: &[f64], wake_ups: Option<WakeUps>) {
        let time = median(samples);
        match self.lines.iter_mut().find(|line| line.name == name) {
            Some(line) => {
                line.times.push(time);
                line.wake_ups = wake_ups;
            }
            None => self.lines.push(Line {
                name,
                times: vec![time],
                wake_ups,
            }),
        }
    }

    /// Times each job. At the largest size, also repeats it while the last app is woken.
    fn run(&mut self, lab: &Lab, tool: &Tool, jobs: Vec<Job>) -> Result<()> {
        let largest = tool.ports.len() >= usize::from(self.sizes[self.sizes.len() - 1]);
        let span = Duration::from_millis(lab.effort(200, 1500) as u64);
        let probe = || wake_ups(tool.ports.end - 1, span);
        self.undisturbed = largest.then(probe).transpose()?;
        for (name, mut work) in jobs {
            let samples: Result<Vec<_>> = (0..lab.effort(3, 7)).map(|_| work()).collect();
            let disturbed = largest.then(|| while_repeating(&mut work, probe));
            self.add(name, &samples?, disturbed.transpose()?);
        }
        Ok(())
    }

    fn into_findings(self, title: &str) -> Findings {
        let mut head = vec![String::new(), "1 app".into()];
        head.extend(self.sizes[1..].iter().map(|&size| number(size.into())));
        head.push("Last step".into());
        head.push("A wake-up meanwhile".into());
        let row = |line: &Line| {
            let mut row = vec![format!("`{}`", line.name)];
            row.extend(line.times.iter().map(|&time| number(time)));
            row.push(format!("{} ×", number(line.last_step())));
            row.push(
                line.wake_ups
                    .as_ref()
                    .map_or(String::new(), WakeUps::to_string),
            );
            row
        };
        let mut rows: Vec<_> = self.lines.iter().map(row).collect();
        rows.extend(self.undisturbed.map(|wake_ups| {
            let mut row = vec!["nothing".to_owned()];
            row.resize(head.len() - 1, String::new());
            row.push(wake_ups.to_string());
            row
        }));
        let mut checks = Vec::new();
        for line in &self.lines {
            let what = format!("{title}: `{}`", line.name);
            checks.push(Figure::at_most(
                &format!("{what}, last step"),
                "×",
                line.last_step(),
                GROWTH,
            ));
            checks.extend(line.wake_ups.as_ref().map(|it| {
                Figure::at_most(
                    &format!("{what}, worst wake-up"),
                    "ms",
                    it.worst(),
                    LONGEST_WAKE_UP,
                )
            }));
        }
        let title = format!("{title}, in milliseconds");
        let tables = vec![Table { title, head, rows }];
        Findings {
            tables,
            checks,
            ..Findings::default()
        }
    }
}

fn while_repeating(
    work: &mut (dyn FnMut() -> Result<f64> + Send),
    probe: impl Fn() -> Result<WakeUps>,
) -> Result<WakeUps> {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let repeater = scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                work()?;
            }
            anyhow::Ok(())
        });
        let found = probe();
        done.store(true, Ordering::Relaxed);
        repeater.join().expect("a job does not panic")?;
        found
    })
}

/// The first app stays when woken, and takes the orders. The others exit after one answer.
fn site(lab: &Lab, size: u16) -> Result<Site<'_>> {
    let first = lab.next_port();
    Site::new(lab, size, |port| {
        let habit = if port == first { "" } else { "once" };
        app(lab, port, &format!("{port} {habit}"), WATCHED)
    })
}

/// Gives every tenth app a past: counters and a log.
fn use_some(site: &Site, tool: &Tool) -> Result<()> {
    for port in site.ports.clone().step_by(10) {
        ask(port)?;
    }
    site.zso(&format!("sleep app{}", tool.port()))?;
    tool.settle()
}

pub fn commands(lab: &Lab) -> Result<Findings> {
    let mut grid = Grid::new(SIZES);
    for &size in SIZES {
        let site = &site(lab, size)?;
        let (mut starts, mut stops) = (Vec::new(), Vec::new());
        for _ in 0..lab.effort(1, 5) {
            starts.push(timed(|| site.zso("start"))?);
            stops.push(timed(|| site.zso("stop"))?);
        }
        grid.add("start", &starts, None);
        grid.add("stop", &stops, None);

        let service = |port| format!("{port} stream tcp nowait root /bin/cat cat\n");
        let services: String = site.ports.clone().map(service).collect();
        fs::write(site.home.join("inetd.conf"), services)?;
        let tool = site.start("zso")?;
        use_some(site, &tool)?;
        let app = format!("app{}", tool.port());
        let zso = |line: &str| site.zso(&line.replace("APP", &app));
        let plain = |line| job(line, move || zso(line));
        let after = |before, line| -> Job {
            let work = move || zso(before).and_then(|_| timed(|| zso(line)));
            (line, Box::new(work))
        };
        let mut edits = 1..;
        let reload = move || {
            site.change(edits.next().unwrap_or_default())?;
            timed(|| zso("reload"))
        };
        let jobs = vec![
            plain("status"),
            plain("status --json"),
            plain("status APP"),
            ("reload", Box::new(reload)),
            plain("check"),
            plain("logs -n 100"),
            plain("logs APP"),
            plain("import inetd.conf"),
            after("sleep APP", "wake APP"),
            after("wake APP", "sleep APP"),
            after("wake APP", "restart APP"),
        ];
        grid.run(lab, &tool, jobs)?;
    }
    Ok(grid.into_findings("Commands"))
}

pub fn endpoints(lab: &Lab) -> Result<Findings> {
    let mut grid = Grid::new(SIZES);
    for &size in SIZES {
        let site = site(lab, size)?;
        let (admin, agent) = (lab.ports(1).start, lab.ports(1).start);
        site.edit(&format!("[admin]\nlisten = {admin}\nagent = {agent}"))?;
        let tool = site.start("zso")?;
        use_some(&site, &tool)?;
        let app = &format!("app{}", tool.port());
        let page = |path| job(path, move || get(admin, &path.replace("APP", app)));
        let check = || {
            let state = Call::saying(agent, &format!("{app}\n"))?.read_to_end()?;
            ensure!(state.starts_with("up"), "the agent said {state:?}");
            Ok(())
        };
        let pages = ["/metrics", "/status", "/health", "/health/APP"].map(page);
        let jobs = pages.into_iter().chain([job("agent", check)]);
        grid.run(lab, &tool, jobs.collect())?;
    }
    Ok(grid.into_findings("Endpoints"))
}

pub fn fleet(lab: &Lab) -> Result<Findings> {
    let mut grid = Grid::new(AWAKE_SIZES);
    for &size in AWAKE_SIZES {
        let sleeper = lab.next_port() + size;
        let site = Site::new(lab, size + 1, |port| match port == sleeper {
            true => app(lab, port, &format!("{port} once"), WATCHED),
            false => app(lab, port, &port.to_string(), "graceful = true"),
        })?;
        let admin = lab.ports(1).start;
        site.edit(&format!("[admin]\nlisten = {admin}"))?;
        let tool = site.start("zso")?;
        let first = tool.port();
        let ports = || first..sleeper;
        let all = Vec::from_iter(ports().map(|port| format!("app{port}"))).join(" ");
        let zso = |line: &str| site.zso(&line.replace("ALL", &all));
        let plain = |line| job(line, move || zso(line));
        let clients = || ports().map(hold).collect::<Result<Vec<_>>>();
        let with_clients = |line| -> Job {
            let work = move || clients().and_then(|_held| timed(|| zso(line)));
            (line, Box::new(work))
        };
        let held = clients()?;
        let metrics = job("/metrics", || get(admin, "/metrics"));
        let jobs = vec![
            plain("status"),
            metrics,
            plain("reload"),
            plain("logs -n 100"),
        ];
        grid.run(lab, &tool, jobs)?;
        drop(held);
        let wake = move || zso("sleep ALL").and_then(|_| timed(|| zso("wake ALL")));
        let sleep = move || zso("wake ALL").and_then(|_| timed(|| zso("sleep ALL")));
        let jobs = vec![
            with_clients("restart ALL"),
            ("wake ALL", Box::new(wake)),
            ("sleep ALL", Box::new(sleep)),
        ];
        grid.run(lab, &tool, jobs)?;
        zso("wake ALL")?;
        grid.add("stop", &[timed(|| zso("stop"))?], None);
    }
    Ok(grid.into_findings("With every app awake"))
}
