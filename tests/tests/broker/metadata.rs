//! Which topics and addresses Metadata reports, and when asking creates a topic.

use larch_protocol::wire::metadata_request::MetadataRequestTopic;
use larch_protocol::wire::{DescribeClusterRequest, MetadataRequest, Uuid};
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::{batch, request};
use larch_tests::{Broker, Larch, Transport};

use crate::support::*;

on_both!(
    null_asks_for_all_topics_and_empty_for_none_except_in_version_0,
    a_client_is_told_the_address_of_the_listener_that_it_used,
    a_topic_is_found_by_its_id,
    only_metadata_that_allows_it_creates_a_topic,
    a_topic_with_a_bad_name_is_not_auto_created,
);

fn null_asks_for_all_topics_and_empty_for_none_except_in_version_0(
    broker: &dyn Broker,
    topic: &str,
) {
    let mut connection = with_topic(broker, topic, &[]);
    let mut lists = |topics, version| {
        let reply = connection.call(&message!(MetadataRequest { topics }), version);
        reply.topics.iter().any(|listed| listed.name.as_deref() == Some(topic))
    };
    assert!(lists(Some(Vec::new()), 0));
    for version in 1..=12 {
        assert!(lists(None, version), "v{version}");
        assert!(!lists(Some(Vec::new()), version), "v{version}");
    }
}

fn a_client_is_told_the_address_of_the_listener_that_it_used(broker: &dyn Broker, _: &str) {
    for transport in Transport::BOTH {
        let mut connection = broker.connect_over(transport);
        let node = connection.call(&request::metadata(&[], false), 12).brokers.remove(0);
        assert_eq!(format!("{}:{}", node.host, node.port), broker.address(transport));
        let node = connection.call(&DescribeClusterRequest::default(), 2).brokers.remove(0);
        assert_eq!(format!("{}:{}", node.host, node.port), broker.address(transport));
    }
}

fn a_topic_is_found_by_its_id(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let id = describe(&mut connection, topic).topic_id;
    let mut find = |topic_id| {
        let topics = Some(vec![message!(MetadataRequestTopic { topic_id, name: None })]);
        connection.call(&message!(MetadataRequest { topics }), 12).topics.remove(0)
    };
    assert_eq!(find(id).name.as_deref(), Some(topic));
    let unknown = find(Uuid::from_bytes([7; 16]));
    assert_eq!(ErrorCode(unknown.error_code), ErrorCode::UNKNOWN_TOPIC_ID);
    assert_eq!(unknown.topic_id, Uuid::from_bytes([7; 16]));
}

fn only_metadata_that_allows_it_creates_a_topic(broker: &dyn Broker, topic: &str) {
    let mut connection = broker.connect();
    let unknown = ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
    assert_eq!(connection.produce(topic, 0, batch(["a"])), Err(unknown));
    assert_eq!(ErrorCode(connection.fetch(topic, 0, 0).error_code), unknown);
    assert_eq!(ErrorCode(describe(&mut connection, topic).error_code), unknown);
    assert!(!topic_names(&mut connection).contains(&topic.into()));

    connection.call(&request::metadata(&[topic], true), 12);
    connection.wait_served(topic, 0..1);
    assert_eq!(describe(&mut connection, topic).partitions.len(), 1);
    assert_eq!(connection.produce(topic, 0, batch(["a"])), Ok(0));
}

fn a_topic_with_a_bad_name_is_not_auto_created(broker: &dyn Broker, _: &str) {
    let mut connection = broker.connect();
    for name in ["..", "a/b", &"x".repeat(250)] {
        let reply = connection.call(&request::metadata(&[name], true), 12);
        assert_eq!(ErrorCode(reply.topics[0].error_code), ErrorCode::INVALID_TOPIC_EXCEPTION);
        assert!(!topic_names(&mut connection).contains(&name.into()));
    }
}

#[test]
fn clients_that_race_to_auto_create_get_one_topic_with_the_configured_partitions() {
    let larch = Larch::builder().toml("topics.partitions = 3").start();
    let mut connections = [(); 8].map(|()| larch.connect());
    for connection in &mut connections {
        connection.send(&request::metadata(&["auto"], true), 12);
    }
    for connection in &mut connections {
        let error = ErrorCode(connection.receive::<MetadataRequest>().topics[0].error_code);
        assert!(!error.is_error() || error.is_retriable(), "{error:?}");
    }
    let connection = &mut connections[0];
    connection.wait_served("auto", 0..3);
    assert_eq!(topic_names(connection), ["auto"]);
    assert_eq!(describe(connection, "auto").partitions.len(), 3);
}

#[test]
fn auto_creation_can_be_turned_off() {
    let larch = Larch::builder().toml("topics.auto_create = false").start();
    let mut connection = larch.connect();
    let reply = connection.call(&request::metadata(&["auto"], true), 12);
    assert_eq!(ErrorCode(reply.topics[0].error_code), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    connection.create_topic("asked-for", 1, &[]);
    assert_eq!(topic_names(&mut connection), ["asked-for"]);
}

#[test]
fn the_cluster_keeps_its_id_and_reports_the_rack() {
    let mut larch = Larch::builder().toml(r#"rack = "north""#).start();
    let before = larch.connect().call(&request::metadata(&[], false), 12);
    assert_eq!(before.brokers[0].rack.as_deref(), Some("north"));
    larch.restart();
    let after = larch.connect().call(&request::metadata(&[], false), 12);
    assert_eq!(after.cluster_id.unwrap(), before.cluster_id.unwrap());
}
