//! The headline rows again, under `kafka-producer-perf-test` and `kafka-consumer-perf-test`.
//!
//! Invariant: a figure counts only if the tool and the broker agree on how many records there are.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use larch_tests::{PATIENCE, Process, Transport, java_client_properties, java_tool};
use tempfile::NamedTempFile;

use super::single::{SPECS, Spec, WARM_UP};
use crate::MIB;
use crate::arena::{settle, warm_up};
use crate::contender::Contender;
use crate::load::{FULL_BATCH_RECORDS, RECORD_BYTES};
use crate::plan::{Plan, order};
use crate::process::{cpu_time, total};
use crate::report::Row;
use crate::report::Target::AtLeast;
use crate::samples::{Figure, Samples};
use crate::server::{Brokers, Server};
use crate::table::name;
use crate::work::Work;

const WORKS: [Work; 5] = [
    Work::Batches,
    Work::FetchPlaintext,
    Work::FetchTls,
    Work::SyncedBatches,
    Work::SyncedRequests,
];
/// With a batch for each record, a turn writes this many times fewer.
const SMALL_BATCHES_DIVISOR: u64 = 16;
const FIGURES: [Figure; 2] = [Figure::MIB_PER_CPU, Figure::MIB];

pub fn run(plan: &Plan, samples: &mut Samples) -> Result<()> {
    // Without a file, the producer spends most of its time making random bytes.
    let payload = file_of(&String::from_iter((0..RECORD_BYTES).map(|_| fastrand::alphanumeric())))?;
    let records = plan.turn_bytes() / RECORD_BYTES as u64;
    let mut sides = Vec::new();
    for side in plan.brokers() {
        let mut brokers = Brokers::new(Contender::single(side));
        warm_up(&mut brokers, &WARM_UP, plan)?;
        // The first consumer has the broker create its topic of offsets.
        for work in [Work::Batches, Work::FetchPlaintext] {
            turn(&mut brokers, work, records / 4, payload.path(), &[])?;
        }
        sides.push(brokers);
    }
    let pids = Vec::from_iter(sides.iter().flat_map(Brokers::pids));
    for round in 1..=plan.slow_rounds {
        for brokers in order(round, &mut sides) {
            let side = brokers.side();
            eprintln!("tools on {}: round {round} of {}", side.name(), plan.slow_rounds);
            for work in WORKS {
                let records = records / if work.is_bulk() { 1 } else { SMALL_BATCHES_DIVISOR };
                let values = turn(brokers, work, records, payload.path(), &pids)
                    .with_context(|| format!("{}: {}", side.name(), name(&work)))?;
                for (figure, value) in FIGURES.into_iter().zip(values) {
                    samples.note(&key(work, figure), side, value);
                }
            }
        }
    }
    Ok(())
}

/// Both figures of each work. The one that the target table has gets the same target.
pub fn rows(samples: &Samples) -> Vec<Row> {
    let row = |spec: &Spec, figure: Figure| {
        let target = (figure.unit == spec.figure.unit).then_some(AtLeast(spec.kafka));
        let of = |side| samples.noted(&key(spec.work, figure), side);
        Row::compare(&format!("Kafka's tools: {}", spec.name), figure.unit, target, of)
    };
    SPECS.iter().flat_map(|spec| FIGURES.map(|figure| row(spec, figure))).flatten().collect()
}

fn key(work: Work, figure: Figure) -> String {
    format!("{work:?} {}", figure.unit)
}

