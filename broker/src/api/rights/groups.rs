//! The checks of the requests of groups, and about them.

use std::collections::HashMap;

use larch_coordinator::groups::Refusable;
use larch_protocol::acl::Operation::{ClusterAction, Delete, Describe, Read};
use larch_protocol::acl::ResourceType::{Group, Topic, TransactionalId};
use larch_protocol::wire::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};

use super::{Rights, Ruling, lacking};
use crate::api::group_offsets;
use crate::api::groups::{GROUP_KEY, TRANSACTION_KEY, no_coordinator, of_one_key};

const DENIED: ErrorCode = ErrorCode::GROUP_AUTHORIZATION_FAILED;
const TOPIC_DENIED: ErrorCode = ErrorCode::TOPIC_AUTHORIZATION_FAILED;

pub fn find_coordinator(
    rights: &Rights,
    request: &mut FindCoordinatorRequest,
    version: i16,
) -> Ruling<FindCoordinatorResponse> {
    let key_type = request.key_type;
    let refusal = |key: &StrBytes| {
        let (is_allowed, code) = match key_type {
            GROUP_KEY => (rights.require(Describe, Group, key), DENIED),
            TRANSACTION_KEY => (
                rights.require(Describe, TransactionalId, key),
                ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
            ),
            _ => {
                (rights.require_on_cluster(ClusterAction), ErrorCode::CLUSTER_AUTHORIZATION_FAILED)
            }
        };
        (!is_allowed).then(|| no_coordinator(key.clone(), code, None))
    };
    if version < 4 {
        return refusal(&request.key).map_or(Ruling::Allow, |it| Ruling::Refuse(of_one_key(it)));
    }
    let mut answers = Vec::new();
    request.coordinator_keys.retain(|key| refusal(key).map(|it| answers.push(it)).is_none());
    Ruling::adding(answers, |it| &mut it.coordinators)
}

pub fn take_part<R: Refusable<Response: 'static>>(
    rights: &Rights,
    request: &mut R,
    _version: i16,
) -> Ruling<R::Response> {
    Ruling::allow_if(rights.require(Read, Group, request.group()), || request.refusal(DENIED))
}

/// A pattern is no offence: the coordinator passes over what its member may not describe.
pub fn consumer_heartbeat(
    rights: &Rights,
    request: &mut ConsumerGroupHeartbeatRequest,
    _version: i16,
) -> Ruling<ConsumerGroupHeartbeatResponse> {
    let mut topics = request.subscribed_topic_names.iter().flatten();
    let (code, error_message) = if !rights.require(Read, Group, &request.group_id) {
        (DENIED, lacking(Read, "the group"))
    } else if !topics.all(|name| rights.require(Describe, Topic, name)) {
        (TOPIC_DENIED, lacking(Describe, "each topic of the subscription"))
    } else {
        return Ruling::Allow;
    };
    Ruling::Refuse(message!(ConsumerGroupHeartbeatResponse { error_code: code.0, error_message }))
}

pub fn commit(
    rights: &Rights,
    request: &mut OffsetCommitRequest,
    _version: i16,
) -> Ruling<OffsetCommitResponse> {
    if !rights.require(Read, Group, &request.group_id) {
        return Ruling::Refuse(request.refusal(DENIED));
    }
    let topics = rights.withhold(Read, Topic, &mut request.topics, |it| &it.name).collect();
    let refused = message!(OffsetCommitRequest { topics }).refusal(TOPIC_DENIED);
    Ruling::adding(refused.topics, |it| &mut it.topics)
}

pub fn delete_offsets(
    rights: &Rights,
    request: &mut OffsetDeleteRequest,
    _version: i16,
) -> Ruling<OffsetDeleteResponse> {
    use offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
    if !rights.require(Delete, Group, &request.group_id) {
        return Ruling::Refuse(request.refusal(DENIED));
    }
    let answers = rights.withhold(Read, Topic, &mut request.topics, |it| &it.name).map(|topic| {
        let each = topic.partitions.iter().map(|it| {
            let (partition_index, error_code) = (it.partition_index, TOPIC_DENIED.0);
            message!(OffsetDeleteResponsePartition { partition_index, error_code })
        });
        message!(OffsetDeleteResponseTopic { partitions: each.collect(), name: topic.name })
    });
    Ruling::adding(answers, |it| &mut it.topics)
}

