//! What 1,000 apps cost while none of them runs.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::{MANY, named, names};
use crate::client::ask;
use crate::figure::{Figure, Findings, Series, Target};
use crate::gauge::private_dirty_kb;
use crate::lab::{Lab, interleave};
use crate::peers::{self, Gives};
use crate::rig::processes::context_switches;
use crate::tool::Tool;
use crate::zso::{Site, WATCHED};

/// Time for a tool to finish what it has put off, before its memory is read.
const REST: Duration = Duration::from_secs(1);

pub fn memory(lab: &Lab) -> Result<Findings> {
    let mut tools = vec![
        Site::unmodified(lab, MANY, "", WATCHED)?.start("zso")?,
        peers::xinetd(lab, lab.ports(MANY), Gives::Listener)?,
    ];
    tools.extend(peers::systemd(lab, lab.ports(MANY), Gives::Listener)?);
    sleep(REST);

    let switches = |tool: &Tool| (tool.pids.iter().copied().map(context_switches)).sum::<u64>();
    let before: Vec<_> = tools.iter().map(switches).collect();
    let seconds = lab.effort(1, 10) as u64;
    sleep(Duration::from_secs(seconds));
    let since = |(tool, before)| vec![(switches(tool) - before) as f64];
    let woken = named(names(&tools), tools.iter().zip(before).map(since).collect());
    let sizes = interleave(tools.len(), 1, 1, |index| {
        private_dirty_kb(&tools[index].pids)
    })?;
    let sizes = named(names(&tools), sizes);

    let what = "Private dirty memory, 1,000 apps asleep";
    let size = Figure::new(what, "kB", &sizes[0], Target::AtMost(0.4));
    let what = format!("Wake-ups in {seconds} s, 1,000 apps asleep");
    let wake_ups = Figure::new(&what, "times", &woken[0], Target::AtMost(0.0));
    let size = size.against(&sizes[1]).beside(&sizes[2..]);
    Ok(vec![size, wake_ups.beside(&woken[1..])].into())
}

pub fn listen(lab: &Lab) -> Result<Findings> {
    let site = Site::unmodified(lab, MANY, "", WATCHED)?;
    let found = interleave(2, lab.effort(3, 9), lab.effort(2, 5), |index| {
        let tool = match index {
            0 => site.start("zso")?,
            _ => peers::xinetd(lab, site.ports.clone(), Gives::Listener)?,
        };
        let milliseconds = tool.milliseconds_to_listen;
        if index == 0 {
            // After a kill, the next start would have to look for leftovers.
            site.zso("stop")?;
        }
        Ok(milliseconds)
    })?;
    let mut all = named(["zso", "xinetd"], found);
    let systemd = peers::systemd(lab, lab.ports(MANY), Gives::Listener)?;
    all.extend(systemd.map(|tool| Series::new(&tool.name, vec![tool.milliseconds_to_listen])));
    let figure = Figure::new(
        "Until 1,000 apps listen",
        "ms",
        &all[0],
        Target::AtMost(0.5),
    );
    Ok(vec![figure.against(&all[1]).beside(&all[2..])].into())
}

pub fn growth(lab: &Lab) -> Result<Findings> {
    let woken = growth_after(lab, "1,000 apps woke and slept", |_, tool| {
        tool.ports.clone().try_for_each(|port| ask(port).map(drop))
    })?;
    let reloaded = growth_after(lab, "100 reloads", |site, _| {
        (1..=100).try_for_each(|edit| {
            site.change(edit)?;
            site.zso("reload").map(drop)
        })
    })?;
    Ok(vec![woken, reloaded].into())
}

fn growth_after(
    lab: &Lab,
    what: &str,
    work: impl Fn(&Site, &Tool) -> Result<()>,
) -> Result<Figure> {
    let site = Site::unmodified(lab, MANY, "", "idleTimeout = 0.1")?;
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for _ in 0..lab.effort(1, 3) {
        let tool = site.start("zso")?;
        let size = || {
            tool.settle()?;
            sleep(REST);
            private_dirty_kb(&tool.pids)
        };
        before.push(size()?);
        work(&site, &tool)?;
        after.push(size()?);
        site.zso("stop")?;
    }
    let (what, after) = (format!("Memory after {what}"), Series::new("zso", after));
    let figure = Figure::new(&what, "kB", &after, Target::AtMost(1.2));
    Ok(figure.against(&Series::new("at the start", before)))
}
