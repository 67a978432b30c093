//! A directory that fails, hangs or fills gives up what others can take over, and catches up later.

use std::fs;
use std::io::Write;
use std::time::Duration;

use larch_protocol::ErrorCode;
use larch_tests::raw::{batch, encode, request};
use larch_tests::tools::{accept_new_disk, admin, wait_logged};
use larch_tests::{Broker, ClusterBuilder, UNHURRIED, wait_until};

use super::{Trio, three};
use crate::faultfs::{Fault, Op};
use crate::mounts::Volume;
use crate::observe::{Observe, status};
use crate::records::batch_for;
use crate::rig::{SEGMENTS, SICK, WELL};

/// Ends the faults, and asserts that the directory catches up to `end` and can lead again.
#[track_caller]
fn assert_comes_back(trio: &Trio, end: i64) {
    trio.disk.clear_all();
    trio.cluster[1].dir_online(&trio.disk.path()).success();
    trio.cluster.elect(SICK, 1);
    trio.cluster.append(SICK, end..end + 10);
    trio.cluster.assert_replicas_hold(SICK, 0..end + 10);
}

#[test]
fn a_leader_or_follower_whose_write_or_sync_fails_drops_out_and_catches_up_later() {
    let trio = Trio::start(three());
    let mut end = 1;
    for (leader, op) in [(1, Op::Write), (1, Op::Sync), (2, Op::Write), (2, Op::Sync)] {
        trio.cluster.elect(SICK, leader);
        trio.disk.inject(Fault::eio(&[op], SEGMENTS));
        trio.cluster.append(SICK, end..end + 400);
        trio.cluster[1].wait_dir_state(&trio.disk.path(), "offline");
        trio.cluster.wait_in_sync(SICK, &[2, 3]);
        assert_comes_back(&trio, end + 400);
        end += 410;
    }
}

#[test]
fn a_directory_that_an_operator_takes_offline_gives_up_its_leaderships() {
    let trio = Trio::start(three());
    let words = format!("dir offline {} --broker 1", trio.disk.path().display());
    admin(&trio.cluster[1], &words).success();
    trio.cluster.wait_successor(SICK, 1);
    trio.cluster.append(SICK, 1..1000);
    assert_comes_back(&trio, 1000);
}

#[test]
fn a_disk_that_is_replaced_while_its_broker_runs_is_filled_again() {
    let trio = Trio::start(three());
    trio.cluster.append(SICK, 1..2000);
    trio.disk.inject(Fault::eio(&[Op::Write], SEGMENTS));
    trio.cluster.append(SICK, 2000..2010);
    trio.wait_given_up("write");

    trio.disk.clear_all();
    for entry in fs::read_dir(trio.disk.path()).unwrap() {
        let path = entry.unwrap().path();
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }
    accept_new_disk(&trio.cluster[1], &trio.disk.path());
    trio.cluster.elect(SICK, 1);
    trio.cluster.assert_replicas_hold(SICK, 0..2010);
}

fn with_little_memory() -> ClusterBuilder {
    three().toml("limits.buffer_memory = '32MiB'\nlimits.request_bytes = '4MiB'")
}

#[test]
fn a_leader_whose_disk_hangs_while_its_heartbeat_goes_on_is_replaced_within_its_memory() {
    let mut trio = Trio::start(with_little_memory());
    trio.cluster[1].reconfigure(|node| node.env("LARCH_HEALTH__IO_TIMEOUT", "5s"));
    trio.cluster[1].restart();
    [SICK, WELL].into_iter().for_each(|topic| trio.cluster.elect(topic, 1));
    trio.cluster.append(SICK, 1..10);
    let (node, memory_kib) = (&trio.cluster[1], status(&trio.cluster[1], "VmRSS"));

    let hang = trio.disk.inject(Fault::hang(Op::ANY, "*"));
    let produce = encode(1, &request::produce(SICK, [(0, batch([vec![7; 1_000_000]]))]), 11);
    let offer = |_| {
        let mut producer = node.connect();
        producer.socket().set_write_timeout(Some(Duration::from_millis(100))).unwrap();
        // The broker may stop reading at any point.
        let _ = producer.write_all(&produce);
        producer
    };
    let _waiting = Vec::from_iter((0..160).map(offer));
    let more_mib = status(node, "VmRSS").saturating_sub(memory_kib) >> 10;
    assert!(more_mib <= 64, "160 MB of requests cost {more_mib} MiB");

    trio.wait_given_up("hung");
    assert!(trio.disk.held(hang) > 0);
    trio.cluster.append(SICK, 10..1000);
    assert_comes_back(&trio, 1000);
}

