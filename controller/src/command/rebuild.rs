//! Beginning, redirecting, calling off and ending a rebuild.
//!
//! Invariants:
//! - Whenever a broker's replica becomes another copy, the leader epoch rises. So what one copy has
//!   said is never taken for the other's word.
//! - A new copy that has been in sync is never dropped for the old one: it may hold more.

use larch_protocol::{DirId, NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::election::Epoch;
use super::replicas::require_in_service;
use super::{Each, Sender, placement};
use crate::error::{rejection, require};
use crate::{
    Claim, FormerCopy, Image, LogDir, OldCopy, Partition, Reassignment, Rebuild, Rejection, Replica,
};

/// Makes a broker's replicas again, each in place of any earlier try that has not been in sync.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RebuildReplicas {
    /// The broker whose directory is dead.
    pub sender: Sender,
    /// The replicas.
    pub orders: Vec<RebuildOrder>,
}

/// What is to become of one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RebuildOrder {
    /// Its partition.
    pub partition: PartitionId,
    /// The partition epoch that the broker saw, so that a late or repeated order changes nothing.
    pub seen: u32,
    /// The broker and the directory of the new copy. `None` only calls the earlier try off.
    pub target: Option<(NodeId, DirId)>,
}

impl RebuildReplicas {
    pub(super) fn apply(&self, image: &mut Image) -> Result<Each, Rejection> {
        let node = self.sender.broker(image)?.id;
        let obey = |order: &RebuildOrder| {
            image.edit_partition(order.partition, |image, it| order.apply(image, it, node))
        };
        let outcomes = self.orders.iter().map(obey).collect();
        image.drop_unused_dirs();
        Ok(outcomes)
    }
}

impl RebuildOrder {
    fn apply(
        &self,
        image: &Image,
        partition: &mut Partition,
        node: NodeId,
    ) -> Result<Epoch, Rejection> {
        partition.require_epoch(self.seen)?;
        if let Some((&new, _)) = partition.rebuild_from(node) {
            require!(new.filling, INVALID_REQUEST, "its new copy has been in sync");
            match new.former() {
                Some(_) => partition.return_to_former(node),
                None => partition.drop_one_of(new.node, node, node),
            }
        }
        let Some((to, into)) = self.target else { return Ok(Epoch::Raise) };
        let old = *partition.replica(node).ok_or_else(|| {
            rejection!(REPLICA_NOT_AVAILABLE, "broker {node} has no replica of the partition")
        })?;
        let is_dead = image.dead_dir_of(&old).is_some();
        require!(is_dead, INVALID_REQUEST, "the replica is not in a dead directory");
        partition.require_rebuildable(&old)?;
        placement::require_not_draining(image, &[to])?;
        require_in_service(image.registered(to)?, into)?;
        match old.dir {
            Some(dir) if to == node => partition.rebuild_beside(old, dir, into),
            _ => partition.rebuild_elsewhere(node, to, into)?,
        }
        Ok(Epoch::Raise)
    }
}

impl Image {
    /// The failed directory that keeps a replica from serving, unless an operator holds it offline.
    /// A replica that has yet to be created needs any one of its broker's.
    pub(crate) fn dead_dir_of(&self, replica: &Replica) -> Option<DirId> {
        let broker = self.broker(replica.node)?;
        let is_its = |dir: &LogDir| match replica.home() {
            Some(home) => home == dir.id,
            None => broker.has_only_offline_dirs(),
        };
        broker.dirs.iter().find(|dir| is_its(dir) && dir.is_dead()).map(|dir| dir.id)
    }

    /// Returns to the former copies that are back, where the partition cannot wait for the new
    /// ones. Returns whether there was any.
    pub(super) fn recall_former_copies(&self, partition: &mut Partition, minimum: usize) -> bool {
        let is_needed = |new: &&Replica| {
            let old = new.former().map(|it| Replica { dir: Some(it.dir), ..Replica::on(new.node) });
            old.is_some_and(|old| new.filling && !self.is_offline(&old))
                && (partition.trusted().count() < minimum || self.is_offline(new))
        };
        let nodes = Vec::from_iter(partition.replicas.iter().filter(is_needed).map(|it| it.node));
        nodes.iter().for_each(|&node| partition.return_to_former(node));
        !nodes.is_empty()
    }
}

impl Partition {
    /// What stands in the way of a rebuild, wherever that would go.
    pub(crate) fn require_rebuildable(&self, old: &Replica) -> Result<(), Rejection> {
        require!(
            self.leader.is_some(),
            LEADER_NOT_AVAILABLE,
            "it has no leader to copy from, and the dead directory may hold its only good copy"
        );
        require!(
            old.replaces().is_none(),
            INVALID_REPLICA_ASSIGNMENT,
            "it is the new copy of another broker's rebuild"
        );
        let stays = self.target().contains(&old.node) || self.is_replacing(old.node);
        require!(stays, INVALID_REPLICA_ASSIGNMENT, "it is being moved off this broker");
        Ok(())
    }

