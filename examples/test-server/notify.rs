//! The app's side of sd_notify.

use std::env;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Sends one message, whose lines `fields` separates with commas.
pub fn send(fields: &str) {
    let socket = env::var("NOTIFY_SOCKET").expect("no NOTIFY_SOCKET");
    let name = socket.strip_prefix('@').expect("not an abstract socket");
    let address = SocketAddr::from_abstract_name(name).unwrap();
    UnixDatagram::unbound()
        .and_then(|sender| sender.send_to_addr(fields.replace(',', "\n").as_bytes(), &address))
        .expect("cannot notify");
}
