//! DescribeTopicPartitions: what Metadata says, in pages, and with the eligible sets (KIP-966).

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use larch_controller::{Image, Partition};
use larch_protocol::wire::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition as DescribedPartition,
    DescribeTopicPartitionsResponseTopic as DescribedTopic,
};
use larch_protocol::wire::metadata_request::MetadataRequestTopic;
use larch_protocol::wire::metadata_response::{MetadataResponsePartition, MetadataResponseTopic};
use larch_protocol::wire::{
    DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, MetadataRequest,
};
use larch_protocol::{ErrorCode, NodeId, TopicId, message};

use super::{Client, metadata};

/// Kafka's default for `max.request.partition.size.limit`.
const PAGE_PARTITIONS_MAX: i32 = 2000;
const METADATA_VERSION: i16 = 12;

pub async fn describe(
    client: Arc<Client>,
    request: DescribeTopicPartitionsRequest,
    _version: i16,
) -> DescribeTopicPartitionsResponse {
    let image = client.broker.image();
    let mut names: BTreeSet<_> = request.topics.iter().map(|it| it.name.as_str()).collect();
    let cursor = request.cursor.as_ref().map(|it| (it.topic_name.as_str(), it.partition_index));
    if cursor.is_some_and(|(name, index)| index < 0 || !(names.is_empty() || names.contains(name)))
    {
        let refuse = |name: &str| {
            let error_code = ErrorCode::INVALID_REQUEST.0;
            message!(DescribedTopic { name: Some(name.into()), error_code })
        };
        let topics = names.into_iter().map(refuse).collect();
        return message!(DescribeTopicPartitionsResponse { topics });
    }
    if names.is_empty() {
        names.extend(image.topics().map(|topic| topic.name.as_str()));
    }
    let (start_name, start_index) = cursor.unwrap_or_default();
    let mut room = request.response_partition_limit.clamp(1, PAGE_PARTITIONS_MAX);
    let (mut wanted, mut spans, mut next_cursor) = (Vec::new(), Vec::new(), None);
    for &name in names.range(start_name..) {
        let count = image.topic_named(name).map_or(0, |topic| topic.partitions.len() as i32);
        let start = if name == start_name { start_index.min(count) } else { 0 };
        let end = count.min(start + room);
        if room > 0 {
            wanted.push(message!(MetadataRequestTopic { name: Some(name.into()) }));
            spans.push(start..end);
        }
        if room == 0 || end < count {
            next_cursor = Some(message!(Cursor { topic_name: name.into(), partition_index: end }));
            break;
        }
        room -= end - start;
    }
    let asked = message!(MetadataRequest {
        topics: Some(wanted),
        allow_auto_topic_creation: false,
        include_topic_authorized_operations: true,
    });
    let found = metadata::metadata(client, asked, METADATA_VERSION).await.topics;
    let topics = found.into_iter().zip(spans).map(|(it, span)| topic(&image, it, span)).collect();
    message!(DescribeTopicPartitionsResponse { topics, next_cursor })
}

fn topic(image: &Image, found: MetadataResponseTopic, span: Range<i32>) -> DescribedTopic {
    let stored = TopicId::from_wire(found.topic_id).and_then(|id| image.topic(id));
    let both = found.partitions.into_iter().zip(stored.into_iter().flat_map(|it| &it.partitions));
    let paged = both.filter(|(it, _)| span.contains(&it.partition_index));
    message!(DescribedTopic {
        error_code: found.error_code,
        name: found.name,
        topic_id: found.topic_id,
        is_internal: found.is_internal,
        topic_authorized_operations: found.topic_authorized_operations,
        partitions: paged.map(partition).collect(),
    })
}

/// Unlike Metadata, it gives no error for a partition without a leader.
fn partition((found, stored): (MetadataResponsePartition, &Partition)) -> DescribedPartition {
    let ids = |nodes: &[NodeId]| Some(nodes.iter().map(|node| node.to_wire()).collect());
    message!(DescribedPartition {
        partition_index: found.partition_index,
        leader_id: found.leader_id,
        leader_epoch: found.leader_epoch,
        replica_nodes: found.replica_nodes,
        isr_nodes: found.isr_nodes,
        offline_replicas: found.offline_replicas,
        eligible_leader_replicas: ids(&stored.eligible),
        last_known_elr: ids(&stored.last_members),
    })
}
