//! Which brokers get the replicas of new partitions. Limits are checked before anything is built.

use std::collections::BTreeMap;

use larch_protocol::NodeId;

use crate::error::{rejection, require};
use crate::{Fitness, Image, Rejection};

/// The most partitions that one topic may have.
pub const PARTITIONS_PER_TOPIC_MAX: usize = 10_000;
/// The most partitions that all topics together may have.
pub const PARTITIONS_PER_CLUSTER_MAX: usize = 200_000;

/// The brokers of each partition, the preferred leader first.
pub(super) type Assignment = Vec<Vec<NodeId>>;

/// Where a new topic's replicas go. The numbers are the request's, and are checked here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Spread over the registered brokers. The caller has put its defaults in place of `-1`.
    Counts {
        /// How many partitions.
        partitions: i32,
        /// How many replicas of each.
        replication_factor: i16,
    },
    /// Each partition's index, with its brokers.
    Assigned(Vec<(i32, Vec<i32>)>),
}

impl Placement {
    pub(super) fn resolve(self, image: &Image, most: usize) -> Result<Assignment, Rejection> {
        match self {
            Placement::Counts { partitions, replication_factor } => {
                let count = usize::try_from(partitions).unwrap_or(0);
                require_room(image, 0, count, most)?;
                spread(image, count, usize::try_from(replication_factor).unwrap_or(0))
            }
            Placement::Assigned(mut partitions) => {
                require_room(image, 0, partitions.len(), most)?;
                partitions.sort_by_key(|(index, _)| *index);
                require!(
                    partitions.iter().zip(0..).all(|((index, _), expected)| *index == expected),
                    INVALID_REPLICA_ASSIGNMENT,
                    "partitions must be numbered from 0, with no gap and none twice"
                );
                let replicas = partitions[0].1.len();
                partitions.iter().map(|(_, brokers)| checked(image, brokers, replicas)).collect()
            }
        }
    }
}

/// Checks that a topic may grow from one number of partitions to another, in a cluster that may
/// have `most`.
pub(super) fn require_room(
    image: &Image,
    from: usize,
    to: usize,
    most: usize,
) -> Result<(), Rejection> {
    require!(to > 0, INVALID_PARTITIONS, "a topic needs at least one partition");
    require!(
        to > from,
        INVALID_PARTITIONS,
        "the topic already has {from} partitions, and their number can only rise"
    );
    require!(
        to <= PARTITIONS_PER_TOPIC_MAX,
        INVALID_PARTITIONS,
        "a topic has at most {PARTITIONS_PER_TOPIC_MAX} partitions, not {to}"
    );
    let total = image.partition_count() + to - from;
    require!(
        total <= most,
        POLICY_VIOLATION,
        "the cluster may have {most} partitions (limits.partitions), and this would make {total}"
    );
    Ok(())
}

/// Deals partitions round the brokers that are not draining. It goes on from where the cluster's
/// partition count points, so that topics of one partition do not all land on the same broker.
pub(super) fn spread(
    image: &Image,
    count: usize,
    replicas: usize,
) -> Result<Assignment, Rejection> {
    let (ring, registered) = (ring(image), image.brokers().len());
    require!(replicas > 0, INVALID_REPLICATION_FACTOR, "the replication factor must be at least 1");
    require!(
        replicas <= registered,
        INVALID_REPLICATION_FACTOR,
        "the replication factor {replicas} is more than the number of registered brokers, \
         {registered}"
    );
    require!(
        replicas <= ring.len(),
        INVALID_REPLICATION_FACTOR,
        "the replication factor {replicas} is more than the number of brokers that are not \
         draining, {}",
        ring.len()
    );
    let leaders = ring.iter().take_while(|seat| seat.fitness == ring[0].fitness).count();
    let brokers = |n| deal(&ring, n % leaders, n / leaders, replicas);
    Ok((image.partition_count()..).take(count).map(brokers).collect())
}

