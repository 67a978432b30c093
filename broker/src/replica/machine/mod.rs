//! What a replica does, as a state machine without I/O: lead, follow, or wait and say why.
//!
//! It reads and commits its [`Log`] in memory only. Whatever touches a disk, a peer or the
//! controller is an [`Effect`], and time is an argument, so a simulation can run it as it is.
//!
//! Invariants:
//! - One job runs at a time, and a role begins only when the log has been set for it.
//! - A replica that may have lost records neither fetches nor leads until the controller knows.
//! - No leader epoch outlives the log that it was begun on, unless a move hands that over whole.

mod assignment;
mod divergence;
mod follower;
mod former;
mod job;
mod leader;
mod messages;
mod progress;
mod reign;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use larch_controller::{LogTip, Sender, Update};
use larch_protocol::{LeaderEpoch, NodeId, Offset};
use larch_storage::log::{Log, LogError};

pub use assignment::{Assignment, Source};
pub use former::vouch_for_former;
pub use job::{Job, Ticket};
pub use leader::Offer;
pub use messages::{Answer, Position, Verdict};
pub use reign::{Fate, Reign};

use follower::Follower;
use leader::Leader;

/// How long a doubted replica waits for the members that are away.
pub const DOUBT_PATIENCE: Duration = Duration::from_secs(10);
/// How long an update may take to show in the metadata before it is proposed again.
const PROPOSE_AGAIN_AFTER: Duration = Duration::from_millis(500);
/// After a failed job. It doubles while they go on failing.
const RETRY_AFTER: Duration = Duration::from_millis(20);
const RETRY_AFTER_MAX: Duration = Duration::from_secs(1);

/// The `[cluster]` settings that replicas go by.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// A follower that stays behind for this long leaves the in-sync set.
    pub lag_max: Duration,
    /// A leader that needs the controller for this long stops serving.
    pub session_timeout: Duration,
}

/// What happens to a replica.
#[derive(Debug)]
pub enum Input {
    /// The metadata has changed. `None` if it no longer places the replica here.
    Assigned(Option<Assignment>),
    /// The log is a new one, or has been recovered.
    Opened(Option<Assignment>),
    /// The log is a whole copy of the last one, in another directory.
    Moved,
    /// One of the log's positions has moved, or it has stopped.
    LogChanged,
    /// A job has ended.
    Done { ticket: Ticket, succeeded: bool },
    /// A follower says where it is.
    Position(Sender, Position),
    /// The leader has answered, with these records.
    Answer(Answer, Bytes),
    /// There is a new connection to this source, which knows nothing that the old one was told.
    Reconnected(Source),
    /// Time has passed. It is needed only while the machine [is restless](Machine::is_restless).
    Tick,
}

/// What a replica wants done.
#[derive(Debug)]
pub enum Effect {
    /// Run this, and answer with [`Input::Done`].
    Run(Ticket, Job),
    /// Send this to the leader, in place of any earlier position.
    Tell(Source, Position),
    /// Tell the leader that the last position is void.
    Leave(Source),
    /// Hand in this follower's last position again, and take its [offer](Machine::offer).
    Feed(NodeId),
    /// Propose this, in place of any earlier update that has not left yet.
    Propose(LeaderEpoch, Update),
    /// What requests wait for has changed: the high watermark, the role, or the in-sync set.
    Wake,
}

/// What the metadata and the log ask of a replica.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Duty {
    Lead(LeaderEpoch),
    Follow(LeaderEpoch, Source),
    Wait(Option<LeaderEpoch>),
}

enum Role {
    /// It has no duty, or its log is not set for it yet.
    None,
    Leader(Leader),
    Follower(Follower),
}

/// One partition's replica on one broker, for as long as the process runs.
pub struct Machine {
    timing: Timing,
    assignment: Option<Assignment>,
    duty: Duty,
    duty_since: Instant,
    role: Role,
    /// Spans the leader epochs that it leads without a break.
    reign: Option<Arc<Reign>>,
    /// The newest epoch that it may have begun, on this log and on earlier ones.
    begun: Option<LeaderEpoch>,
    spent: Option<LeaderEpoch>,
    /// Names the doubt that the log was opened with, if it was.
    doubt: u64,
    /// Whether the log is known to refuse producers.
    following: bool,
    running: Option<(Ticket, Job)>,
    retry_at: Option<Instant>,
    retry_after: Duration,
    proposed: Option<(LeaderEpoch, Update, Instant)>,
    /// Numbers its jobs, its fetches and its doubts.
    serial: u64,
}

