//! Runs a replica's state machine: hands it what happens, and makes a step of each effect.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use larch_broker::machine::{Assignment, Effect, Input, Job, Machine, Ticket};
use larch_protocol::{DirId, LeaderEpoch, Offset};
use larch_storage::log::Log;

use crate::clients::{Request, Waiter};
use crate::isolation::Tail;
use crate::reconcile::placed;
use crate::schedule::{Hold, Scope};
use crate::stored::Stored;
use crate::world::{TIMING, World};

const TICK_MS: u64 = 20;

pub struct Seat {
    pub machine: Machine,
    pub log: Arc<Log>,
    pub d: usize,
    pub dir: DirId,
    /// The run of the directory in which the log was opened.
    pub scope: Scope,
    /// Names the log, and the whole copies that moves make of it.
    pub lineage: u64,
    pub stored: Stored,
    pub tail: Tail,
    /// The epoch in which it led when it was last checked.
    pub led: Option<LeaderEpoch>,
    /// `Some` while a move holds appends back.
    pub parked: Option<Vec<Request>>,
    pub waiters: Vec<Waiter>,
    /// The damage for which the last repair found no copy.
    pub unmended: Vec<Range<Offset>>,
    log_changed: Arc<AtomicBool>,
    is_unchecked: bool,
    is_woken: bool,
    last_heard_ms: u64,
}

impl Seat {
    /// Whether a consumer may read from it.
    pub fn serves(&self) -> bool {
        self.machine.leading().is_some() || self.machine.following().is_some()
    }
}

impl World {
    pub fn seat(&mut self, n: usize, p: usize) -> Option<&mut Seat> {
        self.nodes[n].process.as_mut()?.seats[p].as_mut()
    }

    /// Puts a log that has been created, recovered or moved here in its partition's seat.
    pub fn serve(&mut self, (n, d): (usize, usize), p: usize, log: Arc<Log>) {
        let (number, now) = (self.schedule.number(), self.schedule.instant());
        let (scope, log_changed) =
            (self.dir_scope(n, d).unwrap(), Arc::new(AtomicBool::new(false)));
        let flag = log_changed.clone();
        log.observe(move || flag.store(true, SeqCst));
        let led = self.seat(n, p).and_then(|seat| seat.led);
        let dir = self.nodes[n].dirs[d].id;
        let has_moved = placed(&self.image_at(n), n, p).is_some_and(|it| it.moved_by.is_some());
        let (machine, waiters, source) = match self.process(n).seats[p].take() {
            Some(Seat {
                machine, waiters, parked: Some(parked), log, lineage, d: from, ..
            }) if from != d && has_moved => (machine, waiters, Some((log, lineage, parked))),
            Some(Seat { machine, waiters, .. }) => (machine, waiters, None),
            None => (Machine::new(TIMING, number << 32, now), Vec::new(), None),
        };
        self.process(n).seats[p] = Some(Seat {
            machine,
            log: log.clone(),
            d,
            dir,
            scope,
            lineage: source.as_ref().map_or(number, |(_, lineage, _)| *lineage),
            stored: Stored::default(),
            tail: Tail::default(),
            led,
            parked: None,
            waiters,
            unmended: Vec::new(),
            log_changed,
            is_unchecked: true,
            is_woken: true,
            last_heard_ms: 0,
        });
        match source {
            Some((source, _, parked)) => {
                self.count("move handed over");
                log.take_over_from(&source);
                self.handle(n, p, Input::Moved);
                parked.into_iter().for_each(|request| self.submit(n, request));
                source.close();
            }
            None => self.handle(n, p, Input::Opened(self.assignment(n, p))),
        }
        self.keep_up((n, d), p);
    }

    pub fn refresh(&mut self, n: usize, p: usize) {
        if self.seat(n, p).is_some() {
            self.handle(n, p, Input::Assigned(self.assignment(n, p)));
            self.unseat(n, p);
        }
    }

    /// Forgets a replica that the metadata no longer places here.
    pub fn unseat(&mut self, n: usize, p: usize) {
        if placed(&self.image_at(n), n, p).is_none_or(|it| it.dir.is_none()) {
            self.handle(n, p, Input::Assigned(None));
            self.process(n).seats[p] = None;
        }
    }

    fn assignment(&self, n: usize, p: usize) -> Option<Assignment> {
        let node = &self.nodes[n];
        let seat = node.process.as_ref()?.seats[p].as_ref()?;
        Assignment::of(&self.image_at(n), self.sender(n)?, seat.dir, &seat.log)
    }

