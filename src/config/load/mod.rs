//! Builds a `Config` from files or from flags.

mod addresses;
mod app_list;
mod document;
mod flags;
mod include;
mod pattern;
mod routes;

pub use document::{check_text, load};
pub use flags::{Flags, from_flags};
