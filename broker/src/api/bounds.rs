//! How many things one request may name. A name of a few bytes costs hundreds in work and reply, so
//! the limit on a frame is not enough.

use larch_controller::PARTITIONS_PER_CLUSTER_MAX;
use larch_protocol::admin::LarchAdminRequest;
use larch_protocol::wire::*;

/// Partitions, where a topic without any counts as one.
const PARTITIONS: usize = PARTITIONS_PER_CLUSTER_MAX;
/// Topics, groups, members or users that are only looked up.
const NAMES: usize = 32_768;
/// Things that each become a change to the metadata.
const CHANGES: usize = 10_000;

pub(super) trait Bounded {
    /// How many items it has, and how many it may have. None for a request that has no list, or
    /// whose handler bounds it.
    fn items(&self) -> Option<(usize, usize)>;
}

macro_rules! bounds {
    ($($request:ty => $($most:ident, |$it:ident| $count:expr)?;)*) => {$(
        impl Bounded for $request {
            fn items(&self) -> Option<(usize, usize)> {
                None$(.or(Some({
                    let $it = self;
                    ($count, $most)
                })))?
            }
        }
    )*};
}

bounds! {
    FetchRequest => PARTITIONS, |it| {
        let forgotten = nested(&it.forgotten_topics_data, |topic| topic.partitions.len());
        nested(&it.topics, |topic| topic.partitions.len()).max(forgotten)
    };
    ListOffsetsRequest => PARTITIONS, |it| nested(&it.topics, |topic| topic.partitions.len());
    OffsetForLeaderEpochRequest => PARTITIONS, |it| nested(&it.topics, |topic| topic.partitions.len());
    DeleteRecordsRequest => PARTITIONS, |it| nested(&it.topics, |topic| topic.partitions.len());
    OffsetCommitRequest => PARTITIONS, |it| nested(&it.topics, |topic| topic.partitions.len());
    TxnOffsetCommitRequest => PARTITIONS, |it| nested(&it.topics, |topic| topic.partitions.len());
    AddPartitionsToTxnRequest => PARTITIONS, |it| {
        nested(&it.v3_and_below_topics, |topic| topic.partitions.len())
    };
    DescribeProducersRequest => PARTITIONS, |it| {
        nested(&it.topics, |topic| topic.partition_indexes.len())
    };
    OffsetDeleteRequest => PARTITIONS, |it| nested(&it.topics, |topic| topic.partitions.len());
    OffsetFetchRequest => PARTITIONS, |it| {
        let of_groups = nested(&it.groups, |group| {
            nested(group.topics.iter().flatten(), |topic| topic.partition_indexes.len())
        });
        of_groups + nested(it.topics.iter().flatten(), |topic| topic.partition_indexes.len())
    };
    DescribeLogDirsRequest => PARTITIONS, |it| {
        nested(it.topics.iter().flatten(), |topic| topic.partitions.len())
    };
    ElectLeadersRequest => PARTITIONS, |it| {
        nested(it.topic_partitions.iter().flatten(), |topic| topic.partitions.len())
    };
    ListPartitionReassignmentsRequest => PARTITIONS, |it| {
        nested(it.topics.iter().flatten(), |topic| topic.partition_indexes.len())
    };

    MetadataRequest => NAMES, |it| it.topics.as_ref().map_or(0, Vec::len);
    DescribeTopicPartitionsRequest => NAMES, |it| it.topics.len();
    DescribeConfigsRequest => NAMES, |it| it.resources.len();
    FindCoordinatorRequest => NAMES, |it| it.coordinator_keys.len();
    DescribeGroupsRequest => NAMES, |it| it.groups.len();
    ConsumerGroupDescribeRequest => NAMES, |it| it.group_ids.len();
    DescribeTransactionsRequest => NAMES, |it| it.transactional_ids.len();
    DeleteGroupsRequest => NAMES, |it| it.groups_names.len();
    ConsumerGroupHeartbeatRequest => NAMES, |it| it.subscribed_topic_names.as_ref().map_or(0, Vec::len);
    SyncGroupRequest => NAMES, |it| it.assignments.len();
    LeaveGroupRequest => NAMES, |it| it.members.len();
    // Its handler bounds the partitions.
    AlterPartitionReassignmentsRequest => NAMES, |it| it.topics.len();
    DescribeUserScramCredentialsRequest => NAMES, |it| it.users.as_ref().map_or(0, Vec::len);

    CreateTopicsRequest => CHANGES, |it| it.topics.len();
    DeleteTopicsRequest => CHANGES, |it| it.topics.len() + it.topic_names.len();
    CreatePartitionsRequest => CHANGES, |it| it.topics.len();
    AlterConfigsRequest => CHANGES, |it| it.resources.len();
    IncrementalAlterConfigsRequest => CHANGES, |it| it.resources.len();
    AlterReplicaLogDirsRequest => CHANGES, |it| {
        nested(&it.dirs, |dir| nested(&dir.topics, |topic| topic.partitions.len()))
    };
    CreateAclsRequest => CHANGES, |it| it.creations.len();
    DeleteAclsRequest => CHANGES, |it| it.filters.len();
    AlterClientQuotasRequest => CHANGES, |it| it.entries.len();
    AlterUserScramCredentialsRequest => CHANGES, |it| it.deletions.len() + it.upsertions.len();

    // Counted before it is decoded.
    ProduceRequest => ;
    // The coordinator bounds its protocols.
    JoinGroupRequest => ;
    // These have small frames, and replies that do not grow with them.
    ApiVersionsRequest => ;
    SaslHandshakeRequest => ;
    SaslAuthenticateRequest => ;
    InitProducerIdRequest => ;
    AddOffsetsToTxnRequest => ;
    EndTxnRequest => ;
    WriteTxnMarkersRequest => ;
    ListTransactionsRequest => ;
    HeartbeatRequest => ;
    ListGroupsRequest => ;
    DescribeClusterRequest => ;
    DescribeAclsRequest => ;
    DescribeClientQuotasRequest => ;
    LarchAdminRequest => ;
}

fn nested<I>(lists: impl IntoIterator<Item = I>, length: impl Fn(I) -> usize) -> usize {
    lists.into_iter().map(|list| length(list).max(1)).sum()
}