/// What one input works with.
struct Step<'a> {
    now: Instant,
    log: &'a Log,
    effects: Vec<Effect>,
}

impl Machine {
    /// It starts with [`Input::Opened`]. `first_serial` is higher than any that an earlier machine
    /// of this process can have reached.
    pub fn new(timing: Timing, first_serial: u64, now: Instant) -> Machine {
        Machine {
            timing,
            assignment: None,
            duty: Duty::Wait(None),
            duty_since: now,
            role: Role::None,
            reign: None,
            begun: None,
            spent: None,
            doubt: 0,
            following: false,
            running: None,
            retry_at: None,
            retry_after: RETRY_AFTER,
            proposed: None,
            serial: first_serial,
        }
    }

    /// Takes an input. `log` is the replica's present one.
    pub fn handle(&mut self, now: Instant, log: &Log, input: Input) -> Vec<Effect> {
        let (mut step, ticked) =
            (Step { now, log, effects: Vec::new() }, matches!(input, Input::Tick));
        if self.take(&mut step, input) {
            self.choose_duty(&mut step);
            self.work(&mut step, ticked);
            self.propose(&mut step);
        }
        step.effects
    }

    /// The epoch in which it serves clients, and what their appends then wait on.
    pub fn leading(&self) -> Option<(LeaderEpoch, &Arc<Reign>)> {
        let Role::Leader(leader) = &self.role else { return None };
        Some((leader.epoch, self.reign.as_ref()?))
    }

    /// The epoch whose leader it follows.
    pub fn following(&self) -> Option<LeaderEpoch> {
        match (&self.role, self.duty) {
            (Role::Follower(_), Duty::Follow(epoch, _)) => Some(epoch),
            _ => None,
        }
    }

    /// Whether it leads by the metadata, and has given up waiting for the controller.
    pub fn is_stranded(&self) -> bool {
        matches!(self.role, Role::Leader(_)) && self.reign.is_none()
    }

    /// Whether it leads, and its high watermark is no lower than any earlier leader's was.
    pub fn knows_the_watermark(&self, log: &Log) -> bool {
        matches!(&self.role, Role::Leader(leader) if log.committed() >= leader.epoch_start)
    }

    /// Whether every in-sync follower has given up the records before `start`.
    pub fn followers_start_from(&self, start: Offset) -> bool {
        match (&self.role, &self.assignment) {
            (Role::Leader(leader), Some(assignment)) => leader.all_start_from(assignment, start),
            _ => false,
        }
    }

    /// Whether its fetches are throttled.
    pub fn is_filling(&self) -> bool {
        self.assignment.as_ref().is_some_and(|it| it.own().filling)
    }

    /// Whether time alone can change what it does.
    pub fn is_restless(&self) -> bool {
        let role = match (&self.role, &self.assignment) {
            (Role::Leader(leader), _) => leader.is_restless(),
            (Role::Follower(follower), _) => follower.is_resting(),
            (Role::None, assignment) => assignment.as_ref().is_some_and(Assignment::may_be_awaited),
        };
        role || self.retry_at.is_some() || self.proposed.is_some()
    }

    /// What a follower is owed for the fetch with this serial. Each offer is made once. Without
    /// `room`, records stay owed, and [`Offer::Blocked`] says so.
    pub fn offer(&mut self, log: &Log, to: NodeId, serial: u64, room: bool) -> Option<Offer> {
        let Role::Leader(leader) = &mut self.role else { return None };
        leader.offer(self.assignment.as_ref()?, log, to, serial, room)
    }

    /// Whether what was read for `answer` still comes from the log that made the offer. One that
    /// has followed another leader meanwhile may hold other records at the same offsets.
    pub fn stands_by(&self, answer: &Answer) -> bool {
        matches!(&self.role, Role::Leader(leader) if leader.epoch == answer.leader_epoch)
    }

