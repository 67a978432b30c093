//! Kafka's error codes: number, name, whether a retry can help, and what each means.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An error code from Kafka's protocol. Codes without a constant here are kept as numbers.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ErrorCode(pub i16);

macro_rules! codes {
    ($($name:ident = $code:literal, $retriable:literal, $meaning:literal;)*) => {
        impl ErrorCode {
            $(#[doc = $meaning] pub const $name: ErrorCode = ErrorCode($code);)*

            fn facts(self) -> Option<(&'static str, bool, &'static str)> {
                match self.0 {
                    $($code => Some((stringify!($name), $retriable, $meaning)),)*
                    _ => None,
                }
            }
        }
    };
}

impl ErrorCode {
    /// Whether this is anything but [`ErrorCode::NONE`].
    pub fn is_error(self) -> bool {
        self != Self::NONE
    }

    /// Whether the same request may succeed later.
    pub fn is_retriable(self) -> bool {
        self.facts().is_some_and(|(_, retriable, _)| retriable)
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.facts() {
            Some((name, _, meaning)) => write!(f, "{meaning} ({name})"),
            None => write!(f, "Kafka error {}", self.0),
        }
    }
}

impl fmt::Debug for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.facts() {
            Some((name, ..)) => f.write_str(name),
            None => write!(f, "ErrorCode({})", self.0),
        }
    }
}

