//! One seed's run: a random cluster under load, random faults, and then none.

use fastrand::Rng;
use larch_controller::topic_config::{Durability, TopicDefaults};
use larch_controller::{AlterConfigs, ConfigChange, ElectLeaders, Election, Reassign};
use larch_protocol::Offset;

use crate::dirs::Trap;
use crate::schedule::{Hold, Scope};
use crate::shard::has_markers_under_way;
use crate::world::{
    MIN_IN_SYNC, SESSION_MS, Setup, Topic, World, node_id, node_index, partition_id, topic_name,
    wire_ids,
};

const SETTLE_WITHIN_MS: u64 = 30_000;

/// Strikes a broker, or a partition that it has a replica of.
type Fault = fn(&mut World, usize, usize);

pub const FAULTS: [(&str, Fault); 25] = [
    ("crash", |world, n, _| {
        world.kill(n);
        world.restart_later(n);
    }),
    ("power cut", |world, n, _| {
        world.cut_power(n);
        world.restart_later(n);
    }),
    ("power cut of all", World::black_out),
    ("crash of every replica", |world, _, p| {
        for n in world.partition(p).clone().nodes().map(node_index) {
            world.kill(n);
            world.restart_later(n);
        }
    }),
    ("clean stop", |world, n, _| world.stop(n, move |world| world.restart_later(n))),
    ("isolation", |world, n, _| world.cut_for_a_while(world.links_of(n))),
    ("long isolation", |world, n, p| {
        world.set_cut(&world.links_of(n), true);
        world.produce(n, p, 1, true);
        world.run_for(3 * SESSION_MS);
        world.cut_for_a_while(world.links_of(n));
    }),
    ("one-way partition", |world, n, _| {
        let mut links = world.links_of(n);
        world.random.shuffle(&mut links);
        links.truncate(world.random.usize(1..=3));
        world.cut_for_a_while(links);
    }),
    ("reset connections", |world, n, _| world.hang_up_on(n)),
    ("pause", |world, n, _| world.hold_for_a_while(n, Hold::Process)),
    ("hung disks", |world, n, _| world.hold_for_a_while(n, Hold::Disks)),
    ("slow task", |world, n, _| {
        let tasks =
            ["metadata", "assign", "sync", "send", "lookup", "outcome", "truncation", "move"];
        let task = world.random.choice(tasks).unwrap();
        world.hold_for_a_while(n, Hold::Step(task.into()));
    }),
    ("election past a slow leader", |world, n, p| {
        let Some(leader) = world.partition(p).leader.map(node_index) else { return };
        let task = world.random.choice(["send", "send", "lookup", "metadata", "position"]).unwrap();
        world.hold_for_a_while(leader, Hold::Step(task.into()));
        world.produce(leader, p, 2, true);
        world.run_for(8);
        world
            .commit(ElectLeaders { partitions: vec![(partition_id(p), Election::Of(node_id(n)))] });
    }),
    ("trap", |world, n, p| {
        let d = world.seat(n, p).map_or(0, |seat| seat.d);
        let within = world.random.choice([4, 40]).unwrap();
        world.set_trap(n, d, within);
    }),
    ("full directory", |world, n, p| {
        let d = world.seat(n, p).map_or(0, |seat| seat.d);
        world.fill_for_a_while(n, d);
    }),
    ("move", World::begin_move),
    ("reassignment", |world, _, p| {
        let count = world.random.usize(2..=3);
        let target = wire_ids(&some_brokers(&mut world.random, world.nodes.len(), count));
        let reassign = move |target| Reassign { partitions: vec![(partition_id(p), target)] };
        world.commit(reassign(Some(target)));
        if world.one_in(3) {
            world.later(move |world| drop(world.commit(reassign(None))));
        }
    }),
    ("election on request", |world, n, p| {
        let election = if world.one_in(3) { Election::Preferred } else { Election::Of(node_id(n)) };
        world.commit(ElectLeaders { partitions: vec![(partition_id(p), election)] });
    }),
    ("new minimum", |world, _, p| world.change_minimum(p)),
    ("trim on request", |world, _, p| {
        let Some(n) = world.believed_leader(p) else { return };
        let Some(seat) = world.seat(n, p).filter(|it| it.machine.leading().is_some()) else {
            return;
        };
        let most = seat.log.committed().min(world.trimmable(p)).0;
        let start = Offset(most.saturating_sub(world.random.u64(..4)));
        world.trim(n, p, start);
    }),
    ("rot", |world, n, p| {
        world.age(p);
        world.rot_at_random(n, p);
    }),
    ("rot on every replica", |world, _, p| {
        world.age(p);
        for n in world.partition(p).clone().nodes().map(node_index) {
            world.rot_at_random(n, p);
        }
    }),
    ("scrub", |world, n, _| (0..2).for_each(|d| world.scrub(n, d))),
    ("dead disk", World::kill_disk),
    ("dead disk under a rotten leader", |world, n, p| {
        world.age(p);
        if let Some(leader) = world.partition(p).leader.map(node_index).filter(|&it| it != n) {
            world.rot_at_random(leader, p);
        }
        world.kill_disk(n, p);
    }),
];

