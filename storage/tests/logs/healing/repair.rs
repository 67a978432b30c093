//! Repairs, holes, and giving a range up.

use larch_protocol::batch;
use larch_protocol::{LeaderEpoch, Offset};
use larch_storage::Op;
use larch_storage::log::{CacheLimits, CopyError, Gift, LogConfig, Patience, ReadError};

use super::{flip, lost, repair, replica, rot};
use crate::model::{NO_LIMITS, read};
use crate::rig::Step::*;
use crate::rig::{Case, IDEMPOTENT, PLAIN, Rig, SMALL_BYTES, file, segment, segments_of};

fn mend(rig: &Rig, donor: &Rig) -> usize {
    repair(&rig.log, &donor.log, false, rig.now_ms).unwrap()
}

fn assert_whole(rig: &mut Rig) {
    rig.model.assert_served_by(&rig.log);
    rig.disk.power_cut();
    rig.recover();
    rig.assert_goes_on();
    assert_eq!(rig.verify(), []);
}

/// An empty follower, which is to become as `leader`.
fn follower_of(leader: &Rig, seed: u64) -> Rig {
    let mut rig = Rig::new(seed, segments_of(100), CacheLimits::default());
    rig.log.follow().unwrap();
    (rig.model.batches, rig.model.epoch) = (leader.model.batches.clone(), leader.model.epoch);
    rig
}

/// Copies what the leader has, and skips what it has lost.
fn catch_up(rig: &Rig, leader: &Rig) -> Result<(), larch_storage::log::LogError> {
    while let end @ ..16 = rig.log.positions().end.0 {
        match leader.log.hole_at(Offset(end)) {
            Some((offsets, epoch)) => rig.log.skip(offsets, epoch, rig.now_ms)?,
            None => {
                let bytes = read(&leader.log, end).unwrap();
                rig.log.append_copies(&bytes, leader.model.epoch, rig.now_ms)?;
            }
        }
    }
    rig.log.commit(Offset(16));
    rig.log.sync()
}

#[test]
fn only_the_bad_batch_is_fetched_whether_its_segment_is_sealed_or_open() {
    let donor = replica(5);
    for batch in 0..8 {
        let (_case, mut rig) = (Case(format!("batch {batch}")), replica(3));
        rot(&rig, &[batch]);
        assert_eq!(mend(&rig, &donor), SMALL_BYTES);
        assert_whole(&mut rig);
    }
}

#[test]
fn a_segment_that_is_missing_or_short_is_made_again() {
    for kept_bytes in [None, Some(0), Some(SMALL_BYTES + 70)] {
        let mut rig = replica(3);
        rig.disk.kill();
        match kept_bytes {
            Some(length) => rig.edit(&segment(6), |bytes| bytes.truncate(length)),
            None => rig.disk.erase(segment(6)),
        }
        rig.start().unwrap();
        assert_eq!(
            mend(&rig, &replica(4)),
            (3 - kept_bytes.unwrap_or(0) / SMALL_BYTES) * SMALL_BYTES
        );
        assert_whole(&mut rig);
    }
}

#[test]
fn a_reply_under_way_keeps_the_bytes_that_it_was_reading() {
    let rig = replica(100);
    rot(&rig, &[1]);
    let region = rig.log.read(Offset(4), NO_LIMITS, Patience::Wait).unwrap().region.unwrap();
    let before = region.read_all().unwrap();
    assert!(repair(&rig.log, &Rig::after(1, &[]).log, true, rig.now_ms).is_ok());
    assert_eq!(region.read_all().unwrap(), before);
}

#[test]
fn replicas_with_overlapping_damage_lose_only_what_none_of_them_has() {
    let (mut rig, donor) = (replica(100), replica(2));
    rot(&rig, &[1, 2, 3, 4, 6]);
    rot(&donor, &[0, 2, 4, 5]);
    assert_eq!(mend(&rig, &donor), 3 * SMALL_BYTES);
    assert_eq!(mend(&donor, &rig), 2 * SMALL_BYTES);
    assert_eq!([lost(&rig.log), lost(&donor.log)], [[4, 5, 8, 9]; 2]);

    // The segment alone still tells what is lost.
    rig.disk.power_cut();
    rig.disk.erase(segment(0).with_extension("idx"));
    rig.start().unwrap();
    assert_eq!(read(&rig.log, 6).unwrap(), rig.model.batches[3].bytes);
    assert_eq!(lost(&rig.log), [4, 5, 8, 9]);
    mend(&rig, &replica(3));
    assert_whole(&mut rig);
}

