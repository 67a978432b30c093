//! The groups of rows. Each has brokers of its own, a `run` that measures, and `rows` that judge.

mod controller;
mod failover;
mod replicated;
mod scale;
mod single;
mod start;
mod tools;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::contender::Side;
use crate::plan::Plan;
use crate::report::{Row, Target};
use crate::samples::Samples;

/// A group of rows that can be measured alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Group {
    /// One broker: produce and fetch, beside the bare loops
    Single,
    /// Three brokers: produce to three replicas
    Replicated,
    /// One broker: to the first acknowledgement, when empty and after a kill
    Start,
    /// Three brokers: from a leader's kill to the next acknowledgement
    Failover,
    /// One broker, under Kafka's own producer and consumer benchmarks
    Tools,
    /// Larch alone: many partitions, much data, and a consumer of old data
    Scale,
    /// Larch's metadata state machine alone: one broker of a hundred fails
    Controller,
}

impl Group {
    /// Those whose rows make up the target table.
    pub const TARGETS: [Group; 3] = [Group::Single, Group::Replicated, Group::Start];

    pub fn run(self, plan: &Plan, samples: &mut Samples) -> Result<()> {
        match self {
            Group::Single => single::run(plan, samples),
            Group::Replicated => replicated::run(plan, samples),
            Group::Start => start::run(plan, samples),
            Group::Failover => failover::run(plan, samples),
            Group::Tools => tools::run(plan, samples),
            Group::Scale => scale::run(plan, samples),
            Group::Controller => controller::run(plan, samples),
        }
    }

    /// A row for each figure of Larch's among the samples.
    pub fn rows(self, plan: &Plan, samples: &Samples) -> Vec<Row> {
        match self {
            Group::Single => single::rows(samples),
            Group::Replicated => replicated::rows(samples),
            Group::Start => start::rows(plan, samples),
            Group::Failover => failover::rows(samples),
            Group::Tools => tools::rows(samples),
            Group::Scale => scale::rows(plan, samples),
            Group::Controller => controller::rows(plan, samples),
        }
    }
}

fn memory_row(work: &str, samples: &Samples) -> Option<Row> {
    let peak = |side| samples.peak_memory_mib(side).filter(|_| side != Side::Bare);
    Row::compare(work, "MiB", Some(Target::AtMost(0.1)), peak)
}

/// A size, for a row's name.
fn size(mib: u64) -> String {
    if mib.is_multiple_of(1024) { format!("{} GiB", mib / 1024) } else { format!("{mib} MiB") }
}
