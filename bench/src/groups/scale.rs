//! Larch alone, at its default durability: ten times the partitions, ten times the data, and
//! producers beside a consumer of old data.

use std::panic::resume_unwind;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use larch_tests::{PATIENCE, Transport};

use super::size;
use super::start::kill_and_restart;
use crate::arena::{RATE_MAX, settle};
use crate::contender::{Contender, Durability, Side};
use crate::load::{Batch, Load, PARTITIONS};
use crate::plan::{Plan, order};
use crate::process::{self, disk_read_bytes, peak_memory_bytes, total};
use crate::report::Row;
use crate::report::Target::AtMost;
use crate::samples::Samples;
use crate::topic::Topic;
use crate::work::Work;
use crate::{MIB, cache};

const DESCRIPTORS: u32 = 1024;
/// How many times its baseline a full case has to do.
const GROWTH: u8 = 10;
const IDLE_PERCENT_MAX: f64 = 2.0;

/// Producers are under way when the consumer arrives. No turn is shorter than this.
const HEAD_START: Duration = Duration::from_millis(100);

/// One stall of the disk decides a turn's p99, so that row takes this many times the rounds.
const LATENCY_ROUNDS_FACTOR: u32 = 3;

/// Data is written in steps of this size, each into memory that is ready.
const FILL_STEP_MIB: u64 = 512;

const CREATE: &str = "Create";
const WRITE: &str = "Write to all";
const FILL: &str = "Write";
const IDLE: &str = "Idle";
const MEMORY: &str = "Peak memory";
const RESTART: &str = "Restart after `kill -9`";
const RESTART_MEMORY: &str = "Peak memory of that restart";
const P99: &str = "Producers";
const COLD_READ: &str = "That consumer";

/// The names of a baseline and of its full case.
type Cases = [String; 2];

pub fn run(plan: &Plan, samples: &mut Samples) -> Result<()> {
    let counts = [plan.partitions / i32::from(GROWTH), plan.partitions];
    let sizes = [plan.restart_mib / u64::from(GROWTH), plan.restart_mib];
    let batch = Work::Batches.batch();
    // Their folders stay until the end: after many files are removed, ext4 is slow to make others.
    let mut spent = Vec::new();
    for round in 1..=plan.slow_rounds {
        for (count, case) in order(round, counts.into_iter().zip(partition_cases(plan))) {
            eprintln!("{case}: round {round} of {}", plan.slow_rounds);
            let mut larch = Contender::larch_within(DESCRIPTORS);
            many_partitions(plan, &mut larch, count, &mut Notes { samples, case: &case })
                .context(case.clone())?;
            larch.kill(1);
            spent.push(larch);
        }
        for (mib, case) in order(round, sizes.into_iter().zip(size_cases(plan))) {
            eprintln!("{case}: round {round} of {}", plan.slow_rounds);
            let mut larch = Contender::larch_within(DESCRIPTORS);
            let mut old = Topic::spread(&larch, "old", PARTITIONS, Durability::Fsync)?;
            let notes = &mut Notes { samples, case: &case };
            notes.time(FILL, fill(&larch, &mut old, &batch, mib)?);
            notes.memory(MEMORY, &larch)?;
            restart(&mut larch, &old, notes).context(case.clone())?;
            if round == 1 && mib == plan.restart_mib {
                beside_a_consumer(plan, &larch, &old, &batch, samples)
                    .context("beside a consumer")?;
            }
        }
    }
    Ok(())
}

pub fn rows(plan: &Plan, samples: &Samples) -> Vec<Row> {
    let row = |figure: &str, unit, [baseline, full]: &Cases, target| {
        let of = |case| samples.noted(&key(figure, case), Side::Larch);
        let name = format!("{figure}, {full} (baseline: {baseline})");
        Some(Row::alone(&name, unit, of(full)?).against_baseline(of(baseline), target))
    };
    let linear = Some(AtMost(f64::from(GROWTH)));
    let (partitions, sizes) = (&partition_cases(plan), &size_cases(plan));
    let consumer = &consumer_cases(plan);
    let cold_read = samples.noted(&key(COLD_READ, &consumer[1]), Side::Larch);
    let rows = [
        row(CREATE, "ms", partitions, linear),
        row(WRITE, "ms", partitions, linear),
        row(MEMORY, "MiB", partitions, linear),
        row(IDLE, "% of a core", partitions, None).map(|row| row.limited_to(IDLE_PERCENT_MAX)),
        row(RESTART, "ms", partitions, linear),
        row(RESTART_MEMORY, "MiB", partitions, linear),
        row(FILL, "ms", sizes, linear),
        row(MEMORY, "MiB", sizes, linear),
        row(RESTART, "ms", sizes, linear),
        row(RESTART_MEMORY, "MiB", sizes, linear),
        row(P99, "p99 ms", consumer, Some(AtMost(2.0))),
        cold_read.map(|figure| Row::alone(COLD_READ, "MiB/s", figure)),
    ];
    rows.into_iter().flatten().collect()
}

fn partition_cases(plan: &Plan) -> Cases {
    [i32::from(GROWTH), 1].map(|part| format!("{} partitions", plan.partitions / part))
}

fn size_cases(plan: &Plan) -> Cases {
    [u64::from(GROWTH), 1].map(|part| size(plan.restart_mib / part))
}

fn consumer_cases(plan: &Plan) -> Cases {
    ["none".into(), format!("{}/s, with a consumer reading the disk", rate(plan))]
}

