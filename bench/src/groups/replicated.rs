//! Three brokers a side, and three replicas of every partition.

use anyhow::Result;

use super::memory_row;
use crate::arena::{Arena, warm_up};
use crate::contender::{CLUSTER_NODES, Contender, Side};
use crate::plan::Plan;
use crate::report::Row;
use crate::report::Target::{AtLeast, AtMost};
use crate::samples::{Figure, Samples};
use crate::server::{Brokers, Server};
use crate::work::Work;

const SERIES: [&[Work]; 3] = [&[Work::Paced], &[Work::Batches], &[Work::SyncedRequests]];
/// A side sustains a rate if it gets through this share of it, the last replies included.
const SUSTAINED: f64 = 0.9;

pub fn run(plan: &Plan, samples: &mut Samples) -> Result<()> {
    let mut servers: Vec<Box<dyn Server>> = Vec::new();
    for side in plan.brokers() {
        eprintln!("starting a cluster of {}", side.name());
        let mut brokers = Brokers::new(Contender::cluster(side));
        // Three JVMs share the cores, so they get two parts.
        warm_up(&mut brokers, &[Work::Batches; 2], plan)?;
        servers.push(Box::new(brokers));
    }
    Arena { plan, servers, nodes: CLUSTER_NODES }.compete(&SERIES, samples)
}

pub fn rows(samples: &Samples) -> Vec<Row> {
    let row = |shape: &str, work, figure: Figure, target| {
        let of = |side| samples.figure(work, side, figure);
        Row::compare(&format!("Three replicas, {shape}"), figure.unit, Some(target), of)
    };
    let paced = samples.rate.and_then(|rate| {
        let shape = format!("1 KiB requests at {rate}/s, unsynced");
        let row = row(&shape, Work::Paced, Figure::P99, AtMost(0.5))?;
        let behind = |&side: &Side| {
            let achieved = samples.figure(Work::Paced, side, Figure::REQUESTS);
            achieved.is_some_and(|achieved| achieved.median < SUSTAINED * f64::from(rate))
        };
        let behind = [Side::Larch, Side::Kafka].into_iter().find(behind);
        let void = behind.map(|side| format!("{} fell behind; give a lower --rate", side.name()));
        Some(Row { void, ..row })
    });
    let synced = "synced, 1 KiB requests, 100 partitions";
    let rows = [
        row("full batches, unsynced", Work::Batches, Figure::MIB_PER_CPU, AtLeast(2.0)),
        paced,
        row(synced, Work::SyncedRequests, Figure::REQUESTS, AtLeast(3.0)),
        memory_row("Peak memory, three brokers", samples),
    ];
    rows.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::Turn;
    use crate::samples::tests::{samples, turn};

    #[test]
    fn a_latency_at_a_rate_that_kafka_did_not_sustain_proves_nothing() {
        let misses = |seconds| {
            let kafka = Turn { seconds, p99_ms: 900.0, ..turn(Work::Paced, Side::Kafka) };
            let mut samples = samples([turn(Work::Paced, Side::Larch), kafka]);
            samples.rate = Some(500);
            rows(&samples)[0].misses()
        };
        assert_eq!(misses(2.1), [""; 0]);
        assert!(misses(3.0)[0].contains("Kafka fell behind"));
    }
}
