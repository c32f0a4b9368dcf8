//! The commands. Results go to stdout and messages to stderr, and a command that changes
//! something says for which file.

mod app_command;
mod check;
mod client;
mod completions;
mod error;
mod import;
mod init;
mod launch;
mod leftovers;
mod logs;
mod man;
mod output;
mod reload;
mod run;
mod since;
mod start;
mod status;
mod stop;
mod target;
mod upgrade;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueHint};

use crate::config::Flags;
use crate::protocol::Command;
use crate::supervisor::Handover;
use error::{Error, Result};

const AFTER_HELP: &str = "\
Examples:
  zso init                                    write a zso.toml for the project here
  zso start                                   serve the apps of ./zso.toml
  zso run --listen 5000 -- node server.js     serve one app, with no file

Environment:
  ZSO_CONFIG      the file, as with --config
  ZSO_STATE_DIR   where locks, control sockets and logs are kept
  ZSO_LOG         error, warn, info (the default), debug or trace

Exit codes: 0 done, 1 failed, 2 bad usage or bad file, 3 not running";

/// Starts any server on its first connection, and stops it when it is idle
#[derive(Debug, Parser)]
#[command(name = "zso", version, max_term_width = 100, after_help = AFTER_HELP)]
struct Cli {
    /// The file [default: zso.toml here or in a parent directory, else /etc/zso/zso.toml]
    #[arg(short, long, global = true, value_name = "FILE", display_order = 100)]
    config: Option<PathBuf>,

    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Debug, Subcommand)]
enum CliCommand {
    /// Start zso in the background, or put stopped apps back in service
    ///
    /// Returns once every socket listens. No app runs until its first client comes. A start that
    /// fails leaves nothing running or bound.
    #[command(override_usage = "zso start [OPTIONS] [APP]...\n       \
                                zso start --listen <ADDR> [OPTIONS] -- <COMMAND>...")]
    Start(start::StartArgs),

    /// Run zso in the foreground, printing the apps' output
    ///
    /// For service managers, containers and trying things out. Ctrl-C or TERM stops it as
    /// `zso stop` does, and a second one at once. HUP reloads.
    #[command(override_usage = "zso run [OPTIONS]\n       \
                                zso run --listen <ADDR> [OPTIONS] -- <COMMAND>...")]
    Run(Flags),

    /// Stop zso and all its apps, or take some apps out of service
    ///
    /// Connections that are open or queued are served first. With no APP, returns when every
    /// process is gone and the ports are free.
    Stop(stop::StopArgs),

    /// Show the state of all apps, or the details of some
    #[command(visible_alias = "list")]
    Status(status::StatusArgs),

    /// Start apps now, and wait until they are ready
    Wake {
        #[command(flatten)]
        apps: AppNames,

        /// Also keep them awake for this long, such as 90min; sleep and stop end that
        #[arg(long = "for", value_name = "TIME", value_parser = app_command::wake_time)]
        time: Option<Duration>,
    },

    /// Move apps' memory to disk now; the next client brings it back
    ///
    /// Waits until an app has no open connection. It keeps its processes and all its state.
    Hibernate(AppNames),

    /// Drain and stop apps now; the next client wakes them
    Sleep {
        #[command(flatten)]
        apps: AppNames,

        /// Do not wait for connections to finish
        #[arg(long)]
        now: bool,
    },

    /// Replace running instances, and wait until the new ones are ready
    ///
    /// The old instance serves everyone until its open connections have ended. Apps that are
    /// asleep stay asleep, and failing apps get a fresh chance.
    Restart {
        /// The apps to restart [default: all]
        #[arg(value_name = "APP")]
        apps: Vec<String>,

        /// Do not wait for connections to finish
        #[arg(long)]
        now: bool,
    },

    /// Apply the edited file
    ///
    /// Unchanged sockets stay open, and an instance is replaced only if what it was started with
    /// has changed. A bad file or a port in use changes nothing.
    Reload,

    /// Replace the running supervisor by the program that is now installed
    ///
    /// That program first checks the file, and nothing changes if it fails. Then the apps drain
    /// and stop. The pid and the sockets stay, so new clients wait and none is refused.
    Upgrade,

    /// Print the apps' output, with zso's events in between
    Logs(logs::LogsArgs),

    /// Check the file, and that its commands and directories exist; start nothing
    Check,

