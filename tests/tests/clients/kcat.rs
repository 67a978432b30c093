//! kcat, whose Debian build has an older librdkafka than the other clients here.

use std::time::{Duration, Instant};

use larch_protocol::compression::Codec;
use larch_protocol::now_ms;
use larch_tests::raw::{Record, batch, batch_of, headers_in};
use larch_tests::tools::kcat;
use larch_tests::{Broker, Larch, Process, Run, Transport, wait_until};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn kcat_round_trips() {
    round_trip(&Larch::start());
}

#[test]
fn kcat_round_trips_on_three_nodes() {
    round_trip(&three_nodes().start());
}

fn round_trip(larch: &dyn Broker) {
    let padding = compressible();
    let headers = [("twice", bytes(&padding)), ("null", None), ("twice", bytes(""))];
    let headers = Vec::from(headers.map(|(name, value)| (name.to_owned(), value)));
    let expected =
        [(bytes("key"), bytes("caf\u{e9}")), (None, bytes("no key")), (bytes("no value"), None)];
    let expected =
        expected.map(|(key, value)| Record { timestamp: 0, key, value, headers: headers.clone() });

    for transport in Transport::BOTH {
        for codec in Codec::ALL {
            let topic = &format!("{}-{codec}", transport.name());
            larch.create_topic(topic, 1, &[]);
            let start = now_ms();
            kcat(larch, transport, &format!("-P -t {topic} -X compression.codec={codec} -K : -Z"))
                .args(["-H", &format!("twice={padding}"), "-H", "null", "-H", "twice="])
                .run_with("key:caf\u{e9}\n:no key\nno value:\n")
                .success();
            let stored = stored_as(larch, topic, codec);
            assert_written_since(start, &stored, &expected);

            let output = kcat(larch, transport, &format!("-C -t {topic} -c 3 -J")).run().success();
            let read = output
                .text()
                .lines()
                .map(|line| {
                    let record: Value = serde_json::from_str(line).unwrap();
                    json!([record["ts"], record["key"], record["payload"], record["headers"]])
                })
                .collect::<Vec<_>>();
            let text = |field: &Option<Vec<u8>>| {
                field.clone().map(|bytes| String::from_utf8(bytes).unwrap())
            };
            let headers = json!(["twice", padding, "null", null, "twice", ""]);
            let written =
                stored.iter().map(|r| json!([r.timestamp, text(&r.key), text(&r.value), headers]));
            assert_eq!(read, Vec::from_iter(written), "in {topic}");
        }
    }
}

#[test]
fn kcat_creates_a_topic_by_producing_and_can_be_idempotent() {
    let larch = Larch::start();
    kcat(&larch, Transport::Plain, "-P -t fresh -p 0 -X enable.idempotence=true")
        .run_with("a\nb\n")
        .success();
    let mut connection = larch.connect();
    assert_eq!(connection.read_values("fresh", 0), ["a", "b"]);
    assert!(headers_in(&connection.read_batches("fresh", 0))[0].producer.is_some());
    let listing = kcat(&larch, Transport::Tls, "-L").run().success().text();
    assert!(
        listing.contains("\"fresh\"") && listing.contains(&larch.address(Transport::Tls)),
        "{listing}"
    );
}

#[test]
fn kcat_reads_an_empty_partition_the_log_end_and_a_partition_in_error() {
    let larch = Larch::start();
    let mut connection = larch.connect();
    connection.create_topic("t", 2, &[]);
    connection.produce("t", 1, batch(["a", "b"])).unwrap();
    for transport in Transport::BOTH {
        let consume = |from| {
            kcat(&larch, transport, &format!("-C -t t -e -X fetch.wait.max.ms=10 {from}")).run()
        };
        assert_eq!(consume("-p 0").success().complains(&["at offset 0"]).text(), "");
        assert_eq!(consume("-p 1 -o end").success().complains(&["at offset 2"]).text(), "");
        consume("-p 1 -o 7 -X auto.offset.reset=error")
            .exited(1)
            .complains(&["Offset out of range"]);
        assert_eq!(consume("-p 1 -o 7 -X auto.offset.reset=earliest").success().text(), "a\nb\n");
    }
}

#[test]
fn kcat_seeks_by_time_and_from_the_end() {
    let larch = Larch::start();
    let mut connection = larch.connect();
    connection.create_topic("t", 1, &[]);
    let start = now_ms();
    let records =
        [(0, "a"), (10, "b"), (20, "c")].map(|(later, value)| Record::at(start + later, value));
    connection.produce("t", 0, batch_of(&records, Codec::Lz4, None)).unwrap();
    let consume = |from: &str| {
        kcat(&larch, Transport::Plain, &format!("-C -t t -e -o {from}")).run().success().text()
    };
    assert_eq!(consume(&format!("s@{}", start + 5)), "b\nc\n");
    assert_eq!(consume("-1"), "c\n");
}

#[test]
fn a_consumer_that_idles_for_ten_seconds_does_not_spin_and_gets_the_next_record() {
    let larch = Larch::start();
    let mut producer = larch.connect();
    producer.create_topic("t", 3, &[]);
    producer.produce("t", 1, batch(["first"])).unwrap();
    let follow = "-C -t t -u -d protocol -X fetch.wait.max.ms=500";
    let consumer = Process::spawn(&mut kcat(&larch, Transport::Plain, follow));
    wait_until("the first record", || consumer.stdout() == b"first\n");

    let fetches = || consumer.stderr().matches("Sent FetchRequest").count() as u128;
    let (start, before) = (Instant::now(), fetches());
    // The idling is the scenario.
    std::thread::sleep(Duration::from_secs(10));
    let idle_fetches = fetches() - before;
    let possible = start.elapsed().as_millis() / 500 + 2;
    assert!((1..=possible).contains(&idle_fetches), "{idle_fetches} fetches while idle");

    producer.produce("t", 2, batch(["second"])).unwrap();
    wait_until("the second record", || consumer.stdout() == b"first\nsecond\n");
}
