//! Clients that take more than their share, by mistake or not, cost only themselves.

use std::io::{Read, Write};

use bytes::Bytes;
use larch_protocol::ErrorCode;
use larch_protocol::compression::Codec;
use larch_protocol::wire::ProduceRequest;
use larch_tests::raw::{self, Record, batch, batch_of, request};
use larch_tests::{Broker, Larch, Transport, wait_until};

use crate::support::*;

#[test]
fn consumers_that_stop_reading_are_dropped_once_a_producer_needs_their_memory() {
    const BUDGET_BYTES: usize = 2 << 20;
    let larch = Larch::builder().toml(&format!("limits.buffer_memory = {BUDGET_BYTES}")).start();
    let mut producer = larch.connect();
    producer.create_topic("t", 500, &[]);
    for partition in 0..32 {
        producer.produce("t", partition, batch([noise(0, 900_000)])).unwrap();
    }
    let mut fetch = request::fetch("t", (0..500).map(|partition| (partition, 0)));
    fetch.max_bytes = 50 << 20;

    for transport in Transport::BOTH {
        let mut stalled = Vec::new();
        wait_until("stalled consumers to hold most of the budget", || {
            let mut consumer = larch.connect_over(transport);
            consumer.send(&fetch, 12);
            consumer.read_exact(&mut [0; 4]).unwrap();
            stalled.push(consumer);
            larch.metric("larch_buffer_bytes", &[]).unwrap() > BUDGET_BYTES as f64 * 0.7
        });
        producer.produce("t", 0, batch([noise(1, 900_000)])).unwrap();
        drop(stalled);
        wait_metric(&larch, "larch_buffer_bytes", 0);
    }
    assert!(larch.log().contains("stopped reading"));
}

#[test]
fn an_abandoned_fetch_is_freed_with_a_produce_behind_it() {
    let larch = Larch::start();
    let mut client = with_topic(&larch, "t", &[]);
    let mut fetch = request::fetch("t", [(0, 0)]);
    (fetch.min_bytes, fetch.max_wait_ms) = (1 << 20, FOREVER_MS);
    client.send(&fetch, 12);
    wait_metric(&larch, "larch_waiting_fetches", 1);
    client.send(&request::produce("t", [(0, batch(["a"]))]), 11);

    drop(client);
    for gauge in ["larch_waiting_fetches", "larch_connections", "larch_buffer_bytes"] {
        wait_metric(&larch, gauge, 0);
    }
}

#[test]
fn a_produce_of_too_many_entries_closes_its_connection() {
    let larch = Larch::start();
    let entries = |count| request::produce("t", (0..count).map(|index| (index, Bytes::new())));
    for version in [3, 11] {
        let mut connection = with_topic(&larch, &format!("v{version}"), &[]);
        let reply = connection.call(&entries(65_536), version);
        assert_eq!(reply.responses[0].partition_responses.len(), 65_536);
        connection.write_all(&raw::encode(1, &entries(65_537), version)).unwrap();
        assert_eq!(connection.wait_closed(), b"");
    }
    wait_until("both to be logged", || {
        larch.log().matches("more than 65536 partitions").count() == 2
    });
}

#[test]
fn other_clients_are_served_while_batches_that_expand_greatly_are_checked() {
    const BATCHES: usize = 40;
    let larch = Larch::builder().env("TOKIO_WORKER_THREADS", "1").start();
    let mut heavy = with_topic(&larch, "t", &[]);
    let mut light = larch.connect();
    let expanding = batch_of(&[Record::new(vec![0; 50 << 20])], Codec::Zstd, None);
    heavy.send(&request::produce("t", vec![(0, expanding); BATCHES]), 11);

    let mut end = 0;
    wait_until("the first of them to be stored", || {
        end = light.offsets("t", 0).end;
        end > 0
    });
    assert!(end < BATCHES as i64, "nothing was answered until all were checked");
    let outcomes = heavy.receive::<ProduceRequest>().responses.remove(0).partition_responses;
    let stored = outcomes.iter().map(|it| (ErrorCode(it.error_code), it.base_offset));
    assert!(stored.eq((0..BATCHES as i64).map(|offset| (ErrorCode::NONE, offset))));
}
