//! A project that holds the small apps in `apps/`, ready for a real server to run.

use std::fs;
use std::path::Path;

use crate::rig::{Address, Project};

/// The one that finds the modules of Debian's packages, whatever else is on `PATH`.
pub const DEBIAN_PYTHON: &str = "/usr/bin/python3";

pub struct Site {
    pub project: Project,
    pub web: Address,
}

impl Site {
    /// On a TCP port. `programs` are those that the test needs installed.
    #[track_caller]
    pub fn needing(programs: &[&str]) -> Site {
        let project = Project::new();
        for program in programs {
            let found = project.shell(&format!("command -v {program}")).status;
            assert!(found.success(), "{program} is missing; .ci/run installs it");
        }
        let web = project.address();
        let apps = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/servers/apps");
        for file in fs::read_dir(apps).unwrap().map(Result::unwrap) {
            let text = fs::read_to_string(file.path()).unwrap();
            let text = text.replace("@PORT@", &web.port().to_string());
            project.write(file.file_name(), text);
        }
        Site { project, web }
    }

    /// On the Unix socket web.sock.
    pub fn on_unix(self) -> Site {
        let web = self.project.unix_address("web.sock");
        Site { web, ..self }
    }

    /// Runs a compiler, which may take longer than the rig waits for anything else.
    #[track_caller]
    pub fn built_by(self, line: &str) -> Site {
        let built = self.project.command(line).output().unwrap();
        assert!(built.status.success(), "{line}: {built:?}");
        self
    }

    #[track_caller]
    pub fn start(&self, command: &str, keys: &str) {
        self.project.declare(command, &self.web, keys);
        self.project.start();
    }
}
