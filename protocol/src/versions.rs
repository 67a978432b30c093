//! The requests that a broker advertises, their versions, and the largest frame of each.
//!
//! A request is listed here only once the broker serves it.

use std::ops::RangeInclusive;

use crate::admin::LARCH_ADMIN_API_DESCRIPTOR;
use crate::wire::{self, *};

/// A decoded request can be ten times its frame, so only Produce may send a large one.
const CONTROL_BYTES: usize = 8 << 20;
/// For a list of groups, ACLs, users or quotas, each of which costs far more than its name.
const LIST_BYTES: usize = 1 << 20;
const SMALL_BYTES: usize = 64 << 10;

macro_rules! apis {
    ($($name:ident = $descriptor:ident, $versions:expr, $frame_bytes_max:expr;)*) => {
        /// A request that the broker serves.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum Api { $($name),* }

        impl Api {
            /// Every request that the broker serves.
            pub const ALL: &[Api] = &[$(Api::$name),*];

            /// Kafka's name for the request.
            pub fn name(self) -> &'static str {
                match self { $(Api::$name => stringify!($name)),* }
            }

            /// The versions that the broker advertises.
            pub fn versions(self) -> RangeInclusive<i16> {
                match self { $(Api::$name => $versions),* }
            }

            /// The largest frame of this request, whatever the configured limit.
            pub fn frame_bytes_max(self) -> usize {
                match self { $(Api::$name => $frame_bytes_max),* }
            }

            fn descriptor(self) -> &'static ApiDescriptor {
                match self { $(Api::$name => &$descriptor),* }
            }
        }
    };
}

