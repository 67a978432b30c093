//! One step of one group, and what both protocols need in it.
//!
//! Invariant: a request is checked in full before its turn writes anything, so one that is refused
//! changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use larch_protocol::ErrorCode;

use super::consumer::Matches;
use super::record::{Change, Head, Id, Member, Record, weight};
use super::store::Group;
use super::{Answer, Groups, ID_BYTES_MAX, PENDING_MEMBERS_MAX, Waiter};
use crate::{Now, require};

pub(super) struct Turn<'a> {
    pub all: &'a mut Groups,
    pub id: Id,
    pub now: Now,
    pub live: Live,
    records: Vec<Record>,
}

/// What a group has beside its records.
#[derive(Default)]
pub(super) struct Live {
    /// Ids that were given out with MEMBER_ID_REQUIRED.
    pub pending: BTreeSet<Id>,
    pub joining: BTreeMap<Id, Waiter>,
    pub syncing: BTreeMap<Id, Waiter>,
    /// While a group that was empty waits for more members, the latest that it may go on.
    pub gathering_until: Option<Instant>,
    pub matches: Option<Matches>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// A classic group stops waiting for its members to join.
    Rebalance,
    /// An id that nobody has joined with is forgotten.
    Pending(Id),
    /// A member that has not done this by then is removed.
    Duty(Id, Duty),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Duty {
    Heartbeat,
    Join,
    Sync,
    Revoke,
}

impl Groups {
    pub(super) fn turn<T>(&mut self, now: Now, id: &str, step: impl FnOnce(&mut Turn) -> T) -> T {
        let (id, live) = self.live.remove_entry(id).unwrap_or_else(|| (id.into(), Live::default()));
        self.pending_members -= live.pending.len();
        let mut turn = Turn { all: self, id, now, live, records: Vec::new() };
        let outcome = step(&mut turn);

        let Turn { id, live, records, .. } = turn;
        self.pending_members += live.pending.len();
        if !live.pending.is_empty() || !self.store.group(&id).is_empty() {
            self.live.insert(id, live);
        }
        if !records.is_empty() {
            self.output.changes.push(records);
        }
        outcome
    }
}

/// Whether a group may have this name. Only one that just keeps offsets may have an empty one.
pub(super) fn check_name(group: &str) -> Result<(), ErrorCode> {
    require((1..=ID_BYTES_MAX).contains(&group.len()), ErrorCode::INVALID_GROUP_ID)
}

impl Turn<'_> {
    pub fn group(&self) -> &Group {
        self.all.store.group(&self.id)
    }

    pub fn write(&mut self, change: Change) {
        let record = Record { group: self.id.clone(), change };
        self.all.store.apply(record.clone());
        self.records.push(record);
    }

    /// Writes a head, unless it is the one that is there.
    pub fn put_head(&mut self, head: Head) {
        if self.group().head.as_ref() != Some(&head) {
            self.write(Change::Head(Some(head)));
        }
    }

    /// Writes a member, unless it is the one that is there.
    pub fn put_member(&mut self, id: &Id, member: Member) {
        let is_there = match &member {
            Member::Classic(it) => self.group().classics.get(id) == Some(it),
            Member::Consumer(it) => self.group().consumers.get(id) == Some(it),
        };
        if !is_there {
            self.write(Change::Member(id.clone(), Some(member)));
        }
    }

    /// Takes a member out, and gives `code` to what it waits for. The rest have yet to react.
    pub fn drop_member(&mut self, id: &Id, code: ErrorCode) {
        self.refuse_waits(id, code);
        self.cancel_duties(id);
        self.write(Change::Member(id.clone(), None));
    }

    /// The member that a request speaks for, if that is still its id.
    pub fn identify(&self, member: &str, instance: Option<&str>) -> Result<Id, ErrorCode> {
        if let Some(instance) = instance {
            let holder = self.group().instance(instance).ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
            require(**holder == *member, ErrorCode::FENCED_INSTANCE_ID)?;
        }
        self.group().member(member).map(|(id, _)| id.clone()).ok_or(ErrorCode::UNKNOWN_MEMBER_ID)
    }

