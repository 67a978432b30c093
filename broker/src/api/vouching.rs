//! Writes inside a transaction: each needs its coordinator's word that its partition belongs to one
//! that is open (KIP-890). A newer client's write adds the partition too.

use std::collections::BTreeMap;
use std::sync::Arc;

use larch_coordinator::groups::{Groups, Refusable, Within};
use larch_coordinator::transactions::{Joining, Producer};
use larch_protocol::batch::{Admitted, ProducerStamp};
use larch_protocol::wire::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use larch_protocol::wire::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, PartitionId, TxnSerial, message};
use tokio::time::{Instant, timeout_at};

use super::Client;
use super::transactions::{as_known, offsets_partition, producer};
use crate::broker::Broker;
use crate::replica::{Refusal, Replica};
use crate::shards::{self, shard_of};
use crate::transactions::join;

/// The first versions that know TRANSACTION_ABORTABLE. From the next on, a write adds its partition.
const PRODUCE_ABORTABLE: i16 = 11;
const COMMIT_ABORTABLE: i16 = 4;

pub(super) type Batch = Result<(Arc<Replica>, Admitted), Refusal>;

/// Has the coordinator vouch for a Produce's transactional batches, or puts a refusal in their
/// place. The next batch of a transaction that its log has open needs no asking.
pub(super) async fn vouch(
    broker: &Broker,
    id: Option<&str>,
    version: i16,
    deadline: Instant,
    batches: &mut [Batch],
) {
    let mut by_sender = BTreeMap::<_, Vec<(usize, PartitionId)>>::new();
    for (at, batch) in batches.iter().enumerate() {
        let Ok((replica, batch)) = batch else { continue };
        let stamp = batch.header().producer.filter(|_| batch.header().is_transactional());
        let Some(ProducerStamp { id: sender, epoch, .. }) = stamp else { continue };
        if id.is_none() || replica.log.open_transaction(sender).is_none_or(|it| it.epoch != epoch) {
            by_sender.entry((sender, epoch)).or_default().push((at, replica.log.name().id));
        }
    }
    let is_one_producers = by_sender.len() == 1;
    for ((producer, epoch), asked) in by_sender {
        let (producer, adds) = (Producer { id: producer, epoch }, version > PRODUCE_ABORTABLE);
        let partitions = asked.iter().map(|&(_, partition)| partition).collect();
        let verdict = match id {
            None => Err(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
            Some(_) if !is_one_producers => Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING),
            Some(id) => {
                let asking = join(broker, Joining { id: id.into(), producer, partitions, adds });
                timeout_at(deadline, asking).await.unwrap_or(Err(ErrorCode::REQUEST_TIMED_OUT))
            }
        };
        for (at, _) in asked {
            match (verdict, &mut batches[at]) {
                (Ok(serial), Ok((_, batch))) => batch.vouched_for = Some(serial),
                (Ok(_), Err(_)) => {}
                (Err(code), batch) => *batch = Err(refusal(code, version)),
            }
        }
    }
}

fn refusal(code: ErrorCode, version: i16) -> Refusal {
    match code {
        ErrorCode::INVALID_TXN_STATE => {
            let code = abortable(code, version >= PRODUCE_ABORTABLE);
            Refusal::new(code, "the partition was not added to an open transaction")
        }
        // Of all that a producer retries, this alone does not send it looking for another leader.
        _ if code.is_retriable() => Refusal::new(
            ErrorCode::NOT_ENOUGH_REPLICAS,
            format!("the transaction's coordinator cannot vouch for the batch yet: {code}"),
        ),
        _ => as_known(code, false).into(),
    }
}

fn abortable(code: ErrorCode, knows_abortable: bool) -> ErrorCode {
    match code {
        ErrorCode::INVALID_TXN_STATE if knows_abortable => ErrorCode::TRANSACTION_ABORTABLE,
        code => code,
    }
}

/// TxnOffsetCommit.
pub async fn commit_offsets(
    client: Arc<Client>,
    request: TxnOffsetCommitRequest,
    version: i16,
) -> TxnOffsetCommitResponse {
    let (broker, commit) = (&client.broker, Arc::new(as_plain(&request)));
    let committed = async {
        let sender = producer((request.producer_id, request.producer_epoch))?;
        let serial = vouch_for_offsets(broker, &request, sender, version).await?;
        let (within, commit) = (Some(Within { producer: sender.id, serial }), commit.clone());
        let step = move |all: &mut Groups, now| all.commit_within(now, version, &commit, within);
        shards::ask(broker, shard_of(&request.group_id), step).await
    };
    as_transactional(committed.await.unwrap_or_else(|code| commit.refusal(code)))
}

async fn vouch_for_offsets(
    broker: &Broker,
    request: &TxnOffsetCommitRequest,
    producer: Producer,
    version: i16,
) -> Result<TxnSerial, ErrorCode> {
    let partitions = vec![offsets_partition(broker, &request.group_id).await?];
    let (id, adds) = (request.transactional_id.to_string(), version > COMMIT_ABORTABLE);
    join(broker, Joining { id, producer, partitions, adds }).await.map_err(|code| match code {
        // The client would take any other for news of its group's coordinator.
        _ if code.is_retriable() => ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
        _ => abortable(as_known(code, false), version >= COMMIT_ABORTABLE),
    })
}

/// The same offsets, from the same member, outside a transaction.
pub(super) fn as_plain(request: &TxnOffsetCommitRequest) -> OffsetCommitRequest {
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|it| {
            message!(OffsetCommitRequestPartition {
                partition_index: it.partition_index,
                committed_offset: it.committed_offset,
                committed_leader_epoch: it.committed_leader_epoch,
                committed_metadata: it.committed_metadata.clone(),
            })
        });
        let (name, partitions) = (topic.name.clone(), partitions.collect());
        message!(OffsetCommitRequestTopic { name, partitions })
    });
    message!(OffsetCommitRequest {
        group_id: request.group_id.clone(),
        generation_id_or_member_epoch: request.generation_id_or_member_epoch,
        member_id: request.member_id.clone(),
        group_instance_id: request.group_instance_id.clone(),
        topics: topics.collect(),
    })
}

pub(super) fn as_transactional(response: OffsetCommitResponse) -> TxnOffsetCommitResponse {
    let topics = response.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|it| {
            let (partition_index, error_code) = (it.partition_index, it.error_code);
            message!(TxnOffsetCommitResponsePartition { partition_index, error_code })
        });
        message!(TxnOffsetCommitResponseTopic {
            partitions: partitions.collect(),
            name: topic.name
        })
    });
    message!(TxnOffsetCommitResponse { topics: topics.collect() })
}
