//! How each kind of fault picks its target, begins, shows that it has had its effect, and ends.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use larch_tests::Process;
use nix::errno::Errno;

use super::machines::{Disk, Machines, NODES, REPLICAS, Replica};
use super::rot::{Rot, Spot};
use super::{Ends, PARTITIONS, topic};
use crate::faultfs::{Fault, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Kill,
    Pause,
    PowerCut,
    OneWayPartition,
    TwoWayPartition,
    ReadError,
    WriteError,
    SyncError,
    FullDisk,
    HungDisk,
    DeadDisk,
    Rot(Rot),
    DirectoryMove,
    Reassignment,
}

impl Kind {
    pub const ALL: [Kind; 17] = [
        Kind::Kill,
        Kind::Pause,
        Kind::PowerCut,
        Kind::OneWayPartition,
        Kind::TwoWayPartition,
        Kind::ReadError,
        Kind::WriteError,
        Kind::SyncError,
        Kind::FullDisk,
        Kind::HungDisk,
        Kind::DeadDisk,
        Kind::Rot(Rot::FlippedBit),
        Kind::Rot(Rot::ZeroedBlock),
        Kind::Rot(Rot::ShortFile),
        Kind::Rot(Rot::MissingFile),
        Kind::DirectoryMove,
        Kind::Reassignment,
    ];
}

/// What only one fault at a time may have. A node's disks are apart from its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    Process(i32),
    Disk(Disk),
    Network,
}

/// A fault that has begun.
pub struct Blow {
    pub what: String,
    pub claims: Vec<Claim>,
    pub lasts: Duration,
    /// Whether it has had its effect.
    pub proof: Box<dyn FnMut(&Machines) -> bool>,
    /// What makes the brokers meet it.
    pub follow_up: Option<Order>,
    pub cure: Box<dyn FnOnce(&mut Machines)>,
}

impl Blow {
    fn proved_by(self, proof: impl FnMut(&Machines) -> bool + 'static) -> Blow {
        Blow { proof: Box::new(proof), ..self }
    }

    fn followed_by(self, words: String) -> Blow {
        Blow { follow_up: Some(Order::new(words)), ..self }
    }

    fn cured_by(self, cure: impl FnOnce(&mut Machines) + 'static) -> Blow {
        Blow { cure: Box::new(cure), ..self }
    }
}

/// A command of `larch-admin`, which is repeated until it succeeds and never waited for.
pub struct Order {
    words: String,
    attempt: Option<(Process, Instant)>,
}

impl Order {
    const RETRY_AFTER: Duration = Duration::from_millis(500);

    fn new(words: String) -> Order {
        Order { words, attempt: None }
    }

    pub fn is_done(&mut self, machines: &Machines) -> bool {
        if let Some((process, since)) = &mut self.attempt {
            let status = process.status();
            if status.is_none_or(|it| it.success()) || since.elapsed() < Order::RETRY_AFTER {
                return status.is_some_and(|it| it.success());
            }
        }
        self.attempt = Some((machines.admin(&self.words), Instant::now()));
        false
    }
}

/// What a fault has to choose from.
pub struct Scene<'a> {
    pub machines: &'a mut Machines,
    pub dice: &'a mut Rng,
    /// The nodes whose disks may lose records.
    pub victims: [i32; 2],
    /// Every replica holds the records below these offsets.
    pub safe: Ends,
    pub taken: Vec<Claim>,
}

