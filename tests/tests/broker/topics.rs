//! Creating, growing and deleting topics.

use larch_protocol::wire::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use larch_protocol::wire::delete_topics_request::DeleteTopicState;
use larch_protocol::wire::{FetchRequest, Uuid};
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::{batch, request};
use larch_tests::{Broker, Larch, wait_until};

use crate::support::*;

on_both!(
    a_bad_topic_name_is_refused,
    the_longest_topic_name_works,
    an_impossible_topic_is_refused,
    minus_one_means_the_default_number_of_partitions_and_replicas,
    replicas_can_be_assigned_by_hand,
    validate_only_changes_nothing,
    partitions_can_only_be_added,
    a_topic_is_deleted_by_its_id,
    a_topic_created_again_starts_empty_with_a_new_id,
);

fn a_bad_topic_name_is_refused(broker: &dyn Broker, _: &str) {
    let mut connection = broker.connect();
    for name in ["", ".", "..", "a/b", "../up", "a b", "caf\u{e9}", "nul\0", &"x".repeat(250)] {
        let refused = connection.call(&request::create_topic(name, 1, &[]), 7).topics.remove(0);
        assert_eq!(ErrorCode(refused.error_code), ErrorCode::INVALID_TOPIC_EXCEPTION, "{name:?}");
        assert!(refused.error_message.is_some_and(|message| !message.is_empty()));
        assert!(!topic_names(&mut connection).contains(&name.into()));
    }
}

fn the_longest_topic_name_works(broker: &dyn Broker, prefix: &str) {
    let topic = format!("{prefix:x<249}");
    let mut connection = with_topic(broker, &topic, &[]);
    connection.produce(&topic, 0, batch(["a"])).unwrap();
    assert_eq!(connection.read_values(&topic, 0), ["a"]);
    delete_topic(&mut connection, &topic, 6);
    connection.create_topic(&topic, 1, &[]);
    assert_eq!(connection.produce(&topic, 0, batch(["b"])), Ok(0));
}

fn an_impossible_topic_is_refused(broker: &dyn Broker, topic: &str) {
    let mut connection = broker.connect();
    let mut create = |change: fn(&mut CreatableTopic)| {
        let mut request = request::create_topic(topic, -1, &[]);
        change(&mut request.topics[0]);
        ErrorCode(connection.call(&request, 7).topics[0].error_code)
    };
    assert_eq!(create(|t| t.num_partitions = 0), ErrorCode::INVALID_PARTITIONS);
    assert_eq!(create(|t| t.num_partitions = -2), ErrorCode::INVALID_PARTITIONS);
    assert!(create(|t| t.num_partitions = i32::MAX).is_error());
    assert_eq!(create(|t| t.replication_factor = 0), ErrorCode::INVALID_REPLICATION_FACTOR);
    assert_eq!(create(|t| t.replication_factor = 2), ErrorCode::INVALID_REPLICATION_FACTOR);
    let bad_assignment = ErrorCode::INVALID_REPLICA_ASSIGNMENT;
    assert_eq!(create(|t| t.assignments = vec![assign(0, &[2])]), bad_assignment);
    assert_eq!(create(|t| t.assignments = vec![assign(0, &[1, 1])]), bad_assignment);
    assert_eq!(create(|t| t.assignments = vec![assign(0, &[])]), bad_assignment);
    assert_eq!(create(|t| t.assignments = vec![assign(1, &[1])]), bad_assignment);
    let both =
        |t: &mut CreatableTopic| (t.num_partitions, t.assignments) = (1, vec![assign(0, &[1])]);
    assert_eq!(create(both), ErrorCode::INVALID_REQUEST);
    assert_eq!(create(|_| ()), ErrorCode::NONE);
    assert_eq!(create(|_| ()), ErrorCode::TOPIC_ALREADY_EXISTS);
}

fn minus_one_means_the_default_number_of_partitions_and_replicas(broker: &dyn Broker, topic: &str) {
    let created = broker.connect().call(&request::create_topic(topic, -1, &[]), 7).topics.remove(0);
    assert_eq!((created.error_code, created.num_partitions, created.replication_factor), (0, 1, 1));
}

fn replicas_can_be_assigned_by_hand(broker: &dyn Broker, topic: &str) {
    let mut connection = broker.connect();
    let mut request = request::create_topic(topic, -1, &[]);
    request.topics[0].assignments = vec![assign(1, &[1]), assign(0, &[1])];
    assert_eq!(connection.call(&request, 7).topics[0].error_code, 0);
    connection.wait_served(topic, 0..2);
    assert_eq!(describe(&mut connection, topic).partitions.len(), 2);
}

