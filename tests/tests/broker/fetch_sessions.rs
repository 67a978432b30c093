//! Incremental fetches: after the first, both sides name only what has changed.

use larch_protocol::wire::fetch_request::ForgottenTopic;
use larch_protocol::wire::{FetchRequest, FetchResponse};
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::{Connection, batch, records_in, request};
use larch_tests::{Broker, Larch};

use crate::support::*;

on_both!(
    a_session_names_only_the_partitions_that_have_changed,
    a_waiting_session_is_woken_by_a_partition_that_it_did_not_name,
    a_forgotten_partition_is_heard_of_no_more_and_a_new_one_at_once,
    a_wrong_epoch_is_refused_and_a_closed_session_is_gone,
);

struct Session<'a> {
    connection: Connection,
    topic: &'a str,
    id: i32,
    epoch: i32,
}

impl<'a> Session<'a> {
    /// Creates the topic, and fetches the first `fetched` of its partitions.
    fn open(broker: &dyn Broker, topic: &'a str, partitions: i32, fetched: i32) -> Session<'a> {
        let mut session = Session { connection: broker.connect(), topic, id: 0, epoch: 0 };
        session.connection.create_topic(topic, partitions, &[]);
        let request = session.request((0..fetched).map(|partition| (partition, 0)));
        let reply = session.connection.call(&request, 12);
        assert_eq!(named(&reply).len(), fetched as usize);
        assert_ne!(reply.session_id, 0);
        Session { id: reply.session_id, ..session }
    }

    fn request(&mut self, offsets: impl IntoIterator<Item = (i32, i64)>) -> FetchRequest {
        let mut fetch = request::fetch(self.topic, offsets);
        fetch.topics.retain(|topic| !topic.partitions.is_empty());
        (fetch.session_id, fetch.session_epoch) = (self.id, self.epoch);
        self.epoch += 1;
        fetch
    }

    fn fetch(&mut self, offsets: &[(i32, i64)]) -> Vec<(i32, usize)> {
        let request = self.request(offsets.iter().copied());
        named(&self.connection.call(&request, 12))
    }

    fn write(&mut self, partition: i32) {
        self.connection.produce(self.topic, partition, batch(["v"])).unwrap();
    }
}

/// Each partition in a reply, with its number of records.
#[track_caller]
fn named(reply: &FetchResponse) -> Vec<(i32, usize)> {
    assert_eq!(reply.error_code, 0);
    let partitions = reply.responses.iter().flat_map(|topic| &topic.partitions);
    let count =
        |bytes: &Option<bytes::Bytes>| records_in(bytes.as_deref().unwrap_or_default()).len();
    partitions.map(|it| (it.partition_index, count(&it.records))).collect()
}

fn a_session_names_only_the_partitions_that_have_changed(broker: &dyn Broker, topic: &str) {
    let mut session = Session::open(broker, topic, 4, 4);
    assert_eq!(session.fetch(&[]), []);
    session.write(2);
    assert_eq!(session.fetch(&[]), [(2, 1)]);
    assert_eq!(session.fetch(&[]), [(2, 1)], "the client has not moved on");
    assert_eq!(session.fetch(&[(2, 1)]), []);
    assert_eq!(session.fetch(&[(2, 0)]), [(2, 1)]);
}

fn a_waiting_session_is_woken_by_a_partition_that_it_did_not_name(
    broker: &dyn Broker,
    topic: &str,
) {
    let mut session = Session::open(broker, topic, 3, 3);
    let mut request = session.request([]);
    request.max_wait_ms = FOREVER_MS;
    session.connection.send(&request, 12);
    broker.connect().produce(topic, 1, batch(["v"])).unwrap();
    assert_eq!(named(&session.connection.receive::<FetchRequest>()), [(1, 1)]);
}

fn a_forgotten_partition_is_heard_of_no_more_and_a_new_one_at_once(
    broker: &dyn Broker,
    topic: &str,
) {
    let mut session = Session::open(broker, topic, 3, 2);
    session.write(0);
    let mut request = session.request([(2, 0)]);
    request.forgotten_topics_data =
        vec![message!(ForgottenTopic { topic: topic.into(), partitions: vec![0] })];
    assert_eq!(named(&session.connection.call(&request, 12)), [(2, 0)]);
    session.write(0);
    session.write(2);
    assert_eq!(session.fetch(&[]), [(2, 1)]);
}

fn a_wrong_epoch_is_refused_and_a_closed_session_is_gone(broker: &dyn Broker, topic: &str) {
    let mut session = Session::open(broker, topic, 1, 1);
    let mut answer = |epoch| {
        let mut request = session.request([]);
        request.session_epoch = epoch;
        let reply = session.connection.call(&request, 12);
        (ErrorCode(reply.error_code), reply.session_id != 0)
    };
    assert_eq!(answer(7).0, ErrorCode::INVALID_FETCH_SESSION_EPOCH);
    assert_eq!(answer(1), (ErrorCode::NONE, true));
    assert_eq!(answer(-1), (ErrorCode::NONE, false));
    assert_eq!(answer(2).0, ErrorCode::FETCH_SESSION_ID_NOT_FOUND);
}

#[test]
fn a_session_hears_that_its_topic_is_deleted() {
    let larch = Larch::start();
    let mut session = Session::open(&larch, "t", 1, 1);
    let mut request = session.request([]);
    request.max_wait_ms = FOREVER_MS;
    session.connection.send(&request, 12);
    delete_topic(&mut larch.connect(), "t", 6);
    let reply = session.connection.receive::<FetchRequest>();
    assert!(ErrorCode(reply.responses[0].partitions[0].error_code).is_retriable());
}

#[test]
fn an_idle_session_of_a_thousand_partitions_looks_at_none_of_them() {
    let larch = Larch::builder().toml("storage.durability = 'page-cache'").start();
    let mut session = Session::open(&larch, "t", 1000, 1000);
    let looks = || larch.metric("larch_fetch_partition_looks_total", &[]).unwrap();
    let before = looks();
    assert!(before >= 1000.0);
    (0..100).for_each(|_| assert_eq!(session.fetch(&[]), []));
    // A change of the metadata that comes late may wake each partition once more.
    assert!(looks() - before <= 2000.0, "{} looks", looks() - before);
    session.write(999);
    assert_eq!(session.fetch(&[]), [(999, 1)]);
}
