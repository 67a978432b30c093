//! What the log says of each group.
//!
//! Invariant: the store depends only on the last record under each key, and not on their order,
//! since compaction keeps no more than that.

use std::collections::{BTreeMap, BTreeSet};

use larch_protocol::{PartitionId, ProducerId};
use serde::Serialize;

use super::record::*;

/// Groups, their members and their offsets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Store {
    groups: BTreeMap<Id, Group>,
    /// How many offsets of each group wait for each producer.
    waiting: BTreeMap<(ProducerId, Id), usize>,
    offset_count: usize,
    bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Group {
    pub head: Option<Head>,
    /// Between changes, only the kind that its head names has any.
    pub classics: BTreeMap<Id, ClassicMember>,
    pub consumers: BTreeMap<Id, Consumer>,
    pub offsets: BTreeMap<Place, Committed>,
    pub pending: BTreeMap<(Place, ProducerId), Pending>,
    /// Static members, after their instances.
    instances: BTreeSet<(Id, Id)>,
    /// How many consumers own each partition. Only a classic leader's mistake makes that two.
    owners: BTreeMap<PartitionId, u32>,
}

/// Stands for a group that does not exist.
static NOTHING: Group = Group {
    head: None,
    classics: BTreeMap::new(),
    consumers: BTreeMap::new(),
    offsets: BTreeMap::new(),
    pending: BTreeMap::new(),
    instances: BTreeSet::new(),
    owners: BTreeMap::new(),
};

impl Store {
    /// Takes in a record, whether it is new or replayed.
    pub fn apply(&mut self, Record { group: id, change }: Record) {
        let group = self.groups.entry(id.clone()).or_default();
        let (added, removed) = match change {
            Change::Head(head) => {
                (weigh(&id, &(), &head), weigh(&id, &(), &std::mem::replace(&mut group.head, head)))
            }
            Change::Member(key, member) => {
                let (added, old) = (weigh(&id, &key, &member), group.take_member(&key));
                member.into_iter().for_each(|member| group.put_member(&key, member));
                (added, weigh(&id, &key, &old))
            }
            Change::Offset(key, committed) => {
                let added = weigh(&id, &key, &committed);
                self.offset_count += usize::from(committed.is_some());
                let old = put(&mut group.offsets, key.clone(), committed);
                self.offset_count -= usize::from(old.is_some());
                (added, weigh(&id, &key, &old))
            }
            Change::Pending(place, producer, pending) => {
                let (key, owner) = ((place, producer), (producer, id.clone()));
                let (added, is_new) = (weigh(&id, &key, &pending), pending.is_some());
                let old = put(&mut group.pending, key.clone(), pending);
                let count = self.waiting.get(&owner).unwrap_or(&0) + usize::from(is_new)
                    - usize::from(old.is_some());
                put(&mut self.waiting, owner, Some(count).filter(|&it| it > 0));
                (added, weigh(&id, &key, &old))
            }
        };
        self.bytes = self.bytes + added - removed;
        if !group.exists() {
            self.groups.remove(&id);
        }
    }

    /// How many groups it holds.
    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// How many offsets they have.
    pub fn offset_count(&self) -> usize {
        self.offset_count
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn group(&self, id: &str) -> &Group {
        self.groups.get(id).unwrap_or(&NOTHING)
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = (&Id, &Group)> {
        self.groups.iter()
    }

    pub(super) fn groups_waiting_for(&self, producer: ProducerId) -> impl Iterator<Item = &Id> {
        let from = self.waiting.range((producer, Id::default())..);
        from.map_while(move |((owner, id), _)| (*owner == producer).then_some(id))
    }
}

/// Sets or removes a value, and gives the old one.
fn put<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    }
}

/// What one entry counts for in [`Store::bytes`].
pub(super) fn weigh(group: &str, key: &impl Serialize, value: &Option<impl Serialize>) -> usize {
    value.as_ref().map_or(0, |value| group.len() + weight(key) + weight(value))
}

impl Group {
    pub fn exists(&self) -> bool {
        self.head.is_some()
            || !self.is_empty()
            || !self.offsets.is_empty()
            || !self.pending.is_empty()
    }

    pub fn member_count(&self) -> usize {
        self.classics.len() + self.consumers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.member_count() == 0
    }

    pub fn classic_head(&self) -> Option<&ClassicHead> {
        match &self.head {
            Some(Head::Classic(head)) => Some(head),
            _ => None,
        }
    }

    pub fn consumer_head(&self) -> Option<&ConsumerHead> {
        match &self.head {
            Some(Head::Consumer(head)) => Some(head),
            _ => None,
        }
    }

    pub fn phase(&self) -> Phase {
        self.classic_head().map_or(Phase::Empty, |head| head.phase)
    }

    /// Its generation or its epoch. One goes on from the other when the protocol changes.
    pub fn epoch(&self) -> i32 {
        match &self.head {
            Some(Head::Classic(head)) => head.generation,
            Some(Head::Consumer(head)) => head.epoch,
            None => 0,
        }
    }

    /// A member's id as it is kept, and what it says of itself.
    pub fn member(&self, id: &str) -> Option<(&Id, &Identity)> {
        let classic = self.classics.get_key_value(id).map(|(id, it)| (id, &it.identity));
        classic.or_else(|| self.consumers.get_key_value(id).map(|(id, it)| (id, &it.identity)))
    }

    /// What a member joined with, if it speaks the classic protocol.
    pub fn offer(&self, id: &str) -> Option<&Offer> {
        self.classics.get(id).map(|it| &it.offer).or_else(|| self.consumers.get(id)?.offer.as_ref())
    }

    pub fn offers(&self) -> impl Iterator<Item = &Offer> {
        let classics = self.classics.values().map(|it| &it.offer);
        classics.chain(self.consumers.values().filter_map(|it| it.offer.as_ref()))
    }

    /// The member that holds an instance id.
    pub fn instance(&self, instance: &str) -> Option<&Id> {
        let (found, member) = self.instances.range((Id::from(instance), Id::default())..).next()?;
        (**found == *instance).then_some(member)
    }

    pub fn is_owned(&self, partition: &PartitionId) -> bool {
        self.owners.contains_key(partition)
    }

    fn put_member(&mut self, id: &Id, member: Member) {
        match member {
            Member::Classic(member) => drop(self.classics.insert(id.clone(), member)),
            Member::Consumer(member) => {
                member.owned().for_each(|&it| *self.owners.entry(it).or_default() += 1);
                self.consumers.insert(id.clone(), member);
            }
        }
        self.instances.extend(self.instance_entry(id));
    }

    fn take_member(&mut self, id: &Id) -> Option<Member> {
        if let Some(entry) = self.instance_entry(id) {
            self.instances.remove(&entry);
        }
        let Some(member) = self.consumers.remove(id) else {
            return self.classics.remove(id).map(Member::Classic);
        };
        for partition in member.owned() {
            if let Some(count @ 2..) = self.owners.remove(partition) {
                self.owners.insert(*partition, count - 1);
            }
        }
        Some(Member::Consumer(member))
    }

    fn instance_entry(&self, id: &Id) -> Option<(Id, Id)> {
        Some((self.member(id)?.1.instance.clone()?, id.clone()))
    }
}

impl Consumer {
    pub fn owned(&self) -> impl Iterator<Item = &PartitionId> {
        self.assigned.keys().chain(self.revoking.keys())
    }
}
