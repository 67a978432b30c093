//! A torn tail is cut; rot is marked, and the batches around it are served.

use std::ops::Range;
use std::path::Path;

use larch_protocol::Offset;
use larch_storage::log::{Cause, Damage, Patience, ReadError, ReadLimits};
use larch_storage::{Op, StorageError};

use crate::model::{NO_LIMITS, Shape, read};
use crate::rig::Step::{self, *};
use crate::rig::{Case, PLAIN, ROOT, Rig, SMALL_BYTES, file, segment};

/// A byte of a batch, and the bit to flip in it. The leader epoch is 5.
pub const FLIPS: [(&str, usize, u8); 9] = [
    ("record", 100, 1),
    ("crc", 18, 4),
    ("length, longer", 9, 1),
    ("length, shorter", 11, 2),
    ("base offset", 7, 1),
    ("base offset, negative", 0, 128),
    ("leader epoch, higher", 14, 1),
    ("leader epoch, lower", 15, 1),
    ("leader epoch, negative", 12, 128),
];

/// Six batches in one segment, then `steps` and a kill. The epoch has been saved.
fn six_batches(steps: &[Step]) -> Rig {
    let mut rig = Rig::after(100, &[CheckpointIfDue]);
    rig.run(&[PLAIN; 6]);
    rig.run(steps);
    rig.disk.kill();
    rig
}

fn each_flip(batches: Range<usize>, steps: &[Step], check: impl Fn(&mut Rig, usize)) {
    for batch in batches {
        for (what, byte, bit) in FLIPS {
            let _case = Case(format!("batch {batch}: {what}"));
            let mut rig = six_batches(steps);
            rig.edit(&segment(0), |bytes| bytes[batch * SMALL_BYTES + byte] ^= bit);
            check(&mut rig, batch);
        }
    }
}

fn lose_marks(rig: &Rig) {
    ["marks.0", "marks.1"].iter().for_each(|name| rig.disk.erase(Path::new(ROOT).join(name)));
}

/// Small batches of the first segment.
fn small(batches: Range<usize>, cause: Cause) -> Damage {
    let (from, to) = (batches.start as u64, batches.end as u64);
    let bytes = from * SMALL_BYTES as u64..to * SMALL_BYTES as u64;
    Damage { offsets: Offset(2 * from)..Offset(2 * to), bytes, cause }
}

/// Checks that nothing was cut, and that all but this range is served.
fn assert_only_lost(rig: &Rig, lost: &Damage) {
    assert_eq!(rig.log.damage(), std::slice::from_ref(lost));
    assert_eq!(rig.log.positions().end.0, rig.model.end());
    for batch in &rig.model.batches {
        match read(&rig.log, batch.base) {
            Err(ReadError::Damaged(damage)) => {
                assert!(damage == *lost && lost.offsets.contains(&Offset(batch.base)));
            }
            other => {
                let rest = rig.model.from(batch.base);
                let count = crate::model::whole_batches(&other.unwrap(), rest);
                assert!(rest[..count].iter().all(|it| !lost.offsets.contains(&Offset(it.base))));
                assert_eq!(rig.log.epochs().epoch_at(Offset(batch.base)), Some(batch.epoch));
            }
        }
    }
}

/// Starts, and checks that the range is lost now, after more appends and a restart, and in `verify`.
fn assert_damage_lasts(rig: &mut Rig, base: u64, lost: Damage) {
    rig.start().unwrap();
    assert_only_lost(rig, &lost);
    rig.run(&[NewEpoch, PLAIN, Checkpoint]);
    rig.disk.power_cut();
    rig.start().unwrap();
    assert_only_lost(rig, &lost);
    assert_eq!(rig.verify(), [(segment(base), lost)]);
}

fn assert_cut_at(rig: &mut Rig, batch: usize) {
    let (before, position) = (rig.disk.contents(segment(0)).unwrap(), batch * SMALL_BYTES);
    rig.model.durable = 2 * batch as u64;
    rig.recover();
    assert_eq!(rig.model.batches.len(), batch);
    let aside = rig.disk.contents(file(&format!("{:020}.{position}.cut", 0)));
    assert_eq!(aside.as_deref(), Some(&before[position..]));
    rig.assert_goes_on();
    assert_eq!(rig.verify(), []);
}

#[test]
fn above_the_mark_the_log_is_cut_at_the_first_bad_batch_and_the_rest_set_aside() {
    each_flip(0..5, &[Sync], assert_cut_at);
}

