//! Runs a row where it can reach nothing and leave nothing.
//!
//! Its network has only loopback, with every port free. Its processes end with it, however it ends.

use std::fs::File;
use std::io::read_to_string;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::geteuid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::figure::Findings;
use crate::lab::{Lab, PATH, output};
use crate::manager;
use crate::rig::Project;
use crate::rows::Row;

const ROW_LIMIT: Duration = Duration::from_secs(240);
/// Room for 10,000 sockets. A far higher limit would slow a peer that closes descriptors one by one.
const DESCRIPTORS: u64 = 20_000;

pub struct Sandbox {
    zso: PathBuf,
    server: PathBuf,
    quick: bool,
    interrupted: Arc<AtomicBool>,
}

impl Sandbox {
    pub fn new(zso: &Path, quick: bool) -> Result<Sandbox> {
        let zso = (zso.canonicalize()).with_context(|| format!("no zso at {}", zso.display()))?;
        // Pages of a new binary that are not yet on disk would count as its process's dirty memory.
        File::open(&zso)?.sync_all()?;
        let server = build_server()?;
        if geteuid().is_root() {
            // The first project builds the tests' server, which no row should have to wait for.
            drop(Project::keeping_privileges());
        } else {
            eprintln!(
                "warning: systemd's manager is left out, since only root can give it a cgroup"
            );
        }
        let interrupted = Arc::default();
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
        }
        Ok(Sandbox {
            zso,
            server,
            quick,
            interrupted,
        })
    }

    pub fn interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    pub fn run(&self, row: Row) -> Result<Findings> {
        let folder = tempfile::tempdir()?;
        let lab = Lab {
            zso: self.zso.clone(),
            server: self.server.clone(),
            folder: folder.path().canonicalize()?,
            quick: self.quick,
            privileged: geteuid().is_root(),
        };
        let mut child = Command::new("setpriv")
            .args(["--pdeathsig", "KILL", "unshare"])
            .args((!lab.privileged).then_some("--map-current-user"))
            .args((!lab.privileged).then_some("--keep-caps"))
            .args(["--net", "--pid", "--mount-proc", "--kill-child"])
            // The shell stays as process 1, and reaps daemons.
            .args(["sh", "-c", "\"$@\"; exit", "sh"])
            .arg(env::current_exe()?)
            .args(["--inside", &serde_json::to_string(&(row, &lab))?])
            .env("PATH", format!("{}:{PATH}", env::var("PATH")?))
            .env("TMPDIR", &lab.folder)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run setpriv, of util-linux")?;
        let pipe = child.stdout.take().context("no pipe")?;
        let reader = thread::spawn(move || read_to_string(pipe));
        let start = Instant::now();
        while !reader.is_finished() {
            if self.interrupted() || start.elapsed() > ROW_LIMIT {
                child.kill()?;
                child.wait()?;
                for entry in lab.folder.read_dir()? {
                    manager::remove_leftovers(&entry?.path());
                }
                bail!("{} was ended after {:.0?}", row.name(), start.elapsed());
            }
            thread::sleep(Duration::from_millis(200));
        }
        ensure!(child.wait()?.success(), "{} failed", row.name());
        let json = reader.join().expect("reading does not panic")?;
        Ok(serde_json::from_str(&json)?)
    }
}

/// The first step inside the namespaces.
pub fn furnish() -> Result<()> {
    output(Command::new("ip").args(["link", "set", "lo", "up"]))?;
    let limit = getrlimit(Resource::RLIMIT_NOFILE)?.1.min(DESCRIPTORS);
    Ok(setrlimit(Resource::RLIMIT_NOFILE, limit, limit)?)
}

/// `cargo bench` builds no examples.
fn build_server() -> Result<PathBuf> {
    let messages = output(
        Command::new(env!("CARGO"))
            .args(["build", "--release", "--example=bench-server"])
            .arg("--message-format=json")
            .current_dir(env!("CARGO_MANIFEST_DIR")),
    )?;
    (messages.lines())
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no bench-server")
}
