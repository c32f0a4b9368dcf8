//! The state folder of one supervisor. Every command derives the same path from the same
//! source, and nothing in a folder is used unless this user owns the folder.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::hash::Hasher;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use nix::unistd::{AccessFlags, access, geteuid};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::sys::socket::short_path;

const CONTROL: &str = "control.sock";
/// Holds the path of the source, where the folder is not named after that path.
const SOURCE: &str = "source";
const PRIVATE: u32 = 0o700;

/// Where a supervisor's apps come from. One supervisor serves one source.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ConfigSource {
    /// A file, by an absolute path.
    File(PathBuf),
    /// The command line, in this working directory.
    Flags(PathBuf),
}

impl ConfigSource {
    /// The file's canonical folder and its name as given, so a symlink that is pointed at a new
    /// version is still the same source. The file need not exist.
    pub fn file(given: &Path) -> io::Result<ConfigSource> {
        let path = path::absolute(given)?;
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(ConfigSource::File(path));
        };
        match folder.canonicalize() {
            Ok(folder) => Ok(ConfigSource::File(folder.join(name))),
            // A supervisor can outlive the whole folder.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(ConfigSource::File(path)),
            Err(error) => Err(error),
        }
    }

    /// The file, if this is one.
    pub fn as_file(&self) -> Option<&Path> {
        match self {
            ConfigSource::File(path) => Some(path),
            ConfigSource::Flags(_) => None,
        }
    }

    /// Such as `blog-zso-1b0c3e6f7d2a9c44`: the words are for people, and the hash makes it unique.
    fn folder_name(&self) -> String {
        let (kind, path, dir, last) = match self {
            ConfigSource::File(path) => ("file:", path, path.parent(), path.file_stem()),
            ConfigSource::Flags(dir) => ("flags:", dir, Some(&**dir), Some(OsStr::new("flags"))),
        };
        let mut name = String::new();
        for word in [dir.and_then(Path::file_name), last].into_iter().flatten() {
            let word = word.to_string_lossy();
            name.extend(word.chars().filter(|c| c.is_alphanumeric()).take(20));
            if !name.is_empty() {
                name.push('-');
            }
        }
        let hash = stable_hash(&[kind.as_bytes(), path.as_os_str().as_bytes()].concat());
        format!("{name}{hash:016x}")
    }
}

impl fmt::Display for ConfigSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ConfigSource::File(path) => write!(f, "{}", path.display()),
            ConfigSource::Flags(dir) => write!(f, "the command given in {}", dir.display()),
        }
    }
}

/// The same in every build of zso, unlike the standard library's hasher.
pub(super) fn stable_hash(bytes: &[u8]) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(bytes);
    hasher.finish()
}

#[derive(Debug, Clone)]
pub struct StateFolder {
    path: Arc<Path>,
    source: Arc<ConfigSource>,
}

impl StateFolder {
    /// The folder of `source` for this user. Nothing is created.
    pub fn of(source: ConfigSource) -> io::Result<StateFolder> {
        if let Some(dir) = env::var_os("ZSO_STATE_DIR").filter(|dir| !dir.is_empty()) {
            return Ok(StateFolder::under(&path::absolute(dir)?, source));
        }
        if let Some(root) = usual_root().filter(|root| is_writable(root)) {
            return Ok(StateFolder::under(&root, source));
        }
        // As in a container that runs as any uid. With no folder in between, the check of the
        // owner covers all that another user could have put there.
        let name = format!("zso-{}-{}", geteuid(), source.folder_name());
        let path = path::absolute(env::temp_dir())?.join(name);
        Ok(StateFolder::at(path, source))
    }

    pub fn under(root: &Path, source: ConfigSource) -> StateFolder {
        StateFolder::at(root.join(source.folder_name()), source)
    }

    pub fn at(path: PathBuf, source: ConfigSource) -> StateFolder {
        StateFolder {
            path: path.into(),
            source: Arc::new(source),
        }
    }

    /// The same folder, for a source that may lead to another file later, through a symlink.
    pub fn with_source(self, source: ConfigSource) -> StateFolder {
        let source = Arc::new(source);
        StateFolder { source, ..self }
    }

    /// Lets commands find the folder by its source. Only the supervisor may call this.
    pub fn record_source(&self) -> io::Result<()> {
        let (record, name) = (self.path.join(SOURCE), self.source.folder_name());
        match self.source.as_file() {
            Some(file) if !self.path.as_os_str().as_bytes().ends_with(name.as_bytes()) => {
                fs::write(record, file.as_os_str().as_bytes())
            }
            _ => remove_if_there(&record),
        }
    }

    /// Where all of this user's folders are.
    pub fn root() -> io::Result<PathBuf> {
        let any = StateFolder::of(ConfigSource::Flags("/".into()))?;
        Ok(any.path.parent().unwrap_or(&any.path).to_owned())
    }