#[test]
fn a_file_with_unreadable_bytes_that_nobody_has_is_kept_beside_its_repair() {
    let (mut rig, donor) = (replica(3), replica(3));
    rot(&donor, &[1]);
    let original = rig.disk.contents(segment(0));
    rig.disk.kill();
    rig.disk.fail_when(|op, path, _| (op == Op::Read && path == segment(0)).then_some(libc::EIO));
    rig.suspects.insert(segment(0));
    rig.start().unwrap();
    assert_eq!(mend(&rig, &donor), 2 * SMALL_BYTES);
    assert_eq!(lost(&rig.log), [2, 3]);
    assert_eq!(rig.disk.contents(segment(0).with_extension("old0.cut")), original);
}

#[test]
fn a_donor_gives_neither_its_own_rot_nor_what_it_has_not_committed() {
    let mut donor = replica(100);
    flip(&donor, 2, 100, 1);
    assert_eq!(donor.log.donate(Offset(4)..Offset(6)).unwrap(), Gift::Nothing);
    assert_eq!(lost(&donor.log), [4, 5]);
    donor.run(&[PLAIN]);
    assert_eq!(donor.log.donate(Offset(16)..Offset(18)).unwrap(), Gift::NotYet);
    let last_committed = Gift::Batches(donor.model.batches[7].bytes.clone());
    assert_eq!(donor.log.donate(Offset(14)..Offset(18)).unwrap(), last_committed);
    assert_eq!(donor.log.donate(Offset(18)..Offset(20)).unwrap(), Gift::Nothing);
}

#[test]
fn a_patch_with_a_bad_checksum_offset_or_epoch_is_refused() {
    let rig = replica(100);
    let check = |spoil: fn(&mut Vec<u8>)| {
        let mut bytes = rig.model.batches[3].bytes.clone();
        spoil(&mut bytes);
        rig.log.check_patch(Offset(6)..Offset(8), &bytes).map(|patch| patch.offsets())
    };
    assert_eq!(check(|_| {}), Ok(Offset(6)..Offset(8)));
    assert!(matches!(check(|it| it[100] ^= 1), Err(CopyError::Damaged { .. })));
    assert!(matches!(check(|it| it.truncate(70)), Err(CopyError::Damaged { .. })));
    for spoil in [|it: &mut Vec<u8>| it[7] += 1, |it: &mut Vec<u8>| it[7] -= 1, Vec::clear] {
        assert!(matches!(check(spoil), Err(CopyError::Misplaced { .. })));
    }
    assert_eq!(check(|it| it[15] += 1), Err(CopyError::Epoch(Offset(6))));
    assert_eq!(check(|it| it[15] -= 1), Err(CopyError::Epoch(Offset(6))));
}

#[test]
fn a_repair_brings_back_the_epoch_and_the_producer_that_recovery_never_saw() {
    let steps = [PLAIN, NewEpoch, IDEMPOTENT, PLAIN, Sync, SaveMarks];
    let (mut rig, donor) = (Rig::after(100, &steps), Rig::after(100, &steps));
    rig.disk.kill();
    flip(&rig, 1, 100, 1);
    rig.start().unwrap();
    assert_eq!(rig.log.epoch_at(Offset(2)), Some(LeaderEpoch(5)));
    [&rig, &donor].iter().for_each(|it| assert!(it.log.commit(Offset(6))));
    mend(&rig, &donor);
    assert_whole(&mut rig);
}

