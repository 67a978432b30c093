//! New replicas get their first directory.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use larch_controller::{CreateTopics, NewTopic, Placement};
use larch_protocol::TopicId;
use larch_storage::Op;
use nix::libc::ENOMEM;
use parking_lot::Mutex;

use super::rig::{Death, META, Rig};
use crate::replica;

const PARTITIONS: i32 = 4;
/// The metadata's disk stalls until the proposal has been given up, and the next pass has run.
const PATIENCE: Duration = Duration::from_millis(100);
const STALL: Duration = Duration::from_secs(1);

fn create_topic(rig: &Rig) {
    let topic = NewTopic {
        id: TopicId([8; 16]),
        name: "new".into(),
        placement: Placement::Counts { partitions: PARTITIONS, replication_factor: 1 },
        configs: Vec::new(),
    };
    let defaults = rig.broker().topic_defaults.clone();
    rig.propose(CreateTopics { topics: vec![topic], defaults }).remove(0).unwrap();
}

fn are_served(rig: &Rig) -> bool {
    let (broker, image) = (rig.broker(), rig.broker().image());
    (0..PARTITIONS).all(|index| replica::leading(broker, &image, "new", index, None).is_ok())
}

/// For new replicas. A journal that makes its folder syncs a root too, on another thread.
fn syncs_a_root(op: Op, path: &Path) -> bool {
    let places = thread::current().name() == Some("larch-admin");
    op == Op::Sync && places && ["/a", "/b"].map(Path::new).contains(&path)
}

#[test]
fn replicas_that_are_served_outlive_a_power_cut_even_if_their_shared_sync_failed_at_first() {
    for (seed, fails) in (0..8).zip([false, true].into_iter().cycle()) {
        let (mut rig, fails) = (Rig::new(seed), AtomicBool::new(fails));
        rig.disk.fail_when(move |op, path, _| {
            (syncs_a_root(op, path) && fails.swap(false, SeqCst)).then_some(ENOMEM)
        });
        create_topic(&rig);
        rig.until("they are served", are_served);
        rig.restart(Death::PowerCut);
        assert_eq!(rig.folders().len(), 1 + PARTITIONS as usize, "{:?}", rig.folders());
        rig.until("they are served again", are_served);
    }
}

/// A second sync could fail, and have replicas given up that the metadata then records.
#[test]
fn replicas_whose_record_is_slow_to_commit_are_not_synced_again() {
    let (mut rig, synced) = (Rig::with_patience(0, PATIENCE), Arc::new(Mutex::new(Vec::new())));
    let (noted, is_slow) = (synced.clone(), AtomicBool::new(true));
    rig.disk.fail_when(move |op, path, _| {
        noted.lock().extend(syncs_a_root(op, path).then(|| path.to_owned()));
        let is_recording = op == Op::Sync && path.starts_with(META) && !noted.lock().is_empty();
        if is_recording && is_slow.swap(false, SeqCst) {
            thread::sleep(STALL);
        }
        None
    });
    create_topic(&rig);
    rig.until("they are served", are_served);
    let mut synced = synced.lock().clone();
    synced.sort();
    assert_eq!(synced, ["/a", "/b"].map(Path::new));
}
