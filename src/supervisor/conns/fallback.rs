//! What a client gets whom no instance will serve: a text, a file, a redirect or another app.

use std::rc::Rc;

use http::StatusCode;
use log::Level;
use socket2::Socket;

use super::relay::dial_for;
use super::table::Connections;
use crate::config::{Fallback, Settings, read_file};
use crate::process::as_app;
use crate::protocol::Count;
use crate::serve::Page;
use crate::supervisor::context::{Context, Finished};
use crate::supervisor::sockets::bound_app::BoundApp;

/// Serves the app's unserved clients with these keys. `other` is its `fallback.app`, if any.
pub fn serve(
    app: &BoundApp,
    other: Option<&BoundApp>,
    mut keys: Vec<usize>,
    conns: &mut Connections,
    cx: &mut Context,
) {
    app.count(Count::Fallbacks, keys.len() as i64, cx);
    if let Some(other) = other {
        keys.retain(|&key| {
            let server = conns
                .unserved_client(key)
                .and_then(|client| dial(other, client));
            server
                .map(|server| conns.redirect(key, server, cx))
                .is_none()
        });
    }
    let Fallback::File { path, .. } = &app.settings().fallback else {
        return refuse(app.settings(), None, keys, conns, cx);
    };
    let (id, path, identity) = (app.id, path.clone(), app.identity.clone());
    cx.worker.run(move || {
        let read = || {
            Ok(as_app(identity.as_deref(), || {
                read_file(&path, Fallback::MAX_FILE)
            })??)
        };
        Finished::FallbackFile(id, keys, read())
    });
}

/// The app may have left the file meanwhile.
pub fn on_file(
    app: Option<&BoundApp>,
    keys: Vec<usize>,
    content: anyhow::Result<Vec<u8>>,
    conns: &mut Connections,
    cx: &mut Context,
) {
    if let (Some(app), Err(error)) = (app, &content) {
        app.set_error_once(Level::Error, format!("bad fallback: {error}"), cx);
    }
    let settings = app
        .map(|app| app.config.settings.clone())
        .unwrap_or_default();
    refuse(&settings, content.ok(), keys, conns, cx);
}

fn refuse(
    settings: &Settings,
    file: Option<Vec<u8>>,
    keys: Vec<usize>,
    conns: &mut Connections,
    cx: &Context,
) {
    let retry_after = settings.breaker.cooldown;
    let page = Rc::new(match (&settings.fallback, file) {
        (Fallback::Text { status, body }, _) => Page::text(*status, body.as_deref(), retry_after),
        (Fallback::Redirect { status, location }, _) => Page::redirect(*status, location),
        (Fallback::File { status, path }, Some(file)) => {
            Page::file(*status, path, file, retry_after)
        }
        (Fallback::File { status, .. }, None) => Page::text(*status, None, retry_after),
        (Fallback::App(_), _) => Page::text(StatusCode::SERVICE_UNAVAILABLE, None, retry_after),
    });
    keys.into_iter()
        .for_each(|key| conns.refuse(key, &page, cx));
}

/// The other app gets only clients that its own `allowFrom` would let in.
fn dial(other: &BoundApp, client: &Socket) -> Option<Socket> {
    let peer = client.peer_addr().ok()?.as_socket();
    let is_allowed = match peer {
        Some(peer) => other.settings().allows(peer.ip().to_canonical()),
        None => other.settings().allow_from.is_none(),
    };
    let streams = other
        .listeners
        .iter()
        .filter(|it| is_allowed && !it.is_udp());
    let listener = streams.min_by_key(|listener| listener.is_unix() != peer.is_none())?;
    let name = &other.config.name;
    dial_for(client, listener, listener.front())
        .inspect_err(|error| log::warn!("cannot pass a client on to {name}: {error}"))
        .ok()
}
