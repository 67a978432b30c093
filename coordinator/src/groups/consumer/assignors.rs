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

#[cfg(test)]
mod tests {
    use super::*;

    fn topic(number: u8) -> TopicId {
        TopicId([number; 16])
    }

    fn assign(
        assignor: Assignor,
        sizes: &[u32],
        wishes: &[Vec<u8>],
        had: &[Partitions],
    ) -> Vec<Partitions> {
        let (topics, nothing) = ((0..).map(topic).zip(sizes.to_vec()).collect(), Partitions::new());
        let members = wishes.iter().enumerate().map(|(at, wish)| Subscriber {
            name: "",
            topics: wish.iter().copied().map(topic).collect(),
            had: had.get(at).unwrap_or(&nothing),
        });
        assignor.assign(&topics, &members.collect::<Vec<_>>())
    }

    #[test]
    fn uniform_moves_only_what_a_new_member_gets_or_an_old_one_leaves() {
        let (sizes, mut had) = ([7, 1, 23, 12], Vec::new());
        for count in (1..=50).chain((1..50).rev()) {
            let got = assign(Assignor::Uniform, &sizes, &vec![vec![0, 1, 2, 3]; count], &had);
            let loads = || got.iter().map(Partitions::len);
            assert_eq!(loads().sum::<usize>(), 43);
            assert!(loads().max().unwrap() - loads().min().unwrap() <= 1, "{count} members");
            let grew = count > had.len();
            let is_sticky = |(old, new): (&Partitions, &Partitions)| match grew {
                true => new.is_subset(old),
                false => new.is_superset(old),
            };
            assert!(had.iter().zip(&got).all(is_sticky), "{count} members");
            had = got;
        }
    }

    #[test]
    fn uniform_leaves_no_member_with_two_more_than_one_that_could_relieve_it() {
        let (mut random, mut had) = (fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..300 {
            let sizes: Vec<_> = (0..4).map(|_| random.u32(1..12)).collect();
            let wishes: Vec<Vec<u8>> =
                (0..random.u8(1..8)).map(|_| (0..4).filter(|_| random.bool()).collect()).collect();
            had = assign(Assignor::Uniform, &sizes, &wishes, &had);
            for (number, &size) in (0..).zip(&sizes) {
                let takers = || had.iter().zip(&wishes).filter(|it| it.1.contains(&number));
                let least = takers().map(|(it, _)| it.len()).min();
                for id in (0..size).map(|index| partition(topic(number), index)) {
                    let holders: Vec<_> = had.iter().filter(|it| it.contains(&id)).collect();
                    assert_eq!(holders.len(), usize::from(least.is_some()));
                    assert!(holders.iter().all(|it| takers().any(|taker| taker.0 == *it)));
                    assert!(holders.iter().all(|it| Some(it.len() - 1) <= least));
                }
            }
        }
    }

    #[test]
    fn range_splits_topics_of_one_size_alike() {
        let got = assign(Assignor::Range, &[5, 5], &vec![vec![0, 1]; 3], &[]);
        let indexes = |it: &Partitions| it.iter().map(|id| id.index.0).collect::<Vec<_>>();
        let expected = [vec![0, 1, 0, 1], vec![2, 3, 2, 3], vec![4, 4]];
        assert_eq!(got.iter().map(indexes).collect::<Vec<_>>(), expected);
    }
}
