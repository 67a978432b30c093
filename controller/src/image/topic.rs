//! Topics, their partitions, and where each replica lives.

use std::collections::{BTreeMap, BTreeSet};

use larch_protocol::{DirId, LeaderEpoch, NodeId, PartitionId, PartitionIndex, TopicId};
use serde::{Deserialize, Serialize};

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
    /// Capped at the replica count. It follows the topic's own config, never a broker's default.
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

    /// How many replicas its first partition has.
    pub fn replication_factor(&self) -> usize {
        self.partitions.first().map_or(0, |partition| partition.replicas.len())
    }

    pub(crate) fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.partitions.iter().flat_map(|partition| &partition.replicas)
    }
}

/// A partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Partition {
    /// Its replicas, the preferred leader first.
    pub replicas: Vec<Replica>,
    /// The in-sync set. It is never empty: its last members stay while they are offline.
    pub isr: Vec<NodeId>,
    /// The member of the in-sync set that leads.
    pub leader: Option<NodeId>,
    /// Rises when the leader changes, restarts or reopens its log.
    pub leader_epoch: LeaderEpoch,
    /// Rises with every change to this partition.
    pub partition_epoch: u32,
}

impl Partition {
    /// The replica on a broker.
    pub fn replica(&self, node: NodeId) -> Option<&Replica> {
        self.replicas.iter().find(|replica| replica.node == node)
    }
}

/// One broker's copy of a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Replica {
    /// The broker.
    pub node: NodeId,
    /// Where the live copy is. `None` until the broker has recorded it as created.
    pub dir: Option<DirId>,
    /// A move to another of the broker's directories that has begun and not ended.
    pub moving: Option<Move>,
    /// The move that brought it to `dir`, if one did.
    pub moved_by: Option<MoveId>,
}

/// A pending move of a replica between two directories of its broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    /// Tells it from earlier moves of the same replica.
    pub id: MoveId,
    /// Where the replica is going.
    pub target: DirId,
}

/// Names a move. The broker picks it, and never twice for one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MoveId(pub u64);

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
