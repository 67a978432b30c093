//! The last stable offset and the aborted ranges stay right, whatever else happens to a log.

mod rig;

use larch_protocol::Offset;
use larch_protocol::batch::Outcome::{Abort, Commit};
use larch_protocol::batch::{self, Marker};
use larch_storage::log::{LogError, Patience, ReadError, ReadLimits, SequenceError};

use crate::compaction::rig::TOMBSTONE_MS;
use crate::model::{NO_LIMITS, read};
use crate::rig::Case;
use rig::Rig;

/// One batch to a segment, a few, and all.
const SEGMENT_BYTES: [u32; 3] = [1, 250, 1 << 20];

#[test]
fn random_histories_read_as_their_markers_say() {
    for seed in 0..90 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(seed, [250, 700, 1 << 20][seed as usize % 3]);
        // A follower that is never compacted cannot mend a log whose markers have gone.
        let markers_go = seed % 2 == 0;
        for step in 0..120 {
            let (action, producer) = (random.u8(..100), random.u64(1..4));
            let _case = Case(format!("seed {seed}, step {step}, action {action}"));
            let start = rig.log().positions().start.0;
            match action {
                ..8 => rig.put(None, random.u8(..5)),
                8..42 => rig.put(Some(producer), random.u8(..5)),
                42..66 => rig.end_transaction(producer, if random.bool() { Commit } else { Abort }),
                66..78 => rig.commit(random.u64(..4)),
                78..82 => rig.truncate(),
                82..84 => rig.trim(start + random.u64(..8)),
                84..87 => rig.log().checkpoint(rig.leader.now_ms).unwrap(),
                87..91 => rig.crash(random.bool()),
                91..92 => rig.move_on(random.usize(..6)),
                92..96 => rig.compact(),
                _ if markers_go => {
                    rig.leader.others_keep_up();
                    rig.leader.now_ms += TOMBSTONE_MS + 1;
                }
                _ if start < rig.leader.committed => {
                    rig.rot(random.u64(start..rig.leader.committed));
                    if random.bool() {
                        rig.crash(random.bool());
                    }
                    rig.repair();
                }
                _ => {}
            }
            rig.check(random.u64(..6), if random.bool() { usize::MAX } else { 200 });
        }
    }
}

#[test]
fn a_transaction_is_unstable_until_its_marker_is_committed_and_opens_again_if_that_is_cut() {
    for segment_bytes in SEGMENT_BYTES {
        let mut rig = Rig::new(0, segment_bytes);
        rig.put(Some(1), 0);
        rig.put(None, 1);
        rig.end_transaction(1, Commit);
        rig.commit(1);
        assert_eq!((rig.last_stable(), rig.log().open_transactions().len()), (0, 0));
        rig.truncate();
        assert_eq!((rig.last_stable(), rig.log().open_transactions().len()), (0, 1));
        rig.end_transaction(1, Abort);
        rig.commit(0);
        assert_eq!((rig.last_stable(), rig.visible().unwrap()), (3, vec![1]));
    }
}

#[test]
fn a_late_marker_does_not_end_the_next_transaction_and_a_late_write_does_not_open_one() {
    let mut rig = Rig::new(0, 250);
    rig.put(Some(1), 0);
    let (marker, write) = (rig.marker(1, Abort), rig.batch(Some(1), 1));
    rig.end_transaction(1, Abort);
    rig.crash(true);
    let refused = rig.offer(&write);
    assert!(matches!(refused, Err(LogError::Sequence(SequenceError::NotInTransaction { .. }))));
    rig.put(Some(1), 2);
    assert_eq!(rig.offer(&marker).unwrap(), 1);
    rig.end_transaction(1, Commit);
    rig.commit(0);
    assert_eq!(rig.visible().unwrap(), [2]);
}

#[test]
fn an_aborted_or_open_record_replaces_no_key_and_markers_go_as_tombstones_do() {
    let mut rig = Rig::new(0, 1);
    for outcome in [Commit, Abort, Abort] {
        rig.put(Some(1), 0);
        rig.end_transaction(1, outcome);
    }
    rig.put(Some(2), 0);
    rig.put(None, 1);
    rig.commit(0);
    let markers = |rig: &Rig| {
        let is_marker = |&at: &u64| {
            let bytes = read(rig.log(), at).unwrap();
            Marker::of(&batch::batches(&bytes).next().unwrap().unwrap()).is_some()
        };
        Vec::from_iter((0..rig.end()).filter(is_marker))
    };
    rig.compact();
    rig.leader.now_ms += TOMBSTONE_MS + 1;
    rig.compact();
    assert_eq!(markers(&rig), [1, 3, 5], "another replica may need them");
    rig.leader.others_keep_up();
    rig.compact();
    assert_eq!(markers(&rig), [5], "the last tells a late copy from a new marker");
    rig.crash(true);
    assert_eq!(rig.visible().unwrap(), [0]);
}

/// Two transactions of one producer, at offsets 0 and 3, with a plain record in the first.
fn two_transactions(segment_bytes: u32, first: batch::Outcome) -> Rig {
    let mut rig = Rig::new(0, segment_bytes);
    rig.put(Some(1), 0);
    rig.put(None, 1);
    rig.end_transaction(1, first);
    rig.put(Some(1), 2);
    rig.end_transaction(1, Commit);
    rig.commit(0);
    rig
}

#[test]
fn a_record_whose_abort_marker_is_unreadable_is_not_served_until_the_repair() {
    for segment_bytes in SEGMENT_BYTES {
        let mut rig = two_transactions(segment_bytes, Abort);
        rig.rot(2);
        rig.crash(true);
        let limits = ReadLimits { end: Offset(2), ..NO_LIMITS };
        let refused = rig.log().read_committed(Offset(0), limits, Patience::Wait);
        assert!(matches!(refused, Err(ReadError::Damaged(_))), "{refused:?}");
        rig.repair();
        assert_eq!(rig.visible().unwrap(), [1, 3]);
    }
}

#[test]
fn a_discarded_marker_keeps_the_outcome_that_the_index_knows_and_otherwise_aborts() {
    let cases = [(Commit, false, &[0, 1, 3][..]), (Abort, false, &[1, 3]), (Commit, true, &[1, 3])];
    for segment_bytes in SEGMENT_BYTES {
        for (outcome, loses_index, visible) in cases {
            let _case = Case(format!("{segment_bytes} {outcome:?} {loses_index}"));
            let mut rig = two_transactions(segment_bytes, outcome);
            rig.rot(2);
            rig.crash(loses_index);
            rig.discard();
            assert_eq!((rig.last_stable(), &rig.visible().unwrap()[..]), (5, visible));
            rig.crash(true);
            assert_eq!((rig.last_stable(), &rig.visible().unwrap()[..]), (5, visible));
        }
    }
}
