//! Finding offsets by time and by leader epoch, and moving the start of a log.

use larch_protocol::compression::Codec;
use larch_protocol::wire::OffsetForLeaderEpochRequest;
use larch_protocol::wire::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::request::{self, EARLIEST, LATEST};
use larch_tests::raw::{Connection, batch};
use larch_tests::{Broker, Larch};

use crate::support::*;

const MAX_TIMESTAMP: i64 = -3;
/// These tests use small timestamps, which would be long past retention.
const KEEP: (&str, &str) = ("retention.ms", "-1");

on_both!(
    an_empty_partition_has_ends_and_no_times,
    a_time_finds_the_first_record_at_or_after_it,
    the_max_timestamp_finds_the_first_record_that_has_it,
    deleting_records_moves_the_start,
);

/// The offset and timestamp that ListOffsets finds.
#[track_caller]
fn find(connection: &mut Connection, topic: &str, timestamp: i64) -> (i64, i64) {
    let reply = connection.call(&request::list_offsets(topic, 0, timestamp), 7);
    let found = &reply.topics[0].partitions[0];
    assert_eq!(ErrorCode(found.error_code), ErrorCode::NONE);
    (found.offset, found.timestamp)
}

/// Writes batches of three records, in every codec, whose times mostly rise. Returns the times.
fn write_times(connection: &mut Connection, topic: &str, batches: usize) -> Vec<i64> {
    let mut random = fastrand::Rng::with_seed(1);
    let times: Vec<_> =
        (0..3 * batches as i64).map(|n| 100 + 2 * n + random.i64(-15..15)).collect();
    for (times, &codec) in times.chunks(3).zip(Codec::ALL.iter().cycle()) {
        connection.produce(topic, 0, batch_at(times, codec)).unwrap();
    }
    times
}

/// Holds the answer for every time against a scan of `times` from `start` on.
#[track_caller]
fn assert_every_time_is_found(
    connection: &mut Connection,
    topic: &str,
    times: &[i64],
    start: usize,
) {
    for wanted in 80..=times.iter().max().unwrap() + 1 {
        let mut records = (0..).zip(times.iter().copied()).skip(start);
        let first = records.find(|&(_, time)| time >= wanted).unwrap_or((-1, -1));
        assert_eq!(find(connection, topic, wanted), first, "at or after {wanted}");
    }
}

fn an_empty_partition_has_ends_and_no_times(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let found = [EARLIEST, LATEST, MAX_TIMESTAMP, 0].map(|time| find(&mut connection, topic, time));
    assert_eq!(found, [(0, -1), (0, -1), (-1, -1), (-1, -1)]);
    assert_eq!(
        connection.list_offset(topic, 1, LATEST),
        Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    );
}

fn a_time_finds_the_first_record_at_or_after_it(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[KEEP]);
    let times = write_times(&mut connection, topic, 20);
    assert_every_time_is_found(&mut connection, topic, &times, 0);
}

fn the_max_timestamp_finds_the_first_record_that_has_it(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[KEEP]);
    for (times, codec) in
        [([5, 7, 6], Codec::None), ([8, 9, 9], Codec::Gzip), ([9, 1, 2], Codec::None)]
    {
        connection.produce(topic, 0, batch_at(&times, codec)).unwrap();
    }
    assert_eq!(find(&mut connection, topic, MAX_TIMESTAMP), (4, 9));
}

fn deleting_records_moves_the_start(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    for values in [["a", "b", "c"], ["d", "e", "f"]] {
        connection.produce(topic, 0, batch(values)).unwrap();
    }
    assert_eq!(connection.delete_records(topic, 0, 4), Ok(4));
    assert_eq!(connection.delete_records(topic, 0, 2), Ok(4));
    for outside in [7, -2] {
        assert_eq!(
            connection.delete_records(topic, 0, outside),
            Err(ErrorCode::OFFSET_OUT_OF_RANGE)
        );
    }
    assert_eq!(connection.delete_records(topic, 1, 0), Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    assert_eq!(ErrorCode(connection.fetch(topic, 0, 3).error_code), ErrorCode::OFFSET_OUT_OF_RANGE);
    assert_eq!(connection.fetch(topic, 0, 4).log_start_offset, 4);
    assert_eq!(find(&mut connection, topic, 0).0, 4);

    assert_eq!(connection.delete_records(topic, 0, LATEST), Ok(6));
    assert_eq!(connection.offsets(topic, 0), 6..6);
    assert_eq!(connection.produce(topic, 0, batch(["g"])), Ok(6));
    assert_eq!(connection.read_values(topic, 0), ["g"]);
}

#[test]
fn times_are_found_across_segments_after_a_trim_and_a_kill() {
    let mut larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[KEEP, ("segment.bytes", "1024")]);
    let times = write_times(&mut connection, "t", 60);
    assert!(larch.segments("t", 0).len() > 4);
    assert_every_time_is_found(&mut connection, "t", &times, 0);

    assert_eq!(connection.delete_records("t", 0, 70), Ok(70));
    larch.kill();
    larch.restart();
    let mut connection = larch.connect();
    assert_eq!(connection.offsets("t", 0), 70..180);
    assert_every_time_is_found(&mut connection, "t", &times, 70);
    let newest = *times.iter().max().unwrap();
    assert_eq!(find(&mut connection, "t", MAX_TIMESTAMP), find(&mut connection, "t", newest));
}

#[test]
fn each_start_begins_a_leader_epoch_whose_end_can_be_asked_for() {
    let mut larch = Larch::start();
    larch.connect().create_topic("t", 1, &[]);
    let mut epochs = Vec::new();
    for end in [Larch::stop, Larch::kill, Larch::stop] {
        let mut connection = larch.connect();
        epochs.push(describe(&mut connection, "t").partitions[0].leader_epoch);
        connection.produce("t", 0, batch(["a", "b"])).unwrap();
        end(&mut larch);
        larch.restart();
    }
    assert!(epochs.is_sorted_by(|earlier, later| earlier < later), "{epochs:?}");

    let mut connection = larch.connect();
    let mut end_of = |leader_epoch, current_leader_epoch| {
        let partitions =
            vec![message!(OffsetForLeaderPartition { leader_epoch, current_leader_epoch })];
        let topics = vec![message!(OffsetForLeaderTopic { topic: "t".into(), partitions })];
        let reply = connection.call(&message!(OffsetForLeaderEpochRequest { topics }), 4);
        let end = &reply.topics[0].partitions[0];
        (ErrorCode(end.error_code), end.leader_epoch, end.end_offset)
    };
    for (&epoch, end) in epochs.iter().zip([2, 4, 6]) {
        assert_eq!(end_of(epoch, -1), (ErrorCode::NONE, epoch, end));
    }
    assert_eq!(end_of(1000, -1), (ErrorCode::NONE, -1, -1));
    assert_eq!(end_of(epochs[0], epochs[0]).0, ErrorCode::FENCED_LEADER_EPOCH);
}
