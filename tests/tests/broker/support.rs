//! Requests and checks that several subjects share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use bytes::Bytes;
use larch_protocol::compression::Codec;
use larch_protocol::wire::create_partitions_request::CreatePartitionsTopic;
use larch_protocol::wire::delete_topics_request::DeleteTopicState;
use larch_protocol::wire::describe_configs_request::DescribeConfigsResource;
use larch_protocol::wire::describe_configs_response::DescribeConfigsResourceResult;
use larch_protocol::wire::metadata_response::MetadataResponseTopic;
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::request::{self, TIMEOUT_MS};
use larch_tests::raw::{Connection, Record, batch_of};
use larch_tests::{Broker, Larch, LarchBuilder, program, wait_until};

/// Kinds of resource that have configs.
pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;

/// Operations of IncrementalAlterConfigs.
pub const SET: i8 = 0;
pub const DELETE: i8 = 1;

/// A wait that outlasts any test, so that only an event can end it.
pub const FOREVER_MS: i32 = 3_600_000;

/// Connects, and creates a topic with one partition.
#[track_caller]
pub fn with_topic(broker: &dyn Broker, topic: &str, configs: &[(&str, &str)]) -> Connection {
    let mut connection = broker.connect();
    connection.create_topic(topic, 1, configs);
    connection
}

/// A batch with a record for each timestamp.
pub fn batch_at(timestamps: &[i64], codec: Codec) -> Bytes {
    let records: Vec<_> = timestamps.iter().map(|&at| Record::at(at, at.to_string())).collect();
    batch_of(&records, codec, None)
}

/// Bytes that differ with `seed` and do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The error and first offset in the reply to a Produce for one partition.
pub fn produced(reply: &ProduceResponse) -> (ErrorCode, i64) {
    let partition = &reply.responses[0].partition_responses[0];
    (ErrorCode(partition.error_code), partition.base_offset)
}

/// The records for each partition in the reply to a Fetch for one topic. None is null or in error.
#[track_caller]
pub fn fetched(reply: &FetchResponse) -> Vec<Bytes> {
    assert_eq!(reply.error_code, 0);
    let records = |partition: &fetch_response::PartitionData| {
        assert_eq!(ErrorCode(partition.error_code), ErrorCode::NONE);
        partition.records.clone().expect("records are never null")
    };
    reply.responses[0].partitions.iter().map(records).collect()
}

/// A topic's metadata. Asking does not create it.
pub fn describe(connection: &mut Connection, topic: &str) -> MetadataResponseTopic {
    connection.call(&request::metadata(&[topic], false), 12).topics.remove(0)
}

/// The names of all topics.
pub fn topic_names(connection: &mut Connection) -> Vec<String> {
    let reply = connection.call(&message!(MetadataRequest { topics: None }), 12);
    reply.topics.into_iter().map(|topic| topic.name.unwrap().to_string()).collect()
}

pub fn create_partitions(topic: &str, count: i32) -> CreatePartitionsRequest {
    let topic = message!(CreatePartitionsTopic { name: topic.into(), count, assignments: None });
    message!(CreatePartitionsRequest { topics: vec![topic], timeout_ms: TIMEOUT_MS })
}

pub fn delete_topics(topic: &str, version: i16) -> DeleteTopicsRequest {
    let mut request = message!(DeleteTopicsRequest { timeout_ms: TIMEOUT_MS });
    if version >= 6 {
        request.topics = vec![message!(DeleteTopicState { name: Some(topic.into()) })];
    } else {
        request.topic_names = vec![topic.into()];
    }
    request
}

/// Deletes a topic, and waits until it is gone from the metadata.
#[track_caller]
pub fn delete_topic(connection: &mut Connection, topic: &str, version: i16) {
    let reply = connection.call(&delete_topics(topic, version), version);
    assert_eq!(reply.responses[0].error_code, 0, "{reply:?}");
    assert_eq!(reply.responses[0].name.as_deref(), Some(topic));
    wait_until("the topic to go", || {
        ErrorCode(describe(connection, topic).error_code) == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    });
}

