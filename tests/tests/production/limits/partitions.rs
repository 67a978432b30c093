//! `limits.partitions`.

use larch_protocol::wire::create_partitions_request::CreatePartitionsTopic;
use larch_protocol::wire::{CreatePartitionsRequest, DeleteTopicsRequest};
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::Connection;
use larch_tests::raw::request::{self, TIMEOUT_MS};
use larch_tests::{Broker, Larch};

fn grow(client: &mut Connection, topic: &str, count: i32) -> ErrorCode {
    let topic = message!(CreatePartitionsTopic { name: topic.into(), count, assignments: None });
    let request = message!(CreatePartitionsRequest { topics: vec![topic], timeout_ms: TIMEOUT_MS });
    ErrorCode(client.call(&request, 3).results[0].error_code)
}

#[test]
fn no_way_of_making_partitions_passes_the_limit() {
    let larch = Larch::builder().toml("limits.partitions = 5").start();
    let mut client = larch.connect();
    client.create_topic("a", 3, &[]);

    let refused = client.call(&request::create_topic("b", 3, &[]), 7).topics.remove(0);
    assert_eq!(ErrorCode(refused.error_code), ErrorCode::POLICY_VIOLATION);
    assert!(refused.error_message.as_ref().unwrap().contains("limits.partitions"), "{refused:?}");
    assert_eq!(grow(&mut client, "a", 6), ErrorCode::POLICY_VIOLATION);
    assert_eq!(grow(&mut client, "a", 5), ErrorCode::NONE);
    let on_first_use = client.call(&request::metadata(&["b"], true), 12).topics.remove(0);
    assert_eq!(ErrorCode(on_first_use.error_code), ErrorCode::POLICY_VIOLATION);

    let topic_names = vec!["a".into()];
    client.call(&message!(DeleteTopicsRequest { topic_names, timeout_ms: TIMEOUT_MS }), 5);
    client.create_topic("b", 5, &[]);
}
