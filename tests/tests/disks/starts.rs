//! A broker starts without a directory that is missing, unreadable or hanging, and takes it back.

use std::fs;
use std::time::Duration;

use larch_protocol::ErrorCode;
use larch_tests::raw::request;
use larch_tests::{Broker, Larch, Unmounter, wait_until};
use nix::errno::Errno;
use tempfile::TempDir;

use crate::faultfs::{Fault, Op};
use crate::mounts::{bind, contents_of};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{Rig, SEGMENTS, SICK, WELL, patient_broker};

fn starts_without_it_and_takes_it_back(fault: Fault, cause: &str) {
    let mut rig = Rig::setup().filled();
    append(&rig.larch, WELL, 0..BATCH);
    // After a kill there are segments to read.
    rig.larch.kill();
    rig.disk.inject(fault);
    rig.set_io_timeout(Duration::from_secs(2));

    rig.wait_offline(cause);
    assert_serves(&rig.larch, WELL, 0..BATCH);
    append(&rig.larch, WELL, BATCH..2 * BATCH);
    let refused = rig.larch.connect().produce(SICK, 0, batch_for(0..1));
    assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));

    rig.disk.clear_all();
    rig.bring_online();
    assert_serves(&rig.larch, SICK, 0..RECORDS);
}

#[test]
fn a_broker_starts_with_a_directory_unreadable() {
    starts_without_it_and_takes_it_back(Fault::eio(Op::READS, "*"), "read");
}

#[test]
fn a_broker_starts_with_a_directory_that_it_may_not_enter() {
    starts_without_it_and_takes_it_back(Fault::fail(Op::ANY, "*", Errno::EACCES), "open");
}

#[test]
fn a_broker_starts_with_a_segment_unreadable() {
    starts_without_it_and_takes_it_back(Fault::eio(Op::READS, SEGMENTS), "read");
}

#[test]
fn a_broker_starts_with_a_directory_hanging() {
    starts_without_it_and_takes_it_back(Fault::hang(Op::ANY, "*"), "hung");
}

#[test]
fn a_broker_starts_with_a_directory_that_hangs_in_recovery() {
    starts_without_it_and_takes_it_back(Fault::hang(Op::READS, SEGMENTS), "hung");
}

#[test]
fn a_broker_starts_with_a_directory_missing_and_does_not_make_it() {
    let mut larch = patient_broker().start();
    let (dir, away) = (larch.log_dirs().remove(0), larch.dir().join("away"));
    larch.connect().create_topic("t", 1, &[]);
    append(&larch, "t", 0..RECORDS);
    larch.stop();
    fs::rename(&dir, &away).unwrap();

    larch.restart();
    assert_eq!((larch.dir_state(&dir), larch.logged("ERROR").len()), ("offline", 1));
    larch.dir_online(&dir).exited(1);
    assert!(!dir.exists());

    fs::rename(&away, &dir).unwrap();
    larch.dir_online(&dir).success();
    assert_serves(&larch, "t", 0..RECORDS);
}

/// A broker that revives at once, whose one log directory is a mount point.
struct Mounted {
    larch: Larch,
    mount: Option<Unmounter>,
    disk: TempDir,
    mount_point: TempDir,
}

impl Mounted {
    fn filled() -> Mounted {
        let [disk, mount_point] = [(); 2].map(|()| TempDir::with_prefix("larch-disk-").unwrap());
        let mount = Some(bind(disk.path(), mount_point.path()));
        let setup = patient_broker().env("LARCH_HEALTH__REVIVE_AFTER", "10ms");
        let larch = setup.log_dirs([mount_point.path()]).start();
        larch.connect().create_topic("t", 1, &[]);
        append(&larch, "t", 0..RECORDS);
        Mounted { larch, mount, disk, mount_point }
    }

    fn assert_untouched_until_it_is_mounted_again(&mut self, end: i64) {
        let dir = self.mount_point.path();
        self.larch.wait_dir_state(dir, "offline");
        self.larch.connect().call(&request::create_topic("new", 2, &[]), 7);
        self.larch.dir_online(dir).exited(1).complains(&["identity"]);
        assert_eq!(self.larch.dir_state(dir), "offline");
        let left: Vec<_> = fs::read_dir(dir).unwrap().map(|it| it.unwrap().file_name()).collect();
        assert!(left.is_empty(), "the mount point now holds {left:?}");

        self.mount = Some(bind(self.disk.path(), dir));
        self.larch.wait_dir_state(dir, "online");
        assert_serves(&self.larch, "t", 0..end);
    }
}

#[test]
fn an_unmounted_disks_mount_point_stays_offline_and_untouched() {
    let mut mounted = Mounted::filled();
    mounted.larch.stop();
    mounted.mount = None;
    mounted.larch.restart();
    mounted.assert_untouched_until_it_is_mounted_again(RECORDS);
}

#[test]
fn a_disk_that_is_unmounted_under_a_running_broker_leaves_its_mount_point_untouched() {
    let mut mounted = Mounted::filled();
    mounted.mount = None;
    // The open segment may still take this, and the broker then has a mark to save.
    let taken = mounted.larch.connect().produce("t", 0, batch_for(RECORDS..RECORDS + BATCH));
    let dir = mounted.mount_point.path();
    wait_until("the broker to notice", || {
        assert_eq!(contents_of(dir), []);
        mounted.larch.dir_state(dir) == "offline"
    });
    mounted.assert_untouched_until_it_is_mounted_again(taken.map_or(RECORDS, |_| RECORDS + BATCH));
}
