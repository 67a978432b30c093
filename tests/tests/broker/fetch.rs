//! Fetch: what a reply holds, and how long it waits.

use std::time::{Duration, Instant};

use larch_protocol::ErrorCode;
use larch_protocol::wire::FetchRequest;
use larch_tests::raw::{Connection, batch, headers_in, records_in, request};
use larch_tests::{Broker, Larch, Transport};

use crate::support::*;

on_both!(
    records_are_empty_and_never_null_when_there_are_none,
    a_reply_begins_with_the_whole_batch_that_holds_the_offset,
    one_batch_comes_even_above_the_byte_limits,
    a_reply_keeps_to_the_byte_limits,
    an_idle_fetch_lasts_its_whole_wait,
    a_fetch_waits_for_its_min_bytes,
    an_error_ends_the_wait,
    read_committed_sees_everything_without_transactions,
    a_leader_epoch_from_the_future_is_refused,
    an_unknown_fetch_session_is_refused,
);

fn waiting(
    topic: &str,
    offsets: impl IntoIterator<Item = (i32, i64)>,
    max_wait_ms: i32,
) -> FetchRequest {
    let mut fetch = request::fetch(topic, offsets);
    fetch.max_wait_ms = max_wait_ms;
    fetch
}

/// Creates a topic in which each partition has four batches of a little over 1000 bytes.
fn filled(broker: &dyn Broker, topic: &str, partitions: i32) -> Connection {
    let mut connection = broker.connect();
    connection.create_topic(topic, partitions, &[]);
    for n in 0..4 * partitions {
        connection.produce(topic, n % partitions, batch([[b'x'; 1000]])).unwrap();
    }
    connection
}

/// How many whole batches each of three partitions gets under these limits.
fn batch_counts(
    connection: &mut Connection,
    topic: &str,
    max_bytes: i32,
    partition_max_bytes: i32,
) -> Vec<usize> {
    let mut fetch = request::fetch(topic, [(0, 0), (1, 0), (2, 0)]);
    fetch.max_bytes = max_bytes;
    for partition in &mut fetch.topics[0].partitions {
        partition.partition_max_bytes = partition_max_bytes;
    }
    fetched(&connection.call(&fetch, 12)).iter().map(|bytes| headers_in(bytes).len()).collect()
}

