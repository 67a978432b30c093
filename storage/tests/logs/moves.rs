//! A log is copied to another directory while it changes, and the copy takes its place.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use larch_protocol::{DirId, Offset};
use larch_storage::disk::Disk;
use larch_storage::files::{Identity, create_folders};
use larch_storage::log::{CacheLimits, Cause, Copier, Log, LogError, Patience, ReadError, Staging};
use larch_storage::{Arrival, LogDir, Op};

use crate::model::{NO_LIMITS, Shape, read, whole_batches};
use crate::rig::Step::{self, *};
use crate::rig::{
    Case, IDEMPOTENT, IDENTITY, PLAIN, ROOT, Rig, SMALL_BYTES, TINY_CACHES, replica, segment,
    segments_of,
};
use crate::warnings;

const TARGET: &str = "/target";

fn arrival() -> Arrival {
    Arrival { id: replica(1).id, move_id: 9 }
}

fn open_target(rig: &Rig) -> LogDir {
    let identity = Identity { dir: DirId([3; 16]), ..IDENTITY };
    LogDir::open(Arc::new(rig.disk.clone()), TARGET.as_ref(), identity, CacheLimits::default())
        .unwrap()
}

struct Move {
    target: LogDir,
    copier: Copier,
    staging: Staging,
}

impl Move {
    fn begin(rig: &Rig) -> Move {
        create_folders(&rig.disk, TARGET.as_ref()).unwrap();
        let target = open_target(rig);
        let staging = target.stage(arrival()).unwrap().unwrap();
        Move { target, copier: Copier::new(rig.log.clone()), staging }
    }

    /// Returns whether there was a piece.
    fn step(&mut self) -> bool {
        self.copier.read().unwrap().map(|piece| self.staging.apply(piece).unwrap()).is_some()
    }

    /// Finishes the copy, cuts the power, and puts the copy in the rig. Returns the old log.
    fn finish(mut self, rig: &mut Rig) -> Arc<Log> {
        let source = rig.log.clone();
        source.freeze().unwrap();
        while self.step() {}
        assert!(self.staging.is_whole());
        rig.model.durable = rig.model.end();
        rig.disk.power_cut();
        rig.disk.fail_when(|op, path, _| {
            assert!(!path.starts_with(ROOT), "{op:?} on the old path {path:?}");
            None
        });
        rig.dir = open_target(rig);
        assert_eq!(rig.dir.arrivals(), [(arrival(), false)]);
        rig.dir.promote(arrival()).unwrap();
        let heard = warnings::during(|| rig.open_log().unwrap());
        assert_eq!(heard, [""; 0], "the copy needed mending");
        assert!(rig.log.durable_mark().generation > source.durable_mark().generation);
        assert_eq!((rig.log.positions(), rig.log.epochs()), (source.positions(), source.epochs()));
        source
    }
}

fn reopen_after_power_cut(rig: &mut Rig) {
    rig.disk.power_cut();
    rig.dir = open_target(rig);
    rig.open_log().unwrap();
}

fn random_step(random: &mut fastrand::Rng, end: u64) -> Step {
    let value_bytes = [30, 30, 30, 300, 9_000, 40_000][random.usize(..6)];
    let producer = random.bool().then(|| random.u64(..2));
    match random.u8(..20) {
        0 => Trim(random.u64(..=end)),
        1 => Trim(random.u64(..=end / 2)),
        2 | 3 => Truncate(random.u64(end / 2..=end)),
        4 => NewEpoch,
        5 => Checkpoint,
        _ => Append(Shape { value_bytes, producer, ..Shape::SMALL }),
    }
}

#[test]
fn the_journal_replays_nothing_into_a_replica_that_has_left_and_come_back() {
    let mut rig = Rig::new(0, segments_of(10), TINY_CACHES);
    rig.run(&[PLAIN, Journal, PLAIN, Journal]);
    create_folders(&rig.disk, TARGET.as_ref()).unwrap();
    let mut other = open_target(&rig);
    for steps in [&[Truncate(0), IDEMPOTENT, Sync][..], &[]] {
        let (mut staging, mut copier) =
            (other.stage(arrival()).unwrap().unwrap(), Copier::new(rig.log.clone()));
        rig.log.freeze().unwrap();
        while let Some(piece) = copier.read().unwrap() {
            staging.apply(piece).unwrap();
        }
        other.promote(arrival()).unwrap();
        std::mem::swap(&mut rig.dir, &mut other);
        other.delete_log(replica(1).id).unwrap();
        rig.open_log().unwrap();
        rig.assert_recovered();
        rig.run(steps);
    }
    rig.disk.power_cut();
    rig.recover();
    assert_eq!(rig.log.positions().end.0, 2);
}

