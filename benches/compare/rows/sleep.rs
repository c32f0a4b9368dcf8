//! What real apps need while they hibernate and how soon they answer, then the same for 4 GB.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use super::named;
use crate::client::{ask, first_reply};
use crate::figure::{Figure, Findings, Panel, Series, Table, Target, median};
use crate::gauge::{anonymous_mb, families};
use crate::lab::{Lab, milliseconds_since, output, wait_until};
use crate::report::number;
use crate::tool::Tool;
use crate::zso::{Site, app};

const TOMCAT: &str = "/usr/share/tomcat10";
/// Time for an app to finish what follows an answer.
const REST: Duration = Duration::from_millis(200);

struct RealApp {
    name: &'static str,
    /// `$APPS` is the folder that benches/apps/install has filled, and `$CODE` is benches/apps.
    command: &'static str,
    path: &'static str,
    /// The share of its memory that may stay, in percent.
    may_keep: f64,
    starts_slowly: bool,
}

const APPS: [RealApp; 5] = [
    RealApp {
        name: "Express",
        command: "env NODE_PATH=$APPS/node_modules node $CODE/express_site.js",
        path: "/",
        may_keep: 2.0,
        starts_slowly: false,
    },
    RealApp {
        name: "Django, 2 gunicorn workers",
        command: "$APPS/venv/bin/gunicorn --workers 2 --pythonpath $CODE django_site",
        path: "/",
        may_keep: 6.0,
        starts_slowly: false,
    },
    RealApp {
        name: "FastAPI with pandas",
        command: "$APPS/venv/bin/uvicorn --port $PORT --app-dir $CODE fastapi_site:app",
        path: "/",
        may_keep: 2.0,
        starts_slowly: true,
    },
    RealApp {
        name: "JupyterLab",
        command: "$APPS/venv/bin/jupyter-lab --port $PORT --ip 127.0.0.1 --no-browser --allow-root \
                  --IdentityProvider.token=bench",
        path: "/api/status?token=bench",
        may_keep: 2.0,
        starts_slowly: true,
    },
    RealApp {
        name: "Tomcat",
        command: "/usr/share/tomcat10/bin/catalina.sh run",
        path: "/",
        may_keep: 2.0,
        starts_slowly: true,
    },
];

/// One app under a zso of its own.
struct Sleeper<'a> {
    site: Site<'a>,
    tool: Tool,
    path: &'a str,
}

/// Times in milliseconds, one for each round.
struct Wakes {
    cached: Series,
    uncached: Series,
    read_cached: Series,
    read_uncached: Series,
    file_mb: f64,
}

impl<'a> Sleeper<'a> {
    fn new(site: Site<'a>, path: &'a str) -> Result<Sleeper<'a>> {
        let tool = site.start("zso")?;
        Ok(Sleeper { site, tool, path })
    }

    fn command(&self, command: &str) -> Result<String> {
        self.site.zso(&format!("{command} app{}", self.tool.port()))
    }

    fn first_reply(&self) -> Result<f64> {
        first_reply(self.tool.port(), self.path)
    }

    /// Of the app's processes and zso's together.
    fn memory(&self) -> Result<f64> {
        anonymous_mb(&families(&self.tool.pids)?)
    }

    fn image(&self) -> Result<Option<PathBuf>> {
        let is_image = |it: &PathBuf| {
            it.metadata()
                .is_ok_and(|it| it.is_file() && it.nlink() == 0)
        };
        let files = fs::read_dir(format!("/proc/{}/fd", self.tool.pids[0]))?;
        Ok(files.flatten().map(|it| it.path()).find(is_image))
    }

    /// Returns the file with its memory, as /proc has it.
    fn hibernate(&self) -> Result<PathBuf> {
        wait_until("the last file to go", || Ok(self.image()?.is_none()))?;
        thread::sleep(REST);
        let said = self.command("hibernate")?;
        let image = self.image()?.context(said)?;
        fs::set_permissions(&image, Permissions::from_mode(0o400))?;
        self.tool.fall_silent()?;
        Ok(image)
    }

    fn wakes(&self, rounds: usize) -> Result<Wakes> {
        let (mut times, mut file_mb) = (vec![Vec::new(); 4], 0.0);
        for _ in 0..rounds {
            let image = self.hibernate()?;
            file_mb = image.metadata()?.len() as f64 / 1e6;
            times[2].push(read_into_fresh_memory(&image)?);
            times[0].push(self.first_reply()?);

            let image = self.hibernate()?;
            uncache(&image)?;
            times[3].push(read_into_fresh_memory(&image)?);
            uncache(&image)?;
            times[1].push(self.first_reply()?);
        }
        let names = [
            "hibernated",
            "hibernated, file not cached",
            "reading the file",
            "reading it from the disk",
        ];
        let [cached, uncached, read_cached, read_uncached] =
            (named(names, times).try_into().ok()).context("there are four")?;
        Ok(Wakes {
            cached,
            uncached,
            read_cached,
            read_uncached,
            file_mb,
        })
    }
}

