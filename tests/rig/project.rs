//! One test's world: its folders, ports and processes, all gone when the test ends.
//!
//! Commands run with a clean environment and, if the tests run as root, as an ordinary user.

use std::cell::RefCell;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use nix::sys::signal::Signal;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::unistd::geteuid;
use tempfile::TempDir;

use super::port::Port;
use super::running::ending;
use super::{Address, Outcome, Running, binaries, processes, wait_until};

const NOBODY: u32 = 65534;
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A project with one app, `web`, on a port of its own. `keys` are further lines of its table.
pub fn declare(command: &str, keys: &str) -> (Project, Address) {
    let project = Project::new();
    let web = project.address();
    project.declare(command, &web, keys);
    (project, web)
}

/// As [`declare`], after `zso start`.
#[track_caller]
pub fn serve(command: &str, keys: &str) -> (Project, Address) {
    let (project, web) = declare(command, keys);
    project.start();
    (project, web)
}

pub struct Project {
    root: TempDir,
    /// The user to become, if not the tests' own.
    user: Option<u32>,
    ports: RefCell<Vec<Port>>,
}

impl Default for Project {
    fn default() -> Project {
        Project::new()
    }
}

impl Project {
    pub fn new() -> Project {
        Project::of(geteuid().is_root().then_some(NOBODY))
    }

    /// A project whose commands run as whoever runs the tests, root included.
    pub fn keeping_privileges() -> Project {
        Project::of(None)
    }

    /// A project with a TCP address, then one with the Unix socket web.sock.
    pub fn of_each_transport() -> impl Iterator<Item = (Project, Address)> {
        let transports: [fn(&Project) -> Address; 2] =
            [Project::address, |project| project.unix_address("web.sock")];
        transports.into_iter().map(|transport| {
            let project = Project::new();
            let address = transport(&project);
            (project, address)
        })
    }

    fn of(user: Option<u32>) -> Project {
        let mut temp = std::env::temp_dir().canonicalize().unwrap();
        // Hibernation needs a disk.
        if statfs(&temp).is_ok_and(|it| it.filesystem_type() == TMPFS_MAGIC) {
            temp = "/var/tmp".into();
        }
        let project = Project {
            root: TempDir::with_prefix_in("zso-test-", temp).unwrap(),
            user,
            ports: RefCell::default(),
        };
        project.own(project.root(), 0o755);
        for folder in ["bin", "home", "project"] {
            project.make_folder(&project.root().join(folder));
        }
        binaries::install(&project.root().join("bin"));
        project
    }

    pub fn uid(&self) -> u32 {
        self.user.unwrap_or(geteuid().as_raw())
    }

    /// Holds `bin`, `home`, `project` and `state`.
    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// Where zso.toml is and commands run.
    pub fn dir(&self) -> PathBuf {
        self.root().join("project")
    }

    pub fn state_dir(&self) -> PathBuf {
        self.root().join("state")
    }

    /// Everything but folders, at any depth of the state folder.
    pub fn state_files(&self) -> Vec<PathBuf> {
        let (mut files, mut folders) = (Vec::new(), vec![self.state_dir()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let path = entry.path();
                if path.is_dir() {
                    &mut folders
                } else {
                    &mut files
                }
                .push(path);
            }
        }
        files
    }

    /// A free port on 127.0.0.1, which is this project's to the end.
    pub fn address(&self) -> Address {
        let port = Port::reserve();
        let address = Address::local(port.number);
        self.ports.borrow_mut().push(port);
        address
    }

    pub fn unix_address(&self, name: &str) -> Address {
        Address::Unix(self.dir().join(name))
    }

