//! Produce and InitProducerId.

use std::sync::Arc;
use std::time::Duration;

use larch_controller::{AllocateProducerIds, Image};
use larch_protocol::batch::{self, Admitted};
use larch_protocol::compression::Codec;
use larch_protocol::frame::RequestHead;
use larch_protocol::wire::produce_request::PartitionProduceData;
use larch_protocol::wire::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use larch_protocol::wire::{
    InitProducerIdRequest, InitProducerIdResponse, ProduceRequest, ProduceResponse, StrBytes,
};
use larch_protocol::{ErrorCode, message, now_ms};
use tokio::time::{Instant, timeout_at};

use super::{Answer, Client, Reply, encode};
use crate::broker::Broker;
use crate::replica::{self, Refusal, Replica, Written};

const ACKS_NONE: i16 = 0;
const ACKS_ALL: i16 = -1;
/// Kafka never times a local write out, so a client may send a timeout that no sync could meet.
const TIMEOUT_MIN: Duration = Duration::from_secs(1);
const PRODUCER_ID_BLOCK: u32 = 1000;

/// Checks and queues every batch now, so that batches reach each log in the order they were sent.
pub fn produce(client: &Client, head: RequestHead, request: ProduceRequest) -> Answer {
    let (broker, acks, version) = (&client.broker, request.acks, head.version);
    let (image, now) = (broker.image(), now_ms());
    let timeout = Duration::from_millis(request.timeout_ms.max(0) as u64).max(TIMEOUT_MIN);
    let deadline = Instant::now() + timeout;
    let mut queued = Vec::with_capacity(request.topic_data.len());
    for topic in request.topic_data {
        let queue = |data: PartitionProduceData| {
            let index = data.index;
            let admitted = match acks {
                -1..=1 => admit(broker, &image, &topic.name, data, version, now),
                _ => Err(ErrorCode::INVALID_REQUIRED_ACKS.into()),
            };
            (index, admitted.map(|(replica, batch)| replica.append(batch)))
        };
        let partitions: Vec<_> = topic.partition_data.into_iter().map(queue).collect();
        // A copy, since the decoded name would keep the whole frame in memory until the reply.
        queued.push((StrBytes::from(topic.name.as_str()), partitions));
    }

    Box::pin(async move {
        let mut responses = Vec::with_capacity(queued.len());
        for (name, partitions) in queued {
            let mut partition_responses = Vec::with_capacity(partitions.len());
            for (index, written) in partitions {
                let outcome = acknowledged(written, acks, deadline).await;
                if let (ACKS_NONE, Err(Refusal { code, .. })) = (acks, &outcome) {
                    return Reply::Close(format!("a Produce with acks=0 failed: {code}"));
                }
                partition_responses.push(respond(index, outcome, version));
            }
            responses.push(message!(TopicProduceResponse { name, partition_responses }));
        }
        match acks {
            ACKS_NONE => Reply::Nothing,
            _ => encode(head, &message!(ProduceResponse { responses })),
        }
    })
}

fn admit(
    broker: &Broker,
    image: &Image,
    topic: &str,
    data: PartitionProduceData,
    version: i16,
    now_ms: i64,
) -> Result<(Arc<Replica>, Admitted), Refusal> {
    let replica = replica::leading(broker, image, topic, data.index, None)?;
    let records = data.records.unwrap_or_default();
    if version < 7 && batch::Header::parse(&records)?.codec() == Ok(Codec::Zstd) {
        return Err(ErrorCode::UNSUPPORTED_COMPRESSION_TYPE.into());
    }
    let rules = replica.settings().batch_rules(broker.config.limits.request_bytes());
    let batch = batch::admit(records, &rules, now_ms)?;
    if batch.header().is_transactional() {
        return Err(Refusal::new(ErrorCode::INVALID_TXN_STATE, "Larch has no transactions yet"));
    }
    broker.metrics.produce_bytes.inc_by(batch.bytes().len() as u64);
    Ok((replica, batch))
}

async fn acknowledged(
    written: Result<impl Future<Output = Written>, Refusal>,
    acks: i16,
    deadline: Instant,
) -> Written {
    let wait = async {
        let (replica, appended) = written?.await?;
        if acks == ACKS_ALL {
            replica.committed(appended.end).await?;
        }
        Ok((replica, appended))
    };
    timeout_at(deadline, wait).await.map_err(|_| ErrorCode::REQUEST_TIMED_OUT)?
}

fn respond(index: i32, outcome: Written, version: i16) -> PartitionProduceResponse {
    match outcome {
        Ok((replica, appended)) => message!(PartitionProduceResponse {
            index,
            base_offset: appended.base.to_wire(),
            log_append_time_ms: appended.append_time_ms.unwrap_or(-1),
            log_start_offset: replica.log.positions().start.to_wire(),
        }),
        Err(Refusal { code, message }) => message!(PartitionProduceResponse {
            index,
            error_code: match code {
                // Clients this old do not know the code, and would not retry.
                ErrorCode::KAFKA_STORAGE_ERROR if version < 4 =>
                    ErrorCode::NOT_LEADER_OR_FOLLOWER.0,
                code => code.0,
            },
            base_offset: -1,
            error_message: message.map(Into::into),
        }),
    }
}

/// Without a transactional id a producer always gets a new id, as in Kafka.
pub async fn init_producer_id(
    client: Arc<Client>,
    request: InitProducerIdRequest,
    _version: i16,
) -> InitProducerIdResponse {
    let refuse = |code: ErrorCode| {
        message!(InitProducerIdResponse { error_code: code.0, producer_id: -1, producer_epoch: -1 })
    };
    if request.transactional_id.is_some() {
        return refuse(ErrorCode::COORDINATOR_NOT_AVAILABLE);
    }
    if (request.producer_id == -1) != (request.producer_epoch == -1) {
        return refuse(ErrorCode::INVALID_REQUEST);
    }
    let broker = &client.broker;
    let mut ids = broker.producer_ids.lock().await;
    if ids.is_empty() {
        let block = AllocateProducerIds { sender: broker.sender, count: PRODUCER_ID_BLOCK };
        match broker.propose(block).await {
            Ok(block) => *ids = block,
            Err(_) => return refuse(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS),
        }
    }
    let id = ids.start;
    ids.start.0 += 1;
    message!(InitProducerIdResponse { producer_id: id.to_wire(), producer_epoch: 0 })
}
