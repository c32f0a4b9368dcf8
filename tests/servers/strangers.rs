//! `allowFrom` while systemd keeps zso's sockets.

use std::io;

use crate::rig::{Load, declare};
use crate::systemd::{restart_under_load, start};

#[test]
fn allow_from_holds_while_zso_restarts() {
    let (project, web) = declare("test-server", "allowFrom = '127.0.0.1'");
    let systemd = start(&project);
    let address = web.clone();
    let strangers = Load::steady(1).of(move || {
        let client = address.try_send_from("127.0.0.2", "/");
        match client.and_then(|client| client.try_reply().ok()) {
            Some(reply) => Err(io::Error::other(format!("a stranger got {reply:?}"))),
            None => Ok(String::new()),
        }
    });
    restart_under_load(&project, &systemd, &web);
    strangers.stop();
}
