//! The consumer protocol (KIP-848): the coordinator assigns, and each member moves towards its
//! target by heartbeats, with no pause for the whole group.
//!
//! Invariant: a partition is given to a member only while no other owns it, and a member gets the
//! target's epoch only once it has given up all that the target takes from it.

mod assignors;
mod guests;
mod reconcile;
mod subscriptions;

use larch_protocol::wire::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use larch_protocol::wire::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use larch_protocol::{ErrorCode, PartitionId, PartitionIndex, TopicId, message};

pub(super) use subscriptions::Matches;

use super::catalog::by_topic;
use super::record::{Assignor, Consumer, ConsumerHead, Id, Member, Partitions};
use super::turn::{Duty, Turn};
use super::{Caller, Groups, ID_BYTES_MAX, Refusable};
use crate::{Now, require};

const JOINING: i32 = 0;
const LEAVING: i32 = -1;
/// A static member that means to come back, and keeps its partitions until its session ends.
const AWAY: i32 = -2;

/// A member that waits for another's partitions is told to ask this many times as often.
const EAGERNESS: u32 = 10;

/// Why a heartbeat is refused. Unlike classic responses, this one has room to say more than a code.
struct Objection(ErrorCode, Option<String>);

impl From<ErrorCode> for Objection {
    fn from(code: ErrorCode) -> Objection {
        Objection(code, None)
    }
}

fn object(code: ErrorCode, why: impl Into<String>) -> Objection {
    Objection(code, Some(why.into()))
}

impl Groups {
    /// Answers a ConsumerGroupHeartbeat.
    pub fn consumer_heartbeat(
        &mut self,
        now: Now,
        caller: &Caller,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> ConsumerGroupHeartbeatResponse {
        let outcome = self.turn(now, &request.group_id, |turn| {
            check(request, caller.version)
                .map_err(|why| object(ErrorCode::INVALID_REQUEST, why))?;
            let is_there = turn.group().consumer_head().is_some();
            match request.member_epoch {
                JOINING => turn.consumer_heartbeat(caller, request),
                _ if !is_there => Err(ErrorCode::GROUP_ID_NOT_FOUND.into()),
                LEAVING | AWAY => turn.consumer_leaves(request),
                _ => turn.consumer_heartbeat(caller, request),
            }
        });
        outcome.unwrap_or_else(|Objection(code, why)| {
            let mut response = request.refusal(code);
            response.error_message = Some(why.unwrap_or_else(|| code.to_string()).into());
            response
        })
    }
}

fn check(request: &ConsumerGroupHeartbeatRequest, version: i16) -> Result<(), &'static str> {
    let is_sound = |id: &str| !id.trim().is_empty() && id.len() <= ID_BYTES_MAX;
    let (epoch, instance) = (request.member_epoch, request.instance_id.as_deref());
    // Only in version 0 does the coordinator choose the id (KIP-1082).
    let wants_an_id = version == 0 && epoch == JOINING && request.member_id.is_empty();
    require(wants_an_id || is_sound(&request.member_id), "the member id is empty or too long")?;
    require(is_sound(&request.group_id), "the group id is empty or too long")?;
    require(instance.is_none_or(is_sound), "the instance id is empty or too long")?;
    require(request.rack_id.as_deref().is_none_or(is_sound), "the rack is empty or too long")?;
    require(epoch >= AWAY, "the member epoch is below -2")?;
    require(epoch != AWAY || instance.is_some(), "only a static member may leave with epoch -2")?;
    if epoch == JOINING {
        require(request.rebalance_timeout_ms >= 0, "a member must join with a rebalance timeout")?;
        let owns_nothing = request.topic_partitions.as_ref().is_some_and(Vec::is_empty);
        require(owns_nothing, "a member must join with an empty list of partitions")?;
        require(names_a_subscription(request), "a member must join with topics or a pattern")?;
    }
    Ok(())
}

fn names_a_subscription(request: &ConsumerGroupHeartbeatRequest) -> bool {
    request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some()
}