/// Asks for all of a resource's configs.
pub fn describe_configs(resource_type: i8, name: &str) -> DescribeConfigsRequest {
    let resource = message!(DescribeConfigsResource {
        resource_type,
        resource_name: name.into(),
        configuration_keys: None,
    });
    message!(DescribeConfigsRequest { resources: vec![resource] })
}

/// Finds one config in a reply.
#[track_caller]
pub fn config_in(reply: &DescribeConfigsResponse, name: &str) -> DescribeConfigsResourceResult {
    let found = reply.results[0].configs.iter().find(|config| &*config.name == name);
    found.unwrap_or_else(|| panic!("no {name} in {reply:?}")).clone()
}

/// The value and source of a topic's config.
#[track_caller]
pub fn config(connection: &mut Connection, topic: &str, name: &str) -> (String, i8) {
    let config = config_in(&connection.call(&describe_configs(TOPIC, topic), 4), name);
    (config.value.unwrap().to_string(), config.config_source)
}

/// Replaces all of a topic's configs.
pub fn replace_configs(topic: &str, configs: &[(&str, &str)]) -> AlterConfigsRequest {
    use alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let config = |&(name, value): &(&str, &str)| {
        message!(AlterableConfig { name: name.into(), value: Some(value.into()) })
    };
    let resource = message!(AlterConfigsResource {
        resource_type: TOPIC,
        resource_name: topic.into(),
        configs: configs.iter().map(config).collect(),
    });
    message!(AlterConfigsRequest { resources: vec![resource] })
}

/// Changes one of a topic's configs.
pub fn alter_config(
    topic: &str,
    name: &str,
    config_operation: i8,
    value: Option<&str>,
) -> IncrementalAlterConfigsRequest {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let config = message!(AlterableConfig {
        name: name.into(),
        config_operation,
        value: value.map(Into::into)
    });
    let resource = message!(AlterConfigsResource {
        resource_type: TOPIC,
        resource_name: topic.into(),
        configs: vec![config],
    });
    message!(IncrementalAlterConfigsRequest { resources: vec![resource] })
}

/// Sets one of a topic's configs, and waits until it is reported.
#[track_caller]
pub fn set_config(connection: &mut Connection, topic: &str, name: &str, value: &str) {
    let reply = connection.call(&alter_config(topic, name, SET, Some(value)), 1);
    assert_eq!(reply.responses[0].error_code, 0, "{reply:?}");
    wait_config(connection, topic, name, value);
}

#[track_caller]
pub fn wait_config(connection: &mut Connection, topic: &str, name: &str, value: &str) {
    wait_until(&format!("{name} to be {value}"), || config(connection, topic, name).0 == value);
}

pub fn init_producer_id() -> InitProducerIdRequest {
    message!(InitProducerIdRequest { transactional_id: None, transaction_timeout_ms: TIMEOUT_MS })
}

/// The broker's program, for its offline commands.
pub fn larch_broker() -> Command {
    Command::new(program("larch-broker"))
}

/// Every file below `dir`.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// Waits until a metric has this value.
#[track_caller]
pub fn wait_metric(larch: &Larch, name: &str, value: usize) {
    wait_until(&format!("{name} to be {value}"), || larch.metric(name, &[]) == Some(value as f64));
}

/// Runs `work` against a broker under strace. Returns those of `calls` that succeeded, a line
/// each in the order in which they ended, with the path or address behind each descriptor.
pub fn trace(setup: LarchBuilder, calls: &str, work: impl FnOnce(&Larch)) -> Vec<String> {
    let output = tempfile::NamedTempFile::new().unwrap();
    let strace = ["strace", "-f", "--seccomp-bpf", "-z", "-yy", "-s0", "-e", calls, "-o"];
    let mut larch = setup.wrapper(strace.into_iter().chain(output.path().to_str())).start();
    work(&larch);
    larch.stop();
    fs::read_to_string(output.path()).unwrap().lines().map(String::from).collect()
}

/// How a line of [`trace`] shows the broker's end of a connection.
pub fn traced_socket(connection: &Connection) -> String {
    format!("->{}]", connection.socket().local_addr().unwrap())
}
