//! The only `unsafe` in zso: safe wrappers for the system calls that nix lacks.

#![allow(unsafe_code)]

pub mod daemon;
