//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::join_all;
use larch_protocol::batch::NO_TIMESTAMP;
use larch_protocol::wire::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use larch_protocol::wire::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use larch_protocol::wire::list_offsets_request::ListOffsetsPartition;
use larch_protocol::wire::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use larch_protocol::wire::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use larch_protocol::wire::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use larch_protocol::wire::{
    DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse,
    OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};
use larch_protocol::{ErrorCode, LeaderEpoch, Offset, message, topic_name};
use larch_storage::log::TimedOffset;
use tokio::time::{Instant, timeout_at};

use super::Client;
use super::topics::Plan;
use crate::replica::{self, Replica};

/// The isolation level that stops at the last stable offset.
pub(super) const READ_COMMITTED: i8 = 1;
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const NEWEST_TIMESTAMP: i64 = -3;

impl Client {
    fn leading(&self, topic: &str, index: i32, believed: i32) -> Result<Arc<Replica>, ErrorCode> {
        let believed = LeaderEpoch::from_wire(believed);
        replica::leading(&self.broker, &self.broker.image(), topic, index, believed)
    }
}

pub async fn list(
    client: Arc<Client>,
    request: ListOffsetsRequest,
    version: i16,
) -> ListOffsetsResponse {
    let mut uses = HashMap::new();
    for topic in &request.topics {
        for wanted in &topic.partitions {
            *uses.entry((&topic.name, wanted.partition_index)).or_insert(0) += 1;
        }
    }
    let mut topics = Vec::new();
    for topic in &request.topics {
        let mut partitions = Vec::new();
        for wanted in &topic.partitions {
            let partition_index = wanted.partition_index;
            let found = match uses[&(&topic.name, partition_index)] {
                1 => find(&client, &topic.name, wanted, request.isolation_level, version).await,
                _ => Err(ErrorCode::INVALID_REQUEST),
            };
            partitions.push(match found {
                Ok(Some((found, epoch))) => message!(ListOffsetsPartitionResponse {
                    partition_index,
                    timestamp: found.timestamp,
                    offset: found.offset.to_wire(),
                    leader_epoch: LeaderEpoch::option_to_wire(epoch.filter(|_| version >= 4)),
                }),
                other => message!(ListOffsetsPartitionResponse {
                    partition_index,
                    error_code: other.err().unwrap_or(ErrorCode::NONE).0,
                }),
            });
        }
        topics.push(message!(ListOffsetsTopicResponse { name: topic.name.clone(), partitions }));
    }
    message!(ListOffsetsResponse { topics })
}

async fn find(
    client: &Client,
    topic: &str,
    wanted: &ListOffsetsPartition,
    isolation_level: i8,
    version: i16,
) -> Result<Option<(TimedOffset, Option<LeaderEpoch>)>, ErrorCode> {
    let replica = client.leading(topic, wanted.partition_index, wanted.current_leader_epoch)?;
    // A lower answer than the last leader gave would send a consumer back (KIP-207).
    if wanted.timestamp != EARLIEST && !replica.knows_the_watermark() {
        return Err(match version {
            5.. => ErrorCode::OFFSET_NOT_AVAILABLE,
            _ => ErrorCode::LEADER_NOT_AVAILABLE,
        });
    }
    let (end, sides) = (replica.high_watermark(), client.tells_sides_apart);
    let end = if isolation_level == READ_COMMITTED { replica.log.last_stable(end) } else { end };
    let untimed = |offset| TimedOffset { offset, timestamp: NO_TIMESTAMP };
    let found = match wanted.timestamp {
        LATEST => return Ok(Some((untimed(end), replica.epoch()))),
        EARLIEST => Some(untimed(replica.log.positions().start)),
        NEWEST_TIMESTAMP if version >= 7 => {
            replica.look_up(sides, move |log| log.find_newest(end)).await?
        }
        time @ 0.. => replica.look_up(sides, move |log| log.find_time(time, end)).await?,
        _ => return Err(ErrorCode::UNSUPPORTED_VERSION),
    };
    // A search passes over damage, which may hold its answer and may yet be repaired.
    let searched_to =
        found.filter(|_| wanted.timestamp != NEWEST_TIMESTAMP).map_or(end, |it| it.offset);
    if wanted.timestamp != EARLIEST
        && crate::heal::may_regain(&client.broker, &replica.log, searched_to)
    {
        return Err(ErrorCode::KAFKA_STORAGE_ERROR);
    }
    Ok(found.map(|found| (found, replica.log.epoch_at(found.offset))))
}

