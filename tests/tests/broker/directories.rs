//! Several log directories, each known by its identity and not by its path.

use std::fs;

use larch_protocol::ErrorCode;
use larch_tests::raw::{batch, request};
use larch_tests::{Broker, Larch};

use crate::support::*;

const PARTITIONS: i32 = 6;

/// A broker with three directories, and a topic whose partitions each hold their own number.
fn spread() -> Larch {
    let larch = Larch::builder().log_dirs(["a", "b", "c"]).start();
    let mut connection = larch.connect();
    connection.create_topic("t", PARTITIONS, &[]);
    for partition in 0..PARTITIONS {
        connection.produce("t", partition, batch([partition.to_string()])).unwrap();
    }
    larch
}

fn partitions_in(larch: &Larch, dir: &str) -> Vec<i32> {
    (0..PARTITIONS).filter(|n| larch.dir().join(format!("{dir}/t-{n}")).is_dir()).collect()
}

#[track_caller]
fn assert_readable(larch: &Larch, partitions: impl IntoIterator<Item = i32>) {
    for partition in partitions {
        assert_eq!(larch.connect().read_values("t", partition), [partition.to_string()]);
    }
}

#[test]
fn partitions_are_spread_evenly_and_found_after_a_kill() {
    let mut larch = spread();
    assert_eq!(["a", "b", "c"].map(|dir| partitions_in(&larch, dir).len()), [2, 2, 2]);
    larch.kill();
    larch.restart();
    assert_readable(&larch, 0..PARTITIONS);
}

#[test]
fn a_directory_is_recognised_at_another_path_and_place_in_the_list() {
    let mut larch = spread();
    larch.stop();
    fs::rename(larch.dir().join("a"), larch.dir().join("moved")).unwrap();
    larch.reconfigure(|setup| setup.log_dirs(["c", "b", "moved"]));
    larch.restart();
    assert_readable(&larch, 0..PARTITIONS);
}

#[test]
fn an_added_directory_takes_the_next_partitions() {
    let mut larch = spread();
    larch.reconfigure(|setup| setup.log_dirs(["a", "b", "c", "d"]));
    larch.restart();
    with_topic(&larch, "new", &[]).produce("new", 0, batch(["a"])).unwrap();
    assert!(larch.dir().join("d/new-0").is_dir());
    assert_readable(&larch, 0..PARTITIONS);
}

#[test]
fn an_empty_mount_point_is_not_taken_for_an_empty_log() {
    let mut larch = spread();
    larch.stop();
    let lost = partitions_in(&larch, "b");
    let (mount_point, disk) = (larch.dir().join("b"), larch.dir().join("unmounted"));
    fs::rename(&mount_point, &disk).unwrap();
    fs::create_dir(&mount_point).unwrap();

    larch.restart();
    let online = |dir: &str| {
        larch.metric("larch_log_dir_online", &[("dir", larch.dir().join(dir).to_str().unwrap())])
    };
    assert_eq!(["a", "b", "c"].map(online), [1.0, 0.0, 1.0].map(Some));
    assert_readable(&larch, (0..PARTITIONS).filter(|partition| !lost.contains(partition)));
    let mut connection = larch.connect();
    for &partition in &lost {
        assert!(
            connection.produce("t", partition, batch(["x"])).is_err_and(ErrorCode::is_retriable)
        );
        assert!(
            connection
                .list_offset("t", partition, request::LATEST)
                .is_err_and(ErrorCode::is_retriable)
        );
        let reply = connection.fetch("t", partition, 0);
        assert!(ErrorCode(reply.error_code).is_retriable() && reply.records.unwrap().is_empty());
    }

    larch.stop();
    fs::remove_dir(&mount_point).expect("nothing was written to the mount point");
    fs::rename(&disk, &mount_point).unwrap();
    larch.restart();
    assert_readable(&larch, 0..PARTITIONS);
}