codes! {
    UNKNOWN_SERVER_ERROR = -1, false, "the broker met an unexpected error";
    NONE = 0, false, "no error";
    OFFSET_OUT_OF_RANGE = 1, false, "the offset lies outside the partition's log";
    CORRUPT_MESSAGE = 2, true, "a batch is damaged";
    UNKNOWN_TOPIC_OR_PARTITION = 3, true, "no such topic or partition";
    INVALID_FETCH_SIZE = 4, false, "the fetch size is not valid";
    LEADER_NOT_AVAILABLE = 5, true, "the partition has no leader now";
    NOT_LEADER_OR_FOLLOWER = 6, true, "this broker does not lead the partition";
    REQUEST_TIMED_OUT = 7, true, "the request timed out on the broker";
    BROKER_NOT_AVAILABLE = 8, false, "the broker is not available";
    REPLICA_NOT_AVAILABLE = 9, true, "the broker has no live replica of the partition";
    MESSAGE_TOO_LARGE = 10, false, "the batch is larger than the topic accepts";
    OFFSET_METADATA_TOO_LARGE = 12, false, "the commit's metadata is too long";
    NETWORK_EXCEPTION = 13, true, "the connection ended before the reply";
    COORDINATOR_LOAD_IN_PROGRESS = 14, true, "the coordinator is still loading";
    COORDINATOR_NOT_AVAILABLE = 15, true, "no coordinator is available";
    NOT_COORDINATOR = 16, true, "this broker is not the coordinator";
    INVALID_TOPIC_EXCEPTION = 17, false, "the topic name is not valid";
    RECORD_LIST_TOO_LARGE = 18, false, "the batch is larger than a segment";
    NOT_ENOUGH_REPLICAS = 19, true, "too few replicas are in sync";
    NOT_ENOUGH_REPLICAS_AFTER_APPEND = 20, true, "the batch was written, but too few replicas are in sync";
    INVALID_REQUIRED_ACKS = 21, false, "acks must be 0, 1 or all";
    ILLEGAL_GENERATION = 22, false, "the group has gone on to another generation";
    INCONSISTENT_GROUP_PROTOCOL = 23, false, "the member shares no protocol with the group";
    INVALID_GROUP_ID = 24, false, "the group's name is not valid";
    UNKNOWN_MEMBER_ID = 25, false, "the group has no such member";
    INVALID_SESSION_TIMEOUT = 26, false, "the session timeout lies outside the range that the broker accepts";
    REBALANCE_IN_PROGRESS = 27, false, "the group is rebalancing, and the member must join again";
    INVALID_COMMIT_OFFSET_SIZE = 28, false, "the coordinator has no room for the commit";
    TOPIC_AUTHORIZATION_FAILED = 29, false, "access to the topic is denied";
    GROUP_AUTHORIZATION_FAILED = 30, false, "access to the group is denied";
    CLUSTER_AUTHORIZATION_FAILED = 31, false, "access to the cluster is denied";
    INVALID_TIMESTAMP = 32, false, "a timestamp lies outside the range that the topic accepts";
    UNSUPPORTED_SASL_MECHANISM = 33, false, "the broker does not offer this SASL mechanism";
    ILLEGAL_SASL_STATE = 34, false, "the request does not fit the state of the login";
    UNSUPPORTED_VERSION = 35, false, "the broker does not serve this version of the request";
    TOPIC_ALREADY_EXISTS = 36, false, "the topic exists already";
    INVALID_PARTITIONS = 37, false, "the number of partitions is not valid";
    INVALID_REPLICATION_FACTOR = 38, false, "the replication factor is not valid";
    INVALID_REPLICA_ASSIGNMENT = 39, false, "the replica assignment is not valid";
    INVALID_CONFIG = 40, false, "the configuration is not valid";
    NOT_CONTROLLER = 41, true, "this broker is not the controller";
    INVALID_REQUEST = 42, false, "the request is not valid";
    UNSUPPORTED_FOR_MESSAGE_FORMAT = 43, false, "the record format does not allow this request";
    POLICY_VIOLATION = 44, false, "a policy of the cluster forbids this";
    OUT_OF_ORDER_SEQUENCE_NUMBER = 45, false, "the producer's sequence number is out of order";
    DUPLICATE_SEQUENCE_NUMBER = 46, false, "the producer's sequence number was seen before";
    INVALID_PRODUCER_EPOCH = 47, false, "the producer's epoch is stale";
    INVALID_TXN_STATE = 48, false, "the transaction's state does not allow this";
    INVALID_PRODUCER_ID_MAPPING = 49, false, "the transactional id does not have this producer id";
    INVALID_TRANSACTION_TIMEOUT = 50, false, "the transaction timeout is above the broker's limit";
    CONCURRENT_TRANSACTIONS = 51, true, "the last transaction is still being ended";
    TRANSACTION_COORDINATOR_FENCED = 52, false, "a newer coordinator has written a marker";
    TRANSACTIONAL_ID_AUTHORIZATION_FAILED = 53, false, "access to the transactional id is denied";
    SECURITY_DISABLED = 54, false, "ACLs are off on this broker";
    OPERATION_NOT_ATTEMPTED = 55, false, "another part of the request failed";
    KAFKA_STORAGE_ERROR = 56, true, "the partition's log directory is offline or full";
    LOG_DIR_NOT_FOUND = 57, false, "the broker has no such log directory";
    SASL_AUTHENTICATION_FAILED = 58, false, "the login was refused";
    UNKNOWN_PRODUCER_ID = 59, false, "the broker does not know the producer";
    NON_EMPTY_GROUP = 68, false, "the group has members";
    GROUP_ID_NOT_FOUND = 69, false, "no such group";
    FETCH_SESSION_ID_NOT_FOUND = 70, true, "no such fetch session";
    INVALID_FETCH_SESSION_EPOCH = 71, true, "the fetch session's epoch is wrong";
    LISTENER_NOT_FOUND = 72, true, "the leader has no listener of this name";
    TOPIC_DELETION_DISABLED = 73, false, "deleting topics is turned off";
    FENCED_LEADER_EPOCH = 74, true, "the client's leader epoch is older than the broker's";
    UNKNOWN_LEADER_EPOCH = 75, true, "the client's leader epoch is newer than the broker's";
    UNSUPPORTED_COMPRESSION_TYPE = 76, false, "this version of the request cannot carry the codec";
    STALE_BROKER_EPOCH = 77, false, "the broker's epoch is stale";
    OFFSET_NOT_AVAILABLE = 78, true, "the new leader's high watermark has not caught up";
    MEMBER_ID_REQUIRED = 79, false, "the member must join again with the id that it was given";
    PREFERRED_LEADER_NOT_AVAILABLE = 80, true, "the preferred leader cannot lead now";
    GROUP_MAX_SIZE_REACHED = 81, false, "the group or its coordinator is full";
    FENCED_INSTANCE_ID = 82, false, "another member has taken this instance id";
    ELIGIBLE_LEADERS_NOT_AVAILABLE = 83, true, "no replica can lead now";
    ELECTION_NOT_NEEDED = 84, true, "the partition has the leader that was asked for";
    NO_REASSIGNMENT_IN_PROGRESS = 85, false, "the partition is not being reassigned";
    GROUP_SUBSCRIBED_TO_TOPIC = 86, false, "the group is subscribed to the topic";
    INVALID_RECORD = 87, false, "a record or batch is not valid";
    UNSTABLE_OFFSET_COMMIT = 88, true, "a transaction has yet to decide the offset";
    THROTTLING_QUOTA_EXCEEDED = 89, true, "a quota is used up";
    PRODUCER_FENCED = 90, false, "a newer producer has the same transactional id";
    RESOURCE_NOT_FOUND = 91, false, "the request names something that does not exist";
    DUPLICATE_RESOURCE = 92, false, "the request names something twice";
    UNACCEPTABLE_CREDENTIAL = 93, false, "the credential cannot be accepted";
    INVALID_UPDATE_VERSION = 95, false, "the state changed meanwhile";
    UNKNOWN_TOPIC_ID = 100, true, "no topic has this id";
    BROKER_ID_NOT_REGISTERED = 102, false, "no broker has this id";
    INCONSISTENT_TOPIC_ID = 103, true, "the topic's id has changed";
    INCONSISTENT_CLUSTER_ID = 104, false, "the node belongs to another cluster";
    TRANSACTIONAL_ID_NOT_FOUND = 105, false, "no such transactional id";
    FENCED_MEMBER_EPOCH = 110, false, "the member must give up its partitions and join again";
    UNRELEASED_INSTANCE_ID = 111, false, "another member still holds this instance id";
    UNSUPPORTED_ASSIGNOR = 112, false, "the broker has no such assignor";
    STALE_MEMBER_EPOCH = 113, false, "the member's epoch is stale";
    MISMATCHED_ENDPOINT_TYPE = 114, false, "the request was meant for another kind of endpoint";
    UNSUPPORTED_ENDPOINT_TYPE = 115, false, "the kind of endpoint is unknown";
    TRANSACTION_ABORTABLE = 120, false, "the transaction cannot go on, and must be aborted";
    INVALID_REGULAR_EXPRESSION = 128, false, "the subscription's pattern is not valid";
}
