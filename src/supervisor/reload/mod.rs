//! Applies a file, at the start and on a reload: all of it, or nothing.
//!
//! `read` does what may be slow, off the loop. `plan` binds the new sockets, which is the last
//! step that can fail. `apply` then changes what runs, and `routes` tells the web server.

pub mod apply;
mod plan;
pub mod read;
mod routes;
