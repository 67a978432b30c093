//! What goes in comes out: every field, codec and transport, and where Java would put it.

use std::collections::BTreeSet;

use larch_protocol::batch::batches;
use larch_protocol::compression::Codec;
use larch_protocol::wire::FetchRequest;
use larch_protocol::wire::fetch_request::{FetchPartition, FetchTopic};
use larch_protocol::{message, now_ms};
use larch_tests::{Run, Transport, java_tool};
use serde_json::{Value, json};

use crate::site::{Site, json_lines, numbered};

on_both!(
    every_field_survives_every_codec_on_both_transports,
    the_consumers_json_copies_a_topic,
    a_copy_into_fewer_partitions_keeps_every_record,
    keys_land_where_javas_producer_puts_them,
    many_records_keep_their_order_at_every_acks,
);

/// Records for partition 0 of `topic`, as the consumer would print them.
fn awkward_records(topic: &str) -> Vec<Value> {
    let now = now_ms();
    let fields = [
        (json!("k"), json!("plain"), json!([])),
        (json!(null), json!(null), json!([["null", null], ["empty", ""]])),
        (json!(""), json!(""), json!([["a", "2"], ["b", "x"], ["a", "1"]])),
        (
            json!({"base64": "/wAB"}),
            json!({"base64": "gA=="}),
            json!([["bin", {"base64": "/g=="}]]),
        ),
        (json!("clé"), json!("two\r\nlines\u{0} \"日本\" \u{feff}"), json!([["é", "ü"]])),
        (json!(null), json!("long ".repeat(30_000)), json!([])),
    ];
    let record = |(offset, (key, payload, headers)): (i64, _)| {
        json!({
            "topic": topic, "partition": 0, "offset": offset, "ts": now - 1000 * (offset % 3),
            "key": key, "payload": payload, "headers": headers,
        })
    };
    (0..).zip(fields).map(record).collect()
}

fn as_lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

fn stored_codecs(site: &Site, topic: &str) -> Vec<Codec> {
    let partitions = vec![message!(FetchPartition { partition_max_bytes: 1 << 20 })];
    let topics = vec![message!(FetchTopic { topic: topic.into(), partitions })];
    let mut reply = site.broker.connect().call(&message!(FetchRequest { topics }), 12);
    let bytes = reply.responses[0].partitions[0].records.take().unwrap();
    let mut codecs: Vec<_> = batches(&bytes).map(|b| b.unwrap().header.codec().unwrap()).collect();
    codecs.dedup();
    codecs
}

fn every_field_survives_every_codec_on_both_transports(site: &Site) {
    for site in Transport::BOTH.map(|transport| site.over(transport)) {
        for codec in Codec::ALL {
            let topic = site.topic("-p 1");
            let records = awkward_records(&topic);
            site.producer(&topic, &format!("-J -z {codec}")).run_with(as_lines(&records)).success();
            let read = json_lines(&site.consumer(&topic, "-J -e").run().success());
            assert!(read == records, "{codec} gave {read:.200?}");
            assert_eq!(stored_codecs(&site, &topic), [codec]);
        }
    }
}

fn the_consumers_json_copies_a_topic(site: &Site) {
    let (source, copy) = (site.topic("-p 3"), site.topic("-p 3"));
    for partition in [2, 0] {
        let lines = as_lines(&awkward_records(&source));
        site.producer(&source, &format!("-J -p {partition}")).run_with(lines).success();
    }
    site.producer(&copy, "-J").run_with(site.read(&source, "-J")).success();
    for (partition, count) in [(0, 6), (1, 0), (2, 6)] {
        let [source_lines, copy_lines] =
            [&source, &copy].map(|t| site.read(t, &format!("-J -p {partition}")));
        assert_eq!(copy_lines.lines().count(), count);
        assert!(copy_lines.replace(&copy, &source) == source_lines);
    }
}

fn a_copy_into_fewer_partitions_keeps_every_record(site: &Site) {
    let topic = site.topic("-p 2");
    let lines = (0..4).map(|n| json!({"topic": topic, "partition": n, "payload": n.to_string()}));
    let mut producer = site.command("larch-producer", "-J");
    producer.run_with(as_lines(&Vec::from_iter(lines))).success().complains(&["no partition 2"]);
    assert_eq!([site.read(&topic, "-p 0"), site.read(&topic, "-p 1")], ["0\n2\n", "1\n3\n"]);
}

fn keys_land_where_javas_producer_puts_them(site: &Site) {
    let [java, ours, moved] = [(); 3].map(|()| site.topic("-p 7"));
    // Every length of tail, with bytes above 127, which Java holds as negative.
    let lines: String =
        (0..200).map(|n| format!("{}{n}{}\tv\n", "x".repeat(n % 5), "é".repeat(n % 3))).collect();
    let lines = lines + "\tthe empty key\n";
    java_tool("org.apache.kafka.tools.ConsoleProducer")
        .args(["--bootstrap-server", &site.broker.address(Transport::Plain), "--topic", &java])
        .args(["--reader-property", "parse.key=true"])
        .run_with(&lines)
        .success();
    site.producer(&ours, r"-K \t").run_with(&lines).success();
    let in_one = site.read(&ours, "-J").replace(r#""partition":1"#, r#""partition":0"#);
    site.producer(&moved, "-J --repartition").run_with(in_one).success();

    let places =
        |topic| BTreeSet::from_iter(site.read(topic, r"-f %k@%p\n").lines().map(String::from));
    assert_eq!(places(&java).len(), 201);
    assert_eq!(places(&ours), places(&java));
    assert_eq!(places(&moved), places(&java));
}

fn many_records_keep_their_order_at_every_acks(site: &Site) {
    let lines = numbered(0..100_000);
    for acks in ["all", "1", "0"] {
        let topic = site.topic("-p 1");
        site.producer(&topic, &format!("--acks {acks}")).run_with(&lines).success();
        assert!(site.consumer(&topic, "-c 100000").run().success().text() == lines, "acks={acks}");
    }
}
