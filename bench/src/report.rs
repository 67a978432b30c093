//! Turns a run's samples into figures, ratios and a verdict. Serialized, it is the `--json` output.
//!
//! Invariant: a ratio is Larch's median over Kafka's, and the verdict rests on the medians,
//! but for failover, where every round must meet the target.

use std::time::Duration;

use serde::Serialize;

use crate::MIB;
use crate::contender::{Durability, Side};
use crate::failover::Victim;
use crate::load::Work;
use crate::machine::Machine;
use crate::stats::Summary;

/// Larch may use as much CPU per GiB as Kafka, and no more.
const CPU_RATIO_MAX: f64 = 1.0;
/// Larch's peak memory must be below this share of Kafka's.
const MEMORY_RATIO_BELOW: f64 = 0.2;
/// Larch's default `session_timeout` of 3 s, and two more.
const FAILOVER_SECONDS_MAX: f64 = 5.0;

/// One kind of work in one turn.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub side: Side,
    pub durability: Durability,
    pub work: Work,
    pub bytes: u64,
    pub elapsed: Duration,
    pub cpu: Duration,
    pub p50: Duration,
    pub p99: Duration,
    pub peak_memory_bytes: u64,
}

/// All that a run measured, in order.
#[derive(Debug, Default)]
pub struct Samples {
    pub work: Vec<Sample>,
    pub starts: Vec<(Side, Duration)>,
    pub failovers: Vec<(Victim, Side, Duration)>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub machine: Machine,
    pub size_mib: u64,
    pub rounds: u32,
    pub rows: Vec<Row>,
    pub start_ms: Option<Comparison>,
    pub failovers: Vec<Failover>,
    /// A sentence for each target that Larch missed.
    pub misses: Vec<String>,
}

impl Report {
    pub fn new(machine: Machine, size_mib: u64, rounds: u32, samples: &Samples) -> Report {
        let mut rows: Vec<Row> = Vec::new();
        for &Sample { durability, work, .. } in &samples.work {
            if !rows.iter().any(|row| (row.durability, row.work) == (durability, work)) {
                rows.push(Row::new(durability, work, &samples.work));
            }
        }
        let starts = samples.starts.iter().map(|&(side, took)| (side, millis(took)));
        let start_ms = (!samples.starts.is_empty()).then(|| Comparison::of(starts));
        let failover = |victim| Failover::new(victim, &samples.failovers);
        let failovers: Vec<_> = Victim::BOTH.into_iter().filter_map(failover).collect();
        let misses = rows.iter().flat_map(Row::misses);
        let misses = misses.chain(failovers.iter().filter_map(Failover::miss)).collect();
        Report { machine, size_mib, rounds, rows, start_ms, failovers, misses }
    }
}

/// The time from one kind of kill to the next acknowledgement.
#[derive(Debug, Serialize)]
pub struct Failover {
    pub killed: Victim,
    pub seconds: Comparison,
}

impl Failover {
    fn new(killed: Victim, samples: &[(Victim, Side, Duration)]) -> Option<Failover> {
        let ours = samples.iter().filter(|sample| sample.0 == killed);
        let seconds = ours.map(|&(_, side, took)| (side, took.as_secs_f64()));
        seconds.clone().next().map(|_| Failover { killed, seconds: Comparison::of(seconds) })
    }

    fn miss(&self) -> Option<String> {
        let (killed, worst) = (self.killed.name(), self.seconds.larch.max);
        (worst > FAILOVER_SECONDS_MAX).then(|| {
            format!("{killed} killed: Larch took {worst:.2} s, more than {FAILOVER_SECONDS_MAX} s")
        })
    }
}

/// One kind of work at one durability.
#[derive(Debug, Serialize)]
pub struct Row {
    pub work: Work,
    pub durability: Durability,
    pub mib_per_second: Comparison,
    pub cpu_seconds_per_gib: Comparison,
    pub p50_ms: Comparison,
    pub p99_ms: Comparison,
    pub peak_memory_mib: Comparison,
}

impl Row {
    fn new(durability: Durability, work: Work, samples: &[Sample]) -> Row {
        let compare = |figure: fn(&Sample) -> f64| {
            let ours = samples.iter().filter(|s| s.durability == durability && s.work == work);
            Comparison::of(ours.map(|sample| (sample.side, figure(sample))))
        };
        Row {
            work,
            durability,
            mib_per_second: compare(|s| mib(s.bytes) / s.elapsed.as_secs_f64()),
            cpu_seconds_per_gib: compare(|s| s.cpu.as_secs_f64() / (mib(s.bytes) / 1024.0)),
            p50_ms: compare(|s| millis(s.p50)),
            p99_ms: compare(|s| millis(s.p99)),
            peak_memory_mib: compare(|s| mib(s.peak_memory_bytes)),
        }
    }

