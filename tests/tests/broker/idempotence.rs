//! An idempotent producer's batches are stored once, and in order.

use bytes::Bytes;
use larch_protocol::batch::ProducerStamp;
use larch_protocol::compression::Codec;
use larch_protocol::wire::ProduceRequest;
use larch_protocol::{ErrorCode, ProducerEpoch, ProducerId, now_ms};
use larch_tests::raw::{Connection, Record, batch_of, request};
use larch_tests::{Broker, Larch, wait_for};

use crate::support::*;

const OUT_OF_ORDER: Result<i64, ErrorCode> = Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);

on_both!(
    each_of_the_last_five_batches_is_recognised,
    a_gap_in_the_sequence_is_refused,
    a_repeat_in_flight_is_stored_once,
    a_new_epoch_starts_at_zero_and_fences_the_old_one,
    an_unknown_producer_may_start_anywhere_and_sequences_wrap,
    producers_and_partitions_count_apart,
);

struct Producer {
    id: ProducerId,
    epoch: u16,
}

impl Producer {
    fn new(connection: &mut Connection) -> Producer {
        let id = wait_for("a producer id", || {
            let reply = connection.call(&init_producer_id(), 4);
            ProducerId::from_wire(reply.producer_id).filter(|_| reply.error_code == 0)
        });
        Producer { id, epoch: 0 }
    }

    /// Two records, from this sequence number on.
    fn pair(&self, base_sequence: i32) -> Bytes {
        self.pair_at(base_sequence, now_ms())
    }

    fn pair_at(&self, base_sequence: i32, timestamp: i64) -> Bytes {
        let stamp = ProducerStamp { id: self.id, epoch: ProducerEpoch(self.epoch), base_sequence };
        batch_of(&["a", "b"].map(|value| Record::at(timestamp, value)), Codec::None, Some(stamp))
    }
}

fn each_of_the_last_five_batches_is_recognised(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let producer = Producer::new(&mut connection);
    for sequence in [0, 2, 4, 6, 8, 10, 10, 2, 4, 6, 8] {
        assert_eq!(connection.produce(topic, 0, producer.pair(sequence)), Ok(sequence.into()));
    }
    assert_eq!(connection.produce(topic, 0, producer.pair(0)), OUT_OF_ORDER);
    assert_eq!(connection.offsets(topic, 0), 0..12);
}

fn a_gap_in_the_sequence_is_refused(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let producer = Producer::new(&mut connection);
    let outcomes =
        [0, 3, 1, 2].map(|sequence| connection.produce(topic, 0, producer.pair(sequence)));
    assert_eq!(outcomes, [Ok(0), OUT_OF_ORDER, OUT_OF_ORDER, Ok(2)]);
}

#[test]
fn a_batch_behind_one_that_was_refused_is_told_to_try_again() {
    let larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[]);
    let producer = Producer::new(&mut connection);
    let outcomes = [0, 4, 6, 2, 4, 6].map(|it| connection.produce("t", 0, producer.pair(it)));
    let again = Err(ErrorCode::KAFKA_STORAGE_ERROR);
    assert_eq!(outcomes, [Ok(0), OUT_OF_ORDER, again, Ok(2), Ok(4), Ok(6)]);
}

fn a_repeat_in_flight_is_stored_once(broker: &dyn Broker, topic: &str) {
    let mut connections = [with_topic(broker, topic, &[]), broker.connect()];
    let producer = Producer::new(&mut connections[0]);
    for sequence in [0, 2, 4, 6, 8] {
        for connection in &mut connections {
            connection.send(&request::produce(topic, [(0, producer.pair(sequence))]), 11);
        }
    }
    for offset in [0, 2, 4, 6, 8] {
        for connection in &mut connections {
            assert_eq!(
                produced(&connection.receive::<ProduceRequest>()),
                (ErrorCode::NONE, offset)
            );
        }
    }
    assert_eq!(connections[0].offsets(topic, 0), 0..10);
}

