//! The replicas of a dead disk are made again with no command, and never over the last copy.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use larch_tests::tools::{admin_until, json, wait_logged};
use larch_tests::{Cluster, wait_until};
use nix::sys::signal::Signal;

use crate::faultfs::{Fault, FaultFs, Op};
use crate::observe::Observe;
use crate::rig::{SEGMENTS, SICK};

const BOTH_IN_SYNC: &[&str] = &["min.insync.replicas=2"];

/// Node 1 has its only directory on the disk that is to die, and is the only voter.
struct Site {
    cluster: Cluster,
    disk: FaultFs,
}

impl Site {
    fn of(nodes: i32) -> Site {
        let builder = Cluster::builder(1).learners(nodes - 1).toml(
            "cluster.preferred_leader_after = 'never'\nhealth.revive_after = 'never'\n\
             health.io_timeout = '10m'\nhealth.rebuild_after = '300ms'",
        );
        let (disk, mut cluster) = (FaultFs::mount(), builder.prepare());
        cluster[1].reconfigure(|node| node.log_dirs([disk.path()]));
        Site { cluster: cluster.started(), disk }
    }

    fn spare(&self) -> PathBuf {
        self.cluster[1].dir().join("spare")
    }

    fn add_dir(&mut self, dir: &Path) {
        let both = [self.disk.path(), dir.to_owned()];
        self.cluster[1].reconfigure(|node| node.log_dirs(both));
        self.cluster[1].signal(Signal::SIGHUP);
        self.cluster[1].wait_dir_state(dir, "online");
    }

    fn kill_disk(&self) {
        self.disk.inject(Fault::eio(Op::ANY, "*"));
        self.cluster[1].wait_dir_state(&self.disk.path(), "offline");
    }

    fn revive_disk(&self) {
        self.disk.clear_all();
        let words = format!("dir online {} --broker 1 --wait", self.disk.path().display());
        admin_until(0, &self.cluster[1], &words);
    }

    fn rebuilds_on(&self, node: i32) -> Option<f64> {
        self.cluster[node].metric("larch_rebuilds", &[])
    }

    /// Waits until `node` has a copy that is in sync, and the old one has been given up.
    #[track_caller]
    fn wait_rebuilt(&self, node: i32) {
        let is_new = |path: &PathBuf| !path.starts_with(self.disk.path());
        wait_until("a new copy", || self.cluster[node].segments(SICK, 0).iter().any(is_new));
        wait_until("the rebuild to end", || self.rebuilds_on(node) == Some(0.0));
    }

    fn has_old_copy(&self) -> bool {
        self.disk.backing("sick-0").is_dir()
    }

    /// Kills the disk while a producer writes, and has that go on until `node` has the new copy.
    /// Returns how many records were acknowledged.
    fn lose_disk_under_load(&self, node: i32) -> i64 {
        let end = AtomicI64::new(1000);
        self.cluster.append(SICK, 0..1000);
        thread::scope(|scope| {
            let healing = scope.spawn(|| {
                wait_until("the load to begin", || end.load(SeqCst) > 1000);
                self.kill_disk();
                self.wait_rebuilt(node);
            });
            while !healing.is_finished() {
                let from = end.load(SeqCst);
                self.cluster.append(SICK, from..from + 10);
                end.store(from + 10, SeqCst);
                // A steady load, which leaves the cores to the brokers.
                thread::sleep(Duration::from_millis(20));
            }
        });
        end.into_inner()
    }

    /// Leaves the only good copy of some records on the dead disk, and node 2 stopped without them.
    fn strand_a_range(&mut self) {
        self.cluster.create_on(SICK, &[2, 1], BOTH_IN_SYNC);
        self.cluster.append(SICK, 0..600);
        self.cluster[2].stop();
        self.cluster.wait_in_sync(SICK, &[1]);
        self.kill_disk();
        let segment = self.cluster[2].segments(SICK, 0).remove(0);
        let mut bytes = fs::read(&segment).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        fs::write(segment, bytes).unwrap();
    }

    /// Asserts that the rebuild onto `node` restores writes, and ends only with the range.
    fn assert_waits_for_the_range(&self, node: i32, place: &str) {
        wait_logged(&self.cluster[node], &["the old copy is kept", "sick-0"]);
        self.cluster.append(SICK, 600..610);
        assert_eq!((self.rebuilds_on(node), self.has_old_copy()), (Some(1.0), true));
        let dirs = json(&admin_until(0, &self.cluster[1], "dir list --json"));
        let dead = dirs.as_array().unwrap().iter().find(|dir| dir["state"] == "offline").unwrap();
        assert_eq!(dead["replicas"][0]["rebuilding_to"], place);
        self.revive_disk();
        self.wait_rebuilt(node);
        wait_until("the old copy to be deleted", || !self.has_old_copy());
        self.cluster.assert_replicas_hold(SICK, 0..610);
    }
}