/// What a member says that it owns, if it says.
fn reported(request: &ConsumerGroupHeartbeatRequest) -> Option<Partitions> {
    let mut owned = Partitions::new();
    for it in request.topic_partitions.as_ref()? {
        let topic = TopicId(it.topic_id.to_bytes());
        let indexes = it.partitions.iter().filter_map(|&index| PartitionIndex::from_wire(index));
        owned.extend(indexes.map(|index| PartitionId { topic, index }));
    }
    Some(owned)
}

impl Turn<'_> {
    fn consumer_heartbeat(
        &mut self,
        caller: &Caller,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> Result<ConsumerGroupHeartbeatResponse, Objection> {
        let owned = reported(request);
        let converted = self.classics_as_guests()?;
        let old = self.predecessor(request, owned.as_ref())?;
        let before =
            old.as_ref().and_then(|it| converted.get(it).or(self.group().consumers.get(it)));
        let member = self.updated(before.cloned().unwrap_or_default(), caller, request)?;
        let had = member.assigned.clone();
        self.check_room(old.as_deref().unwrap_or_default(), &member)?;

        let id = match request.member_id.is_empty() {
            true => self.new_member_id(&caller.client_id),
            false => Id::from(&*request.member_id),
        };
        self.become_consumer_group(converted);
        self.seat(&id, old, member, owned.as_ref());

        let member = &self.group().consumers[&id];
        let is_full = request.rebalance_timeout_ms >= 0
            && names_a_subscription(request)
            && request.topic_partitions.is_some();
        let is_news = is_full || member.epoch != request.member_epoch || member.assigned != had;
        let assignment = is_news.then(|| {
            let topics = by_topic(member.assigned.keys()).into_iter().map(|(topic, partitions)| {
                message!(TopicPartitions { topic_id: topic.to_wire(), partitions })
            });
            message!(Assignment { topic_partitions: topics.collect() })
        });
        let eagerness = if member.awaits_partitions() { EAGERNESS } else { 1 };
        let interval = self.all.settings.heartbeat_interval / eagerness;
        Ok(message!(ConsumerGroupHeartbeatResponse {
            member_id: Some((*id).into()),
            member_epoch: member.epoch,
            heartbeat_interval_ms: interval.as_millis().clamp(1, i32::MAX as u128) as i32,
            assignment,
        }))
    }

    /// The member that a heartbeat goes on from: itself, the one whose instance it takes, or none.
    fn predecessor(
        &self,
        request: &ConsumerGroupHeartbeatRequest,
        owned: Option<&Partitions>,
    ) -> Result<Option<Id>, Objection> {
        let (group, instance) = (self.group(), request.instance_id.as_deref());
        if request.member_epoch == JOINING {
            let itself = group.member(&request.member_id).map(|(id, _)| id);
            let holder = instance.and_then(|it| group.instance(it));
            let Some(holder) = holder.filter(|&holder| Some(holder) != itself) else {
                return Ok(itself.cloned());
            };
            // A classic member does not say when it goes.
            let is_free = group.offer(holder).is_some() || group.consumers[holder].epoch == AWAY;
            require(is_free && itself.is_none(), ErrorCode::UNRELEASED_INSTANCE_ID)?;
            return Ok(Some(holder.clone()));
        }
        let id = self.identify(&request.member_id, instance)?;
        let member = group.consumers.get(&id).ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
        // The answer that gave it its epoch may have been lost.
        let missed_an_answer = request.member_epoch == member.previous_epoch
            && member.epoch != AWAY
            && owned.is_some_and(|owned| owned.iter().all(|it| member.assigned.contains_key(it)));
        let is_current = request.member_epoch == member.epoch || missed_an_answer;
        require(is_current, ErrorCode::FENCED_MEMBER_EPOCH)?;
        Ok(Some(id))
    }

    /// A member with what a heartbeat says of it. Fields that are left out have not changed.
    fn updated(
        &self,
        mut member: Consumer,
        caller: &Caller,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> Result<Consumer, Objection> {
        if let Some(name) = request.server_assignor.as_deref() {
            let why = "the assignors are uniform and range";
            let unknown = || object(ErrorCode::UNSUPPORTED_ASSIGNOR, why);
            member.assignor = Some(Assignor::named(name).ok_or_else(unknown)?);
        }
        if let Some(pattern) = request.subscribed_topic_regex.as_deref() {
            if member.pattern.as_deref() != Some(pattern) {
                let checked = crate::Pattern::new(pattern);
                checked.map_err(|why| object(ErrorCode::INVALID_REGULAR_EXPRESSION, why))?;
            }
            member.pattern = (!pattern.is_empty()).then(|| pattern.to_owned());
        } else if request.member_epoch == JOINING {
            member.pattern = None;
        }
        if let Some(names) = &request.subscribed_topic_names {
            member.topics = names.iter().map(ToString::to_string).collect();
        } else if request.member_epoch == JOINING {
            member.topics.clear();
        }
        // It hears of its assignment only in a heartbeat, so this is never stale by then.
        member.hidden = self.hidden(&member, caller);
        member.rack = request.rack_id.as_deref().map(str::to_owned).or(member.rack);
        member.offer = None;
        let identity = &mut member.identity;
        identity.instance =
            request.instance_id.as_deref().map(Id::from).or(identity.instance.take());
        (identity.client_id, identity.host) = (caller.client_id.clone(), caller.host.clone());
        if let Ok(timeout_ms) = u32::try_from(request.rebalance_timeout_ms) {
            identity.rebalance_timeout_ms = timeout_ms;
        }
        Ok(member)
    }

    /// Puts a member of either protocol in the place of `old`, and takes it a step towards its
    /// target.
    fn seat(&mut self, id: &Id, old: Option<Id>, member: Consumer, owned: Option<&Partitions>) {
        let before = old.as_ref().and_then(|old| self.group().consumers.get(old));
        let is_same = before.is_some_and(|it| {
            (&it.topics, &it.pattern, &it.hidden, it.assignor)
                == (&member.topics, &member.pattern, &member.hidden, member.assignor)
        });
        if let Some(old) = old.filter(|old| old != id) {
            self.drop_member(&old, ErrorCode::FENCED_INSTANCE_ID);
        }
        if member.offer.is_none() {
            self.excuse(id, Duty::Join);
            self.excuse(id, Duty::Sync);
        }
        self.stop_expecting(id);
        self.put_member(id, Member::Consumer(member));
        match is_same {
            true => self.follow_topics(),
            false => self.next_epoch(),
        }
        self.update_targets();
        self.reconcile(id, owned);
        self.renew_session(id);
    }

    fn consumer_leaves(
        &mut self,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> Result<ConsumerGroupHeartbeatResponse, Objection> {
        let id = self.identify(&request.member_id, request.instance_id.as_deref())?;
        let member = self.group().consumers.get(&id).ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
        if request.member_epoch == AWAY {
            let away = Consumer { epoch: AWAY, revoking: Default::default(), ..member.clone() };
            self.put_member(&id, Member::Consumer(away));
            self.restart_duties(&id);
        } else {
            self.drop_member(&id, ErrorCode::UNKNOWN_MEMBER_ID);
            self.go_on_with_fewer();
        }
        let (member_id, member_epoch) = (Some((*id).into()), request.member_epoch);
        Ok(message!(ConsumerGroupHeartbeatResponse { member_id, member_epoch }))
    }

    /// Starts the timers of a group that has been loaded.
    pub(super) fn resume_consumers(&mut self) {
        let members = self.group().consumers.iter();
        let members: Vec<_> = members.map(|(id, it)| (id.clone(), it.revoking.len())).collect();
        for (id, revoking) in members {
            self.restart_duties(&id);
            if revoking > 0 {
                self.demand(&id, Duty::Revoke);
            }
        }
    }

    /// Its head, or that of a group which goes on from whatever it was.
    fn consumer_head(&self) -> ConsumerHead {
        let epoch = self.group().epoch();
        let fresh = || ConsumerHead { epoch, assignment_epoch: epoch, ..ConsumerHead::default() };
        self.group().consumer_head().cloned().unwrap_or_else(fresh)
    }
}