    /// This user's folders that have a recorded source.
    pub fn all_recorded() -> Vec<StateFolder> {
        let entries = StateFolder::root().and_then(fs::read_dir);
        let read = |entry: fs::DirEntry| {
            let folder = StateFolder {
                path: entry.path().into(),
                source: Arc::new(ConfigSource::Flags(PathBuf::new())),
            };
            folder.exists().ok()?;
            let file = OsString::from_vec(fs::read(folder.path.join(SOURCE)).ok()?);
            Some(folder.with_source(ConfigSource::File(file.into())))
        };
        entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(read)
            .collect()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn source(&self) -> &ConfigSource {
        &self.source
    }

    /// Fails if something is there that is not this user's own folder.
    pub fn exists(&self) -> io::Result<bool> {
        let found = match fs::symlink_metadata(&self.path) {
            Ok(found) => found,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            Err(error) => return Err(error),
        };
        if !found.is_dir() {
            return Err(io::Error::other("it is not a folder"));
        }
        if found.uid() != geteuid().as_raw() {
            let owner = found.uid();
            return Err(io::Error::other(format!(
                "it belongs to another user (uid {owner})"
            )));
        }
        Ok(true)
    }

    /// Makes what is missing, and closes the folder to other users.
    pub fn create(&self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(PRIVATE).create(&self.path)?;
        self.exists()?;
        fs::set_permissions(&self.path, Permissions::from_mode(PRIVATE))?;
        builder.create(self.logs())
    }

    pub(super) fn logs(&self) -> PathBuf {
        self.path.join("logs")
    }

    /// Only the holder of the lock may call this, so a socket that is there is a dead one.
    pub fn listen_control(&self) -> io::Result<UnixListener> {
        self.remove_control()?;
        let dir = self.open()?;
        UnixListener::bind(short_path(dir.as_fd(), CONTROL.as_ref()))
    }

    pub fn has_control(&self) -> bool {
        self.path.join(CONTROL).exists()
    }

    /// Only the holder of the lock may call this.
    pub fn remove_control(&self) -> io::Result<()> {
        remove_if_there(&self.path.join(CONTROL))
    }

    /// `None` if nothing listens. `patience` bounds the connect and each write.
    pub fn connect_control(&self, timeout: Duration) -> io::Result<Option<UnixStream>> {
        if !self.exists()? {
            return Ok(None);
        }
        let dir = self.open()?;
        let address = SockAddr::unix(short_path(dir.as_fd(), CONTROL.as_ref()))?;
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        // A connect to a full queue waits for as long as a write would.
        socket.set_write_timeout(Some(timeout))?;
        match socket.connect(&address) {
            Ok(()) => Ok(Some(socket.into())),
            Err(error) => match error.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => Ok(None),
                _ => Err(error),
            },
        }
    }

    fn open(&self) -> io::Result<File> {
        OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
            .open(&self.path)
    }
}

fn remove_if_there(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Where this user's folders belong. `None` for a user with no home.
fn usual_root() -> Option<PathBuf> {
    if geteuid().is_root() {
        return Some("/var/lib/zso".into());
    }
    // The XDG specification has a relative path ignored.
    env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".local/state")))
        .filter(|dir| dir.is_absolute())
        .map(|dir| dir.join("zso"))
}

/// Whether this user may write to the folder, or make it.
fn is_writable(dir: &Path) -> bool {
    let nearest = dir.ancestors().find(|dir| dir.exists());
    nearest.is_some_and(|dir| access(dir, AccessFlags::W_OK | AccessFlags::X_OK).is_ok())
}

#[cfg(test)]
impl StateFolder {
    pub(super) fn temporary() -> (tempfile::TempDir, StateFolder) {
        let root = tempfile::tempdir().unwrap();
        let folder = StateFolder::under(root.path(), ConfigSource::Flags("/srv".into()));
        folder.create().unwrap();
        (root, folder)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn each_source_has_its_own_readable_name() {
        let file = |path: &str| ConfigSource::File(path.into()).folder_name();
        assert!(file("/srv/blog/zso.toml").starts_with("blog-zso-"));
        assert_ne!(file("/srv/blog/zso.toml"), file("/opt/blog/zso.toml"));
        assert_ne!(
            file("/srv"),
            ConfigSource::Flags("/srv".into()).folder_name()
        );
        assert!(file(&format!("/{0}/{0}", "𐐀".repeat(60))).len() < 255);
        // FNV-1a's published value: a new zso must find the folder of an older one.
        assert_eq!(stable_hash(b"a"), 0xaf63_dc4c_8601_ec8c);
    }

    #[test]
    fn a_file_is_known_by_its_real_folder_and_its_given_name() {
        let dir = tempfile::tempdir().unwrap();
        let real = dir.path().canonicalize().unwrap();
        symlink(&real, real.join("alias")).unwrap();
        symlink("v2.toml", real.join("zso.toml")).unwrap();
        let source = ConfigSource::file(&real.join("alias/zso.toml")).unwrap();
        assert_eq!(source, ConfigSource::File(real.join("zso.toml")));
    }

    #[test]
    fn the_folder_is_private_and_never_a_symlink() {
        let (root, folder) = StateFolder::temporary();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755)).unwrap();
        folder.create().unwrap();
        assert_eq!(folder.path().metadata().unwrap().mode() & 0o777, PRIVATE);

        fs::remove_dir_all(folder.path()).unwrap();
        symlink(root.path(), folder.path()).unwrap();
        assert!(folder.create().is_err());
    }

    #[test]
    fn a_dead_control_socket_is_replaced_however_deep_it_lies() {
        let root = tempfile::tempdir().unwrap();
        let deep = root.path().join("d".repeat(200));
        let folder = StateFolder::under(&deep, ConfigSource::Flags("/srv".into()));
        let connects = || folder.connect_control(Duration::from_secs(5)).unwrap();
        assert!(connects().is_none());

        folder.create().unwrap();
        fs::write(folder.path().join(CONTROL), "").unwrap();
        assert!(connects().is_none());
        let _listener = folder.listen_control().unwrap();
        assert!(connects().is_some());
    }
}