pub async fn for_leader_epoch(
    client: Arc<Client>,
    request: OffsetForLeaderEpochRequest,
    _version: i16,
) -> OffsetForLeaderEpochResponse {
    let end_of = |topic: &str, wanted: &OffsetForLeaderPartition| {
        let replica = client.leading(topic, wanted.partition, wanted.current_leader_epoch);
        let found = replica.as_ref().ok().zip(LeaderEpoch::from_wire(wanted.leader_epoch));
        let found = found.and_then(|(it, asked)| it.log.end_of_epoch(asked));
        message!(EpochEndOffset {
            partition: wanted.partition,
            error_code: replica.err().unwrap_or(ErrorCode::NONE).0,
            leader_epoch: LeaderEpoch::option_to_wire(found.map(|(epoch, _)| epoch)),
            end_offset: Offset::option_to_wire(found.map(|(_, end)| end)),
        })
    };
    let topics = request.topics.into_iter().map(|it| {
        let partitions = it.partitions.iter().map(|wanted| end_of(&it.topic, wanted)).collect();
        message!(OffsetForLeaderTopicResult { topic: it.topic, partitions })
    });
    message!(OffsetForLeaderEpochResponse { topics: topics.collect() })
}

pub async fn delete_records(
    client: Arc<Client>,
    request: DeleteRecordsRequest,
    _version: i16,
) -> DeleteRecordsResponse {
    let (mut topics, deadline) =
        (Vec::new(), Instant::now() + Plan::of(request.timeout_ms, false).timeout);
    for DeleteRecordsTopic { name, partitions: wanted, .. } in request.topics {
        let mut partitions = Vec::new();
        // A few at a time share the wait for their syncs, without flooding the directory's queue.
        for some in wanted.chunks(16) {
            let trimmed = join_all(some.iter().map(|it| trim(&client, &name, it, deadline))).await;
            partitions.extend(some.iter().zip(trimmed).map(|(it, start)| {
                message!(DeleteRecordsPartitionResult {
                    partition_index: it.partition_index,
                    low_watermark: Offset::option_to_wire(start.ok()),
                    error_code: start.err().unwrap_or(ErrorCode::NONE).0,
                })
            }));
        }
        topics.push(message!(DeleteRecordsTopicResult { name, partitions }));
    }
    message!(DeleteRecordsResponse { topics })
}

async fn trim(
    client: &Client,
    topic: &str,
    wanted: &DeleteRecordsPartition,
    deadline: Instant,
) -> Result<Offset, ErrorCode> {
    if topic_name::is_internal(topic) {
        return Err(ErrorCode::INVALID_TOPIC_EXCEPTION);
    }
    let replica = client.leading(topic, wanted.partition_index, -1)?;
    if !replica.settings().deletes {
        return Err(ErrorCode::POLICY_VIOLATION);
    }
    let (is_known, end) = (replica.knows_the_watermark(), replica.high_watermark());
    if !is_known && (wanted.offset == LATEST || wanted.offset > end.to_wire()) {
        return Err(ErrorCode::LEADER_NOT_AVAILABLE);
    }
    let start = if wanted.offset == LATEST { Some(end) } else { Offset::from_wire(wanted.offset) };
    let start = start.filter(|&start| start <= end).ok_or(ErrorCode::OFFSET_OUT_OF_RANGE)?;
    let start = replica.trim(start).await.map_err(|refusal| refusal.code)?;
    let everywhere = timeout_at(deadline, replica.trimmed_everywhere(start)).await;
    everywhere.map_err(|_| ErrorCode::REQUEST_TIMED_OUT)?.map_err(|refusal| refusal.code)?;
    Ok(start)
}
