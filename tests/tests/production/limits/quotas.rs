//! Byte-rate quotas. A busy machine only makes things slower, so every bound on time is a lower one.

use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use larch_protocol::wire::alter_client_quotas_request::{EntityData, EntryData, OpData};
use larch_protocol::wire::*;
use larch_protocol::{frame, message};
use larch_tests::raw::{ADMIN, ADMIN_PASSWORD, Connection, batch, headers_in, request};
use larch_tests::{Broker, Larch, PATIENCE, wait_until};

use super::careless::connect;
use super::memory::buffer_bytes;

const PRODUCE: &str = "producer_byte_rate";
const FETCH: &str = "consumer_byte_rate";
const RECORD_BYTES: usize = 10_000;
/// One record at this rate outlasts any test.
const CRAWL: usize = 2;

/// Sets or removes a quota. A name of `None` is the default.
fn set_quota(larch: &Larch, entity: &[(&str, Option<&str>)], key: &str, rate: Option<usize>) {
    let part = |&(kind, name): &(&str, Option<&str>)| {
        message!(EntityData { entity_type: kind.into(), entity_name: name.map(Into::into) })
    };
    let (value, remove) = (rate.unwrap_or(0) as f64, rate.is_none());
    let ops = vec![message!(OpData { key: key.into(), value, remove })];
    let entries = vec![message!(EntryData { entity: entity.iter().map(part).collect(), ops })];
    let reply = larch.connect().call(&message!(AlterClientQuotasRequest { entries }), 1);
    assert_eq!(reply.entries[0].error_code, 0, "{reply:?}");
}

fn send_as<R: RequestResponsePair>(connection: &mut Connection, id: &str, request: &R, v: i16) {
    let mut bytes = BytesMut::new();
    frame::encode_request(&mut bytes, 1, &id.into(), request, v).unwrap();
    connection.write_all(&bytes).and_then(|()| connection.flush()).unwrap();
}

fn receive<R: RequestResponsePair>(connection: &mut Connection, version: i16) -> R::Response {
    frame::decode_response::<R>(connection.read_frame().unwrap(), version).unwrap().1
}

fn one_record() -> ProduceRequest {
    request::produce("t", [(0, batch([[0; RECORD_BYTES]]))])
}

/// Returns the reply's throttle time.
fn produce_as(connection: &mut Connection, client_id: &str) -> i32 {
    send_as(connection, client_id, &one_record(), 11);
    let reply = receive::<ProduceRequest>(connection, 11);
    assert_eq!(reply.responses[0].partition_responses[0].error_code, 0);
    reply.throttle_time_ms
}

fn throttled_seconds(larch: &Larch, kind: &str) -> f64 {
    larch.metric("larch_throttled_seconds_total", &[("kind", kind)]).unwrap()
}

fn with_topic(larch: Larch) -> Larch {
    larch.create_topic("t", 1, &[]);
    larch
}

#[test]
fn the_nearest_quota_applies_and_a_reply_tells_its_throttle_time_at_once() {
    let larch = with_topic(Larch::builder().logins().start());
    let anonymous = |client_id| produce_as(&mut larch.connect(), client_id);
    let admin = |client_id| produce_as(&mut larch.connect_as(ADMIN, ADMIN_PASSWORD), client_id);
    assert_eq!(anonymous("a"), 0);
    assert_eq!(throttled_seconds(&larch, "produce"), 0.0);

    set_quota(&larch, &[("client-id", None)], PRODUCE, Some(CRAWL));
    set_quota(&larch, &[("client-id", Some("fast"))], PRODUCE, Some(1 << 30));
    set_quota(&larch, &[("user", Some(ADMIN))], PRODUCE, Some(2 * CRAWL));
    set_quota(&larch, &[("user", Some(ADMIN)), ("client-id", Some("a"))], PRODUCE, Some(1 << 30));
    // Each client id has the default to itself.
    let told = [anonymous("a"), anonymous("b"), anonymous("fast"), admin("fast"), admin("a")];
    let hundreds_of_seconds = told.map(|ms| ms / 100_000);
    assert_eq!(hundreds_of_seconds, [50, 50, 0, 25, 0], "{told:?}");

    let told_seconds = f64::from(told.iter().sum::<i32>()) / 1000.0;
    assert!((throttled_seconds(&larch, "produce") - told_seconds).abs() < 0.01);
    assert_eq!(throttled_seconds(&larch, "fetch"), 0.0);
}

