//! Classic members in a consumer group, and a group's change from one protocol to the other.
//!
//! A guest's JoinGroup stands for a heartbeat that says what it owns, its SyncGroup fetches what it
//! may use, and its Heartbeat tells it when to do both again. Its generation is its member epoch.
//!
//! Invariant: a consumer group that has members has one that is not a guest.

use std::collections::BTreeMap;

use larch_protocol::wire::JoinGroupResponse;
use larch_protocol::{ErrorCode, message};

use super::{Objection, object};
use crate::groups::classic::Applicant;
use crate::groups::payload::{self, CONSUMER};
use crate::groups::record::*;
use crate::groups::turn::{Duty, Timer, Turn};
use crate::require;

impl Turn<'_> {
    /// A classic group's members as they would be in a consumer group.
    pub(super) fn classics_as_guests(&self) -> Result<BTreeMap<Id, Consumer>, Objection> {
        let (group, catalog) = (self.group(), &self.all.catalog);
        let is_consumer = group.classic_head().is_some_and(|head| head.protocol_type == CONSUMER);
        let convert = |(id, member): (&Id, &ClassicMember)| {
            let subscription = member.offer.subscription().filter(|_| is_consumer)?;
            let (target, epoch) = (payload::assigned(&member.assignment, catalog)?, group.epoch());
            // A cooperative member owns what it last said it owns, until it has joined again.
            let owned = payload::owned(&subscription, catalog);
            let guest = Consumer {
                revoking: owned.difference(&target).map(|&partition| (partition, epoch)).collect(),
                identity: member.identity.clone(),
                offer: Some(member.offer.clone()),
                rack: subscription.rack_id.as_deref().map(str::to_owned),
                topics: subscription.topics.iter().map(ToString::to_string).collect(),
                epoch,
                previous_epoch: epoch,
                assigned: target.iter().map(|&partition| (partition, epoch)).collect(),
                target,
                ..Consumer::default()
            };
            Some((id.clone(), guest))
        };
        let why = "the group has classic members that are not consumers, or whose assignor \
                   keeps data of its own";
        let guests: Option<_> = group.classics.iter().map(convert).collect();
        guests.ok_or_else(|| object(ErrorCode::GROUP_ID_NOT_FOUND, why))
    }

    /// Makes it a consumer group, if it is not one, with these in place of its members.
    pub(super) fn become_consumer_group(&mut self, guests: BTreeMap<Id, Consumer>) {
        if self.group().consumer_head().is_some() {
            return;
        }
        self.cancel_timer(Timer::Rebalance);
        self.live.gathering_until = None;
        for (id, guest) in guests {
            self.refuse_waits(&id, ErrorCode::REBALANCE_IN_PROGRESS);
            self.put_member(&id, Member::Consumer(guest));
            self.restart_duties(&id);
        }
        self.next_epoch();
    }

    /// Its members then join again, and one of them assigns.
    pub(in crate::groups) fn become_classic_if_only_guests_remain(&mut self) {
        let (group, catalog) = (self.group(), &self.all.catalog);
        if group.is_empty() || group.offers().count() < group.member_count() {
            return;
        }
        let convert = |(id, guest): (&Id, &Consumer)| {
            let (identity, offer) = (guest.identity.clone(), guest.offer.clone()?);
            let owned: Partitions = guest.owned().copied().collect();
            let assignment = offer.encode_assignment(&owned, catalog);
            Some((id.clone(), ClassicMember { identity, offer, assignment }))
        };
        let members: Vec<_> = group.consumers.iter().filter_map(convert).collect();
        // The newest that any of them knows, so that it can still commit before it joins again.
        let generation = group.consumers.values().map(|guest| guest.epoch).max().unwrap_or(0);
        for (id, member) in members {
            self.put_member(&id, Member::Classic(member));
        }
        self.live.matches = None;
        self.put_head(Head::Classic(ClassicHead {
            generation,
            phase: Phase::Preparing,
            protocol_type: CONSUMER.into(),
            protocol: self.choose_protocol(),
            ..ClassicHead::default()
        }));
        self.resume_classic();
    }

    pub(in crate::groups) fn join_as_guest(
        &mut self,
        id: &Id,
        old: Option<Id>,
        Applicant { identity, offer, .. }: Applicant,
    ) -> Result<JoinGroupResponse, ErrorCode> {
        let subscription = offer.subscription().ok_or(ErrorCode::INCONSISTENT_GROUP_PROTOCOL)?;
        let owned = payload::owned(&subscription, &self.all.catalog);
        let protocol_name = Some(offer.first().0.into());
        let before = old.as_ref().and_then(|old| self.group().consumers.get(old));
        let guest = Consumer {
            identity,
            offer: Some(offer),
            rack: subscription.rack_id.as_deref().map(str::to_owned),
            topics: subscription.topics.iter().map(ToString::to_string).collect(),
            pattern: None,
            assignor: None,
            ..before.cloned().unwrap_or_default()
        };
        self.seat(id, old, guest, Some(&owned));
        self.excuse(id, Duty::Join);
        self.excuse(id, Duty::Sync);
        self.demand(id, Duty::Sync);
        let generation_id = self.group().consumers[id].epoch;
        // It may have taken the instance of the last member that was not a guest.
        self.become_classic_if_only_guests_remain();
        Ok(message!(JoinGroupResponse {
            generation_id,
            protocol_type: Some(CONSUMER.into()),
            protocol_name,
            member_id: (**id).into(),
        }))
    }

    /// A guest's assignment.
    pub(in crate::groups) fn sync_guest(&mut self, id: &Id) -> Result<Vec<u8>, ErrorCode> {
        self.excuse(id, Duty::Sync);
        self.renew_session(id);
        let (group, catalog) = (self.group(), &self.all.catalog);
        let guest = &group.consumers[id];
        let encode = |offer: &Offer| offer.encode_assignment(guest.assigned.keys(), catalog);
        let assignment = guest.offer.as_ref().map(encode).unwrap_or_default();
        // One that has partitions to give up must hear which, though it is behind.
        let is_behind = guest.revoking.is_empty()
            && group.consumer_head().is_some_and(|head| guest.epoch < head.assignment_epoch);
        if is_behind {
            self.demand(id, Duty::Join);
        }
        require(!is_behind, ErrorCode::REBALANCE_IN_PROGRESS).map(|()| assignment)
    }

    /// Returns whether a guest must join again, and gives it its rebalance timeout to do so.
    pub(in crate::groups) fn call_guest_if_behind(&mut self, id: &Id) -> bool {
        self.follow_topics();
        let group = self.group();
        let guest = &group.consumers[id];
        let mut missing = guest.target.iter().filter(|it| !guest.assigned.contains_key(it));
        let is_behind = guest.epoch < group.epoch()
            || !guest.revoking.is_empty()
            || (guest.awaits_partitions() && missing.all(|it| !group.is_owned(it)));
        if is_behind {
            self.demand(id, Duty::Join);
        }
        is_behind
    }
}