    /// Print a zso.toml for an inetd.conf, xinetd's files or a zero.config
    ///
    /// The services keep their addresses and their clients. A restriction that cannot be carried
    /// over is an error, and any other setting that is dropped is a warning.
    Import(import::ImportArgs),

    /// Write a zso.toml for the project in this directory
    ///
    /// Finds the command and its port from a Procfile, manage.py, config.ru, go.mod, Cargo.toml,
    /// package.json or a jar. Never overwrites a file.
    Init(init::Arguments),

    /// Print the script that makes a shell complete commands, flags and app names
    ///
    /// For bash, put `source <(zso completions bash)` in ~/.bashrc.
    Completions {
        /// The shell that will read the script
        shell: completions::Shell,
    },

    /// Print the JSON schema of zso.toml, for editors
    Schema,

    /// Write the man pages to a directory
    Man {
        /// Such as ~/.local/share/man/man1
        #[arg(value_hint = ValueHint::DirPath)]
        dir: PathBuf,
    },
}

#[derive(Debug, Args)]
struct AppNames {
    /// Names from the file
    #[arg(value_name = "APP", required = true)]
    apps: Vec<String>,
}

pub fn main() -> ExitCode {
    completions::complete_if_asked(Cli::command);
    let outcome = match Handover::receive() {
        Ok(None) => Cli::parse().execute(),
        Ok(Some(invocation)) => upgrade::succeed(invocation, flags_in),
        Err(error) => Err(error.into()),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    output::failure(&error);
    error.exit_code()
}

/// The flags of one app, from the command line that has started a supervisor.
fn flags_in(arguments: &[OsString]) -> Result<Flags> {
    match Cli::try_parse_from(arguments).map(|cli| cli.command) {
        Ok(CliCommand::Start(arguments)) => Ok(arguments.flags),
        Ok(CliCommand::Run(flags)) => Ok(flags),
        Ok(_) => Err(Error::Usage("that command starts no supervisor".into())),
        Err(error) => Err(Error::Usage(error.to_string())),
    }
}

impl Cli {
    fn execute(self) -> Result {
        let file = self.config.as_deref();
        match self.command {
            CliCommand::Start(arguments) => start::execute(file, arguments),
            CliCommand::Run(flags) => run::execute(file, flags),
            CliCommand::Stop(arguments) => stop::execute(file, arguments),
            CliCommand::Status(arguments) => status::execute(file, arguments),
            CliCommand::Wake { apps, time } => app_command::execute(
                file,
                time.map_or(Command::Wake, Command::WakeFor),
                apps.apps,
            ),
            CliCommand::Hibernate(AppNames { apps }) => {
                app_command::execute(file, Command::Hibernate, apps)
            }
            CliCommand::Sleep { apps, now } => {
                app_command::execute(file, Command::Sleep { now }, apps.apps)
            }
            CliCommand::Restart { apps, now } => {
                app_command::execute(file, Command::Restart { now }, apps)
            }
            CliCommand::Reload => reload::execute(file),
            CliCommand::Upgrade => upgrade::execute(file),
            CliCommand::Logs(arguments) => logs::execute(file, arguments),
            CliCommand::Init(arguments) => init::execute(file, arguments),
            CliCommand::Completions { shell } => completions::execute(shell),
            CliCommand::Schema => output::result(&crate::config::json_schema()),
            CliCommand::Man { dir } => man::execute(Cli::command(), &dir),
            CliCommand::Check => check::execute(file),
            CliCommand::Import(arguments) => import::execute(arguments),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn the_flags_of_one_app_come_together_or_not_at_all() {
        let parses = |line: &str| Cli::try_parse_from(line.split(' ')).is_ok();
        assert!(parses("zso start --listen 80 --listen 81 -- node -c x.js"));
        assert!(parses("zso start web api -c other.toml"));
        assert!(!parses("zso start --listen 80"));
        assert!(!parses("zso run -- node x.js"));
        assert!(!parses("zso run --idle-timeout 5"));
        assert!(!parses("zso start web --listen 80 -- node"));
    }

    #[test]
    fn the_manual_names_every_command_and_flag() {
        let manual = include_str!("../../docs/commands.md");
        for command in Cli::command().get_subcommands() {
            let flags = command.get_arguments().filter_map(|flag| flag.get_long());
            let flags = flags.map(|flag| format!("--{flag}"));
            for word in flags.chain([format!("zso {}", command.get_name())]) {
                assert!(manual.contains(&word), "docs/commands.md lacks {word}");
            }
        }
    }
}
