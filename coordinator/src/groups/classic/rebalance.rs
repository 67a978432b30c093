//! A classic group's way from one generation to the next.

use std::time::Duration;

use bytes::Bytes;
use larch_protocol::wire::JoinGroupResponse;
use larch_protocol::wire::join_group_response::JoinGroupResponseMember;
use larch_protocol::{ErrorCode, message};

use crate::groups::Answer;
use crate::groups::record::{ClassicHead, Head, Id, Phase};
use crate::groups::turn::{Duty, Timer, Turn, millis};

/// Members may ask for no time at all, and a timer that is set for now would never let time pass.
const RETRY_MIN: Duration = Duration::from_secs(1);

impl Turn<'_> {
    /// Starts the timers of a group that has been loaded.
    pub(in crate::groups) fn resume_classic(&mut self) {
        let phase = self.group().phase();
        for id in self.classic_ids() {
            self.restart_duties(&id);
            if phase == Phase::Completing {
                self.demand(&id, Duty::Sync);
            }
        }
        if phase == Phase::Preparing {
            self.set_timer(Timer::Rebalance, self.rebalance_timeout());
        }
    }

    /// Starts a rebalance unless one is under way, and ends it if nobody is missing.
    pub(in crate::groups) fn rebalance(&mut self) {
        let head = self.classic_head();
        if head.phase != Phase::Preparing {
            for id in self.classic_ids() {
                self.excuse(&id, Duty::Sync);
                if self.live.syncing.contains_key(&id) {
                    self.refuse_waits(&id, ErrorCode::REBALANCE_IN_PROGRESS);
                    self.renew_session(&id);
                }
            }
            let (was_empty, timeout) = (head.phase == Phase::Empty, self.rebalance_timeout());
            self.put_head(Head::Classic(ClassicHead { phase: Phase::Preparing, ..head }));
            self.set_timer(Timer::Rebalance, timeout);
            if was_empty && !self.all.settings.initial_rebalance_delay.is_zero() {
                self.live.gathering_until = Some(self.now.instant + timeout);
                self.gather_more();
            }
        }
        self.complete_join_if_all_are_back();
    }

    /// Waits the initial delay from now, if the group is still in it (KIP-134).
    pub(super) fn gather_more(&mut self) {
        if let Some(until) = self.live.gathering_until {
            let left = until.saturating_duration_since(self.now.instant);
            self.set_timer(Timer::Rebalance, left.min(self.all.settings.initial_rebalance_delay));
        }
    }

    pub(in crate::groups) fn complete_join_if_all_are_back(&mut self) {
        let (group, live) = (self.group(), &self.live);
        let all_are_back = live.joining.len() == group.classics.len()
            && live.pending.is_empty()
            && live.gathering_until.is_none();
        if group.phase() == Phase::Preparing && (all_are_back || group.is_empty()) {
            self.next_generation();
        }
    }

    /// Goes on without those that have not joined. Static ones stay until their sessions end.
    pub(in crate::groups) fn stop_waiting_for_joins(&mut self) {
        for id in self.classic_ids() {
            let is_static = self.group().classics[&id].identity.instance.is_some();
            if !is_static && !self.live.joining.contains_key(&id) {
                self.drop_member(&id, ErrorCode::UNKNOWN_MEMBER_ID);
            }
        }
        match self.live.joining.is_empty() && !self.group().is_empty() {
            // Nobody is there to lead.
            true => self.set_timer(Timer::Rebalance, self.rebalance_timeout().max(RETRY_MIN)),
            false => self.next_generation(),
        }
    }

    fn next_generation(&mut self) {
        self.cancel_timer(Timer::Rebalance);
        self.live.gathering_until = None;
        let (mut head, joining) = (self.classic_head(), std::mem::take(&mut self.live.joining));
        head.generation = head.generation.saturating_add(1);
        head.protocol = self.choose_protocol();
        head.leader = head.leader.filter(|it| joining.contains_key(it));
        head.leader = head.leader.or_else(|| joining.keys().next().cloned());
        head.phase = Phase::Completing;
        if self.group().is_empty() {
            (head.phase, head.emptied_ms) = (Phase::Empty, self.now.wall_ms);
        }
        self.put_head(Head::Classic(head));
        for (id, waiter) in joining {
            self.answer(waiter, Answer::Join(self.joined(&id)));
            self.renew_session(&id);
            self.demand(&id, Duty::Sync);
        }
    }

    /// What a member is told of the present generation.
    pub(super) fn joined(&self, id: &Id) -> JoinGroupResponse {
        let ClassicHead { generation, protocol_type, protocol, leader, .. } = self.classic_head();
        let (protocol, leader) = (protocol.unwrap_or_default(), leader.unwrap_or_default());
        let shown = (leader == *id).then(|| &self.group().classics).into_iter().flatten();
        let members = shown.map(|(id, member)| {
            message!(JoinGroupResponseMember {
                member_id: (**id).into(),
                group_instance_id: member.identity.instance.as_deref().map(Into::into),
                metadata: Bytes::copy_from_slice(member.offer.metadata(&protocol).unwrap_or(&[])),
            })
        });
        message!(JoinGroupResponse {
            generation_id: generation,
            protocol_type: Some(protocol_type.into()),
            members: members.collect(),
            protocol_name: Some(protocol.into()),
            leader: (*leader).into(),
            member_id: (**id).into(),
        })
    }

    /// Of the protocols that all offer, the one that most like best.
    pub(in crate::groups) fn choose_protocol(&self) -> Option<String> {
        let offered = self.group().offers().next()?.protocols.iter();
        let shared = offered.filter(|(name, _)| self.all_offer(name));
        let mut votes: Vec<_> = shared.map(|(name, _)| (name, 0)).collect();
        for offer in self.group().offers() {
            let mut liked = offer.protocols.iter();
            let best = liked.find_map(|(name, _)| votes.iter().position(|it| it.0 == name))?;
            votes[best].1 += 1;
        }
        votes.into_iter().rev().max_by_key(|&(_, count)| count).map(|(name, _)| name.clone())
    }

    pub(super) fn all_offer(&self, protocol: &str) -> bool {
        self.group().offers().all(|offer| offer.metadata(protocol).is_some())
    }

    fn rebalance_timeout(&self) -> Duration {
        let each = self.group().classics.values().map(|it| it.identity.rebalance_timeout_ms);
        millis(each.max().unwrap_or(0))
    }

    fn classic_ids(&self) -> Vec<Id> {
        self.group().classics.keys().cloned().collect()
    }
}
