//! Replicas that are gone are filled again from their leaders, and never lead while they are empty.

use std::fs;
use std::time::Duration;

use larch_protocol::ErrorCode;
use larch_tests::raw::{numbered, request};
use larch_tests::tools::{accept_new_disk, admin, json, larch_broker, wait_logged};
use larch_tests::{Broker, Cluster, Larch, Run, wait_until};

use crate::support::*;

/// Longer than a replica in doubt waits for the members that are away.
const LONGER_THAN_DOUBT: Duration = Duration::from_secs(12);

fn filled() -> Cluster {
    let cluster = three().start();
    cluster.create_on(T, &[1, 2, 3], &["segment.bytes=500000"]);
    cluster.append(T, 0..2000);
    cluster
}

fn remove_replica(node: &Larch) {
    fs::remove_dir_all(node.log_dirs()[0].join("t-0")).unwrap();
}

fn empty_disk(node: &Larch) {
    let dir = &node.log_dirs()[0];
    fs::remove_dir_all(dir).and_then(|()| fs::create_dir(dir)).unwrap();
}

/// Asserts that node 1 gets all records, and serves them without the other nodes' help.
#[track_caller]
fn assert_refilled(cluster: &Cluster) {
    cluster.append(T, 2000..2010);
    cluster.elect(T, 1);
    // The producer's state came with the records.
    cluster.append(T, 2000..2010);
    cluster.assert_replicas_hold(T, 0..2010);
}

#[test]
fn a_leaders_missing_folder_is_filled_again_by_itself() {
    let mut cluster = filled();
    // It is back before it is missed, so the metadata still has it as the leader.
    cluster[1].kill();
    remove_replica(&cluster[1]);
    cluster[1].restart();
    assert_refilled(&cluster);
}

#[test]
fn a_wiped_disk_stays_offline_until_an_operator_calls_it_new_and_is_then_filled_again() {
    let mut cluster = filled();
    cluster[1].kill();
    empty_disk(&cluster[1]);
    cluster[1].restart();
    cluster.append(T, 2000..2010);
    cluster.wait_in_sync(T, &[2, 3]);
    let dir = cluster[1].log_dirs().remove(0);
    assert_eq!(json(&admin(&cluster[1], "dir list -J").success())[0]["state"], "offline");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);

    accept_new_disk(&cluster[1], &dir);
    assert_refilled(&cluster);
}

#[test]
fn a_machine_that_replaces_a_dead_one_is_filled_again() {
    let mut cluster = filled();
    cluster[1].kill();
    cluster[1].wipe();
    cluster[1].restart();
    accept_new_disk(&cluster[1], &cluster[1].log_dirs()[0]);
    assert_refilled(&cluster);
}

/// Commits on nodes 1 and 2, stops 1, has `wipe` take the records from 2, and starts 2 and 3.
fn only_the_absent_node_has_the_records(wipe: fn(&Larch), then: fn(&Larch)) {
    let mut cluster = filled();
    cluster[3].stop();
    cluster.append(T, 2000..2010);
    cluster[1].stop();
    cluster[2].kill();
    wipe(&cluster[2]);
    cluster.start_nodes(&[2, 3]);
    then(&cluster[2]);

    cluster.wait_partition(T, "no leader", |it| it.leader.is_none());
    assert_lasts(LONGER_THAN_DOUBT, "the wait for node 1", || {
        [2, 3].into_iter().all(|id| {
            let write = cluster[id].connect().produce_to_leader_alone(T, doomed(1));
            write.is_err_and(ErrorCode::is_retriable)
                && cluster.partition(id, T).unwrap().leader.is_none()
        })
    });
    cluster[1].restart();
    cluster.assert_replicas_hold(T, 0..2010);
}

#[test]
fn neither_a_replica_that_lost_its_folder_nor_one_that_lags_leads_in_place_of_the_last_copy() {
    only_the_absent_node_has_the_records(remove_replica, |_| ());
}

#[test]
fn neither_a_new_disk_nor_a_replica_that_lags_leads_in_place_of_the_last_copy() {
    only_the_absent_node_has_the_records(empty_disk, |it| accept_new_disk(it, &it.log_dirs()[0]));
}

#[test]
fn recover_quorum_on_the_last_of_three_voters_brings_back_replicated_topics_with_their_records() {
    let mut cluster = three().start();
    let topics = [("led-by-1", [1, 2, 3]), ("led-by-2", [2, 3, 1]), ("led-by-3", [3, 1, 2])];
    let epochs = topics.map(|(topic, replicas)| {
        cluster.create_on(topic, &replicas, &[]);
        cluster.append(topic, 0..1000);
        cluster.wait_all_in_sync(topic).leader_epoch
    });
    let id = cluster.wait_whole().id;
    cluster.kill_nodes(&[1, 2, 3]);
    for wiped in [1, 2] {
        cluster[wiped].wipe();
    }
    (1..=3).for_each(|id| cluster[id].launch());
    for wiped in [1, 2] {
        wait_logged(&cluster[wiped], &["waiting", &format!("node 3 of {id}")]);
    }
    cluster[3].stop();
    assert!((1..=3).all(|id| !cluster[id].was_ready()));
    cluster.kill_nodes(&[1, 2]);

    let config = cluster[3].config_file();
    larch_broker().args(["recover-quorum", "--yes", "--config"]).arg(config).run().success();
    cluster[3].restart();
    for ((topic, _), epoch) in topics.into_iter().zip(epochs) {
        assert!(cluster.wait_in_sync(topic, &[3]).leader_epoch > epoch);
        let write = request::produce(topic, [(0, numbered::batch(1000..1010))]);
        wait_until("the lone replica to refuse acks=all", || {
            let outcome = cluster[3].connect().try_produce(&write).unwrap();
            outcome.expect_err("one replica is too few") == ErrorCode::NOT_ENOUGH_REPLICAS
        });
    }

    // An operator who cannot wait for more replicas gets the records by lowering the minimum.
    admin(&cluster[3], "topic config led-by-1 min.insync.replicas=1").success();
    assert_eq!(cluster.read("led-by-1"), 0..1000);

    cluster.start_nodes(&[1, 2]);
    for wiped in [1, 2] {
        accept_new_disk(&cluster[wiped], &cluster[wiped].log_dirs()[0]);
    }
    for (topic, _) in topics {
        assert_eq!(cluster.read(topic), 0..1000);
        cluster.append(topic, 1000..1010);
        cluster.assert_replicas_hold(topic, 0..1010);
    }
    assert_eq!(cluster.wait_whole().id, id);
}
