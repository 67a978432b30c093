//! Who leads a partition.
//!
//! Invariant: a leader is in the in-sync set and not offline, and every change of leader, to or
//! from none too, raises the leader epoch.

use larch_protocol::{NodeId, PartitionId, TopicId};

use crate::{Image, Partition, Replica};

/// What an edit to a partition means for its leader epoch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Epoch {
    /// It rises only if the leader changes.
    Keep,
    Raise,
}

impl Epoch {
    pub(super) fn raise_if(condition: bool) -> Epoch {
        if condition { Epoch::Raise } else { Epoch::Keep }
    }
}

impl Partition {
    /// A new partition, which its first replica leads.
    pub(super) fn on(nodes: &[NodeId]) -> Partition {
        let replica = |&node| Replica { node, dir: None, moving: None, moved_by: None };
        Partition {
            replicas: nodes.iter().map(replica).collect(),
            isr: nodes.to_vec(),
            leader: nodes.first().copied(),
            leader_epoch: Default::default(),
            partition_epoch: 0,
        }
    }

    /// Takes members out of the in-sync set, unless none would be left to say who has the data.
    pub(super) fn shrink_isr(&mut self, leaves: impl Fn(NodeId) -> bool) {
        if !self.isr.iter().all(|&node| leaves(node)) {
            self.isr.retain(|&node| !leaves(node));
        }
    }
}

impl Image {
    /// Stores an edited partition, with the leader and in-sync set that it can now have.
    pub(super) fn settle(&mut self, id: PartitionId, mut partition: Partition, epoch: Epoch) {
        let online = partition.replicas.iter().filter(|replica| !self.is_offline(replica));
        let able: Vec<_> = online
            .map(|replica| replica.node)
            .filter(|node| partition.isr.contains(node))
            .collect();
        partition.shrink_isr(|node| !able.contains(&node));
        let leader = partition.leader.filter(|node| able.contains(node)).or(able.first().copied());
        if leader != partition.leader || epoch == Epoch::Raise {
            partition.leader = leader;
            partition.leader_epoch.0 += 1;
        }
        self.put_partition(id, partition);
    }

    /// Settles a topic's partitions from an index on, since they may have begun on a fenced broker.
    pub(super) fn settle_new(&mut self, topic: TopicId, from: usize) {
        let Some(topic) = self.topic(topic).cloned() else { return };
        for (id, partition) in topic.partitions_with_ids().skip(from) {
            if partition.replicas.iter().any(|replica| self.is_offline(replica)) {
                self.settle(id, partition.clone(), Epoch::Keep);
            }
        }
    }

    /// Edits and settles every partition that has a replica on a broker.
    pub(super) fn settle_all_on(&mut self, node: NodeId, edit: impl Fn(&mut Partition) -> Epoch) {
        let before = self.clone();
        for (id, partition) in before.topics().flat_map(|topic| topic.partitions_with_ids()) {
            if partition.replica(node).is_some() {
                let mut partition = partition.clone();
                let epoch = edit(&mut partition);
                self.settle(id, partition, epoch);
            }
        }
    }
}
