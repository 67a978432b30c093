//! The move from Apache Kafka that `docs/migrating.md` describes, with the file that it names.

use std::fs;
use std::ops::Range;
use std::process::Command;

use larch_tests::locate::{checkout, python};
use larch_tests::tools::{client, json};
use larch_tests::{Broker, Cluster, Kafka, Output, Run, Transport, java_peer};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::jvm::Jvm;

/// Named as the group of a Connect sink, which MirrorMaker leaves out by default.
const DRAINED: &str = "connect-sink";
const COPIED_CONFIGS: [(&str, &str); 2] =
    [("retention.ms", "2592000000"), ("max.message.bytes", "500000")];
/// On Larch these would be refused, weaken the topic, or change its timestamps.
const LEFT_OUT_CONFIGS: [(&str, &str); 3] = [
    ("unclean.leader.election.enable", "true"),
    ("min.insync.replicas", "1"),
    ("message.timestamp.type", "LogAppendTime"),
];

#[test]
fn topics_and_groups_move_from_apache_kafka() {
    let kafka = &Kafka::builder().property("transaction.state.log.num.partitions", "1").start();
    let larch = &Cluster::start(3);
    kafka.create_topic("orders", 3, &[&COPIED_CONFIGS[..], &LEFT_OUT_CONFIGS].concat());
    kafka.create_topic("customers", 1, &[("cleanup.policy", "compact")]);
    kafka.create_topic("payments", 1, &[]);
    run(kafka, "larch-producer", "-t customers -K : -Z", "ann:1\nbob:2\nann:\n").success();
    let script = checkout().join("tests/tests/ecosystem/transactions.py");
    python().arg(script).args([&kafka.address(Transport::Plain), "payments"]).run().success();

    // With its start trimmed, an offset means another record in the copy.
    order(kafka, 0..600);
    for partition in 0..3 {
        admin(kafka, &format!("topic trim orders:{partition} --before 100 --yes")).success();
    }
    assert_eq!(resume(kafka, "behind", "beginning").len(), 300);
    order(kafka, 600..900);
    let topics_before = admin(kafka, "topic list").success().text();

    let mut mirror = start_mirror_maker(kafka, larch);
    wait_copied(&mut mirror, kafka, larch, &["orders", "customers", "payments"]);
    assert_eq!(read(larch, "-t payments").success().text(), "first\nlast\n");
    assert_eq!(admin(kafka, "topic list").success().text(), topics_before);
    for (name, value) in COPIED_CONFIGS {
        assert_eq!(config(larch, "orders", name), value);
    }
    for (name, value) in LEFT_OUT_CONFIGS {
        assert_ne!(config(larch, "orders", name), value);
    }
    assert_eq!(config(larch, "customers", "cleanup.policy"), "compact");

    // Kafka is still in use.
    kafka.create_topic("refunds", 2, &[]);
    run(kafka, "larch-producer", "-t refunds", "one\n").success();
    admin(kafka, "topic config customers delete.retention.ms=1234").success();
    let lately = Command::new("date").args(["-u", "+%FT%T.%3N"]).run().success().text();
    order(kafka, 900..1200);
    mirror.wait_for("a changed config", || {
        let value = config(larch, "customers", "delete.retention.ms");
        (value == "1234").then_some(()).ok_or(value)
    });

    // The cut-over: the producers have stopped, and one group reads to the end.
    assert_eq!(resume(kafka, DRAINED, "beginning").len(), 900);
    wait_copied(&mut mirror, kafka, larch, &["orders", "refunds"]);
    assert_eq!(orders_since(kafka, &lately).len(), 300);
    assert_eq!(orders_since(larch, &lately), orders_since(kafka, &lately));
    mirror.wait_for("the offsets of the group that read to the end", || {
        let lags = lags(larch, DRAINED);
        (lags == [Some(0); 3]).then_some(()).ok_or(format!("its lags are {lags:?}"))
    });
    mirror.end(Signal::SIGTERM);
    for (partition, _) in lags(larch, "behind").iter().enumerate().filter(|it| it.1.is_none()) {
        println!("the group that was behind got no offset in partition {partition}");
        admin(larch, &format!("group seek behind --to start -t orders:{partition}")).success();
    }
    order(larch, 1200..1500);

    // A partition that had got no offset would be passed over.
    assert_eq!(resume(larch, DRAINED, "end"), Vec::from_iter(1200..1500));
    let resumed = resume(larch, "behind", "end");
    let (repeated, unread) = resumed.split_at(resumed.partition_point(|&number| number < 600));
    assert_eq!(unread, Vec::from_iter(600..1500));
    println!("the group that was behind read {} of its 300 records again", repeated.len());

    // Tidying up.
    admin(larch, "topic delete mm2-offsets.kafka.internal --yes").success();
}

