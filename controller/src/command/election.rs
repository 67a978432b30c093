//! Who leads a partition, and who stays in its sets.
//!
//! Invariants:
//! - A leader is in the in-sync set, and neither offline nor doubted. Every change of leader, to
//!   or from none too, raises the leader epoch.
//! - Whoever leaves the in-sync set stays eligible until a leader has its minimum, since only
//!   then can the high watermark move on without it.
//! - When no member is sure to hold every committed record, the partition waits.

use larch_protocol::{NodeId, PartitionId, TopicId};

use crate::error::rejection;
use crate::{Claim, Image, Partition, Rejection, Replica};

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

fn add(set: &mut Vec<NodeId>, node: NodeId) {
    if !set.contains(&node) {
        set.push(node);
    }
}

impl Partition {
    /// A new partition, which its first replica leads.
    pub(super) fn on(nodes: &[NodeId]) -> Partition {
        Partition {
            replicas: nodes.iter().copied().map(Replica::on).collect(),
            isr: nodes.to_vec(),
            eligible: Vec::new(),
            last_members: Vec::new(),
            leader: nodes.first().copied(),
            leader_epoch: Default::default(),
            partition_epoch: 0,
            reassignment: None,
        }
    }

    /// Moves members from the in-sync set to the eligible one.
    pub(super) fn shrink_isr(&mut self, leaves: impl Fn(NodeId) -> bool) {
        self.eligible.extend(self.isr.extract_if(.., |&mut node| leaves(node)));
    }

    /// Takes a replica into the in-sync set, as one that holds every committed record.
    pub(super) fn trust(&mut self, node: NodeId) {
        let Some(replica) = self.replica_mut(node) else { return };
        (replica.doubted, replica.filling) = (false, false);
        replica.end_claim(|_| true);
        self.eligible.retain(|&it| it != node);
        self.last_members.retain(|&it| it != node);
        add(&mut self.isr, node);
    }

    /// Takes a replica that may have lost any of its records out of both sets.
    pub(super) fn expel(&mut self, node: NodeId) {
        if self.is_member(node) {
            self.isr.retain(|&it| it != node);
            self.eligible.retain(|&it| it != node);
            add(&mut self.last_members, node);
        }
    }

    /// Makes a replica the leader and the only member, whatever it holds. A wiped one starts empty.
    pub(super) fn start_over_from(&mut self, node: NodeId) {
        if let Some(replica) = self.replica_mut(node).filter(|it| it.wiped) {
            *replica = Replica::on(node);
        }
        self.isr.clear();
        self.forget_the_absent();
        self.crown(node);
    }

    /// The high watermark may move on without those that are not in sync.
    fn forget_the_absent(&mut self) {
        (self.eligible, self.last_members) = Default::default();
        self.replicas.iter_mut().for_each(|replica| replica.end_claim(|_| true));
    }

    /// Empties the eligible set.
    pub(super) fn forget_the_eligible(&mut self) {
        self.eligible.clear();
        let is_eligible = |claim: &mut Claim| *claim != Claim::LastMember;
        self.replicas.iter_mut().for_each(|replica| replica.end_claim(is_eligible));
    }

    pub(super) fn crown(&mut self, node: NodeId) {
        self.trust(node);
        self.leader = Some(node);
    }

    /// The replica with the best log, or the first of them.
    pub(super) fn best_log<'a>(
        of: impl DoubleEndedIterator<Item = &'a Replica>,
    ) -> Option<&'a Replica> {
        of.rev().max_by_key(|replica| replica.report)
    }
}

