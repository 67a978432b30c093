//! What replication asks of a log: copies of a leader's batches, a fresh start, doubt, and a high
//! watermark that outlasts the process.

use larch_protocol::{LeaderEpoch, Offset};
use larch_storage::log::{CacheLimits, CopyError, LogConfig, LogError};

use crate::model::{Model, Shape, Stored};
use crate::rig::Step::*;
use crate::rig::{Case, IDEMPOTENT, PLAIN, Rig, SMALL_BYTES, segment, segments_of};

const EPOCH: LeaderEpoch = LeaderEpoch(6);

/// Five batches of two records: two in epoch 5, and three in epoch 6.
fn leaders_batches() -> Vec<Stored> {
    Rig::after(2, &[IDEMPOTENT, PLAIN, NewEpoch, IDEMPOTENT, PLAIN, IDEMPOTENT]).model.batches
}

fn joined(batches: &[Stored]) -> Vec<u8> {
    batches.iter().flat_map(|batch| batch.bytes.clone()).collect()
}

fn follower(seed: u64) -> Rig {
    let mut rig = Rig::new(seed, segments_of(2), CacheLimits::default());
    rig.log.follow().unwrap();
    rig.model.epoch = EPOCH;
    rig
}

fn refusal(rig: &Rig, bytes: &[u8], epoch: LeaderEpoch) -> CopyError {
    match rig.log.append_copies(bytes, epoch, rig.now_ms) {
        Err(LogError::Copy(error)) => error,
        other => panic!("it gave {other:?}"),
    }
}

/// Dies at each operation of `work` in turn, with and without a power cut, and starts again.
fn die_at_every_operation(
    before: impl Fn(u64) -> Rig,
    work: impl Fn(&mut Rig),
    check: impl Fn(&mut Rig),
) {
    let mut whole = before(0);
    let first = whole.disk.operations();
    work(&mut whole);
    let count = whole.disk.operations() - first;
    assert!(count > 0);
    for (number, cuts_power) in (0..=count).flat_map(|number| [(number, false), (number, true)]) {
        let _case = Case(format!("operation {number}, power cut: {cuts_power}"));
        let mut rig = before(number);
        rig.disk.fail_from(rig.disk.operations() + number, libc::EIO);
        work(&mut rig);
        if cuts_power {
            rig.disk.power_cut()
        } else {
            rig.disk.kill()
        }
        rig.start().unwrap();
        check(&mut rig);
    }
}

#[test]
fn copies_are_stored_as_they_are_and_bring_their_epochs_and_producers() {
    let (mut rig, batches) = (follower(0), leaders_batches());
    rig.log.append_copies(&joined(&batches), EPOCH, rig.now_ms).unwrap();
    assert_eq!(rig.bases(), [0, 4, 8]);
    let refused = rig.log.append(&batches[1].sent, EPOCH, rig.now_ms);
    assert!(
        matches!(refused, Err(LogError::Fenced(EPOCH))),
        "a follower takes no producer's batch"
    );
    rig.model.batches = batches;
    rig.model.assert_served_by(&rig.log);
    rig.log.begin_epoch(EPOCH).unwrap();
    rig.assert_retries_are_known();
}

#[test]
fn copies_are_stored_up_to_the_first_with_a_bad_checksum_length_offset_or_epoch() {
    type Flaw = (fn(&mut Vec<u8>), fn(&CopyError) -> bool);
    const FOURTH: usize = 3 * SMALL_BYTES;
    let damaged = |it: &CopyError| matches!(it, CopyError::Damaged { at: Offset(6), .. });
    let misplaced = |it: &CopyError| matches!(it, CopyError::Misplaced { expected: Offset(6), .. });
    let out_of_order = |it: &CopyError| *it == CopyError::Epoch(Offset(6));
    let flaws: [Flaw; 7] = [
        (|bytes| bytes[FOURTH + SMALL_BYTES - 1] ^= 1, damaged),
        (|bytes| bytes.truncate(FOURTH + 70), damaged),
        (|bytes| bytes[FOURTH + 7] += 1, misplaced),
        (|bytes| bytes[FOURTH + 7] -= 1, misplaced),
        (|bytes| bytes[FOURTH + 15] -= 1, out_of_order),
        (|bytes| bytes[FOURTH + 15] += 1, out_of_order),
        (|bytes| bytes[FOURTH + 12..FOURTH + 16].fill(0xff), out_of_order),
    ];
    let batches = leaders_batches();
    for (number, (spoil, is_named)) in flaws.into_iter().enumerate() {
        let (_case, mut rig, mut bytes) =
            (Case(format!("flaw {number}")), follower(0), joined(&batches));
        spoil(&mut bytes);
        let error = refusal(&rig, &bytes, EPOCH);
        assert!(is_named(&error), "{error}");
        rig.model.batches = batches[..3].to_vec();
        rig.model.assert_served_by(&rig.log);

        rig.log.append_copies(&joined(&batches[3..]), EPOCH, rig.now_ms).unwrap();
        rig.model.batches = batches.clone();
        rig.model.assert_served_by(&rig.log);
    }
}