    /// Returns whether anything can have changed.
    fn take(&mut self, step: &mut Step<'_>, input: Input) -> bool {
        match (input, &mut self.role) {
            (Input::Assigned(assignment), _) if assignment == self.assignment => return false,
            (Input::Assigned(assignment), role) => {
                if let (Role::Leader(leader), Some(assignment)) = (role, &assignment) {
                    leader.regroup(step, assignment);
                }
                self.assignment = assignment;
                step.effects.push(Effect::Wake);
            }
            (Input::Opened(assignment), _) => {
                self.take_up(step, Duty::Wait(None));
                (self.assignment, self.spent) = (assignment, self.begun);
                (self.following, self.running, self.proposed) = (false, None, None);
                self.serial += 1;
                self.doubt = self.serial;
            }
            (Input::Moved, _) => (self.running, self.retry_at) = (None, None),
            (Input::Done { ticket, succeeded }, _) => {
                match self.running.take_if(|(running, _)| *running == ticket) {
                    Some((_, job)) => self.finish(step, job, succeeded),
                    None => return false,
                }
            }
            (Input::Position(from, position), Role::Leader(leader)) => {
                let assignment = self.assignment.as_ref();
                return assignment.is_some_and(|it| leader.hear(step, it, from, position));
            }
            (Input::Answer(answer, records), Role::Follower(follower)) => {
                if let Some(job) = follower.hear(step, answer, records) {
                    self.run(step, job);
                }
            }
            (Input::Reconnected(source), Role::Follower(follower)) => follower.reconnect(source),
            (Input::Position(..) | Input::Answer(..) | Input::Reconnected(_), _) => return false,
            (Input::LogChanged | Input::Tick, _) => {}
        }
        true
    }

    fn choose_duty(&mut self, step: &mut Step<'_>) {
        let closed = matches!(step.log.check_open(), Err(LogError::Closed));
        let duty = match self.assignment.as_ref().filter(|_| !closed) {
            None => Duty::Wait(None),
            Some(assignment) => {
                let epoch = assignment.leader_epoch;
                if assignment.recorded_doubt == Some(self.doubt) && step.log.is_doubted() {
                    step.log.clear_doubt();
                }
                let unfit = step.log.is_doubted() || assignment.wiped;
                match assignment.source() {
                    _ if unfit => Duty::Wait(Some(epoch)),
                    _ if assignment.leads() && self.spent < Some(epoch) => Duty::Lead(epoch),
                    Some(source) if !assignment.leads() => Duty::Follow(epoch, source),
                    _ => Duty::Wait(Some(epoch)),
                }
            }
        };
        if duty != self.duty {
            self.take_up(step, duty);
        }
    }

    fn take_up(&mut self, step: &mut Step<'_>, duty: Duty) {
        if let Role::Follower(follower) = std::mem::replace(&mut self.role, Role::None) {
            step.effects.push(Effect::Leave(follower.source));
        }
        // From one epoch of its own to the next nothing is cut, so appends go on waiting.
        if !matches!(duty, Duty::Lead(_)) {
            self.reign.take().inspect(|reign| reign.end());
        }
        (self.duty, self.duty_since, self.retry_at) = (duty, step.now, None);
        step.effects.push(Effect::Wake);
    }

    fn work(&mut self, step: &mut Step<'_>, ticked: bool) {
        self.retry_at.take_if(|at| *at <= step.now);
        let Some(assignment) = &self.assignment else { return };
        let free =
            self.running.is_none() && self.retry_at.is_none() && step.log.check_open().is_ok();
        if let (Role::None, Duty::Follow(epoch, source)) = (&self.role, self.duty)
            && free
            && self.following
        {
            self.role = Role::Follower(Follower::new(epoch, source));
        }
        let job = match (&mut self.role, self.duty) {
            (Role::Leader(leader), _) => {
                leader.tend(step, assignment, ticked);
                return self.keep_reign(step);
            }
            _ if !free => None,
            (Role::Follower(follower), _) => follower.tend(step, assignment, &mut self.serial),
            (Role::None, Duty::Lead(epoch)) => Some(Job::Lead(epoch)),
            (Role::None, _) => (!self.following).then_some(Job::Follow),
        };
        if let Some(job) = job {
            self.run(step, job);
        }
    }

