//! One log used from several threads at once, as a broker does.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use larch_protocol::Offset;
use larch_storage::Op;
use larch_storage::log::{Patience, ReadError, RegionError};

use crate::model::{NO_LIMITS, Shape, whole_batches};
use crate::rig::{PLAIN, Rig, Step, TINY_CACHES, segment, segments_of};
use crate::warnings;

#[test]
fn appends_syncs_trims_and_reads_do_not_disturb_each_other() {
    let mut rig = Rig::new(0, segments_of(5), TINY_CACHES);
    for _ in 0..600 {
        let batch = rig.model.next_batch(Shape::SMALL, 100);
        rig.model.batches.push(batch);
    }
    let (log, model, done) = (&rig.log, &rig.model, AtomicBool::new(false));
    let sync = || {
        let end = log.positions().end;
        log.sync().unwrap();
        assert!(log.positions().durable_end >= end);
        rig.dir.save_marks().unwrap();
    };
    let tidy = || {
        log.checkpoint_if_due(100).unwrap();
        log.trim(Offset(log.positions().end.0.saturating_sub(41)), 100).unwrap();
    };
    let read = || {
        let positions = log.positions();
        let offset = positions.start + fastrand::u64(..=positions.end - positions.start);
        match log.read(offset, NO_LIMITS, Patience::Wait) {
            Ok(slice) => match slice.region.map(|region| region.read_all()) {
                Some(Ok(bytes)) => assert!(whole_batches(&bytes, model.from(offset.0)) > 0),
                Some(Err(RegionError::Stale)) => assert!(offset < log.positions().start),
                Some(Err(error)) => panic!("{error}"),
                None => assert_eq!(offset, positions.end),
            },
            Err(ReadError::OutOfRange { .. } | ReadError::Changed) => {
                assert!(offset < log.positions().start);
            }
            Err(error) => panic!("{error}"),
        }
    };
    thread::scope(|scope| {
        let chores: [&(dyn Fn() + Sync); 4] = [&sync, &tidy, &read, &read];
        for chore in chores {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    chore();
                    thread::yield_now();
                }
            });
        }
        let appended = model.batches.iter().try_for_each(|batch| {
            thread::yield_now();
            log.append(&batch.sent, model.epoch, 100).map(drop)
        });
        done.store(true, SeqCst);
        appended.unwrap();
    });
    let positions = log.positions();
    rig.model.start = positions.start.0..=positions.start.0;
    rig.model.durable = positions.durable_end.0;
    rig.model.assert_served_by(&rig.log);
    rig.disk.power_cut();
    rig.recover();
}

#[test]
fn a_trim_that_overtakes_the_loading_of_an_index_is_reported_as_a_change() {
    let mut rig = Rig::after(1, &[PLAIN, PLAIN, Step::Checkpoint]);
    rig.disk.kill();
    rig.start().unwrap();
    let log = rig.log.clone();
    rig.disk.fail_when(move |op, path, _| {
        if op == Op::Open && path == segment(0).with_extension("idx") {
            log.trim(Offset(2), 0).unwrap();
        }
        None
    });
    let heard = warnings::during(|| {
        let outcome = rig.log.read(Offset(0), NO_LIMITS, Patience::Wait);
        assert!(matches!(outcome, Err(ReadError::Changed)), "{outcome:?}");
    });
    assert_eq!(heard, [""; 0]);
    rig.disk.clear_faults();
}
