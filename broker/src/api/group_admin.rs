//! ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::join_all;
use larch_coordinator::groups::Groups;
use larch_protocol::wire::delete_groups_response::DeletableGroupResult;
use larch_protocol::wire::list_groups_response::ListedGroup;
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};

use super::Client;
use super::groups::{Freshness, each_on_its_shard};
use crate::shards;

/// Every ACL operation that applies to a group, as a bit for each: Read, Delete, Describe,
/// DescribeConfigs and AlterConfigs.
const GROUP_OPERATIONS: i32 = 0b1101_0100_1000;

/// Lists the groups that this broker coordinates. A client asks every broker.
pub async fn list(client: Arc<Client>, request: ListGroupsRequest, _: i16) -> ListGroupsResponse {
    let ask = |shard| shards::ask(&client.broker, shard, |groups: &mut Groups, _| groups.list());
    let passes = |filter: &[StrBytes], word: &str| {
        filter.is_empty() || filter.iter().any(|it| it.trim().eq_ignore_ascii_case(word))
    };
    let (mut groups, mut verdicts) = (Vec::new(), HashMap::new());
    for shard in join_all(shards::all().map(ask)).await {
        let mut listed = match shard {
            Ok(listed) => listed,
            Err(ErrorCode::NOT_COORDINATOR) => continue,
            Err(code) => return message!(ListGroupsResponse { error_code: code.0 }),
        };
        // The filters may be long, and there are only a few states and types.
        listed.retain(|it| {
            *verdicts.entry((it.state, it.kind)).or_insert_with(|| {
                passes(&request.states_filter, it.state) && passes(&request.types_filter, it.kind)
            })
        });
        groups.extend(listed.into_iter().map(|it| {
            message!(ListedGroup {
                group_id: it.id.into(),
                protocol_type: it.protocol_type.into(),
                group_state: it.state.into(),
                group_type: it.kind.into(),
            })
        }));
    }
    message!(ListGroupsResponse { groups })
}

pub async fn describe_classic(
    client: Arc<Client>,
    request: DescribeGroupsRequest,
    version: i16,
) -> DescribeGroupsResponse {
    use describe_groups_response::DescribedGroup;
    let found = each_on_its_shard::<Groups, _, _>(
        &client.broker,
        Freshness::Any,
        request.groups,
        |id| id,
        |all, _, id| all.describe_classic(id),
    );
    let groups = found.await.into_iter().map(|(group_id, outcome)| {
        let mut group = match outcome {
            Ok(group) => group,
            // Only from version 6 on is that an error (KIP-1043).
            Err(code @ ErrorCode::GROUP_ID_NOT_FOUND) => message!(DescribedGroup {
                error_code: if version >= 6 { code.0 } else { 0 },
                error_message: (version >= 6).then(|| not_found(&group_id, "classic")),
                group_id,
                group_state: "Dead".into(),
            }),
            Err(code) => message!(DescribedGroup { group_id, error_code: code.0 }),
        };
        if request.include_authorized_operations && group.error_code == 0 {
            group.authorized_operations = GROUP_OPERATIONS;
        }
        group
    });
    message!(DescribeGroupsResponse { groups: groups.collect() })
}

pub async fn describe_consumer(
    client: Arc<Client>,
    request: ConsumerGroupDescribeRequest,
    _version: i16,
) -> ConsumerGroupDescribeResponse {
    use consumer_group_describe_response::DescribedGroup;
    let (broker, ids) = (&client.broker, request.group_ids);
    let found = each_on_its_shard::<Groups, _, _>(
        broker,
        Freshness::Any,
        ids,
        |id| id,
        |all, _, id| all.describe_consumer(id),
    );
    let groups = found.await.into_iter().map(|(group_id, outcome)| match outcome {
        Ok(mut group) => {
            if request.include_authorized_operations {
                group.authorized_operations = GROUP_OPERATIONS;
            }
            group
        }
        Err(code) => message!(DescribedGroup {
            error_code: code.0,
            error_message: (code == ErrorCode::GROUP_ID_NOT_FOUND)
                .then(|| not_found(&group_id, "consumer")),
            group_id,
        }),
    });
    message!(ConsumerGroupDescribeResponse { groups: groups.collect() })
}

fn not_found(group: &str, kind: &str) -> StrBytes {
    format!("Group {group:.1024} not found among the {kind} groups.").into()
}

pub async fn delete(
    client: Arc<Client>,
    request: DeleteGroupsRequest,
    _version: i16,
) -> DeleteGroupsResponse {
    let (broker, names) = (&client.broker, request.groups_names);
    let outcomes = each_on_its_shard::<Groups, _, _>(
        broker,
        Freshness::Any,
        names,
        |id| id,
        |all, now, id| all.delete(now, id),
    )
    .await;
    let results = outcomes.into_iter().map(|(group_id, outcome)| {
        let error_code = outcome.err().unwrap_or(ErrorCode::NONE).0;
        message!(DeletableGroupResult { group_id, error_code })
    });
    message!(DeleteGroupsResponse { results: results.collect() })
}
