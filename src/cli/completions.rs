//! `zso completions`: a script that makes the shell ask zso itself at each Tab. So the answers
//! come from the one definition of the commands, and include the names of the apps.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Context;
use clap::{Arg, Command, ValueEnum};
use clap_complete::env::{Bash, Elvish, EnvCompleter, Fish, Powershell, Zsh};
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate};

use super::{Result, output, target};

/// Set by the script, to the name of its shell.
const VARIABLE: &str = "ZSO_COMPLETE";

/// From `fpath`, zsh runs the script at the first Tab, which then must be answered too.
const ZSH_FIRST_TAB: &str = "[[ $funcstack[1] != _zso ]] || $_comps[zso] \"$@\"\n";

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
    Elvish,
    Powershell,
}

pub fn execute(shell: Shell) -> Result {
    let (completer, ending): (&dyn EnvCompleter, _) = match shell {
        Shell::Bash => (&Bash, ""),
        Shell::Zsh => (&Zsh, ZSH_FIRST_TAB),
        Shell::Fish => (&Fish, ""),
        Shell::Elvish => (&Elvish, ""),
        Shell::Powershell => (&Powershell, ""),
    };
    let mut script = Vec::new();
    completer
        .write_registration(VARIABLE, "zso", "zso", "zso", &mut script)
        .context("cannot make the script")?;
    output::result(&(String::from_utf8_lossy(&script) + ending))
}

/// If the script is what called zso, prints the candidates and exits.
pub fn complete_if_asked(zso: fn() -> Command) {
    let complete_apps = move |argument: Arg| match argument.get_value_names() {
        Some([name]) if name == "APP" => {
            argument.add(ArgValueCandidates::new(move || app_names(zso())))
        }
        _ => argument,
    };
    let definition = || zso().mut_subcommands(|command| command.mut_args(complete_apps));
    CompleteEnv::with_factory(definition)
        .var(VARIABLE)
        .complete();
}

/// Empty if the file is bad, because completion must not print errors.
fn app_names(zso: Command) -> Vec<CompletionCandidate> {
    let folder = target::supervisor(named_file(zso).as_deref())
        .ok()
        .flatten();
    let config = folder.and_then(|folder| target::load(&folder).ok()?);
    let apps = config.iter().flat_map(target::app_names);
    apps.map(CompletionCandidate::new).collect()
}

/// The `--config` of the line that is being completed, which follows the first `--`.
fn named_file(zso: Command) -> Option<PathBuf> {
    let line = env::args_os().skip_while(|word| word != "--").skip(1);
    // bash makes a word of the sign in --config=FILE.
    let line: Vec<OsString> = line.filter(|word| word != "=").collect();
    let parsed = zso.ignore_errors(true).try_get_matches_from(line);
    let file: PathBuf = parsed.ok()?.remove_one("config")?;
    Some(match file.strip_prefix("~") {
        Ok(below) => env::home_dir()?.join(below),
        Err(_) => file,
    })
}
