//! Accepts clients in an instance's name, under `connection` and `proxy`, as far as it has room.

use std::net::SocketAddr;
use std::time::Duration;

use socket2::Socket;

use super::handle::Handle;
use super::{Delivery, EnvFile, Instance};
use crate::policy::{AcceptLimit, Event, InstanceEvent, Outcome};
use crate::protocol::Lane;
use crate::supervisor::conns::proxy::{CONNECT_TIMEOUT, Proxy};
use crate::supervisor::conns::table::Connections;
use crate::supervisor::context::{Context, EnvFor};
use crate::supervisor::reactor::Io;
use crate::supervisor::sockets::bound_app::BoundApp;

const CLIENTS_PER_TURN: usize = 16;
/// When to try again after a refusal or a shortage.
const RETRY: Duration = Duration::from_millis(20);

/// No client was served. It holds when to try again, if no event will tell.
type Pause = Option<Duration>;

impl Instance {
    /// How many clients zso may accept for it; `None` if it accepts by itself.
    pub fn gate(&mut self) -> Option<&mut AcceptLimit> {
        match &mut self.delivery {
            Delivery::Direct => None,
            Delivery::PerConnection(_, gate, _) | Delivery::Proxy(_, gate) => Some(gate),
        }
    }

    /// How many more clients it may have now.
    fn room(&self, app: &BoundApp) -> usize {
        let (open, gate) = match &self.delivery {
            Delivery::Direct => return 0,
            Delivery::PerConnection(spawner, gate, _) => (spawner.children().len(), gate),
            Delivery::Proxy(proxy, gate) => (proxy.relays().len(), gate),
        };
        let limit = app.settings().max_connections;
        match gate {
            AcceptLimit::Closed => 0,
            AcceptLimit::One | AcceptLimit::Open => limit
                .map_or(usize::MAX, |it| it.get() as usize)
                .saturating_sub(open),
        }
    }

    /// Serves the clients that wait on the lane `from`.
    pub fn accept_clients(
        &mut self,
        from: Lane,
        app: &mut BoundApp,
        conns: &mut Connections,
        cx: &mut Context,
    ) {
        let (mut pause, mut served) = (Some(Duration::ZERO), 0);
        for turn in 0..CLIENTS_PER_TURN {
            if let Err(stopped) = self.accept_one(from, turn, app, conns, cx) {
                pause = stopped;
                break;
            }
            served += 1;
            if let Some(gate @ AcceptLimit::One) = self.gate() {
                *gate = AcceptLimit::Closed;
            }
        }
        if let Some(pause) = pause {
            cx.reactor.set_timer_within(Io::Lane(app.id, from), pause);
        }
        match &mut self.delivery {
            Delivery::Proxy(..) if served > 0 => {
                cx.events.post(app.id, Event::Served(Outcome::Good(served)))
            }
            Delivery::PerConnection(spawner, gate, env_file) => {
                if *env_file == EnvFile::Fresh && (served > 0 || *gate != AcceptLimit::Closed) {
                    *env_file = EnvFile::Stale;
                }
                match spawner.upkeep(cx) {
                    // Its next client may be waiting for the `envFile`.
                    Some(Duration::ZERO) if matches!(env_file, EnvFile::Reading(_)) => {}
                    Some(Duration::ZERO) => _ = self.report_if_gone(true, app, conns, cx),
                    Some(delay) => {
                        (cx.reactor).set_timer_within(Io::Lane(app.id, self.lane()), delay)
                    }
                    None => {}
                }
            }
            Delivery::Direct | Delivery::Proxy(..) => {}
        }
    }

    fn accept_one(
        &mut self,
        from: Lane,
        turn: usize,
        app: &mut BoundApp,
        conns: &mut Connections,
        cx: &mut Context,
    ) -> Result<(), Pause> {
        let (instance, room) = (self.handle, self.room(app));
        match &mut self.delivery {
            // The end of a connection asks for its own lane only.
            _ if room == 0 => Err((from != instance.lane).then_some(RETRY)),
            Delivery::Direct => Err(None),
            Delivery::PerConnection(.., env_file)
                if *env_file != EnvFile::Fresh && app.config.home.env_file.is_some() =>
            {
                if *env_file == EnvFile::Stale && app.queue_length(from, &cx.diag) > 0 {
                    *env_file = EnvFile::Reading(from);
                    app.read_env_file(EnvFor::Instance(instance.id), cx);
                }
                Err(None)
            }
            Delivery::PerConnection(spawner, ..) => {
                let client = next_client(instance, from, turn, app, cx)?;
                let has_process = spawner.serve(client, instance.id, app, conns, cx);
                has_process.then_some(()).ok_or(Some(RETRY))
            }
            Delivery::Proxy(proxy, gate) => {
                let waiting = app.queue_length(from, &cx.diag);
                let server =
                    match proxy.connected(room.min(waiting as usize), app, instance.lane, cx) {
                        Ok(server) => server.ok_or((waiting > 0).then_some(CONNECT_TIMEOUT))?,
                        Err(error) => {
                            on_upstream_error(&error, proxy, *gate, waiting, instance, cx);
                            return Err(Some(RETRY));
                        }
                    };
                let (client, _) = next_client(instance, from, turn, app, cx)?;
                proxy.serve(client, server, instance.id, app, conns, cx);
                Ok(())
            }
        }
    }

    /// A connection that zso relayed to it has closed.
    pub fn on_relay_end(
        &mut self,
        key: usize,
        app: &mut BoundApp,
        conns: &mut Connections,
        cx: &mut Context,
    ) {
        // Only an instance that was full can have left clients waiting.
        let was_full = self.room(app) == 0;
        if let Delivery::Proxy(proxy, _) = &mut self.delivery {
            proxy.on_close(key);
        }
        if was_full {
            self.accept_clients(self.lane(), app, conns, cx);
        }
    }
}

/// The next client from any address. Each gets its turn at being asked first.
fn next_client(
    instance: Handle,
    from: Lane,
    turn: usize,
    app: &mut BoundApp,
    cx: &mut Context,
) -> Result<(Socket, Option<SocketAddr>), Pause> {
    let (count, first) = (app.listeners.len(), turn + instance.id.serial as usize);
    for address in (0..count).map(|offset| (first + offset) % count) {
        if let Some(client) = app.accept(from, address, cx).map_err(Some)?.flatten() {
            app.listeners[address].counters[from].serve();
            return Ok(client);
        }
    }
    Err(None)
}

fn on_upstream_error(
    error: &std::io::Error,
    proxy: &mut Proxy,
    gate: AcceptLimit,
    waiting: u32,
    instance: Handle,
    cx: &mut Context,
) {
    use libc::{EADDRNOTAVAIL, EAGAIN, EMFILE, ENFILE};
    proxy.forget_source();
    if matches!(
        error.raw_os_error(),
        Some(EAGAIN | EMFILE | ENFILE | EADDRNOTAVAIL)
    ) {
        return;
    }
    if proxy.on_refusal() || gate == AcceptLimit::One {
        (cx.events).post(instance.id.app, Event::Served(Outcome::Refused(waiting)));
    }
    instance.report(InstanceEvent::Unreachable, cx);
}
