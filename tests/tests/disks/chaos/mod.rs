//! The chaos run: real clients on four brokers, under storms of faults with a calm after each.
//!
//! The `workload` records a `history`, which the `checker` judges. The `nemesis` deals `faults` to
//! the `machines`, and `calm` holds the cluster to being whole again. `tests/chaos` runs it for
//! longer, by `LARCH_CHAOS_MINUTES` and `LARCH_SEED`.

mod calm;
mod checker;
mod faults;
mod history;
mod machines;
mod nemesis;
mod outcomes;
mod rot;
mod workload;

use std::collections::HashMap;
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use larch_tests::{Broker, PATIENCE};
use tempfile::TempDir;

use faults::Kind;
use history::{Event, Step};
use machines::{Machines, NODES};
use nemesis::Nemesis;
use workload::Workload;

/// Each is the only one of its topic.
const PARTITIONS: usize = 4;
/// An offset in each partition.
type Ends = [i64; PARTITIONS];

/// Each partition takes so many before the first storm, so that there are segments to damage.
const FIRST_RECORDS: i64 = 400;
/// And so many after each, to show that it is at work again.
const RESUMED_RECORDS: i64 = 20;
/// A twentieth of the load must be acknowledged while faults are in force.
const ACKNOWLEDGED_PER_SECOND_MIN: u64 = 10;
/// How many storms may follow the end of its time, for what a slow machine has left undone.
const EXTRA_STORMS_MAX: u32 = 10;

#[test]
fn no_acknowledged_record_is_lost_repeated_reordered_or_changed() {
    let (minutes, seed) = (setting("LARCH_CHAOS_MINUTES", 1.0), setting("LARCH_SEED", 1));
    println!("seed {seed}; `tests/chaos {minutes} {seed}` draws from it again");
    let mut run = Run::start(Duration::from_secs_f64(60.0 * minutes), seed);
    run.weather_storms();
    run.workload.finish(PATIENCE + run.length / 5);
    run.assert_history_is_sound();
    calm::wait_whole(&mut run.machines, &NODES, None);
    run.machines.assert_no_panics();
}

/// Dropping it prints a summary, and keeps the logs and the history if the run has failed.
struct Run {
    seed: u64,
    length: Duration,
    began: Instant,
    workload: Workload,
    nemesis: Nemesis,
    machines: Machines,
    storms: u32,
    acknowledged_in_storms: u64,
    commits_in_storms: u64,
    aborts_in_storms: u64,
    /// By process, as it stood in the last calm of each.
    repaired_bytes: HashMap<u32, u64>,
}

impl Run {
    fn start(length: Duration, seed: u64) -> Run {
        // Many writers meet more faults in mid-transaction, but need the cores to themselves.
        let writers = if length > Duration::from_secs(60) { 14 } else { 2 };
        // A longer run has both more and larger segments: 16 KiB in a minute, 88 KiB in thirty.
        let segment_bytes = 16384.0 * (length.as_secs_f64() / 60.0).max(1.0).sqrt();
        let machines = Machines::start(segment_bytes as u64);
        Run {
            seed,
            length,
            began: Instant::now(),
            workload: Workload::start(&machines.cluster, seed, writers),
            nemesis: Nemesis::new(seed),
            machines,
            storms: 0,
            acknowledged_in_storms: 0,
            commits_in_storms: 0,
            aborts_in_storms: 0,
            repaired_bytes: HashMap::new(),
        }
    }

    /// Goes on until its time is up, and enough has happened for the checks to mean something.
    fn weather_storms(&mut self) {
        self.workload.wait_progress(FIRST_RECORDS);
        let mut safe = self.calm(&[]);
        while self.began.elapsed() < self.length {
            safe = self.storm(Kind::ALL.into(), safe);
        }
        for _ in 0..EXTRA_STORMS_MAX {
            let Some((_, kinds)) = self.shortfall() else { return };
            safe = self.storm(kinds, safe);
        }
        assert_eq!(self.shortfall().map(|(what, _)| what), None);
    }

    /// What the run still lacks, and the faults that may bring it.
    fn shortfall(&self) -> Option<(String, Vec<Kind>)> {
        let (owed, mut kinds) = (self.nemesis.owed(), Kind::ALL.to_vec());
        if !owed.is_empty() {
            return Some((format!("{owed:?} never happened"), owed));
        }
        if self.acknowledged_in_storms < ACKNOWLEDGED_PER_SECOND_MIN * self.length.as_secs() {
            return Some(("too little was acknowledged in the storms".into(), kinds));
        }
        if self.commits_in_storms.min(self.aborts_in_storms) == 0 {
            return Some(("the storms saw no commit, or no abort".into(), kinds));
        }
        kinds.retain(|kind| matches!(kind, Kind::Rot(_)));
        (self.repaired_bytes() == 0).then(|| ("nothing was repaired".into(), kinds))
    }

