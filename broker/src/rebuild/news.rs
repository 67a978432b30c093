//! What the log says of rebuilds. Each thing is said once, when it becomes true.

use std::collections::BTreeSet;

use larch_controller::{Image, RebuildOrder, Rejection};
use larch_protocol::{DirId, NodeId, PartitionId};

#[derive(Default)]
pub(super) struct News {
    stuck: BTreeSet<(PartitionId, String)>,
    waiting: BTreeSet<PartitionId>,
}

impl News {
    pub fn tell_stuck(&mut self, image: &Image, stuck: Vec<(PartitionId, String)>) {
        let stuck = BTreeSet::from_iter(stuck);
        for (id, why) in stuck.difference(&self.stuck) {
            tracing::warn!(replica = name(image, *id), "cannot rebuild it yet: {why}");
        }
        self.stuck = stuck;
    }

    /// `waiting` are the new copies here that have been in sync, and have damage.
    pub fn tell_waiting(&mut self, image: &Image, waiting: BTreeSet<PartitionId>) {
        for &id in waiting.difference(&self.waiting) {
            tracing::warn!(
                replica = name(image, id),
                "the new copy lacks records that the dead directory may hold, so the old copy is \
                 kept; bring that directory back, or see `dir damage` and `partition discard`"
            );
        }
        self.waiting = waiting;
    }
}

pub(super) fn tell_order(image: &Image, order: &RebuildOrder, outcome: &Result<(), Rejection>) {
    let replica = name(image, order.partition);
    match (outcome, order.target) {
        (Err(rejection), _) => {
            tracing::debug!(replica, "its rebuild is planned again: {rejection}")
        }
        (Ok(()), Some((node, dir))) => {
            let path = path(image, node, dir);
            tracing::info!(
                replica,
                "its directory is dead; rebuilding it in {path} on broker {node}"
            );
        }
        (Ok(()), None) => {
            tracing::info!(replica, "its rebuild has stalled, and the old copy is back and stays");
        }
    }
}

fn name(image: &Image, id: PartitionId) -> String {
    let topic = image.topic(id.topic).map_or_else(|| id.topic.to_string(), |it| it.name.clone());
    format!("{topic}-{}", id.index)
}

fn path(image: &Image, node: NodeId, dir: DirId) -> String {
    let known = image.broker(node).and_then(|broker| broker.dir(dir));
    known.map_or_else(|| dir.to_string(), |dir| dir.path.clone())
}