/// Runs it with the example file, in which only the addresses are changed.
fn start_mirror_maker(kafka: &Kafka, larch: &Cluster) -> Jvm {
    let mut text = fs::read_to_string(checkout().join("config/mirror-maker.properties")).unwrap();
    for (name, broker) in [("kafka", kafka as &dyn Broker), ("larch", larch)] {
        let key = format!("{name}.bootstrap.servers = ");
        let line = text.lines().find(|line| line.starts_with(&key)).expect(&key);
        text = text.replace(line, &(key + &broker.bootstrap(Transport::Plain)));
    }
    let file = kafka.dir().join("mirror-maker.properties");
    fs::write(&file, text).unwrap();
    let mut java = java_peer("connect", "org.apache.kafka.connect.mirror.MirrorMaker");
    Jvm::start("MirrorMaker", java.arg(file))
}

/// Waits until each partition has the same committed records on both sides, but for their offsets.
#[track_caller]
fn wait_copied(mirror: &mut Jvm, kafka: &Kafka, larch: &Cluster, topics: &[&str]) {
    let records = |broker: &dyn Broker, topic| {
        let printed = read(broker, &format!("-t {topic} -J")).text();
        let parse = |line| serde_json::from_str::<Value>(line).unwrap();
        let mut records = Vec::from_iter(printed.lines().map(parse));
        records.iter_mut().for_each(|record| record["offset"] = Value::Null);
        records.sort_by_key(|record| record["partition"].as_i64());
        records
    };
    for topic in topics {
        let originals = records(kafka, topic);
        assert!(!originals.is_empty(), "Kafka has nothing in {topic}");
        mirror.wait_for(&format!("the copy of {topic}"), || {
            let copies = records(larch, topic);
            let counts = format!("{} records, for {} on Kafka", copies.len(), originals.len());
            (copies == originals).then_some(()).ok_or(counts)
        });
    }
}

/// Writes a record for each number.
fn order(broker: &dyn Broker, numbers: Range<u32>) {
    let line = |number| format!("customer{}:{number}\n", number % 50);
    let lines = String::from_iter(numbers.map(line));
    run(broker, "larch-producer", "-t orders -K : -H from=shop", &lines).success();
}

/// The guide's way to compare both sides: each record from `time` on, without its offset.
fn orders_since(broker: &dyn Broker, time: &str) -> Vec<String> {
    let printed =
        read(broker, &format!("-t orders -o @{} -f %p,%T,%k,%s\\n", time.trim())).success().text();
    let mut records = Vec::from_iter(printed.lines().map(String::from));
    records.sort();
    records
}

/// The numbers that a group reads, sorted. It begins at `start` where it has no offset.
fn resume(broker: &dyn Broker, group: &str, start: &str) -> Vec<u32> {
    let printed = read(broker, &format!("-t orders -G {group} -o {start}")).success().text();
    let mut numbers = Vec::from_iter(printed.lines().map(|line| line.parse().unwrap()));
    numbers.sort();
    numbers
}

/// A group's lag in each partition of the orders where it has an offset.
fn lags(larch: &Cluster, group: &str) -> [Option<i64>; 3] {
    let output = admin(larch, &format!("group describe {group} --json"));
    let group: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let mut lags = [None; 3];
    for it in group["partitions"].as_array().into_iter().flatten() {
        lags[it["partition"].as_u64().unwrap() as usize] = it["lag"].as_i64();
    }
    lags
}

fn config(broker: &dyn Broker, topic: &str, name: &str) -> String {
    let all = json(&admin(broker, &format!("topic config {topic} --json")).success());
    let config = all.as_array().unwrap().iter().find(|it| it["name"] == name).expect(name);
    config["value"].as_str().unwrap().into()
}

fn read(broker: &dyn Broker, flags: &str) -> Output {
    run(broker, "larch-consumer", &format!("-e {flags}"), "")
}

fn admin(broker: &dyn Broker, words: &str) -> Output {
    run(broker, "larch-admin", words, "")
}

fn run(broker: &dyn Broker, program: &str, words: &str, input: &str) -> Output {
    client(program, &broker.bootstrap(Transport::Plain), words).run_with(input)
}