#[test]
fn a_change_of_quota_releases_those_that_wait_and_they_hold_no_memory_meanwhile() {
    let larch = with_topic(Larch::start());
    let (entity, mut observer) = ([("user", None)], larch.connect());
    for change in [Some(1 << 30), None] {
        let before = observer.offsets("t", 0).end;
        set_quota(&larch, &entity, PRODUCE, Some(CRAWL));
        let [mut debtor, mut newcomer] = [0, 0].map(|n| connect(&larch, n));
        assert!(produce_as(&mut debtor, "a") > 0);
        send_as(&mut debtor, "a", &request::metadata(&[], false), 12);
        send_as(&mut newcomer, &"long".repeat(8000), &one_record(), 11);

        let patience = Some(Duration::from_millis(500));
        newcomer.socket().set_read_timeout(patience).unwrap();
        assert!(newcomer.read_frame().is_err(), "a newcomer passed its quota's debt");
        newcomer.socket().set_read_timeout(Some(PATIENCE)).unwrap();
        wait_until("no memory to be held", || buffer_bytes(&larch) == 0);
        assert_eq!(observer.offsets("t", 0).end, before + 1);
        debtor.socket().set_nonblocking(true).unwrap();
        assert!(debtor.socket().peek(&mut [0]).is_err(), "a throttled connection was answered");
        debtor.socket().set_nonblocking(false).unwrap();

        set_quota(&larch, &entity, PRODUCE, change);
        receive::<MetadataRequest>(&mut debtor, 12);
        assert_eq!(receive::<ProduceRequest>(&mut newcomer, 11).throttle_time_ms, 0);
    }
}

#[test]
fn a_producer_that_ignores_its_throttle_time_is_held_to_the_rate() {
    const RATE: usize = 100_000;
    const RECORDS: usize = 36;
    let larch = &with_topic(Larch::start());
    set_quota(larch, &[("client-id", None)], PRODUCE, Some(RATE));

    let pipelining = |id: &str| {
        let mut connection = connect(larch, 1);
        (0..RECORDS).for_each(|_| send_as(&mut connection, id, &one_record(), 11));
        (0..RECORDS).for_each(|_| drop(receive::<ProduceRequest>(&mut connection, 11)));
    };
    let without_acks = |id: &str| {
        let (mut connection, mut unanswered) = (larch.connect(), one_record());
        unanswered.acks = 0;
        (1..RECORDS).for_each(|_| send_as(&mut connection, id, &unanswered, 11));
        produce_as(&mut connection, id);
    };
    let reconnecting =
        |id: &str| (0..RECORDS).for_each(|_| _ = produce_as(&mut larch.connect(), id));
    let in_parallel = |id: &str| {
        let share = || (0..RECORDS / 4).for_each(|_| _ = produce_as(&mut larch.connect(), id));
        thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(share))));
    };
    let ways = [
        ("pipelining", &pipelining as &(dyn Fn(&str) + Sync), 1),
        ("without acks", &without_acks, 1),
        ("reconnecting", &reconnecting, 1),
        ("in parallel", &in_parallel, 4),
    ];
    thread::scope(|scope| {
        for (id, way, connections) in ways {
            scope.spawn(move || {
                let began = Instant::now();
                way(id);
                // A second's worth is free, and each connection may be one request ahead.
                let least = ((RECORDS - connections) * RECORD_BYTES) as f64 / RATE as f64 - 1.0;
                assert!(began.elapsed().as_secs_f64() >= least, "{id}: {:?}", began.elapsed());
            });
        }
    });
    assert_eq!(larch.connect().offsets("t", 0).end as usize, ways.len() * RECORDS);
}

#[test]
fn a_fetch_is_cut_to_a_seconds_worth_and_a_consumer_held_to_the_rate() {
    const RATE: usize = 55_000;
    let larch = with_topic(Larch::start());
    let mut client = larch.connect();
    (0..20).for_each(|_| _ = produce_as(&mut client, "producer"));
    let batches_in = |reply: &FetchResponse| {
        headers_in(reply.responses[0].partitions[0].records.as_ref().unwrap()).len()
    };
    let mut fetch = request::fetch("t", [(0, 0)]);
    set_quota(&larch, &[("client-id", Some("held"))], FETCH, Some(RATE));
    set_quota(&larch, &[("client-id", Some("crawling"))], FETCH, Some(CRAWL));
    assert_eq!(batches_in(&client.call(&fetch, 12)), 20);

    // It does not wait for more than it may have.
    (fetch.min_bytes, fetch.max_wait_ms) = (1 << 20, i32::MAX);
    let began = Instant::now();
    (0..4).for_each(|_| send_as(&mut client, "held", &fetch, 12));
    (0..4).for_each(|_| assert_eq!(batches_in(&receive::<FetchRequest>(&mut client, 12)), 5));
    assert!(began.elapsed().as_secs_f64() >= (15 * RECORD_BYTES) as f64 / RATE as f64 - 1.0);

    send_as(&mut client, "crawling", &fetch, 4);
    let reply = receive::<FetchRequest>(&mut client, 4);
    assert_eq!((batches_in(&reply), reply.throttle_time_ms / 100_000), (1, 50));
    assert!(throttled_seconds(&larch, "fetch") >= 5000.0);
}
