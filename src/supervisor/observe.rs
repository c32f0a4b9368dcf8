//! Looks at an app's queues and connections, for its policy and for `zso status`.

use super::app::ManagedApp;
use super::conns::table::Connections;
use super::context::Context;
use super::instance::jobs::Jobs;
use super::sockets::observer::list_in;
use crate::listen::{SocketInfo, SocketTable, listing_is_slow};
use crate::policy::ObserveDepth;
use crate::protocol::{Connection, Lane, Observation, PerLane, Queue};

/// The arrivals must have been counted just before.
pub fn observe(
    app: &mut ManagedApp,
    depth: ObserveDepth,
    jobs: &Jobs,
    conns: &Connections,
    cx: &mut Context,
) -> Observation {
    let addresses = 0..app.bound.listeners.len();
    let queues =
        addresses.map(|address| PerLane(Lane::BOTH.map(|lane| queue(app, lane, address, cx))));
    let queues = queues.collect();
    let lane = app
        .newest_instance()
        .map(|it| it.lane())
        .unwrap_or_default();
    let quick = match (depth, &mut app.instances[lane]) {
        (ObserveDepth::Queues, _) => {
            return Observation {
                queues,
                connections: None,
            };
        }
        (ObserveDepth::AnyConnection, Some(instance)) => {
            instance.any_connection(cx).map(|it| vec![it])
        }
        (ObserveDepth::Turnover, Some(instance)) if listing_is_slow() => {
            instance.connections_by_descriptors(&app.bound, cx)
        }
        (
            ObserveDepth::AnyConnection | ObserveDepth::Turnover | ObserveDepth::AllConnections,
            _,
        ) => None,
    };
    let mut held = PerLane::default();
    match quick {
        Some(quick) => held[lane] = quick,
        None => held = connections(app, &SocketTable::default(), jobs, conns, cx),
    }
    Observation {
        queues,
        connections: Some(held),
    }
}

fn queue(app: &mut ManagedApp, lane: Lane, address: usize, cx: &Context) -> Queue {
    let mut queue = app.bound.listeners[address].observe(lane, &cx.diag);
    if app.is_held_over(lane, address) {
        queue.held_over = std::mem::take(&mut queue.waiting);
    }
    queue
}

/// What each lane's instance holds, and the handshakes that may yet reach it. What `table` lacks
/// is read afresh.
pub fn connections(
    app: &mut ManagedApp,
    table: &SocketTable,
    jobs: &Jobs,
    conns: &Connections,
    cx: &mut Context,
) -> PerLane<Vec<Connection>> {
    let has_sibling = app.all_instances().count() > 1;
    let is_apps = |seen: &SocketInfo| {
        !seen.connection.is_open() || seen.inode != 0 && !conns.holds(seen.inode)
    };
    let (mut held, mut listed) = (PerLane::default(), None);
    app.each_instance(|instance, app| {
        held[instance.lane()] = instance.known_connections(conns).unwrap_or_else(|| {
            let listing = || {
                list_in(table, app, &cx.diag)
                    .map(|all| Vec::from_iter(all.into_iter().filter(is_apps)))
            };
            match listed.get_or_insert_with(listing) {
                Ok(listed) => instance.connections_among(listed, has_sibling, app, jobs, cx),
                Err(error) => {
                    log::warn!("cannot see the connections of {}: {error}", app.config.name);
                    // Nothing may be stopped on the strength of a failed look.
                    vec![Connection::unanswered(0)]
                }
            }
        });
    });
    held
}

/// Sees to what an app may have done to the sockets that it shares with zso.
pub fn tend_lanes(app: &mut ManagedApp, cx: &mut Context) {
    let has_sibling = app.all_instances().count() > 1;
    app.each_instance(|instance, app| instance.watch_self_connections(has_sibling, app, cx));
    for lane in Lane::BOTH {
        if app.is_accepting(lane) {
            app.each_listener("keep listening", cx, |listener| listener.mend(lane));
        }
    }
}
