//! Ordinary requests, for a test to send as they are or to change first.

use bytes::Bytes;
use larch_protocol::message;
use larch_protocol::wire::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use larch_protocol::wire::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use larch_protocol::wire::fetch_request::{FetchPartition, FetchTopic};
use larch_protocol::wire::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use larch_protocol::wire::metadata_request::MetadataRequestTopic;
use larch_protocol::wire::produce_request::{PartitionProduceData, TopicProduceData};
use larch_protocol::wire::{
    CreateTopicsRequest, DeleteRecordsRequest, FetchRequest, ListOffsetsRequest, MetadataRequest,
    ProduceRequest,
};

/// How long a broker may work on a request.
pub const TIMEOUT_MS: i32 = 50_000;
/// The ListOffsets timestamp that asks for the end of the log.
pub const LATEST: i64 = -1;
/// The ListOffsets timestamp that asks for the start of the log.
pub const EARLIEST: i64 = -2;

/// Creates a topic with the default number of replicas.
pub fn create_topic(name: &str, partitions: i32, configs: &[(&str, &str)]) -> CreateTopicsRequest {
    let config = |&(name, value): &(&str, &str)| {
        message!(CreatableTopicConfig { name: name.into(), value: Some(value.into()) })
    };
    let topic = message!(CreatableTopic {
        name: name.into(),
        num_partitions: partitions,
        replication_factor: -1,
        configs: configs.iter().map(config).collect(),
    });
    message!(CreateTopicsRequest { topics: vec![topic], timeout_ms: TIMEOUT_MS })
}

/// Describes these topics. Before version 4, `create` must be true.
pub fn metadata(topics: &[&str], create: bool) -> MetadataRequest {
    let topic = |&name: &&str| message!(MetadataRequestTopic { name: Some(name.into()) });
    let topics = Some(topics.iter().map(topic).collect());
    message!(MetadataRequest { topics, allow_auto_topic_creation: create })
}

/// Writes a batch to each of these partitions, with `acks=all`.
pub fn produce(topic: &str, batches: impl IntoIterator<Item = (i32, Bytes)>) -> ProduceRequest {
    let partition = |(index, batch)| message!(PartitionProduceData { index, records: Some(batch) });
    let partition_data = batches.into_iter().map(partition).collect();
    let topic = message!(TopicProduceData { name: topic.into(), partition_data });
    message!(ProduceRequest { acks: -1, timeout_ms: TIMEOUT_MS, topic_data: vec![topic] })
}

/// Reads up to 8 MiB from these partitions and offsets, without waiting.
pub fn fetch(topic: &str, offsets: impl IntoIterator<Item = (i32, i64)>) -> FetchRequest {
    let max_bytes = 8 << 20;
    let partition = |(partition, fetch_offset)| {
        message!(FetchPartition { partition, fetch_offset, partition_max_bytes: max_bytes })
    };
    let partitions = offsets.into_iter().map(partition).collect();
    let topic = message!(FetchTopic { topic: topic.into(), partitions });
    message!(FetchRequest { max_bytes, min_bytes: 1, topics: vec![topic] })
}

/// Asks for the first offset at or after `timestamp`.
pub fn list_offsets(topic: &str, partition_index: i32, timestamp: i64) -> ListOffsetsRequest {
    let partitions = vec![message!(ListOffsetsPartition { partition_index, timestamp })];
    let topics = vec![message!(ListOffsetsTopic { name: topic.into(), partitions })];
    message!(ListOffsetsRequest { replica_id: -1, topics })
}

/// Drops the records before `offset`.
pub fn delete_records(topic: &str, partition_index: i32, offset: i64) -> DeleteRecordsRequest {
    let partitions = vec![message!(DeleteRecordsPartition { partition_index, offset })];
    let topics = vec![message!(DeleteRecordsTopic { name: topic.into(), partitions })];
    message!(DeleteRecordsRequest { topics, timeout_ms: TIMEOUT_MS })
}