/// Leaves the topics that may not be described out of a group's offsets, or, if the request named
/// them, puts a denial in each partition's place. The two layouts differ only in their types.
macro_rules! hide_offsets {
    ($rights:expr, $topics:expr, $wants_all:expr, $partition:ident) => {
        $topics.retain(|it| !$wants_all || $rights.may_describe(&it.name));
        for topic in $topics.iter_mut().filter(|it| !$rights.require(Describe, Topic, &it.name)) {
            for it in &mut topic.partitions {
                let (partition_index, error_code) = (it.partition_index, TOPIC_DENIED.0);
                *it = message!($partition { partition_index, committed_offset: -1, error_code });
            }
        }
    };
}

pub fn fetch_offsets(
    rights: &Rights,
    request: &mut OffsetFetchRequest,
    version: i16,
) -> Ruling<OffsetFetchResponse> {
    if version < 8 {
        if !rights.require(Describe, Group, &request.group_id) {
            return Ruling::Refuse(group_offsets::refusal(request, DENIED.0, version));
        }
        let wants_all = request.topics.is_none();
        return Ruling::amend(move |rights, response: &mut OffsetFetchResponse| {
            hide_offsets!(rights, response.topics, wants_all, OffsetFetchResponsePartition);
        });
    }
    let denied = rights.withhold(Describe, Group, &mut request.groups, |it| &it.group_id);
    // Of a group that is named twice, the first mention is answered.
    let mentions = request.groups.iter().rev().map(|it| (it.group_id.clone(), it.topics.is_none()));
    let wants_all: HashMap<_, _> = mentions.collect();
    Ruling::amend(move |rights, response: &mut OffsetFetchResponse| {
        for group in &mut response.groups {
            let wants_all = wants_all.get(&group.group_id) != Some(&false);
            hide_offsets!(rights, group.topics, wants_all, OffsetFetchResponsePartitions);
        }
        response.groups.extend(denied.map(|it| {
            message!(OffsetFetchResponseGroup { group_id: it.group_id, error_code: DENIED.0 })
        }));
    })
}

pub fn list(rights: &Rights, _: &mut ListGroupsRequest, _: i16) -> Ruling<ListGroupsResponse> {
    if rights.has_on_cluster(Describe) {
        return Ruling::Allow;
    }
    Ruling::amend(|rights, response: &mut ListGroupsResponse| {
        response.groups.retain(|it| rights.has(Describe, Group, &it.group_id))
    })
}

pub fn describe_classic(
    rights: &Rights,
    request: &mut DescribeGroupsRequest,
    _version: i16,
) -> Ruling<DescribeGroupsResponse> {
    use describe_groups_response::DescribedGroup;
    let denied = rights.withhold(Describe, Group, &mut request.groups, |id| id);
    Ruling::amend(|rights, response: &mut DescribeGroupsResponse| {
        for group in &mut response.groups {
            rights.narrow(&mut group.authorized_operations, Group, &group.group_id);
        }
        let refuse = |group_id| message!(DescribedGroup { group_id, error_code: DENIED.0 });
        response.groups.extend(denied.map(refuse));
    })
}

pub fn describe_consumer(
    rights: &Rights,
    request: &mut ConsumerGroupDescribeRequest,
    _version: i16,
) -> Ruling<ConsumerGroupDescribeResponse> {
    use consumer_group_describe_response::DescribedGroup;
    let refuse = |group_id, code: ErrorCode, on| {
        let error_message = lacking(Describe, on);
        message!(DescribedGroup { group_id, error_code: code.0, error_message })
    };
    let denied = rights.withhold(Describe, Group, &mut request.group_ids, |id| id);
    Ruling::amend(move |rights, response: &mut ConsumerGroupDescribeResponse| {
        for group in &mut response.groups {
            let is_visible = group
                .members
                .iter()
                .flat_map(|it| [&it.assignment, &it.target_assignment])
                .flat_map(|it| &it.topic_partitions)
                .all(|it| rights.require(Describe, Topic, &it.topic_name));
            if !is_visible {
                *group = refuse(group.group_id.clone(), TOPIC_DENIED, "each of the group's topics");
            }
            rights.narrow(&mut group.authorized_operations, Group, &group.group_id);
        }
        response.groups.extend(denied.map(|id| refuse(id, DENIED, "the group")));
    })
}

pub fn delete(
    rights: &Rights,
    request: &mut DeleteGroupsRequest,
    _version: i16,
) -> Ruling<DeleteGroupsResponse> {
    use delete_groups_response::DeletableGroupResult;
    let denied = rights.withhold(Delete, Group, &mut request.groups_names, |id| id);
    let refuse = |group_id| message!(DeletableGroupResult { group_id, error_code: DENIED.0 });
    Ruling::adding(denied.map(refuse), |it| &mut it.results)
}
