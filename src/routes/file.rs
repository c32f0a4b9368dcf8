//! Writes the file of routes, so that a reader sees the old one or the new one, and never a part.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

/// The web server usually runs as another user.
const NEW_MODE: u32 = 0o644;

pub struct RouteFile {
    pub(super) path: PathBuf,
    pub(super) text: String,
}

impl RouteFile {
    /// Returns whether the file has changed. It waits for the disk.
    pub fn write(&self) -> Result<bool, String> {
        let old = self.path.symlink_metadata().ok().filter(|it| it.is_file());
        let is_as_long = old.as_ref().map(fs::Metadata::len) == Some(self.text.len() as u64);
        if is_as_long && fs::read(&self.path).is_ok_and(|old| old == self.text.as_bytes()) {
            return Ok(false);
        }
        let mode = old.map_or(Permissions::from_mode(NEW_MODE), |old| old.permissions());
        let mut name = OsString::from(".");
        name.extend([self.path.file_name().unwrap_or_default(), ".new".as_ref()]);
        let staged = self.path.with_file_name(name);
        let replace = || -> io::Result<()> {
            let _ = fs::remove_file(&staged);
            let mut file = File::create_new(&staged)?;
            file.set_permissions(mode)?;
            file.write_all(self.text.as_bytes())?;
            file.sync_data()?;
            fs::rename(&staged, &self.path)
        };
        replace().map(|()| true).map_err(|error| {
            let _ = fs::remove_file(&staged);
            format!(
                "cannot write the routes to {}: {error}",
                self.path.display()
            )
        })
    }
}
