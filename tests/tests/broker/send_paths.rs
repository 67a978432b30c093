//! How records leave: by `sendfile` on plaintext, in bounded chunks on TLS, and to slow readers.

use std::fs;
use std::io::Read;
use std::time::Duration;

use larch_protocol::frame;
use larch_protocol::wire::FetchRequest;
use larch_tests::raw::{Connection, batch, headers_in, records_in, request};
use larch_tests::{Broker, Larch, Transport, wait_until};
use nix::sys::socket::{setsockopt, sockopt};

use crate::support::*;

const MIB: usize = 1 << 20;

#[test]
fn records_arrive_byte_for_byte_by_sendfile_on_plaintext_and_without_it_on_tls() {
    let values: Vec<_> = (0..20_000).map(|seed| noise(seed, 512)).collect();
    let (mut sockets, mut stored_bytes) = (Vec::new(), 0);
    let calls = trace(Larch::builder(), "sendfile", |larch| {
        let mut producer = with_topic(larch, "t", &[]);
        for values in values.chunks(500) {
            producer.produce("t", 0, batch(values)).unwrap();
        }
        let stored = fs::read(&larch.segments("t", 0)[0]).unwrap();
        stored_bytes = stored.len();
        let records = records_in(&stored).into_iter().map(|(_, record)| record.value.unwrap());
        assert!(records.eq(values.iter().cloned()), "the segment differs from what was sent");

        for (transport, path) in [(Transport::Plain, "sendfile"), (Transport::Tls, "copy")] {
            let mut consumer = larch.connect_over(transport);
            let first = consumer.fetch("t", 0, 0).records.unwrap();
            assert!((7 * MIB..=8 * MIB).contains(&first.len()), "{} bytes", first.len());
            let next = headers_in(&first).last().unwrap().end_offset().to_wire();
            let second = consumer.fetch("t", 0, next).records.unwrap();
            assert!([first, second].concat() == stored, "{transport:?} differs from the segment");
            wait_until(&format!("the bytes to be counted as {path}"), || {
                larch.metric("larch_fetch_bytes_total", &[("path", path)])
                    == Some(stored_bytes as f64)
            });
            sockets.push(traced_socket(&consumer));
        }
    });

    let sent_to = |socket: &String| -> usize {
        let calls = calls.iter().filter(|call| call.contains("sendfile(") && call.contains(socket));
        calls.map(|call| call.rsplit_once(" = ").unwrap().1.parse::<usize>().unwrap()).sum()
    };
    assert_eq!((sent_to(&sockets[0]), sent_to(&sockets[1])), (stored_bytes, 0));
}

#[test]
fn the_last_byte_reaches_a_slow_reader_that_sends_nothing_more() {
    let larch = Larch::start();
    let mut producer = with_topic(&larch, "t", &[]);
    for seed in 0..12 {
        producer.produce("t", 0, batch([noise(seed, MIB / 2 + 7)])).unwrap();
    }
    let stored = producer.read_batches("t", 0);

    for transport in Transport::BOTH {
        let mut consumer = larch.connect_over(transport);
        setsockopt(consumer.socket(), sockopt::RcvBuf, &(128 << 10)).unwrap();
        consumer.send(&request::fetch("t", [(0, 0)]), 12);
        let mut length = [0; frame::LENGTH_BYTES];
        consumer.read_exact(&mut length).unwrap();
        let mut reply = vec![0; u32::from_be_bytes(length) as usize];
        for piece in reply.chunks_mut(16 << 10) {
            // The pause is the slowness: it keeps the broker's socket full to the end.
            std::thread::sleep(Duration::from_millis(2));
            consumer.read_exact(piece).unwrap();
        }
        let (_, reply) = frame::decode_response::<FetchRequest>(reply.into(), 12).unwrap();
        assert!(fetched(&reply)[0] == stored, "{transport:?} differs from what was stored");
    }
}

#[test]
fn a_reader_that_leaves_in_the_middle_of_a_reply_costs_nothing() {
    let larch = Larch::start();
    let mut producer = with_topic(&larch, "t", &[]);
    for seed in 0..16 {
        producer.produce("t", 0, batch([noise(seed, MIB / 2)])).unwrap();
    }
    for transport in Transport::BOTH {
        let mut consumer = larch.connect_over(transport);
        consumer.send(&request::fetch("t", [(0, 0)]), 12);
        consumer.read_exact(&mut [0; 1000]).unwrap();
    }
    wait_metric(&larch, "larch_connections", 1);
    wait_metric(&larch, "larch_buffer_bytes", 0);
    assert_eq!(producer.read_records("t", 0).len(), 16);
    assert!(larch.events().iter().all(|event| event["level"] != "ERROR"), "{}", larch.log());
}

