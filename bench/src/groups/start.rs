//! From spawning a broker to its first acknowledgement: when it is empty, and after `kill -9`.
//!
//! Invariant: a restart counts only once every partition has taken a record right after the last
//! that it acknowledged before the kill.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use larch_protocol::ErrorCode;
use larch_tests::raw::{self, Connection, request};
use larch_tests::{PATIENCE, Transport, wait_within};

use super::size;
use crate::MIB;
use crate::contender::{Contender, Durability, Side};
use crate::load::{Load, PARTITIONS, only};
use crate::plan::{Plan, order};
use crate::report::Row;
use crate::report::Target::AtMost;
use crate::samples::Samples;
use crate::topic::Topic;
use crate::work::Work;

const EMPTY: &str = "Start to first acknowledgement, empty";
/// Kafka's default stands against both of Larch's durabilities.
const CASES: [(Side, Durability); 3] = [
    (Side::Larch, Durability::Fsync),
    (Side::Kafka, Durability::PageCache),
    (Side::Larch, Durability::PageCache),
];

pub fn run(plan: &Plan, samples: &mut Samples) -> Result<()> {
    let load = Load::filling(&Work::Batches.batch(), plan.restart_mib * MIB);
    for round in 1..=plan.slow_rounds {
        for (side, durability) in order(round, CASES) {
            if plan.sides.contains(&side) {
                let case = format!("{}, {}", side.name(), durability.name());
                eprintln!("start of {case}: round {round} of {}", plan.slow_rounds);
                turn(side, durability, &load, samples).context(case)?;
            }
        }
    }
    Ok(())
}

pub fn rows(plan: &Plan, samples: &Samples) -> Vec<Row> {
    let target = Some(AtMost(0.1));
    let killed = |how: &str, larch: Durability| {
        let name = format!("Start after `kill -9` with {}, {how}", size(plan.restart_mib));
        Row::compare(&name, "ms", target, |side| {
            let durability = if side == Side::Larch { larch } else { Durability::PageCache };
            samples.noted(durability.name(), side)
        })
    };
    let rows = [
        Row::compare(EMPTY, "ms", target, |side| samples.noted(EMPTY, side)),
        killed("defaults", Durability::Fsync),
        killed("unsynced", Durability::PageCache),
    ];
    rows.into_iter().flatten().collect()
}

fn turn(side: Side, durability: Durability, load: &Load, samples: &mut Samples) -> Result<()> {
    let (mut contender, took) = start(side);
    samples.note(EMPTY, side, took.as_secs_f64() * 1e3);
    let mut topic = Topic::spread(&contender, "full", PARTITIONS, durability)?;
    topic.produce(&contender, load)?;
    let spawned = kill_and_restart(&mut contender, &topic)?;
    topic.touch(&contender)?;
    samples.note(durability.name(), side, spawned.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

/// Kills a single broker, starts it, and waits until it serves the topic. Gives when it was spawned.
pub fn kill_and_restart(contender: &mut Contender, topic: &Topic) -> Result<Instant> {
    contender.kill(1);
    let spawned = Instant::now();
    contender.launch(1);
    topic.wait_served(contender).map(|()| spawned)
}

/// Starts an empty broker, and times it from the spawn to its first acknowledged record.
fn start(side: Side) -> (Contender, Duration) {
    let mut contender = Contender::prepare(side);
    nix::unistd::sync();
    let spawned = Instant::now();
    contender.launch(1);
    let mut last = Ok(());
    wait_within(PATIENCE, || {
        last = first_record(&contender);
        last.as_ref().ok().copied()
    });
    let took = spawned.elapsed();
    // A panic, because that makes the harness print the broker's log.
    last.unwrap_or_else(|cause| panic!("{} took no record in {took:.0?}: {cause:#}", side.name()));
    (contender, took)
}

fn first_record(contender: &Contender) -> Result<()> {
    let mut connection = Connection::open(&contender.node(1).address(Transport::Plain), None)?;
    let configs = contender.side().topic_configs(Durability::PageCache);
    let reply = connection.try_call(&request::create_topic("first", 1, &configs), 7)?;
    let error = ErrorCode(only(&reply.topics)?.error_code);
    ensure!(matches!(error, ErrorCode::NONE | ErrorCode::TOPIC_ALREADY_EXISTS), "{error}");
    connection.wait_served("first", 0..1);
    connection.produce("first", 0, raw::batch(["first"])).map_err(anyhow::Error::msg)?;
    Ok(())
}
