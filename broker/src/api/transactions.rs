//! A producer's requests to its transaction coordinator.

use std::sync::Arc;

use larch_coordinator::groups::Groups;
use larch_coordinator::transactions::{EPOCH_LAST, Ending, Joining, Producer, Transactions};
use larch_protocol::batch::Outcome;
use larch_protocol::wire::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, PartitionId, PartitionIndex, message, topic_name};

use super::Client;
use crate::broker::Broker;
use crate::shards::{self, Machine, shard_of};
use crate::transactions::{decide, join_here, new_producer_id};

/// From here on each EndTxn gives its producer a new epoch (KIP-890).
const END_WITH_NEW_EPOCH: i16 = 5;

pub async fn init_producer_id(
    client: Arc<Client>,
    request: InitProducerIdRequest,
    version: i16,
) -> InitProducerIdResponse {
    match init(&client.broker, request).await {
        Ok(Producer { id, epoch }) => message!(InitProducerIdResponse {
            producer_id: id.to_wire(),
            producer_epoch: epoch.to_wire()
        }),
        Err(code) => no_producer_id(as_known(code, version >= 4)),
    }
}

/// Without a transactional id a producer always gets a new id, as in Kafka.
async fn init(broker: &Broker, request: InitProducerIdRequest) -> Result<Producer, ErrorCode> {
    if (request.producer_id == -1) != (request.producer_epoch == -1) {
        return Err(ErrorCode::INVALID_REQUEST);
    }
    let spare = new_producer_id(broker).await?;
    let Some(id) = request.transactional_id else { return Ok(Producer::first(spare)) };
    let was = Producer::from_wire(request.producer_id, request.producer_epoch);
    let timeout_ms = request.transaction_timeout_ms;
    let step =
        move |all: &mut Transactions, now, id: &str| all.init(now, id, timeout_ms, was, spare);
    decide(broker, &id, step).await
}

pub(super) fn no_producer_id(code: ErrorCode) -> InitProducerIdResponse {
    message!(InitProducerIdResponse { error_code: code.0, producer_id: -1, producer_epoch: -1 })
}

/// All of the partitions are added, or none.
pub async fn add_partitions(
    client: Arc<Client>,
    request: AddPartitionsToTxnRequest,
    version: i16,
) -> AddPartitionsToTxnResponse {
    let image = client.broker.image();
    let find = |name: &str, index| {
        if topic_name::is_internal(name) {
            return Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED);
        }
        let found = image.topic_named(name).zip(PartitionIndex::from_wire(index));
        let id = found.map(|(topic, index)| PartitionId { topic: topic.id, index });
        id.filter(|&it| image.partition(it).is_some()).ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    };
    let named = request.v3_and_below_topics.iter();
    let named = named.flat_map(|topic| topic.partitions.iter().map(|&it| (&topic.name, it)));
    let Ok(partitions) = named.map(|(name, index)| find(name, index)).collect() else {
        let unattempted = ErrorCode::OPERATION_NOT_ATTEMPTED;
        return added(&request, |name, index| find(name, index).err().unwrap_or(unattempted));
    };
    let sender = (request.v3_and_below_producer_id, request.v3_and_below_producer_epoch);
    let code =
        add(&client.broker, &request.v3_and_below_transactional_id, sender, partitions).await;
    added(&request, |_, _| as_known(code, version >= 2))
}

/// Answers each partition with the code that `judge` gives it.
pub(super) fn added(
    request: &AddPartitionsToTxnRequest,
    judge: impl Fn(&str, i32) -> ErrorCode,
) -> AddPartitionsToTxnResponse {
    let topics = request.v3_and_below_topics.iter().map(|topic| {
        let each = topic.partitions.iter().map(|&partition_index| {
            let partition_error_code = judge(&topic.name, partition_index).0;
            message!(AddPartitionsToTxnPartitionResult { partition_index, partition_error_code })
        });
        let (name, results_by_partition) = (topic.name.clone(), each.collect());
        message!(AddPartitionsToTxnTopicResult { name, results_by_partition })
    });
    message!(AddPartitionsToTxnResponse { results_by_topic_v3_and_below: topics.collect() })
}

pub async fn add_offsets(
    client: Arc<Client>,
    request: AddOffsetsToTxnRequest,
    version: i16,
) -> AddOffsetsToTxnResponse {
    let (broker, sender) = (&client.broker, (request.producer_id, request.producer_epoch));
    let code = match offsets_partition(broker, &request.group_id).await {
        Ok(partition) => add(broker, &request.transactional_id, sender, vec![partition]).await,
        Err(code) => code,
    };
    message!(AddOffsetsToTxnResponse { error_code: as_known(code, version >= 2).0 })
}

/// Where a group's offsets are kept. A producer can be the first to need that topic.
pub(super) async fn offsets_partition(
    broker: &Broker,
    group: &str,
) -> Result<PartitionId, ErrorCode> {
    let made = shards::find(broker, Groups::TOPIC).await.ok();
    let topic = made.and_then(|_| Some(broker.image().topic_named(Groups::TOPIC)?.id));
    let topic = topic.ok_or(ErrorCode::COORDINATOR_NOT_AVAILABLE)?;
    Ok(PartitionId { topic, index: shard_of(group) })
}

async fn add(
    broker: &Broker,
    id: &str,
    sender: (i64, i16),
    partitions: Vec<PartitionId>,
) -> ErrorCode {
    let joined = async {
        let (id, producer) = (id.to_owned(), producer(sender)?);
        join_here(broker, Joining { id, producer, partitions, adds: true }).await
    };
    joined.await.err().unwrap_or(ErrorCode::NONE)
}

/// It is answered once the outcome is committed. The markers follow.
pub async fn end(client: Arc<Client>, request: EndTxnRequest, version: i16) -> EndTxnResponse {
    let broker = &client.broker;
    let outcome = if request.committed { Outcome::Commit } else { Outcome::Abort };
    let ended = async {
        let sender = producer((request.producer_id, request.producer_epoch))?;
        let ending = match version {
            ..END_WITH_NEW_EPOCH => Ending::SameEpoch,
            _ if sender.epoch < EPOCH_LAST => Ending::NewEpoch { spare: None },
            _ => Ending::NewEpoch { spare: Some(new_producer_id(broker).await?) },
        };
        let step =
            move |all: &mut Transactions, now, id: &str| all.end(now, id, sender, outcome, ending);
        decide(broker, &request.transactional_id, step).await
    };
    match ended.await {
        Ok(_) if version < END_WITH_NEW_EPOCH => EndTxnResponse::default(),
        Ok(Producer { id, epoch }) => {
            message!(EndTxnResponse { producer_id: id.to_wire(), producer_epoch: epoch.to_wire() })
        }
        Err(code) => message!(EndTxnResponse { error_code: as_known(code, version >= 2).0 }),
    }
}

pub(super) fn producer((id, epoch): (i64, i16)) -> Result<Producer, ErrorCode> {
    Producer::from_wire(id, epoch).ok_or(ErrorCode::INVALID_PRODUCER_ID_MAPPING)
}

/// Only later versions of a request can be answered with PRODUCER_FENCED (KIP-588).
pub(super) fn as_known(code: ErrorCode, knows_fenced: bool) -> ErrorCode {
    match code {
        ErrorCode::PRODUCER_FENCED if !knows_fenced => ErrorCode::INVALID_PRODUCER_EPOCH,
        code => code,
    }
}