fn validate_only_changes_nothing(broker: &dyn Broker, topic: &str) {
    let mut connection = broker.connect();
    let mut create = request::create_topic(topic, 5, &[]);
    create.validate_only = true;
    assert_eq!(connection.call(&create, 7).topics[0].error_code, 0);
    connection.create_topic(topic, 1, &[]);

    let mut grow = create_partitions(topic, 5);
    grow.validate_only = true;
    assert_eq!(connection.call(&grow, 3).results[0].error_code, 0);
    let mut alter = alter_config(topic, "retention.ms", SET, Some("1"));
    alter.validate_only = true;
    assert_eq!(connection.call(&alter, 1).responses[0].error_code, 0);
    let mut replace = replace_configs(topic, &[("retention.ms", "1")]);
    replace.validate_only = true;
    assert_eq!(connection.call(&replace, 2).responses[0].error_code, 0);

    // Changes apply in order, so once this one shows, any earlier one would too.
    set_config(&mut connection, topic, "retention.bytes", "1000000");
    assert_eq!(describe(&mut connection, topic).partitions.len(), 1);
    assert_eq!(config(&mut connection, topic, "retention.ms").0, "604800000");
}

fn partitions_can_only_be_added(broker: &dyn Broker, topic: &str) {
    let mut connection = broker.connect();
    connection.create_topic(topic, 2, &[]);
    connection.produce(topic, 1, batch(["kept"])).unwrap();
    let mut grow = |topic, count| {
        ErrorCode(connection.call(&create_partitions(topic, count), 3).results[0].error_code)
    };
    assert_eq!(grow(topic, 1), ErrorCode::INVALID_PARTITIONS);
    assert_eq!(grow(topic, 2), ErrorCode::INVALID_PARTITIONS);
    assert_eq!(grow("missing", 2), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(grow(topic, 3), ErrorCode::NONE);
    connection.wait_served(topic, 0..3);
    assert_eq!(connection.read_values(topic, 1), ["kept"]);
}

fn a_topic_is_deleted_by_its_id(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let by_name = connection.call(&delete_topics("missing", 6), 6).responses.remove(0);
    assert_eq!(ErrorCode(by_name.error_code), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);

    let id = describe(&mut connection, topic).topic_id;
    let mut delete = |topic_id| {
        let mut request = delete_topics(topic, 6);
        request.topics = vec![message!(DeleteTopicState { name: None, topic_id })];
        ErrorCode(connection.call(&request, 6).responses[0].error_code)
    };
    assert_eq!(delete(Uuid::from_bytes([7; 16])), ErrorCode::UNKNOWN_TOPIC_ID);
    assert_eq!(delete(id), ErrorCode::NONE);
    wait_until("the topic to go", || !topic_names(&mut connection).contains(&topic.into()));
}

fn a_topic_created_again_starts_empty_with_a_new_id(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[("retention.ms", "99999999")]);
    for round in 0..5 {
        assert_eq!(connection.produce(topic, 0, batch([round.to_string()])), Ok(0));
        assert_eq!(connection.read_values(topic, 0), [round.to_string()]);
        let old_id = describe(&mut connection, topic).topic_id;
        delete_topic(&mut connection, topic, 6);
        connection.create_topic(topic, 1, &[]);
        assert_ne!(describe(&mut connection, topic).topic_id, old_id);
    }
    assert_eq!(config(&mut connection, topic, "retention.ms").0, "604800000");
}

#[test]
fn deleting_a_topic_frees_its_files_and_ends_the_fetches_that_wait_on_it() {
    let larch = Larch::start();
    let mut connection = with_topic(&larch, "doomed", &[]);
    connection.produce("doomed", 0, batch(["a"])).unwrap();
    assert_eq!(larch.segments("doomed", 0).len(), 1);
    let mut waiting = larch.connect();
    let mut fetch = request::fetch("doomed", [(0, 1)]);
    fetch.max_wait_ms = FOREVER_MS;
    waiting.send(&fetch, 12);
    wait_metric(&larch, "larch_waiting_fetches", 1);

    delete_topic(&mut connection, "doomed", 6);
    let error = ErrorCode(waiting.receive::<FetchRequest>().responses[0].partitions[0].error_code);
    assert!(error.is_retriable(), "{error:?}");
    wait_until("the segments to go, wherever they were moved to", || {
        let files = files_under(&larch.log_dirs()[0]);
        !files.iter().any(|file| file.extension().is_some_and(|extension| extension == "log"))
    });
}

#[test]
fn a_kill_just_after_creating_a_topic_again_brings_back_none_of_the_old_one() {
    let mut larch = Larch::start();
    let mut connection = with_topic(&larch, "twice", &[]);
    connection.produce("twice", 0, batch(["old", "old"])).unwrap();
    delete_topic(&mut connection, "twice", 6);
    assert_eq!(connection.call(&request::create_topic("twice", 2, &[]), 7).topics[0].error_code, 0);
    larch.kill();
    larch.restart();

    let mut connection = larch.connect();
    assert_eq!(describe(&mut connection, "twice").partitions.len(), 2);
    assert_eq!(connection.produce("twice", 0, batch(["new"])), Ok(0));
    assert_eq!(connection.read_values("twice", 0), ["new"]);
}

fn assign(partition_index: i32, brokers: &[i32]) -> CreatableReplicaAssignment {
    message!(CreatableReplicaAssignment { partition_index, broker_ids: brokers.into() })
}
