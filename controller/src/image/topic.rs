//! Topics, and what is kept of deleted ones.

use std::collections::{BTreeMap, BTreeSet};

use larch_protocol::{NodeId, PartitionId, PartitionIndex, TopicId, topic_name};
use serde::{Deserialize, Serialize};

use super::{Partition, Replica};
use crate::topic_config::Durability;

/// A topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Topic {
    /// Its id.
    pub id: TopicId,
    /// Its name.
    pub name: String,
    /// The configs that it overrides.
    pub configs: BTreeMap<String, String>,
    /// Fixed at creation.
    pub durability: Durability,
    /// Fixed at creation too, until the topic's own config changes. See [`Topic::min_in_sync`].
    pub min_insync_replicas: u32,
    /// Its partitions, by index. There is at least one.
    pub partitions: Vec<Partition>,
}

impl Topic {
    /// The partition with this index.
    pub fn partition(&self, index: PartitionIndex) -> Option<&Partition> {
        self.partitions.get(index.0 as usize)
    }

    /// Its partitions, with their ids.
    pub fn partitions_with_ids(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        let ids = (0..).map(|index| PartitionId { topic: self.id, index: PartitionIndex(index) });
        ids.zip(&self.partitions)
    }

    /// Whether it is one of the broker's own, which clients may only read.
    pub fn is_internal(&self) -> bool {
        topic_name::is_internal(&self.name)
    }

    /// How many replicas its first partition has.
    pub fn replication_factor(&self) -> usize {
        self.partitions.first().map_or(0, Partition::replication_factor)
    }

    /// How many replicas of one of its partitions must be in sync for a record to be committed.
    pub fn min_in_sync(&self, partition: &Partition) -> usize {
        partition.replication_factor().min(self.min_insync_replicas as usize)
    }

    pub(crate) fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.partitions.iter().flat_map(|partition| &partition.replicas)
    }
}

/// What is kept of a deleted topic until its replicas are gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeletedTopic {
    /// Its id.
    pub id: TopicId,
    /// The name that it had.
    pub name: String,
    /// The brokers that have yet to send [`ConfirmDeleted`](crate::ConfirmDeleted).
    pub awaiting: BTreeSet<NodeId>,
}