apis! {
    // Older librdkafka turns compression off unless Produce 0 is advertised (KAFKA-18659).
    Produce = PRODUCE_API_DESCRIPTOR, 0..=12, usize::MAX;
    Fetch = FETCH_API_DESCRIPTOR, 4..=12, CONTROL_BYTES;
    ListOffsets = LIST_OFFSETS_API_DESCRIPTOR, 1..=7, CONTROL_BYTES;
    Metadata = METADATA_API_DESCRIPTOR, 0..=12, CONTROL_BYTES;
    // Only version 9 of these two can carry a member epoch (KIP-848).
    OffsetCommit = OFFSET_COMMIT_API_DESCRIPTOR, 2..=9, CONTROL_BYTES;
    OffsetFetch = OFFSET_FETCH_API_DESCRIPTOR, 1..=9, CONTROL_BYTES;
    // Older librdkafka turns LZ4 off unless FindCoordinator 0 is advertised.
    FindCoordinator = FIND_COORDINATOR_API_DESCRIPTOR, 0..=4, LIST_BYTES;
    JoinGroup = JOIN_GROUP_API_DESCRIPTOR, 0..=9, CONTROL_BYTES;
    Heartbeat = HEARTBEAT_API_DESCRIPTOR, 0..=4, SMALL_BYTES;
    LeaveGroup = LEAVE_GROUP_API_DESCRIPTOR, 0..=5, LIST_BYTES;
    SyncGroup = SYNC_GROUP_API_DESCRIPTOR, 0..=5, CONTROL_BYTES;
    DescribeGroups = DESCRIBE_GROUPS_API_DESCRIPTOR, 0..=6, LIST_BYTES;
    ListGroups = LIST_GROUPS_API_DESCRIPTOR, 0..=5, SMALL_BYTES;
    // Older sarama shakes hands in version 0, and then sends its tokens without headers.
    SaslHandshake = SASL_HANDSHAKE_API_DESCRIPTOR, 0..=1, SMALL_BYTES;
    ApiVersions = API_VERSIONS_API_DESCRIPTOR, 0..=4, SMALL_BYTES;
    CreateTopics = CREATE_TOPICS_API_DESCRIPTOR, 2..=7, CONTROL_BYTES;
    DeleteTopics = DELETE_TOPICS_API_DESCRIPTOR, 1..=6, CONTROL_BYTES;
    DeleteRecords = DELETE_RECORDS_API_DESCRIPTOR, 0..=2, CONTROL_BYTES;
    InitProducerId = INIT_PRODUCER_ID_API_DESCRIPTOR, 0..=5, SMALL_BYTES;
    OffsetForLeaderEpoch = OFFSET_FOR_LEADER_EPOCH_API_DESCRIPTOR, 2..=4, CONTROL_BYTES;
    // Later versions are for brokers, which here have messages of their own.
    AddPartitionsToTxn = ADD_PARTITIONS_TO_TXN_API_DESCRIPTOR, 0..=3, CONTROL_BYTES;
    AddOffsetsToTxn = ADD_OFFSETS_TO_TXN_API_DESCRIPTOR, 0..=4, SMALL_BYTES;
    EndTxn = END_TXN_API_DESCRIPTOR, 0..=5, SMALL_BYTES;
    WriteTxnMarkers = WRITE_TXN_MARKERS_API_DESCRIPTOR, 1..=1, SMALL_BYTES;
    TxnOffsetCommit = TXN_OFFSET_COMMIT_API_DESCRIPTOR, 0..=5, CONTROL_BYTES;
    DescribeAcls = DESCRIBE_ACLS_API_DESCRIPTOR, 1..=3, SMALL_BYTES;
    CreateAcls = CREATE_ACLS_API_DESCRIPTOR, 1..=3, LIST_BYTES;
    DeleteAcls = DELETE_ACLS_API_DESCRIPTOR, 1..=3, LIST_BYTES;
    DescribeConfigs = DESCRIBE_CONFIGS_API_DESCRIPTOR, 1..=4, CONTROL_BYTES;
    AlterConfigs = ALTER_CONFIGS_API_DESCRIPTOR, 0..=2, CONTROL_BYTES;
    AlterReplicaLogDirs = ALTER_REPLICA_LOG_DIRS_API_DESCRIPTOR, 1..=2, CONTROL_BYTES;
    DescribeLogDirs = DESCRIBE_LOG_DIRS_API_DESCRIPTOR, 1..=4, CONTROL_BYTES;
    SaslAuthenticate = SASL_AUTHENTICATE_API_DESCRIPTOR, 0..=2, SMALL_BYTES;
    CreatePartitions = CREATE_PARTITIONS_API_DESCRIPTOR, 0..=3, CONTROL_BYTES;
    DeleteGroups = DELETE_GROUPS_API_DESCRIPTOR, 0..=2, LIST_BYTES;
    ElectLeaders = ELECT_LEADERS_API_DESCRIPTOR, 0..=2, CONTROL_BYTES;
    IncrementalAlterConfigs = INCREMENTAL_ALTER_CONFIGS_API_DESCRIPTOR, 0..=1, CONTROL_BYTES;
    AlterPartitionReassignments = ALTER_PARTITION_REASSIGNMENTS_API_DESCRIPTOR, 0..=1, CONTROL_BYTES;
    ListPartitionReassignments = LIST_PARTITION_REASSIGNMENTS_API_DESCRIPTOR, 0..=0, CONTROL_BYTES;
    OffsetDelete = OFFSET_DELETE_API_DESCRIPTOR, 0..=0, CONTROL_BYTES;
    DescribeClientQuotas = DESCRIBE_CLIENT_QUOTAS_API_DESCRIPTOR, 0..=1, SMALL_BYTES;
    AlterClientQuotas = ALTER_CLIENT_QUOTAS_API_DESCRIPTOR, 0..=1, LIST_BYTES;
    DescribeUserScramCredentials = DESCRIBE_USER_SCRAM_CREDENTIALS_API_DESCRIPTOR, 0..=0, LIST_BYTES;
    AlterUserScramCredentials = ALTER_USER_SCRAM_CREDENTIALS_API_DESCRIPTOR, 0..=0, LIST_BYTES;
    DescribeCluster = DESCRIBE_CLUSTER_API_DESCRIPTOR, 0..=2, SMALL_BYTES;
    DescribeProducers = DESCRIBE_PRODUCERS_API_DESCRIPTOR, 0..=0, LIST_BYTES;
    DescribeTransactions = DESCRIBE_TRANSACTIONS_API_DESCRIPTOR, 0..=0, LIST_BYTES;
    ListTransactions = LIST_TRANSACTIONS_API_DESCRIPTOR, 0..=2, SMALL_BYTES;
    ConsumerGroupHeartbeat = CONSUMER_GROUP_HEARTBEAT_API_DESCRIPTOR, 0..=1, CONTROL_BYTES;
    ConsumerGroupDescribe = CONSUMER_GROUP_DESCRIBE_API_DESCRIPTOR, 0..=1, LIST_BYTES;
    DescribeTopicPartitions = DESCRIBE_TOPIC_PARTITIONS_API_DESCRIPTOR, 0..=0, CONTROL_BYTES;
    LarchAdmin = LARCH_ADMIN_API_DESCRIPTOR, 0..=0, SMALL_BYTES;
}

impl Api {
    /// The request with this key, if the broker serves it.
    pub fn from_key(key: i16) -> Option<Api> {
        Self::ALL.iter().copied().find(|api| api.key() == key)
    }

    /// The request's key on the wire.
    pub fn key(self) -> i16 {
        self.descriptor().api_key.value()
    }

    /// Whether the broker answers this version. Produce below 3 is advertised but carries record
    /// formats that Larch does not store.
    pub fn serves(self, version: i16) -> bool {
        self.versions().contains(&version)
            && self.descriptor().supported_versions.contains(wire::ApiVersion::new(version))
    }
}