#[test]
fn copies_that_do_not_continue_a_following_log_change_nothing() {
    let (rig, batches) = (follower(0), leaders_batches());
    rig.log.append_copies(&joined(&batches[..3]), EPOCH, rig.now_ms).unwrap();
    rig.log.sync().unwrap();
    let (before, expected) = (rig.log.standing(), Offset(6));
    for (batch, found) in [(2, Offset(4)), (4, Offset(8))] {
        assert_eq!(
            refusal(&rig, &batches[batch].bytes, EPOCH),
            CopyError::Misplaced { found, expected }
        );
    }
    let mut older = batches[3].bytes.clone();
    older[15] -= 1;
    assert_eq!(refusal(&rig, &older, EPOCH), CopyError::Epoch(expected));
    rig.log.begin_epoch(EPOCH).unwrap();
    assert_eq!(refusal(&rig, &batches[3].bytes, EPOCH), CopyError::NotFollowing);
    assert_eq!(rig.log.standing(), before);
}

#[test]
fn copies_from_before_an_empty_epoch_outlive_a_crash_at_any_operation() {
    let batches = leaders_batches();
    let led_in_vain = |seed| {
        let mut rig = follower(seed);
        rig.log.append_copies(&batches[0].bytes, EPOCH, rig.now_ms).unwrap();
        rig.log.begin_epoch(LeaderEpoch(9)).unwrap();
        rig.log.checkpoint(rig.now_ms).unwrap();
        rig.log.follow().unwrap();
        (rig.model.batches, rig.model.epoch) = (batches.clone(), LeaderEpoch(10));
        rig
    };
    let copy = |rig: &mut Rig| {
        let copied = rig.log.append_copies(&joined(&batches[1..]), LeaderEpoch(10), rig.now_ms);
        rig.model.durable = if copied.and_then(|()| rig.log.sync()).is_ok() { 10 } else { 2 };
    };
    die_at_every_operation(led_in_vain, copy, Rig::assert_recovered);
}

#[test]
fn a_crash_at_any_operation_of_a_restart_leaves_the_old_log_or_the_new_start() {
    // Before the log's start, within the log, at its end and past it.
    for offset in [1, 5, 10, 50] {
        let before = |seed| {
            let mut rig = Rig::new(seed, segments_of(2), CacheLimits::default());
            rig.run(&[IDEMPOTENT, PLAIN, PLAIN, Trim(4), IDEMPOTENT, PLAIN, Sync, SaveMarks]);
            rig
        };
        let restart = |rig: &mut Rig| {
            if rig.log.restart_at(Offset(offset), rig.now_ms).is_ok() {
                // The old log must not come back.
                rig.model = Model::new();
            }
        };
        die_at_every_operation(before, restart, |rig| {
            let standing = rig.log.standing();
            if standing.start == Offset(4) {
                return rig.assert_recovered();
            }
            assert_eq!(
                (standing.start.0, standing.end.0, standing.last_epoch),
                (offset, offset, None)
            );
            rig.log.begin_epoch(EPOCH).unwrap();
            let batch =
                Model::new().next_batch(Shape { producer: Some(0), ..Shape::SMALL }, rig.now_ms);
            assert_eq!(rig.log.append(&batch.sent, EPOCH, rig.now_ms).unwrap().base.0, offset);
            rig.log.sync().unwrap();
            rig.disk.power_cut();
            rig.start().unwrap();
            assert_eq!((rig.log.positions().end.0, rig.log.damage()), (offset + 2, vec![]));
        });
    }
}

/// Its process has died, and the second of its three synced batches has rotted above the mark.
fn rotten(seed: u64) -> Rig {
    let mut rig = Rig::new(seed, segments_of(2), CacheLimits::default());
    rig.run(&[PLAIN, Sync, SaveMarks, PLAIN, PLAIN, Sync]);
    rig.disk.kill();
    rig.edit(&segment(0), |bytes| bytes[2 * SMALL_BYTES - 1] ^= 1);
    rig
}

#[test]
fn a_cut_tail_leaves_a_doubt_whichever_operation_of_recovery_is_its_last() {
    die_at_every_operation(
        rotten,
        |rig| drop(rig.start()),
        |rig| {
            assert_eq!((rig.log.positions().end.0, rig.log.is_doubted()), (2, true));
        },
    );
}