    pub fn handle(&mut self, n: usize, p: usize, input: Input) {
        match &input {
            Input::Tick | Input::LogChanged | Input::Assigned(_) | Input::Position(..) => {}
            Input::Opened(_) => self.note(format_args!("n{n} p{p} opened")),
            Input::Answer(answer, records) => {
                self.note(format_args!("n{n} p{p} hears {answer:?}, {} bytes", records.len()));
            }
            input => self.note(format_args!("n{n} p{p} hears {input:?}")),
        }
        let (now, now_ms) = (self.schedule.instant(), self.schedule.now_ms);
        let Some(seat) = self.seat(n, p) else { return };
        if !matches!(input, Input::Tick) {
            seat.last_heard_ms = now_ms;
        }
        let was_stranded = seat.machine.is_stranded();
        let effects = seat.machine.handle(now, &seat.log, input);
        seat.is_unchecked = true;
        if seat.machine.is_stranded() && !was_stranded {
            self.count("stranded leader");
        }
        for effect in effects {
            if matches!(effect, Effect::Tell(..) | Effect::Propose(..)) {
                self.note(format_args!("n{n} p{p} wants {effect:?}"));
            }
            match effect {
                Effect::Run(ticket, job) => self.spawn(n, p, ticket, job),
                Effect::Tell(source, position) => self.tell(n, source, p, Some(position)),
                Effect::Leave(source) => self.tell(n, source, p, None),
                Effect::Feed(follower) => self.feed(n, follower, p),
                Effect::Propose(epoch, update) => self.put_update(n, p, epoch, update),
                Effect::Wake => self.seat(n, p).unwrap().is_woken = true,
            }
        }
    }

    fn spawn(&mut self, n: usize, p: usize, ticket: Ticket, job: Job) {
        let Seat { log, d, scope, .. } = self.seat(n, p).unwrap();
        let (log, d, scope) = (log.clone(), *d, *scope);
        let (what, is_a_write) = match job {
            Job::Lead(_) => ("lead", true),
            Job::Follow => ("follow", true),
            Job::Append { .. } => ("copy", true),
            Job::Skip { .. } => ("hole recorded", false),
            Job::Truncate(_) => ("truncation", false),
            Job::Restart(_) => ("restart at the leader's start", false),
            Job::Trim(_) => ("trim by a follower", false),
        };
        let run = move |world: &mut World| {
            let refused = matches!(job, Job::Append { .. }) && world.nodes[n].dirs[d].is_full;
            let succeeded =
                !refused && world.heard((n, d), job.run(&log, world.schedule.wall_ms())).is_some();
            world.note(format_args!("n{n} p{p} ran {what}: {:?}", log.standing()));
            if succeeded && !is_a_write {
                world.count(what);
            }
            if !matches!(job, Job::Follow) {
                world.keep_up((n, d), p);
            }
            world.handle(n, p, Input::Done { ticket, succeeded });
        };
        match scope {
            Scope::Dir { number, .. } if is_a_write => self.in_order(number, scope, what, run),
            _ => self.soon(scope, what, run),
        }
    }

    /// Ends a step: tells the machine of its log, checks the replica, and answers who waits.
    pub fn conclude_seat(&mut self, n: usize, p: usize) {
        let Some(seat) = self.seat(n, p) else { return };
        if seat.log_changed.swap(false, SeqCst) {
            let (d, has_stopped) = (seat.d, seat.log.check_open().is_err());
            seat.is_woken |= has_stopped;
            self.handle(n, p, Input::LogChanged);
            if has_stopped {
                self.reconcile_soon(n, d);
            }
        }
        self.heal_soon(n, p);
        let seat = self.seat(n, p).unwrap();
        if !std::mem::take(&mut seat.is_unchecked) {
            return;
        }
        let (is_woken, last_heard_ms) = (std::mem::take(&mut seat.is_woken), seat.last_heard_ms);
        if seat.machine.is_restless() {
            // Ticks may come late, and a long wait takes fewer steps if they do.
            let delay_ms = TICK_MS + ((self.schedule.now_ms - last_heard_ms) / 4).min(250);
            self.once(delay_ms, self.process_scope(n).unwrap(), ("tick", p), move |world| {
                let is_slow = world.schedule.has(n, Hold::Disks);
                match world.seat(n, p) {
                    Some(seat) if is_slow => seat.is_unchecked = true,
                    _ => world.handle(n, p, Input::Tick),
                }
            });
        }
        self.check_replica(n, p);
        self.read_on(n, p);
        if is_woken {
            self.answer_waiters(n, p);
        }
    }
}
