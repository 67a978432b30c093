//! Power cuts, which drop whatever a node had not synced, in its logs and in its metadata.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::thread;

use larch_protocol::ErrorCode;
use larch_tests::raw::{numbered, request};
use larch_tests::{Broker, Cluster, PATIENCE, wait_until, wait_within};

use super::three;
use crate::faultfs::{Fault, FaultFs, Op};

const BATCH: i64 = 10;
const TOPICS: [(&str, [i32; 3]); 3] = [("a", [1, 2, 3]), ("b", [2, 3, 1]), ("c", [3, 1, 2])];

/// Three voters, each with all of its files on a disk of its own.
struct Machines {
    cluster: Cluster,
    disks: [FaultFs; 3],
}

impl Machines {
    fn start() -> Machines {
        let (disks, mut cluster) = ([(); 3].map(|()| FaultFs::mount()), three().prepare());
        for (id, disk) in (1..).zip(&disks) {
            let [meta, logs] = ["meta", "logs"].map(|name| disk.path().join(name));
            cluster[id].reconfigure(|node| node.metadata_dir(meta).log_dirs([logs]));
        }
        Machines { cluster: cluster.started(), disks }
    }

    /// Cuts these nodes' power at once. Of each unsynced tail, `share` reaches the disk. Returns
    /// how many bytes are lost.
    fn cut_power(&mut self, ids: &[i32], share: f64) -> u64 {
        self.cluster.kill_nodes(ids);
        let disks = ids.iter().map(|&id| &self.disks[id as usize - 1]);
        let lost_bytes = disks.clone().map(|disk| disk.cut_power_keeping(share)).sum();
        disks.for_each(FaultFs::clear_all);
        lost_bytes
    }

    /// Writes to each of [`TOPICS`] from `ends` on, and cuts all power while every disk has a batch
    /// that it has not synced. Returns the acknowledged ends.
    fn cut_all_power_under_load(&mut self, ends: [i64; 3], share: f64) -> [i64; 3] {
        let acknowledged = ends.map(AtomicI64::new);
        thread::scope(|scope| {
            for ((topic, _), end) in TOPICS.into_iter().zip(&acknowledged) {
                let mut leader = self.cluster.connect_to_leader(topic, 0);
                scope.spawn(move || {
                    loop {
                        let at = end.load(SeqCst);
                        let batch = numbered::batch(at..at + BATCH);
                        match leader.try_produce(&request::produce(topic, [(0, batch)])) {
                            Ok(Ok(first)) => assert_eq!(first, end.fetch_add(BATCH, SeqCst)),
                            Ok(Err(code)) => assert!(code.is_retriable(), "{code}"),
                            Err(_) => return,
                        }
                    }
                });
            }
            // A failed wait must end the writers too, or the scope would never be left.
            let loaded = wait_within(PATIENCE, || {
                let mut pairs = acknowledged.iter().zip(ends);
                pairs.all(|(now, before)| now.load(SeqCst) >= before + 20 * BATCH).then_some(())
            });
            let held = wait_within(PATIENCE, || {
                let hang = |disk: &FaultFs| {
                    disk.inject(Fault::hang(&[Op::Sync], "*.log|logs/journal/0|logs/journal/1"))
                };
                let syncs: Vec<_> = self.disks.iter().map(|disk| (disk, hang(disk))).collect();
                let all_held =
                    || syncs.iter().all(|&(disk, rule)| disk.held(rule) > 0).then_some(());
                // The first hang may have stopped every writer before the last was in place.
                let held = wait_within(std::time::Duration::from_secs(2), all_held);
                syncs.iter().filter(|_| held.is_none()).for_each(|&(disk, rule)| disk.clear(rule));
                held
            });
            let lost_bytes = self.cut_power(&[1, 2, 3], share);
            assert!(loaded.and(held).is_some() && lost_bytes > 0, "{acknowledged:?} {held:?}");
        });
        acknowledged.map(AtomicI64::into_inner)
    }

