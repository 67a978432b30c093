//! Targets, and each member's steps towards its own.

use std::collections::BTreeMap;

use larch_protocol::PartitionId;

use super::assignors::Subscriber;
use crate::groups::record::{Assignor, Consumer, ConsumerHead, Head, Id, Member, Partitions};
use crate::groups::store::Group;
use crate::groups::turn::{Duty, Turn};

impl Consumer {
    /// Whether it has given up all that it must, and its target has more for it.
    pub fn awaits_partitions(&self) -> bool {
        self.revoking.is_empty() && self.assigned.len() < self.target.len()
    }

    pub fn has_reached(&self, assignment_epoch: i32) -> bool {
        self.epoch == assignment_epoch && self.revoking.is_empty() && !self.awaits_partitions()
    }
}

impl Group {
    /// The assignor that most of its members ask for.
    pub fn assignor(&self) -> Assignor {
        let votes = |it| self.consumers.values().filter(|m| m.assignor == Some(it)).count();
        match votes(Assignor::Range) > votes(Assignor::Uniform) {
            true => Assignor::Range,
            false => Assignor::Uniform,
        }
    }
}

impl Turn<'_> {
    /// Works out new targets if the group has changed since the last.
    pub(super) fn update_targets(&mut self) {
        if self.group().consumer_head().is_none_or(|head| head.assignment_epoch == head.epoch) {
            return;
        }
        let (head, subscriptions) = (self.consumer_head(), self.subscriptions());
        let group = self.group();
        let subscribers = group.consumers.iter().zip(subscriptions).map(|((id, it), topics)| {
            let name = it.identity.instance.as_deref().unwrap_or(id);
            Subscriber { name, topics, had: &it.target }
        });
        let targets = group.assignor().assign(&head.topics, &subscribers.collect::<Vec<_>>());
        let moved = group.consumers.iter().zip(targets).filter(|((_, it), new)| it.target != *new);
        let moved = moved.map(|((id, it), target)| (id.clone(), Consumer { target, ..it.clone() }));
        for (id, member) in moved.collect::<Vec<_>>() {
            self.put_member(&id, Member::Consumer(member));
        }
        self.put_head(Head::Consumer(ConsumerHead { assignment_epoch: head.epoch, ..head }));
    }

    /// Takes a member as far as it can go. `owned` is what it says that it owns, if it says.
    pub(super) fn reconcile(&mut self, id: &Id, owned: Option<&Partitions>) {
        let group = self.group();
        let epoch = group.consumer_head().map_or(0, |head| head.assignment_epoch);
        let may_own = |partition: &PartitionId| owned.is_none_or(|owned| owned.contains(partition));
        let member = &group.consumers[id];
        if member.has_reached(epoch) || member.revoking.keys().any(may_own) {
            return;
        }
        let mut next = member.clone();
        let (kept, taken): (BTreeMap<_, _>, _) =
            member.assigned.iter().partition(|(it, _)| member.target.contains(it));
        next.assigned = kept;
        next.revoking.clear();
        if taken.keys().any(may_own) {
            next.revoking = taken;
        } else {
            let is_free = |it| !group.is_owned(it) || member.revoking.contains_key(it);
            next.assigned
                .extend(member.target.iter().filter(|it| is_free(it)).map(|&it| (it, epoch)));
            if next.epoch != epoch {
                (next.previous_epoch, next.epoch) = (next.epoch, epoch);
            }
        }
        self.excuse(id, Duty::Revoke);
        if !next.revoking.is_empty() {
            self.demand(id, Duty::Revoke);
        }
        self.put_member(id, Member::Consumer(next));
    }
}
