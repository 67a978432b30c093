//! Log directories through Kafka's own requests, for brokers that are not Larch.

use std::collections::HashMap;

use larch_protocol::admin::{Dir, DirReplica};
use larch_protocol::wire::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use larch_protocol::wire::describe_log_dirs_response::DescribeLogDirsResult;
use larch_protocol::wire::{AlterReplicaLogDirsRequest, DescribeLogDirsRequest};
use larch_protocol::{ErrorCode, NodeId, PartitionIndex, message};

use crate::error::{check, left_out};
use crate::{Connection, Error, Result};

pub(super) async fn describe(connection: &Connection, broker: NodeId) -> Result<Vec<Dir>> {
    let reply = connection.send(&message!(DescribeLogDirsRequest { topics: None })).await?;
    check(connection.address(), "its log directories", reply.error_code, None)?;
    // The copy that a move is making is listed in its target, as a future replica.
    let mut futures = HashMap::new();
    for result in &reply.results {
        let target = |(key, bytes)| (key, (result.log_dir.to_string(), bytes));
        futures.extend(copies(result, true).map(target));
    }
    let replica = |(key @ (topic, partition), bytes): ((&str, _), _)| {
        let (moving_to, copied) = futures.get(&key).cloned().unzip();
        let (topic, moved_bytes) = (topic.to_owned(), copied.unwrap_or(0));
        message!(DirReplica { topic, partition, bytes, moving_to, moved_bytes })
    };
    let dir = |result| {
        let mut replicas: Vec<_> = copies(result, false).map(replica).collect();
        replicas.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        let failure = Some(ErrorCode(result.error_code)).filter(|&code| code != ErrorCode::NONE);
        message!(Dir {
            broker,
            path: result.log_dir.to_string(),
            state: if failure.is_some() { "offline" } else { "online" }.into(),
            reason: failure.map(|code| code.to_string()),
            total_bytes: result.total_bytes.try_into().ok(),
            free_bytes: result.usable_bytes.try_into().ok(),
            replicas,
        })
    };
    Ok(reply.results.iter().map(dir).collect())
}

/// A directory's future replicas or its present ones, with their sizes.
pub(super) fn copies(
    result: &DescribeLogDirsResult,
    future: bool,
) -> impl Iterator<Item = ((&str, PartitionIndex), u64)> {
    result.topics.iter().flat_map(move |topic| {
        let wanted = topic.partitions.iter().filter(move |it| it.is_future_key == future);
        wanted.filter_map(|it| {
            let key = (topic.name.as_str(), PartitionIndex::from_wire(it.partition_index)?);
            Some((key, it.partition_size.try_into().unwrap_or(0)))
        })
    })
}

pub(super) async fn alter(
    connection: &Connection,
    topic: &str,
    partition: PartitionIndex,
    path: &str,
) -> Result<()> {
    let partitions = vec![partition.to_wire()];
    let topics = vec![message!(AlterReplicaLogDirTopic { name: topic.into(), partitions })];
    let dirs = vec![message!(AlterReplicaLogDir { path: path.into(), topics })];
    let reply = connection.send(&message!(AlterReplicaLogDirsRequest { dirs })).await?;
    let (address, subject) = (connection.address().to_owned(), format!("{topic}:{partition}"));
    let result = reply.results.first().and_then(|topic| topic.partitions.first());
    let code = ErrorCode(result.ok_or_else(|| left_out(&address, &subject))?.error_code);
    let reason = match code {
        ErrorCode::NONE => return Ok(()),
        ErrorCode::LOG_DIR_NOT_FOUND => format!("it has no log directory {path}"),
        ErrorCode::REPLICA_NOT_AVAILABLE => format!("it has no replica of {subject}"),
        _ => format!("cannot move {subject} to {path}: {code}"),
    };
    Err(Error::Refused { address, code, reason })
}
