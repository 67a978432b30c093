//! The classic protocol: all members join, one of them assigns, and all fetch their share.
//!
//! Invariant: a JoinGroup waits only while the group is preparing, and a SyncGroup only while it
//! is completing. Unlike Kafka we record every step, so a new coordinator goes on in mid-rebalance
//! and never gives a generation out twice.

mod join;
mod rebalance;

use std::collections::BTreeMap;

use bytes::Bytes;
use larch_protocol::wire::{
    HeartbeatRequest, HeartbeatResponse, StrBytes, SyncGroupRequest, SyncGroupResponse,
};
use larch_protocol::{ErrorCode, message};

pub(super) use join::Applicant;

use super::record::{ClassicHead, ClassicMember, Head, Id, Member, Phase};
use super::refusal::{Refusable, join_refusal, sync_refusal};
use super::turn::{Duty, Turn, check_name};
use super::{Answer, Caller, Groups, Waiter};
use crate::{Now, require};

impl Groups {
    /// Takes a SyncGroup, which is answered once the leader has sent its own.
    pub fn sync(&mut self, now: Now, _: &Caller, request: &SyncGroupRequest, waiter: Waiter) {
        self.turn(now, &request.group_id, |turn| {
            if let Some(outcome) = turn.sync(request, waiter).transpose() {
                turn.answer(waiter, Answer::Sync(outcome.unwrap_or_else(sync_refusal)));
            }
        });
    }

    /// Answers a Heartbeat.
    pub fn heartbeat(
        &mut self,
        now: Now,
        _: &Caller,
        request: &HeartbeatRequest,
    ) -> HeartbeatResponse {
        let outcome = self.turn(now, &request.group_id, |turn| {
            let instance = request.group_instance_id.as_deref();
            let id = turn.identify_classic(&request.member_id, instance, request.generation_id)?;
            turn.renew_session(&id);
            let must_join = match turn.group().consumer_head() {
                Some(_) => turn.call_guest_if_behind(&id),
                None => turn.group().phase() == Phase::Preparing,
            };
            require(!must_join, ErrorCode::REBALANCE_IN_PROGRESS)
        });
        request.refusal(outcome.err().unwrap_or(ErrorCode::NONE))
    }
}

impl Turn<'_> {
    /// The member that a classic request speaks for, in either kind of group.
    fn identify_classic(
        &self,
        member: &str,
        instance: Option<&str>,
        generation: i32,
    ) -> Result<Id, ErrorCode> {
        check_name(&self.id)?;
        let (id, group) = (self.identify(member, instance)?, self.group());
        require(group.offer(&id).is_some(), ErrorCode::UNKNOWN_MEMBER_ID)?;
        let current = group.consumers.get(&id).map_or(group.epoch(), |guest| guest.epoch);
        require(generation == current, ErrorCode::ILLEGAL_GENERATION).map(|()| id)
    }

    /// `None` if it has been left to wait.
    fn sync(
        &mut self,
        request: &SyncGroupRequest,
        waiter: Waiter,
    ) -> Result<Option<SyncGroupResponse>, ErrorCode> {
        let instance = request.group_instance_id.as_deref();
        let id = self.identify_classic(&request.member_id, instance, request.generation_id)?;
        let (kind, protocol) = self.protocol_of(&id);
        let agrees = |said: &Option<StrBytes>, is| said.as_deref().is_none_or(|said| said == is);
        let is_consistent =
            agrees(&request.protocol_type, kind) && agrees(&request.protocol_name, protocol);
        require(is_consistent, ErrorCode::INCONSISTENT_GROUP_PROTOCOL)?;

        if self.group().consumer_head().is_some() {
            let assignment = self.sync_guest(&id)?;
            return Ok(Some(self.synced(&id, assignment.into())));
        }
        let head = self.classic_head();
        if head.phase == Phase::Stable {
            self.excuse(&id, Duty::Sync);
            return Ok(Some(self.share_of(&id)));
        }
        require(head.phase == Phase::Completing, ErrorCode::REBALANCE_IN_PROGRESS)?;
        let leads = head.leader.as_ref() == Some(&id);
        if leads {
            self.store_assignments(request)?;
            self.put_head(Head::Classic(ClassicHead { phase: Phase::Stable, ..head }));
        }
        self.refuse_waits(&id, ErrorCode::REBALANCE_IN_PROGRESS);
        self.excuse(&id, Duty::Sync);
        self.live.syncing.insert(id, waiter);
        if leads {
            for (id, waiter) in std::mem::take(&mut self.live.syncing) {
                let share = self.share_of(&id);
                self.answer(waiter, Answer::Sync(share));
            }
        }
        Ok(None)
    }

    fn store_assignments(&mut self, request: &SyncGroupRequest) -> Result<(), ErrorCode> {
        let given = request.assignments.iter().map(|it| (&*it.member_id, &it.assignment[..]));
        let given: BTreeMap<_, _> = given.collect();
        let (mut members, mut growth) = (Vec::new(), 0);
        for (id, member) in &self.group().classics {
            let assignment = given.get(&**id).copied().unwrap_or_default().to_vec();
            growth += assignment.len() as isize - member.assignment.len() as isize;
            members.push((id.clone(), ClassicMember { assignment, ..member.clone() }));
        }
        require(self.has_room(growth.max(0) as usize), ErrorCode::GROUP_MAX_SIZE_REACHED)?;
        members.into_iter().for_each(|(id, member)| self.put_member(&id, Member::Classic(member)));
        Ok(())
    }

    fn share_of(&mut self, id: &Id) -> SyncGroupResponse {
        self.renew_session(id);
        self.synced(id, Bytes::copy_from_slice(&self.group().classics[id].assignment))
    }

    fn synced(&self, id: &Id, assignment: Bytes) -> SyncGroupResponse {
        let (kind, protocol) = self.protocol_of(id);
        let (protocol_type, protocol_name) = (Some(kind.into()), Some(protocol.into()));
        message!(SyncGroupResponse { protocol_type, protocol_name, assignment })
    }

    /// The protocol type and the protocol that a classic member is told.
    fn protocol_of(&self, id: &Id) -> (&str, &str) {
        match self.group().classic_head() {
            Some(head) => (&head.protocol_type, head.protocol.as_deref().unwrap_or_default()),
            None => {
                (super::payload::CONSUMER, self.group().offer(id).map_or("", |it| it.first().0))
            }
        }
    }

    /// Its head, or that of an empty group which goes on from whatever it was.
    pub(super) fn classic_head(&self) -> ClassicHead {
        let fresh = || ClassicHead { generation: self.group().epoch(), ..ClassicHead::default() };
        self.group().classic_head().cloned().unwrap_or_else(fresh)
    }

    /// Ends a member's JoinGroup or SyncGroup, if one waits.
    pub(super) fn refuse_waits(&mut self, id: &Id, code: ErrorCode) {
        if let Some(waiter) = self.live.joining.remove(id) {
            self.answer(waiter, Answer::Join(join_refusal(id, code)));
        }
        if let Some(waiter) = self.live.syncing.remove(id) {
            self.answer(waiter, Answer::Sync(sync_refusal(code)));
        }
    }
}