    fn misses(&self) -> Vec<String> {
        let row = format!("{} ({})", self.work.name(), self.durability.name());
        let (cpu, memory) = (&self.cpu_seconds_per_gib, &self.peak_memory_mib);
        let mut misses = Vec::new();
        if cpu.ratio > CPU_RATIO_MAX {
            misses.push(format!(
                "{row}: Larch used {:.3} CPU seconds per GiB, more than Kafka's {:.3}",
                cpu.larch.median, cpu.kafka.median
            ));
        }
        if memory.ratio >= MEMORY_RATIO_BELOW {
            misses.push(format!(
                "{row}: Larch peaked at {:.0} MiB, not under a fifth of Kafka's {:.0} MiB",
                memory.larch.median, memory.kafka.median
            ));
        }
        misses
    }
}

/// One figure for both brokers.
#[derive(Debug, Serialize)]
pub struct Comparison {
    pub larch: Summary,
    pub kafka: Summary,
    pub ratio: f64,
}

impl Comparison {
    fn of(values: impl Iterator<Item = (Side, f64)> + Clone) -> Comparison {
        let [larch, kafka] = Side::BOTH.map(|side| {
            Summary::of(values.clone().filter(|value| value.0 == side).map(|v| v.1).collect())
        });
        Comparison { ratio: larch.median / kafka.median, larch, kafka }
    }
}

fn mib(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}

fn millis(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    /// Three rounds that take 90%, 100% and 125% of the usual time, and in which Larch needs a
    /// half of Kafka's time and a tenth of its memory. `change` edits each of Larch's samples.
    pub fn report(change: impl Fn(&mut Sample)) -> Report {
        let mut samples = Samples::default();
        for percent in [90, 100, 125] {
            for (side, slowness, memory_mib) in [(Side::Larch, 1, 80), (Side::Kafka, 2, 800)] {
                let ms = |usual: u64| Duration::from_micros(usual * slowness * percent * 10);
                samples.starts.push((side, ms(40)));
                for durability in Durability::BOTH {
                    samples.work.extend(Work::SINGLE.map(|work| Sample {
                        side,
                        durability,
                        work,
                        bytes: 512 * MIB,
                        elapsed: ms(500),
                        cpu: ms(125),
                        p50: ms(2),
                        p99: ms(20),
                        peak_memory_bytes: memory_mib * MIB,
                    }));
                }
            }
        }
        samples.work.iter_mut().filter(|sample| sample.side == Side::Larch).for_each(change);
        Report::new(Machine::default(), 512, 3, &samples)
    }

    /// Only failovers: Larch's rounds after a leader's kill take these times, and Kafka's 10 s.
    pub fn failover_report(larch_ms: [u64; 3]) -> Report {
        let both = |ms| [(Side::Larch, ms), (Side::Kafka, 10_000)];
        let sample = |(side, ms)| (Victim::Leader, side, Duration::from_millis(ms));
        let failovers = larch_ms.into_iter().flat_map(both).map(sample).collect();
        Report::new(Machine::default(), 512, 3, &Samples { failovers, ..Samples::default() })
    }

    #[test]
    fn one_slow_failover_is_a_miss() {
        assert_eq!(failover_report([3000, 5000, 3100]).misses, [""; 0]);
        let miss = "Partition's leader killed: Larch took 5.01 s, more than 5 s";
        assert_eq!(failover_report([3000, 5010, 3100]).misses, [miss]);
    }

    #[test]
    fn the_json_gives_each_figure_in_the_unit_of_its_name() {
        let json = serde_json::to_value(report(|_| ())).unwrap();
        let row = &json["rows"][4];
        assert_eq!([&row["work"], &row["durability"]], ["fetch-plaintext", "fsync"]);
        assert_eq!(row["mib_per_second"]["larch"]["median"], 1024.0);
        assert_eq!(row["mib_per_second"]["ratio"], 2.0);
        assert_eq!(row["cpu_seconds_per_gib"]["kafka"]["median"], 0.5);
        assert_eq!(row["p50_ms"]["kafka"]["median"], 4.0);
        assert_eq!(row["p99_ms"]["kafka"]["median"], 40.0);
        assert_eq!(row["peak_memory_mib"]["ratio"], 0.1);
        let start = json!({"median": 40.0, "min": 36.0, "max": 50.0, "rounds": [36.0, 40.0, 50.0]});
        assert_eq!(json["start_ms"]["larch"], start);
        assert_eq!(json["misses"], json!([]));
    }

    #[test]
    fn equal_cpu_passes_and_more_is_a_miss_that_names_its_row() {
        assert_eq!(report(|sample| sample.cpu *= 2).misses, [""; 0]);
        let slow = report(|sample| {
            if (sample.work, sample.durability) == (Work::FetchTls, Durability::Fsync) {
                sample.cpu *= 3;
            }
        });
        let miss =
            "Fetch, TLS (fsync): Larch used 0.750 CPU seconds per GiB, more than Kafka's 0.500";
        assert_eq!(slow.misses, [miss]);
    }

    #[test]
    fn exactly_a_fifth_of_the_memory_is_a_miss() {
        assert_eq!(report(|sample| sample.peak_memory_bytes = 159 * MIB).misses, [""; 0]);
        let misses = report(|sample| sample.peak_memory_bytes = 160 * MIB).misses;
        let first =
            "Produce (page-cache): Larch peaked at 160 MiB, not under a fifth of Kafka's 800 MiB";
        assert_eq!((misses.len(), misses[0].as_str()), (6, first));
    }
}
