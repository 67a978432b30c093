//! Changing which brokers hold a partition.
//!
//! Invariant: no replica is removed until those that stay hold every committed record.

use larch_protocol::{NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::election::Epoch;
use super::{Each, placement};
use crate::error::{rejection, require};
use crate::{Image, Partition, Reassignment, Rejection, Replica, Topic};

/// Begins or cancels reassignments. One that is pending takes the new target, and keeps the
/// brokers that a cancel goes back to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reassign {
    /// Each partition with the brokers that it is to have, as a request names them. `None` cancels.
    pub partitions: Vec<(PartitionId, Option<Vec<i32>>)>,
}

impl Reassign {
    pub(super) fn apply(&self, image: &mut Image) -> Result<Each, Rejection> {
        let change = |(id, target): &(PartitionId, Option<Vec<i32>>)| {
            image.edit_partition(*id, |image, partition| match target {
                Some(target) => {
                    let target = placement::registered(image, target)?;
                    let added = target.iter().filter(|&&node| partition.replica(node).is_none());
                    placement::require_not_draining(image, added)?;
                    partition.reassign(target);
                    Ok(Epoch::Keep)
                }
                None => partition.cancel_reassignment(),
            })
        };
        let outcomes = self.partitions.iter().map(change).collect();
        image.drop_unused_dirs();
        Ok(outcomes)
    }
}

impl Partition {
    pub(super) fn reassign(&mut self, target: Vec<NodeId>) {
        let pending = self.reassignment.take();
        let original = pending.map_or_else(|| self.nodes().collect(), |it| it.original);
        let leaving = self.nodes().filter(|node| !target.contains(node));
        let nodes: Vec<_> = target.iter().copied().chain(leaving).collect();
        self.keep_only(&nodes);
        // A new order alone takes nothing from anybody.
        let same = nodes.len() == target.len() && nodes.len() == original.len();
        self.reassignment = (!same).then_some(Reassignment { original, target });
        self.drop_overruled_rebuilds();
    }

    fn cancel_reassignment(&mut self) -> Result<Epoch, Rejection> {
        let Reassignment { original, .. } = self.reassignment.take().ok_or_else(|| {
            rejection!(NO_REASSIGNMENT_IN_PROGRESS, "the partition is not being reassigned")
        })?;
        let (stay, go): (Vec<&Replica>, _) =
            self.replicas.iter().partition(|it| original.contains(&it.node));
        let may_hold_more = |it: &&Replica| {
            self.is_member(it.node)
                || self.last_members.contains(&it.node) && !it.wiped
                || it.former().is_some_and(|former| former.claim.is_some())
        };
        require!(
            !go.iter().any(may_hold_more)
                || stay.iter().any(|it| self.is_member(it.node) && !it.doubted),
            INVALID_REPLICA_ASSIGNMENT,
            "only its new replicas are sure to hold every record; wait until an old one is in sync"
        );
        self.keep_only(&original);
        Ok(Epoch::Raise)
    }

    /// Ends the reassignment if its new replicas are in sync, and the target could take writes. A
    /// rebuild's part in it ends only on the new copy's word.
    pub(super) fn finish_reassignment(&mut self, topic: &Topic) -> bool {
        let Some(pending) = &self.reassignment else { return false };
        let ready: Vec<_> = self.trusted().filter(|node| pending.target.contains(node)).collect();
        let needed = pending.target.len().min(topic.min_insync_replicas as usize).max(1);
        if ready.len() < needed
            || pending.adding().any(|node| !ready.contains(&node))
            || self.replicas.iter().any(|it| it.replaces().is_some())
        {
            return false;
        }
        self.keep_only(&pending.target.clone());
        self.reassignment = None;
        true
    }

    /// Gives it a replica on each of these brokers, in this order, and on no other.
    pub(super) fn keep_only(&mut self, nodes: &[NodeId]) {
        let replica = |&node| self.replica(node).copied().unwrap_or(Replica::to_fill(node));
        self.replicas = nodes.iter().map(replica).collect();
        for set in [&mut self.isr, &mut self.eligible, &mut self.last_members] {
            set.retain(|node| nodes.contains(node));
        }
    }
}