#[test]
fn below_the_mark_one_bad_batch_is_all_that_is_lost() {
    each_flip(0..6, &[Sync, SaveMarks], |rig, batch| {
        assert_damage_lasts(rig, 0, small(batch..batch + 1, Cause::Checksum));
    });
}

#[test]
fn with_no_mark_a_bad_batch_that_a_good_one_follows_is_damage() {
    each_flip(0..5, &[Sync, SaveMarks], |rig, batch| {
        lose_marks(rig);
        assert_damage_lasts(rig, 0, small(batch..batch + 1, Cause::Checksum));
    });
}

#[test]
fn with_no_mark_a_bad_last_batch_is_a_torn_tail() {
    for length in [1, 16, 61, SMALL_BYTES - 1] {
        let mut rig = six_batches(&[Sync, SaveMarks]);
        lose_marks(&rig);
        rig.edit(&segment(0), |bytes| bytes.truncate(5 * SMALL_BYTES + length));
        assert_cut_at(&mut rig, 5);
    }
}

#[test]
fn verify_names_every_flip_in_a_checkpointed_segment() {
    each_flip(0..6, &[Checkpoint], |rig, batch| {
        let (found, flipped) = (rig.verify(), Offset(2 * batch as u64));
        assert!(matches!(&found[..], [(_, it)] if it.offsets.contains(&flipped)), "{found:?}");
    });
}

#[test]
fn a_lookup_does_not_believe_a_header_that_is_not_the_indexed_one() {
    for (what, byte, bit) in &FLIPS[1..] {
        let mut rig = six_batches(&[Checkpoint]);
        rig.edit(&segment(0), |bytes| bytes[2 * SMALL_BYTES + byte] ^= bit);
        rig.start().unwrap();
        assert!(matches!(read(&rig.log, 5), Err(ReadError::Damaged(_))), "{what}");
        assert!(rig.log.damage()[0].offsets.contains(&Offset(4)), "{what}");
    }
}

#[test]
fn a_flipped_epoch_at_a_segments_edge_does_not_rewrite_the_history_of_a_rebuild() {
    for (base, byte) in [(8, 15), (4, SMALL_BYTES + 14)] {
        let mut rig = Rig::after(2, &[PLAIN, PLAIN, PLAIN, PLAIN, PLAIN, PLAIN, Checkpoint]);
        let expected = rig.log.epochs();
        rig.disk.kill();
        rig.disk.erase(file("epochs"));
        rig.edit(&segment(base), |bytes| bytes[byte] ^= 1);
        rig.start().unwrap();
        assert_eq!(rig.log.epochs(), expected);
    }
}

#[test]
fn a_zeroed_block_costs_the_batches_that_it_touches() {
    let mut rig = Rig::after(100, &[PLAIN; 80]);
    rig.run(&[Sync, SaveMarks]);
    rig.disk.kill();
    rig.edit(&segment(0), |bytes| bytes[4096..8192].fill(0));
    let touched = 4096 / SMALL_BYTES..8192usize.div_ceil(SMALL_BYTES);
    assert_damage_lasts(&mut rig, 0, small(touched, Cause::Checksum));
}

#[test]
fn a_segment_that_is_cut_short_or_missing_is_damage_until_it_is_put_back() {
    for save in [Checkpoint, SaveMarks] {
        for kept in [Some(SMALL_BYTES + 70), None] {
            let _case = Case(format!("{save:?}, {kept:?}"));
            let mut rig = Rig::after(3, &[PLAIN; 7]);
            rig.run(&[Sync, save]);
            rig.disk.kill();
            let whole = rig.disk.contents(segment(0)).unwrap();
            match kept {
                Some(length) => rig.disk.overwrite(segment(0), &whole[..length]),
                None => rig.disk.erase(segment(0)),
            }
            let mut lost = small(usize::from(kept.is_some())..3, Cause::Missing);
            if matches!(save, SaveMarks) {
                // No file tells how long the segment was.
                lost.bytes.end = kept.unwrap_or(0) as u64;
                lost.cause = if kept.is_some() { Cause::Checksum } else { Cause::Missing };
            }
            assert_damage_lasts(&mut rig, 0, lost);
            if matches!(save, Checkpoint) {
                rig.disk.overwrite(segment(0), &whole);
                rig.recover();
            }
        }
    }
}

