//! `__consumer_offsets`.

use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::batch;
use larch_tests::{Broker, Larch, wait_until};

use super::support::Group;
use crate::support::*;

const OFFSETS: &str = "__consumer_offsets";

on_both!(the_offsets_topic_is_internal_compacted_and_closed_to_producers);

fn the_offsets_topic_is_internal_compacted_and_closed_to_producers(
    broker: &dyn Broker,
    name: &str,
) {
    let (_group, mut connection) = (Group::new(broker, name, 1), broker.connect());
    assert!(describe(&mut connection, OFFSETS).is_internal);
    assert!(!describe(&mut connection, name).is_internal);
    assert_eq!(config(&mut connection, OFFSETS, "cleanup.policy").0, "compact");
    let refused = Err(ErrorCode::INVALID_TOPIC_EXCEPTION);
    assert_eq!(connection.produce(OFFSETS, 0, batch(["a"])), refused);
    assert_eq!(connection.delete_records(OFFSETS, 0, 0), refused);
}

#[test]
fn the_offsets_topic_is_made_on_first_need_and_can_be_read_but_not_deleted_or_grown() {
    let larch = Larch::start();
    let mut connection = larch.connect();
    assert_eq!(topic_names(&mut connection), [""; 0]);
    let group = Group::new(&larch, "hello", 1);
    assert_eq!(group.commit(0, 5), ErrorCode::NONE);
    // Java's hash of the group's name.
    let records = connection.read_records(OFFSETS, 99_162_322 % 16);
    assert!(records.len() == 1 && records[0].key.as_ref().unwrap().starts_with(b"L\x01"));

    let mut by_id = delete_topics(OFFSETS, 6);
    (by_id.topics[0].name, by_id.topics[0].topic_id) =
        (None, describe(&mut connection, OFFSETS).topic_id);
    let codes = [
        connection.call(&delete_topics(OFFSETS, 6), 6).responses[0].error_code,
        connection.call(&by_id, 6).responses[0].error_code,
        connection.call(&create_partitions(OFFSETS, 50), 3).results[0].error_code,
    ];
    assert_eq!(codes, [ErrorCode::INVALID_REQUEST.0; 3]);
    assert_eq!(group.offsets(), [(0, 5)]);
}

#[test]
fn there_is_no_coordinator_until_the_offsets_topic_can_have_all_its_replicas() {
    let larch = Larch::builder().toml("[topics]\nreplication_factor = 2").start();
    let found = larch.connect().call(&message!(FindCoordinatorRequest { key: "g".into() }), 3);
    assert_eq!(ErrorCode(found.error_code), ErrorCode::COORDINATOR_NOT_AVAILABLE);
    assert!(found.error_message.unwrap().contains(OFFSETS));
    assert_eq!(topic_names(&mut larch.connect()), [""; 0]);
    let group = Group { broker: &larch, name: "g" };
    assert_eq!(group.classic().try_join(), ErrorCode::NOT_COORDINATOR);
}

#[test]
fn a_share_group_has_no_coordinator() {
    let larch = Larch::start();
    let request = message!(FindCoordinatorRequest { key: "t".into(), key_type: 2 });
    let found = Group::new(&larch, "t", 1).call(request, 3);
    assert_eq!(ErrorCode(found.error_code), ErrorCode::COORDINATOR_NOT_AVAILABLE);
}

#[test]
fn groups_load_from_a_log_that_has_been_compacted() {
    let mut larch = Larch::start();
    let (group, shard) = (Group::new(&larch, "hello", 3), 99_162_322 % 16);
    let mut connection = larch.connect();
    set_config(&mut connection, OFFSETS, "segment.bytes", "1048576");
    // One batch, of which compaction will leave a third.
    let mut first = group.commit_request(0, 1);
    first.topics[0].partitions =
        [0, 1, 2].map(|it| group.commit_request(it, 1).topics[0].partitions[0].clone()).into();
    assert_eq!([group.send_commit(first, 9), group.delete_offset(2)], [ErrorCode::NONE; 2]);
    for offset in 0..300 {
        let mut request = group.commit_request(0, offset);
        request.topics[0].partitions[0].committed_metadata = Some("m".repeat(4000).into());
        connection.send(&request, 9);
    }
    for _ in 0..300 {
        assert_eq!(
            connection.receive::<OffsetCommitRequest>().topics[0].partitions[0].error_code,
            0
        );
    }
    wait_until("compaction", || connection.read_records(OFFSETS, shard).len() < 100);

    larch.kill();
    larch.restart();
    assert_eq!(Group { broker: &larch, name: "hello" }.served().offsets(), [(0, 299), (1, 1)]);
}