fn rate(plan: &Plan) -> u32 {
    plan.rate.unwrap_or(RATE_MAX / 2)
}

fn key(figure: &str, case: &str) -> String {
    format!("{figure}, {case}")
}

/// Takes the figures of one case.
struct Notes<'a> {
    samples: &'a mut Samples,
    case: &'a str,
}

impl Notes<'_> {
    fn value(&mut self, figure: &str, value: f64) {
        self.samples.note(&key(figure, self.case), Side::Larch, value);
    }

    fn time(&mut self, figure: &str, took: Duration) {
        self.value(figure, took.as_secs_f64() * 1e3);
    }

    fn memory(&mut self, figure: &str, larch: &Contender) -> Result<()> {
        self.value(figure, total(&larch.pids(), peak_memory_bytes)? as f64 / MIB as f64);
        Ok(())
    }
}

fn many_partitions(
    plan: &Plan,
    larch: &mut Contender,
    partitions: i32,
    notes: &mut Notes,
) -> Result<()> {
    nix::unistd::sync();
    let began = Instant::now();
    let mut topic = Topic::spread(larch, "many", partitions, Durability::Fsync)?;
    notes.time(CREATE, began.elapsed());

    let began = Instant::now();
    topic.touch(larch)?;
    let took = began.elapsed();
    topic.check(larch)?;
    notes.time(WRITE, took);

    // A checkpoint follows the writes after a pause. A broker that never calms down is measured too.
    thread::sleep(plan.turn_time());
    process::settle(&larch.pids(), IDLE_PERCENT_MAX / 100.0, PATIENCE / 2)?;
    notes.value(IDLE, 100.0 * process::cores_used(&larch.pids(), 2 * plan.turn_time())?);
    notes.memory(MEMORY, larch)?;
    restart(larch, &topic, notes)?;
    topic.touch(larch)?;
    topic.check(larch)
}

/// Writes this much to a topic, and gives the time without the pauses between its steps.
fn fill(larch: &Contender, topic: &mut Topic, batch: &Batch, mib: u64) -> Result<Duration> {
    let mut took = Duration::ZERO;
    for written in (0..mib).step_by(FILL_STEP_MIB as usize) {
        let bytes = FILL_STEP_MIB.min(mib - written) * MIB;
        cache::ready_memory(bytes)?;
        let began = Instant::now();
        topic.produce(larch, &Load::filling(batch, bytes))?;
        took += began.elapsed();
    }
    Ok(took)
}

/// Times a restart until every partition is served, with all that it had acknowledged.
fn restart(larch: &mut Contender, topic: &Topic, notes: &mut Notes) -> Result<()> {
    let took = kill_and_restart(larch, topic)?.elapsed();
    topic.check(larch)?;
    notes.time(RESTART, took);
    notes.memory(RESTART_MEMORY, larch)
}

/// Paced producers of one topic, in turns with and without a consumer of another.
fn beside_a_consumer(
    plan: &Plan,
    larch: &Contender,
    old: &Topic,
    old_batch: &Batch,
    samples: &mut Samples,
) -> Result<()> {
    let mut new = Topic::spread(larch, "new", PARTITIONS, Durability::Fsync)?;
    let time = plan.turn_time();
    let paced = Load { rate: Some(rate(plan)), ..Load::lasting(&Work::Paced.batch(), time) };
    // At full speed the journal makes the files that it needs, each of which holds producers up once.
    new.produce(larch, &Load { rate: None, ..paced.clone() })?;
    let cases = consumer_cases(plan);
    for round in 1..=LATENCY_ROUNDS_FACTOR * plan.rounds {
        for (consumes, case) in order(round, [false, true].into_iter().zip(&cases)) {
            let (notes, folders) = (&mut Notes { samples, case }, old.folders(larch));
            cache::evict(&folders)?;
            settle(&larch.pids(), 1)?;
            let read_before = total(&larch.pids(), disk_read_bytes)?;
            let (produced, consumed) = thread::scope(|scope| {
                let producers = scope.spawn(|| new.produce(larch, &paced));
                thread::sleep(HEAD_START);
                let time = time - HEAD_START;
                let consumed = consumes.then(|| consume(larch, old, old_batch, time));
                (producers.join().unwrap_or_else(|cause| resume_unwind(cause)), consumed)
            });
            if let Some(bytes) = consumed.transpose()? {
                cache::require_cold(bytes, total(&larch.pids(), disk_read_bytes)? - read_before)?;
                notes.value(
                    COLD_READ,
                    bytes as f64 / MIB as f64 / (time - HEAD_START).as_secs_f64(),
                );
            }
            notes.value(P99, produced?.percentile_ms(99));
        }
    }
    Ok(())
}

/// Reads one partition after another over one connection, for `time`, and gives the bytes.
fn consume(larch: &Contender, topic: &Topic, batch: &Batch, time: Duration) -> Result<u64> {
    let mut links = Load::connect(&[larch.node(1)], Transport::Plain)?;
    let (began, folders, mut bytes) = (Instant::now(), topic.folders(larch), 0);
    for partition in (0..topic.ends.len()).cycle() {
        let Some(left) = time.checked_sub(began.elapsed()) else { break };
        cache::evict(&folders[partition..=partition])?;
        let (load, end) =
            (Load { rereads: false, ..Load::lasting(batch, left) }, topic.ends[partition]);
        bytes += load.fetch_partition(&topic.name, partition as i32, end, &mut links[0])?.bytes;
    }
    Ok(bytes)
}