/// A broker's place in the ring.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Seat {
    fitness: Fitness,
    /// How many of its rack come before it.
    rank: usize,
    /// Racks are numbered from 0.
    rack: usize,
    node: NodeId,
}

/// The first broker of every rack, then the second of every rack, and so on; the unfit come last.
fn ring(image: &Image) -> Vec<Seat> {
    let (mut racks, mut ranks, mut ring) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    for broker in image.brokers().filter(|broker| !broker.draining) {
        let (fitness, next) = (broker.fitness(), racks.len());
        let rack = *racks.entry(&broker.rack).or_insert(next);
        let rank = *ranks.entry((fitness, rack)).and_modify(|rank| *rank += 1).or_insert(0);
        ring.push(Seat { fitness, rank, rack, node: broker.id });
    }
    ring.sort();
    ring
}

/// One partition's brokers. Each follower is among the fittest that are left, and of those in a
/// rack with the fewest replicas so far. The choice among equals turns with each round, so one
/// broker's leaderships fall to different successors.
fn deal(ring: &[Seat], leader: usize, round: usize, replicas: usize) -> Vec<NodeId> {
    let mut left: Vec<_> = ring[leader + 1..].iter().chain(&ring[..leader]).collect();
    let (mut chosen, mut in_rack) = (vec![&ring[leader]], vec![0usize; ring.len()]);
    in_rack[ring[leader].rack] += 1;
    let mut successors = None;
    while chosen.len() < replicas {
        let cost = |seat: &Seat| (seat.fitness, in_rack[seat.rack]);
        let least = left.iter().map(|seat| cost(seat)).min();
        let best: Vec<_> = (0..left.len()).filter(|&at| Some(cost(left[at])) == least).collect();
        successors.get_or_insert(best.len());
        let seat = left.remove(best[round % best.len()]);
        in_rack[seat.rack] += 1;
        chosen.push(seat);
    }
    // Else a rack's only broker would succeed every leader of the other racks.
    if let Some(successors) = successors {
        chosen[1..].rotate_left(round / successors % (replicas - 1));
    }
    chosen.into_iter().map(|seat| seat.node).collect()
}

/// Checks one new partition of an explicit assignment.
pub(super) fn checked(
    image: &Image,
    brokers: &[i32],
    replicas: usize,
) -> Result<Vec<NodeId>, Rejection> {
    let nodes = registered(image, brokers)?;
    require!(
        nodes.len() == replicas,
        INVALID_REPLICA_ASSIGNMENT,
        "every partition needs the same number of replicas: {replicas}, not {}",
        nodes.len()
    );
    require_not_draining(image, &nodes)?;
    Ok(nodes)
}

/// Checks that a request names registered brokers for a partition: at least one, and none twice.
pub(super) fn registered(image: &Image, brokers: &[i32]) -> Result<Vec<NodeId>, Rejection> {
    require!(!brokers.is_empty(), INVALID_REPLICA_ASSIGNMENT, "a partition needs a replica");
    let mut nodes = Vec::new();
    for &id in brokers {
        let node = NodeId::from_wire(id).filter(|&node| image.broker(node).is_some());
        let node = node
            .ok_or_else(|| rejection!(INVALID_REPLICA_ASSIGNMENT, "no broker has the id {id}"))?;
        require!(
            !nodes.contains(&node),
            INVALID_REPLICA_ASSIGNMENT,
            "a partition cannot have two replicas on broker {id}"
        );
        nodes.push(node);
    }
    Ok(nodes)
}

pub(super) fn require_not_draining<'a>(
    image: &Image,
    nodes: impl IntoIterator<Item = &'a NodeId>,
) -> Result<(), Rejection> {
    for &node in nodes {
        require!(
            !image.registered(node)?.draining,
            INVALID_REPLICA_ASSIGNMENT,
            "broker {node} is draining, and takes no new replica until it is undrained"
        );
    }
    Ok(())
}
