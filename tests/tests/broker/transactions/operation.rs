//! No transaction hangs: timeouts, restarts, deleted topics, and one that no coordinator knows.

use std::io::Write;
use std::path::Path;

use larch_protocol::ErrorCode;
use larch_protocol::compression::Codec;
use larch_protocol::topic_name::TRANSACTIONS;
use larch_tests::raw::transactor::*;
use larch_tests::raw::{Record, batch, batch_of, records_in};
use larch_tests::{Broker, Larch, wait_until};

use super::in_both_styles;
use crate::support::*;

#[test]
fn a_transaction_that_times_out_is_aborted_and_its_producer_may_start_again() {
    let larch = Larch::start();
    larch.create_topic("t", 1, &[]);
    let mut init = Transactor::init_request("x", 1);
    let mut producer = Transactor::init(&larch, &init, Style::Old, 4).unwrap();
    producer.add(&larch, "t", 0, 3).unwrap();
    producer.wait_state(&larch, "CompleteAbort");
    assert_eq!(producer.end(&larch, true), Err(ErrorCode::PRODUCER_FENCED));

    (init.producer_id, init.producer_epoch) = (producer.producer_id, producer.producer_epoch);
    init.transaction_timeout_ms = 600_000;
    let mut producer = Transactor::init(&larch, &init, Style::Old, 4).unwrap();
    producer.write(&larch, "t", 0, &["a"]).unwrap();
    producer.finish(&larch, true);
    assert_eq!(read_committed(&larch, "t", 0), (vec!["a".into()], 3));
}

#[test]
fn transactions_and_their_offsets_go_on_after_a_kill() {
    let mut larch = Larch::start();
    larch.create_topic("t", 1, &[]);
    let mut producer = Transactor::start(&larch, "x", Style::New);
    for (value, offset, commits) in [("kept", 1, true), ("dropped", 2, false), ("last", 3, true)] {
        producer.write(&larch, "t", 0, &[value]).unwrap();
        producer.commit_offset(&larch, "g", "t", offset).unwrap();
        larch.kill();
        larch.restart();
        assert_eq!(offset_of(&larch, "g", "t", true), Err(ErrorCode::UNSTABLE_OFFSET_COMMIT));
        assert_eq!(read_committed(&larch, "t", 0).1, 2 * (offset - 1));
        producer.end(&larch, commits).unwrap();
    }
    larch.kill();
    larch.restart();
    producer.wait_state(&larch, "CompleteCommit");
    assert_eq!(read_committed(&larch, "t", 0), (vec!["kept".into(), "last".into()], 6));
    assert_eq!(offset_of(&larch, "g", "t", true), Ok(3));
}

#[test]
fn a_transaction_ends_though_its_topic_was_deleted_and_leaves_a_new_one_alone() {
    let larch = Larch::start();
    in_both_styles(&larch, "t", |mut producer, name| {
        producer.write(&larch, name, 0, &["a"]).unwrap();
        delete_topic(&mut larch.connect(), name, 6);
        larch.create_topic(name, 1, &[]);
        producer.finish(&larch, true);
        assert_eq!(larch.connect().offsets(name, 0), 0..0);
    });
}

#[test]
fn transactions_end_in_the_reserve_of_a_full_directory() {
    let mut larch = Larch::start();
    larch.create_topic("t", 1, &[]);
    let [mut kept, mut dropped] = ["a", "b"].map(|id| Transactor::start(&larch, id, Style::New));
    dropped.write(&larch, "t", 0, &["dropped"]).unwrap();
    kept.write(&larch, "t", 0, &["kept"]).unwrap();
    larch.stop();
    larch.reconfigure(|it| it.toml("storage.reserve = '1000TiB'"));
    larch.restart();
    let refused = larch.connect_to_leader("t", 0).produce("t", 0, batch(["plain"]));
    assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));

    kept.finish(&larch, true);
    dropped.finish(&larch, false);
    assert_eq!(read_committed(&larch, "t", 0), (vec!["kept".into()], 4));
}

