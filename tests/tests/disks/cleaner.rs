//! A failure that compaction meets is its directory's alone, and costs no record.

use larch_tests::raw::keyed::{self, COMPACT_SOON};
use larch_tests::tools::admin;
use larch_tests::{Broker, wait_until};

use crate::faultfs::{Fault, Op};
use crate::rig::{EIO, Rig, SEGMENTS, SICK, WELL};

const WRITTEN: [(i64, &str); 3] = [(0, "a=1"), (1, "b=1"), (2, "a=2")];

/// Injects a fault that strikes once, has both topics compacted, and returns why the sick
/// directory went offline.
fn compact_into(fault: Fault, cause: &str) -> String {
    let rig = Rig::setup().start();
    let held = |topic| keyed::records(&rig.larch.connect().read_batches(topic, 0));
    let compact = |topic: &str| {
        let configs = COMPACT_SOON.map(|(name, value)| format!("{name}={value}")).join(" ");
        admin(&rig.larch, &format!("topic config {topic} {configs}")).success();
    };
    for topic in [SICK, WELL] {
        let batch = keyed::batch(WRITTEN.map(|(_, record)| record));
        rig.larch.connect().produce(topic, 0, batch).unwrap();
    }
    rig.disk.drop_cache();
    rig.disk.inject(fault.times(1));
    compact(SICK);
    let reason = rig.wait_offline(cause);
    assert_eq!(rig.metric("rereads_total"), 0);
    let source = std::fs::read(rig.disk.backing(rig.segment(0))).unwrap();
    assert_eq!(keyed::records(&source), keyed::at(&WRITTEN));

    compact(WELL);
    wait_until("the other directory to compact", || held(WELL) == keyed::at(&WRITTEN[1..]));
    rig.bring_online();
    wait_until("the sick one to compact", || held(SICK) == keyed::at(&WRITTEN[1..]));
    reason
}

#[test]
fn one_failed_read_in_the_cleaner_takes_its_directory_offline_and_keeps_the_source() {
    let reason = compact_into(Fault::eio(Op::READS, SEGMENTS), "read");
    assert!(reason.contains(".log at byte 0") && reason.contains(EIO), "{reason}");
}

#[test]
fn a_failed_sync_of_the_new_file_takes_its_directory_offline_and_keeps_the_source() {
    let reason = compact_into(Fault::eio(&[Op::Sync], "sick-0/*.new"), "sync");
    assert!(reason.contains(".new") && reason.contains(EIO), "{reason}");
}