fn some_brokers(random: &mut Rng, of: usize, count: usize) -> Vec<usize> {
    let mut brokers: Vec<_> = (0..of).collect();
    random.shuffle(&mut brokers);
    brokers.truncate(count);
    brokers
}

pub fn setup(seed: u64, transacts: bool, traced: bool) -> Setup {
    let random = &mut Rng::with_seed(!seed);
    let (brokers, partitions) = (random.usize(3..=5), random.choice([1, 1, 2, 3]).unwrap());
    let partitions = if transacts { 3 } else { partitions };
    let topic = |_| {
        let replicas = random.usize(2..=3);
        Topic {
            brokers: some_brokers(random, brokers, replicas),
            min_in_sync: random.choice([1, 2, 2, replicas]).unwrap(),
            durability: match random.u8(..4) {
                0 if !transacts => Durability::PageCache,
                _ => Durability::Fsync,
            },
            segment_bytes: random.u32(200..2000),
        }
    };
    Setup {
        seed,
        brokers,
        voters: vec![0, 1, 2],
        topics: (0..partitions).map(topic).collect(),
        transacts,
        journals: random.u8(..3) > 0,
        rebuild_after_ms: random.choice([None, Some(0), Some(100), Some(400)]).unwrap(),
        traced,
    }
}

impl World {
    pub fn suffer(&mut self) {
        self.boot();
        self.roughness = self.random.choice([1, 10, 30, 80]).unwrap();
        // A few kinds of fault, often, reach further than all of them, seldom.
        let kinds: Vec<_> =
            (0..self.random.usize(2..12)).map(|_| self.random.usize(..FAULTS.len())).collect();
        for _ in 0..self.random.usize(6..20) {
            let (p, spans) = (self.random.usize(..self.topics.len()), [5, 60, 60, 500]);
            let [before_ms, after_ms] =
                [15, self.random.choice(spans).unwrap()].map(|most| self.random.u64(..most));
            self.write_some(p);
            self.run_for(before_ms);
            let p = self.await_markers().unwrap_or(p);
            let partition = self.partition(p).clone();
            let targets: Vec<_> =
                partition.nodes().chain(partition.leader).map(node_index).collect();
            let n = self.random.choice(targets).unwrap();
            let (name, fault) = FAULTS[*self.random.choice(&kinds).unwrap()];
            self.count(name);
            fault(self, n, p);
            self.run_for(after_ms / 2);
            self.write_some(p);
            self.consume(p);
            self.run_for(after_ms / 2);
        }
        self.recover();
    }

    /// Ends every fault, and waits for each partition to take a write and to be whole, and for each
    /// transaction to end.
    pub fn recover(&mut self) {
        self.note(format_args!("faults stop"));
        self.roughness = 0;
        for n in 0..self.nodes.len() {
            self.nodes[n].dirs.iter_mut().for_each(|dir| dir.disarm());
            self.set_cut(&self.links_of(n), false);
            self.release(n);
            self.start(n);
            for d in 0..2 {
                self.set_full(n, d, false);
                self.open_dir(n, d);
            }
        }
        (0..self.topics.len()).for_each(|p| _ = self.send(p, 1));
        self.settle();
        if self.coordinated.is_some() {
            // Only now, since a new instance would end a transaction that hangs.
            self.commit_everywhere();
            self.settle();
            self.check_transactions();
        }
        (0..self.topics.len()).for_each(|p| self.consume(p));
    }

    fn settle(&mut self) {
        let (deadline_ms, all) = (self.schedule.now_ms + SETTLE_WITHIN_MS, 0..self.topics.len());
        while let Some(why) = all.clone().find_map(|p| self.unsettled(p)).or_else(|| self.unended())
        {
            assert!(self.schedule.now_ms < deadline_ms, "{why}");
            self.run_for(100);
        }
    }

    /// Now and then waits until a coordinator has markers to send, and gives its partition.
    fn await_markers(&mut self) -> Option<usize> {
        let coordinated = self.coordinated.filter(|_| self.one_in(3))?;
        (0..30).find_map(|_| {
            self.run_for(5);
            let mut shards = self.nodes.iter().filter_map(|it| it.process.as_ref()?.shard.as_ref());
            shards.any(|it| it.store().is_some_and(has_markers_under_way)).then_some(coordinated)
        })
    }

