//! `kill -9` and rolling restarts under a real idempotent producer.

use std::process::Stdio;

use larch_tests::tools::{admin, kcat};
use larch_tests::{Broker, Cluster, Larch, Process, Transport, wait_until};

use crate::support::script;

const PARTITIONS: usize = 3;
/// More than the producer keeps unacknowledged, so some of them were sent after what went before.
const PROGRESS: usize = 600;

/// confluent-kafka, writing 0, 1, 2... to each partition of `t`. It ends at its first error.
struct Counting(Process);

impl Counting {
    fn start(broker: &dyn Broker) -> Counting {
        broker.create_topic("t", PARTITIONS as i32, &[("segment.bytes", "20000")]);
        let mut command = script("counting_producer.py");
        command.args([&broker.bootstrap(Transport::Plain), "t", &PARTITIONS.to_string()]);
        Counting(Process::spawn_with(&mut command, Stdio::piped()))
    }

    /// Waits until each partition has had so many more records acknowledged.
    #[track_caller]
    fn wait_for_progress(&mut self, records: usize) {
        let before = lines_by_partition(&self.0);
        wait_until("more acknowledgements", || {
            assert!(self.0.status().is_none(), "the producer ended: {}", self.0.stderr());
            let now = lines_by_partition(&self.0);
            now.into_iter().zip(before).all(|(now, before)| now >= before + records)
        });
    }

    /// Ends it, asserts that each record is stored once and where its acknowledgement says, and
    /// returns how many there are in each partition.
    #[track_caller]
    fn finish(mut self, broker: &dyn Broker) -> [usize; PARTITIONS] {
        self.wait_for_progress(PROGRESS);
        drop(self.0.take_stdin());
        let acknowledged = count_in_order(&self.0.wait().success().text());
        for (partition, count) in (0..).zip(acknowledged) {
            let stored = broker.connect_to_leader("t", partition).read_values("t", partition);
            let misplaced =
                stored.iter().zip(0..).find(|(value, offset)| **value != offset.to_string());
            assert_eq!((stored.len(), misplaced), (count, None), "partition {partition}");
        }
        acknowledged
    }
}

fn lines_by_partition(process: &Process) -> [usize; PARTITIONS] {
    let mut counts = [0; PARTITIONS];
    for line in process.stdout().split_inclusive(|&byte| byte == b'\n') {
        counts[usize::from(line[0] - b'0')] += usize::from(line.ends_with(b"\n"));
    }
    counts
}

/// Counts lines of `partition offset number`, and asserts that both run from 0 in each partition.
#[track_caller]
fn count_in_order(lines: &str) -> [usize; PARTITIONS] {
    let mut counts = [0; PARTITIONS];
    for line in lines.lines() {
        let fields = Vec::from_iter(line.split(' ').map(|field| field.parse::<usize>().unwrap()));
        let [partition, offset, number] = fields[..] else { panic!("{line}") };
        assert_eq!([offset, number], [counts[partition]; 2], "in partition {partition}");
        counts[partition] += 1;
    }
    counts
}

#[test]
fn twenty_kills_lose_repeat_and_reorder_nothing() {
    let mut larch = Larch::start();
    let mut producer = Counting::start(&larch);
    for kill in 0..20 {
        producer.wait_for_progress(200 + 13 * kill);
        larch.kill();
        larch.restart();
    }
    producer.finish(&larch);
}

/// Kills a node that leads a partition. The producer must go on before that node returns.
fn kill_a_leader(is_controller: bool) {
    let mut cluster = Cluster::start(3);
    let mut producer = Counting::start(&cluster);
    for _ in 0..2 {
        let controller = cluster.wait_whole().controller.to_wire();
        let victim = if is_controller { controller } else { cluster.others(controller)[0] };
        cluster.elect("t", victim);
        producer.wait_for_progress(PROGRESS);
        cluster[victim].kill();
        cluster.wait_successor("t", victim);
        producer.wait_for_progress(PROGRESS);
        cluster[victim].restart();
    }
    cluster.wait_whole();
    producer.finish(&cluster);
}

#[test]
fn killing_a_partitions_leader_loses_repeats_and_reorders_nothing() {
    kill_a_leader(false);
}

#[test]
fn killing_the_controller_loses_repeats_and_reorders_nothing() {
    kill_a_leader(true);
}

#[test]
fn a_rolling_restart_gives_a_producer_and_a_consumer_no_error() {
    let mut cluster = Cluster::start(3);
    let mut producer = Counting::start(&cluster);
    // Without -E, kcat ends once it has lost its connection to each broker, even one at a time.
    let mut follow = kcat(&cluster, Transport::Tls, "-C -t t -u -E -X auto.offset.reset=error");
    let mut consumer = Process::spawn(follow.args(["-o", "beginning", "-f", "%p %o %s\n"]));
    for id in cluster.ids() {
        producer.wait_for_progress(PROGRESS);
        cluster[id].stop();
        producer.wait_for_progress(PROGRESS);
        cluster[id].restart();
        admin(&cluster[id], "cluster status --wait").success();
    }
    let acknowledged = producer.finish(&cluster);
    wait_until("the consumer to catch up", || {
        assert!(consumer.status().is_none(), "the consumer ended: {}", consumer.stderr());
        lines_by_partition(&consumer).iter().sum::<usize>() >= acknowledged.iter().sum()
    });
    assert_eq!(count_in_order(&String::from_utf8(consumer.stdout()).unwrap()), acknowledged);
}
