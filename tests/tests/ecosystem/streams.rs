//! Kafka Streams counts exactly, whatever fails beneath it.

use std::time::Instant;

use larch_tests::faultfs::{Fault, FaultFs, Op};
use larch_tests::{Cluster, Kafka, Larch, wait_for, wait_until};

use crate::word_count::WordCount;

const NODES: [i32; 3] = [1, 2, 3];

/// Each node has its turn, so the faults reach every leader and both coordinators.
#[test]
fn counts_are_exact_while_brokers_are_killed_and_disks_fail() {
    let disks = NODES.map(|_| FaultFs::mount());
    let mut cluster = Cluster::builder(3).toml("health.revive_after = '1s'").prepare();
    for (node, disk) in NODES.into_iter().zip(&disks) {
        cluster[node].reconfigure(|it| it.log_dirs([disk.path()]));
    }
    let mut cluster = cluster.started();
    let mut count = WordCount::start(&cluster);

    for node in NODES {
        goes_on(&mut count, &format!("node {node} is killed"), || cluster.kill_nodes(&[node]));
        cluster[node].restart();
        cluster.wait_whole();
    }
    count.crash_inside_a_transaction(&cluster);
    for (node, disk) in NODES.into_iter().zip(&disks) {
        goes_on(&mut count, &format!("the disk of node {node} fails"), || {
            disk.wait_hit(disk.inject(Fault::eio(Op::ANY, "*")));
            wait_until("the directory to go offline", || !is_online(&cluster[node]));
        });
        disk.clear_all();
        wait_until("the directory to return", || is_online(&cluster[node]));
        cluster.wait_whole();
    }
    goes_on(&mut count, "all nodes are killed, and lose what they had not synced", || {
        cluster.kill_nodes(&NODES);
        disks.iter().for_each(|disk| _ = disk.lose_cache(0.5));
        cluster.start_nodes(&NODES);
    });
    count.finish(&cluster);
}

/// Shows that what the other test asks for is what Apache Kafka gives.
#[test]
fn counts_are_exact_on_apache_kafka_too() {
    let kafka = Kafka::builder().property("transaction.state.log.num.partitions", "1").start();
    let mut count = WordCount::start(&kafka);
    count.crash_inside_a_transaction(&kafka);
    count.finish(&kafka);
}

/// Brings a fault about while words are on their way, and waits until later ones are counted.
#[track_caller]
fn goes_on(count: &mut WordCount, fault: &str, cause: impl FnOnce()) {
    count.catch_up();
    let (written, counted) = wait_for("words that are on their way", || {
        Some(count.progress()).filter(|(written, counted)| counted < written)
    });
    let start = Instant::now();
    cause();
    count.catch_up();
    let after = start.elapsed();
    println!("{fault} with {counted} of {written} words counted: caught up after {after:.1?}");
}

fn is_online(node: &Larch) -> bool {
    node.metric("larch_log_dir_online", &[]) == Some(1.0)
}
