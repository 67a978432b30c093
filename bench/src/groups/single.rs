//! One broker a side, and the bare loops.

use anyhow::Result;

use super::memory_row;
use crate::arena::{Arena, warm_up};
use crate::bare::BareLoop;
use crate::contender::{Contender, Side};
use crate::plan::Plan;
use crate::report::Row;
use crate::report::Target::AtLeast;
use crate::samples::{Figure, Samples};
use crate::server::{Brokers, Server};
use crate::work::Work;

pub const WARM_UP: [Work; 3] = [Work::Batches, Work::FetchPlaintext, Work::FetchTls];

/// Small requests come first, since they also warm Kafka for the large ones.
const SERIES: [&[Work]; 5] = [
    &[Work::Requests],
    &[Work::TinyRequests],
    &[Work::SyncedRequests],
    &[Work::Batches, Work::FetchPlaintext, Work::FetchTls, Work::FetchDisk],
    &[Work::SyncedBatches],
];

/// A row of the target table.
pub struct Spec {
    pub name: &'static str,
    pub work: Work,
    pub figure: Figure,
    /// The least ratio to Kafka's figure.
    pub kafka: f64,
    /// The least ratio to the bare loop's.
    pub bare: Option<f64>,
}

pub const SPECS: [Spec; 7] = [
    Spec {
        name: "Produce, full batches, unsynced",
        work: Work::Batches,
        figure: Figure::MIB_PER_CPU,
        kafka: 1.5,
        bare: Some(1.0 / 1.3),
    },
    Spec {
        name: "Produce, 100 bytes a request, 64 connections, unsynced",
        work: Work::TinyRequests,
        figure: Figure::REQUESTS_PER_CPU,
        kafka: 3.0,
        bare: None,
    },
    Spec {
        name: "Fetch, plaintext, cached",
        work: Work::FetchPlaintext,
        figure: Figure::MIB_PER_CPU,
        kafka: 1.0,
        bare: Some(1.0 / 1.25),
    },
    Spec {
        name: "Fetch, TLS, cached",
        work: Work::FetchTls,
        figure: Figure::MIB_PER_CPU,
        kafka: 2.0,
        bare: Some(1.0 / 1.25),
    },
    Spec {
        name: "Synced, 1 KiB requests, 100 partitions",
        work: Work::SyncedRequests,
        figure: Figure::REQUESTS,
        kafka: 5.0,
        bare: None,
    },
    Spec {
        name: "Synced, full batches",
        work: Work::SyncedBatches,
        figure: Figure::MIB,
        kafka: 1.0,
        bare: Some(0.85),
    },
    Spec {
        name: "Fetch from disk, verified",
        work: Work::FetchDisk,
        figure: Figure::MIB,
        kafka: 0.9,
        bare: None,
    },
];

pub fn run(plan: &Plan, samples: &mut Samples) -> Result<()> {
    let mut servers = Vec::new();
    for &side in &plan.sides {
        let mut server: Box<dyn Server> = match side {
            Side::Bare => Box::new(BareLoop::default()),
            broker => Box::new(Brokers::new(Contender::single(broker))),
        };
        warm_up(&mut *server, &WARM_UP, plan)?;
        servers.push(server);
    }
    Arena { plan, servers, nodes: 1 }.compete(&SERIES, samples)
}

pub fn rows(samples: &Samples) -> Vec<Row> {
    let target = |&Spec { name, work, figure, kafka, bare }: &Spec| {
        let of = |side| samples.figure(work, side, figure);
        let row = Row::compare(name, figure.unit, Some(AtLeast(kafka)), of)?;
        Some(row.against_bare(bare.map(AtLeast)))
    };
    let defaults = |shape: &str, synced, unsynced, figure: Figure| {
        let name = format!("Defaults (Larch synced, Kafka not), {shape}");
        Row::compare(&name, figure.unit, None, |side| match side {
            Side::Larch => samples.figure(synced, side, figure),
            Side::Kafka => samples.figure(unsynced, side, figure),
            Side::Bare => None,
        })
    };
    let others = [
        defaults("full batches", Work::SyncedBatches, Work::Batches, Figure::MIB),
        defaults("full batches", Work::SyncedBatches, Work::Batches, Figure::MIB_PER_CPU),
        defaults("1 KiB requests", Work::SyncedRequests, Work::Requests, Figure::REQUESTS),
        memory_row("Peak memory, one broker", samples),
    ];
    SPECS.iter().map(target).chain(others).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::Turn;
    use crate::samples::tests::{samples, turn};

    #[test]
    fn producing_may_cost_three_tenths_more_cpu_than_the_bare_loop() {
        let misses = |cpu_seconds| {
            let larch = Turn { cpu_seconds, ..turn(Work::Batches, Side::Larch) };
            rows(&samples([larch, turn(Work::Batches, Side::Bare)]))[0].misses().len()
        };
        assert_eq!([1.29, 1.31].map(misses), [0, 1]);
    }

    #[test]
    fn the_defaults_set_larch_synced_against_kafka_unsynced() {
        let took = |work, side, seconds| Turn { seconds, ..turn(work, side) };
        let rows = rows(&samples([
            took(Work::Batches, Side::Larch, 1.0),
            took(Work::Batches, Side::Kafka, 2.0),
            took(Work::SyncedBatches, Side::Larch, 4.0),
            took(Work::SyncedBatches, Side::Kafka, 32.0),
        ]));
        let row = rows.iter().find(|row| row.work.starts_with("Defaults")).unwrap();
        assert_eq!(row.kafka.as_ref().unwrap().ratio, 0.5);
    }
}
