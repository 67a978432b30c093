//! ElectLeaders, AlterPartitionReassignments and ListPartitionReassignments.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use larch_controller::{
    Each, ElectLeaders, Election, Image, PARTITIONS_PER_CLUSTER_MAX, Partition, Proposal, Reassign,
    Rejection, Topic, TopicRef,
};
use larch_protocol::wire::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use larch_protocol::wire::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use larch_protocol::wire::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use larch_protocol::wire::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, ElectLeadersRequest,
    ElectLeadersResponse, ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
    StrBytes,
};
use larch_protocol::{ErrorCode, NodeId, PartitionId, PartitionIndex, message};
use tokio::time::Instant;

use super::topics::Plan;
use super::{Client, verdict};
use crate::broker::Broker;

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;
/// How long a listing waits to be current. Without a quorum it shows what this broker knows.
const LISTING_PATIENCE: Duration = Duration::from_secs(1);

/// Topics with their partitions, as a request or a response groups them.
type ByTopic<T> = Vec<(StrBytes, Vec<(i32, T)>)>;

/// The time that a request has left.
struct Deadline(Instant);

impl Deadline {
    /// It ends early, so that the reason for giving up reaches the client.
    fn of(timeout_ms: i32) -> Deadline {
        Deadline(Instant::now() + Plan::of(timeout_ms, false).timeout / 4 * 3)
    }

    fn left(&self) -> Duration {
        Duration::from_millis(self.0.saturating_duration_since(Instant::now()).as_millis() as u64)
    }
}

/// Proposes one change for all the partitions that exist and pass `check`. Gives the error of the
/// whole request, which each partition then has too, and each partition's outcome.
async fn change<I, P: Proposal<Output = Each>>(
    broker: &Broker,
    deadline: Deadline,
    asked: ByTopic<I>,
    check: impl Fn(&Partition, &I) -> Result<(), Rejection>,
    propose: impl FnOnce(Vec<(PartitionId, I)>) -> P,
) -> (Result<(), Rejection>, ByTopic<Result<(), Rejection>>) {
    if asked.iter().map(|(_, each)| each.len()).sum::<usize>() > PARTITIONS_PER_CLUSTER_MAX {
        let why = "the request names more partitions than a cluster can have";
        return (Err(Rejection::new(ErrorCode::INVALID_REQUEST, why)), Vec::new());
    }
    let mut whole = broker.controller.refresh(deadline.left()).await;
    let (image, mut accepted, mut sorted) = (broker.image(), Vec::new(), Vec::new());
    for (name, partitions) in asked {
        let sort = |(index, item)| {
            let found = whole.clone().and_then(|()| find(&image, &name, index));
            let checked = found.and_then(|(id, partition)| check(partition, &item).map(|()| id));
            (index, checked.map(|id| accepted.push((id, item))))
        };
        let partitions: Vec<_> = partitions.into_iter().map(sort).collect();
        sorted.push((name, partitions));
    }
    if !accepted.is_empty() {
        let count = accepted.len();
        let outcomes = broker.controller.propose(propose(accepted), deadline.left()).await;
        let outcomes = outcomes.unwrap_or_else(|rejection| {
            whole = Err(rejection);
            vec![whole.clone(); count]
        });
        let open = sorted.iter_mut().flat_map(|(_, each)| each).filter(|(_, it)| it.is_ok());
        open.zip(outcomes).for_each(|((_, slot), outcome)| *slot = outcome);
    }
    (whole, sorted)
}

fn find<'a>(
    image: &'a Image,
    topic: &str,
    index: i32,
) -> Result<(PartitionId, &'a Partition), Rejection> {
    let topic = TopicRef::Name(topic.to_owned()).find(image)?;
    let found = PartitionIndex::from_wire(index)
        .and_then(|index| Some((PartitionId { topic: topic.id, index }, topic.partition(index)?)));
    found.ok_or_else(|| {
        let why = format!("topic {} has no partition {index}", topic.name);
        Rejection::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, why)
    })
}

