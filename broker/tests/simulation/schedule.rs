//! The clock, and the steps that wait for it. Anything can come between two steps.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::world::World;

/// What a step belongs to, and dies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    World,
    Process { n: usize, number: u64 },
    Dir { n: usize, d: usize, number: u64 },
}

/// Which of a broker's steps stand still.
#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    Process,
    Disks,
    Step(String),
}

struct Step {
    scope: Scope,
    what: &'static str,
    run: Box<dyn FnOnce(&mut World)>,
}

pub struct Schedule {
    pub now_ms: u64,
    pub holds: Vec<(usize, Hold)>,
    origin: Instant,
    last_number: u64,
    /// By time, and then in the order that they were made.
    steps: BTreeMap<(u64, u64), Step>,
    held: Vec<(u64, Step)>,
    /// When the last step of each lane is due.
    lanes: BTreeMap<u64, u64>,
    due: BTreeSet<(Scope, usize, &'static str)>,
}

impl Schedule {
    pub fn new() -> Schedule {
        let (holds, steps, held, lanes, due) = Default::default();
        let origin = Instant::now();
        Schedule { now_ms: 0, holds, origin, last_number: 0, steps, held, lanes, due }
    }

    pub fn instant(&self) -> Instant {
        self.origin + Duration::from_millis(self.now_ms)
    }

    pub fn wall_ms(&self) -> i64 {
        1_000_000 + self.now_ms as i64
    }

    /// A number that nothing else has.
    pub fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn has(&self, n: usize, hold: Hold) -> bool {
        self.holds.contains(&(n, hold))
    }

    fn holds_up(&self, step: &Step) -> bool {
        let (Scope::Process { n, .. } | Scope::Dir { n, .. }) = step.scope else { return false };
        self.holds.iter().filter(|(held, _)| *held == n).any(|(_, hold)| match hold {
            Hold::Process => true,
            Hold::Disks => matches!(step.scope, Scope::Dir { .. }),
            Hold::Step(what) => what == step.what,
        })
    }
}

impl World {
    /// How long a message or a disk takes.
    pub fn delay(&mut self) -> u64 {
        match self.random.u32(..1000) {
            _ if self.roughness == 0 => 1,
            luck if luck >= self.roughness => self.random.u64(..4),
            _ if self.one_in(8) => {
                self.count("long delay");
                self.random.u64(100..700)
            }
            _ => self.random.u64(..60),
        }
    }

    pub fn after(
        &mut self,
        delay_ms: u64,
        scope: Scope,
        what: &'static str,
        run: impl FnOnce(&mut World) + 'static,
    ) {
        let key = (self.schedule.now_ms + delay_ms, self.schedule.number());
        self.schedule.steps.insert(key, Step { scope, what, run: Box::new(run) });
    }

    pub fn soon(
        &mut self,
        scope: Scope,
        what: &'static str,
        run: impl FnOnce(&mut World) + 'static,
    ) {
        let delay_ms = self.delay();
        self.after(delay_ms, scope, what, run);
    }

    /// As `soon`, and after the lane's earlier steps.
    pub fn in_order(
        &mut self,
        lane: u64,
        scope: Scope,
        what: &'static str,
        run: impl FnOnce(&mut World) + 'static,
    ) {
        let (now_ms, delay_ms) = (self.schedule.now_ms, self.delay());
        let last = self.schedule.lanes.entry(lane).or_default();
        *last = (*last).max(now_ms + delay_ms);
        let delay_ms = *last - now_ms;
        self.after(delay_ms, scope, what, run);
    }

    /// As `after`, unless this step is due for this subject already.
    pub fn once(
        &mut self,
        delay_ms: u64,
        scope: Scope,
        (what, subject): (&'static str, usize),
        run: impl FnOnce(&mut World) + 'static,
    ) {
        if self.schedule.due.insert((scope, subject, what)) {
            self.after(delay_ms, scope, what, move |world| {
                world.schedule.due.remove(&(scope, subject, what));
                run(world);
            });
        }
    }

    pub fn hold(&mut self, n: usize, hold: Hold) {
        self.note(format_args!("n{n} holds {hold:?}"));
        self.schedule.holds.push((n, hold));
        self.watch_brokers();
    }

    /// Ends all that holds up a broker.
    pub fn release(&mut self, n: usize) {
        self.note(format_args!("n{n} goes on"));
        let Schedule { holds, held, steps, now_ms, .. } = &mut self.schedule;
        holds.retain(|(held, _)| *held != n);
        steps.extend(held.drain(..).map(|(number, step)| ((*now_ms, number), step)));
        self.watch_brokers();
    }

    /// Runs the steps of so many milliseconds, and checks the invariants after each.
    pub fn run_for(&mut self, span_ms: u64) {
        let until_ms = self.schedule.now_ms + span_ms;
        (0..self.nodes.len()).for_each(|n| self.conclude(n));
        while let Some(next) = self.schedule.steps.first_entry().filter(|it| it.key().0 <= until_ms)
        {
            let ((at_ms, number), step) = next.remove_entry();
            self.schedule.now_ms = at_ms;
            if !self.is_alive(step.scope) {
                continue;
            }
            if self.schedule.holds_up(&step) {
                self.schedule.held.push((number, step));
                continue;
            }
            (step.run)(self);
            match step.scope {
                Scope::Process { n, .. } | Scope::Dir { n, .. } => self.conclude(n),
                Scope::World => (0..self.nodes.len()).for_each(|n| self.conclude(n)),
            }
        }
        self.schedule.now_ms = until_ms;
    }

    pub fn is_alive(&self, scope: Scope) -> bool {
        match scope {
            Scope::World => true,
            Scope::Process { n, .. } => self.process_scope(n) == Some(scope),
            Scope::Dir { n, d, .. } => self.dir_scope(n, d) == Some(scope),
        }
    }

    fn conclude(&mut self, n: usize) {
        self.judge_disks(n);
        for p in 0..self.topics.len() {
            self.conclude_seat(n, p);
        }
        self.watch_shard(n);
    }
}
