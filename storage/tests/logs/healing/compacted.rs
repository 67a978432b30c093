//! Repairs between replicas that have compacted in different places.

use larch_protocol::Offset;
use larch_storage::Scrubber;
use larch_storage::log::{ReadError, Repair, RewriteError};

use super::{lost, repair};
use crate::compaction::rig::{EAGER, ROOMY, Rig, TOMBSTONE_MS};

/// Key 1 is written, written again and deleted, among keys that stay.
fn replica(segment_bytes: u32) -> Rig {
    let mut rig = Rig::new(0, segment_bytes, EAGER);
    [1, 1, 1, 2, 1, 3, -1, 4, 5, 6, 7, 8, 9].into_iter().for_each(|key| rig.put(&[key]));
    rig.commit(0);
    rig
}

/// Flips a bit in the last byte of the first segment's `batch`th batch, and has that found.
fn rot(rig: &Rig, batch: usize) {
    let path = format!("/dir-0/t1-0/{:020}.log", 0);
    let mut bytes = rig.disk.contents(&path).unwrap();
    let batches = larch_protocol::batch::batches(&bytes).take(batch + 1);
    let end: usize = batches.map(|it| it.unwrap().header.batch_bytes).sum();
    bytes[end - 1] ^= 1;
    rig.disk.overwrite(&path, &bytes);
    let mut scrubber = Scrubber::open(&rig.dir).unwrap();
    scrubber.begin();
    while scrubber.read_bytes().is_some() {
        scrubber.step(&rig.dir, rig.now_ms).unwrap();
    }
}

#[test]
fn a_run_that_the_donor_has_compacted_away_is_cut_to_the_damaged_range() {
    let (mut rig, donor) = (replica(400), replica(250));
    assert!(donor.pass(ROOMY).unwrap());
    rot(&rig, 1);
    assert_eq!(lost(&rig.log), [1]);
    repair(&rig.log, &donor.log, false, rig.now_ms).unwrap();
    assert_eq!(rig.keys()[..3], [1, 1, 2]);
    rig.disk.power_cut();
    rig.recover();
    rig.check();
}

#[test]
fn old_values_that_a_repair_brings_back_go_before_their_tombstone_does() {
    let (mut rig, donor) = (replica(250), replica(400));
    assert!(rig.pass(ROOMY).unwrap());
    rot(&rig, 0);
    assert_eq!(lost(&rig.log), [0, 1, 2]);
    repair(&rig.log, &donor.log, false, rig.now_ms).unwrap();
    assert_eq!(rig.keys()[..4], [1, 1, 1, 2]);
    rig.check();
    for _ in 0..2 {
        rig.now_ms += 2 * TOMBSTONE_MS;
        rig.others_keep_up();
        rig.pass(ROOMY).unwrap();
        rig.check();
    }
    assert_eq!(rig.keys(), [2, 3, 4, 5, 6, 7, 8, 9]);
}

#[test]
fn a_repair_ends_a_compaction_and_keeps_the_next_away_until_it_is_over() {
    let rig = replica(250);
    let mut pass = rig.plan(ROOMY).unwrap();
    pass.step(rig.now_ms).unwrap();
    let repair = Repair::begin(&rig.log, Offset(0), rig.now_ms).unwrap();
    assert!(matches!(pass.step(rig.now_ms), Err(RewriteError::Read(ReadError::Changed))));
    pass.abandon().unwrap();
    assert!(rig.disk.contents(format!("/dir-0/t1-0/{:020}.1.new", 0)).is_some());
    assert!(rig.plan(ROOMY).is_none() && Repair::begin(&rig.log, Offset(5), rig.now_ms).is_err());
    repair.abandon().unwrap();
    assert!(rig.pass(ROOMY).unwrap());
    rig.check();
}
