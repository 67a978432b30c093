//! The checks of the requests that read and change configs.

use larch_protocol::acl::Operation::{self, AlterConfigs, DescribeConfigs};
use larch_protocol::acl::ResourceType::{Group, Topic};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};

use super::{Rights, Ruling, lacking};
use crate::api::configs::TOPIC;

const GROUP: i8 = 32;

/// The three requests have the same shape, in types that have nothing in common.
macro_rules! check {
    ($name:ident, $operation:ident, $request:ty, $list:ident, $module:ident::$answer:ident) => {
        pub fn $name(
            rights: &Rights,
            request: &mut $request,
            _version: i16,
        ) -> Ruling<<$request as RequestResponsePair>::Response> {
            let mut answers = Vec::new();
            request.resources.retain(|it| {
                let refusal = refusal(rights, $operation, it.resource_type, &it.resource_name);
                let Some((code, on)) = refusal else { return true };
                answers.push(message!($module::$answer {
                    resource_type: it.resource_type,
                    resource_name: it.resource_name.clone(),
                    error_code: code.0,
                    error_message: lacking($operation, on),
                }));
                false
            });
            Ruling::adding(answers, |it| &mut it.$list)
        }
    };
}

check!(
    describe,
    DescribeConfigs,
    DescribeConfigsRequest,
    results,
    describe_configs_response::DescribeConfigsResult
);
check!(
    replace,
    AlterConfigs,
    AlterConfigsRequest,
    responses,
    alter_configs_response::AlterConfigsResourceResponse
);
check!(
    edit,
    AlterConfigs,
    IncrementalAlterConfigsRequest,
    responses,
    incremental_alter_configs_response::AlterConfigsResourceResponse
);

/// The configs of whatever is not a topic or a group belong to the cluster.
fn refusal(
    rights: &Rights,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Option<(ErrorCode, &'static str)> {
    match kind {
        TOPIC => (!rights.require(operation, Topic, name))
            .then_some((ErrorCode::TOPIC_AUTHORIZATION_FAILED, "the topic")),
        GROUP => (!rights.require(operation, Group, name))
            .then_some((ErrorCode::GROUP_AUTHORIZATION_FAILED, "the group")),
        _ => (!rights.require_on_cluster(operation))
            .then_some((ErrorCode::CLUSTER_AUTHORIZATION_FAILED, "the cluster")),
    }
}