fn records_are_empty_and_never_null_when_there_are_none(broker: &dyn Broker, topic: &str) {
    let mut connection = broker.connect();
    connection.create_topic(topic, 4, &[]);
    connection.produce(topic, 1, batch(["a"])).unwrap();
    let cases = [
        (0, 0, ErrorCode::NONE),
        (1, 1, ErrorCode::NONE),
        (2, 5, ErrorCode::OFFSET_OUT_OF_RANGE),
        (3, -5, ErrorCode::OFFSET_OUT_OF_RANGE),
        (9, 0, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
    ];
    let fetch = request::fetch(topic, cases.map(|(partition, offset, _)| (partition, offset)));
    for version in 4..=12 {
        let reply = connection.call(&fetch, version);
        let partitions: Vec<_> = reply.responses.iter().flat_map(|t| &t.partitions).collect();
        assert_eq!(partitions.len(), cases.len());
        for (index, _, error) in cases {
            let partition = partitions.iter().find(|p| p.partition_index == index).unwrap();
            assert_eq!(ErrorCode(partition.error_code), error, "v{version}, partition {index}");
            assert_eq!(
                partition.records.as_deref(),
                Some(&[][..]),
                "v{version}, partition {index}"
            );
        }
    }
}

fn a_reply_begins_with_the_whole_batch_that_holds_the_offset(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    // Enough bytes that an index with an entry every few kilobytes has several.
    for _ in 0..30 {
        connection.produce(topic, 0, batch([[b'x'; 400]; 3])).unwrap();
    }
    for offset in 0..90 {
        let records = records_in(&connection.fetch(topic, 0, offset).records.unwrap());
        let offsets: Vec<_> = records.iter().map(|&(offset, _)| offset).collect();
        assert_eq!(offsets, Vec::from_iter(offset / 3 * 3..90), "from {offset}");
    }
}

fn one_batch_comes_even_above_the_byte_limits(broker: &dyn Broker, topic: &str) {
    filled(broker, topic, 3);
    for (max_bytes, partition_max_bytes) in [(1, 1), (0, 0), (1, 1 << 20), (1 << 20, 1)] {
        let counts = batch_counts(&mut broker.connect(), topic, max_bytes, partition_max_bytes);
        assert_eq!(counts, [1, 0, 0], "limits of {max_bytes} and {partition_max_bytes}");
    }
    // The exception is for the first partition that has records, not for the first in the request.
    let mut fetch = request::fetch(topic, [(2, 4), (1, 0), (0, 0)]);
    fetch.max_bytes = 1;
    let records = fetched(&broker.connect().call(&fetch, 12));
    assert_eq!(Vec::from_iter(records.iter().map(|bytes| headers_in(bytes).len())), [0, 1, 0]);
}

fn a_reply_keeps_to_the_byte_limits(broker: &dyn Broker, topic: &str) {
    let mut connection = filled(broker, topic, 3);
    assert_eq!(batch_counts(&mut connection, topic, 1 << 20, 2500), [2, 2, 2]);
    assert_eq!(batch_counts(&mut connection, topic, 7000, 1 << 20), [4, 2, 0]);
    assert_eq!(batch_counts(&mut connection, topic, i32::MAX, i32::MAX), [4, 4, 4]);
}

fn an_idle_fetch_lasts_its_whole_wait(broker: &dyn Broker, topic: &str) {
    let mut connection = broker.connect();
    connection.create_topic(topic, 3, &[]);
    connection.produce(topic, 1, batch(["a"])).unwrap();
    let start = Instant::now();
    let reply = connection.call(&waiting(topic, [(0, 0), (1, 1), (2, 0)], 500), 12);
    // Apache Kafka's timer rounds to whole milliseconds.
    assert!(start.elapsed() >= Duration::from_millis(498), "{:?}", start.elapsed());
    assert_eq!(fetched(&reply), [&[][..]; 3]);

    let mut content_with_nothing = waiting(topic, [(0, 0)], FOREVER_MS);
    content_with_nothing.min_bytes = 0;
    assert!(fetched(&connection.call(&content_with_nothing, 12))[0].is_empty());
}

fn a_fetch_waits_for_its_min_bytes(broker: &dyn Broker, topic: &str) {
    let mut producer = broker.connect();
    producer.create_topic(topic, 2, &[]);
    producer.produce(topic, 0, batch([[b'x'; 1000]])).unwrap();
    let mut consumer = broker.connect();
    let mut fetch = waiting(topic, [(0, 0), (1, 0)], 100);
    fetch.min_bytes = 3000;
    assert_eq!(records_in(&fetched(&consumer.call(&fetch, 12)).concat()).len(), 1);

    fetch.max_wait_ms = FOREVER_MS;
    consumer.send(&fetch, 12);
    for partition in [1, 0] {
        producer.produce(topic, partition, batch([[b'x'; 1000]])).unwrap();
    }
    assert_eq!(records_in(&fetched(&consumer.receive::<FetchRequest>()).concat()).len(), 3);
}

fn an_error_ends_the_wait(broker: &dyn Broker, topic: &str) {
    let mut connection = broker.connect();
    connection.create_topic(topic, 2, &[]);
    let reply = connection.call(&waiting(topic, [(0, 0), (1, 7)], FOREVER_MS), 12);
    let errors =
        reply.responses[0].partitions.iter().map(|partition| ErrorCode(partition.error_code));
    assert_eq!(Vec::from_iter(errors), [ErrorCode::NONE, ErrorCode::OFFSET_OUT_OF_RANGE]);
}

fn read_committed_sees_everything_without_transactions(broker: &dyn Broker, topic: &str) {
    let mut connection = filled(broker, topic, 1);
    let mut fetch = request::fetch(topic, [(0, 0)]);
    fetch.isolation_level = 1;
    let reply = connection.call(&fetch, 12);
    assert_eq!(records_in(&fetched(&reply)[0]).len(), 4);
    assert_eq!(reply.responses[0].partitions[0].last_stable_offset, 4);
    let mut list = request::list_offsets(topic, 0, request::LATEST);
    list.isolation_level = 1;
    assert_eq!(connection.call(&list, 7).topics[0].partitions[0].offset, 4);
}

fn a_leader_epoch_from_the_future_is_refused(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let epoch = describe(&mut connection, topic).partitions[0].leader_epoch;
    for (claimed, expected) in
        [(epoch, ErrorCode::NONE), (epoch + 1, ErrorCode::UNKNOWN_LEADER_EPOCH)]
    {
        let mut fetch = request::fetch(topic, [(0, 0)]);
        fetch.topics[0].partitions[0].current_leader_epoch = claimed;
        let reply = connection.call(&fetch, 12);
        assert_eq!(ErrorCode(reply.responses[0].partitions[0].error_code), expected);
        let mut list = request::list_offsets(topic, 0, request::LATEST);
        list.topics[0].partitions[0].current_leader_epoch = claimed;
        assert_eq!(
            ErrorCode(connection.call(&list, 7).topics[0].partitions[0].error_code),
            expected
        );
    }
}

fn an_unknown_fetch_session_is_refused(broker: &dyn Broker, topic: &str) {
    let mut connection = filled(broker, topic, 1);
    let mut fetch = request::fetch(topic, [(0, 0)]);
    (fetch.session_id, fetch.session_epoch) = (0, 0);
    assert_eq!(records_in(&fetched(&connection.call(&fetch, 12))[0]).len(), 4);
    (fetch.session_id, fetch.session_epoch) = (12345, 1);
    assert_eq!(
        ErrorCode(connection.call(&fetch, 12).error_code),
        ErrorCode::FETCH_SESSION_ID_NOT_FOUND
    );
}

#[test]
fn a_record_in_any_partition_wakes_every_fetch_that_waits_for_it() {
    let larch = Larch::start();
    let mut producer = larch.connect();
    producer.create_topic("t", 3, &[]);
    let mut consumers = Transport::BOTH.map(|transport| larch.connect_over(transport));
    for target in 0..3 {
        let ends = (0..3).map(|partition| (partition, i64::from(partition < target)));
        for consumer in &mut consumers {
            consumer.send(&waiting("t", ends.clone(), FOREVER_MS), 12);
        }
        wait_metric(&larch, "larch_waiting_fetches", 2);
        producer.produce("t", target, batch(["news"])).unwrap();
        for consumer in &mut consumers {
            let records = fetched(&consumer.receive::<FetchRequest>());
            assert_eq!(records_in(&records[target as usize]).len(), 1);
        }
    }
}

/// Apache Kafka leaves this to the client, or to a fetch session.
#[test]
fn partitions_take_turns_when_a_connection_repeats_a_fetch_that_is_too_small() {
    let larch = Larch::start();
    let mut connection = filled(&larch, "t", 3);
    let rounds = [(); 4].map(|()| batch_counts(&mut connection, "t", 1, 1));
    assert_eq!(rounds, [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0]]);
}

#[test]
fn abandoned_fetches_are_freed() {
    let larch = Larch::start();
    larch.connect().create_topic("t", 3, &[]);
    let fetch = waiting("t", [(0, 0), (1, 0), (2, 0)], FOREVER_MS);
    let consumers = [Transport::BOTH; 10].concat().into_iter().map(|transport| {
        let mut consumer = larch.connect_over(transport);
        consumer.send(&fetch, 12);
        consumer
    });
    let consumers: Vec<_> = consumers.collect();
    wait_metric(&larch, "larch_waiting_fetches", consumers.len());

    drop(consumers);
    for gauge in ["larch_waiting_fetches", "larch_connections", "larch_buffer_bytes"] {
        wait_metric(&larch, gauge, 0);
    }
}
