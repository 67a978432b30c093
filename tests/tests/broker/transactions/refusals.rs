//! Fenced producers, and requests that are late, repeated or out of place.

use larch_protocol::ErrorCode;
use larch_protocol::wire::ProduceRequest;
use larch_tests::raw::transactor::*;
use larch_tests::{Broker, Larch};

use super::in_both_styles;
use crate::support::*;

const FENCED: ErrorCode = ErrorCode::PRODUCER_FENCED;
const STALE: ErrorCode = ErrorCode::INVALID_PRODUCER_EPOCH;
const OUT_OF_PLACE: ErrorCode = ErrorCode::INVALID_TXN_STATE;

on_both!(
    a_new_instance_aborts_the_open_transaction_and_fences_the_old_one,
    a_produce_that_is_delayed_past_its_abort_is_refused_and_the_stable_offset_advances,
    an_end_that_is_repeated_in_the_next_transaction_is_refused,
    an_end_may_be_repeated_but_not_reversed,
    a_write_outside_its_transaction_is_refused,
    a_bad_timeout_or_id_is_refused,
    a_producer_that_says_who_it_was_gets_one_new_epoch_however_often_it_asks,
    partitions_are_added_all_or_none,
);

fn a_new_instance_aborts_the_open_transaction_and_fences_the_old_one(
    broker: &dyn Broker,
    prefix: &str,
) {
    in_both_styles(broker, prefix, |mut old, name| {
        old.write(broker, name, 0, &["zombie"]).unwrap();
        let mut new = Transactor::start(broker, name, old.style);
        assert!(new.producer_id == old.producer_id && new.producer_epoch > old.producer_epoch);

        for partition in [0, 1] {
            assert_eq!(old.send(broker, &old.produce_request(name, partition, &["x"])), Err(STALE));
        }
        assert_eq!(old.add(broker, name, 1, 3), Err(FENCED));
        assert_eq!(old.add(broker, name, 1, 1), Err(STALE));
        assert_eq!(send_offsets(broker, &old.commit_request(name, name, 1), 3), Err(STALE));
        assert_eq!(old.end(broker, true), Err(FENCED));

        new.write(broker, name, 0, &["new"]).unwrap();
        new.finish(broker, true);
        assert_eq!(read_committed(broker, name, 0), (vec!["new".into()], 4));
    });
}

fn a_produce_that_is_delayed_past_its_abort_is_refused_and_the_stable_offset_advances(
    broker: &dyn Broker,
    prefix: &str,
) {
    in_both_styles(broker, prefix, |mut producer, name| {
        producer.write(broker, name, 0, &["aborted"]).unwrap();
        let delayed = [0, 1].map(|it| producer.produce_request(name, it, &["delayed"]));
        producer.finish(broker, false);
        let refusal = if producer.style == Style::Old { OUT_OF_PLACE } else { STALE };
        delayed.iter().for_each(|it| assert_eq!(producer.send(broker, it), Err(refusal)));

        let mut other = Transactor::start(broker, &format!("{name}-other"), producer.style);
        other.write(broker, name, 0, &["after"]).unwrap();
        other.finish(broker, true);
        assert_eq!(read_committed(broker, name, 0), (vec!["after".into()], 4));
        assert_eq!(broker.connect().offsets(name, 1), 0..0);
    });
}

/// librdkafka does this after it aborts a batch that was stored, and never acknowledged.
#[test]
fn a_batch_with_the_sequence_numbers_of_an_ended_transactions_is_not_taken_for_a_retry() {
    let broker = &Larch::start();
    broker.create_topic("t", 1, &[]);
    let mut producer = Transactor::start(broker, "x", Style::Old);
    let mut forgetful = producer.clone();
    assert_eq!(producer.write(broker, "t", 0, &["aborted"]), Ok(0));
    assert_eq!(forgetful.clone().write(broker, "t", 0, &["aborted"]), Ok(0));
    producer.finish(broker, false);

    for values in [&["as many"][..], &["more", "records"]] {
        assert_eq!(forgetful.write(broker, "t", 0, values), Err(ErrorCode::UNKNOWN_PRODUCER_ID));
    }
    assert_eq!(producer.write(broker, "t", 0, &["next"]), Ok(2));
    producer.finish(broker, true);
    assert_eq!(read_committed(broker, "t", 0), (vec!["next".into()], 4));
}

/// Its client would infer from the acknowledgement that the earlier batch is stored too.
#[test]
fn a_batch_behind_a_refused_one_opens_no_transaction_even_if_its_sequence_number_is_next() {
    let broker = &Larch::start();
    broker.create_topic("t", 1, &[]);
    let mut producer = Transactor::start(broker, "x", Style::Old);
    let reused = producer.produce_request("t", 0, &["first"]);
    producer.write(broker, "t", 0, &["aborted"]).unwrap();
    producer.finish(broker, false);

    let mut connection = broker.connect_to_leader("t", 0);
    let mut send = |request: &ProduceRequest| {
        ErrorCode(connection.call(request, 9).responses[0].partition_responses[0].error_code)
    };
    assert_eq!(send(&reused), OUT_OF_PLACE);
    producer.add(broker, "t", 0, 3).unwrap();
    let second = producer.produce_request("t", 0, &["second"]);
    assert_eq!(send(&second), ErrorCode::KAFKA_STORAGE_ERROR);
    assert_eq!(read_committed(broker, "t", 0), (vec![], 2));

    // Behind one that was acknowledged, a batch opens the next transaction at the first try.
    assert_eq!(send(&second), ErrorCode::NONE);
    assert_eq!(producer.write(broker, "t", 0, &["second"]), Ok(2));
    producer.finish(broker, true);
    producer.add(broker, "t", 0, 3).unwrap();
    assert_eq!(send(&producer.produce_request("t", 0, &["third"])), ErrorCode::NONE);
}

