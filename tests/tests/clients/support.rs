//! What the clients' tests share.

use std::process::Command;

use larch_protocol::compression::Codec;
use larch_tests::locate::{checkout, python};
use larch_tests::raw::{Record, headers_in};
use larch_tests::{Broker, Cluster, ClusterBuilder, UNHURRIED};

/// Three voters, whose topics get three replicas. No slow moment moves a leader, since a producer
/// that is not idempotent would then repeat records.
pub fn three_nodes() -> ClusterBuilder {
    Cluster::builder(3).toml(UNHURRIED).toml("topics.replication_factor = 3")
}

/// Some clients send a batch as it is unless compression shrinks it, so records carry this.
pub fn compressible() -> String {
    "larch ".repeat(50)
}

/// A record's key, value or header value.
pub fn bytes(text: &str) -> Option<Vec<u8>> {
    Some(text.into())
}

/// The records in a topic's first partition, after checking that every batch is in `codec`.
#[track_caller]
pub fn stored_as(broker: &dyn Broker, topic: &str, codec: Codec) -> Vec<Record> {
    let mut connection = broker.connect_to_leader(topic, 0);
    for header in headers_in(&connection.read_batches(topic, 0)) {
        assert_eq!(header.codec().unwrap(), codec, "in {topic}");
    }
    connection.read_records(topic, 0)
}

/// Asserts that a client which takes the time from its clock wrote `expected` since `start_ms`.
#[track_caller]
pub fn assert_written_since(start_ms: i64, stored: &[Record], expected: &[Record]) {
    let since = start_ms..=larch_protocol::now_ms();
    assert!(stored.iter().all(|record| since.contains(&record.timestamp)), "{stored:?}");
    let timeless = stored.iter().map(|record| Record { timestamp: 0, ..record.clone() });
    assert_eq!(Vec::from_iter(timeless), expected);
}

/// One of the Python scripts in this folder.
pub fn script(name: &str) -> Command {
    let mut python = python();
    python.arg(checkout().join("tests/tests/clients").join(name));
    python
}
