//! Runs a replica's state machine: hands it what happens, and carries out what it wants.
//!
//! Invariant: effects are carried out under the machine's lock, so in the order that it gave them,
//! and none of them waits.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Instant;

use larch_protocol::{PartitionId, now_ms};
use larch_storage::log::{Log, LogError};
use larch_storage::workers::{AppendError, Lane};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::machine::{Assignment, Effect, Input, Job, Machine, Ticket};
use crate::broker::Broker;
use crate::dirs::DirRun;
use crate::replication::Hub;

/// This broker's place in one partition. It outlasts the logs that fill it.
pub struct Seat {
    id: PartitionId,
    hub: Arc<Hub>,
    state: Mutex<State>,
    /// Told when the high watermark moves, the role changes or the log stops.
    pub(super) changed: Arc<Notify>,
    /// Whether the last job failed for a reason that has been logged.
    complained: AtomicBool,
}

struct State {
    machine: Machine,
    log: Arc<Log>,
    dir: Arc<DirRun>,
    /// Whether the hub will give it a tick.
    listed: bool,
}

impl Seat {
    /// It does nothing until [`Seat::open`].
    pub(super) fn new(hub: &Arc<Hub>, log: &Arc<Log>, dir: &Arc<DirRun>) -> Arc<Seat> {
        let machine = hub.new_machine();
        Arc::new(Seat {
            id: log.name().id,
            hub: hub.clone(),
            state: Mutex::new(State { machine, log: log.clone(), dir: dir.clone(), listed: false }),
            changed: Arc::default(),
            complained: false.into(),
        })
    }

    /// Goes on with a log that has been created or recovered.
    pub(super) fn open(self: &Arc<Self>, broker: &Broker, log: &Arc<Log>, dir: &Arc<DirRun>) {
        self.watch(log, dir);
        let state = &mut *self.state.lock();
        (state.log, state.dir) = (log.clone(), dir.clone());
        self.step(state, Input::Opened(self.assignment(broker, state)));
    }

    /// Goes on with a whole copy of its log, which is frozen.
    pub(super) fn move_to(self: &Arc<Self>, log: &Arc<Log>, dir: &Arc<DirRun>) {
        self.watch(log, dir);
        let state = &mut *self.state.lock();
        log.take_over_from(&state.log);
        (state.log, state.dir) = (log.clone(), dir.clone());
        self.step(state, Input::Moved);
    }

    /// Takes in the metadata as it is now. It is read under the lock, so it never goes back.
    pub fn refresh(self: &Arc<Self>, broker: &Broker) {
        let state = &mut *self.state.lock();
        self.step(state, Input::Assigned(self.assignment(broker, state)));
    }

    pub fn handle(self: &Arc<Self>, input: Input) {
        self.step(&mut self.state.lock(), input);
    }

    /// Lets time pass, unless its directory is so slow that followers would be blamed for it.
    pub fn tick(self: &Arc<Self>) {
        let state = &mut *self.state.lock();
        if state.dir.threads.workers.has_call_older_than(self.hub.timing.lag_max / 2) {
            return self.hub.tick_soon(self);
        }
        state.listed = false;
        self.step(state, Input::Tick);
    }

    /// Runs `ask` on the machine and its present log.
    pub fn ask<T>(&self, ask: impl FnOnce(&mut Machine, &Arc<Log>) -> T) -> T {
        let state = &mut *self.state.lock();
        ask(&mut state.machine, &state.log)
    }

    fn assignment(&self, broker: &Broker, state: &State) -> Option<Assignment> {
        Assignment::of(&broker.image(), broker.sender, state.dir.id(), &state.log)
    }

    fn watch(self: &Arc<Self>, log: &Arc<Log>, dir: &DirRun) {
        let (seat, watched, attention) =
            (Arc::downgrade(self), Arc::downgrade(log), dir.attention.clone());
        log.observe(move || {
            let Some((seat, log)) = seat.upgrade().zip(watched.upgrade()) else { return };
            seat.handle(Input::LogChanged);
            if log.check_open().is_err() {
                seat.changed.notify_waiters();
                attention.notify_one();
            }
        });
    }

