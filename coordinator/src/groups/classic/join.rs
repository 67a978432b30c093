//! JoinGroup: who may join, and whether that starts a rebalance.

use larch_protocol::ErrorCode;
use larch_protocol::wire::{JoinGroupRequest, JoinGroupResponse};

use crate::groups::record::{ClassicHead, ClassicMember, Head, Id, Identity, Member, Offer, Phase};
use crate::groups::refusal::{Refusable, join_refusal};
use crate::groups::turn::{Turn, check_name, millis};
use crate::groups::{Answer, Caller, Groups, ID_BYTES_MAX, PROTOCOLS_MAX, Settings, Waiter};
use crate::{Now, require};

/// A JoinGroup that is sound in itself.
pub(in crate::groups) struct Applicant<'a> {
    /// Empty if it has none yet.
    pub member_id: &'a str,
    pub protocol_type: &'a str,
    pub identity: Identity,
    pub offer: Offer,
    version: i16,
}

impl Groups {
    /// Takes a JoinGroup, which is answered once the group's other members have sent theirs.
    pub fn join(&mut self, now: Now, caller: &Caller, request: &JoinGroupRequest, waiter: Waiter) {
        self.turn(now, &request.group_id, |turn| {
            let applicant = Applicant::of(request, caller, &turn.all.settings);
            if let Some(outcome) = applicant.and_then(|it| turn.join(it, waiter)).transpose() {
                turn.answer(waiter, Answer::Join(outcome.unwrap_or_else(|it| request.refusal(it))));
            }
        });
    }
}

impl<'a> Applicant<'a> {
    fn of(
        request: &'a JoinGroupRequest,
        caller: &Caller,
        settings: &Settings,
    ) -> Result<Self, ErrorCode> {
        check_name(&request.group_id)?;
        let allowed = settings.session_timeout_min..=settings.session_timeout_max;
        let session_timeout_ms = u32::try_from(request.session_timeout_ms).ok();
        let session_timeout_ms = session_timeout_ms
            .filter(|&ms| allowed.contains(&millis(ms)))
            .ok_or(ErrorCode::INVALID_SESSION_TIMEOUT)?;
        let instance = request.group_instance_id.as_deref();
        let fits = instance.is_none_or(|it| it.len() <= ID_BYTES_MAX)
            && request.protocols.len() <= PROTOCOLS_MAX;
        require(fits, ErrorCode::INVALID_REQUEST)?;

        let protocols = request.protocols.iter();
        let protocols = protocols.map(|it| (it.name.to_string(), it.metadata.to_vec())).collect();
        // Version 0 has none.
        let rebalance_timeout_ms = u32::try_from(request.rebalance_timeout_ms);
        Ok(Applicant {
            member_id: &request.member_id,
            protocol_type: &request.protocol_type,
            identity: Identity {
                instance: instance.map(Id::from),
                client_id: caller.client_id.clone(),
                host: caller.host.clone(),
                rebalance_timeout_ms: rebalance_timeout_ms.unwrap_or(session_timeout_ms),
            },
            offer: Offer { session_timeout_ms, protocols },
            version: caller.version,
        })
    }
}

