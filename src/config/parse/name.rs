//! App names. A valid one is safe as a file name, a metric label and a word of a log line.

use std::path::Path;

use crate::config::error::{Diagnostic, quoted};

const MAX_LENGTH: usize = 64;

/// Many scripts cannot spell a word without combining marks, which `is_alphanumeric` leaves out.
fn is_allowed(c: char) -> bool {
    c.is_alphanumeric() || unicode_ident::is_xid_continue(c) || matches!(c, '.' | '-')
}

pub fn check(name: &str) -> Result<(), Diagnostic> {
    let cause = if !name.starts_with(char::is_alphanumeric) {
        "must start with a letter or digit".to_owned()
    } else if let Some(c) = name.chars().find(|&c| !is_allowed(c)) {
        format!("contains {c:?}")
    } else if name.chars().count() > MAX_LENGTH {
        format!("is longer than {MAX_LENGTH} characters")
    } else {
        return Ok(());
    };
    let cause = format!("app name {} {cause}", quoted(name));
    let hint = "a name is made of letters, digits, \".\", \"_\" and \"-\"";
    Err(Diagnostic::new(cause).hint(hint))
}

/// The folder's name, made valid.
pub fn name_from_path(dir: &Path) -> String {
    let folder = dir.file_name().unwrap_or_default().to_string_lossy();
    let words: Vec<&str> = folder
        .split(|c| !is_allowed(c))
        .filter(|word| !word.is_empty())
        .collect();
    let name: String = words
        .join("-")
        .chars()
        .skip_while(|c| !c.is_alphanumeric())
        .take(MAX_LENGTH)
        .collect();
    if name.is_empty() {
        "app".to_owned()
    } else {
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_may_be_in_any_script() {
        for name in [
            "web",
            "2048",
            "example.com",
            "a_b-c",
            "日本語",
            "हिन्दी",
            "cafe\u{301}",
            &"я".repeat(64),
        ] {
            assert!(check(name).is_ok(), "{name}");
        }
    }

    #[test]
    fn names_cannot_be_paths_options_or_lines() {
        for name in [
            "",
            "..",
            ".a",
            "-a",
            "_a",
            "a/b",
            "a b",
            "a\nb",
            "a\0",
            "a\"",
            "a\u{202e}",
            &"a".repeat(65),
        ] {
            assert!(check(name).is_err(), "{name:?}");
        }
    }

    #[test]
    fn any_folder_gives_a_valid_name() {
        for (dir, name) in [
            ("/srv/wiki", "wiki"),
            ("/My Site (old)", "My-Site-old"),
            ("/.hidden", "hidden"),
            ("/", "app"),
            ("/+++", "app"),
        ] {
            assert_eq!(name_from_path(Path::new(dir)), name);
        }
        assert_eq!(
            name_from_path(Path::new(&"x".repeat(200))).len(),
            MAX_LENGTH
        );
    }
}
