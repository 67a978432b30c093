//! What replicas tell the controller about who holds what.
//!
//! Invariant: an update counts only in the leader epoch that it was made in, and one that records
//! a loss ends that epoch. So a late or repeated one changes nothing.

use larch_protocol::{DirId, LeaderEpoch, NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::election::Epoch;
use super::{Each, Sender};
use crate::error::{rejection, require};
use crate::topic_config::Durability;
use crate::{Image, LogTip, Partition, Rejection};

/// One broker's updates, each with its partition and the leader epoch that it was made in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UpdatePartitions {
    /// A broker that has a replica of each.
    pub sender: Sender,
    /// The updates.
    pub updates: Vec<(PartitionId, LeaderEpoch, Update)>,
}

/// What a replica says of its partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Update {
    /// The leader changes the in-sync set. The partition epoch rises even if nobody is admitted,
    /// so the leader knows the outcome from any later image.
    InSync {
        /// The partition epoch that the leader saw.
        seen: u32,
        /// Members that have fallen behind.
        lagging: Vec<NodeId>,
        /// Followers that hold every committed record. One that is offline or has registered
        /// again is passed over.
        caught_up: Vec<Sender>,
    },
    /// The leader has reopened its log, and needs a new epoch.
    Reopened,
    /// Its log may lack records that it has acknowledged. The number comes back in
    /// [`Replica::last_doubt`](crate::Replica::last_doubt), in the image that ends the epoch.
    Doubt(u64),
    /// This directory, which the metadata names, does not hold it.
    Wiped(DirId),
    /// Its log is there again, after it was recorded as wiped.
    Found,
    /// How its log ends, while the partition has no leader.
    Report {
        /// The end.
        tip: LogTip,
        /// Whether it has waited long enough for the members that are away.
        waited_enough: bool,
    },
    /// It is a rebuild's new copy, in sync and without damage, so the old one is not needed.
    Rebuilt,
}

impl UpdatePartitions {
    pub(super) fn apply(&self, image: &mut Image) -> Result<Each, Rejection> {
        self.sender.broker(image)?;
        let apply = |(id, epoch, update): &(PartitionId, LeaderEpoch, Update)| {
            image.edit_partition(*id, |image, partition| {
                let current = partition.leader_epoch;
                require!(
                    *epoch == current,
                    FENCED_LEADER_EPOCH,
                    "the partition is in leader epoch {current}, not {epoch}"
                );
                update.apply(image, *id, partition, self.sender)
            })
        };
        let outcomes = self.updates.iter().map(apply).collect();
        if self.updates.iter().any(|(_, _, update)| *update == Update::Rebuilt) {
            image.drop_unused_dirs();
        }
        Ok(outcomes)
    }
}

impl Partition {
    pub(super) fn require_epoch(&self, seen: u32) -> Result<(), Rejection> {
        let current = self.partition_epoch;
        require!(
            seen == current,
            INVALID_UPDATE_VERSION,
            "the partition is in epoch {current}, not {seen}"
        );
        Ok(())
    }
}

impl Update {
    fn apply(
        &self,
        image: &Image,
        id: PartitionId,
        partition: &mut Partition,
        Sender { node, epoch: broker_epoch }: Sender,
    ) -> Result<Epoch, Rejection> {
        let leader = partition.leader;
        let replica = partition.replica_mut(node).ok_or_else(|| {
            rejection!(REPLICA_NOT_AVAILABLE, "broker {node} has no replica of the partition")
        })?;
        match self {
            Update::InSync { .. } | Update::Reopened if leader != Some(node) => {
                Err(rejection!(NOT_LEADER_OR_FOLLOWER, "broker {node} does not lead the partition"))
            }
            Update::InSync { seen, lagging, caught_up } => {
                partition.require_epoch(*seen)?;
                partition.partition_epoch = partition.partition_epoch.saturating_add(1);
                partition.shrink_isr(|member| member != node && lagging.contains(&member));
                for follower in caught_up.iter().filter(|it| it.broker(image).is_ok()) {
                    if partition.replica(follower.node).is_some_and(|it| !image.is_offline(it)) {
                        partition.trust(follower.node);
                    }
                }
                Ok(Epoch::Keep)
            }
            Update::Reopened => Ok(Epoch::Raise),
            Update::Rebuilt => {
                let minimum = image.topic(id.topic).map_or(0, |it| it.min_in_sync(partition));
                partition.finish_rebuild(node, minimum)
            }
            Update::Doubt(number) => {
                replica.last_doubt = Some((broker_epoch, *number));
                match image.topic(id.topic).map(|topic| topic.durability) {
                    // Only what was synced in the last second can be gone, and only by rot.
                    Some(Durability::Fsync) => replica.doubted = true,
                    _ => partition.expel(node),
                }
                Ok(Epoch::Raise)
            }
            Update::Wiped(dir) => {
                let named = replica.dir == Some(*dir);
                require!(named, INVALID_UPDATE_VERSION, "the replica is not in directory {dir}");
                (replica.wiped, replica.moving) = (true, None);
                partition.expel(node);
                Ok(Epoch::Raise)
            }
            Update::Found => {
                replica.wiped &= replica.dir.is_none();
                Ok(Epoch::Raise)
            }
            Update::Report { tip, waited_enough } => {
                require!(leader.is_none(), ELECTION_NOT_NEEDED, "the partition has a leader");
                replica.report = Some(*tip);
                if let Some(best) = image.likeliest_leader(partition, *waited_enough) {
                    partition.crown(best);
                }
                Ok(Epoch::Keep)
            }
        }
    }
}
