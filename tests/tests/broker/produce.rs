//! Produce: acknowledgements, pipelining, and records coming back as they were sent.

use larch_protocol::batch::STAMP_BYTES;
use larch_protocol::compression::Codec;
use larch_protocol::wire::{FetchRequest, MetadataRequest, ProduceRequest};
use larch_protocol::{ErrorCode, now_ms};
use larch_tests::raw::{Record, batch, batch_of, headers_in, request};
use larch_tests::{Broker, Transport, wait_until};

use crate::support::*;

on_both!(
    every_level_of_acks_stores_the_batch_and_zero_gets_no_reply,
    an_error_under_acks_0_closes_the_connection,
    an_unknown_level_of_acks_is_refused,
    each_partition_of_a_request_has_its_own_outcome,
    pipelined_requests_are_applied_and_answered_in_order,
    a_reply_waits_behind_an_earlier_fetch,
    a_batch_comes_back_as_sent_but_for_its_offset_and_epoch,
);

fn with_acks(topic: &str, acks: i16, value: &str) -> ProduceRequest {
    let mut request = request::produce(topic, [(0, batch([value]))]);
    request.acks = acks;
    request
}

fn every_level_of_acks_stores_the_batch_and_zero_gets_no_reply(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    // A reply to this would be taken for the next one's, and fail its correlation id.
    connection.send_unanswered(&with_acks(topic, 0, "none"), 11);
    assert_eq!(produced(&connection.call(&with_acks(topic, 1, "one"), 11)), (ErrorCode::NONE, 1));
    assert_eq!(produced(&connection.call(&with_acks(topic, -1, "all"), 11)), (ErrorCode::NONE, 2));

    // A producer that wants no reply may leave at once.
    broker.connect().send_unanswered(&with_acks(topic, 0, "parting"), 11);
    wait_until("the last record", || connection.offsets(topic, 0).end == 4);
    assert_eq!(connection.read_values(topic, 0), ["none", "one", "all", "parting"]);
}

fn an_error_under_acks_0_closes_the_connection(broker: &dyn Broker, missing: &str) {
    let mut connection = broker.connect();
    connection.send_unanswered(&with_acks(missing, 0, "lost"), 11);
    assert_eq!(connection.wait_closed(), b"");
}

fn an_unknown_level_of_acks_is_refused(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    for acks in [2, -2] {
        let reply = connection.call(&with_acks(topic, acks, "a"), 11);
        assert_eq!(produced(&reply), (ErrorCode::INVALID_REQUIRED_ACKS, -1));
    }
    assert_eq!(connection.produce(topic, 0, batch(["first"])), Ok(0));
}

fn each_partition_of_a_request_has_its_own_outcome(broker: &dyn Broker, topic: &str) {
    let mut connection = broker.connect();
    connection.create_topic(topic, 3, &[]);
    let mut damaged = batch(["b"]).to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    let good = || batch(["a"]);
    let batches = [(-1, good()), (0, good()), (1, damaged.into()), (2, good()), (3, good())];
    let reply = connection.call(&request::produce(topic, batches), 11);

    let partitions = reply.responses.iter().flat_map(|topic| &topic.partition_responses);
    let mut outcomes: Vec<_> = partitions.map(|p| (p.index, ErrorCode(p.error_code))).collect();
    outcomes.sort_by_key(|&(index, _)| index);
    let (none, unknown) = (ErrorCode::NONE, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    let expected =
        [(-1, unknown), (0, none), (1, ErrorCode::CORRUPT_MESSAGE), (2, none), (3, unknown)];
    assert_eq!(outcomes, expected);
    assert_eq!([0, 1, 2].map(|partition| connection.offsets(topic, partition).end), [1, 0, 1]);
}

fn pipelined_requests_are_applied_and_answered_in_order(broker: &dyn Broker, prefix: &str) {
    for transport in Transport::BOTH {
        let topic = &format!("{prefix}-{}", transport.name());
        let mut connection = broker.connect_over(transport);
        connection.create_topic(topic, 1, &[]);
        let values: Vec<String> = (0..100).map(|n| n.to_string()).collect();
        // Slow answers alternate with quick ones, which must not overtake them.
        for (n, value) in values.iter().enumerate() {
            connection.send(&with_acks(topic, [1, -1][n % 2], value), 11);
            connection.send(&request::metadata(&[], false), 12);
        }
        for offset in 0..100 {
            assert_eq!(
                produced(&connection.receive::<ProduceRequest>()),
                (ErrorCode::NONE, offset)
            );
            connection.receive::<MetadataRequest>();
        }
        assert_eq!(connection.read_values(topic, 0), values);
    }
}

fn a_reply_waits_behind_an_earlier_fetch(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let mut fetch = request::fetch(topic, [(0, 0)]);
    fetch.max_wait_ms = 300;
    connection.send(&fetch, 12);
    connection.send(&request::metadata(&[topic], false), 12);
    assert!(fetched(&connection.receive::<FetchRequest>())[0].is_empty());
    assert_eq!(connection.receive::<MetadataRequest>().topics.len(), 1);
}

fn a_batch_comes_back_as_sent_but_for_its_offset_and_epoch(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let fields = [None, Some(Vec::new()), Some(vec![0, 255])];
    let headers: Vec<_> = fields.iter().map(|value| ("same".to_owned(), value.clone())).collect();
    let pairs =
        fields.iter().flat_map(|key| fields.iter().map(|value| (key.clone(), value.clone())));
    let record =
        |(key, value)| Record { timestamp: now_ms(), key, value, headers: headers.clone() };
    let records: Vec<_> = pairs.map(record).collect();
    let epoch = describe(&mut connection, topic).partitions[0].leader_epoch;

    for codec in Codec::ALL {
        let sent = batch_of(&records, codec, None);
        let offset = connection.produce(topic, 0, sent.clone()).unwrap();
        let stored = connection.fetch(topic, 0, offset).records.unwrap();
        assert_eq!(stored[STAMP_BYTES..], sent[STAMP_BYTES..], "{codec}");
        let header = headers_in(&stored)[0];
        assert_eq!(header.base_offset.to_wire(), offset);
        assert_eq!(header.leader_epoch.unwrap().to_wire(), epoch);
    }
    assert_eq!(connection.offsets(topic, 0), 0..45);
}