impl Scene<'_> {
    /// Begins a fault, unless it has no target just now.
    pub fn strike(&mut self, kind: Kind) -> Option<Blow> {
        match kind {
            Kind::Kill => self.kill(),
            Kind::Pause => self.pause(),
            Kind::PowerCut => self.cut_power(),
            Kind::OneWayPartition => self.part(false),
            Kind::TwoWayPartition => self.part(true),
            Kind::ReadError => self.fail_reads(),
            Kind::WriteError => self.fail(Op::Write),
            Kind::SyncError => self.fail(Op::Sync),
            Kind::FullDisk => self.fill(),
            Kind::HungDisk => self.hang(),
            Kind::DeadDisk => self.kill_disk(),
            Kind::Rot(rot) => self.rot(rot),
            Kind::DirectoryMove => self.move_between_directories(),
            Kind::Reassignment => self.reassign(),
        }
    }

    fn kill(&mut self) -> Option<Blow> {
        let node = *self.idle_nodes().first()?;
        self.machines.kill(&[node]);
        let blow = self.blow(format!("node {node}"), [Claim::Process(node)], 0..4000);
        Some(blow.cured_by(move |it| it.launch(node)))
    }

    fn pause(&mut self) -> Option<Blow> {
        let node = *self.idle_nodes().first()?;
        self.machines.pause(node);
        let blow = self.blow(format!("node {node}"), [Claim::Process(node)], 500..4000);
        Some(blow.cured_by(move |it| it.resume(node)))
    }

    fn cut_power(&mut self) -> Option<Blow> {
        let mut nodes = Some(self.idle_nodes()).filter(|nodes| !nodes.is_empty())?;
        nodes.truncate(self.one_of(&[1, 1, 2, NODES.len()]));
        let share = self.dice.f64() * f64::from(self.dice.u8(0..2));
        // Syncs are quick here, so they are held for a moment, to leave the cut something to tear.
        let hold = |machines: &Machines, &node: &i32| {
            let disks = machines.disks_of(node).iter();
            Vec::from_iter(disks.map(|disk| disk.inject(Fault::hang(&[Op::Sync], "*"))))
        };
        let holds = Vec::from_iter(nodes.iter().map(|node| hold(self.machines, node)));
        thread::sleep(Duration::from_millis(self.dice.u64(..250)));
        self.machines.kill(&nodes);
        for (&node, holds) in nodes.iter().zip(holds) {
            for (disk, hold) in self.machines.disks_of(node).iter().zip(holds) {
                disk.clear(hold);
                disk.lose_cache(share);
            }
        }
        let what = format!("nodes {nodes:?}, which keep {share:.2} of each unsynced tail");
        let blow = self.blow(what, nodes.iter().map(|&node| Claim::Process(node)), 0..3000);
        Some(blow.cured_by(move |it| nodes.iter().for_each(|&node| it.launch(node))))
    }

    /// Parts one node from one, one from all, or two from two.
    fn part(&mut self, both_ways: bool) -> Option<Blow> {
        let nodes = self.idle_nodes();
        if self.taken.contains(&Claim::Network) || nodes.len() < 2 {
            return None;
        }
        let (near, far) = nodes.split_at(self.dice.usize(1..nodes.len()));
        let (near, far) =
            if self.dice.u8(..4) == 0 { (&near[..1], &far[..1]) } else { (near, far) };
        let mut links = Vec::new();
        for &from in near {
            links.extend(far.iter().map(|&to| (from, to)));
            links.extend(far.iter().filter(|_| both_ways).map(|&to| (to, from)));
        }
        self.machines.cut(links);
        let blow = self.blow(format!("{near:?} from {far:?}"), [Claim::Network], 1500..5000);
        Some(blow.cured_by(Machines::mend))
    }

    /// Fails every read of a disk, or those of one sector.
    fn fail_reads(&mut self) -> Option<Blow> {
        let replica = self.replica_on(self.victims)?;
        let fault = match Spot::choose(self, replica).filter(|_| self.dice.bool()) {
            Some(spot) => Fault::eio(Op::READS, &spot.path).range(spot.block(512)),
            None => Fault::eio(Op::READS, "*"),
        };
        Some(self.inject(replica.disk, fault).followed_by(self.scrub(replica.disk)))
    }

    fn fail(&mut self, op: Op) -> Option<Blow> {
        let disk = self.replica_on(self.victims)?.disk;
        let files = self.one_of(&["*", "*.log", "*.log", "journal/*", "*/manifest.*|*.idx*"]);
        let fault = match self.dice.u8(..3) {
            0 if op == Op::Write => {
                Fault::partial_write(files, self.dice.usize(1..200), Errno::EIO)
            }
            0 | 1 => Fault::eio(&[op], files).times(1),
            _ => Fault::eio(&[op], files),
        };
        Some(self.inject(disk, fault))
    }

    fn fill(&mut self) -> Option<Blow> {
        let disk = self.replica_on(NODES)?.disk;
        self.machines.disk(disk).set_room(Some(self.dice.u64(..1000)));
        let blow = self.blow(disk.to_string(), [Claim::Disk(disk)], 1500..4000);
        let blow = blow.proved_by(move |it| it.dir(disk).is_some_and(|dir| dir.state == "full"));
        Some(blow.cured_by(move |it| it.disk(disk).set_room(None)))
    }

    fn hang(&mut self) -> Option<Blow> {
        let disk = self.replica_on(self.victims)?.disk;
        let ops = self.one_of(&[Op::ANY, &[Op::Write], &[Op::Sync]]);
        Some(self.inject(disk, Fault::hang(ops, "*")).proved_by(move |it| {
            it.dir(disk).and_then(|dir| dir.reason).is_some_and(|why| why.contains("hung"))
        }))
    }

    /// Keeps a disk dead until its replicas have been made again. If the node's other disk dies
    /// too, that has to be on other nodes.
    fn kill_disk(&mut self) -> Option<Blow> {
        let first = self.replica_on(self.victims)?.disk;
        let both = self.dice.u8(..3) == 0 && !self.taken.contains(&Claim::Disk(first.sibling()));
        let disks = Vec::from_iter([first].into_iter().chain(both.then_some(first.sibling())));
        let die = |&disk: &Disk| (disk, self.machines.disk(disk).inject(Fault::eio(Op::ANY, "*")));
        let rules = Vec::from_iter(disks.iter().map(die));
        let what = format!("{first}{}", if both { " and its sibling" } else { "" });
        let blow = self.blow(what, disks.into_iter().map(Claim::Disk), 5000..6000);
        let blow = blow.proved_by(move |it| {
            it.dir(first).is_some_and(|dir| dir.state == "offline" && dir.replicas.is_empty())
        });
        Some(blow.cured_by(|it| rules.into_iter().for_each(|(on, rule)| it.disk(on).clear(rule))))
    }

    /// Damages a segment beneath a running broker, or while it is down. Then the replica is made
    /// to lead, so that clients read it, or its directory is scrubbed.
    fn rot(&mut self, rot: Rot) -> Option<Blow> {
        let replica @ Replica { disk, partition } = self.replica_on(self.victims)?;
        let spot = Spot::choose(self, replica).filter(|spot| rot.fits(spot))?;
        let is_down = !rot.suits_a_running_broker() || self.dice.bool();
        if is_down && self.taken.contains(&Claim::Process(disk.node)) {
            return None;
        }
        if is_down {
            self.machines.kill(&[disk.node]);
        }
        let outcome = rot.apply(self.machines.disk(disk), &spot, is_down, self.dice);
        if is_down {
            self.machines.launch(disk.node);
        }
        // A move or a repair may have taken the file away meanwhile.
        outcome.ok()?;
        let state = if is_down { "down" } else { "running" };
        let blow = self.blow(format!("{spot} on {disk}, its broker {state}"), [], 2000..3000);
        Some(blow.followed_by(match is_down && self.dice.u8(..4) > 0 {
            true => format!("partition elect {}:0 --leader {}", topic(partition), disk.node),
            false => self.scrub(disk),
        }))
    }

    fn move_between_directories(&mut self) -> Option<Blow> {
        let Replica { disk, partition } = self.replica_on(NODES)?;
        let (topic, to) = (topic(partition), self.machines.name(disk.sibling()));
        let what = format!("{topic} to {}", disk.sibling());
        Some(self.order(what, format!("dir move {topic}:0 --to {to} --wait")))
    }

    /// Gives a partition to the node that lacks it, in place of any other.
    fn reassign(&mut self) -> Option<Blow> {
        let (partition, mut nodes) = (self.dice.usize(..PARTITIONS), NODES);
        self.dice.shuffle(&mut nodes);
        let (topic, to) = (topic(partition), &nodes[..REPLICAS]);
        let lacks = |&node: &i32| {
            self.machines.dirs(node).is_ok_and(|dirs| {
                dirs.iter().flat_map(|(_, dir)| &dir.replicas).all(|it| it.topic != topic)
            })
        };
        to.iter().any(lacks).then_some(())?;
        let to = Vec::from_iter(to.iter().map(i32::to_string)).join(",");
        let words = format!("partition move {topic}:0 --to {to} --wait");
        Some(self.order(format!("{topic} to {to}"), words))
    }

    fn order(&mut self, what: String, words: String) -> Blow {
        let mut order = Order::new(words);
        self.blow(what, [], 0..1).proved_by(move |it| order.is_done(it))
    }

    fn scrub(&self, disk: Disk) -> String {
        format!("dir scrub {}", self.machines.name(disk))
    }

    fn inject(&mut self, disk: Disk, fault: Fault) -> Blow {
        let what = format!("{disk}, {fault:?}");
        let rule = self.machines.disk(disk).inject(fault);
        let blow = self.blow(what, [Claim::Disk(disk)], 500..3000);
        let blow = blow.proved_by(move |it| it.disk(disk).hits(rule) > 0);
        blow.cured_by(move |it| it.disk(disk).clear(rule))
    }

    /// A fault that has had its effect, and needs no cure.
    fn blow(
        &mut self,
        what: String,
        claims: impl IntoIterator<Item = Claim>,
        lasts_ms: Range<u64>,
    ) -> Blow {
        Blow {
            what,
            claims: claims.into_iter().collect(),
            lasts: Duration::from_millis(self.dice.u64(lasts_ms)),
            proof: Box::new(|_| true),
            follow_up: None,
            cure: Box::new(|_| ()),
        }
    }

    /// The nodes that are neither down nor paused, in any order.
    fn idle_nodes(&mut self) -> Vec<i32> {
        let mut nodes = NODES.to_vec();
        self.dice.shuffle(&mut nodes);
        nodes.retain(|&node| !self.taken.contains(&Claim::Process(node)));
        nodes
    }

    /// A replica of one of these nodes, on a disk that is online and has no fault.
    fn replica_on<const N: usize>(&mut self, nodes: [i32; N]) -> Option<Replica> {
        let mut dirs = self.machines.dirs(self.dice.choice(nodes)?).ok()?;
        dirs.retain(|(disk, dir)| {
            dir.state == "online" && !self.taken.contains(&Claim::Disk(*disk))
        });
        let replicas = dirs.iter().flat_map(|(disk, dir)| Replica::listed(*disk, dir));
        self.dice.choice(Vec::from_iter(replicas))
    }

    fn one_of<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.dice.usize(..all.len())]
    }
}