    fn write_some(&mut self, p: usize) {
        self.transact_some();
        let count = self.random.choice([0, 1, 1, 1, 2, 5]).unwrap();
        let (is_idempotent, leader) = (count == 5 || self.random.bool(), self.believed_leader(p));
        for _ in 0..count {
            let (records, waits_for_all) = (self.random.usize(1..=3), self.random.bool());
            match leader.filter(|_| !is_idempotent) {
                Some(n) => _ = self.produce(n, p, records, waits_for_all),
                None if self.clients.producers[p].unacknowledged.len() < 6 => {
                    _ = self.send(p, records)
                }
                None => {}
            }
        }
    }

    /// Gives a partition some records that its replicas have checkpointed.
    fn age(&mut self, p: usize) {
        self.write_some(p);
        self.run_for(30);
        for n in 0..self.nodes.len() {
            let now_ms = self.schedule.wall_ms();
            let Some((d, log)) = self.seat(n, p).map(|it| (it.d, it.log.clone())) else { continue };
            if self.schedule.holds.iter().all(|(held, _)| *held != n) {
                self.heard((n, d), log.checkpoint(now_ms));
                self.judge_disks(n);
            }
        }
    }

    /// Takes a replica's directory offline for long enough to be rebuilt, at times with the other.
    fn kill_disk(&mut self, n: usize, p: usize) {
        let Some(d) = self.seat(n, p).map(|seat| seat.d) else { return };
        let count = self.random.usize(1..=2);
        for d in [d, 1 - d].into_iter().take(count) {
            self.take_offline(n, d);
            let span_ms = self.random.u64(..1500);
            self.after(span_ms, Scope::World, "mend", move |world| world.revive_later(n, d));
        }
        let span_ms = self.random.u64(..600);
        self.run_for(span_ms);
    }

    fn change_minimum(&mut self, p: usize) {
        let minimum = self.random.usize(1..=3);
        let change = ConfigChange::Replace(vec![(MIN_IN_SYNC.into(), Some(minimum.to_string()))]);
        self.commit(AlterConfigs {
            topics: vec![(topic_name(p), change)],
            defaults: TopicDefaults::default(),
        });
    }

    fn black_out(&mut self, late: usize, p: usize) {
        if self.random.bool() {
            (0..self.nodes.len()).for_each(|n| self.hold(n, Hold::Step("sync".into())));
            self.write_some(p);
            self.run_for(20);
        }
        let is_long = self.one_in(4);
        for n in 0..self.nodes.len() {
            self.cut_power(n);
            if !(is_long && n == late) {
                self.restart_later(n);
            }
        }
        if is_long {
            self.run_for(12_000);
            self.restart_later(late);
        }
    }

    fn later(&mut self, mend: impl FnOnce(&mut World) + 'static) {
        let most_ms = self.random.choice([40, 400, 1200]).unwrap();
        let span_ms = self.random.u64(..most_ms);
        self.after(span_ms, Scope::World, "mend", mend);
    }

    /// Its disks may suffer while it is down, and as it recovers.
    pub fn restart_later(&mut self, n: usize) {
        self.later(move |world| {
            if world.roughness > 0 && world.nodes[n].process.is_none() {
                let (p, d) = (world.random.usize(..world.topics.len()), world.random.usize(..2));
                match world.random.u8(..12) {
                    0 => world.lose_folder(n, p),
                    1 => world.replace_disk(n, d),
                    2..=5 => world.rot(n, p),
                    6 => world.set_trap(n, d, 120),
                    7 | 8 => world.rot_at_random(n, p),
                    _ => {}
                }
            }
            world.start(n);
        });
    }

    pub fn revive_later(&mut self, n: usize, d: usize) {
        self.later(move |world| {
            if world.nodes[n].process.is_some() && world.dir_scope(n, d).is_none() {
                if world.roughness > 0 && world.one_in(4) {
                    world.replace_disk(n, d);
                }
                world.count("directory revived");
                world.open_dir(n, d);
            }
        });
    }

    pub fn fill_for_a_while(&mut self, n: usize, d: usize) {
        self.set_full(n, d, true);
        self.later(move |world| world.set_full(n, d, false));
    }

    fn set_trap(&mut self, n: usize, d: usize, within: u64) {
        let traps = [Trap::Error, Trap::Error, Trap::NoRoom, Trap::Crash, Trap::PowerCut];
        let (trap, ahead) = (self.random.choice(traps).unwrap(), self.random.u64(..within));
        self.nodes[n].dirs[d].set_trap(trap, ahead);
    }

    fn cut_for_a_while(&mut self, links: Vec<(usize, usize)>) {
        self.set_cut(&links, true);
        self.later(move |world| world.set_cut(&links, false));
    }

    fn hold_for_a_while(&mut self, n: usize, hold: Hold) {
        self.hold(n, hold);
        self.later(move |world| world.release(n));
    }
}