impl Image {
    /// Stores an edited partition, with the leader and the sets that it can now have.
    pub(super) fn settle(&mut self, id: PartitionId, mut partition: Partition, mut epoch: Epoch) {
        let Some((topic, before)) = self.topic(id.topic).zip(self.partition(id)) else { return };
        let offline = partition.replicas.iter().filter(|it| self.is_offline(it));
        let offline: Vec<_> = offline.map(|replica| replica.node).collect();
        partition.shrink_isr(|node| offline.contains(&node));
        let minimum = topic.min_in_sync(&partition);
        if self.recall_former_copies(&mut partition, minimum) {
            epoch = Epoch::Raise;
        }
        if epoch == Epoch::Raise {
            partition.replicas.iter_mut().for_each(|replica| replica.report = None);
        }
        self.elect(&mut partition);
        if partition.finish_reassignment(topic) {
            epoch = Epoch::Raise;
            self.elect(&mut partition);
        }

        if partition.leader.is_some() {
            for replica in partition.replicas.iter_mut().filter(|replica| replica.wiped) {
                *replica = Replica { rebuild: replica.rebuild, ..Replica::to_fill(replica.node) };
                partition.last_members.retain(|&node| node != replica.node);
            }
            if partition.trusted().count() >= topic.min_in_sync(&partition) {
                partition.forget_the_absent();
            }
        }
        let raise = partition.leader != before.leader || epoch == Epoch::Raise;
        partition.leader_epoch.0 = partition.leader_epoch.0.saturating_add(u32::from(raise));
        let Partition { replicas, isr, eligible, .. } = &mut partition;
        for replica in replicas {
            replica.doubted &= isr.contains(&replica.node) || eligible.contains(&replica.node);
            replica.report = replica.report.filter(|_| !raise);
        }
        self.put_partition(id, partition);
    }

    fn elect(&self, partition: &mut Partition) {
        match self.trusted_leader(partition).or_else(|| self.likeliest_leader(partition, false)) {
            Some(node) => partition.crown(node),
            None => partition.leader = None,
        }
    }

    /// A leader that is sure to hold every committed record. The present one stays, unless its
    /// directory is full and another's is not.
    fn trusted_leader(&self, partition: &Partition) -> Option<NodeId> {
        let in_sync = || {
            let present = partition.trusted().filter(|&node| partition.leader == Some(node));
            present.chain(partition.trusted())
        };
        let has_room = |&node: &NodeId| partition.replica(node).is_some_and(|it| !self.is_full(it));
        let eligible = || {
            let able = |it: &&Replica| !it.doubted && !self.is_offline(it);
            let mut able = partition.replicas.iter().filter(able).map(|replica| replica.node);
            able.find(|node| partition.eligible.contains(node))
        };
        in_sync().find(has_room).or_else(|| in_sync().next()).or_else(eligible)
    }

    /// The best log among the members, or among the last ones if none is left, once all of them
    /// have reported. Once a member has `waited_enough`, those that are away are not waited for. Last
    /// members always are: nothing bounds what one of them may have lost.
    pub(super) fn likeliest_leader(
        &self,
        partition: &Partition,
        waited_enough: bool,
    ) -> Option<NodeId> {
        let with_claims = partition.with_claims();
        let partition = with_claims.as_ref().unwrap_or(partition);
        let has_members = !(partition.isr.is_empty() && partition.eligible.is_empty());
        let candidates = partition.replicas.iter().filter(|it| match has_members {
            true => partition.is_member(it.node),
            false => partition.last_members.contains(&it.node) && !it.wiped,
        });
        let sole = candidates.clone().count() == 1;
        let heard = |it: &&Replica| !self.is_offline(it) && (sole || it.report.is_some());
        let complete = (has_members && waited_enough) || candidates.clone().all(|it| heard(&it));
        Partition::best_log(candidates.filter(heard)).filter(|_| complete).map(|it| it.node)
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

    /// Edits and settles one partition. A rejected edit changes nothing.
    pub(super) fn edit_partition(
        &mut self,
        id: PartitionId,
        edit: impl FnOnce(&Image, &mut Partition) -> Result<Epoch, Rejection>,
    ) -> Result<(), Rejection> {
        let (topic, index) = (super::TopicRef::Id(id.topic).find(self)?, id.index);
        let mut partition = topic.partition(index).cloned().ok_or_else(|| {
            let name = &topic.name;
            rejection!(UNKNOWN_TOPIC_OR_PARTITION, "topic {name} has no partition {index}")
        })?;
        let epoch = edit(self, &mut partition)?;
        self.settle(id, partition, epoch);
        Ok(())
    }
}