const PARTITIONS: i32 = 1000;
const BATCHES: i64 = 2;
const BUDGET_BYTES: usize = 16 * MIB;

#[test]
fn slow_consumers_of_a_thousand_full_partitions_stay_in_budget_and_all_advance() {
    let limits =
        format!("limits = {{ buffer_memory = \"{BUDGET_BYTES}B\", request_bytes = \"4MiB\" }}");
    let larch = Larch::builder().toml(&limits).start();
    let mut producer = larch.connect();
    producer.create_topic("wide", PARTITIONS, &[]);
    let full = batch([noise(0, 16 << 10)]);
    for first in (0..PARTITIONS).step_by(100).cycle().take(10 * BATCHES as usize) {
        let batches = (first..first + 100).map(|partition| (partition, full.clone()));
        let reply = producer.call(&request::produce("wide", batches), 11);
        assert!(reply.responses[0].partition_responses.iter().all(|p| p.error_code == 0));
    }
    let memory_before = memory_bytes(&larch, "VmRSS");

    // Together they ask for 32 times the budget, and read none of it yet.
    let stalled = [Transport::BOTH; 8].concat().into_iter().map(|transport| {
        let mut consumer = larch.connect_over(transport);
        consumer.send(&fetch_all(&[0; PARTITIONS as usize]), 12);
        consumer
    });
    let stalled: Vec<_> = stalled.collect();

    for transport in Transport::BOTH {
        let mut consumer = larch.connect_over(transport);
        consumer.send(&fetch_all(&[0; PARTITIONS as usize]), 12);
        read_to_the_end(&larch, consumer);
    }
    std::thread::scope(|scope| {
        for consumer in stalled {
            scope.spawn(|| read_to_the_end(&larch, consumer));
        }
    });
    // The allocator and the threads' stacks need room beside the budget.
    let growth = memory_bytes(&larch, "VmHWM") - memory_before;
    assert!(growth < 3 * BUDGET_BYTES, "memory grew by {} MiB", growth / MIB);
    wait_metric(&larch, "larch_buffer_bytes", 0);
}

fn fetch_all(offsets: &[i64]) -> FetchRequest {
    let mut fetch = request::fetch("wide", (0..).zip(offsets.iter().copied()));
    fetch.max_bytes = 50 * MIB as i32;
    fetch
}

/// Takes the reply that is on its way, and fetches on until every partition is read.
fn read_to_the_end(larch: &Larch, mut consumer: Connection) {
    let mut offsets = vec![0; PARTITIONS as usize];
    loop {
        assert!(larch.metric("larch_buffer_bytes", &[]).unwrap() <= BUDGET_BYTES as f64);
        let before = offsets.clone();
        for (offset, records) in
            offsets.iter_mut().zip(fetched(&consumer.receive::<FetchRequest>()))
        {
            *offset += headers_in(&records).len() as i64;
        }
        if offsets.iter().all(|&offset| offset == BATCHES) {
            return;
        }
        assert!(offsets != before, "a fetch brought nothing, with records left to read");
        consumer.send(&fetch_all(&offsets), 12);
    }
}

fn memory_bytes(larch: &Larch, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", larch.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

#[test]
fn producers_that_together_exceed_the_budget_take_turns() {
    let limits = r#"limits = { buffer_memory = "4MiB", request_bytes = "2MiB" }"#;
    let larch = Larch::builder().toml(limits).start();
    let mut connection = with_topic(&larch, "t", &[]);
    let large = batch([noise(0, 1_000_000)]);
    std::thread::scope(|scope| {
        for transport in [Transport::BOTH; 6].concat() {
            let (larch, large) = (&larch, &large);
            scope.spawn(move || {
                let mut producer = larch.connect_over(transport);
                for _ in 0..3 {
                    producer.produce("t", 0, large.clone()).unwrap();
                    assert!(larch.metric("larch_buffer_bytes", &[]).unwrap() <= (4 * MIB) as f64);
                }
            });
        }
    });
    assert_eq!(connection.offsets("t", 0), 0..36);
}
