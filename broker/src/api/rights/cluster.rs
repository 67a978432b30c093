//! The checks of the requests that need one right on the cluster, and are refused whole without it.

use std::collections::BTreeSet;

use larch_protocol::acl::Operation::{Alter, AlterConfigs, Describe, DescribeConfigs};
use larch_protocol::admin::{Command, LarchAdminRequest, LarchAdminResponse, Outcome};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};

use super::{Rights, Ruling, lacking};

const DENIED: i16 = ErrorCode::CLUSTER_AUTHORIZATION_FAILED.0;

/// Each entry has a check's name, its request, the operation, and the refusal.
macro_rules! on_cluster {
    ($($name:ident: $type:ty, $operation:ident,
        |$request:pat_param, $version:pat_param, $why:pat_param| $refusal:expr;)*) => {$(
        pub fn $name(
            rights: &Rights,
            $request: &mut $type,
            $version: i16,
        ) -> Ruling<<$type as RequestResponsePair>::Response> {
            Ruling::allow_if(rights.require_on_cluster($operation), || {
                let $why = lacking($operation, "the cluster");
                $refusal
            })
        }
    )*};
}

on_cluster! {
    describe_log_dirs: DescribeLogDirsRequest, Describe, |_, version, _| {
        // Older versions have no place for the code, and list no directory.
        message!(DescribeLogDirsResponse { error_code: if version >= 3 { DENIED } else { 0 } })
    };
    alter_log_dirs: AlterReplicaLogDirsRequest, Alter, |request, _, _| refuse_moves(request);
    elect: ElectLeadersRequest, Alter, |request, version, _| refuse_elections(request, version);
    list_reassignments: ListPartitionReassignmentsRequest, Describe, |_, _, error_message| {
        message!(ListPartitionReassignmentsResponse { error_code: DENIED, error_message })
    };
    reassign: AlterPartitionReassignmentsRequest, Alter, |_, _, error_message| {
        message!(AlterPartitionReassignmentsResponse { error_code: DENIED, error_message })
    };
    describe_acls: DescribeAclsRequest, Describe, |_, _, error_message| {
        message!(DescribeAclsResponse { error_code: DENIED, error_message })
    };
    create_acls: CreateAclsRequest, Alter, |request, _, error_message| {
        use create_acls_response::AclCreationResult;
        let each = message!(AclCreationResult { error_code: DENIED, error_message });
        message!(CreateAclsResponse { results: vec![each; request.creations.len()] })
    };
    delete_acls: DeleteAclsRequest, Alter, |request, _, error_message| {
        use delete_acls_response::DeleteAclsFilterResult;
        let each = message!(DeleteAclsFilterResult { error_code: DENIED, error_message });
        message!(DeleteAclsResponse { filter_results: vec![each; request.filters.len()] })
    };
    describe_quotas: DescribeClientQuotasRequest, DescribeConfigs, |_, _, error_message| {
        message!(DescribeClientQuotasResponse { error_code: DENIED, error_message, entries: None })
    };
    alter_quotas: AlterClientQuotasRequest, AlterConfigs, |request, _, why| {
        refuse_quotas(request, why)
    };
    describe_users: DescribeUserScramCredentialsRequest, Describe, |_, _, error_message| {
        message!(DescribeUserScramCredentialsResponse { error_code: DENIED, error_message })
    };
    alter_users: AlterUserScramCredentialsRequest, Alter, |request, _, why| {
        refuse_users(request, why)
    };
}

/// A command that is not known to change nothing needs Alter. Every outcome describes the broker.
pub fn admin(
    rights: &Rights,
    request: &mut LarchAdminRequest,
    _version: i16,
) -> Ruling<LarchAdminResponse> {
    let needed: &[_] = match request.content() {
        Ok(Command::ListDirs | Command::DescribeCluster | Command::Rebalance { dry_run: true }) => {
            &[Describe]
        }
        _ => &[Alter, Describe],
    };
    let Some(&missing) = needed.iter().find(|&&it| !rights.require_on_cluster(it)) else {
        return Ruling::Allow;
    };
    Ruling::Refuse(LarchAdminResponse::new(&Outcome {
        error: ErrorCode(DENIED),
        message: lacking(missing, "the cluster").map(|why| why.to_string()),
        dirs: Vec::new(),
        cluster: None,
        moves: Vec::new(),
    }))
}

fn refuse_moves(request: &AlterReplicaLogDirsRequest) -> AlterReplicaLogDirsResponse {
    use alter_replica_log_dirs_response::{
        AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
    };
    let results = request.dirs.iter().flat_map(|dir| &dir.topics).map(|topic| {
        let each = topic.partitions.iter().map(|&partition_index| {
            message!(AlterReplicaLogDirPartitionResult { partition_index, error_code: DENIED })
        });
        let (topic_name, partitions) = (topic.name.clone(), each.collect());
        message!(AlterReplicaLogDirTopicResult { topic_name, partitions })
    });
    message!(AlterReplicaLogDirsResponse { results: results.collect() })
}

fn refuse_elections(request: &ElectLeadersRequest, version: i16) -> ElectLeadersResponse {
    use elect_leaders_response::{PartitionResult, ReplicaElectionResult};
    let results = request.topic_partitions.iter().flatten().map(|asked| {
        let each = asked.partitions.iter().map(|&partition_id| {
            message!(PartitionResult { partition_id, error_code: DENIED, error_message: None })
        });
        let (topic, partition_result) = (asked.topic.clone(), each.collect());
        message!(ReplicaElectionResult { topic, partition_result })
    });
    message!(ElectLeadersResponse {
        error_code: if version >= 1 { DENIED } else { 0 },
        replica_election_results: results.collect(),
    })
}

fn refuse_quotas(
    request: &AlterClientQuotasRequest,
    why: Option<StrBytes>,
) -> AlterClientQuotasResponse {
    use alter_client_quotas_response::{EntityData, EntryData};
    let entries = request.entries.iter().map(|entry| {
        let parts = entry.entity.iter().cloned().map(|it| {
            message!(EntityData { entity_type: it.entity_type, entity_name: it.entity_name })
        });
        let (error_message, entity) = (why.clone(), parts.collect());
        message!(EntryData { error_code: DENIED, error_message, entity })
    });
    message!(AlterClientQuotasResponse { entries: entries.collect() })
}

fn refuse_users(
    request: &AlterUserScramCredentialsRequest,
    why: Option<StrBytes>,
) -> AlterUserScramCredentialsResponse {
    use alter_user_scram_credentials_response::AlterUserScramCredentialsResult as UserResult;
    let deleted = request.deletions.iter().map(|it| &*it.name);
    let users: BTreeSet<_> = deleted.chain(request.upsertions.iter().map(|it| &*it.name)).collect();
    let refuse = |user: &str| {
        message!(UserResult { user: user.into(), error_code: DENIED, error_message: why.clone() })
    };
    message!(AlterUserScramCredentialsResponse { results: users.into_iter().map(refuse).collect() })
}