    /// Tells the appends that wait how things stand.
    fn keep_reign(&mut self, step: &mut Step<'_>) {
        let (Role::Leader(leader), Some(assignment)) = (&self.role, &self.assignment) else {
            return;
        };
        let changed = match leader.is_stranded(step.now, assignment) {
            true => self.reign.take().inspect(|reign| reign.end()).is_some(),
            false => {
                let short = assignment.in_sync().count() < assignment.min_in_sync;
                let begins = self.reign.is_none();
                self.reign.get_or_insert_default().update(step.log.committed(), short) || begins
            }
        };
        step.effects.extend(changed.then_some(Effect::Wake));
    }

    fn run(&mut self, step: &mut Step<'_>, job: Job) {
        self.serial += 1;
        if let Job::Lead(epoch) = job {
            (self.begun, self.following) = (self.begun.max(Some(epoch)), false);
        }
        self.running = Some((Ticket(self.serial), job.clone()));
        step.effects.push(Effect::Run(Ticket(self.serial), job));
    }

    fn finish(&mut self, step: &mut Step<'_>, job: Job, succeeded: bool) {
        if !succeeded {
            self.retry_at = Some(step.now + self.retry_after);
            return self.retry_after = RETRY_AFTER_MAX.min(self.retry_after * 2);
        }
        self.retry_after = RETRY_AFTER;
        match (job, &self.assignment) {
            (Job::Follow, _) => self.following = true,
            // It has moved the high watermark, which consumers of a follower wait for.
            (Job::Append { .. } | Job::Skip { .. }, _) => step.effects.push(Effect::Wake),
            (Job::Lead(epoch), Some(assignment)) if self.duty == Duty::Lead(epoch) => {
                self.role = Role::Leader(Leader::new(step, assignment, self.timing));
                step.effects.push(Effect::Wake);
            }
            _ => {}
        }
    }

    fn propose(&mut self, step: &mut Step<'_>) {
        let wanted = self.assignment.as_ref().and_then(|assignment| {
            Some((assignment.leader_epoch, self.wanted_update(step, assignment)?))
        });
        let Some((epoch, update)) = wanted else { return self.proposed = None };
        let is_under_way = |(made_in, made, at): &(LeaderEpoch, Update, Instant)| {
            (*made_in, made) == (epoch, &update) && step.now < *at + PROPOSE_AGAIN_AFTER
        };
        if !self.proposed.as_ref().is_some_and(is_under_way) {
            self.proposed = Some((epoch, update.clone(), step.now));
            step.effects.push(Effect::Propose(epoch, update));
        }
    }

    fn wanted_update(&self, step: &Step<'_>, assignment: &Assignment) -> Option<Update> {
        let log = step.log;
        let rebuilt = || assignment.ends_a_rebuild(log).then_some(Update::Rebuilt);
        match (&self.role, self.duty) {
            (Role::Leader(leader), _) => leader.pending_update().or_else(rebuilt),
            (Role::Follower(_), _) => rebuilt(),
            (_, Duty::Wait(Some(_))) if log.is_doubted() => Some(Update::Doubt(self.doubt)),
            (_, Duty::Wait(Some(_))) if assignment.wiped => Some(Update::Found),
            (_, Duty::Wait(Some(_))) if assignment.leads() => Some(Update::Reopened),
            (_, Duty::Wait(Some(_))) if assignment.leader.is_none() && self.following => {
                let standing = log.standing();
                let epoch = standing.last_epoch.or(log.epoch_at(standing.end));
                let tip = LogTip { epoch, end: standing.end };
                let waited_enough =
                    assignment.may_be_awaited() && step.now >= self.duty_since + DOUBT_PATIENCE;
                let is_news = assignment.report != Some(tip) || waited_enough;
                (is_news && self.running.is_none() && assignment.own().online)
                    .then_some(Update::Report { tip, waited_enough })
            }
            _ => None,
        }
    }
}
