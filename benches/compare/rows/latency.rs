//! How long a client waits for an app that is not running.

use std::ops::Range;
use std::process::Child;
use std::time::Instant;

use anyhow::{Result, bail};
use nix::sys::signal::Signal;

use super::{MANY, named, names};
use crate::client::{Call, Reuse, ask};
use crate::figure::{Figure, Findings, Series, Target};
use crate::lab::{Lab, interleave, milliseconds_since};
use crate::peers::{self, Bare, Gives};
use crate::rig::processes;
use crate::tool::Tool;
use crate::zso::{Site, app};

/// In milliseconds. The server exits after its answer, so the next wake-up is cold too.
fn wake(tool: &Tool, port: u16) -> Result<f64> {
    let answer = ask(port)?;
    tool.settle()?;
    Ok(answer.milliseconds)
}

/// Twenty ports at most, evenly apart, since a peer may search a list for the one that is ready.
fn some_of(ports: &Range<u16>) -> Vec<u16> {
    ports.clone().step_by(ports.len().div_ceil(20)).collect()
}

/// zso under `auto`, then under `fds`, then the peers that can hold many listeners.
fn activators(lab: &Lab, apps: u16) -> Result<Vec<Tool>> {
    let by_descriptor = |port| app(lab, port, "fds once", "handoff = \"fds\"");
    let mut tools = vec![
        Site::unmodified(lab, apps, "once", "")?.start("auto")?,
        Site::new(lab, apps, by_descriptor)?.start("fds")?,
        peers::xinetd(lab, lab.ports(apps), Gives::Listener)?,
    ];
    tools.extend(peers::systemd(lab, lab.ports(apps), Gives::Listener)?);
    for tool in &tools {
        for port in some_of(&tool.ports) {
            wake(tool, port)?;
        }
    }
    Ok(tools)
}

pub fn cold(lab: &Lab) -> Result<Findings> {
    let mut tools = activators(lab, 1)?;
    tools.push(peers::socket_activate(
        lab,
        lab.ports(1),
        Gives::Connection,
    )?);
    let (mut bare, single_use) = (Bare::new(lab, "once")?, lab.ports(1));
    let (rounds, samples) = (lab.effort(3, 9), lab.effort(15, 50));
    let found = interleave(tools.len() + 2, rounds, samples, |index| match index {
        0 => bare.wake(),
        1 => {
            let tool = peers::socket_activate(lab, single_use.clone(), Gives::Listener)?;
            tool.settle()?;
            let answer = ask(tool.port())?;
            drop(tool);
            tools[0].settle()?;
            Ok(answer.milliseconds)
        }
        _ => wake(&tools[index - 2], tools[index - 2].port()),
    })?;
    let first = [Bare::NAME, "systemd-socket-activate"];
    let mut all = named(first.into_iter().chain(names(&tools)), found);
    let mut bare = all.remove(0);
    let mut peers: Vec<_> = all.iter().map(|series| series.above(&bare)).collect();
    let own: Vec<_> = peers.drain(1..3).collect();
    peers.sort_by(|a, b| a.median().total_cmp(&b.median()));
    bare.name += " itself";
    peers.push(bare);
    let figure = |zso: &Series| {
        let what = format!("Cold first byte above a bare spawn, `{}`", zso.name);
        (Figure::new(&what, "ms", zso, Target::AtMost(0.5)))
            .against(&peers[0])
            .beside(&peers[1..])
    };
    Ok(own.iter().map(figure).collect::<Vec<_>>().into())
}

pub fn crowd(lab: &Lab) -> Result<Findings> {
    let tools = activators(lab, MANY)?;
    let mut bare = Bare::new(lab, "once")?;
    let mut turns: Vec<_> = (tools.iter())
        .map(|tool| some_of(&tool.ports).into_iter().cycle())
        .collect();
    let (rounds, samples) = (lab.effort(3, 9), lab.effort(20, 40));
    let found = interleave(tools.len() + 1, rounds, samples, |index| {
        match turns.get_mut(index).and_then(Iterator::next) {
            Some(port) => wake(&tools[index], port),
            None => bare.wake(),
        }
    })?;
    let all = named(names(&tools).chain([Bare::NAME]), found);
    let figure = |zso: &Series| {
        let what = format!("Cold first byte with 1,000 apps, `{}`", zso.name);
        (Figure::new(&what, "ms", zso, Target::AtMost(0.5)))
            .against(&all[2])
            .beside(&all[3..])
    };
    Ok(all[..2].iter().map(figure).collect::<Vec<_>>().into())
}

/// From the last answer of one instance to the first of the next, for a client that never pauses.
pub fn recycle(lab: &Lab) -> Result<Findings> {
    let tool = Site::unmodified(lab, 1, "", "maxRequests = 100")?.start("zso")?;
    let mut bare = Bare::new(lab, "")?;
    let (rounds, samples) = (lab.effort(3, 9), lab.effort(10, 40));
    let found = interleave(2, rounds, samples, |index| match index {
        0 => recycled_by_zso(&tool),
        _ => recycled_directly(&mut bare),
    })?;
    let all = named(["whole pause", "the app's own stop and start"], found);
    let (what, added) = ("Pause that a recycle adds", all[0].above(&all[1]));
    let figure = Figure::new(what, "ms", &added, Target::AtMost(5.0));
    Ok(vec![figure.beside(&all)].into())
}

fn recycled_by_zso(tool: &Tool) -> Result<f64> {
    let old = ask(tool.port())?.pid;
    for _ in 0..100_000 {
        let last = Instant::now();
        if ask(tool.port())?.pid != old {
            return Ok(milliseconds_since(last));
        }
    }
    bail!("zso did not recycle the app")
}

fn recycled_directly(bare: &mut Bare) -> Result<f64> {
    let stop = |mut server: Child| {
        processes::signal(server.id(), Signal::SIGTERM);
        server.wait()
    };
    let old = bare.spawn()?;
    for _ in 0..100 {
        ask(bare.port())?;
    }
    let last = Instant::now();
    stop(old)?;
    let mut call = Call::new(bare.port(), "/", Reuse::Close)?;
    let new = bare.spawn()?;
    call.answer()?;
    let pause = milliseconds_since(last);
    stop(new)?;
    Ok(pause)
}
