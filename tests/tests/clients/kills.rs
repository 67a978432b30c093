//! `kill -9` under a real idempotent producer.

use std::process::Stdio;

use larch_tests::{Broker, Larch, Process, Transport, wait_until};

use crate::support::script;

const PARTITIONS: usize = 3;

#[test]
fn twenty_kills_lose_repeat_and_reorder_nothing() {
    let mut larch = Larch::start();
    larch.connect().create_topic("t", PARTITIONS as i32, &[("segment.bytes", "20000")]);
    let mut command = script("counting_producer.py");
    command.args([&larch.address(Transport::Plain), "t", &PARTITIONS.to_string()]);
    let mut producer = Process::spawn_with(&mut command, Stdio::piped());

    let mut wait_for_progress = |records| {
        let lines = |producer: &Process| producer.stdout().iter().filter(|&&b| b == b'\n').count();
        let target = lines(&producer) + records;
        wait_until("more acknowledgements", || {
            assert!(producer.status().is_none(), "the producer ended: {}", producer.stderr());
            lines(&producer) >= target
        });
    };
    // More than the producer keeps unacknowledged, so some of them come from the new process.
    for kill in 0..20 {
        wait_for_progress(600 + 37 * kill);
        larch.kill();
        larch.restart();
    }
    wait_for_progress(600);
    drop(producer.take_stdin());

    let mut acknowledged = [0; PARTITIONS];
    for line in producer.wait().success().text().lines() {
        let fields = Vec::from_iter(line.split(' ').map(|field| field.parse::<usize>().unwrap()));
        let [partition, offset, number] = fields[..] else { panic!("{line}") };
        assert_eq!(offset, number, "partition {partition} acknowledged a wrong offset");
        acknowledged[partition] += 1;
    }
    for (partition, count) in (0..).zip(acknowledged) {
        let stored = larch.connect().read_values("t", partition);
        let misplaced =
            stored.iter().zip(0..).find(|(value, offset)| **value != offset.to_string());
        assert_eq!((stored.len(), misplaced), (count, None), "partition {partition}");
    }
}