#[test]
fn offsets_whose_transaction_no_coordinator_knows_are_dropped() {
    let mut larch = Larch::start();
    larch.create_topic("t", 1, &[]);
    let mut producer = Transactor::start(&larch, "x", Style::New);
    producer.commit_offset(&larch, "g", "t", 1).unwrap();
    producer.finish(&larch, true);
    producer.commit_offset(&larch, "g", "t", 2).unwrap();

    // A tombstone makes the coordinator forget the id.
    larch.kill();
    let segments = (0..16).flat_map(|shard| larch.segments(TRANSACTIONS, shard));
    let mut logs = segments.map(|path| (records_in(&std::fs::read(&path).unwrap()).pop(), path));
    let ((last, entry), segment) = logs.find_map(|(last, path)| Some((last?, path))).unwrap();
    append(&segment, last + 1, &batch_of(&[Record { value: None, ..entry }], Codec::None, None));
    larch.reconfigure(|it| it.toml("transactions.timeout_max = '1s'"));
    larch.restart();

    wait_until("the offsets to be dropped", || offset_of(&larch, "g", "t", true) == Ok(1));
    assert_eq!(producer.end(&larch, true), Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING));
}

#[test]
fn a_transaction_that_no_coordinator_knows_is_aborted_and_a_known_one_is_left_open() {
    let mut larch = Larch::start();
    larch.create_topic("t", 2, &[]);
    larch.connect().produce("t", 0, batch(["plain"])).unwrap();
    let mut known = Transactor::start(&larch, "known", Style::New);
    known.write(&larch, "t", 1, &["patient"]).unwrap();
    known.commit_offset(&larch, "g", "t", 1).unwrap();

    larch.kill();
    let mut stray = known.produce_request("t", 0, &["stray"]).topic_data.remove(0);
    append(&larch.segments("t", 0)[0], 1, &stray.partition_data.remove(0).records.unwrap());
    larch.reconfigure(|it| it.toml("transactions.timeout_max = '1s'"));
    larch.restart();

    wait_until("the abort", || larch.has_logged(&["a transaction that no coordinator knows"]));
    assert_eq!(read_committed(&larch, "t", 0), (vec!["plain".into()], 3));
    assert_eq!(read_committed(&larch, "t", 1), (vec![], 0));
    wait_until("its age to show", || {
        larch.metric("larch_transaction_age_seconds", &[]) >= Some(1.0)
    });
    known.finish(&larch, true);
    assert_eq!(read_committed(&larch, "t", 1), (vec!["patient".into()], 2));
    assert_eq!(offset_of(&larch, "g", "t", true), Ok(1));
    wait_metric(&larch, "larch_transaction_age_seconds", 0);
}

#[test]
fn the_transaction_topic_is_internal_compacted_and_closed_to_clients() {
    let larch = Larch::start();
    let (mut producer, mut connection) =
        (Transactor::start(&larch, "x", Style::Old), larch.connect());
    assert!(describe(&mut connection, TRANSACTIONS).is_internal);
    assert_eq!(config(&mut connection, TRANSACTIONS, "cleanup.policy").0, "compact");
    let denied = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
    assert_eq!(producer.write(&larch, TRANSACTIONS, 0, &["k=v"]), Err(denied));
    let codes = [
        connection.call(&delete_topics(TRANSACTIONS, 6), 6).responses[0].error_code,
        connection.call(&create_partitions(TRANSACTIONS, 99), 3).results[0].error_code,
        connection.call(&replace_configs(TRANSACTIONS, &[]), 2).responses[0].error_code,
    ];
    assert_eq!(codes.map(ErrorCode), [ErrorCode::INVALID_REQUEST; 3]);
}

/// Adds a batch to a killed broker's segment. Recovery takes it, as it would after a crash.
fn append(segment: &Path, offset: i64, batch: &[u8]) {
    let mut batch = batch.to_vec();
    batch[..8].copy_from_slice(&offset.to_be_bytes());
    // The leader epoch.
    batch[12..16].copy_from_slice(&std::fs::read(segment).unwrap()[12..16]);
    std::fs::File::options().append(true).open(segment).unwrap().write_all(&batch).unwrap();
}
