//! Where every replica will be once the pending reassignments have ended, as a plan edits it.
//!
//! Invariant: each broker's `held` and `leads` agree with the partitions' `nodes`.

use std::collections::{BTreeMap, BTreeSet};

use larch_protocol::{NodeId, PartitionId};

use super::PlannedMove;
use crate::{Broker, Fitness, Image, Partition};

/// A partition is named by its place in `slots`.
pub(super) struct Layout<'a> {
    hosts: BTreeMap<NodeId, Host<'a>>,
    slots: Vec<Slot<'a>>,
    places: BTreeMap<PartitionId, usize>,
}

struct Host<'a> {
    broker: &'a Broker,
    open: bool,
    held: BTreeSet<usize>,
    leads: usize,
}

struct Slot<'a> {
    id: PartitionId,
    topic: &'a str,
    partition: &'a Partition,
    nodes: Vec<NodeId>,
}

impl<'a> Layout<'a> {
    pub fn of(image: &'a Image) -> Layout<'a> {
        let mut slots = Vec::new();
        for topic in image.topics() {
            let slot = |(id, partition): (_, &'a Partition)| Slot {
                id,
                topic: &topic.name,
                partition,
                nodes: partition.target(),
            };
            slots.extend(topic.partitions_with_ids().map(slot));
        }
        // Plans take the first partitions that fit. Scattered, those are of every topic.
        let mut scattered: Vec<_> = (0u32..).zip(slots).collect();
        scattered.sort_by_key(|(n, _)| n.wrapping_mul(0x9E37_79B9));
        let slots: Vec<_> = scattered.into_iter().map(|(_, slot)| slot).collect();

        let host = |broker: &'a Broker| {
            let open = !broker.draining && broker.fitness() == Fitness::Fit;
            (broker.id, Host { broker, open, held: BTreeSet::new(), leads: 0 })
        };
        let places = slots.iter().map(|slot| slot.id).zip(0..).collect();
        let hosts = image.brokers().map(|it| host(it)).collect();
        let mut layout = Layout { hosts, slots, places };
        (0..layout.slots.len()).for_each(|at| layout.count(at, true));
        layout
    }

    /// What has changed, by topic and partition.
    pub fn into_plan(self) -> Vec<PlannedMove> {
        let planned = |Slot { id, topic, partition, nodes: to }| {
            let from = partition.target();
            (from != to).then(|| PlannedMove { id, topic: topic.to_owned(), from, to })
        };
        let mut plan: Vec<_> = self.slots.into_iter().filter_map(planned).collect();
        plan.sort_by(|a, b| (&a.topic, a.id.index).cmp(&(&b.topic, b.id.index)));
        plan
    }

    /// The brokers that may be given replicas and leaderships.
    pub fn open(&self) -> impl Iterator<Item = NodeId> {
        self.hosts.iter().filter(|(_, host)| host.open).map(|(&node, _)| node)
    }

    pub fn is_open(&self, node: NodeId) -> bool {
        self.hosts[&node].open
    }

    pub fn is_draining(&self, node: NodeId) -> bool {
        self.hosts[&node].broker.draining
    }

    pub fn held_by(&self, node: NodeId) -> impl Iterator<Item = usize> {
        self.hosts[&node].held.iter().copied()
    }

    pub fn holds(&self, node: NodeId) -> usize {
        self.hosts[&node].held.len()
    }

    /// Of how many partitions a broker is the preferred leader.
    pub fn leads(&self, node: NodeId) -> usize {
        self.hosts[&node].leads
    }

    pub fn settled(&self) -> impl Iterator<Item = usize> {
        (0..self.slots.len()).filter(|&at| self.is_settled(at))
    }

    /// Whether a partition has a leader and no reassignment.
    pub fn is_settled(&self, at: usize) -> bool {
        let partition = self.slots[at].partition;
        partition.leader.is_some() && partition.reassignment.is_none()
    }

    /// The place of one of the image's partitions.
    pub fn find(&self, id: PartitionId) -> usize {
        self.places[&id]
    }

    pub fn name(&self, at: usize) -> String {
        format!("{}:{}", self.slots[at].topic, self.slots[at].id.index)
    }

    pub fn nodes(&self, at: usize) -> &[NodeId] {
        &self.slots[at].nodes
    }

    /// How many of a partition's replicas, leaving out the one on `from`, are in the rack of `to`.
    pub fn rack_mates(&self, at: usize, from: NodeId, to: NodeId) -> usize {
        let rack = |node| &self.hosts[&node].broker.rack;
        self.nodes(at).iter().filter(|&&node| node != from && rack(node) == rack(to)).count()
    }

    pub fn replace(&mut self, at: usize, from: NodeId, to: NodeId) {
        self.edit(at, |nodes| nodes.iter_mut().filter(|it| **it == from).for_each(|it| *it = to));
    }

    /// Makes one of a partition's brokers its preferred leader.
    pub fn prefer(&mut self, at: usize, leader: NodeId) {
        self.edit(at, |nodes| nodes.sort_by_key(|&node| node != leader));
    }

    fn edit(&mut self, at: usize, edit: impl FnOnce(&mut Vec<NodeId>)) {
        self.count(at, false);
        edit(&mut self.slots[at].nodes);
        self.count(at, true);
    }

    /// Adds a partition to its brokers' loads, or takes it off them.
    fn count(&mut self, at: usize, held: bool) {
        for (place, node) in self.slots[at].nodes.iter().enumerate() {
            let host = self.hosts.get_mut(node).expect("a replica's broker is registered");
            if held {
                host.held.insert(at);
                host.leads += usize::from(place == 0);
            } else {
                host.held.remove(&at);
                host.leads -= usize::from(place == 0);
            }
        }
    }
}
