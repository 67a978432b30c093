//! A broker's watch over its dead directories. The plans are the controller's own.

use larch_broker::machine::vouch_for_former;
use larch_controller::{Findings, RebuildReplicas};

use crate::reconcile::placed;
use crate::world::{World, node_id, partition_id};

const LOOK_EVERY_MS: u64 = 150;

impl World {
    pub fn watch_dead_dirs(&mut self, n: usize) {
        let (Some(patience_ms), Some(sender)) = (self.rebuild_after_ms, self.sender(n)) else {
            return;
        };
        let (image, now_ms) = (self.image_at(n), self.schedule.now_ms);
        let outages = &mut self.process(n).outages;
        let since = |dir| (dir, outages.get(&dir).copied().unwrap_or(now_ms));
        *outages = image.dirs_out_of_service().into_iter().map(since).collect();
        let overdue = outages.iter().filter(|(_, since)| **since + patience_ms <= now_ms);
        let overdue = overdue.map(|(&dir, _)| dir).collect();
        let out = outages.keys().copied().collect();
        if !image.has_replicas_to_rebuild(node_id(n), &out) {
            return;
        }
        let again = move |world: &mut World| world.watch_dead_dirs(n);
        self.once(LOOK_EVERY_MS, self.process_scope(n).unwrap(), ("rebuild", 0), again);

        for p in 0..self.topics.len() {
            let former = placed(&image, n, p).and_then(|it| it.former()).map(|it| it.dir);
            let dir = self.nodes[n].dirs.iter().find(|dir| Some(dir.id) == former);
            let old = dir.and_then(|dir| dir.run.as_ref()?.dir.log(partition_id(p)));
            old.zip(self.seat(n, p)).inspect(|(old, live)| vouch_for_former(old, &live.log));
        }
        let dirs = self.nodes.iter().flat_map(|node| &node.dirs).filter(|dir| dir.run.is_some());
        let room = dirs.map(|dir| (dir.id, if dir.is_full { 0 } else { 1 << 30 })).collect();
        let bytes = (0..self.topics.len()).map(|p| (partition_id(p), 1000)).collect();
        let orders = image.plan_rebuilds(node_id(n), &Findings { overdue, room, bytes }).orders;
        if !orders.is_empty() && !std::mem::replace(&mut self.process(n).is_rebuilding, true) {
            let proposal = RebuildReplicas { sender, orders };
            self.propose(n, |_| proposal, move |world, _| world.process(n).is_rebuilding = false);
        }
    }
}
