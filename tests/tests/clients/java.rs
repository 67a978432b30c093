//! Apache Kafka's own command-line tools.

use std::fs;
use std::process::Command;

use larch_protocol::compression::Codec;
use larch_protocol::now_ms;
use larch_tests::raw::{Record, batch, batch_of, headers_in, records_in};
use larch_tests::{Broker, Larch, Run, Transport, java_client_properties, java_tool};
use serde_json::json;

use crate::support::*;

fn tool(class: &str, broker: &dyn Broker, transport: Transport, arguments: &str) -> Command {
    let mut tool = java_tool(&format!("org.apache.kafka.tools.{class}"));
    let properties = broker.ca().with_file_name("client.properties");
    fs::write(&properties, java_client_properties(broker, transport)).unwrap();
    tool.args(["--bootstrap-server", &broker.address(transport), "--command-config"]);
    tool.arg(properties).args(arguments.split(' '));
    tool
}

/// Runs an admin tool over TLS, and returns what it prints.
#[track_caller]
fn admin(class: &str, broker: &dyn Broker, arguments: &str) -> String {
    tool(class, broker, Transport::Tls, arguments).run().success().text()
}

#[track_caller]
fn assert_says(output: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(output.contains(phrase), "no {phrase:?} in:\n{output}");
    }
}

#[test]
fn the_console_producer_and_consumer_round_trip_over_plaintext() {
    console_round_trip(&Larch::start(), Transport::Plain, &Codec::ALL);
}

#[test]
fn the_console_producer_and_consumer_round_trip_over_tls() {
    console_round_trip(&Larch::start(), Transport::Tls, &Codec::ALL);
}

#[test]
fn the_console_producer_and_consumer_round_trip_on_three_nodes() {
    // Each codec costs a JVM, and followers copy batches without looking inside.
    console_round_trip(&three_nodes().start(), Transport::Plain, &[Codec::Lz4]);
}

fn console_round_trip(larch: &dyn Broker, transport: Transport, codecs: &[Codec]) {
    larch.create_topic("t", 1, &[]);
    // Headers, key and value, as both tools write them.
    let lines = ["twice:1,none:null,twice:\tkey\tcaf\u{e9}", "h:\tnull\t", "h:\t\tnull"];
    let header = |name: &str, value| (name.to_owned(), value);
    let all_kinds =
        vec![header("twice", bytes("1")), header("none", None), header("twice", bytes(""))];
    let expected = [
        (all_kinds, bytes("key"), bytes("caf\u{e9}")),
        (vec![header("h", bytes(""))], None, bytes("")),
        (vec![header("h", bytes(""))], bytes(""), None),
    ];
    let expected =
        expected.map(|(headers, key, value)| Record { timestamp: 0, key, value, headers });

    let mut printed = String::new();
    for &codec in codecs {
        let (start, offset) = (now_ms(), larch.connect_to_leader("t", 0).offsets("t", 0).end);
        let reading = ["parse.key=true", "parse.headers=true", "null.marker=null"];
        tool(
            "ConsoleProducer",
            larch,
            transport,
            &format!("--topic t --compression-codec {codec}"),
        )
        .args(reading.iter().flat_map(|property| ["--reader-property", property]))
        .run_with(lines.join("\n"))
        .success();
        let batches = larch.connect_to_leader("t", 0).fetch("t", 0, offset).records.unwrap();
        for header in headers_in(&batches) {
            assert_eq!(header.codec().unwrap(), codec);
            assert!(header.producer.is_some(), "Java's producer is idempotent by default");
        }
        let stored = Vec::from_iter(records_in(&batches).into_iter().map(|(_, record)| record));
        assert_written_since(start, &stored, &expected);
        for (record, line) in stored.iter().zip(lines) {
            printed += &format!("CreateTime:{}\t{line}\n", record.timestamp);
        }
    }

    let printing = ["print.timestamp=true", "print.key=true", "print.headers=true"];
    let count = lines.len() * codecs.len();
    let arguments = &format!("--topic t --partition 0 --offset earliest --max-messages {count}");
    let consumed = tool("consumer.ConsoleConsumer", larch, transport, arguments)
        .args(printing.iter().flat_map(|property| ["--formatter-property", property]))
        .run()
        .success();
    assert_eq!(consumed.text(), printed);
}

