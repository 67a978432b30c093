//! The lock, the identity, and replicas that come and go.

use std::path::Path;
use std::sync::Arc;

use larch_protocol::{DirId, Offset, PartitionId, PartitionIndex};
use larch_storage::disk::Disk;
use larch_storage::files::Identity;
use larch_storage::log::{LogConfig, LogError, Patience, RegionError, ReplicaName};
use larch_storage::{LogDir, StorageError, Trouble, inspect};

use crate::model::NO_LIMITS;
use crate::rig::Step::*;
use crate::rig::{IDENTITY, PLAIN, ROOT, Rig, TINY_CACHES, file, open_dir, replica, segment};
use crate::warnings;

fn first_aside_segment(rig: &Rig) -> Option<Vec<u8>> {
    rig.disk.contents(Path::new(ROOT).join("t1-0.1.aside").join(segment(0).file_name().unwrap()))
}

#[test]
fn a_directory_in_use_is_refused_until_it_is_closed() {
    let mut rig = Rig::after(2, &[PLAIN, Sync]);
    assert!(matches!(open_dir(&rig.disk, TINY_CACHES), Err(StorageError::Locked { .. })));
    let verified = inspect::verify(Arc::new(rig.disk.clone()), ROOT.as_ref());
    assert!(matches!(verified, Err(StorageError::Locked { .. })));
    rig.dir.close();
    assert!(matches!(rig.step(PLAIN), Err(LogError::Closed)));
    rig.recover();
}

#[test]
fn a_directory_with_another_identity_is_refused_and_keeps_its_own() {
    let mut rig = Rig::after(2, &[PLAIN, Sync]);
    rig.dir.close();
    let other = Identity { dir: DirId([9; 16]), ..IDENTITY };
    let opened = LogDir::open(Arc::new(rig.disk.clone()), ROOT.as_ref(), other, TINY_CACHES);
    assert!(matches!(opened, Err(StorageError::Foreign { .. })));
    rig.recover();
}

#[test]
fn a_replica_that_is_set_aside_keeps_its_records_and_frees_its_name() {
    let rig = Rig::after(2, &[PLAIN, Sync]);
    rig.dir.set_aside(replica(1).id, "it is unknown").unwrap();
    assert!(matches!(rig.log.check_open(), Err(LogError::Closed)));
    let namesake = ReplicaName { id: replica(2).id, ..replica(1) };
    rig.dir.create_log(&namesake, LogConfig::default(), 0).unwrap();
    rig.disk.power_cut();
    assert_eq!(open_dir(&rig.disk, TINY_CACHES).unwrap().replicas(), [namesake]);
    assert_eq!(first_aside_segment(&rig).unwrap(), rig.model.batches[0].bytes);
}

#[test]
fn a_replica_with_no_manifest_is_set_aside_and_not_deleted() {
    let rig = Rig::after(2, &[PLAIN, Sync]);
    rig.disk.kill();
    ["manifest.0", "manifest.1"].iter().for_each(|name| rig.disk.erase(file(name)));
    let heard = warnings::during(|| {
        assert_eq!(open_dir(&rig.disk, TINY_CACHES).unwrap().replicas(), []);
    });
    assert_eq!(heard.len(), 1, "{heard:?}");
    assert_eq!(first_aside_segment(&rig).unwrap(), rig.model.batches[0].bytes);
}

#[test]
fn a_replica_is_known_by_its_id_under_any_name() {
    let mut rig = Rig::after(2, &[PLAIN, Sync]);
    rig.disk.kill();
    rig.disk.rename(&file(""), &Path::new(ROOT).join("renamed-7")).unwrap();
    rig.recover();
    rig.assert_goes_on();
}

#[test]
fn a_deleted_replica_leaves_nothing_to_the_one_that_takes_its_place() {
    let mut rig = Rig::after(2, &[PLAIN, PLAIN, PLAIN, Sync, SaveMarks]);
    let region = rig.log.read(Offset(0), NO_LIMITS, Patience::Wait).unwrap().region.unwrap();
    rig.dir.delete_log(replica(1).id).unwrap();
    assert!(rig.disk.files(file("")).is_empty());
    rig.dir.create_log(&replica(1), LogConfig::default(), rig.now_ms + 1).unwrap();
    assert!(matches!(region.read_all(), Err(RegionError::Stale)));
    assert!(matches!(rig.step(PLAIN), Err(LogError::Closed)));
    rig.disk.power_cut();
    rig.model = crate::model::Model::new();
    rig.recover();
}

#[test]
fn a_full_volume_is_recovered_and_freed_by_retention() {
    let mut rig = Rig::after(2, &[PLAIN, PLAIN, PLAIN, PLAIN, PLAIN, Checkpoint]);
    let space = rig.dir.space().unwrap();
    rig.disk.set_capacity(space.total_bytes - space.free_bytes + 50);
    let Err(LogError::Storage(StorageError::Io(error))) = rig.step(PLAIN) else {
        panic!("there was room");
    };
    assert_eq!(error.trouble(), Trouble::Full);
    rig.open_log().unwrap();
    rig.assert_recovered();
    rig.log.configure(LogConfig { retention_bytes: Some(1), ..rig.log.config() });
    rig.run(&[Retain(10)]);
    assert_eq!(rig.log.positions().start.0, 8);
    rig.assert_goes_on();
}

#[test]
fn many_replicas_share_one_sync_and_are_found_again_by_topic() {
    let rig = Rig::after(2, &[]);
    let of_second = |index| PartitionId { index: PartitionIndex(index), ..replica(2).id };
    let second = Vec::from_iter((0..40).map(of_second));
    for name in second.iter().map(|&id| ReplicaName { id, ..replica(2) }).chain([replica(3)]) {
        rig.dir.create_log_unsynced(&name, LogConfig::default(), 0).unwrap();
    }
    rig.dir.sync_names().unwrap();
    rig.disk.power_cut();
    let dir = open_dir(&rig.disk, TINY_CACHES).unwrap();
    assert_eq!(dir.topics(), [1, 2, 3].map(replica).map(|it| (it.id.topic, it.topic)));
    assert_eq!((dir.replicas_of(replica(2).id.topic), dir.replica_count()), (second, 42));
}