    fn storm(&mut self, kinds: Vec<Kind>, safe: Ends) -> Ends {
        self.workload.watch();
        let Workload { acknowledged, commits, aborts, .. } = self.workload;
        let victims = self.nemesis.storm(&mut self.machines, kinds, safe, || self.workload.watch());
        self.storms += 1;
        self.acknowledged_in_storms += self.workload.acknowledged - acknowledged;
        self.commits_in_storms += self.workload.commits - commits;
        self.aborts_in_storms += self.workload.aborts - aborts;
        self.calm(&victims)
    }

    /// Waits until the cluster is whole, and returns the offsets below which all replicas agree.
    fn calm(&mut self, victims: &[i32]) -> Ends {
        let rounds = self.workload.rounds.clone();
        let ends = self.workload.wait_progress(RESUMED_RECORDS);
        self.workload.wait_rounds(&rounds);
        calm::wait_whole(&mut self.machines, victims, Some(ends));
        note(&format!("the cluster is whole, and its replicas agree below {ends:?}"));
        for node in NODES {
            let broker = &self.machines.cluster[node];
            let bytes = broker.metric("larch_repaired_bytes_total", &[]).unwrap_or(0.0);
            self.repaired_bytes.insert(broker.pid(), bytes as u64);
            // They would grow with each new file.
            self.machines.disks_of(node).iter().for_each(|disk| disk.reset_counts());
        }
        ends
    }

    fn assert_history_is_sound(&self) {
        let anomalies = checker::check(&self.workload.history);
        let first = &anomalies[..anomalies.len().min(20)];
        assert!(anomalies.is_empty(), "{} anomalies, the first: {first:?}", anomalies.len());
    }

    fn repaired_bytes(&self) -> u64 {
        self.repaired_bytes.values().sum()
    }

    fn print_summary(&self) {
        let Run { seed, storms, workload, acknowledged_in_storms, .. } = self;
        let count = |wanted: fn(&&Event) -> bool| workload.history.iter().filter(wanted).count();
        println!("seed {seed}: {storms} storms in {} s", self.began.elapsed().as_secs());
        self.nemesis.counts.iter().for_each(|(kind, count)| println!("{count:>9} {kind:?}"));
        println!("{:>9} records sent", count(|it| matches!(it, Event::Sent { .. })));
        println!("{:>9} acknowledged, {acknowledged_in_storms} in storms", workload.acknowledged);
        println!("{:>9} read", count(|it| matches!(it, Event::Read { .. })));
        println!("{:>9} transactions", count(|it| matches!(it, Event::Began { .. })));
        println!(
            "{:>9} asked to commit",
            count(|it| matches!(it, Event::Took(Step::Committing, _)))
        );
        println!("{:>9} committed, {} in storms", workload.commits, self.commits_in_storms);
        println!("{:>9} aborted, {} in storms", workload.aborts, self.aborts_in_storms);
        println!("{:>9} bytes repaired, at least", self.repaired_bytes());
    }

    fn keep_evidence(&self) -> std::io::Result<()> {
        let folder = TempDir::with_prefix("larch-chaos-")?.keep();
        println!("the history and the logs are in {}", folder.display());
        for node in NODES {
            fs::write(folder.join(format!("node-{node}.log")), self.machines.cluster[node].log())?;
        }
        self.workload.save(&folder)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.print_summary();
        if thread::panicking()
            && let Err(cause) = self.keep_evidence()
        {
            println!("cannot keep the history and the logs: {cause}");
        }
    }
}

fn topic(partition: usize) -> String {
    format!("chaos{partition}")
}

/// Prints a line with the time of day in UTC, as the brokers' logs have it.
fn note(what: &str) {
    let ms = larch_protocol::now_ms() % 86_400_000;
    let (hours, minutes, seconds) = (ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60);
    println!("{hours:02}:{minutes:02}:{seconds:02}.{:03} {what}", ms % 1000);
}

fn setting<T: FromStr>(name: &str, default: T) -> T {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}"));
    env::var(name).map_or(default, parse)
}
