//! Which replicas a directory has. Nothing here waits for the disk.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use larch_protocol::{PartitionId, PartitionIndex, TopicId};

use super::{Held, LogDir};
use crate::log::{Log, ReplicaName};

impl LogDir {
    /// Every replica in it, open or not.
    pub fn replicas(&self) -> Vec<ReplicaName> {
        self.replicas.lock().values().map(|held| held.name.clone()).collect()
    }

    /// The topics of those replicas, with their names.
    pub fn topics(&self) -> Vec<(TopicId, String)> {
        let replicas = self.replicas.lock();
        let next = |&(&id, _): &(&PartitionId, &Held)| {
            let last = PartitionId { index: PartitionIndex(u32::MAX), ..id };
            replicas.range((Excluded(last), Unbounded)).next()
        };
        let firsts = std::iter::successors(replicas.first_key_value(), next);
        firsts.map(|(id, held)| (id.topic, held.name.topic.clone())).collect()
    }

    /// Those of one topic.
    pub fn replicas_of(&self, topic: TopicId) -> Vec<PartitionId> {
        let [first, last] = [0, u32::MAX].map(|n| PartitionId { topic, index: PartitionIndex(n) });
        self.replicas.lock().range(first..=last).map(|(&id, _)| id).collect()
    }

    /// How many it has.
    pub fn replica_count(&self) -> usize {
        self.replicas.lock().len()
    }

    /// Whether it has this replica, open or not.
    pub fn holds(&self, id: PartitionId) -> bool {
        self.replicas.lock().contains_key(&id)
    }

    /// The logs that have been opened.
    pub fn logs(&self) -> Vec<Arc<Log>> {
        self.replicas.lock().values().filter_map(|held| held.log.clone()).collect()
    }

    /// A replica's log, if it has been opened.
    pub fn log(&self, id: PartitionId) -> Option<Arc<Log>> {
        self.replicas.lock().get(&id)?.log.clone()
    }

    /// The next of the logs that have been opened, in the order of their ids.
    pub(crate) fn logs_after(&self, id: Option<PartitionId>, count: usize) -> Vec<Arc<Log>> {
        let (replicas, later) = (self.replicas.lock(), (id.map_or(Unbounded, Excluded), Unbounded));
        replicas.range(later).filter_map(|(_, held)| held.log.clone()).take(count).collect()
    }

    /// The logs that have changed since the last call, and the next of a round of them all, which
    /// takes at most `calls` calls.
    pub(crate) fn logs_to_tend(&self, calls: usize) -> Vec<Arc<Log>> {
        /// So few cost less to look at than to think about.
        const AT_LEAST: usize = 256;
        let stirred = std::mem::take(&mut *self.caches.stirred.lock());
        let mut logs = Vec::from_iter(stirred.into_iter().filter_map(|id| self.log(id)));
        logs.iter().for_each(|log| log.calm());
        let count = self.replicas.lock().len().div_ceil(calls).max(AT_LEAST);
        let mut last = self.last_tended.lock();
        let next = self.logs_after(*last, count);
        *last = next.last().filter(|_| next.len() == count).map(|log| log.name().id);
        logs.extend(next);
        logs
    }
}