    /// Whether the store can take this group, and `bytes` more.
    pub fn has_room(&self, bytes: usize) -> bool {
        let (store, settings) = (&self.all.store, &self.all.settings);
        (self.group().exists() || store.group_count() < settings.groups_max)
            && (bytes == 0 || store.bytes() + bytes <= settings.state_bytes_max)
    }

    /// Checks that there is room for `member` in place of the one called `old`, if there is one.
    pub fn check_room(&self, old: &str, member: &impl serde::Serialize) -> Result<(), ErrorCode> {
        let (group, pending) = (self.group(), &self.live.pending);
        let held = group.classics.get(old).map(weight).or(group.consumers.get(old).map(weight));
        let has_seat = held.is_some()
            || pending.contains(old)
            || group.member_count() + pending.len() < self.all.settings.members_max;
        let growth = weight(member).saturating_sub(held.unwrap_or(0));
        require(has_seat && self.has_room(growth), ErrorCode::GROUP_MAX_SIZE_REACHED)
    }

    pub fn new_member_id(&mut self, prefix: &str) -> Id {
        format!("{prefix:.128}-{:032x}", self.all.random.u128(..)).into()
    }

    /// Keeps a seat for a member that must come back with its id (KIP-394).
    pub fn expect_member(&mut self, id: &Id, within_ms: u32) -> Result<(), ErrorCode> {
        let pending = self.all.pending_members + self.live.pending.len();
        require(pending < PENDING_MEMBERS_MAX, ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)?;
        self.live.pending.insert(id.clone());
        self.set_timer(Timer::Pending(id.clone()), millis(within_ms));
        Ok(())
    }

    /// Returns whether it was expected.
    pub fn stop_expecting(&mut self, id: &str) -> bool {
        self.live.pending.take(id).map(|id| self.cancel_timer(Timer::Pending(id))).is_some()
    }

    pub fn answer(&mut self, waiter: Waiter, answer: Answer) {
        self.all.output.answers.push((waiter, answer));
    }

    pub fn set_timer(&mut self, timer: Timer, after: Duration) {
        self.all.timers.set((self.id.clone(), timer), self.now.instant + after);
    }

    pub fn cancel_timer(&mut self, timer: Timer) {
        self.all.timers.cancel((self.id.clone(), timer));
    }

    pub fn renew_session(&mut self, id: &Id) {
        let asked = self.group().offer(id).map(|offer| millis(offer.session_timeout_ms));
        let timeout = asked.unwrap_or(self.all.settings.session_timeout);
        self.set_timer(Timer::Duty(id.clone(), Duty::Heartbeat), timeout);
    }

    /// Gives a member its rebalance timeout to do something, unless that is running already.
    pub fn demand(&mut self, id: &Id, duty: Duty) {
        let timer = Timer::Duty(id.clone(), duty);
        if let Some((_, identity)) = self.group().member(id)
            && !self.all.timers.is_set(&(self.id.clone(), timer.clone()))
        {
            self.set_timer(timer, millis(identity.rebalance_timeout_ms));
        }
    }

    pub fn excuse(&mut self, id: &Id, duty: Duty) {
        self.cancel_timer(Timer::Duty(id.clone(), duty));
    }

    /// Starts a member's timers afresh: only its session runs.
    pub fn restart_duties(&mut self, id: &Id) {
        self.cancel_duties(id);
        self.renew_session(id);
    }

    fn cancel_duties(&mut self, id: &Id) {
        for duty in [Duty::Heartbeat, Duty::Join, Duty::Sync, Duty::Revoke] {
            self.excuse(id, duty);
        }
    }

    pub fn ring(&mut self, timer: Timer) {
        match timer {
            Timer::Rebalance => self.stop_waiting_for_joins(),
            Timer::Pending(id) => {
                self.stop_expecting(&id);
                self.complete_join_if_all_are_back();
            }
            // It can send nothing while its connection waits for an answer.
            Timer::Duty(id, Duty::Heartbeat)
                if self.live.joining.contains_key(&id) || self.live.syncing.contains_key(&id) =>
            {
                self.renew_session(&id);
            }
            Timer::Duty(id, _) => {
                self.drop_member(&id, ErrorCode::UNKNOWN_MEMBER_ID);
                self.go_on_with_fewer();
            }
        }
    }
}

pub(super) fn millis(ms: u32) -> Duration {
    Duration::from_millis(ms.into())
}
