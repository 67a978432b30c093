//! Bytes that are readable without being durable, after a failed sync or a kill.

use larch_protocol::LeaderEpoch;
use larch_storage::log::LogError;
use larch_storage::{Op, StorageError};

use crate::rig::Step::*;
use crate::rig::{Case, PLAIN, Rig, SMALL_BYTES, TINY_CACHES, file, replica, segment, segments_of};

#[test]
fn bytes_of_a_failed_sync_stay_readable_and_never_count_as_durable() {
    for kill in [false, true] {
        let mut rig = Rig::after(10, &[PLAIN, Sync, PLAIN]);
        rig.disk.fail_operation(rig.disk.operations(), libc::EIO);
        rig.step(Sync).unwrap_err();
        assert!(matches!(rig.step(Sync), Err(LogError::Failed(_))));
        assert_eq!(rig.log.positions().durable_end.0, 2);
        assert_eq!(
            rig.disk.contents(segment(0)).unwrap()[SMALL_BYTES..],
            rig.model.batches[1].bytes
        );
        if kill {
            rig.disk.kill();
            rig.start().unwrap();
        } else {
            rig.open_log().unwrap();
        }
        assert_eq!(rig.log.positions().end.0, 2);
        assert_eq!(rig.bases(), [0, 2], "it goes on in a new file");
        rig.assert_recovered();
        rig.assert_goes_on();
    }
}

/// Has another log open files until the rig's own have been closed.
fn evict(rig: &mut Rig) {
    let other = rig.dir.create_log(&replica(2), segments_of(1), 0).unwrap();
    other.begin_epoch(LeaderEpoch(0)).unwrap();
    for _ in 0..3 {
        let batch = rig.model.next_batch(crate::model::Shape::SMALL, rig.now_ms);
        other.append(&batch.sent, LeaderEpoch(0), 0).unwrap();
    }
}

#[test]
fn a_descriptor_is_synced_before_it_is_evicted() {
    for seed in 0..8 {
        let mut rig = Rig::new(seed, segments_of(10), TINY_CACHES);
        rig.run(&[PLAIN]);
        evict(&mut rig);
        let before = rig.disk.operations();
        rig.run(&[Sync]);
        assert_eq!(rig.disk.operations(), before, "the eviction left nothing to sync");
        rig.disk.power_cut();
        rig.recover();
    }
}

#[test]
fn a_sync_that_fails_at_eviction_ends_the_log_at_its_next_append_or_sync() {
    // With two batches, the segment that fails has rolled and takes no append.
    for (batches, next) in [(1, Sync), (1, PLAIN), (2, Sync), (2, PLAIN)] {
        let _case = Case(format!("{batches} batches, then {next:?}"));
        let limits = larch_storage::log::CacheLimits { descriptors: 2, ..TINY_CACHES };
        let mut rig = Rig::new(0, segments_of(1), limits);
        rig.run(&vec![PLAIN; batches]);
        rig.disk
            .fail_when(|op, path, _| (op == Op::Sync && path == segment(0)).then_some(libc::EIO));
        evict(&mut rig);
        assert_eq!(rig.disk.faults_fired(), 1);
        rig.disk.clear_faults();
        let Err(LogError::Storage(StorageError::Io(error))) = rig.step(next) else {
            panic!("the failure did not reach the log");
        };
        assert_eq!((error.op, error.path), (Op::Sync, segment(0)));
        assert_eq!(rig.log.positions().durable_end.0, 0);
        rig.open_log().unwrap();
        assert_eq!(rig.log.positions().end.0, 0);
    }
}

#[test]
fn a_manifest_that_is_only_in_the_cache_is_not_relied_on() {
    // A trim fails or dies at the sync of one copy. After a kill, so does the next write of the
    // other, and then the power goes.
    for seed in 0..192 {
        let _case = Case(format!("seed {seed}"));
        let (first, second) =
            [("manifest.0", "manifest.1"), ("manifest.1", "manifest.0")][seed % 2];
        let mut rig = Rig::new(seed as u64, segments_of(1), Default::default());
        rig.run(&[PLAIN, PLAIN, PLAIN, PLAIN, Checkpoint]);
        let stop_after_writing = |rig: &Rig, name: &'static str, dying: bool| {
            let disk = rig.disk.clone();
            rig.disk.fail_when(move |op, path, _| {
                if op == Op::Write && path.ends_with(name) {
                    // The first of the failing calls does its damage; later ones do nothing.
                    disk.fail_from(disk.operations() - u64::from(dying), libc::EIO);
                }
                None
            });
        };
        stop_after_writing(&rig, first, seed % 4 < 2);
        rig.step(Trim(2)).unwrap_err();
        rig.disk.kill();
        stop_after_writing(&rig, second, true);
        if rig.start().is_ok() {
            rig.assert_recovered();
            rig.step(Trim(4)).unwrap_err();
        }
        rig.disk.power_cut();
        rig.recover();
    }
}

#[test]
fn an_older_leader_epoch_is_refused_since_recovery_would_take_its_batches_for_damage() {
    let mut rig = Rig::after(10, &[PLAIN, NewEpoch, PLAIN]);
    let older = rig.model.batches[0].epoch;
    assert!(matches!(rig.log.begin_epoch(older), Err(LogError::Fenced(_))));
    let batch = &rig.model.batches[0].sent;
    assert!(matches!(rig.log.append(batch, older, 0), Err(LogError::Fenced(_))));
    rig.assert_goes_on();
}

#[test]
fn a_restored_manifest_has_a_durable_name_before_the_other_copy_is_overwritten() {
    for seed in 0..64 {
        let mut rig = Rig::new(seed, segments_of(1), Default::default());
        rig.run(&[PLAIN, Checkpoint]);
        rig.disk.kill();
        rig.disk.erase(file("manifest.0"));
        rig.disk.fail_when(|op, path, _| (op == Op::Sync && path == file("")).then_some(libc::EIO));
        rig.start().unwrap_err();
        rig.disk.kill();
        rig.disk.fail_when(|op, path, _| {
            (op == Op::Write && path == file("manifest.1")).then_some(libc::EIO)
        });
        rig.start().unwrap_err();
        rig.disk.power_cut();
        rig.recover();
    }
}
