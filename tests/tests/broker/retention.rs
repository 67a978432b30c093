//! Segments roll by size and age, and go by size and age.

use std::fs;

use larch_protocol::compression::Codec;
use larch_protocol::{ErrorCode, now_ms};
use larch_tests::raw::{Connection, Record, batch, batch_of, headers_in};
use larch_tests::{Broker, Larch, wait_until};

use crate::support::*;

/// Holds two of the batches that [`write`] makes, and not three.
const SMALL_SEGMENTS: (&str, &str) = ("segment.bytes", "1024");
const BATCH_BYTES: usize = 470;
const DAY_MS: i64 = 86_400_000;

fn write(connection: &mut Connection, topic: &str, batches: usize, timestamp: i64) {
    let batch = batch_of(&[Record::at(timestamp, [b'x'; 400])], Codec::None, None);
    assert_eq!(batch.len(), BATCH_BYTES);
    for _ in 0..batches {
        connection.produce(topic, 0, batch.clone()).unwrap();
    }
}

/// The base offsets in the names of a topic's segments.
fn bases(larch: &Larch, topic: &str) -> Vec<i64> {
    let base = |path: &std::path::PathBuf| path.file_stem()?.to_str()?.parse().ok();
    larch.segments(topic, 0).iter().map(|path| base(path).unwrap()).collect()
}

#[test]
fn segments_roll_by_size_and_hold_nothing_but_the_batches() {
    let larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[SMALL_SEGMENTS]);
    write(&mut connection, "t", 7, now_ms());
    assert_eq!(bases(&larch, "t"), [0, 2, 4, 6]);
    let segments = larch.segments("t", 0);
    assert!(segments[1].ends_with("t-0/00000000000000000002.log"), "{segments:?}");
    let on_disk: Vec<u8> = segments.iter().flat_map(|path| fs::read(path).unwrap()).collect();
    assert_eq!(on_disk, connection.read_batches("t", 0));
    assert_eq!(headers_in(&on_disk).len(), 7);
}

#[test]
fn segments_roll_by_age() {
    let larch = Larch::start();
    let mut connection = with_topic(&larch, "young", &[]);
    connection.create_topic("aging", 1, &[("segment.ms", "200")]);
    wait_until("three segments", || {
        write(&mut connection, "young", 1, now_ms());
        write(&mut connection, "aging", 1, now_ms());
        bases(&larch, "aging").len() >= 3
    });
    assert_eq!(bases(&larch, "young"), [0]);
    assert_eq!(
        connection.read_records("aging", 0).len(),
        connection.read_records("young", 0).len()
    );
}

#[test]
fn retention_by_size_drops_whole_segments_and_keeps_at_least_that_much() {
    let mut larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[SMALL_SEGMENTS]);
    write(&mut connection, "t", 20, now_ms());
    set_config(&mut connection, "t", "retention.bytes", &(5 * BATCH_BYTES).to_string());
    wait_until("the oldest segments to go", || bases(&larch, "t") == [14, 16, 18]);
    assert_eq!(connection.offsets("t", 0), 14..20);
    assert_eq!(ErrorCode(connection.fetch("t", 0, 13).error_code), ErrorCode::OFFSET_OUT_OF_RANGE);

    larch.kill();
    larch.restart();
    assert_eq!(larch.connect().read_records("t", 0).len(), 6);
}

#[test]
fn retention_by_age_goes_by_a_segments_newest_record() {
    let larch = Larch::start();
    let forever = i64::MAX.to_string();
    let mut connection = larch.connect();
    for (topic, retention) in [("unlimited", "-1"), ("longest", &forever), ("t", "-1")] {
        connection.create_topic(topic, 1, &[SMALL_SEGMENTS, ("retention.ms", retention)]);
        write(&mut connection, topic, 5, now_ms() - 2 * DAY_MS);
        write(&mut connection, topic, 3, now_ms());
    }
    set_config(&mut connection, "t", "retention.ms", &DAY_MS.to_string());
    wait_until("the old segments to go", || bases(&larch, "t").first() == Some(&4));
    assert_eq!(connection.offsets("t", 0), 4..8);
    assert_eq!(connection.offsets("unlimited", 0), 0..8);
    assert_eq!(connection.offsets("longest", 0), 0..8);
}

#[test]
fn an_idle_log_expires_entirely_and_keeps_its_offsets() {
    let mut larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[("retention.ms", "100")]);
    connection.produce("t", 0, batch(["a", "b", "c"])).unwrap();
    wait_until("the records to expire", || bases(&larch, "t") == [3]);
    assert_eq!(connection.offsets("t", 0), 3..3);

    larch.kill();
    larch.restart();
    assert_eq!(larch.connect().produce("t", 0, batch(["d"])), Ok(3));
}

#[test]
fn records_without_a_timestamp_expire_too() {
    let larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[("retention.ms", "100")]);
    write(&mut connection, "t", 1, -1);
    wait_until("the record to expire", || connection.offsets("t", 0) == (1..1));
}

#[test]
fn deleting_records_frees_the_segments_below_the_new_start() {
    let larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[SMALL_SEGMENTS]);
    write(&mut connection, "t", 8, now_ms());
    assert_eq!(connection.delete_records("t", 0, 5), Ok(5));
    wait_until("two segments to go", || bases(&larch, "t") == [4, 6]);
    assert_eq!(connection.read_records("t", 0).len(), 3);
}
