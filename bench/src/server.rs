//! What takes turns under a load: one side's brokers, or a bare loop.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use larch_tests::{Broker, PATIENCE, wait_within};

use crate::contender::{Contender, Durability, Side};
use crate::load::Batch;
use crate::topic::Topic;

/// Processes that hold one topic at a time.
pub trait Server {
    fn side(&self) -> Side;

    fn pids(&self) -> Vec<u32>;

    /// Removes the topic, if there is one, and makes an empty one.
    fn renew(&mut self, partitions: i32, durability: Durability) -> Result<()>;

    /// The topic's name, and where its partitions end.
    fn topic(&self) -> (&str, &[i64]);

    /// Each partition's leader.
    fn leaders(&self) -> Vec<&dyn Broker>;

    /// The folders that hold the topic's segments.
    fn folders(&self) -> Vec<PathBuf>;

    /// Takes the ends that were acknowledged, and fails unless that much of `batch` is stored.
    fn confirm(&mut self, ends: Vec<i64>, batch: &Batch) -> Result<()>;
}

/// One side's brokers, as a [`Server`].
pub struct Brokers {
    pub contender: Contender,
    /// With how many folders the log directories had before it.
    current: Option<(Topic, usize)>,
    topics_made: u32,
}

impl Brokers {
    pub fn new(contender: Contender) -> Brokers {
        Brokers { contender, current: None, topics_made: 0 }
    }

    pub fn current(&self) -> &Topic {
        &self.current.as_ref().expect("a topic was made").0
    }

    /// Deletes a topic and waits for its folders to go, which both brokers rename first.
    fn delete(&self, topic: &Topic, folders_before: usize) -> Result<()> {
        topic.delete(&self.contender)?;
        let gone = || self.count_folders().ok().filter(|&count| count <= folders_before);
        wait_within(PATIENCE, gone).map(drop).context("its folders are still there")
    }

    /// Leaves out internal topics and Larch's journal, which appear on first use.
    fn count_folders(&self) -> Result<usize> {
        let count = |dir| {
            let entries = fs::read_dir(&dir).with_context(|| format!("cannot list {dir:?}"))?;
            let ours = |entry: &fs::DirEntry| {
                entry.file_type().is_ok_and(|kind| kind.is_dir())
                    && entry.file_name() != "journal"
                    && !entry.file_name().as_encoded_bytes().starts_with(b"__")
            };
            Ok(entries.flatten().filter(ours).count())
        };
        self.contender.log_dirs().into_iter().map(count).sum()
    }
}

impl Server for Brokers {
    fn side(&self) -> Side {
        self.contender.side()
    }

    fn pids(&self) -> Vec<u32> {
        self.contender.pids()
    }

    fn renew(&mut self, partitions: i32, durability: Durability) -> Result<()> {
        if let Some((topic, folders_before)) = self.current.take() {
            self.delete(&topic, folders_before)
                .with_context(|| format!("cannot delete {}", topic.name))?;
        }
        self.topics_made += 1;
        let (name, folders) = (format!("turn-{}", self.topics_made), self.count_folders()?);
        let topic = Topic::spread(&self.contender, &name, partitions, durability)?;
        self.current = Some((topic, folders));
        Ok(())
    }

    fn topic(&self) -> (&str, &[i64]) {
        (&self.current().name, &self.current().ends)
    }

    fn leaders(&self) -> Vec<&dyn Broker> {
        self.current().leaders(&self.contender)
    }

    fn folders(&self) -> Vec<PathBuf> {
        self.current().folders(&self.contender)
    }

    fn confirm(&mut self, ends: Vec<i64>, _: &Batch) -> Result<()> {
        let (topic, _) = self.current.as_mut().expect("a topic was made");
        topic.ends = ends;
        topic.check(&self.contender)
    }
}
