//! The only `unsafe` in zso: safe wrappers for the system calls that nix lacks.

#![allow(unsafe_code)]

pub mod credentials;
pub mod daemon;
pub mod descriptors;
pub mod heap;
pub mod inherit;
mod locks_limit;
pub mod mapping;
pub mod multicast;
pub mod process;
pub mod ptrace;
pub mod seccomp;
pub mod signals;
pub mod socket;
pub mod socket_options;
pub mod spawn;
pub mod time;
