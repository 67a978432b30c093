//! Compacted topics, as a client sees them.

use larch_protocol::ErrorCode;
use larch_protocol::compression::Codec;
use larch_tests::raw::keyed::{self, COMPACT_SOON};
use larch_tests::raw::{Connection, Record, batch_of, request};
use larch_tests::{Broker, Larch, Run, wait_for_ok, wait_until};

use crate::support::*;

on_both!(
    records_without_a_key_are_named_and_their_batch_is_refused,
    only_a_topic_that_also_deletes_can_be_trimmed,
);

const COMPACT: (&str, &str) = ("cleanup.policy", "compact");

#[track_caller]
fn wait_records(connection: &mut Connection, topic: &str, expected: &[(i64, &str)]) {
    wait_for_ok(&format!("{topic} to hold {expected:?}"), || {
        let found = keyed::records(&connection.read_batches(topic, 0));
        if found == keyed::at(expected) { Ok(()) } else { Err(format!("{found:?}")) }
    });
}

fn records_without_a_key_are_named_and_their_batch_is_refused(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[COMPACT]);
    let with = |key: Option<&str>| Record { key: key.map(Vec::from), ..Record::new("v") };
    let batch = batch_of(&[Some("k"), None, Some(""), None].map(with), Codec::None, None);
    let reply = connection.call(&request::produce(topic, [(0, batch)]), 11);
    let reply = &reply.responses[0].partition_responses[0];
    let named: Vec<_> = reply.record_errors.iter().map(|it| it.batch_index).collect();
    assert_eq!((ErrorCode(reply.error_code), named), (ErrorCode::INVALID_RECORD, vec![1, 3]));
    assert_eq!(connection.offsets(topic, 0), 0..0);
}

fn only_a_topic_that_also_deletes_can_be_trimmed(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[COMPACT]);
    connection.produce(topic, 0, keyed::batch(["a=1", "b=2"])).unwrap();
    assert_eq!(connection.delete_records(topic, 0, 1), Err(ErrorCode::POLICY_VIOLATION));
    set_config(&mut connection, topic, "cleanup.policy", "compact,delete");
    wait_until("the trim to be allowed", || connection.delete_records(topic, 0, 1) == Ok(1));
}

#[test]
fn the_last_value_of_each_key_stays_at_its_offset_and_tombstones_go_in_their_time() {
    let mut larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &COMPACT_SOON);
    for records in [&["a=1", "b=1", "c=1"][..], &["a=2"], &["c", "a=3"], &["d=1"]] {
        connection.produce("t", 0, keyed::batch(records)).unwrap();
    }
    let mut expected = vec![(1, "b=1"), (4, "c"), (5, "a=3"), (6, "d=1")];
    wait_records(&mut connection, "t", &expected);

    larch.kill();
    larch.restart();
    let mut connection = larch.connect();
    assert_eq!(keyed::records(&connection.read_batches("t", 0)), keyed::at(&expected));
    set_config(&mut connection, "t", "delete.retention.ms", "0");
    expected.remove(1);
    wait_records(&mut connection, "t", &expected);
    assert_eq!(connection.offsets("t", 0), 0..7);

    larch.stop();
    larch_broker().arg("verify").arg(&larch.log_dirs()[0]).run().success();
}

#[test]
fn retention_acts_on_a_compacted_topic_only_if_its_policy_says_so() {
    let larch = Larch::start();
    let mut connection =
        with_topic(&larch, "t", &[&COMPACT_SOON[..], &[("retention.ms", "1")]].concat());
    connection.produce("t", 0, keyed::batch(["a=1", "a=2"])).unwrap();
    wait_records(&mut connection, "t", &[(1, "a=2")]);
    assert_eq!(connection.offsets("t", 0), 0..2);
    set_config(&mut connection, "t", "cleanup.policy", "compact,delete");
    wait_until("retention to act", || connection.offsets("t", 0) == (2..2));
}

#[test]
fn compaction_reads_no_faster_than_its_rate() {
    let larch = Larch::builder().toml("limits.compaction_rate = '100KiB'").start();
    let mut connection = with_topic(&larch, "t", &[]);
    let value = "v".repeat(100 << 10);
    for _ in 0..3 {
        connection.produce("t", 0, keyed::batch([format!("k={value}")])).unwrap();
    }
    let began = std::time::Instant::now();
    COMPACT_SOON.iter().for_each(|(name, value)| set_config(&mut connection, "t", name, value));
    wait_until("two of the three to go", || connection.read_records("t", 0).len() == 1);
    // It has read them all once before it can drop any.
    assert!(began.elapsed().as_millis() > 2900, "{:?}", began.elapsed());
}
