//! Each request's check. A request without a row cannot be decoded, and so cannot be served.

use larch_protocol::admin::LarchAdminRequest;
use larch_protocol::wire::*;

use super::{
    Guarded, Rights, Ruling, cluster, configs, groups, metadata, records, topics, transactions,
};

macro_rules! checks {
    ($($request:ty => $check:path;)*) => {$(
        impl Guarded for $request {
            fn check(&mut self, rights: &Rights, version: i16) -> Ruling<Self::Response> {
                $check(rights, self, version)
            }
        }
    )*};
}

checks! {
    ApiVersionsRequest => anybody;
    SaslHandshakeRequest => anybody;
    SaslAuthenticateRequest => anybody;

    ProduceRequest => records::produce;
    FetchRequest => records::fetch;
    ListOffsetsRequest => records::list_offsets;
    OffsetForLeaderEpochRequest => records::offset_for_leader_epoch;
    DeleteRecordsRequest => records::delete;

    InitProducerIdRequest => transactions::init_producer_id;
    AddPartitionsToTxnRequest => transactions::add_partitions;
    AddOffsetsToTxnRequest => transactions::add_offsets;
    TxnOffsetCommitRequest => transactions::commit_offsets;
    EndTxnRequest => transactions::end;
    WriteTxnMarkersRequest => transactions::write_markers;
    DescribeProducersRequest => transactions::describe_producers;
    DescribeTransactionsRequest => transactions::describe;
    ListTransactionsRequest => transactions::list;

    MetadataRequest => metadata::metadata;
    DescribeTopicPartitionsRequest => metadata::describe_topic_partitions;
    DescribeClusterRequest => metadata::describe_cluster;

    CreateTopicsRequest => topics::create;
    DeleteTopicsRequest => topics::delete;
    CreatePartitionsRequest => topics::create_partitions;

    DescribeConfigsRequest => configs::describe;
    AlterConfigsRequest => configs::replace;
    IncrementalAlterConfigsRequest => configs::edit;

    FindCoordinatorRequest => groups::find_coordinator;
    JoinGroupRequest => groups::take_part;
    SyncGroupRequest => groups::take_part;
    HeartbeatRequest => groups::take_part;
    LeaveGroupRequest => groups::take_part;
    ConsumerGroupHeartbeatRequest => groups::consumer_heartbeat;
    OffsetCommitRequest => groups::commit;
    OffsetFetchRequest => groups::fetch_offsets;
    OffsetDeleteRequest => groups::delete_offsets;
    ListGroupsRequest => groups::list;
    DescribeGroupsRequest => groups::describe_classic;
    ConsumerGroupDescribeRequest => groups::describe_consumer;
    DeleteGroupsRequest => groups::delete;

    DescribeLogDirsRequest => cluster::describe_log_dirs;
    AlterReplicaLogDirsRequest => cluster::alter_log_dirs;
    ElectLeadersRequest => cluster::elect;
    ListPartitionReassignmentsRequest => cluster::list_reassignments;
    AlterPartitionReassignmentsRequest => cluster::reassign;
    DescribeAclsRequest => cluster::describe_acls;
    CreateAclsRequest => cluster::create_acls;
    DeleteAclsRequest => cluster::delete_acls;
    DescribeClientQuotasRequest => cluster::describe_quotas;
    AlterClientQuotasRequest => cluster::alter_quotas;
    DescribeUserScramCredentialsRequest => cluster::describe_users;
    AlterUserScramCredentialsRequest => cluster::alter_users;
    LarchAdminRequest => cluster::admin;
}

/// For the requests that come before a client can have any right.
fn anybody<R: RequestResponsePair>(_: &Rights, _: &mut R, _: i16) -> Ruling<R::Response> {
    Ruling::Allow
}
