//! New replicas get their first directory.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use larch_controller::{CreateTopics, NewTopic, Placement};
use larch_protocol::TopicId;
use larch_storage::Op;
use nix::libc::ENOMEM;

use super::rig::{Death, Rig};
use crate::replica;

const PARTITIONS: i32 = 4;

#[test]
fn replicas_that_are_served_outlive_a_power_cut_even_if_their_shared_sync_failed_at_first() {
    for (seed, fails) in (0..8).zip([false, true].into_iter().cycle()) {
        let (mut rig, fails) = (Rig::new(seed), AtomicBool::new(fails));
        rig.disk.fail_when(move |op, path, _| {
            let is_of_a_root = op == Op::Sync && ["/a", "/b"].map(Path::new).contains(&path);
            (is_of_a_root && fails.swap(false, SeqCst)).then_some(ENOMEM)
        });
        let topic = NewTopic {
            id: TopicId([8; 16]),
            name: "new".into(),
            placement: Placement::Counts { partitions: PARTITIONS, replication_factor: 1 },
            configs: Vec::new(),
        };
        let defaults = rig.broker().topic_defaults.clone();
        rig.propose(CreateTopics { topics: vec![topic], defaults }).remove(0).unwrap();
        let are_served = |rig: &Rig| {
            let (broker, image) = (rig.broker(), rig.broker().image());
            (0..PARTITIONS)
                .all(|index| replica::leading(broker, &image, "new", index, None).is_ok())
        };
        rig.until("they are served", are_served);
        rig.restart(Death::PowerCut);
        assert_eq!(rig.folders().len(), 1 + PARTITIONS as usize, "{:?}", rig.folders());
        rig.until("they are served again", are_served);
    }
}