#[test]
fn the_copy_is_the_source_whatever_that_does_between_pieces() {
    for seed in 0..300 {
        let (_case, mut random) = (Case(format!("seed {seed}")), fastrand::Rng::with_seed(seed));
        let config = segments_of([3, 40, 2000][random.usize(..3)]);
        let limits = if random.bool() { TINY_CACHES } else { CacheLimits::default() };
        let mut rig = Rig::new(seed, config, limits);
        rig.disk.set_short_io(random.bool());
        let mut change = |rig: &mut Rig, most: usize| {
            for _ in 0..random.usize(..=most) {
                rig.run(&[random_step(&mut random, rig.model.end())]);
            }
        };
        change(&mut rig, 20);
        let mut moving = Move::begin(&rig);
        for _ in 0..20 {
            moving.step();
            change(&mut rig, 2);
            let (progress, positions) = (moving.copier.progress(), rig.log.positions());
            assert!(progress.copied_bytes <= progress.total_bytes);
            assert!(progress.offset_lag <= positions.end - positions.start);
        }
        let names = |rig: &Rig, root: &str| -> BTreeSet<_> {
            let files = rig.disk.files(Path::new(root).join("t1-0")).into_iter();
            let segments = files.filter(|path| crate::rig::is_segment(path));
            segments.map(|path| path.file_name().unwrap().to_owned()).collect()
        };
        let segments = names(&rig, ROOT);
        moving.finish(&mut rig);
        assert_eq!(names(&rig, TARGET), segments);
        rig.assert_recovered();
        rig.run(&[IDEMPOTENT, Sync]);
        reopen_after_power_cut(&mut rig);
        rig.assert_recovered();
    }
}

#[test]
fn a_later_epoch_is_saved_in_the_new_directory() {
    let mut rig = Rig::after(3, &[PLAIN, NewEpoch, IDEMPOTENT, Checkpoint, PLAIN, PLAIN]);
    Move::begin(&rig).finish(&mut rig);
    let old = rig.disk.contents(crate::rig::file("epochs"));
    rig.run(&[NewEpoch, CheckpointIfDue]);
    reopen_after_power_cut(&mut rig);
    // No batch carries it, so only the file can have told.
    assert_eq!(rig.log.epochs().latest(), Some(rig.model.epoch));
    assert_eq!(rig.disk.contents(crate::rig::file("epochs")), old);
}

#[test]
fn a_frozen_log_serves_reads_and_takes_no_change_until_it_thaws() {
    let mut rig = Rig::after(3, &[PLAIN; 4]);
    rig.log.freeze().unwrap();
    let (log, epoch, now_ms) = (rig.log.clone(), rig.model.epoch, rig.now_ms);
    let refused = [
        rig.step(PLAIN),
        log.begin_epoch(epoch),
        log.trim(Offset(2), now_ms).map(drop),
        log.truncate(Offset(2), now_ms).map(drop),
    ];
    assert!(refused.iter().all(|it| matches!(it, Err(LogError::Frozen))), "{refused:?}");
    rig.model.assert_served_by(&log);
    log.thaw();
    rig.assert_goes_on();
}

#[test]
fn the_lag_follows_a_truncation_of_what_was_copied() {
    let mut rig = Rig::after(3, &[PLAIN; 5]);
    let mut moving = Move::begin(&rig);
    while moving.step() {}
    assert_eq!(moving.copier.progress().offset_lag, 0);
    rig.run(&[Truncate(6), PLAIN]);
    assert_eq!(moving.copier.progress().offset_lag, 2);
}

/// Moves the log, and checks that these offsets are lost in both copies, and no others.
fn assert_moves_without(mut rig: Rig, lost: Range<u64>) {
    let (done, moved) = mpsc::channel();
    std::thread::spawn(move || {
        let source = Move::begin(&rig).finish(&mut rig);
        done.send((rig, source)).unwrap();
    });
    let (mut rig, source) = moved.recv_timeout(Duration::from_secs(30)).expect("the copy ends");
    let ranges = |log: &Log| -> Vec<_> {
        log.damage()
            .into_iter()
            .map(|it| (it.offsets.start.0..it.offsets.end.0, it.bytes))
            .collect()
    };
    assert!(
        matches!(&ranges(&source)[..], [(offsets, _)] if *offsets == lost),
        "{:?}",
        ranges(&source)
    );
    for _ in 0..2 {
        assert_eq!(ranges(&rig.log), ranges(&source));
        for batch in &rig.model.batches {
            match read(&rig.log, batch.base) {
                Err(ReadError::Damaged(_)) => assert!(lost.contains(&batch.base)),
                served => {
                    whole_batches(&served.unwrap(), rig.model.from(batch.base));
                    assert!(!lost.contains(&batch.base));
                }
            }
        }
        rig.run(&[PLAIN, Checkpoint]);
        reopen_after_power_cut(&mut rig);
    }
}

