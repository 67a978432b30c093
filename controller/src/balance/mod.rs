//! Plans that move replicas between brokers: emptying one broker, and evening out all of them.
//!
//! Invariant: a plan is a function of the image alone. It keeps each partition's number of
//! replicas, and adds one only on a broker that is running, has room and is not draining.

mod layout;
mod rebuild;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use larch_protocol::{NodeId, PartitionId};

use self::layout::Layout;
pub use self::rebuild::{Findings, REBUILDS_AT_ONCE, RebuildPlan};
use crate::error::{rejection, require};
use crate::{Image, Reassign, Rejection};

/// A change to one partition's brokers, or only to their order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlannedMove {
    /// The partition.
    pub id: PartitionId,
    /// Its topic's name.
    pub topic: String,
    /// The brokers that it has, or is being moved to.
    pub from: Vec<NodeId>,
    /// Those that it is to have, the preferred leader first.
    pub to: Vec<NodeId>,
}

impl From<&[PlannedMove]> for Reassign {
    fn from(plan: &[PlannedMove]) -> Reassign {
        let target = |it: &PlannedMove| it.to.iter().map(|node| node.to_wire()).collect();
        Reassign { partitions: plan.iter().map(|it| (it.id, Some(target(it)))).collect() }
    }
}

impl Image {
    /// The moves that leave a broker without a replica, once those under way have ended too.
    pub fn plan_drain(&self, node: NodeId) -> Result<Vec<PlannedMove>, Rejection> {
        self.registered(node)?;
        let mut layout = Layout::of(self);
        for at in layout.held_by(node).collect::<Vec<_>>() {
            let led = layout.nodes(at)[0] == node;
            let heir = layout.best_heir(at, node).ok_or_else(|| {
                rejection!(
                    INVALID_REPLICATION_FACTOR,
                    "too few brokers would remain: no other that is running, has room and is not \
                     draining can take broker {node}'s replica of {}; add a broker, or give the \
                     partition fewer replicas",
                    layout.name(at)
                )
            })?;
            layout.replace(at, node, heir);
            let idlest = layout.nodes(at).iter().copied().filter(|&it| led && layout.is_open(it));
            if let Some(leader) =
                idlest.min_by_key(|&it| layout.leads(it) - usize::from(it == heir))
            {
                layout.prefer(at, leader);
            }
        }
        Ok(layout.into_plan())
    }

    /// Refuses unless every partition on a broker has a leader to copy it from.
    pub fn require_copies_beside(&self, node: NodeId) -> Result<(), Rejection> {
        for topic in self.topics() {
            for (id, partition) in topic.partitions_with_ids() {
                let Some(own) = partition.replica(node).filter(|_| partition.leader.is_none())
                else {
                    continue;
                };
                let name = format!("{}:{}", topic.name, id.index);
                let mut others = partition.replicas.iter().filter(|it| it.node != node);
                require!(
                    own.wiped
                        || !(partition.is_member(node) || partition.last_members.contains(&node))
                        || others.any(|it| partition.is_member(it.node) && !it.doubted),
                    INVALID_REQUEST,
                    "broker {node} has the only good copy of {name}, and it is offline; bring it \
                     back, or give its records up by an unclean election or by deleting the topic"
                );
                return Err(rejection!(
                    INVALID_REQUEST,
                    "{name} has no leader, so broker {node}'s replica cannot be made again elsewhere"
                ));
            }
        }
        Ok(())
    }

    /// Few moves that empty draining brokers, put each partition in as many racks as it can be,
    /// and then even out replicas and preferred leaders. Partitions that are moving or have no
    /// leader, and replicas on brokers that are out of service, stay as they are.
    pub fn plan_rebalance(&self) -> Vec<PlannedMove> {
        let mut layout = Layout::of(self);
        for at in layout.settled().collect::<Vec<_>>() {
            while let Some((from, to)) = layout.most_pressing_move(at) {
                layout.replace(at, from, to);
            }
        }
        layout.even_out(Layout::holds, Layout::shift_replica);
        layout.even_out(Layout::leads, Layout::shift_leadership);
        layout.into_plan()
    }
}

