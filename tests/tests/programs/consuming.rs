//! Where the consumer starts and stops, and how it prints.

use std::process::Command;

use larch_protocol::now_ms;
use larch_tests::locate::python;
use larch_tests::{Broker, Kafka, Process, Run, Transport, wait_until};
use nix::sys::signal::Signal;

use crate::site::{Site, fresh_name, numbered, on_terminal, shell_line};

on_both!(
    every_kind_of_start_finds_its_record,
    what_is_not_there_is_an_error,
    formats_print_each_field,
    several_topics_and_chosen_partitions_are_read,
    a_follower_sees_new_records_and_new_partitions,
    a_follower_hears_that_its_topic_is_gone,
    a_closed_pipe_is_a_good_end,
    a_terminal_gets_controls_escaped,
);

fn every_kind_of_start_finds_its_record(site: &Site) {
    let (topic, base) = (site.topic("-p 1"), now_ms() - 60_000);
    let record = |n: i64| format!("{{\"payload\":\"{n}\",\"ts\":{}}}\n", base + n * 1000);
    site.producer(&topic, "-J").run_with(String::from_iter((0..5).map(record))).success();
    let (between, after) = (format!("-o @{}", base + 1500), format!("-o @{}", base + 9000));
    for (flags, expected) in [
        ("", 0..5),
        ("-o beginning -c 2", 0..2),
        ("-c 0", 0..0),
        ("-o end", 5..5),
        ("-o 3", 3..5),
        ("-o 5", 5..5),
        ("-o -2", 3..5),
        ("-o -99", 0..5),
        ("-o @2001-02-03", 0..5),
        (&between, 2..5),
        (&after, 5..5),
    ] {
        assert_eq!(site.read(&topic, flags), numbered(expected), "{flags}");
    }
}

fn what_is_not_there_is_an_error(site: &Site) {
    let (topic, absent) = (site.topic_with("a\nb\n"), fresh_name());
    site.consumer(&topic, "-o 3")
        .run()
        .exited(1)
        .complains(&["offset 3 is out of range", "0 to 2"]);
    site.consumer(&topic, "-p 1").run().exited(1).complains(&["no partition 1"]);
    site.consumer(&absent, "").run().exited(1).complains(&["no topic", &absent]);
    site.admin(&format!("describe {absent}")).run().exited(1);
}

fn formats_print_each_field(site: &Site) {
    let (topic, now) = (site.topic("-p 1"), now_ms());
    let full =
        format!(r#"{{"key":"k","payload":"val","ts":{now},"headers":[["a","1"],["b",null]]}}"#);
    site.producer(&topic, "-J").run_with(format!("{full}\n{{\"ts\":{now}}}")).success();
    assert_eq!(site.read(&topic, r"-K \t"), "k\tval\n\t\n");
    assert_eq!(
        site.read(&topic, r"-f %t|%p|%o|%T|%k|%K|%s|%S|%h|%%\n"),
        format!("{topic}|0|0|{now}|k|1|val|3|a=1,b=NULL|%\n{topic}|0|1|{now}||-1||-1||%\n")
    );
}

fn several_topics_and_chosen_partitions_are_read(site: &Site) {
    let topics = [site.topic("-p 3"), site.topic("-p 3")];
    for (n, topic) in topics.iter().enumerate() {
        let record = |p| format!("{{\"partition\":{p},\"payload\":\"{n}.{p}\"}}\n");
        site.producer(topic, "-J").run_with(String::from_iter((0..3).map(record))).success();
    }
    let read = site.read(&topics.join(" "), "-p 0,2");
    let mut lines: Vec<_> = read.lines().collect();
    lines.sort();
    assert_eq!(lines, ["0.0", "0.2", "1.0", "1.2"]);
}

fn a_follower_sees_new_records_and_new_partitions(site: &Site) {
    let topic = site.topic_with("old\n");
    let mut consumer = Process::spawn(&mut site.consumer(&topic, "-o end -v"));
    wait_until("the consumer to start", || consumer.stderr().contains("start offsets are fixed"));
    site.producer(&topic, "").run_with("new\n").success();
    wait_until("the new record", || consumer.stdout() == b"new\n");
    site.admin(&format!("add-partitions {topic} --to 2")).run().success();
    site.producer(&topic, "-p 1").run_with("added\n").success();
    wait_until("the added partition", || consumer.stdout() == b"new\nadded\n");
    consumer.signal(Signal::SIGTERM);
    consumer.wait().success();
}

fn a_follower_hears_that_its_topic_is_gone(site: &Site) {
    let topic = site.topic_with("a\n");
    let mut consumer = Process::spawn(&mut site.consumer(&topic, ""));
    wait_until("the record", || consumer.stdout() == b"a\n");
    site.admin(&format!("delete {topic} --yes")).run().success();
    consumer.wait().exited(1).complains(&["no topic", &topic]);
}

fn a_closed_pipe_is_a_good_end(site: &Site) {
    // The first is cut off in a write, and the second while it waits for records.
    for count in [100_000, 1] {
        let topic = site.topic_with(&numbered(0..count));
        let line =
            format!("set -o pipefail; {} | head -n 1", shell_line(&site.consumer(&topic, "")));
        let output = Command::new("bash").args(["-c", &line]).run().success();
        assert_eq!((output.text().as_str(), output.stderr.as_str()), ("0\n", ""));
    }
}

fn a_terminal_gets_controls_escaped(site: &Site) {
    let topic = site.topic_with("é\x1b[2J\x07\n");
    assert_eq!(
        on_terminal(&site.consumer(&topic, "-e")).run().success().text(),
        "é\\x1b[2J\\x07\r\n"
    );
    assert_eq!(site.read(&topic, ""), "é\x1b[2J\x07\n");
}

/// Commits, aborts and commits a record, and leaves a fourth in an open transaction.
const TRANSACTIONS: &str = "
import os, sys
from confluent_kafka import Producer
brokers, topic = sys.argv[1:]
producer = Producer(
    {'bootstrap.servers': brokers, 'transactional.id': topic, 'transaction.timeout.ms': 600000}
)
producer.init_transactions()
commit, abort = producer.commit_transaction, producer.abort_transaction
for value, end in [('a', commit), ('aborted', abort), ('b', commit), ('open', lambda: os._exit(0))]:
    producer.begin_transaction()
    producer.produce(topic, value)
    producer.flush()
    end()
";

#[test]
fn only_committed_transactions_are_read_from_kafka() {
    let (kafka, site) = (Kafka::shared(), Site::new(Kafka::shared()));
    let topic = site.topic("-p 1");
    python().args(["-c", TRANSACTIONS, &kafka.address(Transport::Plain), &topic]).run().success();
    assert_eq!(site.read(&topic, ""), "a\nb\n");
    assert_eq!(site.read(&topic, "-o 2"), "b\n");
    assert_eq!(site.read(&topic, "--read-uncommitted"), "a\naborted\nb\nopen\n");
}
