//! Verified reads, and the scrubber.

use larch_protocol::Offset;
use larch_storage::log::{Patience, ReadError, Region};
use larch_storage::{Op, Scrubber};

use super::{flip, lost, replica, scrub};
use crate::damage::FLIPS;
use crate::model::{NO_LIMITS, Shape, whole_batches};
use crate::rig::Step::*;
use crate::rig::{Case, PLAIN, Rig, SMALL_BYTES, segment};

fn region(rig: &Rig, offset: u64) -> Result<Region, ReadError> {
    Ok(rig.log.read(Offset(offset), NO_LIMITS, Patience::Wait)?.region.unwrap())
}

#[test]
fn a_verified_read_finds_any_flip_and_only_its_batch_is_lost() {
    // The last two turn a batch's epoch into its neighbour's, where one gives way to the next.
    let flips = (0..8).flat_map(|batch| FLIPS.map(|(_, byte, bit)| (batch, byte, bit)));
    for (batch, byte, bit) in flips.chain([(4, 15, 1), (5, 15, 1)]) {
        let _case = Case(format!("batch {batch}, byte {byte}, bit {bit}"));
        let mut rig = replica(100);
        rig.disk.kill();
        flip(&rig, batch, byte, bit);
        rig.start().unwrap();
        let verified = region(&rig, 0).unwrap().verify(rig.now_ms);
        assert!(matches!(verified, Err(ReadError::Damaged(_))), "{verified:?}");
        assert_eq!(lost(&rig.log), [2 * batch as u64, 2 * batch as u64 + 1]);

        for from in (0..8).filter(|&from| from != batch) {
            let mut region = region(&rig, 2 * from as u64).unwrap();
            region.verify(rig.now_ms).unwrap();
            let count = whole_batches(&region.read_all().unwrap(), &rig.model.batches[from..]);
            assert!(count > 0 && !(from..from + count).contains(&batch));
        }
    }
}

#[test]
fn recovery_believes_no_flipped_epoch_that_leaves_the_batches_in_order() {
    for batch in [1, 2] {
        let mut rig = Rig::after(100, &[NewEpoch, PLAIN, PLAIN, NewEpoch, PLAIN, PLAIN]);
        rig.run(&[CheckpointIfDue, Sync, SaveMarks]);
        rig.disk.kill();
        flip(&rig, batch, 15, 1);
        rig.start().unwrap();
        assert_eq!(lost(&rig.log), [2 * batch as u64, 2 * batch as u64 + 1]);
    }
}

#[test]
fn a_batch_larger_than_the_window_is_checked_to_its_last_byte() {
    let rig = Rig::after(100_000, &[Append(Shape { value_bytes: 600_000, ..Shape::SMALL }), Sync]);
    region(&rig, 0).unwrap().verify(rig.now_ms).unwrap();
    rig.edit(&segment(0), |bytes| *bytes.last_mut().unwrap() ^= 1);
    assert!(matches!(region(&rig, 0).unwrap().verify(rig.now_ms), Err(ReadError::Damaged(_))));
    assert_eq!(lost(&rig.log), [0, 1]);
}

#[test]
fn bytes_are_fresh_for_a_minute_after_they_were_written_or_verified_and_not_after_a_start() {
    let mut rig = replica(100);
    let is_fresh = |rig: &Rig, now_ms| region(rig, 0).unwrap().is_fresh(usize::MAX, now_ms);
    let (now_ms, later_ms) = (rig.now_ms, rig.now_ms + 60_000);
    assert!(is_fresh(&rig, now_ms) && !is_fresh(&rig, later_ms));
    region(&rig, 0).unwrap().verify(later_ms).unwrap();
    assert!(is_fresh(&rig, later_ms));
    rig.disk.kill();
    rig.start().unwrap();
    assert!(!is_fresh(&rig, now_ms) && !is_fresh(&rig, later_ms));
}

#[test]
fn a_reply_under_way_stops_at_damage_that_another_reader_has_found() {
    let rig = replica(100);
    let under_way = region(&rig, 0).unwrap();
    flip(&rig, 3, 100, 1);
    scrub(&rig);
    let file = under_way.open().unwrap();
    under_way.verify_first(3 * SMALL_BYTES, &*file, rig.now_ms).unwrap();
    assert!(under_way.verify_first(3 * SMALL_BYTES + 1, &*file, rig.now_ms).is_err());
}

#[test]
fn damage_outlasts_a_crash_between_saving_a_rebuilt_index_and_the_manifest() {
    let mut rig = replica(4);
    rig.disk.kill();
    rig.disk.erase(segment(0).with_extension("idx"));
    flip(&rig, 1, 100, 1);
    rig.start().unwrap();
    region(&rig, 0).unwrap();
    let is_manifest = |path: &std::path::Path| path.file_stem().is_some_and(|it| it == "manifest");
    rig.disk
        .fail_when(move |op, path, _| (op == Op::Open && is_manifest(path)).then_some(libc::EIO));
    rig.log.checkpoint(rig.now_ms).unwrap_err();
    rig.disk.kill();
    rig.start().unwrap();
    assert_eq!(region(&rig, 0).unwrap().len(), SMALL_BYTES);
    assert_eq!(lost(&rig.log), [2, 3]);
}

#[test]
fn the_scrubber_reads_everything_once_and_takes_nothing_unsynced_for_damage() {
    let mut rig = replica(3);
    rig.run(&[PLAIN, Journal, PLAIN]);
    assert_eq!((scrub(&rig), lost(&rig.log)), (10 * SMALL_BYTES as u64, vec![]));
    flip(&rig, 9, 100, 1);
    rig.disk.erase(segment(6));
    scrub(&rig);
    assert_eq!(lost(&rig.log), [6, 7, 8, 9, 10, 11, 18, 19]);
}

#[test]
fn the_scrubber_goes_on_after_a_restart_from_where_it_was() {
    let mut rig = replica(2);
    let mut scrubber = Scrubber::open(&rig.dir).unwrap();
    assert_eq!((scrubber.finished_ms(), scrubber.read_bytes()), (None, None));
    scrubber.begin();
    while scrubber.read_bytes() < Some(4 * SMALL_BYTES as u64) {
        rig.now_ms += 10_000;
        scrubber.step(&rig.dir, rig.now_ms).unwrap();
    }
    rig.disk.power_cut();
    [1, 6].into_iter().for_each(|batch| flip(&rig, batch, 100, 1));
    rig.start().unwrap();

    let mut scrubber = Scrubber::open(&rig.dir).unwrap();
    while scrubber.read_bytes().is_some() {
        scrubber.step(&rig.dir, rig.now_ms).unwrap();
    }
    assert_eq!(lost(&rig.log), [12, 13]);
    assert_eq!(Scrubber::open(&rig.dir).unwrap().finished_ms(), Some(rig.now_ms));
}
