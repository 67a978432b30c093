//! A partition: its replicas, and which of them are known to hold what has been committed.
//!
//! Invariant: every member of the in-sync and eligible sets that is not doubted holds every
//! committed record.

use larch_protocol::{BrokerEpoch, DirId, LeaderEpoch, NodeId, Offset};
use serde::{Deserialize, Serialize};

use super::Rebuild;

/// A partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Partition {
    /// Its replicas, the preferred leader first. Those that a reassignment will remove come last.
    pub replicas: Vec<Replica>,
    /// The in-sync set, which the high watermark waits for. None of it is offline.
    pub isr: Vec<NodeId>,
    /// Those that left the in-sync set while the high watermark stood still (KIP-966).
    pub eligible: Vec<NodeId>,
    /// Those that left both sets meanwhile because they may have lost records.
    pub last_members: Vec<NodeId>,
    /// The member of the in-sync set that leads.
    pub leader: Option<NodeId>,
    /// Rises when the leader changes, restarts or reopens its log, and when a loss is recorded.
    pub leader_epoch: LeaderEpoch,
    /// Rises with every change to this partition.
    pub partition_epoch: u32,
    /// A change of brokers that has begun and not ended.
    pub reassignment: Option<Reassignment>,
}

impl Partition {
    /// The replica on a broker.
    pub fn replica(&self, node: NodeId) -> Option<&Replica> {
        self.replicas.iter().find(|replica| replica.node == node)
    }

    /// The brokers of its replicas.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.replicas.iter().map(|replica| replica.node)
    }

    /// The brokers that it has once any pending reassignment has ended.
    pub fn target(&self) -> Vec<NodeId> {
        self.reassignment.as_ref().map_or_else(|| self.nodes().collect(), |it| it.target.clone())
    }

    /// How many replicas it has, leaving out those that a reassignment is adding.
    pub fn replication_factor(&self) -> usize {
        self.reassignment.as_ref().map_or(self.replicas.len(), |it| it.original.len())
    }

    /// Whether a broker is in the in-sync set or the eligible one.
    pub fn is_member(&self, node: NodeId) -> bool {
        self.isr.contains(&node) || self.eligible.contains(&node)
    }

    /// The members of the in-sync set that are not doubted. Only these count towards the minimum.
    pub fn trusted(&self) -> impl Iterator<Item = NodeId> {
        let trusted = |it: &&Replica| !it.doubted && self.isr.contains(&it.node);
        self.replicas.iter().filter(trusted).map(|replica| replica.node)
    }

    pub(crate) fn replica_mut(&mut self, node: NodeId) -> Option<&mut Replica> {
        self.replicas.iter_mut().find(|replica| replica.node == node)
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
    /// It is a member that has cut a tail, and has not caught up since.
    pub doubted: bool,
    /// The last doubt that was recorded: its broker's epoch then, and the number that it gave.
    pub last_doubt: Option<(BrokerEpoch, u64)>,
    /// Its copy is gone. It is made again only once there is a leader to fill it from.
    pub wiped: bool,
    /// It was added or made again, and has not been in sync since. Its fetches are throttled.
    pub filling: bool,
    /// How its log ends, if it has said so in this leader epoch, which has no leader.
    pub report: Option<LogTip>,
    /// It is made in place of a copy in a dead directory, which has not been given up yet.
    pub rebuild: Option<Rebuild>,
}

impl Replica {
    pub(crate) fn on(node: NodeId) -> Replica {
        Replica {
            node,
            dir: None,
            moving: None,
            moved_by: None,
            doubted: false,
            last_doubt: None,
            wiped: false,
            filling: false,
            report: None,
            rebuild: None,
        }
    }

    /// One that starts empty beside others that do not.
    pub(crate) fn to_fill(node: NodeId) -> Replica {
        Replica { filling: true, ..Replica::on(node) }
    }
}

/// How a log ends. The better log is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogTip {
    /// The leader epoch of its last batch, if it holds one.
    pub epoch: Option<LeaderEpoch>,
    /// The offset after its last.
    pub end: Offset,
}

/// A pending change of a partition's brokers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reassignment {
    /// The brokers that it had, which a cancel goes back to.
    pub original: Vec<NodeId>,
    /// The brokers that it is to have.
    pub target: Vec<NodeId>,
}

impl Reassignment {
    /// The brokers that get a replica.
    pub fn adding(&self) -> impl Iterator<Item = NodeId> {
        self.target.iter().copied().filter(|node| !self.original.contains(node))
    }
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
