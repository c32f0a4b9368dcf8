//! Files in, TOML out, on a made-up machine whose resolver asks nobody.

mod daemons;
mod inetd;
mod properties;
mod wrappers;
mod xinetd;
mod zero;

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use tempfile::TempDir;
use toml::{Table, Value};

use super::daemon::Daemon;
use super::{Imported, SystemFiles, convert};

struct Etc(TempDir);

impl Etc {
    fn new() -> Etc {
        let services = "ssh 22/tcp\ntftp 69/udp # trivial\nhttp 80/tcp www\nrsync 873/tcp\n";
        (Etc(TempDir::new().unwrap()))
            .with("services", services)
            .with("group", "disk:x:6:backup,root\n")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn with(self, name: &str, text: &str) -> Etc {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        self
    }

    /// For the daemons of Debian 12.
    fn import(&self, name: &str) -> Result<Imported, String> {
        match name {
            "inetd.conf" | "i" => self.import_for(Daemon::DualStackInetd, name),
            _ => self.import_for(Daemon::DualStackXinetd, name),
        }
    }

    /// Messages come with paths from this folder.
    fn import_for(&self, daemon: Daemon, name: &str) -> Result<Imported, String> {
        let mut system = SystemFiles::read(&self.path("")).unwrap();
        system.daemon = daemon;
        system.resolve = |host| match host {
            "gate" => Ok(["10.0.0.1", "fd00::1"].map(|ip| ip.parse().unwrap()).into()),
            _ => Err(ErrorKind::NotFound.into()),
        };
        let command = Vec::from_iter(name.ends_with(".config").then(|| "serve".to_owned()));
        let short = |text: &str| text.replace(self.path("").to_str().unwrap(), "");
        let mut imported = convert(&self.path(name), &command, &system)
            .map_err(|error| short(&error.to_string()))?;
        imported.warnings = imported.warnings.iter().map(|text| short(text)).collect();
        Ok(imported)
    }

    #[track_caller]
    fn good(&self, name: &str) -> Imported {
        self.import(name).unwrap_or_else(|error| panic!("{error}"))
    }

    #[track_caller]
    fn fails(&self, name: &str, place: &str, cause: &str) {
        match self.import(name) {
            Ok(imported) => panic!("expected {cause:?}, but got\n{}", imported.toml),
            Err(error) => assert!(
                error.starts_with(&format!("{place}: ")) && error.contains(cause),
                "{error}"
            ),
        }
    }
}

impl Imported {
    /// The value of `key` in each app, by the apps' names.
    fn values(&self, key: &str) -> Vec<Option<Value>> {
        let file: Table = self.toml.parse().unwrap();
        let mut apps: Vec<_> = file["apps"].as_table().unwrap().iter().collect();
        apps.sort_by_key(|&(name, _)| name);
        apps.iter().map(|(_, app)| app.get(key).cloned()).collect()
    }

    /// The same on one line: "|" between apps, spaces within lists, and "-" where it is not set.
    fn all(&self, key: &str) -> String {
        fn plain(value: &Value) -> String {
            match value {
                Value::String(text) => text.clone(),
                Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(" "),
                other => other.to_string(),
            }
        }
        let values = self.values(key);
        let values = values
            .iter()
            .map(|value| value.as_ref().map_or("-".into(), plain));
        values.collect::<Vec<_>>().join(" | ")
    }

    /// Asserts that there is one warning for each of `starts`, and no other.
    #[track_caller]
    fn warns(&self, starts: &[&str]) {
        let warnings = &self.warnings;
        assert_eq!(warnings.len(), starts.len(), "{warnings:#?}");
        for (warning, start) in warnings.iter().zip(starts) {
            assert!(warning.starts_with(start), "{warnings:#?}");
        }
    }
}

/// An xinetd service whose further `lines` start on line 7.
fn service(name: &str, lines: &str) -> String {
    format!(
        "service {name}\n{{\nsocket_type = stream\nwait = no\nuser = nobody\nserver = /usr/sbin/{name}d\n{lines}\n}}\n"
    )
}
