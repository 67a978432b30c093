//! Runs `workload.py`, and gathers its history as it grows.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use larch_tests::locate::{checkout, python};
use larch_tests::{Broker, Process, Transport, wait_for_ok};

use super::history::{Event, Step, parse};
use super::{Ends, PARTITIONS, topic};

pub struct Workload {
    process: Process,
    parsed_bytes: u64,
    pub history: Vec<Event>,
    /// How many records have been acknowledged.
    pub acknowledged: u64,
    /// The offset after the last of them.
    ends: Ends,
    /// How many transactions are known to have committed, and to have aborted.
    pub commits: u64,
    pub aborts: u64,
    /// How many transactions each writer has seen to their end.
    pub rounds: Rounds,
}

pub type Rounds = Vec<u64>;

impl Workload {
    pub fn start(cluster: &dyn Broker, seed: u64, writers: usize) -> Workload {
        let mut python = python();
        python.arg(checkout().join("tests/tests/disks/chaos/workload.py"));
        python.args(Transport::BOTH.map(|it| cluster.bootstrap(it))).arg(cluster.ca());
        python.args([seed.to_string(), writers.to_string()]).args((0..PARTITIONS).map(topic));
        let process = Process::spawn_with(&mut python, Stdio::piped());
        let (history, ends, commits, aborts) = Default::default();
        Workload {
            process,
            parsed_bytes: 0,
            history,
            acknowledged: 0,
            ends,
            commits,
            aborts,
            rounds: vec![0; writers],
        }
    }

    /// Takes in the latest events, and asserts that the clients are still at work.
    pub fn watch(&mut self) {
        if self.process.status().is_some() {
            self.process.wait().success();
            panic!("the workload has ended early");
        }
        self.gather();
    }

    /// Waits until each partition has taken so many more records, and returns the acknowledged ends.
    pub fn wait_progress(&mut self, records: i64) -> Ends {
        self.watch();
        let before = self.ends;
        wait_for_ok("every partition to take records", || {
            self.watch();
            let moved = self.ends.iter().zip(before).all(|(&end, before)| end >= before + records);
            moved.then_some(self.ends).ok_or(format!("from {before:?} to {:?}", self.ends))
        })
    }

    /// Waits until each writer has seen more transactions to their end than `before`.
    pub fn wait_rounds(&mut self, before: &Rounds) {
        wait_for_ok("every writer to end a transaction", || {
            self.watch();
            let moved = self.rounds.iter().zip(before).all(|(now, before)| now > before);
            moved.then_some(()).ok_or(format!("from {before:?} to {:?}", self.rounds))
        })
    }

    /// Ends the writes, and waits until everything has been read once more.
    pub fn finish(&mut self, limit: Duration) {
        drop(self.process.take_stdin());
        self.process.wait_within(limit).success();
        self.gather();
    }

    /// Writes the history and the clients' log into a folder.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join("history"), self.process.stdout())?;
        fs::write(folder.join("clients.log"), self.process.stderr())
    }

    fn gather(&mut self) {
        let news = self.process.stdout_from(self.parsed_bytes);
        let whole_lines = news.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        self.parsed_bytes += whole_lines as u64;
        for event in parse(&String::from_utf8_lossy(&news[..whole_lines])) {
            match event {
                Event::Acked { partition, offset, .. } => {
                    self.acknowledged += 1;
                    self.ends[partition] = self.ends[partition].max(offset.map_or(0, |it| it + 1));
                }
                Event::Took(Step::Committed, _) => self.commits += 1,
                Event::Took(Step::Aborted, _) => self.aborts += 1,
                Event::Fetched { writer, .. } => self.rounds[writer] += 1,
                _ => {}
            }
            self.history.push(event);
        }
    }
}