/// Runs one tool, once the processes in `idle` are so, and gives the [`FIGURES`].
fn turn(
    brokers: &mut Brokers,
    work: Work,
    records: u64,
    payload: &Path,
    idle: &[u32],
) -> Result<[f64; 2]> {
    if !work.is_fetch() {
        brokers.renew(work.partitions(), work.durability())?;
    }
    let transport = if work == Work::FetchTls { Transport::Tls } else { Transport::Plain };
    let broker = brokers.contender.node(1);
    let mut properties = java_client_properties(broker, transport);
    let mut tool = if work.is_fetch() {
        properties += "ssl.cipher.suites=TLS_AES_256_GCM_SHA384\n";
        let mut tool = perf_tool("ConsumerPerformance");
        tool.args(["--hide-header", "--timeout", &PATIENCE.as_millis().to_string()]);
        tool.args(["--group", &format!("{}-{work:?}", brokers.topic().0)]);
        tool
    } else {
        let batch_records = if work.is_bulk() { FULL_BATCH_RECORDS } else { 1 };
        let batch_bytes = (batch_records + 1) * RECORD_BYTES;
        properties += &format!("acks=all\nbatch.size={batch_bytes}\nlinger.ms=100\n");
        let mut tool = perf_tool("ProducerPerformance");
        tool.args(["--throughput", "-1", "--payload-file"]).arg(payload);
        tool
    };
    let properties = file_of(&properties)?;
    tool.args(["--bootstrap-server", &broker.address(transport), "--topic", brokers.topic().0]);
    tool.args(["--num-records", &records.to_string(), "--command-config"]).arg(properties.path());

    settle(idle, 1)?;
    let cpu_before = total(&brokers.pids(), cpu_time)?;
    let text = Process::spawn(&mut tool).wait_within(10 * PATIENCE).success().text();
    let cpu = total(&brokers.pids(), cpu_time)? - cpu_before;

    let summary = if work.is_fetch() { consumer_summary(&text) } else { producer_summary(&text) };
    let (counted, mib_per_second) = summary.with_context(|| format!("no summary in: {text}"))?;
    let ends = brokers.current().stored_ends(&brokers.contender)?;
    let stored = ends.iter().sum::<i64>() as u64;
    ensure!(
        counted == records && stored == records,
        "of {records} records, the tool counted {counted} and the broker has {stored}"
    );
    let mib = (records * RECORD_BYTES as u64) as f64 / MIB as f64;
    Ok([mib / cpu.as_secs_f64(), mib_per_second])
}

fn perf_tool(class: &str) -> Command {
    let mut tool = java_tool(&format!("org.apache.kafka.tools.{class}"));
    // The harness stops at the quick compiler, which has no AES-GCM instructions. This wins over it.
    tool.env("_JAVA_OPTIONS", "-XX:TieredStopAtLevel=4");
    tool
}

fn file_of(text: &str) -> Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    file.write_all(text.as_bytes())?;
    Ok(file)
}

/// Records and MiB/s, from the only line that has percentiles.
fn producer_summary(text: &str) -> Option<(u64, f64)> {
    let line = text.lines().find(|line| line.contains("99th"))?;
    let rate = line.split_once('(')?.1.split_once(" MB/sec")?.0;
    Some((line.split_once(" records sent")?.0.parse().ok()?, rate.parse().ok()?))
}

/// Records, and the MiB/s that leave out joining the group.
fn consumer_summary(text: &str) -> Option<(u64, f64)> {
    let fields = Vec::from_iter(text.lines().next_back()?.split(", "));
    let [_, _, _, _, records, _, _, _, rate, _] = fields[..] else { return None };
    Some((records.parse().ok()?, rate.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_word_of_a_tool_counts() {
        let progress = "10 records sent, 2.0 records/sec (9.99 MB/sec), 1.0 ms avg latency.\n";
        let last = "64 records sent, 8.5 records/sec (12.50 MB/sec), 1 ms 50th, 3 ms 99th.\n";
        assert_eq!(producer_summary(progress), None);
        assert_eq!(producer_summary(&[progress, last].concat()), Some((64, 12.5)));

        let last =
            "a 01:02:03:004, b 01:02:04:004, 2.0, 2.0, 2048, 2048.0, 500, 500, 4.0, 4096.0\n";
        assert_eq!(consumer_summary(&["WARNING: late\n", last].concat()), Some((2048, 4.0)));
        assert_eq!(consumer_summary("WARNING: late\n"), None);
    }
}
