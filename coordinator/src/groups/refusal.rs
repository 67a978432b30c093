//! The response that says no to a whole request.

use larch_protocol::wire::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};

use super::Answer;

/// A request that goes to one group.
pub trait Refusable: RequestResponsePair {
    /// The group.
    fn group(&self) -> &str;

    /// The response that carries nothing but `code`.
    fn refusal(&self, code: ErrorCode) -> Self::Response;
}

macro_rules! refusable {
    ($($request:ty => |$this:pat_param, $code:ident| $response:expr;)*) => {$(
        impl Refusable for $request {
            fn group(&self) -> &str {
                &self.group_id
            }

            fn refusal(&self, $code: ErrorCode) -> Self::Response {
                let $this = self;
                $response
            }
        }
    )*};
}

refusable! {
    JoinGroupRequest => |request, code| join_refusal(&request.member_id, code);
    SyncGroupRequest => |_, code| sync_refusal(code);
    HeartbeatRequest => |_, code| message!(HeartbeatResponse { error_code: code.0 });
    LeaveGroupRequest => |_, code| message!(LeaveGroupResponse { error_code: code.0 });
    OffsetCommitRequest => |request, code| commit_response(request, |_, _| code);
    OffsetDeleteRequest => |_, code| message!(OffsetDeleteResponse { error_code: code.0 });
    ConsumerGroupHeartbeatRequest => |_, code| {
        message!(ConsumerGroupHeartbeatResponse { error_code: code.0 })
    };
}

impl TryFrom<Answer> for JoinGroupResponse {
    type Error = ();

    fn try_from(answer: Answer) -> Result<Self, ()> {
        if let Answer::Join(response) = answer { Ok(response) } else { Err(()) }
    }
}

impl TryFrom<Answer> for SyncGroupResponse {
    type Error = ();

    fn try_from(answer: Answer) -> Result<Self, ()> {
        if let Answer::Sync(response) = answer { Ok(response) } else { Err(()) }
    }
}

pub(super) fn join_refusal(member: &str, code: ErrorCode) -> JoinGroupResponse {
    // Versions before 7 cannot say null.
    let protocol_name = Some(StrBytes::default());
    message!(JoinGroupResponse { error_code: code.0, member_id: member.into(), protocol_name })
}

pub(super) fn sync_refusal(code: ErrorCode) -> SyncGroupResponse {
    message!(SyncGroupResponse { error_code: code.0 })
}

/// Answers each partition of a commit with the code that `judge` gives it.
pub(super) fn commit_response(
    request: &OffsetCommitRequest,
    judge: impl Fn(&str, &offset_commit_request::OffsetCommitRequestPartition) -> ErrorCode,
) -> OffsetCommitResponse {
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|it| {
            let (partition_index, error_code) = (it.partition_index, judge(&topic.name, it).0);
            message!(OffsetCommitResponsePartition { partition_index, error_code })
        });
        let (name, partitions) = (topic.name.clone(), partitions.collect());
        message!(OffsetCommitResponseTopic { name, partitions })
    });
    message!(OffsetCommitResponse { topics: topics.collect() })
}