#[test]
fn a_doubt_outlasts_checkpoints_and_cuts_until_it_is_cleared_and_saved() {
    let mut rig = rotten(0);
    rig.start().unwrap();
    rig.log.checkpoint(rig.now_ms).unwrap();
    rig.log.truncate(Offset(0), rig.now_ms).unwrap();
    let doubted_after_a_restart = |rig: &mut Rig| {
        rig.disk.power_cut();
        rig.start().unwrap();
        rig.log.is_doubted()
    };
    assert!(doubted_after_a_restart(&mut rig));
    rig.log.clear_doubt();
    assert!(!rig.log.is_doubted());
    assert!(doubted_after_a_restart(&mut rig), "nothing has saved it");
    rig.log.clear_doubt();
    rig.log.checkpoint_if_due(rig.now_ms).unwrap();
    assert!(!doubted_after_a_restart(&mut rig));
}

#[test]
fn epochs_that_were_saved_for_a_tail_that_rots_never_describe_its_successor() {
    let mut rig = Rig::after(9, &[PLAIN, CheckpointIfDue]);
    rig.disk.kill();
    rig.edit(&segment(0), |bytes| bytes[SMALL_BYTES - 1] ^= 1);
    (rig.model.durable, rig.model.epoch) = (0, EPOCH);
    rig.recover();
    assert_eq!(rig.log.positions().end, Offset(0));
    rig.run(&[PLAIN, PLAIN, Sync]);
    rig.disk.power_cut();
    rig.recover();
    assert_eq!(rig.log.epochs().starts(), [(EPOCH, Offset(0))]);
}

#[test]
fn a_crash_that_cuts_nothing_leaves_no_doubt() {
    let mut rig = Rig::after(2, &[PLAIN, PLAIN, PLAIN, Sync]);
    rig.disk.power_cut();
    rig.recover();
    assert!(!rig.log.is_doubted());
}

#[test]
fn the_high_watermark_is_saved_with_the_mark_and_never_past_it_or_across_a_cut() {
    let committed_after_a_restart = |rig: &mut Rig| {
        rig.disk.kill();
        rig.recover();
        rig.log.committed().0
    };
    let mut rig = Rig::after(2, &[PLAIN, PLAIN, Sync]);
    rig.log.commit(Offset(2));
    rig.run(&[SaveMarks]);
    rig.log.commit(Offset(4));
    assert_eq!(committed_after_a_restart(&mut rig), 2);

    rig.run(&[PLAIN]);
    rig.log.commit(Offset(99));
    assert_eq!(rig.log.committed(), Offset(6));
    rig.run(&[SaveMarks]);
    assert_eq!(committed_after_a_restart(&mut rig), 4, "the rest was not synced");

    rig.run(&[Truncate(2), PLAIN, Sync]);
    assert_eq!(rig.log.committed(), Offset(2));
    assert_eq!(committed_after_a_restart(&mut rig), 0, "it spoke of other records");
}

fn unsynced(seed: u64) -> Rig {
    let config = LogConfig { sync_appends: false, ..segments_of(2) };
    let mut rig = Rig::new(seed, config, CacheLimits::default());
    rig.run(&[PLAIN, PLAIN, PLAIN]);
    rig
}

fn stop(rig: &mut Rig) -> bool {
    rig.log.checkpoint(rig.now_ms).is_ok() && rig.dir.save_stop().is_ok()
}

#[test]
fn a_log_that_is_not_synced_is_trusted_once_for_each_clean_stop() {
    let mut rig = unsynced(0);
    assert!(stop(&mut rig));
    rig.disk.power_cut();
    rig.recover();
    assert!(!rig.log.is_doubted());

    rig.disk.kill();
    rig.recover();
    assert!(rig.log.is_doubted());
    assert!(stop(&mut rig));
    rig.disk.kill();
    rig.recover();
    assert!(rig.log.is_doubted(), "a clean stop does not end a doubt");

    rig.log.clear_doubt();
    rig.run(&[PLAIN]);
    rig.dir.save_stop().unwrap();
    rig.disk.kill();
    rig.recover();
    assert!(rig.log.is_doubted(), "its last batch was not synced");
}

#[test]
fn a_log_that_is_not_synced_is_whole_or_doubted_whichever_operation_of_its_stop_is_the_last() {
    die_at_every_operation(
        unsynced,
        |rig| _ = stop(rig),
        |rig| {
            assert!(rig.log.is_doubted() || rig.log.positions().end == Offset(6));
        },
    );
}