fn a_new_epoch_starts_at_zero_and_fences_the_old_one(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let old = Producer::new(&mut connection);
    let new = Producer { epoch: 1, ..old };
    assert_eq!(connection.produce(topic, 0, old.pair(0)), Ok(0));
    assert_eq!(connection.produce(topic, 0, new.pair(2)), OUT_OF_ORDER);
    assert_eq!(connection.produce(topic, 0, new.pair(0)), Ok(2));
    assert_eq!(connection.produce(topic, 0, old.pair(2)), Err(ErrorCode::INVALID_PRODUCER_EPOCH));
    assert_eq!(connection.produce(topic, 0, new.pair(2)), Ok(4));
}

fn an_unknown_producer_may_start_anywhere_and_sequences_wrap(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let [earlier, producer] = [(); 2].map(|()| Producer::new(&mut connection));
    connection.produce(topic, 0, earlier.pair(0)).unwrap();
    let sequences = [i32::MAX - 2, i32::MAX, i32::MAX, 1];
    let outcomes = sequences.map(|sequence| connection.produce(topic, 0, producer.pair(sequence)));
    assert_eq!(outcomes, [Ok(2), Ok(4), Ok(4), Ok(6)]);
}

fn producers_and_partitions_count_apart(broker: &dyn Broker, topic: &str) {
    let mut connection = broker.connect();
    connection.create_topic(topic, 2, &[]);
    for offset in [0, 2] {
        let producer = Producer::new(&mut connection);
        for partition in 0..2 {
            assert_eq!(connection.produce(topic, partition, producer.pair(0)), Ok(offset));
        }
    }
}

#[test]
fn producers_are_remembered_across_a_stop_and_a_kill_and_no_id_is_given_twice() {
    let mut larch = Larch::start();
    let mut connection =
        with_topic(&larch, "t", &[("segment.bytes", "1024"), ("retention.ms", "-1")]);
    let producer = Producer { epoch: 1, ..Producer::new(&mut connection) };
    let fenced = Producer { epoch: 0, ..producer };
    let mut ids = vec![producer.id];
    // Records from 1970: a producer expires by the broker's clock, not by theirs.
    let pair = |sequence| producer.pair_at(sequence, 1);

    for (round, end) in (0..).zip([Larch::stop, Larch::kill, Larch::kill, Larch::stop]) {
        let next = 40 * (round + 1);
        for sequence in (40 * round..next).step_by(2) {
            assert_eq!(connection.produce("t", 0, pair(sequence)), Ok(sequence.into()));
        }
        end(&mut larch);
        larch.restart();
        connection = larch.connect();

        for sequence in (next - 10..next).step_by(2) {
            assert_eq!(connection.produce("t", 0, pair(sequence)), Ok(sequence.into()));
        }
        assert_eq!(connection.produce("t", 0, pair(next + 2)), OUT_OF_ORDER);
        assert_eq!(
            connection.produce("t", 0, fenced.pair(0)),
            Err(ErrorCode::INVALID_PRODUCER_EPOCH)
        );
        assert_eq!(connection.offsets("t", 0), 0..next.into());
        let id = Producer::new(&mut connection).id;
        assert!(!ids.contains(&id), "{id} is among {ids:?}");
        ids.push(id);
    }
}

#[test]
fn a_batch_cannot_overtake_its_producers_first_while_that_is_refused() {
    let larch = Larch::start();
    let mut connection = larch.connect();
    let producer = Producer::new(&mut connection);
    assert!(connection.produce("t", 0, producer.pair(0)).unwrap_err().is_retriable());
    larch.connect().create_topic("t", 1, &[]);
    assert!(connection.produce("t", 0, producer.pair(2)).unwrap_err().is_retriable());

    assert_eq!(connection.produce("t", 0, producer.pair(0)), Ok(0));
    assert_eq!(connection.produce("t", 0, producer.pair(2)), Ok(2));
}
