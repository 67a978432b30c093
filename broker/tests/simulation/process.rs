//! A broker's process: its start and its end, and what it tells the controller about itself.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use larch_broker::machine::Source;
use larch_controller::{
    AddDir, FORMAT_VERSION, ForgetDir, Proposal, RegisterBroker, Sender, SetDirState, SetFenced,
    Update, UpdatePartitions,
};
use larch_protocol::{DirId, LeaderEpoch};

use crate::dirs::Dir;
use crate::replication::{Feed, Fetcher};
use crate::schedule::Scope;
use crate::seat::Seat;
use crate::shard::Shard;
use crate::world::{CLUSTER, World, node_id, partition_id};

/// A machine, with what outlasts its processes.
pub struct Node {
    pub dirs: [Dir; 2],
    /// Its place in the metadata log.
    pub applied: usize,
    pub silent_since_ms: Option<u64>,
    pub process: Option<Process>,
}

#[derive(Default)]
pub struct Process {
    number: u64,
    /// `None` until it has registered.
    sender: Option<Sender>,
    pub seats: Vec<Option<Seat>>,
    pub fetchers: BTreeMap<Source, Fetcher>,
    pub feeds: BTreeMap<(usize, DirId), Feed>,
    pub shard: Option<Shard>,
    pub movers: BTreeSet<usize>,
    /// The directories chosen for new replicas.
    pub homes: BTreeMap<usize, usize>,
    /// Since when it has seen each directory out of service.
    pub outages: BTreeMap<DirId, u64>,
    pub is_rebuilding: bool,
    /// The partitions that are being repaired, each with its directory's run.
    pub repairs: BTreeSet<(Scope, usize)>,
    updates: BTreeMap<usize, (LeaderEpoch, Update)>,
    is_updating: bool,
    is_publishing: bool,
}

impl Node {
    pub fn new(random: &mut Rng) -> Node {
        let dirs = [Dir::new(random), Dir::new(random)];
        Node { dirs, applied: 0, silent_since_ms: None, process: None }
    }
}

impl World {
    pub fn process(&mut self, n: usize) -> &mut Process {
        self.nodes[n].process.as_mut().unwrap()
    }

    pub fn process_scope(&self, n: usize) -> Option<Scope> {
        let Some(process) = &self.nodes[n].process else { return None };
        Some(Scope::Process { n, number: process.number })
    }

    pub fn sender(&self, n: usize) -> Option<Sender> {
        self.nodes[n].process.as_ref()?.sender
    }

    /// Starts a broker, unless it runs.
    pub fn start(&mut self, n: usize) {
        if self.nodes[n].process.is_some() {
            return;
        }
        self.note(format_args!("n{n} starts"));
        let (number, seats) = (self.schedule.number(), self.topics.iter().map(|_| None).collect());
        self.nodes[n].process = Some(Process { number, seats, ..Process::default() });
        self.watch_brokers();
        (0..2).for_each(|d| self.open_dir(n, d));
        self.soon(Scope::Process { n, number }, "register", move |world| world.register(n));
    }

    fn register(&mut self, n: usize) {
        let registration = RegisterBroker {
            cluster: CLUSTER,
            node: node_id(n),
            rack: None,
            listeners: Vec::new(),
            peer_address: None,
            formats: 1..=FORMAT_VERSION,
            dirs: (0..2).map(|d| self.nodes[n].dirs[d].report(d)).collect(),
        };
        self.propose(
            n,
            |_| registration,
            move |world, outcome| {
                let Some(sender) = outcome else { return world.register(n) };
                world.process(n).sender = Some(sender.unwrap());
                world.watch_brokers();
                world.follow_metadata(n);
            },
        );
    }

    /// Ends a broker's process at once, if it has one.
    pub fn kill(&mut self, n: usize) {
        self.note(format_args!("n{n} dies"));
        self.nodes[n].dirs.iter_mut().for_each(Dir::end_process);
        self.nodes[n].process = None;
        self.hang_up_on(n);
        self.release(n);
    }

