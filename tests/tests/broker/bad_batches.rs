//! A bad batch gets Kafka's error code, and nothing of it is stored.

use bytes::Bytes;
use larch_protocol::batch::HEADER_BYTES;
use larch_protocol::compression::Codec;
use larch_protocol::{ErrorCode, now_ms};
use larch_tests::raw::{Record, batch, batch_of, request, reseal};
use larch_tests::{Broker, Larch};

use crate::support::*;

/// Where fields lie in a batch's header.
const BASE_OFFSET: usize = 0;
const LENGTH: usize = 8;
const MAGIC: usize = 16;
const ATTRIBUTES: usize = 21;
const LAST_OFFSET_DELTA: usize = 23;
const COUNT: usize = 57;

on_both!(
    a_batch_with_a_wrong_crc_or_length_is_corrupt,
    a_batch_with_a_wrong_count_or_offsets_is_invalid,
    anything_but_one_v2_data_batch_is_invalid,
    a_timestamp_in_nanoseconds_is_refused,
    zstd_needs_a_produce_version_that_knows_it,
);

/// Asserts that each batch is refused with `code`, and that the partition then takes a good one.
#[track_caller]
fn assert_refused(broker: &dyn Broker, topic: &str, code: ErrorCode, batches: &[(&str, Bytes)]) {
    let mut connection = with_topic(broker, topic, &[]);
    let outcomes =
        batches.iter().map(|(what, bad)| (*what, connection.produce(topic, 0, bad.clone())));
    let wrong: Vec<_> = outcomes.filter(|(_, outcome)| *outcome != Err(code)).collect();
    assert!(wrong.is_empty(), "expected {code:?}, got {wrong:?}");
    assert_eq!(connection.produce(topic, 0, batch(["good"])), Ok(0));
    assert_eq!(connection.read_values(topic, 0), ["good"]);
}

/// A batch of three records, with these bytes written at these positions and a CRC to match.
fn edited(codec: Codec, edits: &[(usize, &[u8])]) -> Bytes {
    let mut bytes =
        batch_of(&["a", "b", "c"].map(|value| Record::at(1, value)), codec, None).to_vec();
    for &(at, new) in edits {
        bytes[at..at + new.len()].copy_from_slice(new);
    }
    reseal(bytes)
}

/// Claims `count` records, and a last offset that agrees with that.
fn claiming(codec: Codec, count: i32) -> Bytes {
    edited(codec, &[(COUNT, &count.to_be_bytes()), (LAST_OFFSET_DELTA, &(count - 1).to_be_bytes())])
}

fn a_batch_with_a_wrong_crc_or_length_is_corrupt(broker: &dyn Broker, topic: &str) {
    let flipped = |codec| {
        let mut bytes = edited(codec, &[]).to_vec();
        bytes[HEADER_BYTES + 6] ^= 1;
        Bytes::from(bytes)
    };
    let batches = [
        ("a flipped bit", flipped(Codec::None)),
        ("a flipped bit under gzip", flipped(Codec::Gzip)),
        ("a negative length", edited(Codec::None, &[(LENGTH, &(-1i32).to_be_bytes())])),
        ("a length below a header's", edited(Codec::None, &[(LENGTH, &3i32.to_be_bytes())])),
    ];
    assert_refused(broker, topic, ErrorCode::CORRUPT_MESSAGE, &batches);
}

fn a_batch_with_a_wrong_count_or_offsets_is_invalid(broker: &dyn Broker, topic: &str) {
    let plain = |at, new: &[u8]| edited(Codec::None, &[(at, new)]);
    let batches = [
        ("a count against its last offset", plain(COUNT, &2i32.to_be_bytes())),
        ("a last offset against its count", plain(LAST_OFFSET_DELTA, &9i32.to_be_bytes())),
        ("a negative count", plain(COUNT, &(-1i32).to_be_bytes())),
        ("a base offset", plain(BASE_OFFSET, &5i64.to_be_bytes())),
        ("no records", claiming(Codec::None, 0)),
        ("more records than claimed", claiming(Codec::None, 2)),
        ("fewer records than claimed", claiming(Codec::None, 4)),
        ("far fewer records than claimed", claiming(Codec::None, i32::MAX)),
        ("more records than claimed, under lz4", claiming(Codec::Lz4, 2)),
    ];
    assert_refused(broker, topic, ErrorCode::INVALID_RECORD, &batches);
}

fn anything_but_one_v2_data_batch_is_invalid(broker: &dyn Broker, topic: &str) {
    let good = batch(["a"]);
    let batches = [
        ("nothing", Bytes::new()),
        ("a batch cut short", good.slice(..good.len() - 1)),
        ("two batches", [&good[..], &good[..]].concat().into()),
        ("format v1", edited(Codec::None, &[(MAGIC, &[1])])),
        ("a control batch", edited(Codec::None, &[(ATTRIBUTES, &[0, 1 << 5])])),
    ];
    assert_refused(broker, topic, ErrorCode::INVALID_RECORD, &batches);
}

/// Stored, it would keep its segment from ever being old enough to delete.
fn a_timestamp_in_nanoseconds_is_refused(broker: &dyn Broker, topic: &str) {
    let now = now_ms();
    let batches = Codec::ALL.map(|codec| (codec.name(), batch_at(&[now, now * 1_000_000], codec)));
    assert_refused(broker, topic, ErrorCode::INVALID_TIMESTAMP, &batches);
}

fn zstd_needs_a_produce_version_that_knows_it(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let request = request::produce(topic, [(0, batch_at(&[1], Codec::Zstd))]);
    assert_eq!(produced(&connection.call(&request, 6)).0, ErrorCode::UNSUPPORTED_COMPRESSION_TYPE);
    assert_eq!(produced(&connection.call(&request, 7)), (ErrorCode::NONE, 0));
}

/// Apache Kafka accepts this batch.
#[test]
fn records_whose_offsets_do_not_count_up_are_invalid() {
    // A record starts with its length, attributes, time and offset, here a byte each.
    let batches =
        [("a first record at offset 1", edited(Codec::None, &[(HEADER_BYTES + 3, &[2])]))];
    assert_refused(&Larch::start(), "skewed", ErrorCode::INVALID_RECORD, &batches);
}

#[test]
fn records_that_are_not_in_the_named_codec_are_invalid() {
    let named = |id| edited(Codec::None, &[(ATTRIBUTES, &[0, id])]);
    let batches = [("gzip", 1), ("snappy", 2), ("lz4", 3), ("zstd", 4), ("unknown", 7)];
    let batches = batches.map(|(name, id)| (name, named(id)));
    assert_refused(&Larch::start(), "garbled", ErrorCode::INVALID_RECORD, &batches);
}

#[test]
fn a_batch_that_decompresses_past_the_request_limit_is_too_large() {
    let larch = Larch::builder().toml(r#"limits.request_bytes = "1MiB""#).start();
    let zeros = |bytes, codec| batch_of(&[Record::new(vec![0; bytes])], codec, None);
    let codecs = &Codec::ALL[1..];
    let batches: Vec<_> =
        codecs.iter().map(|&codec| (codec.name(), zeros(1 << 20, codec))).collect();
    assert_refused(&larch, "swollen", ErrorCode::MESSAGE_TOO_LARGE, &batches);
    for &codec in codecs {
        larch.connect().produce("swollen", 0, zeros(1_000_000, codec)).unwrap();
    }
}