#[test]
fn a_follower_whose_disk_hangs_is_dropped_within_its_memory_and_its_other_directory_follows_on() {
    let trio = Trio::start(with_little_memory().toml("cluster.replica_lag_max = '2s'"));
    [SICK, WELL].into_iter().for_each(|topic| trio.cluster.elect(topic, 2));
    let memory_kib = [1, 2].map(|id| status(&trio.cluster[id], "VmRSS"));
    // Nothing but its lag tells of it: `io_timeout` is far off.
    let hang = trio.disk.inject(Fault::hang(Op::ANY, "*"));
    let (mut producer, large) = (trio.cluster[2].connect(), batch([vec![7; 1_000_000]]));
    for offset in 1..=128 {
        let mut request = request::produce(SICK, [(0, large.clone())]);
        request.acks = 1;
        assert_eq!(producer.try_produce(&request).unwrap(), Ok(offset));
    }
    trio.cluster.wait_in_sync(SICK, &[2, 3]);
    wait_until("all to be committed", || producer.offsets(SICK, 0).end == 129);
    for (id, before) in (1..).zip(memory_kib) {
        let more_mib = status(&trio.cluster[id], "VmRSS").saturating_sub(before) >> 10;
        assert!(more_mib <= 64, "128 MB for a hung follower cost node {id} {more_mib} MiB");
    }
    trio.cluster.append(WELL, 1..1000);
    trio.cluster.wait_all_in_sync(WELL);
    // By its path, since a search of the node's directories would hang too.
    let copy = fs::read(trio.well_dir().join(format!("{WELL}-0/{:020}.log", 0))).unwrap();
    assert!(copy == trio.cluster.stored(2, WELL));
    assert!(trio.disk.held(hang) > 0);

    assert_eq!(producer.delete_records(SICK, 0, 128), Ok(128));
    trio.disk.clear(hang);
    trio.cluster.wait_all_in_sync(SICK);
    trio.cluster[1].assert_no_errors();
}

#[test]
fn a_full_leader_hands_over_only_to_a_replica_with_room() {
    let volumes = [(); 2].map(|()| Volume::of_mib(24));
    let dirs = volumes.each_ref().map(|volume| volume.path().join("logs"));
    let mut cluster = three().toml(UNHURRIED).prepare();
    (1..).zip(&dirs).for_each(|(id, dir)| cluster[id].reconfigure(|node| node.log_dirs([dir])));
    let cluster = cluster.started();
    for (topic, replicas) in [("roomy", &[1, 2, 3][..]), ("cramped", &[1, 2])] {
        cluster.create_on(topic, replicas, &["min.insync.replicas=1"]);
        cluster.append(topic, 0..1000);
    }
    let listed_as_full = |id: usize| {
        let is_full = || cluster[1].admin_json(&["dir", "list"])[id - 1]["state"] == "full";
        wait_until(&format!("node {id} to be full"), is_full);
    };
    let second = volumes[1].fill();
    listed_as_full(2);
    let first = volumes[0].fill();
    listed_as_full(1);

    cluster.wait_partition("roomy", "the leader with room", |it| it.leader == Some(3));
    assert_eq!(cluster.wait_all_in_sync("cramped").leader, Some(1));
    assert_eq!(cluster.read("cramped"), 0..1000);
    let refused = cluster[1].connect().produce("cramped", 0, batch_for(1000..1001));
    assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));
    cluster.append("roomy", 1000..1010);

    fs::remove_file(second).unwrap();
    assert_eq!(cluster.wait_successor("cramped", 1), 2);
    cluster.append("cramped", 1000..1010);
    fs::remove_file(first).unwrap();
    for topic in ["roomy", "cramped"] {
        cluster.assert_replicas_hold(topic, 0..1010);
    }
    (1..=3).for_each(|id| cluster[id].assert_no_errors());
}

#[test]
fn a_new_replica_that_does_not_fit_stops_short_of_filling_its_directory() {
    let volume = Volume::of_mib(8);
    let (dir, mut cluster) = (volume.path().join("logs"), three().toml(UNHURRIED).prepare());
    cluster[2].reconfigure(|node| node.log_dirs([&dir]));
    let cluster = cluster.started();
    cluster.create_on("beside", &[2, 3], &[]);
    cluster.create_on("large", &[1], &[]);
    cluster.append("large", 0..20_000);

    admin(&cluster[1], "partition move large:0 --to 1,2").success();
    wait_logged(&cluster[2], &["not filling it further"]);
    cluster.append("beside", 0..10);
    assert_eq!(cluster[2].dir_state(&dir), "online");
    assert_eq!(cluster.wait_all_in_sync("beside").leader, Some(2));
    assert_eq!(cluster.partition(1, "large").unwrap().in_sync, [1]);
}
