//! zso, a socket activator for Linux. docs/architecture.md explains the layout.

mod cli;
mod config;
mod import;
mod listen;
mod policy;
mod process;
mod protocol;
mod routes;
mod serve;
mod state;
mod supervisor;
mod sys;

fn main() -> std::process::ExitCode {
    cli::main()
}
