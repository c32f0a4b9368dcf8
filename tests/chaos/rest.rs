//! What zso holds once every app has run and gone to sleep, by /proc's account.

use std::time::Duration;
use std::{fmt, thread};

use crate::apps::{Apps, Door, name};
use crate::rig::{Address, Project, processes, wait_until};

/// For what the allocator keeps of its busiest moment. Two bytes a connection would pass it.
const SLACK_KB: u64 = 2000;

pub struct Rest {
    descriptors: usize,
    memory_kb: u64,
}

impl Rest {
    /// Asserts that zso is then the only process. Each app is first made to use both its lanes,
    /// which zso opens on demand and keeps.
    pub fn reach(project: &Project, apps: &Apps) -> Rest {
        apps.write_alike(project);
        project.zso("reload").succeeds();
        let doors = apps.doors();
        let names: Vec<_> = (0..doors.len()).map(name).collect();
        for door in doors {
            match door {
                Door::Stream(address) => address.get("/").pid(),
                Door::Udp(address) => Address::Tcp(address).udp().ask("hello"),
            };
        }
        project
            .zso(&format!("sleep {}", names.join(" ")))
            .succeeds();
        wait_until("every app to sleep", || {
            project.apps().iter().all(|app| app.state == "asleep")
        });
        apps.write_as_drawn(project);
        project.zso("reload").succeeds();
        project.assert_only_the_supervisor_runs();
        let zso = project.supervisor();
        assert_eq!(processes::read(zso, &format!("task/{zso}/children")), "");

        // A log file or the last command's connection may be open for a moment yet.
        let sample = |_| {
            thread::sleep(Duration::from_millis(20));
            processes::descriptor_count(zso)
        };
        Rest {
            descriptors: (0..25).map(sample).min().unwrap(),
            memory_kb: processes::own_memory_kb(zso),
        }
    }

    pub fn assert_like(&self, before: &Rest) {
        assert_eq!(self.descriptors, before.descriptors, "descriptors");
        assert!(self.memory_kb < before.memory_kb + SLACK_KB, "zso grew");
    }
}

impl fmt::Display for Rest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (descriptors, memory) = (self.descriptors, self.memory_kb);
        write!(f, "{descriptors} descriptors and {memory} kB")
    }
}
