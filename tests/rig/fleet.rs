//! Projects with several test servers, and the switch that makes one of them fail its checks.

use std::fmt::Display;
use std::fs;

use super::{Address, Project};

/// A started project. `top` opens its file; each app is a name and further lines of its table,
/// and runs the test server unless these give a command.
#[track_caller]
pub fn serve_all<const N: usize>(top: &str, apps: [(&str, &str); N]) -> (Project, [Address; N]) {
    let project = Project::new();
    let addresses = project.declare_all(top, apps);
    project.start();
    (project, addresses)
}

impl Project {
    /// Writes the file of [`serve_all`].
    pub fn declare_all<const N: usize>(&self, top: &str, apps: [(&str, &str); N]) -> [Address; N] {
        let mut toml = format!("{top}\n");
        let addresses = apps.map(|(name, keys)| {
            let address = self.address();
            toml += &format!("[apps.{name}]\nlisten = '{address}'\n{keys}\n");
            if !keys.lines().any(|line| line.starts_with("command")) {
                toml += "command = 'test-server'\n";
            }
            address
        });
        self.configure(toml);
        addresses
    }

    /// `who` is a pid, or an app's name for all its instances.
    pub fn sicken(&self, who: impl Display) {
        fs::write(self.root().join(format!("sick-{who}")), "").unwrap();
    }

    pub fn heal(&self, who: impl Display) {
        fs::remove_file(self.root().join(format!("sick-{who}"))).unwrap();
    }
}