#[test]
fn a_range_that_is_given_up_reads_as_empty_batches_and_followers_take_those() {
    let (mut leader, follower) = (replica(100), replica(2));
    [&leader, &follower].iter().for_each(|it| rot(it, &[2, 3]));
    repair(&leader.log, &follower.log, true, leader.now_ms).unwrap();
    mend(&follower, &leader);
    leader.disk.power_cut();
    leader.start().unwrap();
    for rig in [&leader, &follower] {
        assert_eq!(lost(&rig.log), [0; 0]);
        let bytes = read(&rig.log, 4).unwrap();
        let headers = batch::batches(&bytes).take(2).map(|it| it.unwrap().header);
        let shapes =
            headers.map(|it| (it.end_offset().0, it.record_count, it.leader_epoch.unwrap().0));
        assert_eq!(Vec::from_iter(shapes), [(6, 0, 5), (8, 0, 6)]);
        let records = rig.log.read_records(Offset(4), NO_LIMITS, Patience::Wait).unwrap();
        assert!(
            records.region.unwrap().read_all().unwrap().starts_with(&rig.model.batches[4].bytes)
        );
    }
}

#[test]
fn a_follower_records_its_leaders_holes_and_fills_them_later() {
    let leader = replica(3);
    rot(&leader, &[0, 2, 3, 7]);
    let mut rig = follower_of(&leader, 0);
    catch_up(&rig, &leader).unwrap();
    rig.run(&[SaveMarks]);
    rig.disk.power_cut();
    rig.start().unwrap();
    assert_eq!((lost(&rig.log), rig.log.epochs()), (lost(&leader.log), leader.log.epochs()));
    assert!(matches!(read(&rig.log, 5), Err(ReadError::Damaged(_))));
    assert_eq!(mend(&rig, &replica(5)), 4 * SMALL_BYTES);
    assert_whole(&mut rig);
}

#[test]
fn a_hole_is_as_young_to_retention_as_the_batches_that_it_lacks() {
    let leader = replica(3);
    rot(&leader, &[0]);
    let rig = follower_of(&leader, 0);
    rig.log.configure(LogConfig { retention_ms: Some(1000), ..rig.log.config() });
    catch_up(&rig, &leader).unwrap();
    rig.log.apply_retention(Offset(16), rig.now_ms + 500).unwrap();
    assert_eq!(rig.log.positions().start, Offset(0));
}

#[test]
fn a_repair_and_the_recording_of_a_hole_can_fail_at_any_operation() {
    let (leader, donor) = (replica(100), replica(3));
    rot(&leader, &[3]);
    let prepared = |seed| follower_of(&leader, seed);
    let work = |rig: &Rig| {
        let _it_may_fail = catch_up(rig, &leader)
            .map_err(Into::into)
            .and_then(|()| repair(&rig.log, &donor.log, false, rig.now_ms));
    };
    let whole = prepared(0);
    let before = whole.disk.operations();
    work(&whole);
    assert_eq!((lost(&whole.log), whole.log.positions().end), (vec![], Offset(16)));

    let faults = [(libc::EIO, true), (libc::EIO, false), (libc::ENOSPC, false)];
    for (number, (errno, dies)) in
        (0..whole.disk.operations() - before).flat_map(|it| faults.map(|f| (it, f)))
    {
        let (_case, mut rig) =
            (Case(format!("errno {errno} at {number}, dying: {dies}")), prepared(number));
        match dies {
            true => rig.disk.fail_from(rig.disk.operations() + number, errno),
            false => rig.disk.fail_operation(rig.disk.operations() + number, errno),
        }
        work(&rig);
        let durable_end = rig.log.positions().durable_end;
        if errno == libc::EIO {
            rig.disk.power_cut()
        } else {
            rig.disk.kill()
        }
        rig.start().unwrap();
        assert!(rig.log.positions().end >= durable_end || durable_end == Offset(8));
        assert!(lost(&rig.log).iter().all(|offset| (6..8).contains(offset)));
        assert!(
            rig.disk.files(file("")).iter().all(|it| it.extension().is_none_or(|it| it != "new"))
        );

        rig.log.follow().unwrap();
        work(&rig);
        rig.model.assert_served_by(&rig.log);
    }
}
