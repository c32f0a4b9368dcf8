//! zso, a socket activator for Linux. docs/architecture.md explains the layout.

mod cli;
mod config;
mod import;
mod listen;
mod policy;
mod process;
mod protocol;
mod serve;
mod state;
mod supervisor;
mod sys;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    cli::answer_shell();
    match cli::Cli::parse().execute() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            error.print();
            error.exit_code()
        }
    }
}
