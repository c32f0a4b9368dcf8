//! How much gets through once the app is awake.

use anyhow::Result;

use super::{named, names};
use crate::client::{Reuse, ask, megabytes_per_second, requests_per_second};
use crate::figure::{Figure, Findings, Series, Target};
use crate::gauge::cpu_during;
use crate::lab::{Lab, interleave};
use crate::peers::{self, Gives};
use crate::tool::Tool;
use crate::zso::{Site, WATCHED, app};

const CLIENTS: usize = 32;

/// Warms each tool up, then gives them turns.
fn race(
    tools: &[Tool],
    rounds: usize,
    mut measure: impl FnMut(usize, &Tool) -> Result<f64>,
) -> Result<Vec<Series>> {
    for tool in tools {
        ask(tool.port())?;
    }
    let found = interleave(tools.len(), rounds, 1, |index| {
        measure(index, &tools[index])
    })?;
    Ok(named(names(tools), found))
}

pub fn awake(lab: &Lab) -> Result<Findings> {
    let alone = peers::alone(lab, "server alone", "")?;
    let upstream = peers::alone(lab, "upstream", "")?;
    let tools = [
        Site::unmodified(lab, 1, "", WATCHED)?.start("zso")?,
        alone,
        peers::socket_proxyd(lab, &upstream)?,
    ];
    let mut figures = Vec::new();
    for reuse in [Reuse::KeepAlive, Reuse::Close] {
        let mut cpu = Vec::new();
        let all = race(&tools, lab.effort(1, 11), |index, tool| {
            let load = || requests_per_second(tool.port(), CLIENTS, reuse);
            let (share, rate) = cpu_during(&tool.pids, load)?;
            cpu.extend((index == 0).then_some(share));
            Ok(rate)
        })?;
        let what = format!("Awake, {}", reuse.name());
        let rate = Figure::new(&what, "req/s", &all[0], Target::AtLeast(0.97));
        figures.push(rate.against(&all[1]).beside(&all[2..]));
        let (what, cpu) = (
            format!("zso's CPU, {}", reuse.name()),
            Series::new("zso", cpu),
        );
        figures.push(Figure::new(&what, "% of a core", &cpu, Target::AtMost(1.0)));
    }
    Ok(figures.into())
}

pub fn connection(lab: &Lab) -> Result<Findings> {
    let for_each = |port| app(lab, port, "connection", "handoff = \"connection\"");
    let mut tools = vec![
        Site::new(lab, 1, for_each)?.start("zso")?,
        peers::xinetd(lab, lab.ports(1), Gives::Connection)?,
        peers::alone(lab, "bare spawn loop", "spawn")?,
        peers::socket_activate(lab, lab.ports(1), Gives::Connection)?,
    ];
    tools.extend(peers::systemd(lab, lab.ports(1), Gives::Connection)?);
    let mut all = race(&tools, lab.effort(1, 7), |_, tool| {
        let rate = requests_per_second(tool.port(), 8, Reuse::Close)?;
        tool.fall_silent()?;
        Ok(rate)
    })?;
    let figure = Figure::new(
        "`connection` handoff",
        "conn/s",
        &all[0],
        Target::AtLeast(0.95),
    );
    let bare = all.remove(2);
    Ok(vec![figure.against(&bare).beside(&all[1..])].into())
}

pub fn proxy(lab: &Lab) -> Result<Findings> {
    let behind_zso = lab.ports(1).start;
    let keys = format!("handoff = \"proxy\"\nupstream = \"127.0.0.1:{behind_zso}\"");
    let relayed = |port| app(lab, port, &behind_zso.to_string(), &keys);
    let alone = peers::alone(lab, "server alone", "")?;
    let tools = [
        Site::new(lab, 1, relayed)?.start("zso")?,
        peers::socket_proxyd(lab, &alone)?,
        alone,
    ];
    let rounds = lab.effort(1, 7);
    let figure = |load: &str, unit, all: Vec<Series>| {
        let what = format!("`proxy` handoff, {load}");
        (Figure::new(&what, unit, &all[0], Target::AtLeast(1.5)))
            .against(&all[1])
            .beside(&all[2..])
    };
    let mut figures = Vec::new();
    for reuse in [Reuse::KeepAlive, Reuse::Close] {
        let all = race(&tools, rounds, |_, tool| {
            requests_per_second(tool.port(), CLIENTS, reuse)
        })?;
        figures.push(figure(reuse.name(), "req/s", all));
    }
    let all = race(&tools, rounds, |_, tool| megabytes_per_second(tool.port()))?;
    figures.push(figure("bulk", "MB/s", all));
    Ok(figures.into())
}
