//! A real systemd manager and journal for one project, with the shipped units.
//!
//! Both run as the project's user, in user, mount and cgroup namespaces of their own, and see the
//! project's folders as /run, /etc and /usr/local/sbin. Pids and the network are the machine's.
//! The manager needs a cgroup, so the tests must be root or run in one that is delegated to them.

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::thread;

use serde_json::Value;

use crate::rig::{Outcome, Project, Running, wait_for, wait_until};

/// Runs in the project's root.
const BOOT: &str = r#"
set -e
until [ -e placed ]; do sleep 0.01; done
exec unshare --user --map-current-user --keep-caps --mount --cgroup sh -ec '
    mount -n -t cgroup2 none /sys/fs/cgroup
    mount -n --bind run /run
    mount -n --bind bin /usr/local/sbin
    cp /etc/passwd /etc/group etc
    mount -n --bind etc /etc
    ln -s "$TEST_ROOT/project" /etc/zso
    for generators in /lib/systemd/*-generators; do mount -n -t tmpfs none $generators; done
    plain="setpriv --inh-caps=-all --ambient-caps=-all"
    $plain /lib/systemd/systemd-journald &
    until [ -S /run/systemd/journal/stdout ]; do kill -0 $!; sleep 0.01; done
    exec $plain /lib/systemd/systemd --user --log-target=journal'
"#;

pub struct Manager<'a> {
    project: &'a Project,
    cgroup: PathBuf,
    process: Running,
}

impl Manager<'_> {
    /// `service` is a path in systemd/. Either unit finds the project's zso.toml.
    pub fn boot<'a>(project: &'a Project, service: &str) -> Manager<'a> {
        assert!(
            Path::new("/lib/systemd/systemd").exists(),
            "systemd is not installed"
        );
        let cgroup = make_cgroup(project);
        project
            .shell(
                "cd .. && mkdir -p run/systemd/system run/user etc units home/.config \
                 && ln -s ../../project home/.config/zso",
            )
            .succeeds();
        project.write("../etc/machine-id", format!("{:032x}\n", 1));
        project.write(
            "../etc/systemd/journald.conf",
            "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=no\nForwardToWall=no\n",
        );
        project.write("../units/default.target", "[Unit]\n");
        project.write("../units/basic.target", "[Unit]\n");
        project.write("../units/zso.service", shipped(service));

        let root = project.root();
        let process = Running::spawn(
            (project.command("sh -c").arg(BOOT).current_dir(root))
                .env("XDG_RUNTIME_DIR", "/run/user")
                .env("SYSTEMD_UNIT_PATH", root.join("units")),
        );
        fs::write(cgroup.join("cgroup.procs"), process.pid().to_string()).unwrap();
        File::create(root.join("placed")).unwrap();
        let mut manager = Manager {
            project,
            cgroup,
            process,
        };
        wait_until("systemd to start", || {
            assert!(manager.process.is_running(), "systemd did not start");
            manager
                .systemctl("is-active default.target")
                .status
                .success()
        });
        manager
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Writes a file in the folder of units, such as `zso.service.d/short.conf`.
    pub fn add(&self, name: &str, text: &str) {
        self.project.write(Path::new("../units").join(name), text);
        self.systemctl("daemon-reload").succeeds();
    }

    pub fn spawn_systemctl(&self, arguments: &str) -> Running {
        let mut command = self
            .project
            .command(&format!("systemctl --user {arguments}"));
        Running::spawn(command.env("XDG_RUNTIME_DIR", self.project.root().join("run/user")))
    }

    #[track_caller]
    pub fn systemctl(&self, arguments: &str) -> Outcome {
        self.spawn_systemctl(arguments).wait()
    }

    /// Runs a command with the files that the manager sees.
    #[track_caller]
    pub fn inside(&self, line: &str) -> Outcome {
        let pid = self.process.pid();
        let line =
            format!("nsenter --target {pid} --user --mount --cgroup --preserve-credentials {line}");
        Running::spawn(
            self.project
                .command(&line)
                .env("XDG_RUNTIME_DIR", "/run/user"),
        )
        .wait()
    }

    /// A property of zso.service.
    #[track_caller]
    pub fn show(&self, property: &str) -> String {
        let shown = self.systemctl(&format!("show zso.service --value --property {property}"));
        shown.succeeds().stdout.trim().to_owned()
    }

    #[track_caller]
    pub fn wait_for(&self, property: &str, value: &str) {
        wait_until(&format!("{property} to be {value:?}"), || {
            self.show(property) == value
        });
    }

    /// The priority and the text of each entry.
    pub fn journal(&self) -> Vec<(u8, String)> {
        let read = "journalctl --directory ../run/log/journal --output json --all \
                    --output-fields PRIORITY,MESSAGE";
        let entry = |line| {
            let entry: Value = serde_json::from_str(line).ok()?;
            let priority = entry["PRIORITY"].as_str()?.parse().ok()?;
            Some((priority, entry["MESSAGE"].as_str()?.to_owned()))
        };
        let entries = self.project.command(read).output().unwrap().stdout;
        let entries = String::from_utf8_lossy(&entries);
        entries.lines().filter_map(entry).collect()
    }

    /// The first entry that has `text`.
    #[track_caller]
    pub fn wait_for_entry(&self, text: &str) -> (u8, String) {
        wait_for(&format!("{text:?} in the journal"), || {
            (self.journal().into_iter()).find(|(_, message)| message.contains(text))
        })
    }
}

impl Drop for Manager<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let journal = self.journal();
            for (priority, message) in &journal[journal.len().saturating_sub(60)..] {
                eprintln!("<{priority}> {message}");
            }
        }
        fs::write(self.cgroup.join("cgroup.kill"), "1").unwrap();
        wait_until("the cgroup to empty", || remove_cgroup(&self.cgroup));
    }
}

pub fn shipped(unit: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("systemd");
    fs::read_to_string(folder.join(unit)).unwrap()
}

/// Removes the cgroup of the project in `root`, if a killed run has left one.
pub fn remove_leftovers(root: &Path) {
    let cgroup = cgroup_of(root);
    wait_until("the cgroup to empty", || {
        !cgroup.exists() || remove_cgroup(&cgroup)
    });
}

/// Below this process's own.
fn cgroup_of(root: &Path) -> PathBuf {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let mount = (mounts
        .lines()
        .map(|line| line.split(' ').collect::<Vec<_>>()))
    .find_map(|fields| (fields[2] == "cgroup2").then_some(fields[1]))
    .expect("systemd needs a cgroup2 mount");
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = memberships
        .lines()
        .find_map(|line| line.strip_prefix("0::/"));
    (Path::new(mount).join(own.unwrap())).join(root.file_name().unwrap())
}

/// A cgroup for the project's user to manage.
fn make_cgroup(project: &Project) -> PathBuf {
    let cgroup = cgroup_of(project.root());
    if let Err(error) = fs::create_dir(&cgroup) {
        panic!(
            "cannot make the cgroup {} for systemd: {error}\n  run the tests as root, or under \
             `systemd-run --user --scope --property Delegate=yes`",
            cgroup.display()
        );
    }
    for file in ["", "cgroup.procs", "cgroup.subtree_control"] {
        chown(cgroup.join(file), Some(project.uid()), None).unwrap();
    }
    cgroup
}

fn remove_cgroup(cgroup: &Path) -> bool {
    let entries = fs::read_dir(cgroup)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut children = entries.filter(|path| path.is_dir());
    children.all(|child| remove_cgroup(&child)) && fs::remove_dir(cgroup).is_ok()
}