    fn rebuild_beside(&mut self, old: Replica, dir: DirId, into: DirId) {
        let Replica { node, moved_by, filling, doubted, .. } = old;
        let claim = match self.last_members.contains(&node) {
            true => Some(Claim::LastMember),
            false => self.is_member(node).then_some(Claim::Eligible { doubted }),
        };
        self.eligible.retain(|&it| it != node);
        self.last_members.retain(|&it| it != node);
        let old = OldCopy::Here(FormerCopy { dir, moved_by, filling, claim });
        self.put_replica(Replica {
            rebuild: Some(Rebuild { into, old }),
            ..Replica::to_fill(node)
        });
    }

    fn rebuild_elsewhere(
        &mut self,
        from: NodeId,
        to: NodeId,
        into: DirId,
    ) -> Result<(), Rejection> {
        require!(
            !self.is_reassigned_by_operator(),
            INVALID_REPLICA_ASSIGNMENT,
            "an operator is changing its brokers"
        );
        require!(
            self.replica(to).is_none(),
            INVALID_REPLICA_ASSIGNMENT,
            "broker {to} has a replica of it"
        );
        self.reassign(
            self.target().into_iter().map(|it| if it == from { to } else { it }).collect(),
        );
        let rebuild = Some(Rebuild { into, old: OldCopy::On(from) });
        self.put_replica(Replica { rebuild, ..Replica::to_fill(to) });
        Ok(())
    }

    /// Makes a broker's former copy its replica again, if it has one.
    pub(super) fn return_to_former(&mut self, node: NodeId) {
        let Some(former) = self.replica(node).and_then(Replica::former) else { return };
        let FormerCopy { dir, moved_by, filling, claim } = former;
        let doubted = claim == Some(Claim::Eligible { doubted: true });
        self.put_replica(Replica {
            dir: Some(dir),
            moved_by,
            filling,
            doubted,
            ..Replica::on(node)
        });
        match claim {
            Some(Claim::Eligible { .. }) => self.eligible.push(node),
            Some(Claim::LastMember) => self.last_members.push(node),
            None => {}
        }
    }

    /// The partition as its elections must see it, if that differs: with each former copy that
    /// still has a right to lead in the place of its new one.
    pub(super) fn with_claims(&self) -> Option<Partition> {
        let claims = |it: &&Replica| it.former().is_some_and(|former| former.claim.is_some());
        self.replicas.iter().filter(claims).fold(None, |seen, new| {
            let mut seen = seen.unwrap_or_else(|| self.clone());
            seen.return_to_former(new.node);
            Some(seen)
        })
    }

    /// Gives the old copy up, on the word of the new one that it lacks nothing.
    pub(super) fn finish_rebuild(
        &mut self,
        node: NodeId,
        minimum: usize,
    ) -> Result<Epoch, Rejection> {
        let is_trusted = self.trusted().any(|it| it == node);
        require!(is_trusted, INVALID_UPDATE_VERSION, "the replica is not in sync");
        require!(
            self.may_end_rebuild(node, minimum),
            INVALID_UPDATE_VERSION,
            "it is not being rebuilt, or too few replicas would be left in sync"
        );
        let rebuild = self.replica_mut(node).and_then(|it| it.rebuild.take());
        let Some(OldCopy::On(old)) = rebuild.map(|it| it.old) else { return Ok(Epoch::Keep) };
        self.drop_one_of(node, old, node);
        Ok(Epoch::Raise)
    }

    /// Ends one rebuild's part of the reassignment: of its two brokers, one stays in the place of
    /// the other. Other rebuilds, and what an operator has asked for, go on.
    fn drop_one_of(&mut self, new: NodeId, old: NodeId, stays: NodeId) {
        let Some(mut pending) = self.reassignment.take() else { return };
        let goes = if stays == new { old } else { new };
        let Reassignment { original, target } = &mut pending;
        original
            .iter_mut()
            .chain(&mut *target)
            .filter(|it| **it == goes)
            .for_each(|it| *it = stays);
        let target = target.clone();
        self.keep_only(&Vec::from_iter(self.nodes().filter(|&node| node != goes)));
        self.reassignment = Some(pending);
        self.reassign(target);
    }

    /// Leaves to a new reassignment the rebuilds that it does not agree with.
    pub(super) fn drop_overruled_rebuilds(&mut self) {
        let target = self.target();
        for replica in &mut self.replicas {
            let agrees = |old| target.contains(&replica.node) && !target.contains(&old);
            if replica.replaces().is_some_and(|old| !agrees(old)) {
                replica.rebuild = None;
            }
        }
    }

    fn put_replica(&mut self, replica: Replica) {
        self.replica_mut(replica.node).into_iter().for_each(|it| *it = replica);
    }
}