#[test]
fn a_segment_that_shrinks_under_a_running_log_is_damage() {
    let rig = Rig::after(3, &[PLAIN; 4]);
    rig.edit(&segment(0), |bytes| bytes.truncate(SMALL_BYTES + 10));
    let region = rig.log.read(Offset(0), NO_LIMITS, Patience::Wait).unwrap().region.unwrap();
    assert!(matches!(region.read_all(), Err(larch_storage::log::RegionError::Missing)));
    assert_only_lost(&rig, &small(1..3, Cause::Missing));
}

#[test]
fn a_truncation_into_damage_keeps_the_offsets_before_it_as_damage() {
    for (is_missing, is_known) in [(false, true), (false, false), (true, true)] {
        let _case = Case(format!("missing: {is_missing}, known: {is_known}"));
        let mut rig = six_batches(&[Sync, if is_known { SaveMarks } else { Checkpoint }]);
        match is_missing {
            true => rig.disk.erase(segment(0)),
            false => rig.edit(&segment(0), |bytes| bytes[2 * SMALL_BYTES..4 * SMALL_BYTES].fill(0)),
        }
        rig.start().unwrap();
        assert_eq!(rig.log.truncate(Offset(6), rig.now_ms).unwrap(), Offset(6));
        rig.model.cut(6);
        let [lost] = &rig.log.damage()[..] else { panic!("{:?}", rig.log.damage()) };
        assert_eq!(lost.offsets, Offset(if is_missing { 0 } else { 4 })..Offset(6));
        rig.disk.power_cut();
        assert_damage_lasts(&mut rig, 0, lost.clone());
    }
}

#[test]
fn appends_go_on_in_a_new_file_once_the_open_segment_is_found_gone() {
    let mut rig = Rig::after(100, &[PLAIN, Sync]);
    rig.disk.erase(segment(0));
    crate::healing::scrub(&rig);
    rig.run(&[PLAIN, Sync, SaveMarks]);
    rig.disk.power_cut();
    rig.start().unwrap();
    assert_eq!(read(&rig.log, 2).unwrap(), rig.model.batches[1].bytes);
}

#[test]
fn an_unreadable_range_is_damage_only_in_a_suspect_and_heals_once_it_reads_again() {
    let break_block = |rig: &Rig| {
        rig.disk.fail_when(|op, path, range| {
            let bad = range.is_some_and(|range| range.start < 16_384 && range.end > 12_288);
            (op == Op::Read && path == segment(0) && bad).then_some(libc::EIO)
        });
    };
    for save in [Checkpoint, SaveMarks] {
        let _case = Case(format!("{save:?}"));
        let batch = Append(Shape { records: 1, value_bytes: 10_000, ..Shape::SMALL });
        let mut rig = Rig::after(1_000, &[batch, batch, batch, Sync, save]);
        rig.disk.kill();
        break_block(&rig);
        let error = match rig.start() {
            Err(StorageError::Io(error)) => error.path,
            other => {
                other.unwrap();
                let limits = ReadLimits { bytes_max: 1, ..NO_LIMITS };
                let outcome = rig.log.read(Offset(1), limits, Patience::Wait);
                let Err(ReadError::File { error, .. }) = outcome else { panic!("{outcome:?}") };
                assert_eq!(rig.log.damage(), []);
                rig.log.close();
                error.path
            }
        };
        rig.suspects.insert(error);
        rig.open_log().unwrap();
        let length = rig.model.batches[0].bytes.len() as u64;
        let (offsets, bytes) = (Offset(1)..Offset(2), length..2 * length);
        let lost = Damage { offsets, bytes, cause: Cause::Unreadable };
        assert_only_lost(&rig, &lost);

        rig.run(&[Checkpoint]);
        rig.suspects.clear();
        rig.disk.kill();
        break_block(&rig);
        rig.start().unwrap();
        assert_only_lost(&rig, &lost);
        assert_eq!(rig.verify(), [(segment(0), lost)]);
        rig.disk.kill();
        rig.recover();
    }
}

#[test]
fn an_index_that_cannot_be_read_is_rebuilt_once_it_is_a_suspect() {
    let mut rig = Rig::after(2, &[PLAIN, PLAIN, PLAIN, Checkpoint]);
    rig.disk.kill();
    let index = segment(0).with_extension("idx");
    rig.disk.fail_when(move |op, path, _| (op == Op::Read && path == index).then_some(libc::EIO));
    rig.start().unwrap();
    let Err(ReadError::File { error, .. }) = read(&rig.log, 0) else { panic!("it was read") };
    rig.suspects.insert(error.path);
    rig.dir.close();
    rig.recover();
}