impl Turn<'_> {
    /// `None` if it has been left to wait.
    fn join(
        &mut self,
        applicant: Applicant,
        waiter: Waiter,
    ) -> Result<Option<JoinGroupResponse>, ErrorCode> {
        let Applicant { member_id, identity, offer, .. } = &applicant;
        let is_known = self.group().exists() || self.live.pending.contains(*member_id);
        require(member_id.is_empty() || is_known, ErrorCode::UNKNOWN_MEMBER_ID)?;
        require(self.shares_a_protocol(&applicant), ErrorCode::INCONSISTENT_GROUP_PROTOCOL)?;

        // The member whose place it takes, which is itself if it joins again.
        let instance = identity.instance.as_deref();
        let old = match instance {
            _ if member_id.is_empty() => instance.and_then(|it| self.group().instance(it).cloned()),
            None if self.live.pending.contains(*member_id) => None,
            _ => Some(self.identify(member_id, instance)?),
        };
        let kept = old.as_ref().and_then(|old| self.group().classics.get(old));
        let assignment = kept.map(|it| it.assignment.clone()).unwrap_or_default();
        let mut member =
            ClassicMember { identity: identity.clone(), offer: offer.clone(), assignment };
        if let Some((_, known)) = old.as_ref().and_then(|old| self.group().member(old)) {
            member.identity.instance = known.instance.clone();
        }
        self.check_room(old.as_deref().unwrap_or(member_id), &member)?;

        let id = match member_id.is_empty() {
            true => self.new_member_id(instance.unwrap_or(&identity.client_id)),
            false => Id::from(*member_id),
        };
        if member_id.is_empty() && instance.is_none() && applicant.version >= 4 {
            self.expect_member(&id, offer.session_timeout_ms)?;
            return Ok(Some(join_refusal(&id, ErrorCode::MEMBER_ID_REQUIRED)));
        }
        if !self.group().consumers.is_empty() {
            let applicant = Applicant { identity: member.identity, ..applicant };
            return self.join_as_guest(&id, old, applicant).map(Some);
        }
        self.stop_expecting(&id);
        let answer = match old {
            None => self.add(&id, member, applicant.protocol_type),
            Some(old) if old == id => self.rejoin(&id, member),
            Some(old) => self.replace(&old, &id, member, applicant.version),
        };
        if answer.is_none() {
            self.refuse_waits(&id, ErrorCode::REBALANCE_IN_PROGRESS);
            self.live.joining.insert(id.clone(), waiter);
            self.rebalance();
        }
        self.renew_session(&id);
        Ok(answer)
    }

    fn shares_a_protocol(&self, applicant: &Applicant) -> bool {
        let group = self.group();
        let is_same_type = match group.classic_head() {
            _ if group.is_empty() => !applicant.protocol_type.is_empty(),
            Some(head) => head.protocol_type == applicant.protocol_type,
            None => applicant.protocol_type == crate::groups::payload::CONSUMER,
        };
        is_same_type && applicant.offer.protocols.iter().any(|(name, _)| self.all_offer(name))
    }

    fn add(&mut self, id: &Id, member: ClassicMember, kind: &str) -> Option<JoinGroupResponse> {
        let head = self.classic_head();
        let leader = head.leader.clone().or_else(|| Some(id.clone()));
        self.put_head(Head::Classic(ClassicHead { protocol_type: kind.into(), leader, ..head }));
        self.put_member(id, Member::Classic(member));
        self.gather_more();
        None
    }

    /// A member that only missed its answer gets it again. A leader may have seen topics change.
    fn rejoin(&mut self, id: &Id, member: ClassicMember) -> Option<JoinGroupResponse> {
        let head = self.classic_head();
        let is_same = self.group().classics[id].offer.protocols == member.offer.protocols;
        let leads = head.leader.as_ref() == Some(id);
        if is_same && (head.phase == Phase::Completing || (head.phase == Phase::Stable && !leads)) {
            return Some(self.joined(id));
        }
        self.put_member(id, Member::Classic(member));
        None
    }

    /// A static member comes back under a new id, and keeps its share if it can (KIP-345).
    fn replace(
        &mut self,
        old: &Id,
        id: &Id,
        member: ClassicMember,
        version: i16,
    ) -> Option<JoinGroupResponse> {
        self.drop_member(old, ErrorCode::FENCED_INSTANCE_ID);
        self.put_member(id, Member::Classic(member));
        let head = self.classic_head();
        let led = head.leader.as_ref() == Some(old);
        if led {
            self.put_head(Head::Classic(ClassicHead { leader: Some(id.clone()), ..head.clone() }));
        }
        if head.phase != Phase::Stable || self.choose_protocol() != head.protocol {
            return None;
        }
        let mut answer = self.joined(id);
        // An assignment would go unheard. A leader that cannot be told so (KIP-814) must not learn
        // that it leads.
        if led && version >= 9 {
            answer.skip_assignment = true;
        } else if led {
            (answer.leader, answer.members) = ((**old).into(), Vec::new());
        }
        Some(answer)
    }
}