    pub fn cut_power(&mut self, n: usize) {
        for d in 0..2 {
            self.nodes[n].dirs[d].disk.power_cut();
            self.lose_cache(n, d);
        }
        self.kill(n);
    }

    /// Hands a broker's partitions over, and stops it cleanly.
    pub fn stop(&mut self, n: usize, then: impl FnOnce(&mut World) + 'static) {
        let Some(sender) = self.sender(n) else { return };
        self.process(n).is_publishing = true;
        self.propose(
            n,
            move |_| SetFenced { sender, fenced: true },
            move |world, _| {
                (0..2).for_each(|d| world.finish_dir(n, d));
                world.judge_disks(n);
                world.kill(n);
                then(world);
            },
        );
    }

    /// Wakes the tasks that follow the metadata and the directories' states.
    pub fn follow_metadata(&mut self, n: usize) {
        let (Some(scope), Some(_)) = (self.process_scope(n), self.sender(n)) else { return };
        let delay_ms = self.delay();
        self.once(delay_ms, scope, ("assign", 0), move |world| {
            (0..world.topics.len()).for_each(|p| world.refresh(n, p));
            world.start_movers(n);
            world.watch_dead_dirs(n);
            world.publish(n);
        });
        (0..2).for_each(|d| self.reconcile_soon(n, d));
    }

    /// Proposes the next thing that the metadata lacks about this broker.
    fn publish(&mut self, n: usize) {
        let (image, sender) = (self.image_at(n), self.sender(n).unwrap());
        let known = image.broker(sender.node).unwrap();
        if known.epoch > sender.epoch {
            self.count("superseded process");
            self.kill(n);
            return self.restart_later(n);
        }
        if self.process(n).is_publishing {
            return;
        }
        if known.fenced {
            return self.announce(n, SetFenced { sender, fenced: false });
        }
        for d in 0..2 {
            let (dir, is_open) = (self.nodes[n].dirs[d].report(d), self.dir_scope(n, d).is_some());
            match known.dir(dir.id) {
                Some(known) if known.state == dir.state => {}
                Some(_) => {
                    return self.announce(n, SetDirState { sender, dir: dir.id, state: dir.state });
                }
                None if is_open => return self.announce(n, AddDir { sender, dir }),
                None => {}
            }
        }
        // The operator who has replaced a disk gives up the old one.
        let is_gone = |id| self.nodes[n].dirs.iter().all(|dir| dir.id != id);
        if let Some(old) = known.dirs.iter().find(|it| it.is_offline() && is_gone(it.id)) {
            self.announce(n, ForgetDir { sender, dir: old.id });
        }
    }

    fn announce(&mut self, n: usize, proposal: impl Proposal) {
        self.process(n).is_publishing = true;
        self.propose(
            n,
            |_| proposal,
            move |world, _| {
                world.process(n).is_publishing = false;
                world.follow_metadata(n);
            },
        );
    }

    pub fn put_update(&mut self, n: usize, p: usize, epoch: LeaderEpoch, update: Update) {
        self.process(n).updates.insert(p, (epoch, update));
        let (scope, delay_ms) = (self.process_scope(n).unwrap(), self.delay());
        self.once(delay_ms, scope, ("updates", 0), move |world| world.send_updates(n));
    }

    fn send_updates(&mut self, n: usize) {
        if self.process(n).is_updating {
            return;
        }
        let (image, sender) = (self.image_at(n), self.sender(n).unwrap());
        let updates: Vec<_> = std::mem::take(&mut self.process(n).updates)
            .into_iter()
            .map(|(p, (epoch, update))| (partition_id(p), epoch, update))
            .filter(|(id, epoch, _)| image.partition(*id).unwrap().leader_epoch == *epoch)
            .collect();
        if updates.is_empty() {
            return;
        }
        self.process(n).is_updating = true;
        let proposal = UpdatePartitions { sender, updates };
        self.propose(
            n,
            |world| world.spare_good_copies(proposal),
            move |world, _| {
                world.process(n).is_updating = false;
                world.send_updates(n);
            },
        );
    }
}
