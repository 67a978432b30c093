//! The order of a run: cold starts, a warm-up, then rounds of alternating turns.
//!
//! Invariant: timed work begins with no dirty pages and both brokers idle, and a turn leaves no
//! data behind.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use larch_protocol::wire::DeleteTopicsRequest;
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::{self, Connection, request};
use larch_tests::{PATIENCE, Transport, wait_within};

use crate::contender::{Contender, Durability, Side};
use crate::load::{Load, PARTITIONS, Work};
use crate::process::{cpu_time, peak_memory_bytes, reset_peak_memory};
use crate::report::{Sample, Samples};
use crate::stats::percentile;

/// The brokers are idle once they use under a tenth of a core between them over this long.
const IDLE_WINDOW: Duration = Duration::from_millis(100);

/// Measures everything, `rounds` times.
pub fn run(turn_bytes: u64, rounds: u32) -> Result<Samples> {
    let mut samples = Samples::default();
    for round in 1..=rounds {
        eprintln!("start {round} of {rounds}");
        for side in order(round) {
            samples.starts.push((side, start(side).1));
        }
    }

    let (larch, kafka) = (start(Side::Larch).0, start(Side::Kafka).0);
    let mut arena = Arena { larch, kafka, turns: 0 };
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
                samples.work.extend(arena.turn(side, durability, &load)?);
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
    contender.launch();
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
    let mut connection = Connection::open(&contender.broker().address(Transport::Plain), None)?;
    let configs = contender.side().topic_configs(Durability::PageCache);
    let reply = connection.try_call(&request::create_topic("first", 1, &configs), 7)?;
    let error = ErrorCode(reply.topics.first().context("an empty reply")?.error_code);
    ensure!(matches!(error, ErrorCode::NONE | ErrorCode::TOPIC_ALREADY_EXISTS), "{error}");
    connection.wait_served("first", 0..1);
    connection.produce("first", 0, raw::batch(["first"])).map_err(anyhow::Error::msg)?;
    Ok(())
}

/// Both brokers, running for the whole of the warm-up and the rounds.
struct Arena {
    larch: Contender,
    kafka: Contender,
    turns: u32,
}

impl Arena {
    /// Creates a topic on one broker, does each kind of work on it, and deletes it.
    fn turn(&mut self, side: Side, durability: Durability, load: &Load) -> Result<Vec<Sample>> {
        self.turns += 1;
        let topic = format!("turn-{}", self.turns);
        let contender = self.contender(side);
        let folders_before = folders(contender)?;
        let configs = side.topic_configs(durability);
        contender.broker().connect().create_topic(&topic, PARTITIONS, &configs);

        let measure = |work: Work| {
            self.measure(side, durability, work, load, &topic)
                .with_context(|| format!("{}: {}, {}", side.name(), work.name(), durability.name()))
        };
        let samples = Work::ALL.into_iter().map(measure).collect::<Result<_>>()?;
        delete(contender, &topic, folders_before)
            .with_context(|| format!("{} did not delete {topic}", side.name()))?;
        Ok(samples)
    }

    fn measure(
        &self,
        side: Side,
        durability: Durability,
        work: Work,
        load: &Load,
        topic: &str,
    ) -> Result<Sample> {
        let broker = self.contender(side).broker();
        let mut links = Load::connect(broker, work)?;
        self.settle()?;
        reset_peak_memory(broker.pid())?;

        let (cpu_before, began) = (cpu_time(broker.pid())?, Instant::now());
        let mut tally = load.drive(work, topic, &mut links)?;
        let (elapsed, cpu) = (began.elapsed(), cpu_time(broker.pid())? - cpu_before);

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
            peak_memory_bytes: peak_memory_bytes(broker.pid())?,
        })
    }

    /// Lets writeback, compilation and garbage collection from earlier work finish.
    fn settle(&self) -> Result<()> {
        nix::unistd::sync();
        let used = || -> Result<Duration> {
            Ok(cpu_time(self.larch.broker().pid())? + cpu_time(self.kafka.broker().pid())?)
        };
        let began = Instant::now();
        loop {
            let before = used()?;
            sleep(IDLE_WINDOW);
            if used()? - before < IDLE_WINDOW / 10 {
                return Ok(());
            }
            ensure!(began.elapsed() < PATIENCE, "a broker is busy {PATIENCE:?} after its load");
        }
    }

    fn contender(&self, side: Side) -> &Contender {
        match side {
            Side::Larch => &self.larch,
            Side::Kafka => &self.kafka,
        }
    }
}

/// Deletes a topic and waits for its folders to go, which both brokers rename first.
fn delete(contender: &Contender, topic: &str, folders_before: usize) -> Result<()> {
    let request = message!(DeleteTopicsRequest {
        topic_names: vec![topic.into()],
        timeout_ms: request::TIMEOUT_MS
    });
    let reply = contender.broker().connect().try_call(&request, 5)?;
    let error = ErrorCode(reply.responses.first().context("an empty reply")?.error_code);
    ensure!(!error.is_error(), "{error}");
    let gone = || folders(contender).ok().filter(|&count| count <= folders_before);
    wait_within(PATIENCE, gone).map(drop).context("its folders are still there")
}

fn folders(contender: &Contender) -> Result<usize> {
    let dir = contender.log_dir();
    let entries = fs::read_dir(&dir).with_context(|| format!("cannot list {dir:?}"))?;
    Ok(entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).count())
}