/// Segments at 0, 6 and 12, all saved.
fn eight_batches() -> Rig {
    let mut rig = Rig::after(3, &[PLAIN; 8]);
    rig.run(&[Checkpoint, SaveMarks]);
    rig
}

#[test]
fn the_copy_finds_rot_that_nobody_had_seen() {
    for (base, byte, lost) in [(6, 100, 8..10), (6, 15, 8..10), (12, 100, 14..16)] {
        let rig = eight_batches();
        rig.edit(&segment(base), |bytes| bytes[SMALL_BYTES + byte] ^= 1);
        assert_eq!(rig.log.damage(), []);
        assert_moves_without(rig, lost);
    }
}

#[test]
fn a_segment_that_is_short_or_missing_moves_as_damage() {
    for (restart, kept, lost) in [(true, 1, 8..12), (true, 0, 6..12), (false, 1, 8..12)] {
        let mut rig = eight_batches();
        match kept {
            0 => rig.disk.erase(segment(6)),
            _ => rig.edit(&segment(6), |bytes| bytes.truncate(kept * SMALL_BYTES + 9)),
        }
        if restart {
            rig.disk.kill();
            rig.start().unwrap();
        }
        assert_moves_without(rig, lost);
    }
}

#[test]
fn an_unreadable_range_moves_as_damage_without_being_read() {
    let mut rig = Rig::after(100, &[PLAIN; 90]);
    rig.run(&[Checkpoint]);
    rig.disk.kill();
    rig.disk.fail_when(|op, path, range| {
        let bad = range.is_some_and(|range| range.start < 8192 && range.end > 4096);
        (op == Op::Read && path == segment(0) && bad).then_some(libc::EIO)
    });
    rig.suspects.insert(segment(0));
    rig.start().unwrap();
    let [damage] = &rig.log.damage()[..] else { panic!("{:?}", rig.log.damage()) };
    assert_eq!(damage.cause, Cause::Unreadable);
    assert_moves_without(rig, damage.offsets.start.0..damage.offsets.end.0);
}

#[test]
fn a_rotten_span_whose_file_then_shrinks_does_not_hold_the_copy_up() {
    let rig = eight_batches();
    rig.edit(&segment(6), |bytes| bytes[15] ^= 1);
    let found = rig.log.read(Offset(7), NO_LIMITS, Patience::Wait);
    assert!(matches!(found, Err(ReadError::Damaged(_))));
    rig.edit(&segment(6), |bytes| bytes.truncate(10));
    assert_moves_without(rig, 6..12);
}

#[test]
fn a_failed_read_of_the_source_is_a_file_error() {
    let rig = eight_batches();
    let mut moving = Move::begin(&rig);
    rig.disk.fail_when(|op, _, _| (op == Op::Read).then_some(libc::EIO));
    let read = moving.copier.read().map(|piece| piece.is_some());
    assert!(matches!(&read, Err(ReadError::File { error, .. }) if error.path == segment(0)));
}

#[test]
fn a_staging_folder_is_neither_staged_again_nor_discarded_while_it_is_written() {
    let rig = eight_batches();
    let mut moving = Move::begin(&rig);
    moving.step();
    assert!(moving.target.stage(arrival()).unwrap().is_none());
    assert!(!moving.target.discard(arrival()).unwrap());
    while moving.step() {}

    let Move { target, staging, .. } = moving;
    drop(staging);
    assert!(target.discard(arrival()).unwrap());
    assert_eq!((target.arrivals(), target.replicas()), (vec![], vec![]));
    assert!(rig.disk.files(TARGET).iter().all(|path| path.parent() == Some(TARGET.as_ref())));
}

#[test]
fn nothing_is_staged_in_a_bare_mount_point() {
    let rig = eight_batches();
    rig.disk.erase(ROOT);
    create_folders(&rig.disk, ROOT.as_ref()).unwrap();
    assert!(rig.dir.stage(arrival()).is_err());
    assert_eq!(rig.disk.list(ROOT.as_ref()).unwrap(), []);
}
