//! Chooses faults, lets them overlap, and counts those that had their effect.
//!
//! Invariant: every acknowledged record keeps a good copy. In a storm only two nodes, its victims,
//! have disks that rot, fail or hang, so one of any three replicas is spared. Rot keeps to records
//! that all replicas were seen to hold before the storm, and no storm follows until that is so again.

use std::collections::{BTreeMap, VecDeque};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::faults::{Blow, Kind, Scene};
use super::machines::{Machines, NODES};
use super::{Ends, note};

const FAULTS_IN_A_STORM: usize = 9;
const FAULTS_AT_ONCE: usize = 3;
const TICK: Duration = Duration::from_millis(100);
/// How long a fault that has yet to have its effect is kept up beyond its time. That doubles with
/// each of its kind in a row that was in vain, since the machine may be slow.
const OVERTIME: Duration = Duration::from_secs(15);
const DOUBLINGS_MAX: u32 = 3;
/// How often a fault looks for a target, before it is left to a later storm.
const TRIES: u32 = 10;

pub struct Nemesis {
    dice: Rng,
    pub counts: BTreeMap<Kind, u64>,
    in_vain: BTreeMap<Kind, u32>,
}

struct Active {
    kind: Kind,
    blow: Blow,
    since: Instant,
    overtime: Duration,
    has_struck: bool,
}

impl Nemesis {
    pub fn new(seed: u64) -> Nemesis {
        let counts = Kind::ALL.map(|kind| (kind, 0)).into();
        Nemesis { dice: Rng::with_seed(seed), counts, in_vain: BTreeMap::new() }
    }

    /// The kinds of fault that have yet to happen.
    pub fn owed(&self) -> Vec<Kind> {
        Kind::ALL.into_iter().filter(|kind| self.counts[kind] == 0).collect()
    }

    /// Deals the rarest of `kinds`, and returns the victims once every fault has ended. All
    /// replicas hold the records below `safe`. `watch` is called all along.
    pub fn storm(
        &mut self,
        machines: &mut Machines,
        mut kinds: Vec<Kind>,
        safe: Ends,
        mut watch: impl FnMut(),
    ) -> [i32; 2] {
        let (mut dice, mut nodes) = (self.dice.fork(), NODES);
        dice.shuffle(&mut nodes);
        let victims = [nodes[0], nodes[1]];
        note(&format!("a storm begins, with nodes {victims:?} as its victims"));
        dice.shuffle(&mut kinds);
        kinds.sort_by_key(|kind| self.counts[kind]);
        let hand = kinds.into_iter().take(FAULTS_IN_A_STORM);
        let mut hand = VecDeque::from_iter(hand.map(|kind| (kind, dice.fork(), TRIES)));

        let (mut active, mut next_at) = (Vec::<Active>::new(), Instant::now());
        while !(hand.is_empty() && active.is_empty()) {
            if active.len() < FAULTS_AT_ONCE
                && Instant::now() >= next_at
                && let Some((kind, mut dice, tries)) = hand.pop_front()
            {
                let taken = active.iter().flat_map(|it| it.blow.claims.clone()).collect();
                match (Scene { machines, dice: &mut dice, victims, safe, taken }).strike(kind) {
                    Some(blow) => {
                        note(&format!("+ {kind:?}: {}", blow.what));
                        let doublings = self.in_vain.get(&kind).copied().unwrap_or(0);
                        let (since, overtime) = (Instant::now(), OVERTIME * (1 << doublings));
                        active.push(Active { kind, blow, since, overtime, has_struck: false });
                        next_at = since + Duration::from_millis(dice.u64(..1000));
                    }
                    None if tries > 1 => hand.push_back((kind, dice, tries - 1)),
                    None => note(&format!("? {kind:?} has no target")),
                }
            }
            thread::sleep(TICK);
            machines.watch();
            watch();
            let ended = Vec::from_iter(active.extract_if(.., |it| it.is_over(machines)));
            ended.into_iter().for_each(|it| self.end(machines, it));
        }
        victims
    }

    fn end(&mut self, machines: &mut Machines, Active { kind, blow, has_struck, .. }: Active) {
        note(&format!("- {kind:?}: {}{}", blow.what, if has_struck { "" } else { ", in vain" }));
        *self.counts.entry(kind).or_default() += u64::from(has_struck);
        let in_vain = self.in_vain.entry(kind).or_default();
        *in_vain = if has_struck { 0 } else { DOUBLINGS_MAX.min(*in_vain + 1) };
        (blow.cure)(machines);
    }
}

impl Active {
    fn is_over(&mut self, machines: &Machines) -> bool {
        self.has_struck = self.has_struck || (self.blow.proof)(machines);
        if let Some(order) = &mut self.blow.follow_up {
            order.is_done(machines);
        }
        let overtime = if self.has_struck { Duration::ZERO } else { self.overtime };
        self.since.elapsed() >= self.blow.lasts + overtime
    }
}
