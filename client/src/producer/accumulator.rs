//! Where `send` puts records: an open batch per partition, and the batches that are closed.
//!
//! Invariant: a partition's batches are closed in the order in which they were opened.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Instant;

use larch_protocol::now_ms;
use tokio::sync::OwnedSemaphorePermit;

use super::batch::Batch;
use super::delivery::{Delivery, Promise, promise};
use super::{Record, partition_for_key};
use crate::{PartitionIndex, Topic};

/// A topic's name and a partition's number.
pub(super) type Key = (Arc<str>, PartitionIndex);

#[derive(Debug, Default)]
pub(super) struct Accumulator {
    topics: HashMap<Arc<str>, Open>,
    closed: Vec<(Key, Batch)>,
    next_serial: u64,
    /// Set once no more records can come.
    pub ended: bool,
}

#[derive(Debug)]
struct Open {
    name: Arc<str>,
    partitions: NonZeroU32,
    /// The partitions that have a leader.
    led: Vec<PartitionIndex>,
    /// Where records without a key go until its batch closes.
    sticky: Option<PartitionIndex>,
    turn: usize,
    batches: BTreeMap<PartitionIndex, (Batch, Promise)>,
}

impl Accumulator {
    pub fn learn(&mut self, topic: &Topic) {
        let name: Arc<str> = topic.name.as_str().into();
        let open = self.topics.entry(name.clone()).or_insert_with(|| Open {
            name,
            partitions: NonZeroU32::MIN,
            led: Vec::new(),
            sticky: None,
            turn: fastrand::usize(..),
            batches: BTreeMap::new(),
        });
        open.partitions = NonZeroU32::new(topic.partitions.len() as u32).unwrap_or(NonZeroU32::MIN);
        open.led =
            topic.partitions.iter().filter(|p| p.leader.is_some()).map(|p| p.index).collect();
    }

    /// Adds a record, and says whether a batch opened. Gives `memory` back if the topic or the
    /// named partition is not known yet.
    pub fn append(
        &mut self,
        record: &Record<'_>,
        memory: OwnedSemaphorePermit,
        batch_bytes: usize,
    ) -> Result<(Delivery, bool), OwnedSemaphorePermit> {
        let Some(topic) = self.topics.get_mut(record.topic) else { return Err(memory) };
        let place = |topic: &mut Open| match (record.partition, record.key) {
            (Some(partition), _) => partition,
            (None, Some(key)) => partition_for_key(key, topic.partitions),
            (None, None) => topic.sticky(),
        };
        if record.partition.is_some_and(|named| named.0 >= topic.partitions.get()) {
            return Err(memory);
        }
        let overflows =
            |(batch, _): &(Batch, _)| batch.plain_bytes() + memory.num_permits() > batch_bytes;
        let mut partition = place(topic);
        while topic.batches.get(&partition).is_some_and(overflows) {
            self.closed.extend(topic.close(partition));
            partition = place(topic);
        }

        let opens = !topic.batches.contains_key(&partition);
        let mut memory = Some(memory);
        let (batch, promise) = topic.batches.entry(partition).or_insert_with(|| {
            let (result, promise) = promise();
            let memory = memory.take().expect("taken once");
            self.next_serial += 1;
            (Batch::new(self.next_serial - 1, Instant::now(), memory, result), promise)
        });
        memory.into_iter().for_each(|more| batch.memory.merge(more));
        let delivery = Delivery { partition, index: batch.records(), batch: promise.clone() };
        let timestamp = record.timestamp.unwrap_or_else(now_ms);
        batch.builder.push(timestamp, record.key, record.value, record.headers);
        Ok((delivery, opens))
    }

    /// Closes the open batches that `due` picks.
    pub fn close_where(&mut self, mut due: impl FnMut(&Key, &Batch) -> bool) {
        for topic in self.topics.values_mut() {
            let open = topic.batches.iter();
            let picked =
                open.filter(|(index, (batch, _))| due(&(topic.name.clone(), **index), batch));
            for partition in picked.map(|(&index, _)| index).collect::<Vec<_>>() {
                self.closed.extend(topic.close(partition));
            }
        }
    }

    pub fn take_closed(&mut self) -> Vec<(Key, Batch)> {
        std::mem::take(&mut self.closed)
    }

    pub fn open_batches(&self) -> impl Iterator<Item = &Batch> {
        self.topics.values().flat_map(|topic| topic.batches.values().map(|(batch, _)| batch))
    }

    /// The serial that the next batch gets.
    pub fn next_serial(&self) -> u64 {
        self.next_serial
    }
}

impl Open {
    fn sticky(&mut self) -> PartitionIndex {
        *self.sticky.get_or_insert_with(|| {
            self.turn = self.turn.wrapping_add(1);
            match self.led.len() {
                0 => PartitionIndex(self.turn as u32 % self.partitions),
                led => self.led[self.turn % led],
            }
        })
    }

    fn close(&mut self, partition: PartitionIndex) -> Option<(Key, Batch)> {
        self.sticky.take_if(|sticky| *sticky == partition);
        let (batch, _) = self.batches.remove(&partition)?;
        Some(((self.name.clone(), partition), batch))
    }
}