    fn step(self: &Arc<Self>, state: &mut State, input: Input) {
        let (id, hub) = (self.id, &self.hub);
        let led = state.machine.leading().map(|(epoch, _)| epoch);
        for effect in state.machine.handle(Instant::now(), &state.log, input) {
            match effect {
                Effect::Run(ticket, job) => self.spawn(state, ticket, job),
                Effect::Tell(source, position) => hub.fetchers.tell(source, id, Some(position)),
                Effect::Leave(source) => hub.fetchers.tell(source, id, None),
                Effect::Feed(node) => hub.feeds.wake(node, id),
                Effect::Propose(epoch, update) => hub.updates.put(id, epoch, update),
                Effect::Wake => self.changed.notify_waiters(),
            }
        }
        if state.machine.leading().map(|(epoch, _)| epoch) != led {
            hub.progress.send_replace(());
        }
        if !state.listed && state.machine.is_restless() {
            state.listed = true;
            hub.tick_soon(self);
        }
    }

    /// A job that is dropped with its directory needs no answer: that log is never used again.
    fn spawn(self: &Arc<Self>, state: &State, ticket: Ticket, job: Job) {
        let (seat, log, dir) = (Arc::downgrade(self), state.log.clone(), state.dir.clone());
        let is_filling = state.machine.is_filling();
        let lane = match job {
            Job::Lead(_) | Job::Follow | Job::Append { .. } => Lane::Write,
            Job::Skip { .. } | Job::Truncate(_) | Job::Restart(_) | Job::Trim(_) => Lane::Admin,
        };
        state.dir.threads.workers.spawn(lane, move || {
            let (workers, end) = (&dir.threads.workers, log.positions().end);
            let run = || Ok(dir.witness().heard(job.run(&log, now_ms()))?);
            let outcome = match &job {
                Job::Append { records, .. } if is_filling && !workers.has_room_to_fill(&dir.dir, records.len() as u64) => {
                    if seat.upgrade().is_some_and(|seat| !seat.complained.swap(true, SeqCst)) {
                        let (replica, root) = (log.name(), dir.dir.root().display());
                        tracing::warn!(%replica, "not filling it further, as that would fill {root}");
                    }
                    Err(AppendError::Full)
                }
                Job::Append { records, .. } => {
                    workers.write_with(&dir.dir, &log, records.len(), false, run)
                }
                _ => run(),
            };
            let (replica, now) = (log.name(), log.positions().end);
            match (&job, &outcome) {
                (Job::Truncate(_), Ok(())) => tracing::info!(
                    %replica, "cut offsets {now} up to {end}, which the leader does not have"
                ),
                (Job::Restart(_), Ok(())) => tracing::info!(
                    %replica, "starting again at offset {now}, where the leader's log starts"
                ),
                _ => {}
            }
            finish(&seat, &log, ticket, outcome);
        });
    }
}

fn finish(seat: &Weak<Seat>, log: &Log, ticket: Ticket, outcome: Result<(), AppendError>) {
    let Some(seat) = seat.upgrade() else { return };
    // The health manager speaks for the disk, and the rest passes by itself.
    let (replica, is_news) = (log.name(), || !seat.complained.swap(true, SeqCst));
    match &outcome {
        Err(AppendError::Log(LogError::Fenced(_))) if is_news() => {
            tracing::error!(
                "{replica} holds a newer leader epoch than the metadata, and cannot lead"
            );
        }
        Err(AppendError::Log(LogError::Copy(cause))) if is_news() => {
            tracing::warn!(%replica, "fetching again, since {cause}");
        }
        Err(_) => {}
        Ok(()) => seat.complained.store(false, SeqCst),
    }
    seat.handle(Input::Done { ticket, succeeded: outcome.is_ok() });
}
