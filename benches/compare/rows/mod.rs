//! The rows, each of which can run alone.

mod commands;
mod latency;
mod loads;
mod size;
mod sleep;
mod throughput;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::figure::{Findings, Series};
use crate::lab::Lab;
use crate::tool::Tool;

/// The number of apps wherever zso is compared with its peers at scale.
const MANY: u16 = 1000;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Row {
    /// Memory and first reply of five real apps: stopped, hibernated and frozen
    Apps,
    /// Hibernation of 250 MB and of 4 GB, and another app's wake meanwhile
    Large,
    /// Cold connect to first byte, above a bare spawn
    Cold,
    /// Cold connect to first byte with 1,000 apps
    Crowd,
    /// Memory and wake-ups with 1,000 apps asleep
    Memory,
    /// Throughput of an awake server, and zso's CPU meanwhile
    Awake,
    /// Connections a second with a process for each
    Connection,
    /// Small requests and bulk through the relay
    Proxy,
    /// Time until 1,000 apps listen
    Listen,
    /// Memory after 1,000 apps have woken and slept, and after 100 reloads
    Growth,
    /// The pause that a recycle adds
    Recycle,
    /// Every command at 1 to 10,000 apps
    Commands,
    /// Every admin endpoint at 1 to 10,000 apps
    Endpoints,
    /// Commands on all of 1 to 1,000 apps that are awake, each with a keep-alive client
    Fleet,
    /// CPU with 200 apps awake, 10,000 open connections, and 100 MB/s of logs
    Loads,
}

impl Row {
    pub fn name(self) -> String {
        let value = self.to_possible_value().expect("no row is hidden");
        value.get_name().into()
    }

    /// Its part of docs/performance.md.
    pub fn part(self) -> &'static str {
        match self {
            Row::Apps | Row::Large => "apps",
            Row::Commands | Row::Endpoints | Row::Fleet | Row::Loads => "scale",
            _ => "peers",
        }
    }

    pub fn measure(self, lab: &Lab) -> Result<Findings> {
        match self {
            Row::Apps => sleep::apps(lab),
            Row::Large => sleep::large(lab),
            Row::Cold => latency::cold(lab),
            Row::Crowd => latency::crowd(lab),
            Row::Memory => size::memory(lab),
            Row::Awake => throughput::awake(lab),
            Row::Connection => throughput::connection(lab),
            Row::Proxy => throughput::proxy(lab),
            Row::Listen => size::listen(lab),
            Row::Growth => size::growth(lab),
            Row::Recycle => latency::recycle(lab),
            Row::Commands => commands::commands(lab),
            Row::Endpoints => commands::endpoints(lab),
            Row::Fleet => commands::fleet(lab),
            Row::Loads => loads::loads(lab),
        }
    }
}

/// Gives what `interleave` found the contenders' names.
fn named<'a>(names: impl IntoIterator<Item = &'a str>, rounds: Vec<Vec<f64>>) -> Vec<Series> {
    let pairs = names.into_iter().zip(rounds);
    (pairs.map(|(name, rounds)| Series::new(name, rounds))).collect()
}

fn names(tools: &[Tool]) -> impl Iterator<Item = &str> {
    tools.iter().map(|tool| tool.name.as_str())
}
