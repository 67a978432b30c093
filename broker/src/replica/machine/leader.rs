//! Leading: the high watermark, the in-sync set, and what each follower is owed.
//!
//! Invariants:
//! - The watermark waits for every replica that the controller may hold to be in sync: those that
//!   it has recorded, and those that have been proposed, until a later partition epoch tells.
//! - It moves only while the recorded members that are not doubted make the minimum.
//! - A follower's word counts only while its log is known to be a prefix of this one.

use std::collections::BTreeMap;
use std::time::Instant;

use larch_controller::{Sender, Update};
use larch_protocol::{LeaderEpoch, NodeId, Offset};
use larch_storage::log::{Log, Standing};

use super::assignment::Peer;
use super::progress::{Fetch, Progress};
use super::{Answer, Assignment, Effect, Position, Step, Timing, Verdict, divergence};

/// What a follower is owed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offer {
    /// This answer, which has no records.
    Answer(Answer),
    /// This answer, with the batches from an offset on.
    Records {
        /// The answer.
        answer: Answer,
        /// The end of the follower's log.
        from: Offset,
        /// Whether the follower is a new replica that is being filled.
        throttled: bool,
    },
    /// Records, once there is room for them.
    Blocked,
}

pub(super) struct Leader {
    pub epoch: LeaderEpoch,
    /// Every record that an earlier leader committed lies before this.
    pub epoch_start: Offset,
    timing: Timing,
    followers: BTreeMap<NodeId, Progress>,
    pending: Option<Pending>,
}

/// A change to the in-sync set whose outcome is not known.
struct Pending {
    seen: u32,
    lagging: Vec<NodeId>,
    caught_up: Vec<Sender>,
    since: Instant,
}

impl Leader {
    /// The epoch has just been begun on the log.
    pub fn new(step: &mut Step<'_>, of: &Assignment, timing: Timing) -> Leader {
        let (epoch, epoch_start) = (of.leader_epoch, step.log.standing().end);
        let mut leader =
            Leader { epoch, epoch_start, timing, followers: BTreeMap::new(), pending: None };
        leader.regroup(step, of);
        leader
    }

    /// Takes in a new assignment. What a broker's earlier process said is forgotten.
    pub fn regroup(&mut self, step: &mut Step<'_>, of: &Assignment) {
        self.pending.take_if(|pending| pending.seen != of.partition_epoch);
        self.followers
            .retain(|&node, known| of.other(node).is_some_and(|it| it.broker == known.broker));
        for &Peer { broker, .. } in of.others() {
            self.followers.entry(broker.node).or_insert_with(|| Progress::new(broker));
            // Its position may have come before this broker's metadata could place it.
            step.effects.push(Effect::Feed(broker.node));
        }
    }

    /// Returns whether the position is news.
    pub fn hear(
        &mut self,
        step: &mut Step<'_>,
        of: &Assignment,
        from: Sender,
        at: Position,
    ) -> bool {
        let member = self.counts_as_member(of, from.node);
        let follower = self.followers.get_mut(&from.node).filter(|it| it.broker == from);
        let Some(follower) = follower.filter(|_| at.leader_epoch == self.epoch) else {
            return false;
        };
        let start_before = follower.position().map(|it| it.start);
        if !follower.take(at) {
            return false;
        }
        match divergence::judge(step.log, self.epoch, &at, member) {
            None => follower.stored_end = follower.stored_end.max(Some(at.stored_end.min(at.end))),
            Some(_) if member => {}
            Some(_) => follower.stored_end = None,
        }
        step.effects.push(Effect::Feed(from.node));
        step.effects.extend((start_before != Some(at.start)).then_some(Effect::Wake));
        true
    }

    pub fn offer(
        &mut self,
        of: &Assignment,
        log: &Log,
        to: NodeId,
        serial: u64,
        room: bool,
    ) -> Option<Offer> {
        let (member, throttled) = (self.counts_as_member(of, to), of.other(to)?.filling);
        let follower = self.followers.get_mut(&to)?;
        let at = follower.open_fetch().filter(|it| it.serial == serial)?;
        let own @ Standing { start, committed, .. } = log.standing();
        let compacted_everywhere = log.compacted_everywhere();
        let news = Some((start, committed, compacted_everywhere));
        let answer = |verdict| Answer {
            compacted_everywhere,
            leader_epoch: self.epoch,
            serial,
            start,
            committed,
            verdict,
            rest_ms: 0,
        };
        if let Some(verdict) = divergence::judge(log, self.epoch, &at, member) {
            follower.fetch = Fetch::Refused(at);
            follower.stored_end = follower.stored_end.filter(|_| member);
            return Some(Offer::Answer(answer(verdict)));
        }
        if at.has_room && at.end < own.end {
            if !room {
                return Some(Offer::Blocked);
            }
            (follower.fetch, follower.told) = (Fetch::Served(at), news);
            return Some(Offer::Records {
                answer: answer(Verdict::Records),
                from: at.end,
                throttled,
            });
        }
        let is_news = std::mem::replace(&mut follower.told, news) != news;
        is_news.then(|| Offer::Answer(answer(Verdict::News)))
    }