    /// Asserts that every acknowledged record is there and that writes resume, and returns the ends.
    #[track_caller]
    fn assert_resumes(&self, acknowledged: [i64; 3]) -> [i64; 3] {
        for ((topic, _), end) in TOPICS.into_iter().zip(acknowledged) {
            let served = self.cluster.read(topic);
            assert!(served.start == 0 && served.end >= end, "{topic} has {served:?} of {end}");
            // The batch that was in flight, whether or not it was kept, and a new one.
            self.cluster.append(topic, end..end + BATCH);
            self.cluster.append(topic, end + BATCH..end + 2 * BATCH);
            assert_eq!(self.cluster.read(topic), 0..end + 2 * BATCH);
        }
        acknowledged.map(|end| end + 2 * BATCH)
    }
}

fn with_topics() -> Machines {
    let machines = Machines::start();
    TOPICS.iter().for_each(|(topic, replicas)| machines.cluster.create_on(topic, replicas, &[]));
    machines
}

#[test]
fn after_a_power_cut_of_all_nodes_every_acknowledged_record_is_there_and_writes_resume() {
    let (mut machines, mut ends) = (with_topics(), [0; 3]);
    // Unsynced tails are gone whole, torn within a header, and torn within the records.
    for share in [0.0, 0.005, 0.6] {
        let acknowledged = machines.cut_all_power_under_load(ends, share);
        machines.cluster.start_nodes(&[1, 2, 3]);
        ends = machines.assert_resumes(acknowledged);
        for ((topic, _), end) in TOPICS.into_iter().zip(ends) {
            machines.cluster.assert_replicas_hold(topic, 0..end);
        }
    }
}

fn one_node_never_returns(share: f64) {
    let mut machines = with_topics();
    let lost = machines.cluster.wait_whole().controller.to_wire();
    let acknowledged = machines.cut_all_power_under_load([0; 3], share);
    let rest = machines.cluster.others(lost);
    machines.cluster.start_nodes(&rest);
    machines.assert_resumes(acknowledged);
    for (topic, _) in TOPICS {
        assert!(machines.cluster.stored(rest[0], topic) == machines.cluster.stored(rest[1], topic));
    }
}

#[test]
fn after_a_power_cut_of_all_nodes_two_carry_on_if_the_third_never_returns() {
    one_node_never_returns(0.0);
}

#[test]
fn after_a_power_cut_that_tears_every_tail_two_nodes_carry_on_if_the_third_never_returns() {
    one_node_never_returns(0.6);
}

/// Pauses node 3, acknowledges on 1 and 2, cuts 2's power, pauses 1, resumes 3 and restarts 2.
/// Returns how many bytes node 2 has lost.
fn leave_a_lagging_node_with_one_that_lost_power(machines: &mut Machines, config: &str) -> u64 {
    machines.cluster.create_on("t", &[1, 2, 3], &[config]);
    machines.cluster.append("t", 0..10);
    machines.cluster.pause(3);
    machines.cluster.append("t", 10..1000);
    let lost_bytes = machines.cut_power(&[2], 0.0);
    machines.cluster.pause(1);
    machines.cluster.resume(3);
    machines.cluster[2].restart();
    lost_bytes
}

#[test]
fn a_node_that_lost_power_has_what_it_acknowledged_and_leads_a_lagging_one() {
    let mut machines = Machines::start();
    leave_a_lagging_node_with_one_that_lost_power(&mut machines, "larch.durability=fsync");
    let cluster = &mut machines.cluster;
    assert_eq!(cluster.wait_successor("t", 1), 2);
    assert_eq!(cluster.read("t"), 0..1000);
    cluster.append("t", 1000..1010);
    cluster.resume(1);
    cluster.assert_replicas_hold("t", 0..1010);
}

#[test]
fn under_page_cache_a_node_that_lost_power_and_a_lagging_one_wait_for_the_last_copy() {
    let mut machines = Machines::start();
    let config = "larch.durability=page-cache";
    assert!(leave_a_lagging_node_with_one_that_lost_power(&mut machines, config) > 0);
    let cluster = &mut machines.cluster;
    cluster.wait_partition("t", "no leader", |it| it.leader.is_none());
    for id in [2, 3] {
        wait_until("a write to be refused", || {
            let write = cluster[id].connect().produce_to_leader_alone("t", numbered::batch(0..1));
            write.expect_err("nobody may lead") == ErrorCode::NOT_LEADER_OR_FOLLOWER
        });
    }
    cluster.resume(1);
    cluster.append("t", 1000..1010);
    cluster.assert_replicas_hold("t", 0..1010);
}
