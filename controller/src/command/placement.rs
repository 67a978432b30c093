//! Which brokers get the replicas of new partitions. Limits are checked before anything is built.

use std::collections::BTreeMap;

use larch_protocol::NodeId;

use crate::error::{rejection, require};
use crate::{Image, Rejection};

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
    pub(super) fn resolve(self, image: &Image) -> Result<Assignment, Rejection> {
        match self {
            Placement::Counts { partitions, replication_factor } => {
                let count = usize::try_from(partitions).unwrap_or(0);
                require_room(image, 0, count)?;
                spread(image, count, usize::try_from(replication_factor).unwrap_or(0))
            }
            Placement::Assigned(mut partitions) => {
                require_room(image, 0, partitions.len())?;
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

/// Checks that a topic may grow from one number of partitions to another.
pub(super) fn require_room(image: &Image, from: usize, to: usize) -> Result<(), Rejection> {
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
        total <= PARTITIONS_PER_CLUSTER_MAX,
        POLICY_VIOLATION,
        "a cluster has at most {PARTITIONS_PER_CLUSTER_MAX} partitions, and this would make {total}"
    );
    Ok(())
}

/// Deals partitions round the brokers. It goes on from where the cluster's partition count
/// points, so that topics of one partition do not all land on the same broker. A fenced broker
/// gets a replica only when the others are too few.
pub(super) fn spread(
    image: &Image,
    count: usize,
    replicas: usize,
) -> Result<Assignment, Rejection> {
    let ring = alternating_racks(image);
    require!(replicas > 0, INVALID_REPLICATION_FACTOR, "the replication factor must be at least 1");
    require!(
        replicas <= ring.len(),
        INVALID_REPLICATION_FACTOR,
        "the replication factor {replicas} is more than the number of registered brokers, {}",
        ring.len()
    );
    let is_fenced = |node: &NodeId| image.broker(*node).is_some_and(|broker| broker.fenced);
    let (fenced, live): (Vec<_>, Vec<_>) = ring.into_iter().partition(is_fenced);
    let brokers = |first| from(&live, first).chain(from(&fenced, first)).take(replicas).collect();
    Ok((image.partition_count()..).take(count).map(brokers).collect())
}

/// Once round a ring.
fn from(ring: &[NodeId], first: usize) -> impl Iterator<Item = NodeId> {
    (first..first + ring.len()).map(|at| ring[at % ring.len()])
}

/// The first broker of every rack, then the second of every rack, and so on.
fn alternating_racks(image: &Image) -> Vec<NodeId> {
    let mut seen = BTreeMap::new();
    let mut ranked = Vec::new();
    for broker in image.brokers() {
        let rank = seen.entry(&broker.rack).or_insert(0usize);
        *rank += 1;
        ranked.push((*rank, &broker.rack, broker.id));
    }
    ranked.sort();
    ranked.into_iter().map(|(_, _, node)| node).collect()
}

/// Checks one partition of an explicit assignment.
pub(super) fn checked(
    image: &Image,
    brokers: &[i32],
    replicas: usize,
) -> Result<Vec<NodeId>, Rejection> {
    require!(!brokers.is_empty(), INVALID_REPLICA_ASSIGNMENT, "a partition needs a replica");
    require!(
        brokers.len() == replicas,
        INVALID_REPLICA_ASSIGNMENT,
        "every partition needs the same number of replicas: {replicas}, not {}",
        brokers.len()
    );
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
