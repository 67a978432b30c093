//! Makes a directory hold and serve what its broker's metadata says, by the broker's own rules.

use std::sync::Arc;

use larch_controller::{Image, MoveId, RecordReplicaDirs, Replica, Update};
use larch_protocol::Offset;
use larch_storage::log::ReplicaName;

use crate::world::{World, node_id, partition_id, partition_index, topic_name};

const RETRY_AFTER_MS: u64 = 300;

pub fn placed(image: &Image, n: usize, p: usize) -> Option<Replica> {
    image.partition(partition_id(p))?.replica(node_id(n)).copied()
}

impl World {
    pub fn reconcile_soon(&mut self, n: usize, d: usize) {
        let (Some(scope), Some(_)) = (self.dir_scope(n, d), self.sender(n)) else { return };
        let delay_ms = self.delay();
        self.once(delay_ms, scope, ("reconcile", 0), move |world| {
            if !world.reconcile(n, d) {
                let again = move |world: &mut World| world.reconcile_soon(n, d);
                world.once(RETRY_AFTER_MS, scope, ("reconcile again", 0), again);
            }
        });
    }

    /// Each part returns whether it is done.
    fn reconcile(&mut self, n: usize, d: usize) -> bool {
        let (image, here) = (self.image_at(n), self.nodes[n].dirs[d].id);
        let mut finished = self.remove(n, d, &image);
        let arriving = self.receive(n, d, &image);
        for p in 0..self.topics.len() {
            let replica = placed(&image, n, p);
            if replica.is_none_or(|it| it.dir.is_some()) {
                self.process(n).homes.remove(&p);
            }
            finished &= match replica {
                _ if arriving.contains(&p) => false,
                Some(Replica { dir: None, wiped: false, .. }) => self.create(n, d, p, &image),
                Some(replica) if replica.dir == Some(here) => self.open(n, d, p, &image),
                _ => true,
            };
            let is_former = replica.and_then(|it| it.former()).is_some_and(|it| it.dir == here);
            if is_former && !arriving.contains(&p) && self.run(n, d).dir.holds(partition_id(p)) {
                finished &= self.open(n, d, p, &image);
            }
        }
        finished
    }

    fn remove(&mut self, n: usize, d: usize, image: &Image) -> bool {
        let (dir, mut finished) = (self.run(n, d).dir.clone(), true);
        for ReplicaName { id, .. } in dir.replicas() {
            let p = partition_index(id);
            let live = self.seat(n, p).filter(|it| it.log.check_open().is_ok()).map(|it| it.d);
            let live = live.map(|d| self.nodes[n].dirs[d].id);
            let named = placed(image, n, p).map(|replica| replica.dir);
            let former = placed(image, n, p).and_then(|replica| replica.former());
            match named {
                _ if former.is_some_and(|it| it.dir == dir.identity().dir) => continue,
                Some(Some(named)) if named == dir.identity().dir => continue,
                Some(None) if self.is_new(n, d, p) => continue,
                Some(Some(named)) if live != Some(named) => {
                    finished = false;
                    continue;
                }
                _ => {}
            }
            self.unseat(n, p);
            let removed = match named {
                Some(None) => dir.clear_log(id, "the replica starts again"),
                _ => dir.delete_log(id),
            };
            finished &= self.heard((n, d), removed).is_some();
        }
        self.run(n, d).open.retain(|&p, _| dir.holds(partition_id(p)));
        finished
    }

    /// Returns the partitions whose copies could not be promoted yet.
    fn receive(&mut self, n: usize, d: usize, image: &Image) -> Vec<usize> {
        let (dir, mut waiting) = (self.run(n, d).dir.clone(), Vec::new());
        for (arrival, is_busy) in dir.arrivals() {
            let (p, id) = (partition_index(arrival.id), MoveId(arrival.move_id));
            let replica = placed(image, n, p);
            if replica.and_then(|it| it.last_move()) == Some(id) {
                self.run(n, d).open.remove(&p);
                if is_busy || self.heard((n, d), dir.promote(arrival)).is_none() {
                    waiting.push(p);
                }
            } else if replica.and_then(|it| it.moving).is_none_or(|it| it.id != id) {
                self.heard((n, d), dir.discard(arrival));
            }
        }
        waiting
    }

