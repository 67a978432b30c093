//! Following a leader.
//!
//! Invariant: at most one fetch is open, and any job ends it. So an answer is acted on only while
//! the log still ends where the leader was told that it does.

use std::time::{Duration, Instant};

use bytes::Bytes;
use larch_protocol::{LeaderEpoch, Offset};

use super::{Answer, Assignment, Effect, Job, Position, Source, Step, Verdict, divergence};

pub(super) struct Follower {
    epoch: LeaderEpoch,
    pub source: Source,
    /// The open fetch, as the leader last heard it.
    told: Option<Position>,
    resting_until: Option<Instant>,
    /// The leader's start, until a trim to it has been tried.
    trim_to: Offset,
}

impl Follower {
    pub fn new(epoch: LeaderEpoch, source: Source) -> Follower {
        Follower { epoch, source, told: None, resting_until: None, trim_to: Offset(0) }
    }

    pub fn is_resting(&self) -> bool {
        self.resting_until.is_some()
    }

    pub fn reconnect(&mut self, source: Source) {
        self.told.take_if(|_| source == self.source);
    }

    pub fn hear(&mut self, step: &mut Step<'_>, answer: Answer, records: Bytes) -> Option<Job> {
        let Answer { leader_epoch: epoch, serial, start, committed, verdict, rest_ms, .. } = answer;
        self.told.filter(|told| (told.leader_epoch, told.serial) == (epoch, serial))?;
        if verdict != Verdict::News {
            self.told = None;
            let rest = Duration::from_millis(rest_ms.into());
            self.resting_until = (rest_ms > 0).then(|| step.now + rest);
        }
        match verdict {
            Verdict::Restart => Some(Job::Restart(start)),
            Verdict::Diverged { epoch, end } => {
                Some(Job::Truncate(divergence::cut_point(step.log, epoch, end)))
            }
            Verdict::News | Verdict::Records | Verdict::Hole { .. } => {
                step.effects.extend(step.log.commit(committed).then_some(Effect::Wake));
                step.log.note_compacted_everywhere(answer.compacted_everywhere);
                self.trim_to = start;
                if let Verdict::Hole { start, end, epoch: written_in } = verdict {
                    let skip = Job::Skip { offsets: start..end, epoch: written_in, committed };
                    return (written_in <= epoch).then_some(skip);
                }
                let any = verdict == Verdict::Records && !records.is_empty();
                any.then_some(Job::Append { records, epoch, committed })
            }
        }
    }

    /// Trims or fetches. No job is running.
    pub fn tend(&mut self, step: &mut Step<'_>, of: &Assignment, serial: &mut u64) -> Option<Job> {
        let standing = step.log.standing();
        let trim_to = std::mem::take(&mut self.trim_to).min(standing.end);
        if trim_to > standing.start {
            self.told = None;
            return Some(Job::Trim(trim_to));
        }
        self.resting_until.take_if(|until| *until <= step.now);
        if self.is_resting() {
            return None;
        }
        *serial += u64::from(self.told.is_none());
        let position = Position {
            leader_epoch: self.epoch,
            serial: *serial,
            start: standing.start,
            stored_end: standing.stored_end,
            end: standing.end,
            last_epoch: standing.last_epoch,
            compacted_end: step.log.compacted_end(),
            has_room: !of.own().full,
            joining_at: (!of.own().is_trusted()).then_some(of.partition_epoch),
        };
        if self.told.replace(position) != Some(position) {
            step.effects.push(Effect::Tell(self.source, position));
        }
        None
    }
}
