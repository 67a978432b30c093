//! LeaveGroup, and what the rest of a group does when members have gone.

use larch_protocol::wire::leave_group_response::MemberResponse;
use larch_protocol::wire::{LeaveGroupRequest, LeaveGroupResponse};
use larch_protocol::{ErrorCode, message};

use super::turn::{Turn, check_name};
use super::{Caller, Groups, Refusable};
use crate::Now;

impl Groups {
    /// Answers a LeaveGroup, which an operator may also send for members of either protocol.
    pub fn leave(
        &mut self,
        now: Now,
        caller: &Caller,
        request: &LeaveGroupRequest,
    ) -> LeaveGroupResponse {
        if let Err(code) = check_name(&request.group_id) {
            return request.refusal(code);
        }
        self.turn(now, &request.group_id, |turn| {
            let before = turn.group().member_count();
            let mut remove =
                |id, instance| turn.remove(id, instance).err().unwrap_or(ErrorCode::NONE);
            let response = if caller.version < 3 {
                request.refusal(remove(&request.member_id, None))
            } else {
                let members = request.members.iter().map(|it| {
                    message!(MemberResponse {
                        error_code: remove(&it.member_id, it.group_instance_id.as_deref()).0,
                        member_id: it.member_id.clone(),
                        group_instance_id: it.group_instance_id.clone(),
                    })
                });
                message!(LeaveGroupResponse { members: members.collect() })
            };
            match turn.group().member_count() < before {
                true => turn.go_on_with_fewer(),
                false => turn.complete_join_if_all_are_back(),
            }
            response
        })
    }
}

impl Turn<'_> {
    fn remove(&mut self, member: &str, instance: Option<&str>) -> Result<(), ErrorCode> {
        let id = match instance {
            _ if self.stop_expecting(member) => return Ok(()),
            Some(instance) if member.is_empty() => {
                self.group().instance(instance).cloned().ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?
            }
            _ => self.identify(member, instance)?,
        };
        self.drop_member(&id, ErrorCode::UNKNOWN_MEMBER_ID);
        Ok(())
    }

    pub(super) fn go_on_with_fewer(&mut self) {
        match self.group().consumer_head() {
            None => self.rebalance(),
            Some(_) => {
                self.next_epoch();
                self.become_classic_if_only_guests_remain();
            }
        }
    }
}