#[test]
fn a_disk_that_dies_under_load_is_rebuilt_in_a_spare_directory_and_a_sole_copy_is_left_alone() {
    let mut site = Site::of(3);
    site.cluster.create_on(SICK, &[1, 2, 3], &[]);
    site.cluster.create_on("sole", &[1], &[]);
    site.cluster.append("sole", 0..10);
    site.add_dir(&site.spare());
    let end = site.lose_disk_under_load(1);
    site.cluster.elect(SICK, 1);
    site.cluster.assert_replicas_hold(SICK, 0..end);
    assert!(site.cluster[1].segments(SICK, 0).iter().all(|it| it.starts_with(site.spare())));

    wait_logged(&site.cluster[1], &["cannot rebuild", "sole-0", "only good copy"]);
    assert!(!site.spare().join("sole-0").exists());
    site.revive_disk();
    assert_eq!(site.cluster.read("sole"), 0..10);
    wait_until("the old copy to be deleted", || !site.has_old_copy());
    site.cluster.wait_whole();
}

#[test]
fn a_disk_that_dies_under_load_is_rebuilt_on_a_spare_broker() {
    let site = Site::of(4);
    site.cluster.create_on(SICK, &[1, 2, 3], &[]);
    let end = site.lose_disk_under_load(4);
    site.cluster.wait_partition(SICK, "node 4 in node 1's place", |it| it.replicas == [4, 2, 3]);
    site.cluster.wait_whole();
    site.cluster.elect(SICK, 4);
    site.cluster.assert_replicas_hold(SICK, 0..end);
    wait_logged(&site.cluster[1], &["rebuilding it in", "on broker 4"]);
    wait_logged(&site.cluster[4], &["rebuilt here", "sick-0"]);
}

#[test]
fn an_old_copy_that_returns_after_the_leader_has_died_leads_in_place_of_the_half_made_one() {
    let (spare, mut site) = (FaultFs::mount(), Site::of(2));
    site.cluster.create_on(SICK, &[2, 1], BOTH_IN_SYNC);
    site.cluster.append(SICK, 0..600);
    site.add_dir(&spare.path());
    let hang = spare.inject(Fault::hang(&[Op::Write], SEGMENTS));
    site.kill_disk();
    spare.wait_hit(hang);
    site.cluster[2].kill();
    site.cluster.wait_partition(SICK, "no leader", |it| it.leader.is_none());
    spare.clear_all();

    site.revive_disk();
    site.cluster.wait_in_sync(SICK, &[1]);
    site.cluster[2].restart();
    site.cluster.append(SICK, 600..610);
    wait_until("the half-made copy to be deleted", || !spare.backing("sick-0").exists());
    site.cluster.assert_replicas_hold(SICK, 0..610);
    assert!(site.has_old_copy());
}

#[test]
fn a_rebuild_in_a_spare_directory_keeps_the_old_copy_while_the_leader_lacks_a_range() {
    let mut site = Site::of(2);
    site.strand_a_range();
    site.cluster[2].restart();
    wait_logged(&site.cluster[1], &["cannot rebuild", "no directory has room"]);
    site.add_dir(&site.spare());
    site.assert_waits_for_the_range(1, site.spare().to_str().unwrap());
}

#[test]
fn a_rebuild_on_a_spare_broker_keeps_the_old_copy_while_the_leader_lacks_a_range() {
    let mut site = Site::of(3);
    site.strand_a_range();
    site.cluster[2].restart();
    site.cluster.wait_in_sync(SICK, &[2, 3]);
    let moves = json(&admin_until(0, &site.cluster[2], "partition moves --json"));
    assert_eq!((&moves[0]["adding"][0], &moves[0]["removing"][0]), (&3.into(), &1.into()));
    site.assert_waits_for_the_range(3, "broker 3");
}

#[test]
fn a_directory_held_offline_is_not_rebuilt_and_a_move_off_it_waits_for_the_range_that_it_has() {
    let mut site = Site::of(3);
    site.strand_a_range();
    let hold = format!("dir offline {} --broker 1", site.disk.path().display());
    admin_until(0, &site.cluster[1], &hold);
    site.cluster[2].restart();
    admin_until(0, &site.cluster[2], "partition move sick:0 --to 2,3");
    wait_logged(&site.cluster[2], &["cannot repair offsets 200-399"]);
    wait_until("node 3 to reach the range", || !site.cluster.stored(3, SICK).is_empty());
    assert_eq!(site.cluster.wait_in_sync(SICK, &[2]).replicas, [2, 3, 1]);
    assert_eq!(site.rebuilds_on(3), Some(0.0));

    site.revive_disk();
    wait_until("the old copy to be deleted", || !site.has_old_copy());
    site.cluster.assert_replicas_hold(SICK, 0..600);
}