impl Wakes {
    fn checks(&self, name: &str) -> Vec<Figure> {
        let check = |what, own, limit, reference| {
            let what = format!("{name}: first reply, file {what}");
            Figure::new(&what, "ms", own, Target::AtMost(limit)).against(reference)
        };
        let cached = check("cached", &self.cached, 0.8, &self.read_cached);
        let uncached = check("not cached", &self.uncached, 1.2, &self.read_uncached);
        let cached = (self.file_mb >= 100.0).then_some(cached);
        cached.into_iter().chain([uncached]).collect()
    }
}

fn uncache(file: &Path) -> Result<()> {
    let advice = PosixFadviseAdvice::POSIX_FADV_DONTNEED;
    Ok(posix_fadvise(File::open(file)?, 0, 0, advice)?)
}

fn read_into_fresh_memory(path: &Path) -> Result<f64> {
    let mut file = File::open(path)?;
    // So large that the allocator takes it from the kernel, and not from what it has used before.
    let mut memory = vec![0; file.metadata()?.len() as usize + (64 << 20)];
    let (start, mut filled) = (Instant::now(), 0);
    while let length @ 1.. = file.read(&mut memory[filled..])? {
        filled += length;
    }
    Ok(milliseconds_since(start))
}

fn installed() -> Result<PathBuf> {
    let home = || env::home_dir().map(|home| home.join(".cache"));
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(home);
    let folder = cache.unwrap_or_default().join("zso-bench");
    ensure!(folder.is_dir(), "run benches/apps/install first");
    Ok(folder)
}

impl RealApp {
    fn site<'a>(&self, lab: &'a Lab) -> Result<Site<'a>> {
        let port = lab.next_port();
        let (apps, home) = (installed()?, lab.home(&(port..port))?);
        let code = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/apps");
        let command = (self.command.replace("$APPS", &apps.to_string_lossy()))
            .replace("$CODE", &code.to_string_lossy());
        if command.starts_with(TOMCAT) {
            let script = format!(
                "mkdir -p logs temp webapps/ROOT && echo hello > webapps/ROOT/index.html && \
                 cp -r {TOMCAT}/etc conf && sed -i 's/\"8080\"/\"{port}\"/' conf/server.xml"
            );
            output(Command::new("sh").args(["-c", &script]).current_dir(&home))?;
        }
        Site::new(lab, 1, |port| {
            format!(
                "[apps.app{port}]\ncommand = {command:?}\nlisten = {port}\n\
                 env = {{ HOME = {home:?}, CATALINA_BASE = {home:?}, PYTHONPYCACHEPREFIX = {:?} }}\n",
                apps.join("pycache")
            )
        })
    }

    fn measure(&self, lab: &Lab, table: &mut Table) -> Result<Findings> {
        let (name, rounds) = (self.name, lab.effort(3, 5));
        let sleeper = Sleeper::new(self.site(lab)?, self.path)?;
        // The first start fills the caches.
        sleeper.first_reply()?;
        let cold = (0..rounds).map(|_| {
            sleeper.command("sleep")?;
            sleeper.first_reply()
        });
        let cold = Series::new("stopped", cold.collect::<Result<_>>()?);

        thread::sleep(REST * 5);
        let own = anonymous_mb(&sleeper.tool.pids)?;
        let awake = Series::new("awake or frozen", vec![sleeper.memory()? - own]);
        sleeper.hibernate()?;
        let left = Series::new("hibernated", vec![sleeper.memory()? - own]);
        sleeper.first_reply()?;
        let wakes = sleeper.wakes(rounds)?;

        sleeper.site.edit("freezeAfter = 0.05")?;
        sleeper.site.zso("reload")?;
        let frozen = (0..rounds).map(|_| {
            wait_until("the freeze", || {
                Ok(sleeper.command("status")?.contains(": frozen"))
            })?;
            sleeper.first_reply()
        });
        let frozen = Series::new("frozen", frozen.collect::<Result<_>>()?);
        sleeper.site.zso("stop")?;

        let Wakes {
            cached, uncached, ..
        } = &wakes;
        let cells = [&awake, &left, &cold, cached, uncached, &frozen].map(|it| number(it.median()));
        (table.rows).push([name.to_owned()].into_iter().chain(cells).collect());
        let what = format!("{name}: memory while hibernated");
        let size = Figure::new(&what, "MB", &left, Target::AtMost(self.may_keep / 100.0));
        let what = format!("{name}: a cold start, against a wake");
        let gain = Figure::new(&what, "ms", &cold, Target::AtLeast(30.0)).against(cached);
        let mut checks = vec![size.against(&awake)];
        checks.extend(self.starts_slowly.then_some(gain));
        checks.extend(wakes.checks(name));
        let panels = vec![
            Panel {
                title: format!("{name}: memory, in MB"),
                bars: vec![left, awake],
            },
            Panel {
                title: format!("{name}: first reply, in ms"),
                bars: vec![wakes.cached, wakes.uncached, frozen, cold],
            },
        ];
        Ok(Findings {
            checks,
            panels,
            ..Findings::default()
        })
    }
}

