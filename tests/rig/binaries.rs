//! Puts zso and the test server where any user can run them, which the checkout may not allow.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// `cargo test --test NAME` builds no examples, so ask cargo; it does nothing if this one is fresh.
static TEST_SERVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = Command::new(env!("CARGO"))
        .args(["build", "--example=test-server", "--message-format=json"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .expect("cannot run cargo");
    String::from_utf8_lossy(&built.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .unwrap_or_else(|| panic!("{}", String::from_utf8_lossy(&built.stderr)))
});

pub fn install(bin: &Path) {
    let zso = std::env::var_os("ZSO_BIN").unwrap_or(env!("CARGO_BIN_EXE_zso").into());
    place(Path::new(&zso), &bin.join("zso"));
    place(&TEST_SERVER, &bin.join("test-server"));
}

fn place(from: &Path, to: &Path) {
    let anyone_may_run = from.metadata().unwrap().permissions().mode() & 0o005 == 0o005;
    if anyone_may_run && fs::hard_link(from, to).is_ok() {
        return;
    }
    // Were this process to write the copy, another test's fork could hold it open: ETXTBSY.
    let copied = Command::new("install").args([from, to]).status().unwrap();
    assert!(copied.success(), "cannot copy {}", from.display());
}