    /// Writes a file, with the folders above it, from [`Project::dir`].
    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        self.make_folder(path.parent().unwrap());
        fs::write(&path, content).unwrap();
        self.own(&path, 0o644);
        path
    }

    fn make_folder(&self, path: &Path) {
        if !path.exists() {
            self.make_folder(path.parent().unwrap());
            fs::create_dir(path).unwrap();
            self.own(path, 0o755);
        }
    }

    fn own(&self, path: &Path, mode: u32) {
        chown(path, self.user, self.user).unwrap();
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    pub fn configure(&self, toml: impl AsRef<[u8]>) {
        self.write("zso.toml", toml);
    }

    /// Writes a zso.toml with the one app `web`.
    pub fn declare(&self, command: &str, listen: &Address, keys: &str) {
        self.configure(format!(
            "[apps.web]\ncommand = {command:?}\nlisten = \"{listen}\"\n{keys}\n"
        ));
    }

    /// A command line, split as a shell would, to adjust and give to [`Running::spawn`].
    pub fn command(&self, line: &str) -> Command {
        let words = shlex::split(line).unwrap();
        let bin = self.root().join("bin");
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .current_dir(self.dir())
            .env_clear()
            .env("PATH", format!("{}:{SYSTEM_PATH}", bin.display()))
            .env("HOME", self.root().join("home"))
            .env("ZSO_STATE_DIR", self.state_dir())
            .env("TEST_ROOT", self.root());
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    pub fn spawn(&self, line: &str) -> Running {
        Running::spawn(&mut self.command(line))
    }

    #[track_caller]
    pub fn zso(&self, arguments: &str) -> Outcome {
        self.spawn(&format!("zso {arguments}")).wait()
    }

    /// Runs a line of shell, for what needs another directory, a variable or a pipe.
    #[track_caller]
    pub fn shell(&self, script: &str) -> Outcome {
        Running::spawn(self.command("sh -c").arg(script)).wait()
    }

    #[track_caller]
    pub fn start(&self) {
        self.zso("start").succeeds();
    }

    /// `zso run`, once it answers.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> Running {
        let supervisor = self.spawn(&format!("zso run {arguments}"));
        self.wait_for_supervisor();
        supervisor
    }

    #[track_caller]
    pub fn wait_for_supervisor(&self) {
        wait_until("the supervisor", || self.zso("status").status.success());
    }

    /// `zso stop`, which must leave no process by the time it returns.
    #[track_caller]
    pub fn stop(&self) {
        self.zso("stop").succeeds();
        self.assert_no_process();
    }

    pub fn processes(&self) -> Vec<u32> {
        processes::under(self.root())
    }

    #[track_caller]
    pub fn assert_no_process(&self) {
        let left = self.processes();
        assert!(left.is_empty(), "left:\n{}", processes::describe(&left));
    }

    #[track_caller]
    pub fn assert_only_the_supervisor_runs(&self) {
        let (supervisor, all) = (self.supervisor(), self.processes());
        assert_eq!(all, [supervisor], "\n{}", processes::describe(&all));
    }

    fn print_evidence(&self) {
        eprintln!("--- processes\n{}", processes::describe(&self.processes()));
        // A second panic must not leave `drop`, and a supervisor that hangs would cause one.
        let status = || eprintln!("--- status\n{}", self.zso("status --json").output());
        let _ = catch_unwind(AssertUnwindSafe(status));
        let mut files = self.state_files();
        files.push(self.root().join("journal"));
        for file in files.iter().filter(|file| file.is_file()).take(20) {
            let text = String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
            eprintln!("--- {}\n{}", file.display(), ending(&text));
        }
    }

    fn kill_everything(&self) {
        // A process can fork between the look and the signal.
        for _ in 0..100 {
            let left = self.processes();
            if left.is_empty() {
                break;
            }
            for pid in left {
                processes::signal(pid, Signal::SIGKILL);
            }
        }
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        let stop = || {
            if !self.processes().is_empty() {
                self.zso("stop --now").succeeds();
                self.assert_no_process();
            }
        };
        let failed_before = thread::panicking();
        if failed_before || catch_unwind(AssertUnwindSafe(stop)).is_err() {
            self.print_evidence();
            self.kill_everything();
            assert!(failed_before, "the test's processes did not stop");
        }
    }
}
