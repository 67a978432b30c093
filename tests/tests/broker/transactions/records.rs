//! What a read-committed consumer sees.

use larch_tests::Broker;
use larch_tests::raw::batch;
use larch_tests::raw::request::{self, LATEST};
use larch_tests::raw::transactor::{Transactor, read_committed};

use super::in_both_styles;
use crate::support::*;

on_both!(
    a_transaction_that_is_open_at_offset_zero_and_then_aborted_delivers_nothing,
    interleaved_transactions_are_read_only_once_they_have_committed,
    a_waiting_fetch_is_answered_by_the_commit,
);

fn a_transaction_that_is_open_at_offset_zero_and_then_aborted_delivers_nothing(
    broker: &dyn Broker,
    prefix: &str,
) {
    in_both_styles(broker, prefix, |mut producer, topic| {
        assert_eq!(producer.write(broker, topic, 0, &["a", "b"]), Ok(0));
        assert_eq!(read_committed(broker, topic, 0), (vec![], 0));
        let mut latest = request::list_offsets(topic, 0, LATEST);
        latest.isolation_level = 1;
        assert_eq!(broker.connect().call(&latest, 7).topics[0].partitions[0].offset, 0);
        assert_eq!(broker.connect().read_values(topic, 0), ["a", "b"]);

        producer.finish(broker, false);
        assert_eq!(read_committed(broker, topic, 0), (vec![], 3));
    });
}

fn interleaved_transactions_are_read_only_once_they_have_committed(
    broker: &dyn Broker,
    prefix: &str,
) {
    in_both_styles(broker, prefix, |mut one, topic| {
        let mut other = Transactor::start(broker, &format!("{topic}-other"), one.style);
        broker.connect().produce(topic, 0, batch(["plain"])).unwrap();
        one.write(broker, topic, 0, &["aborted"]).unwrap();
        other.write(broker, topic, 0, &["first"]).unwrap();
        other.write(broker, topic, 1, &["elsewhere"]).unwrap();
        other.finish(broker, true);
        assert_eq!(read_committed(broker, topic, 0), (vec!["plain".into()], 1));
        assert_eq!(read_committed(broker, topic, 1), (vec!["elsewhere".into()], 2));

        // The next transaction begins while the last one's markers are on their way.
        one.end(broker, false).unwrap();
        one.write(broker, topic, 0, &["second"]).unwrap();
        one.write(broker, topic, 0, &["third"]).unwrap();
        one.finish(broker, true);
        let (values, stable) = read_committed(broker, topic, 0);
        assert_eq!((values.join(" "), stable), ("plain first second third".into(), 8));
    });
}

fn a_waiting_fetch_is_answered_by_the_commit(broker: &dyn Broker, prefix: &str) {
    in_both_styles(broker, prefix, |mut producer, topic| {
        let (mut consumer, mut fetch) = (broker.connect(), request::fetch(topic, [(0, 0)]));
        (fetch.isolation_level, fetch.max_wait_ms) = (1, FOREVER_MS);
        consumer.send(&fetch, 12);
        producer.write(broker, topic, 0, &["a"]).unwrap();
        producer.end(broker, true).unwrap();
        let reply = consumer.receive::<larch_protocol::wire::FetchRequest>();
        assert_eq!(reply.responses[0].partitions[0].last_stable_offset, 2);
        assert_eq!(larch_tests::raw::headers_in(&fetched(&reply)[0]).len(), 2);
    });
}