pub async fn elect(
    client: Arc<Client>,
    request: ElectLeadersRequest,
    version: i16,
) -> ElectLeadersResponse {
    let (broker, deadline) = (&client.broker, Deadline::of(request.timeout_ms));
    let election = match request.election_type {
        PREFERRED => Election::Preferred,
        UNCLEAN => Election::Unclean(None),
        _ => return message!(ElectLeadersResponse { error_code: ErrorCode::INVALID_REQUEST.0 }),
    };
    let all = request.topic_partitions.is_none();
    let asked = match request.topic_partitions {
        Some(topics) => {
            let each = |indexes: Vec<i32>| indexes.into_iter().map(|it| (it, election)).collect();
            topics.into_iter().map(|it| (it.topic, each(it.partitions))).collect()
        }
        None => {
            // If this fails, so does the change, which says why.
            broker.controller.refresh(deadline.left() / 2).await.ok();
            broker.image().topics().map(|topic| in_need_of(election, topic)).collect()
        }
    };
    let propose = |partitions| ElectLeaders { partitions };
    let (whole, outcomes) = change(broker, deadline, asked, |_, _| Ok(()), propose).await;
    let result = |(topic, partitions): (StrBytes, Vec<(i32, Result<(), _>)>)| {
        let each = partitions.into_iter().filter_map(|(partition_id, outcome)| {
            if outcome.is_ok() && election != Election::Preferred {
                tracing::warn!("{topic}:{partition_id} has a leader by an unclean election");
            }
            let (error_code, error_message) = verdict(&outcome);
            let needless = all && error_code == ErrorCode::ELECTION_NOT_NEEDED.0;
            (!needless)
                .then(|| message!(PartitionResult { partition_id, error_code, error_message }))
        });
        message!(ReplicaElectionResult { partition_result: each.collect(), topic })
    };
    message!(ElectLeadersResponse {
        error_code: if version >= 1 { verdict(&whole).0 } else { ErrorCode::NONE.0 },
        replica_election_results: outcomes.into_iter().map(result).collect(),
    })
}

fn in_need_of(election: Election, topic: &Topic) -> (StrBytes, Vec<(i32, Election)>) {
    let needy = topic.partitions_with_ids().filter(|(_, partition)| match election {
        Election::Preferred => partition.leader != partition.nodes().next(),
        _ => partition.leader.is_none(),
    });
    (topic.name.as_str().into(), needy.map(|(id, _)| (id.index.to_wire(), election)).collect())
}

pub async fn reassign(
    client: Arc<Client>,
    request: AlterPartitionReassignmentsRequest,
    _version: i16,
) -> AlterPartitionReassignmentsResponse {
    let allow_replication_factor_change = request.allow_replication_factor_change;
    let asked = request.topics.into_iter().map(|topic| {
        let each = topic.partitions.into_iter().map(|it| (it.partition_index, it.replicas));
        (topic.name, each.collect())
    });
    let check = |partition: &Partition, target: &Option<Vec<i32>>| {
        let now = partition.target().len();
        match target.as_ref().map(Vec::len) {
            Some(asked) if asked != now && !allow_replication_factor_change => {
                let why = format!("the replication factor would change from {now} to {asked}");
                Err(Rejection::new(ErrorCode::INVALID_REPLICATION_FACTOR, why))
            }
            _ => Ok(()),
        }
    };
    let (deadline, propose) =
        (Deadline::of(request.timeout_ms), |partitions| Reassign { partitions });
    let (whole, outcomes) = change(&client.broker, deadline, asked.collect(), check, propose).await;
    let response = |(name, partitions): (_, Vec<_>)| {
        let each = partitions.into_iter().map(|(partition_index, outcome)| {
            let (error_code, error_message) = verdict(&outcome);
            message!(ReassignablePartitionResponse { partition_index, error_code, error_message })
        });
        message!(ReassignableTopicResponse { name, partitions: each.collect() })
    };
    let (error_code, error_message) = verdict(&whole);
    message!(AlterPartitionReassignmentsResponse {
        allow_replication_factor_change,
        error_code,
        error_message,
        responses: outcomes.into_iter().map(response).collect(),
    })
}

/// Partitions that do not exist are passed over, as in Kafka.
pub async fn list_reassignments(
    client: Arc<Client>,
    request: ListPartitionReassignmentsRequest,
    _version: i16,
) -> ListPartitionReassignmentsResponse {
    let patience = LISTING_PATIENCE.min(Deadline::of(request.timeout_ms).left());
    client.broker.controller.refresh(patience).await.ok();
    let mut named = HashMap::<&str, HashSet<i32>>::new();
    for topic in request.topics.iter().flatten() {
        named.entry(&topic.name).or_default().extend(&topic.partition_indexes);
    }
    let ongoing = |topic: &Arc<Topic>| {
        let indexes = named.get(topic.name.as_str());
        let partitions = topic.partitions_with_ids().filter_map(|(id, partition)| {
            let (partition_index, pending) = (id.index.to_wire(), partition.reassignment.as_ref()?);
            let wanted = request.topics.is_none() || indexes?.contains(&partition_index);
            let removing = partition.nodes().filter(|node| !pending.target.contains(node));
            wanted.then(|| {
                message!(OngoingPartitionReassignment {
                    partition_index,
                    replicas: partition.nodes().map(NodeId::to_wire).collect(),
                    adding_replicas: pending.adding().map(NodeId::to_wire).collect(),
                    removing_replicas: removing.map(NodeId::to_wire).collect(),
                })
            })
        });
        let partitions: Vec<_> = partitions.collect();
        let name = topic.name.as_str();
        (!partitions.is_empty())
            .then(|| message!(OngoingTopicReassignment { name: name.into(), partitions }))
    };
    message!(ListPartitionReassignmentsResponse {
        error_message: None,
        topics: client.broker.image().topics().filter_map(ongoing).collect(),
    })
}