fn an_end_that_is_repeated_in_the_next_transaction_is_refused(broker: &dyn Broker, name: &str) {
    broker.create_topic(name, 1, &[]);
    let mut producer = Transactor::start(broker, name, Style::New);
    producer.write(broker, name, 0, &["first"]).unwrap();
    let mut echo = producer.clone();
    producer.finish(broker, true);
    producer.write(broker, name, 0, &["second"]).unwrap();
    assert_eq!(echo.end(broker, true), Err(FENCED));
    assert_eq!(read_committed(broker, name, 0), (vec!["first".into()], 2));
    producer.finish(broker, false);
    assert_eq!(read_committed(broker, name, 0), (vec!["first".into()], 4));
}

fn an_end_may_be_repeated_but_not_reversed(broker: &dyn Broker, prefix: &str) {
    in_both_styles(broker, prefix, |mut producer, name| {
        assert_eq!(producer.end(broker, true), Err(OUT_OF_PLACE));
        if producer.style == Style::Old {
            assert_eq!(producer.end(broker, false), Err(OUT_OF_PLACE));
        }
        for commits in [true, false] {
            producer.write(broker, name, 0, &["a"]).unwrap();
            let mut echo = producer.clone();
            producer.finish(broker, commits);
            assert_eq!(echo.clone().end(broker, !commits), Err(OUT_OF_PLACE));
            assert_eq!(echo.end(broker, commits), Ok(()));
            assert_eq!(echo.producer_epoch, producer.producer_epoch);
        }
        assert_eq!(read_committed(broker, name, 0), (vec!["a".into()], 4));

        // Only a producer that adds its partitions itself can know that it has none.
        let before = producer.producer_epoch;
        producer.end(broker, false).unwrap();
        assert_eq!(producer.producer_epoch - before, i16::from(producer.style == Style::New));
    });
}

fn a_write_outside_its_transaction_is_refused(broker: &dyn Broker, name: &str) {
    broker.create_topic(name, 2, &[]);
    let mut producer = Transactor::start(broker, name, Style::Old);
    let outside = producer.produce_request(name, 1, &["outside"]);
    assert_eq!(producer.send(broker, &outside), Err(OUT_OF_PLACE));
    producer.write(broker, name, 0, &["inside"]).unwrap();
    assert_eq!(producer.send(broker, &outside), Err(OUT_OF_PLACE));
    assert_eq!(produced(&broker.connect().call(&outside, 11)).0, ErrorCode::TRANSACTION_ABORTABLE);

    let offsets = producer.commit_request(name, name, 1);
    assert_eq!(send_offsets(broker, &offsets, 3), Err(OUT_OF_PLACE));
    assert_eq!(send_offsets(broker, &offsets, 4), Err(ErrorCode::TRANSACTION_ABORTABLE));

    let mut nameless = producer.produce_request(name, 0, &["nameless"]);
    nameless.transactional_id = None;
    let denied = ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED;
    assert_eq!(producer.send(broker, &nameless), Err(denied));

    let mut stranger = producer.clone();
    stranger.producer_id += 1_000_000;
    let unmapped = ErrorCode::INVALID_PRODUCER_ID_MAPPING;
    assert_eq!(stranger.send(broker, &stranger.produce_request(name, 1, &["x"])), Err(unmapped));
    assert_eq!(stranger.end(broker, true), Err(unmapped));
    assert_eq!([0, 1].map(|it| broker.connect().offsets(name, it)), [0..1, 0..0]);
}

fn a_bad_timeout_or_id_is_refused(broker: &dyn Broker, name: &str) {
    let init = |id, ms| Transactor::init(broker, &Transactor::init_request(id, ms), Style::Old, 4);
    for timeout_ms in [-1, 0, 3_600_001] {
        assert_eq!(init(name, timeout_ms).unwrap_err(), ErrorCode::INVALID_TRANSACTION_TIMEOUT);
    }
    assert_eq!(init("", 1000).unwrap_err(), ErrorCode::INVALID_REQUEST);
}

fn a_producer_that_says_who_it_was_gets_one_new_epoch_however_often_it_asks(
    broker: &dyn Broker,
    name: &str,
) {
    let first = Transactor::start(broker, name, Style::Old);
    let mut again = Transactor::init_request(name, 1000);
    (again.producer_id, again.producer_epoch) = (first.producer_id, first.producer_epoch);
    let ask =
        |version| Transactor::init(broker, &again, Style::Old, version).map(|it| it.producer_epoch);
    assert_eq!([ask(4), ask(4)], [Ok(1), Ok(1)]);
    assert_eq!(Transactor::start(broker, name, Style::Old).producer_epoch, 2);
    assert_eq!([ask(4), ask(3)], [Err(FENCED), Err(STALE)]);
}

fn partitions_are_added_all_or_none(broker: &dyn Broker, name: &str) {
    broker.create_topic(name, 1, &[]);
    let producer = Transactor::start(broker, name, Style::Old);
    let codes = added(&broker.connect().call(&producer.add_request(name, &[0, 7]), 3));
    assert_eq!(codes, [ErrorCode::OPERATION_NOT_ATTEMPTED, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION]);
    assert_eq!(&*producer.describe(broker).transaction_state, "Empty");
}