    /// Moves the watermark, and changes the in-sync set if it should be. Lag counts only on a
    /// tick, which a leader does not get while its own disk is what followers wait for.
    pub fn tend(&mut self, step: &mut Step<'_>, of: &Assignment, ticked: bool) {
        let (now, own) = (step.now, step.log.standing());
        for peer in of.others() {
            let may_join = self.may_join(of, peer, own.end);
            if let Some(follower) = self.followers.get_mut(&peer.broker.node) {
                follower.pace(now, own.end, peer.in_sync, may_join, self.timing.lag_max);
            }
        }
        if of.in_sync().filter(|peer| peer.is_trusted()).count() >= of.min_in_sync {
            let awaited = self.peers(of).filter(|(peer, follower)| {
                peer.in_sync || self.is_proposed(peer.broker.node) || follower.is_closing_in()
            });
            let stored = awaited.map(|(_, follower)| follower.stored_end.unwrap_or_default());
            step.log.commit(stored.fold(own.stored_end, Offset::min));
        }

        let committed = step.log.committed();
        if self.pending.is_none() {
            let (mut lagging, mut caught_up) = (Vec::new(), Vec::new());
            for (peer, follower) in self.peers(of) {
                let overdue = follower.is_overdue(now, self.timing.lag_max);
                if peer.in_sync && (overdue && ticked || follower.is_stuck(peer, own.end)) {
                    lagging.push(peer.broker.node);
                } else if !overdue
                    && self.may_join(of, peer, own.end)
                    && follower.stored_end >= Some(committed.max(self.epoch_start))
                {
                    caught_up.push(peer.broker);
                }
            }
            self.pending = (!lagging.is_empty() || !caught_up.is_empty()).then_some(Pending {
                seen: of.partition_epoch,
                lagging,
                caught_up,
                since: now,
            });
        }
        if !of.has_former_copy {
            let compacted = self.followers.values().map(Progress::compacted_end);
            let everywhere = compacted.fold(step.log.compacted_end(), Offset::min);
            step.log.note_compacted_everywhere(everywhere);
        }
        let news = Some((own.start, committed, step.log.compacted_everywhere()));
        for (&node, follower) in &self.followers {
            let is_owed = |at: Position| (at.has_room && at.end < own.end) || follower.told != news;
            step.effects
                .extend(follower.open_fetch().is_some_and(is_owed).then_some(Effect::Feed(node)));
        }
    }

    pub fn pending_update(&self) -> Option<Update> {
        self.pending.as_ref().map(|Pending { seen, lagging, caught_up, .. }| Update::InSync {
            seen: *seen,
            lagging: lagging.clone(),
            caught_up: caught_up.clone(),
        })
    }

    /// Whether the watermark is stuck on a follower, and the controller has long been silent. The
    /// others may well have another leader by now.
    pub fn is_stranded(&self, now: Instant, of: &Assignment) -> bool {
        let Timing { lag_max, session_timeout } = self.timing;
        self.pending.as_ref().is_some_and(|pending| now >= pending.since + session_timeout)
            && self.peers(of).any(|(peer, follower)| {
                (peer.in_sync || self.is_proposed(peer.broker.node))
                    && follower.is_overdue(now, lag_max + session_timeout)
            })
    }

    pub fn is_restless(&self) -> bool {
        self.followers.values().any(Progress::is_timed)
    }

    pub fn all_start_from(&self, of: &Assignment, start: Offset) -> bool {
        let mut in_sync = self.peers(of).filter(|(peer, _)| peer.in_sync);
        in_sync.all(|(_, follower)| follower.position().is_some_and(|at| at.start >= start))
    }

    fn peers<'a>(&'a self, of: &'a Assignment) -> impl Iterator<Item = (&'a Peer, &'a Progress)> {
        of.others().iter().filter_map(|peer| Some((peer, self.followers.get(&peer.broker.node)?)))
    }

    fn is_proposed(&self, node: NodeId) -> bool {
        self.pending.iter().flat_map(|pending| &pending.caught_up).any(|it| it.node == node)
    }

    fn counts_as_member(&self, of: &Assignment, node: NodeId) -> bool {
        self.is_proposed(node) || of.other(node).is_some_and(|peer| peer.in_sync || peer.eligible)
    }

    /// Whether only its offsets keep a follower from being trusted.
    fn may_join(&self, of: &Assignment, peer: &Peer, end: Offset) -> bool {
        self.followers.get(&peer.broker.node).is_some_and(|follower| {
            let asks = follower.position().and_then(|at| at.joining_at) >= Some(of.partition_epoch);
            asks && peer.online && !peer.is_trusted() && !follower.is_stuck(peer, end)
        })
    }
}
