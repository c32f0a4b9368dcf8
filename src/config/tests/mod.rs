//! Drives the module as the commands do: through real files in a folder of the test's own.

mod commands;
mod documents;
mod env_files;
mod flags;
mod machine;
mod properties;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::{AppConfig, Config, Error, load};

struct TestDir(tempfile::TempDir);

impl TestDir {
    fn new() -> TestDir {
        TestDir(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>, mode: u32) -> PathBuf {
        let path = self.path().join(name);
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        path
    }

    fn load(&self, content: impl AsRef<[u8]>) -> Result<Config, Error> {
        load(&self.write("zso.toml", content, 0o644))
    }
}

/// Three lines, so that what follows starts on line 4.
const WEB: &str = "[apps.web]\ncommand = 'server'\nlisten = [8080, 'unix:web.sock']\n";

fn web(keys: &str) -> AppConfig {
    TestDir::new()
        .load(format!("{WEB}{keys}"))
        .unwrap()
        .apps
        .remove(0)
}

#[track_caller]
fn assert_refused(result: Result<impl std::fmt::Debug, Error>, place: &str, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(
        message.contains(&format!("{place}: ")) && message.contains(cause),
        "expected {place} and {cause:?} in: {message}"
    );
}
