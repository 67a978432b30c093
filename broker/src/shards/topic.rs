//! A coordinator's topic: making it, and who leads its partitions.

use std::sync::Arc;

use larch_controller::{CreateTopics, NewTopic, Placement, Rejection};
use larch_protocol::{ErrorCode, LeaderEpoch, NodeId, PartitionIndex, TopicId};

use crate::broker::Broker;
use crate::replica::{self, Replica};

/// It can never change, or groups and transactions would be looked for in the wrong partition.
pub const PARTITIONS: u32 = 16;

/// The open segment is never compacted, and a new coordinator reads all of it. The rest is pinned,
/// so that the cluster's defaults for topics cannot hold compaction back, or hurry it past a load.
const CONFIGS: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("segment.bytes", "8388608"),
    ("min.compaction.lag.ms", "0"),
    ("delete.retention.ms", "86400000"),
];

/// Makes the topic if there is none, and gives each shard's coordinator, where it has one.
pub async fn find(broker: &Broker, name: &str) -> Result<Vec<Option<NodeId>>, Rejection> {
    if broker.image().topic_named(name).is_none() {
        create(broker, name).await?;
    }
    let image = broker.image();
    let partitions = image.topic_named(name).into_iter().flat_map(|it| it.partitions_with_ids());
    let leaders = partitions.map(|(id, it)| broker.named_leader(id, it));
    Ok(leaders.collect())
}

/// It is refused until there are brokers for all its replicas, since it would stay as it was made.
async fn create(broker: &Broker, name: &str) -> Result<(), Rejection> {
    let (partitions, replication_factor) = (PARTITIONS as i32, broker.default_replication_factor());
    let topic = NewTopic {
        id: TopicId::random(),
        name: name.into(),
        placement: Placement::Counts { partitions, replication_factor },
        configs: CONFIGS.map(|(name, value)| (name.into(), Some(value.into()))).into(),
    };
    let proposal = CreateTopics { topics: vec![topic], defaults: broker.topic_defaults.clone() };
    for outcome in broker.propose(proposal).await? {
        match outcome {
            Ok(_) => tracing::info!(topic = name, partitions, "created a topic"),
            Err(rejection) if rejection.code == ErrorCode::TOPIC_ALREADY_EXISTS => {}
            Err(rejection) => return Err(rejection),
        }
    }
    Ok(())
}

/// Whether clients are sent here for a shard, be it ready or not.
pub(super) fn is_meant_to_lead(broker: &Broker, name: &str, shard: PartitionIndex) -> bool {
    let image = broker.image();
    let found =
        image.topic_named(name).and_then(|it| it.partitions_with_ids().nth(shard.0 as usize));
    found.is_some_and(|(id, it)| broker.named_leader(id, it) == Some(broker.node()))
        && !broker.replicas.is_winding_down()
}

/// One unbroken stretch of leading a shard's partition. Only this broker writes to it meanwhile.
#[derive(Clone, Copy)]
pub(super) struct Term<'a> {
    broker: &'a Broker,
    topic: &'static str,
    shard: PartitionIndex,
    epoch: LeaderEpoch,
}

impl<'a> Term<'a> {
    pub fn now(broker: &'a Broker, topic: &'static str, shard: PartitionIndex) -> Option<Term<'a>> {
        Some(Term {
            broker,
            topic,
            shard,
            epoch: leading(broker, topic, shard, None).ok()?.epoch()?,
        })
    }

    /// The replica, for as long as the term lasts. A move between directories replaces it.
    pub fn replica(&self) -> Result<Arc<Replica>, ErrorCode> {
        leading(self.broker, self.topic, self.shard, Some(self.epoch))
    }
}

fn leading(
    broker: &Broker,
    name: &str,
    shard: PartitionIndex,
    epoch: Option<LeaderEpoch>,
) -> Result<Arc<Replica>, ErrorCode> {
    match broker.replicas.is_winding_down() {
        true => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
        false => replica::leading(broker, &broker.image(), name, shard.to_wire(), epoch),
    }
}