impl Layout<'_> {
    /// The broker to take over a replica: in the partition's emptiest rack, then with the fewest.
    fn best_heir(&self, at: usize, from: NodeId) -> Option<NodeId> {
        self.best_among(self.open().filter(|node| !self.nodes(at).contains(node)), at, from)
    }

    fn best_among(
        &self,
        able: impl Iterator<Item = NodeId>,
        at: usize,
        from: NodeId,
    ) -> Option<NodeId> {
        able.min_by_key(|&to| (self.rack_mates(at, from, to), self.holds(to)))
    }

    /// A move off a draining broker, or out of a rack that has more than its share.
    fn most_pressing_move(&self, at: usize) -> Option<(NodeId, NodeId)> {
        let pressing = self.nodes(at).iter().filter_map(|&from| {
            let mates = self.rack_mates(at, from, from);
            let draining = self.is_draining(from);
            let may_gain = draining || mates > 0 && self.is_open(from);
            let to = may_gain.then(|| self.best_heir(at, from))??;
            (draining || self.rack_mates(at, from, to) < mates).then_some((draining, from, to))
        });
        let worst = pressing.max_by_key(|&(draining, from, _)| (draining, self.holds(from)));
        worst.map(|(_, from, to)| (from, to))
    }

    /// Shifts load from the busiest broker to the idlest that can take it, until no shift would
    /// narrow a gap.
    fn even_out(
        &mut self,
        load: fn(&Self, NodeId) -> usize,
        shift: fn(&mut Self, NodeId, NodeId) -> bool,
    ) {
        let mut brokers: Vec<_> = self.open().collect();
        let (mut stuck, mut shifted) = (BTreeSet::new(), false);
        loop {
            brokers.sort_by_cached_key(|&node| (load(self, node), node));
            let this = &*self;
            let mut gaps = brokers.iter().rev().flat_map(|&from| {
                let idler = move |to: &&NodeId| load(this, **to) + 1 < load(this, from);
                brokers.iter().take_while(idler).map(move |&to| (from, to))
            });
            match gaps.find(|pair| !stuck.contains(pair)) {
                Some((from, to)) if shift(self, from, to) => shifted = true,
                Some(pair) => _ = stuck.insert(pair),
                // A later shift may have opened a way that was closed.
                None if shifted => (stuck, shifted) = (BTreeSet::new(), false),
                None => return,
            }
        }
    }

    fn shift_replica(&mut self, from: NodeId, to: NodeId) -> bool {
        let fits = |&at: &usize| {
            self.is_settled(at)
                && !self.nodes(at).contains(&to)
                && self.rack_mates(at, from, to) <= self.rack_mates(at, from, from)
        };
        let found = self.held_by(from).find(fits);
        found.inspect(|&at| self.replace(at, from, to)).is_some()
    }

    /// Where the two share no partition, the brokers between them each pass a leadership on.
    fn shift_leadership(&mut self, from: NodeId, to: NodeId) -> bool {
        let (mut reached, mut queue) = (BTreeMap::new(), VecDeque::from([from]));
        'search: while let Some(giver) = queue.pop_front() {
            for at in self.held_by(giver) {
                if self.nodes(at)[0] != giver || !self.is_settled(at) {
                    continue;
                }
                for &taker in self.nodes(at) {
                    if taker != from && self.is_open(taker) && !reached.contains_key(&taker) {
                        reached.insert(taker, (giver, at));
                        queue.push_back(taker);
                    }
                }
                if reached.contains_key(&to) {
                    break 'search;
                }
            }
        }
        let mut taker = to;
        while let Some(&(giver, at)) = reached.get(&taker) {
            self.prefer(at, taker);
            taker = giver;
        }
        taker == from
    }
}
