//! OffsetFetch, whose versions before 8 name one group and have a layout of their own.

use std::sync::Arc;

use larch_coordinator::groups::Groups;
use larch_protocol::message;
use larch_protocol::wire::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use larch_protocol::wire::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use larch_protocol::wire::{OffsetFetchRequest, OffsetFetchResponse};

use super::Client;
use super::groups::{Freshness, each_on_its_shard};

pub async fn fetch(
    client: Arc<Client>,
    request: OffsetFetchRequest,
    version: i16,
) -> OffsetFetchResponse {
    let asked = if version >= 8 { request.groups.clone() } else { vec![as_group(&request)] };
    let read: fn(&mut Groups, _, &_) -> _ = match request.require_stable {
        true => |all, _, it| Ok(all.fetch_offsets(it, true)),
        false => |all, _, it| Ok(all.fetch_offsets(it, false)),
    };
    // An old offset would have a transaction's work done twice.
    let freshness = if request.require_stable { Freshness::Latest } else { Freshness::Any };
    let found = each_on_its_shard(&client.broker, freshness, asked, |it| &it.group_id, read);
    let mut groups = found.await.into_iter().map(|(group_id, outcome)| {
        outcome.unwrap_or_else(|code| {
            message!(OffsetFetchResponseGroup { group_id, error_code: code.0 })
        })
    });
    if version >= 8 {
        return message!(OffsetFetchResponse { groups: groups.collect() });
    }
    let OffsetFetchResponseGroup { error_code, topics, .. } = groups.next().unwrap_or_default();
    match error_code {
        0 => message!(OffsetFetchResponse {
            topics: topics.into_iter().map(in_old_layout).collect()
        }),
        _ => refusal(&request, error_code, version),
    }
}

/// For a version before 8.
pub(super) fn refusal(
    request: &OffsetFetchRequest,
    error_code: i16,
    version: i16,
) -> OffsetFetchResponse {
    // Version 1 has no place for the group's error but each partition's.
    let topics = request.topics.iter().flatten().filter(|_| version < 2);
    let topics = topics.map(|it| refused(it, error_code)).collect();
    message!(OffsetFetchResponse { error_code, topics })
}

fn as_group(request: &OffsetFetchRequest) -> OffsetFetchRequestGroup {
    let topic = |it: &OffsetFetchRequestTopic| {
        let (name, partition_indexes) = (it.name.clone(), it.partition_indexes.clone());
        message!(OffsetFetchRequestTopics { name, partition_indexes })
    };
    let topics = request.topics.as_ref().map(|topics| topics.iter().map(topic).collect());
    message!(OffsetFetchRequestGroup { group_id: request.group_id.clone(), topics })
}

fn in_old_layout(topic: OffsetFetchResponseTopics) -> OffsetFetchResponseTopic {
    let partitions = topic.partitions.into_iter().map(|it| {
        message!(OffsetFetchResponsePartition {
            partition_index: it.partition_index,
            committed_offset: it.committed_offset,
            committed_leader_epoch: it.committed_leader_epoch,
            metadata: it.metadata,
            error_code: it.error_code,
        })
    });
    message!(OffsetFetchResponseTopic { name: topic.name, partitions: partitions.collect() })
}

fn refused(topic: &OffsetFetchRequestTopic, error_code: i16) -> OffsetFetchResponseTopic {
    let partitions = topic.partition_indexes.iter().map(|&partition_index| {
        message!(OffsetFetchResponsePartition { partition_index, committed_offset: -1, error_code })
    });
    message!(OffsetFetchResponseTopic {
        name: topic.name.clone(),
        partitions: partitions.collect()
    })
}