    fn open(&mut self, n: usize, d: usize, p: usize, image: &Image) -> bool {
        let (id, dir) = (partition_id(p), self.run(n, d).dir.clone());
        let is_leaving = self.seat(n, p).is_some_and(|it| it.parked.is_some() && it.d == d);
        let seated = self.seat(n, p).map(|seat| seat.log.clone());
        if let Some((log, true)) = self.run(n, d).open.get(&p)
            && seated.is_none_or(|seated| !Arc::ptr_eq(&seated, log))
        {
            log.close();
        }
        match self.run(n, d).open.get(&p) {
            Some((log, _)) if log.check_open().is_ok() => {}
            _ if is_leaving => return false,
            before if dir.holds(id) => {
                if before.is_some() {
                    self.count("log reopened in place");
                }
                let (config, now_ms) = (self.log_config(p), self.schedule.wall_ms());
                let opened = dir.open_log(id, config, &Default::default(), now_ms);
                let Some(log) = self.heard((n, d), opened) else { return false };
                self.run(n, d).open.insert(p, (log, false));
            }
            _ if dir.expects(id) => return false,
            _ if placed(image, n, p).is_some_and(|it| it.wiped) => return true,
            _ => {
                self.count("missing replica reported");
                let epoch = image.partition(id).unwrap().leader_epoch;
                self.put_update(n, p, epoch, Update::Wiped(dir.identity().dir));
                return false;
            }
        }
        let (log, is_served) = self.run(n, d).open.get_mut(&p).unwrap();
        let is_named = placed(image, n, p).is_some_and(|it| it.dir == Some(dir.identity().dir));
        if is_named && !std::mem::replace(is_served, true) {
            let log = log.clone();
            self.serve((n, d), p, log);
        }
        true
    }

    fn create(&mut self, n: usize, d: usize, p: usize, image: &Image) -> bool {
        let (id, sender) = (partition_id(p), self.sender(n).unwrap());
        let (broker, dirs) = (image.broker(sender.node).unwrap(), &self.nodes[n].dirs);
        let chosen = placed(image, n, p).and_then(|it| it.home());
        let serves = |&d: &usize| {
            chosen.is_none_or(|it| it == dirs[d].id)
                && dirs[d].run.is_some()
                && broker.dir(dirs[d].id).is_some_and(|it| !it.is_offline())
        };
        let candidates: Vec<_> = (0..2).filter(serves).collect();
        let holder = (0..2).find(|&d| dirs[d].run.as_ref().is_some_and(|run| run.dir.holds(id)));
        let known = self.process(n).homes.get(&p).copied().or(holder);
        let known = known.filter(|it| candidates.contains(it));
        let Some(home) = known.or_else(|| self.random.choice(candidates)) else { return true };
        self.process(n).homes.insert(p, home);
        if home != d {
            return true;
        }
        let dir = self.run(n, d).dir.clone();
        if !dir.holds(id) {
            let name = ReplicaName { id, topic: topic_name(p) };
            let created = dir.create_log(&name, self.log_config(p), self.schedule.wall_ms());
            let Some(log) = self.heard((n, d), created) else { return false };
            self.run(n, d).open.insert(p, (log, false));
        }
        if self.is_new(n, d, p) && !std::mem::replace(&mut self.run(n, d).is_recording, true) {
            let scope = self.dir_scope(n, d).unwrap();
            let record = RecordReplicaDirs { sender, replicas: vec![(id, dir.identity().dir)] };
            self.propose(
                n,
                |_| record,
                move |world, _| {
                    if world.is_alive(scope) {
                        world.run(n, d).is_recording = false;
                        world.reconcile_soon(n, d);
                    }
                },
            );
        }
        false
    }

    fn is_new(&mut self, n: usize, d: usize, p: usize) -> bool {
        let opened = self.run(n, d).open.get(&p);
        opened.is_some_and(|(log, is_served)| !is_served && log.positions().end == Offset(0))
    }
}
