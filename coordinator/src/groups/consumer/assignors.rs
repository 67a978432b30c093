//! The ways to share partitions out.
//!
//! Invariant: each partition of a subscribed topic goes to exactly one member that subscribes to it.

use std::collections::{BTreeMap, BTreeSet};

use larch_protocol::{PartitionId, PartitionIndex, TopicId};

use crate::groups::record::{Assignor, Partitions};

pub(super) struct Subscriber<'a> {
    /// Its instance id, which outlasts a restart, or else its member id.
    pub name: &'a str,
    pub topics: BTreeSet<TopicId>,
    /// Its last target.
    pub had: &'a Partitions,
}

impl Assignor {
    pub fn name(self) -> &'static str {
        match self {
            Assignor::Uniform => "uniform",
            Assignor::Range => "range",
        }
    }

    pub(super) fn named(name: &str) -> Option<Assignor> {
        [Assignor::Uniform, Assignor::Range].into_iter().find(|it| it.name() == name)
    }

    /// A target for each member. `topics` has each topic's number of partitions.
    pub(super) fn assign(
        self,
        topics: &BTreeMap<TopicId, u32>,
        members: &[Subscriber],
    ) -> Vec<Partitions> {
        match self {
            Assignor::Uniform => uniform(topics, members),
            Assignor::Range => range(topics, members),
        }
    }
}

fn partition(topic: TopicId, index: u32) -> PartitionId {
    PartitionId { topic, index: PartitionIndex(index) }
}

fn subscribers(members: &[Subscriber], topic: TopicId) -> Vec<usize> {
    (0..members.len()).filter(|&at| members[at].topics.contains(&topic)).collect()
}

/// Each member gets a run of each topic, so topics of one size are split alike and can be joined.
fn range(topics: &BTreeMap<TopicId, u32>, members: &[Subscriber]) -> Vec<Partitions> {
    let mut targets = vec![Partitions::new(); members.len()];
    for (&topic, &count) in topics {
        let (mut takers, mut indexes) = (subscribers(members, topic), 0..count);
        takers.sort_by_key(|&at| members[at].name);
        for (rank, &at) in takers.iter().enumerate() {
            let share = indexes.len().div_ceil(takers.len() - rank);
            targets[at].extend(indexes.by_ref().take(share).map(|index| partition(topic, index)));
        }
    }
    targets
}

/// What one member holds so far.
#[derive(Clone, Default)]
struct Hand {
    /// No list is empty.
    topics: BTreeMap<TopicId, Vec<u32>>,
    load: usize,
}

impl Hand {
    fn put(&mut self, topic: TopicId, index: u32) {
        self.topics.entry(topic).or_default().push(index);
        self.load += 1;
    }

    /// Takes what was put last, so what a member had before goes last of all.
    fn take(&mut self, topic: TopicId) -> Option<u32> {
        let mut indexes = self.topics.remove(&topic)?;
        let index = indexes.pop()?;
        self.topics.extend((!indexes.is_empty()).then_some((topic, indexes)));
        self.load -= 1;
        Some(index)
    }

    fn count(&self, topic: TopicId) -> isize {
        self.topics.get(&topic).map_or(0, |indexes| indexes.len() as isize)
    }
}

/// Members keep what they had, the rest goes to the least loaded, and then partitions move only
/// until nobody has two more than a member that could take one of them.
fn uniform(topics: &BTreeMap<TopicId, u32>, members: &[Subscriber]) -> Vec<Partitions> {
    let (mut hands, mut kept) = (vec![Hand::default(); members.len()], Partitions::new());
    for (member, hand) in members.iter().zip(&mut hands) {
        for &had in member.had.iter().filter(|it| member.topics.contains(&it.topic)) {
            if topics.get(&had.topic).is_some_and(|&count| had.index.0 < count) && kept.insert(had)
            {
                hand.put(had.topic, had.index.0);
            }
        }
    }

    // Topics with few takers go first, while those still have room.
    let mut open: Vec<_> =
        topics.iter().map(|(&it, &n)| (subscribers(members, it), it, n)).collect();
    open.sort_by_key(|(takers, ..)| takers.len());
    for (takers, topic, count) in open {
        let mut free = (0..count).filter(|&it| !kept.contains(&partition(topic, it))).peekable();
        if free.peek().is_none() {
            continue;
        }
        let mut by_load: BTreeSet<_> = takers.into_iter().map(|at| (hands[at].load, at)).collect();
        while let Some((index, (load, at))) = free.next().zip(by_load.pop_first()) {
            hands[at].put(topic, index);
            by_load.insert((load + 1, at));
        }
    }

    while level(&mut hands, members) {}
    let partitions = |(topic, indexes): (TopicId, Vec<u32>)| {
        indexes.into_iter().map(move |index| partition(topic, index))
    };
    hands.into_iter().map(|hand| hand.topics.into_iter().flat_map(partitions).collect()).collect()
}

/// Moves partitions from the most loaded to the least, and returns whether any moved. Each move
/// lowers the sum of the loads' squares, so this cannot go on for ever.
fn level(hands: &mut [Hand], members: &[Subscriber]) -> bool {
    let mut by_load: BTreeSet<_> = hands.iter().map(|hand| hand.load).zip(0..).collect();
    let mut moved = false;
    while let Some((most, giver)) = by_load.pop_last() {
        let mut lighter = by_load.iter().take_while(|&&(load, _)| load + 1 < most);
        let found = lighter.find_map(|&(load, taker): &(usize, usize)| {
            let wanted = hands[giver].topics.keys().filter(|it| members[taker].topics.contains(it));
            let topic =
                wanted.max_by_key(|&&it| hands[giver].count(it) - hands[taker].count(it))?;
            Some((load, taker, *topic))
        });
        if let Some((load, taker, topic)) = found
            && let Some(index) = hands[giver].take(topic)
        {
            hands[taker].put(topic, index);
            by_load.remove(&(load, taker));
            by_load.extend([(load + 1, taker), (most - 1, giver)]);
            moved = true;
        }
    }
    moved
}