#[test]
fn kafka_topics_creates_grows_describes_and_deletes() {
    let larch = Larch::start();
    let topics = |arguments| admin("TopicCommand", &larch, arguments);
    topics("--create --topic t --partitions 2 --config retention.ms=99999999");
    topics("--alter --topic t --partitions 3");
    let description = topics("--describe");
    assert_says(&description, &["Topic: t\t", "PartitionCount: 3", "retention.ms=99999999"]);
    assert_says(&description, &["Partition: 2\tLeader: 1\tReplicas: 1\tIsr: 1"]);
    larch.connect().create_topic("other", 1, &[]);
    topics("--delete --topic t");
    assert_eq!(topics("--list"), "other\n");
}

#[test]
fn kafka_configs_alters_and_shows_only_what_a_topic_sets() {
    let larch = Larch::start();
    larch.connect().create_topic("t", 1, &[("retention.ms", "99999999")]);
    let configs = |arguments| admin("ConfigCommand", &larch, arguments);
    configs("--topic t --alter --add-config segment.ms=88888888 --delete-config retention.ms");
    let own = configs("--topic t --describe");
    assert_says(&own, &["segment.ms=88888888"]);
    assert!(!own.contains("retention") && !own.contains("cleanup.policy"), "{own}");
    assert_says(&configs("--broker 1 --describe --all"), &["default.replication.factor=1"]);
}

#[test]
fn kafka_delete_records_trims_and_kafka_get_offsets_sees_it() {
    let larch = Larch::start();
    let mut connection = larch.connect();
    connection.create_topic("t", 2, &[]);
    connection.produce("t", 0, batch(["a", "b", "c"])).unwrap();
    let plan = larch.dir().join("trim.json");
    let partitions = [json!({"topic": "t", "partition": 0, "offset": 2})];
    fs::write(&plan, json!({"version": 1, "partitions": partitions}).to_string()).unwrap();
    let trimmed = tool("DeleteRecordsCommand", &larch, Transport::Tls, "--offset-json-file")
        .arg(plan)
        .run()
        .success();
    assert_says(&trimmed.text(), &["t-0\tlow_watermark: 2"]);

    let offsets = |arguments| admin("GetOffsetShell", &larch, arguments);
    assert_eq!(offsets("--topic t --time earliest"), "t:0:2\nt:1:0\n");
    assert_eq!(offsets("--topic t --time latest"), "t:0:3\nt:1:0\n");
}

#[test]
fn dump_log_segments_reads_our_segments() {
    let mut larch = Larch::start();
    let mut connection = larch.connect();
    connection.create_topic("t", 1, &[("segment.bytes", "1024")]);
    let codecs = Codec::ALL.repeat(4);
    for (offset, &codec) in codecs.iter().enumerate() {
        let record = Record { key: bytes("k"), ..Record::new(format!("value-{offset}")) };
        connection.produce("t", 0, batch_of(&[record], codec, None)).unwrap();
    }
    larch.stop();
    let segments = larch.segments("t", 0);
    assert!(segments.len() > 1);

    let files = Vec::from_iter(segments.iter().map(|path| path.to_str().unwrap())).join(",");
    let mut dump = java_tool("org.apache.kafka.tools.DumpLogSegments");
    let dump = dump.args(["--print-data-log", "--files", &files]).run().success();
    // The tool says this of any segment that starts after offset 0, Apache Kafka's own included.
    let harmless = |line: &str| line.starts_with("Non-consecutive") || line.starts_with("  -1 is");
    assert!(dump.stderr.lines().all(harmless), "{}", dump.stderr);
    let text = dump.text();
    assert!(!text.contains("invalid bytes"), "{text}");
    let starting = |start| Vec::from_iter(text.lines().filter(|line| line.starts_with(start)));
    let (batches, records) = (starting("baseOffset: "), starting("| offset: "));
    assert_eq!((batches.len(), records.len()), (codecs.len(), codecs.len()), "{text}");
    for (offset, codec) in codecs.iter().enumerate() {
        assert_says(batches[offset], &[&format!("compresscodec: {codec}"), "isvalid: true"]);
        assert_says(
            records[offset],
            &[&format!("offset: {offset} "), &format!("key: k payload: value-{offset}")],
        );
    }
}
