//! confluent-kafka and kafka-python round-trip records in every codec, on both listeners.

use larch_protocol::compression::Codec;
use larch_protocol::now_ms;
use larch_tests::raw::Record;
use larch_tests::{Broker, Larch, Run, Transport};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn confluent_kafka_round_trips() {
    for transport in Transport::BOTH {
        round_trip("confluent-kafka", &Larch::start(), transport, &sample());
    }
}

#[test]
fn confluent_kafka_round_trips_on_three_nodes() {
    for transport in Transport::BOTH {
        round_trip("confluent-kafka", &three_nodes().start(), transport, &sample());
    }
}

#[test]
fn kafka_python_round_trips() {
    for transport in Transport::BOTH {
        round_trip("kafka-python", &Larch::start(), transport, &sample_for_kafka_python());
    }
}

#[test]
fn kafka_python_round_trips_on_three_nodes() {
    for transport in Transport::BOTH {
        round_trip("kafka-python", &three_nodes().start(), transport, &sample_for_kafka_python());
    }
}

/// It refuses to send a null header value, or a record with neither key nor value.
fn sample_for_kafka_python() -> Vec<Record> {
    let mut records = sample();
    records.retain(|record| record.key.is_some() || record.value.is_some());
    for record in &mut records {
        record.headers.retain(|(_, value)| value.is_some());
    }
    records
}

/// Every pairing of null, empty and binary keys and values, with times out of order.
fn sample() -> Vec<Record> {
    let fields = [None, bytes(""), Some(Vec::from_iter(0..=255))];
    let headers = [("twice", bytes(&compressible())), ("null", None), ("twice", bytes(""))];
    let headers = Vec::from(headers.map(|(name, value)| (name.to_owned(), value)));
    let start = now_ms() - 60_000;
    let record = |n: usize| Record {
        timestamp: start + (n as i64 * 7 + 3) % 9,
        key: fields[n / 3].clone(),
        value: fields[n % 3].clone(),
        headers: headers.clone(),
    };
    let large = Record::at(start, compressible().repeat(500));
    (0..9).map(record).chain([large]).collect()
}

fn round_trip(client: &str, larch: &dyn Broker, transport: Transport, records: &[Record]) {
    for codec in Codec::ALL {
        larch.create_topic(codec.name(), 1, &[]);
    }
    let sent: Value =
        records.iter().map(|r| json!([r.timestamp, r.key, r.value, r.headers])).collect();
    let job = json!({
        "client": client,
        "address": larch.address(transport),
        "ca": (transport == Transport::Tls).then(|| larch.ca()),
        "codecs": Codec::ALL.map(Codec::name),
        "records": sent,
    });
    let output = script("round_trip.py").run_with(job.to_string()).success();
    let read: Value = serde_json::from_slice(&output.stdout).unwrap();
    for codec in Codec::ALL {
        assert!(stored_as(larch, codec.name(), codec) == records, "{codec} was stored changed");
        assert!(read[codec.name()] == sent, "{codec} over {transport:?} was read changed");
    }
}
