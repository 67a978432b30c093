//! DescribeLogDirs and AlterReplicaLogDirs.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use larch_protocol::wire::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use larch_protocol::wire::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use larch_protocol::wire::{
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, DescribeLogDirsRequest,
    DescribeLogDirsResponse,
};
use larch_protocol::{ErrorCode, PartitionIndex, message};
use larch_storage::health::State;

use super::Client;
use super::placed::{move_replica, placed};
use crate::dirs::DirStatus;

pub async fn describe(
    client: Arc<Client>,
    request: DescribeLogDirsRequest,
    _version: i16,
) -> DescribeLogDirsResponse {
    let (broker, image) = (&client.broker, client.broker.image());
    let mut replicas = placed(broker, &image);
    if let Some(topics) = &request.topics {
        let pairs =
            topics.iter().flat_map(|it| it.partitions.iter().map(|&n| (it.topic.as_str(), n)));
        let wanted: HashSet<_> = pairs.collect();
        replicas.retain(|it| wanted.contains(&(it.topic.name.as_str(), it.id.index.to_wire())));
    }
    let result = |dir: &DirStatus| {
        let log_dir = (*dir.path.to_string_lossy()).into();
        let mut result = message!(DescribeLogDirsResult { log_dir });
        if dir.state == State::Offline {
            result.error_code = ErrorCode::KAFKA_STORAGE_ERROR.0;
            return result;
        }
        let mut topics = BTreeMap::<&str, Vec<_>>::new();
        for it in &replicas {
            // Kafka calls the copy that a move is making a future replica.
            let (bytes, offset_lag, is_future_key) = match it.moving {
                _ if dir.id == Some(it.dir) => (it.bytes, 0, false),
                Some((pending, progress)) if dir.id == Some(pending.target) => {
                    let whole =
                        || broker.replicas.get(it.id).map_or(0, |it| it.log.positions().end.0);
                    let copied = progress.map_or(0, |progress| progress.copied_bytes);
                    (copied, progress.map_or_else(whole, |progress| progress.offset_lag), true)
                }
                _ => continue,
            };
            topics.entry(&it.topic.name).or_default().push(message!(DescribeLogDirsPartition {
                partition_index: it.id.index.to_wire(),
                partition_size: bytes as i64,
                offset_lag: offset_lag as i64,
                is_future_key,
            }));
        }
        let topic = |(name, partitions): (&str, _)| {
            message!(DescribeLogDirsTopic { name: name.into(), partitions })
        };
        result.topics = topics.into_iter().map(topic).collect();
        if let Some(space) = dir.space() {
            (result.total_bytes, result.usable_bytes) =
                (space.total_bytes as i64, space.free_bytes as i64);
        }
        result
    };
    // Kafka's tools key the results by path, so a replaced disk is left out.
    let mut paths = HashSet::new();
    let dirs = broker.dirs.described(broker);
    let results = dirs.iter().filter(|dir| paths.insert(&dir.path)).map(result).collect();
    message!(DescribeLogDirsResponse { results })
}

pub async fn alter(
    client: Arc<Client>,
    request: AlterReplicaLogDirsRequest,
    _version: i16,
) -> AlterReplicaLogDirsResponse {
    let mut results = Vec::new();
    for dir in &request.dirs {
        for topic in &dir.topics {
            let mut partitions = Vec::new();
            for &partition_index in &topic.partitions {
                let index = PartitionIndex(partition_index as u32);
                let code = match move_replica(&client.broker, &topic.name, index, &dir.path).await {
                    Ok(()) => ErrorCode::NONE,
                    Err(it) if it.code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => {
                        ErrorCode::REPLICA_NOT_AVAILABLE
                    }
                    Err(rejection) => rejection.code,
                };
                partitions.push(message!(AlterReplicaLogDirPartitionResult {
                    partition_index,
                    error_code: code.0
                }));
            }
            results.push(message!(AlterReplicaLogDirTopicResult {
                topic_name: topic.name.clone(),
                partitions
            }));
        }
    }
    message!(AlterReplicaLogDirsResponse { results })
}
