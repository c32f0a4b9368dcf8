//! zso, a socket activator for Linux. docs/architecture.md explains the layout.

#[cfg(not(target_pointer_width = "64"))]
compile_error!(
    "zso does not support 32-bit systems such as armv7; on a Raspberry Pi, use the 64-bit OS"
);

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
