//! The producer's flags, and what it says of records that a topic refuses.

use std::io::Write;
use std::process::Stdio;

use larch_tests::{Process, Run, wait_until};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::site::{Site, fresh_name, json_lines, numbered};

on_both!(
    flags_set_keys_headers_and_nulls,
    a_missing_topic_is_created_quietly,
    a_missing_partition_is_named,
    records_without_keys_reach_every_partition,
    only_the_oversized_record_fails,
    a_slow_stdin_holds_no_record_back,
);

fn flags_set_keys_headers_and_nulls(site: &Site) {
    let topic = site.topic("-p 2");
    site.producer(&topic, "-p 1 -K => -k other -H a=b=c -H a= -H n")
        .run_with("k=>v=>w\nbare\n")
        .success();
    site.producer(&topic, "-p 1 -K : -Z").run_with(":v\nk:\n").success();
    site.producer(&topic, "-p 1 -K :").run_with(":\n").success();
    let headers = json!([["a", "b=c"], ["a", ""], ["n", null]]);
    let expected = json!([
        [1, "k", "v=>w", headers],
        [1, "other", "bare", headers],
        [1, null, "v", []],
        [1, "k", null, []],
        [1, "", "", []],
    ]);
    assert_eq!(site.fields(&topic, &["partition", "key", "payload", "headers"]), expected);
}

fn a_missing_topic_is_created_quietly(site: &Site) {
    let topic = fresh_name();
    let output = site.producer(&topic, "").run_with("hello\n").success();
    assert_eq!((output.text().as_str(), output.stderr.as_str()), ("", ""));
    assert_eq!(site.read(&topic, ""), "hello\n");
}

fn a_missing_partition_is_named(site: &Site) {
    let topic = site.topic("-p 2");
    site.producer(&topic, "-p 2")
        .run_with("x\n")
        .exited(1)
        .complains(&["no partition 2", "0 to 1"]);
}

fn records_without_keys_reach_every_partition(site: &Site) {
    let topic = site.topic("-p 3");
    site.producer(&topic, "").run_with(("x".repeat(1000) + "\n").repeat(2000)).success();
    let partitions = site.read(&topic, "-f %p");
    assert_eq!(partitions.len(), 2000);
    assert!(['0', '1', '2'].iter().all(|&partition| partitions.contains(partition)));
}

fn only_the_oversized_record_fails(site: &Site) {
    let topic = site.topic("-p 1 -c max.message.bytes=2KiB");
    let input = numbered(0..1000) + &"x".repeat(3000) + "\n" + &numbered(1000..2000);
    let output = site.producer(&topic, "--report").run_with(input).exited(1).complains(&[
        "stdin:1001: not stored",
        "MESSAGE_TOO_LARGE",
        "2000 records acknowledged, 1 failed, 0 unknown",
    ]);
    let mut report: Vec<_> =
        (0..2000).map(|n| format!("{topic}\t0\t{n}\tacknowledged\n")).collect();
    report.insert(1000, format!("{topic}\t-\t-\tfailed\n"));
    assert!(output.text() == report.concat());
    assert!(site.read(&topic, "") == numbered(0..2000));

    let reported = json_lines(&site.producer(&topic, "--report -J").run_with("\n{}\n").success());
    let expected = json!({
        "line": 2, "status": "acknowledged", "topic": topic, "partition": 0, "offset": 2000, "error": null,
    });
    assert_eq!(reported, [expected]);
}

fn a_slow_stdin_holds_no_record_back(site: &Site) {
    let topic = site.topic("-p 1");
    let mut producer = Process::spawn_with(&mut site.producer(&topic, "--report"), Stdio::piped());
    let consumer = Process::spawn(&mut site.consumer(&topic, ""));
    let mut stdin = producer.take_stdin();
    for (written, seen) in [("a\nb", "a\n"), ("c\n", "a\nbc\n")] {
        stdin.write_all(written.as_bytes()).unwrap();
        wait_until("the record", || consumer.stdout() == seen.as_bytes());
    }
    wait_until("the report", || producer.stdout().ends_with(b"\t1\tacknowledged\n"));
    producer.signal(Signal::SIGINT);
    producer.wait().exited(1).complains(&["interrupted", "2 records acknowledged, 0 failed"]);
}