fn table(title: &str, head: &[&str]) -> Table {
    Table {
        title: title.into(),
        head: head.iter().map(|&it| it.into()).collect(),
        rows: Vec::new(),
    }
}

pub fn apps(lab: &Lab) -> Result<Findings> {
    let head = [
        "App",
        "Awake, MB",
        "Hibernated, MB",
        "From stopped, ms",
        "From hibernated, ms",
        "File not cached, ms",
        "From frozen, ms",
    ];
    let (mut findings, mut table) = (Findings::default(), table("Memory and first reply", &head));
    for app in &APPS {
        findings.extend(app.measure(lab, &mut table).context(app.name)?);
    }
    findings.tables.push(table);
    Ok(findings)
}

fn holding(lab: &Lab, megabytes: usize) -> Result<Sleeper<'_>> {
    let declare = |port| app(lab, port, &format!("{port} holds {megabytes}"), "");
    let tiny = |port| app(lab, port, &format!("{port} once"), "");
    let first = lab.next_port();
    let site = Site::new(lab, 2, |port| {
        if port == first {
            declare(port)
        } else {
            tiny(port)
        }
    })?;
    let sleeper = Sleeper::new(site, "/")?;
    sleeper.first_reply()?;
    Ok(sleeper)
}

/// The median wake of the app on `port`, for as long as `work` lasts.
fn wakes_during<T: Send>(port: u16, work: impl FnOnce() -> Result<T> + Send) -> Result<f64> {
    thread::scope(|scope| {
        let (worker, mut times) = (scope.spawn(work), Vec::new());
        while times.is_empty() || !worker.is_finished() {
            thread::sleep(Duration::from_millis(10));
            times.push(ask(port)?.milliseconds);
        }
        worker.join().expect("it does not panic")?;
        Ok(median(&times))
    })
}

pub fn large(lab: &Lab) -> Result<Findings> {
    let head = [
        "Memory, MB",
        "First reply, ms",
        "`read`, ms",
        "File not cached, ms",
        "`read` from the disk, ms",
    ];
    let (mut sizes, mut checks) = (table("A large process", &head), Vec::new());
    let (rounds, mut rates) = (lab.effort(1, 3), Vec::new());
    let mut measure = |megabytes| -> Result<Sleeper> {
        let sleeper = holding(lab, megabytes)?;
        let wakes = sleeper.wakes(rounds)?;
        let times = [
            &wakes.cached,
            &wakes.read_cached,
            &wakes.uncached,
            &wakes.read_uncached,
        ];
        let cells = [megabytes as f64]
            .into_iter()
            .chain(times.map(Series::median));
        sizes.rows.push(cells.map(number).collect());
        let name = format!("{megabytes} MB");
        checks.extend(wakes.checks(&name));
        let per_gigabyte = (wakes.cached.rounds.iter()).map(|it| it * 1e3 / megabytes as f64);
        rates.push(Series::new(&name, per_gigabyte.collect()));
        Ok(sleeper)
    };
    measure(250)?.site.zso("stop")?;
    let sleeper = measure(4000)?;
    let rate = Figure::new(
        "A wake of 4 GB, per byte",
        "ms/GB",
        &rates[1],
        Target::AtMost(1.1),
    );
    checks.push(rate.against(&rates[0]));

    let (port, site) = (sleeper.tool.port(), &sleeper.site);
    let mut times = vec![Vec::new(); 3];
    for _ in 0..rounds {
        let hibernate = format!("hibernate app{port}");
        times[0].push(wakes_during(port + 1, || site.zso(&hibernate))?);
        times[1].push(wakes_during(port + 1, || ask(port))?);
        wait_until("the file to go", || Ok(sleeper.image()?.is_none()))?;
        sleeper.tool.fall_silent()?;
        times[2].push(wakes_during(port + 1, || {
            thread::sleep(REST * 5);
            Ok(())
        })?);
    }
    let whiles = named(["is saved", "is restored", "is awake"], times);
    let mut others = table(
        "Another app's wake meanwhile",
        &["While 4,000 MB", "First reply, ms"],
    );
    for each in &whiles {
        others
            .rows
            .push(vec![each.name.clone(), number(each.median())]);
    }
    for each in &whiles[..2] {
        let what = format!("Added to another app's wake while 4 GB {}", each.name);
        checks.push(Figure::new(
            &what,
            "ms",
            &each.above(&whiles[2]),
            Target::AtMost(1.0),
        ));
    }
    sleeper.site.zso("stop")?;
    Ok(Findings {
        tables: vec![sizes, others],
        checks,
        ..Findings::default()
    })
}
