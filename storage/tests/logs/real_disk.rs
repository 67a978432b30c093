//! What only a real file system can show.

use std::io::{IoSlice, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use larch_protocol::Offset;
use larch_storage::disk::{Disk, Open, RealDisk};
use larch_storage::files::{read_exact_at, write_all_at};
use larch_storage::log::{Log, Patience};
use larch_storage::{LogDir, StorageError, inspect};
use tempfile::TempDir;

use crate::model::{Model, NO_LIMITS, Shape, whole_batches};
use crate::rig::{IDENTITY, TINY_CACHES, replica, segments_of};

/// Beside the build, since the system's own may be in memory.
fn folder() -> TempDir {
    crate::warnings::listen();
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn open(root: &Path) -> Result<LogDir, StorageError> {
    LogDir::open(Arc::new(RealDisk), root, IDENTITY, TINY_CACHES)
}

fn filled(dir: &LogDir) -> (Arc<Log>, Model) {
    let (log, mut model) =
        (dir.create_log(&replica(1), segments_of(100), 0).unwrap(), Model::new());
    log.begin_epoch(model.epoch).unwrap();
    for _ in 0..10 {
        let batch = model.next_batch(Shape { value_bytes: 1_500, ..Shape::SMALL }, 100);
        log.append(&batch.sent, model.epoch, 100).unwrap();
        model.batches.push(batch);
    }
    (log, model)
}

#[test]
fn an_uncached_read_takes_any_position_and_length() {
    let folder = folder();
    let (path, mut bytes) = (folder.path().join("file"), vec![0; 10_000]);
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let file = RealDisk.open(&path, Open::CreateNew).unwrap();
    write_all_at(&*file, &path, &mut [IoSlice::new(&bytes)], 0).unwrap();
    let file = RealDisk.open(&path, Open::ReadUncached).unwrap();
    for range in [0..1, 1..4_096, 4_095..4_097, 4_096..8_192, 77..10_000, 9_999..10_000] {
        let mut piece = vec![0; range.len()];
        read_exact_at(&*file, &path, &mut piece, range.start as u64).unwrap();
        assert_eq!(piece, bytes[range]);
    }
    assert_eq!(file.read_at(&mut [0; 9], 10_000).unwrap(), 0);
}

#[test]
fn a_torn_tail_is_cut_behind_the_lock() {
    let folder = folder();
    let dir = open(folder.path()).unwrap();
    let (_, mut model) = filled(&dir);
    assert!(matches!(open(folder.path()), Err(StorageError::Locked { .. })));
    dir.close();
    let last = RealDisk.open(&folder.path().join(format!("t1-0/{:020}.log", 16)), Open::Write);
    last.unwrap().set_size(4_000).unwrap();

    let dir = open(folder.path()).unwrap();
    let log = dir.open_log(replica(1).id, segments_of(100), &Default::default(), 0).unwrap();
    model.cut(18);
    model.assert_served_by(&log);
    log.checkpoint(0).unwrap();
    dir.close();
    let report = inspect::verify(Arc::new(RealDisk), folder.path()).unwrap();
    assert_eq!((report.replicas, report.findings), (1, Vec::new()));
}

#[test]
fn a_region_goes_to_a_socket_as_it_lies() {
    let folder = folder();
    let dir = open(folder.path()).unwrap();
    let (log, model) = filled(&dir);
    let mut region = log.read(Offset(3), NO_LIMITS, Patience::Wait).unwrap().region.unwrap();
    let (file, (sender, mut receiver)) = (region.open().unwrap(), UnixStream::pair().unwrap());
    while !region.is_empty() {
        let sent = file.send_to(sender.as_fd(), region.position(), region.len().min(999)).unwrap();
        assert!(sent > 0);
        region.advance(sent);
    }
    drop(sender);
    let mut bytes = Vec::new();
    receiver.read_to_end(&mut bytes).unwrap();
    assert_eq!(whole_batches(&bytes, model.from(3)), 3);
}

#[test]
fn only_what_can_be_read_without_waiting_is_called_cached() {
    let folder = folder();
    let path = folder.path().join("file");
    let file = RealDisk.open(&path, Open::CreateNew).unwrap();
    write_all_at(&*file, &path, &mut [IoSlice::new(&[7; 9_000])], 0).unwrap();
    // A kernel or file system that cannot tell answers "no" to everything.
    let mut piece = [0; 5_000];
    match file.read_cached_at(&mut piece, 100) {
        Some(count) => assert_eq!((count, piece), (5_000, [7; 5_000])),
        None => assert!(!file.is_cached(100, 5_000)),
    }
    assert!(!file.is_cached(0, 1 << 20));
    assert_eq!(file.read_cached_at(&mut piece, 9_000), None);
}
