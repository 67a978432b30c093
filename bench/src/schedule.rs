//! The order of a run: cold starts, a warm-up, then rounds of alternating turns.
//!
//! Invariant: timed work begins with no dirty pages and all brokers idle, and a turn leaves no
//! data behind.

use std::fs;
use std::iter::Sum;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use larch_protocol::ErrorCode;
use larch_tests::raw::{self, Connection, request};
use larch_tests::{PATIENCE, Transport, wait_within};

use crate::contender::{Contender, Durability, Side};
use crate::failover;
use crate::load::{Load, PARTITIONS, Work};
use crate::process::{cpu_time, peak_memory_bytes, reset_peak_memory};
use crate::report::{Sample, Samples};
use crate::stats::percentile;
use crate::topic::Topic;

/// The brokers are idle once they use under a tenth of a core for each pair over this long.
const IDLE_WINDOW: Duration = Duration::from_millis(100);

/// A group of rows that can be measured alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Rows {
    /// One broker: start, produce and fetch
    Single,
    /// Three brokers: produce to three replicas
    Replicated,
    /// Three brokers: from a leader's kill to the next acknowledgement
    Failover,
}

/// Measures the chosen rows, `rounds` times. Each group's brokers end before the next begins.
pub fn run(rows: &[Rows], turn_bytes: u64, rounds: u32) -> Result<Samples> {
    let mut samples = Samples::default();
    if rows.contains(&Rows::Single) {
        for round in 1..=rounds {
            eprintln!("start {round} of {rounds}");
            for side in order(round) {
                samples.starts.push((side, start(side).1));
            }
        }
        let [larch, kafka] = Side::BOTH.map(|side| start(side).0);
        let arena = Arena { larch, kafka, works: &Work::SINGLE, turns: 0 };
        samples.work.extend(compete(arena, turn_bytes, rounds)?);
    }
    if rows.contains(&Rows::Replicated) {
        eprintln!("starting both clusters");
        let [larch, kafka] = Side::BOTH.map(Contender::cluster);
        let arena = Arena { larch, kafka, works: &Work::REPLICATED, turns: 0 };
        samples.work.extend(compete(arena, turn_bytes, rounds)?);
    }
    if rows.contains(&Rows::Failover) {
        samples.failovers = failover::run(rounds)?;
    }
    Ok(samples)
}

/// The warm-up and the rounds.
fn compete(mut arena: Arena, turn_bytes: u64, rounds: u32) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    let load = Load::measured(turn_bytes);
    for side in Side::BOTH {
        eprintln!("warming up {}", side.name());
        arena.turn(side, Durability::PageCache, &load.small_requests())?;
        for durability in Durability::BOTH {
            arena.turn(side, durability, &load.rehearsal())?;
        }
    }
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for durability in Durability::BOTH {
            for side in order(round) {
                samples.extend(arena.turn(side, durability, &load)?);
            }
        }
    }
    Ok(samples)
}

/// Who goes first alternates, so that a machine that drifts favours neither.
fn order(round: u32) -> [Side; 2] {
    let [first, second] = Side::BOTH;
    if round % 2 == 1 { [first, second] } else { [second, first] }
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
    let error = ErrorCode(reply.topics.first().context("an empty reply")?.error_code);
    ensure!(matches!(error, ErrorCode::NONE | ErrorCode::TOPIC_ALREADY_EXISTS), "{error}");
    connection.wait_served("first", 0..1);
    connection.produce("first", 0, raw::batch(["first"])).map_err(anyhow::Error::msg)?;
    Ok(())
}

/// Both sides, running for the whole of the warm-up and the rounds.
struct Arena {
    larch: Contender,
    kafka: Contender,
    works: &'static [Work],
    turns: u32,
}

impl Arena {
    /// Creates a topic on one side, does each kind of work on it, and deletes it.
    fn turn(&mut self, side: Side, durability: Durability, load: &Load) -> Result<Vec<Sample>> {
        self.turns += 1;
        let name = format!("turn-{}", self.turns);
        let contender = self.contender(side);
        let folders_before = folders(contender)?;
        let leaders = (0..PARTITIONS).map(|index| index % contender.nodes() + 1).collect();
        let topic = Topic::create(contender, name, leaders, durability)?;

        let measure = |work: Work| {
            self.measure(side, durability, work, load, &topic)
                .with_context(|| format!("{}: {}, {}", side.name(), work.name(), durability.name()))
        };
        let samples = self.works.iter().copied().map(measure).collect::<Result<_>>()?;
        delete(contender, &topic, folders_before)
            .with_context(|| format!("{} did not delete {}", side.name(), topic.name))?;
        Ok(samples)
    }

    fn measure(
        &self,
        side: Side,
        durability: Durability,
        work: Work,
        load: &Load,
        topic: &Topic,
    ) -> Result<Sample> {
        let contender = self.contender(side);
        let mut links = Load::connect(&topic.leaders(contender), work)?;
        self.settle()?;
        contender.brokers().try_for_each(|broker| reset_peak_memory(broker.pid()))?;

        let (cpu_before, began) = (total(contender, cpu_time)?, Instant::now());
        let mut tally = load.drive(work, &topic.name, &mut links)?;
        let (elapsed, cpu) = (began.elapsed(), total(contender, cpu_time)? - cpu_before);
        topic.check(contender, load.end_offset())?;

        tally.latencies.sort_unstable();
        Ok(Sample {
            side,
            durability,
            work,
            bytes: tally.bytes,
            elapsed,
            cpu,
            p50: percentile(&tally.latencies, 50),
            p99: percentile(&tally.latencies, 99),
            peak_memory_bytes: total(contender, peak_memory_bytes)?,
        })
    }

    /// Lets writeback, compilation and garbage collection from earlier work finish.
    fn settle(&self) -> Result<()> {
        nix::unistd::sync();
        let used =
            || -> Result<_> { Ok((total(&self.larch, cpu_time)?, total(&self.kafka, cpu_time)?)) };
        let began = Instant::now();
        loop {
            let before = used()?;
            sleep(IDLE_WINDOW);
            let after = used()?;
            let (larch, kafka) = (after.0 - before.0, after.1 - before.1);
            // An idle cluster still sends heartbeats and fetches.
            if larch + kafka < IDLE_WINDOW / 10 * self.larch.nodes() as u32 {
                return Ok(());
            }
            ensure!(
                began.elapsed() < PATIENCE,
                "the brokers are busy {PATIENCE:?} after their load: \
                 in {IDLE_WINDOW:?}, Larch used {larch:.1?} of CPU and Kafka {kafka:.1?}"
            );
        }
    }

    fn contender(&self, side: Side) -> &Contender {
        match side {
            Side::Larch => &self.larch,
            Side::Kafka => &self.kafka,
        }
    }
}

/// The sum of a figure over one side's processes.
fn total<T: Sum>(contender: &Contender, figure: fn(u32) -> Result<T>) -> Result<T> {
    contender.brokers().map(|broker| figure(broker.pid())).sum()
}

/// Deletes a topic and waits for its folders to go, which both brokers rename first.
fn delete(contender: &Contender, topic: &Topic, folders_before: usize) -> Result<()> {
    topic.delete(contender)?;
    let gone = || folders(contender).ok().filter(|&count| count <= folders_before);
    wait_within(PATIENCE, gone).map(drop).context("its folders are still there")
}

fn folders(contender: &Contender) -> Result<usize> {
    let count = |dir| {
        let entries = fs::read_dir(&dir).with_context(|| format!("cannot list {dir:?}"))?;
        Ok(entries
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .count())
    };
    contender.log_dirs().into_iter().map(count).sum()
}
