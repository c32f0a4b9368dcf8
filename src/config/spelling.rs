//! Matches what the user typed to a known word: `idle_timeout`, `idle-timeout` and
//! `IdleTimeout` are all `idleTimeout`, and a typo gets the nearest one suggested.

use super::error::{Diagnostic, quoted};

/// Longer than any key or app name. Bounds the cost of comparing.
const LONGEST_WORD: usize = 128;

fn folded(word: &str) -> impl Iterator<Item = u8> {
    word.bytes()
        .filter(|byte| !b"_-".contains(byte))
        .map(|byte| byte.to_ascii_lowercase())
}

pub fn same(typed: &str, known: &str) -> bool {
    folded(typed).eq(folded(known))
}

/// The known word that `word` most likely stands for, if any is close: one a few edits
/// away, or else one that it begins or that begins it.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let fold = |word: &str| word.to_lowercase().replace(['_', '-'], "");
    let word = fold(word);
    let length = word.chars().count();
    if length > LONGEST_WORD {
        return None;
    }
    known
        .into_iter()
        .filter_map(|candidate| {
            let other = fold(candidate);
            let edits = strsim::osa_distance(&word, &other);
            let is_typo = edits <= (length / 3).clamp(1, 3);
            let is_prefix = length.min(other.chars().count()) >= 3
                && (other.starts_with(&word) || word.starts_with(&other));
            (is_typo || is_prefix).then_some((edits, candidate))
        })
        .min_by_key(|&(edits, _)| edits)
        .map(|(_, candidate)| candidate)
}

/// Adds "did you mean" to `fault` if a known word is close to `word`.
pub fn suggest<'a>(
    error: Diagnostic,
    word: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Diagnostic {
    match nearest(word, known) {
        Some(known) => error.hint(format!("did you mean {}?", quoted(known))),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_close_words_are_suggested() {
        let known = ["idleTimeout", "stopTimeout", "env", "envFile", "web"];
        for (word, expected) in [
            ("idleTimout", Some("idleTimeout")),
            ("STOP_TIMEOTU", Some("stopTimeout")),
            ("idle", Some("idleTimeout")),
            ("environment", Some("env")),
            ("wbe", Some("web")),
            ("database", None),
            ("", None),
        ] {
            assert_eq!(nearest(word, known), expected, "{word}");
        }
    }
}
