//! Larch's own admin request, for what Kafka's protocol cannot say.
//!
//! It travels like any Kafka request, under a key that Kafka will not reach. Each body is one byte
//! string of JSON, whose readers pass over fields that they do not know.

use kafka_wire_core::{EncodeTarget, Encoder, VersionRange};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::wire::{
    ApiDescriptor, ApiKey, ApiVersion, DecodeError, Decoder, EncodeError, KafkaDecode, KafkaEncode,
    KafkaMessage, KafkaRequest, KafkaResponse, MessageDescriptor, MessageDirection,
    RequestResponsePair, RetainedFootprint, RetainedSize,
};
use crate::{ErrorCode, NodeId, Offset, PartitionIndex};

const KEY: i16 = 31_000;
const VERSIONS: VersionRange = VersionRange::new(0, 0);

/// What a broker is asked to do. A directory is named by its absolute path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Command {
    /// Changes nothing.
    ListDirs,
    /// Brings a directory back, and ends a drain. With `new`, an empty disk takes its place.
    OnlineDir { path: String, new: bool },
    /// Takes a directory offline until it is brought back by [`Command::OnlineDir`].
    OfflineDir { path: String },
    /// Moves every replica to the broker's other directories.
    DrainDir { path: String },
    /// Gives up an offline directory and its data.
    ForgetDir { path: String },
    /// Begins a new pass of a directory's scrubber.
    ScrubDir { path: String },
    /// Gives up the damaged records between two offsets, both included, of a partition that the
    /// broker leads.
    Discard { topic: String, partition: PartitionIndex, first_offset: Offset, last_offset: Offset },
    /// Moves a replica to another of the broker's directories.
    MoveReplica { topic: String, partition: PartitionIndex, path: String },
    /// Ends a replica's move, if it has one.
    CancelMove { topic: String, partition: PartitionIndex },
    /// Makes an in-sync replica lead under a new leader epoch, or with `unclean` any replica of a
    /// partition that has no leader. Without `leader`, it is the asked broker's.
    Elect {
        topic: String,
        partition: PartitionIndex,
        leader: Option<NodeId>,
        #[serde(default)]
        unclean: bool,
    },
    /// Changes nothing, and fills in [`Outcome::cluster`].
    DescribeCluster,
    /// Makes a learner a voter.
    AddVoter { node: NodeId },
    /// Makes a voter a learner.
    RemoveVoter { node: NodeId },
    /// Keeps new replicas off a broker, and begins to move its own away.
    DrainBroker { node: NodeId },
    /// Lets a broker take replicas again.
    UndrainBroker { node: NodeId },
    /// Drains a broker if it has replicas, and else drops it from the cluster.
    RemoveBroker { node: NodeId },
    /// Begins the moves that even the brokers out, or only plans them.
    Rebalance { dry_run: bool },
    /// Raises the cluster's format version, by default to the newest, and fills in
    /// [`Outcome::cluster`].
    Upgrade { version: Option<u16> },
}

/// The outcome of a [`Command`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// Why it was refused, if it was.
    pub error: ErrorCode,
    /// The same, for people.
    pub message: Option<String>,
    /// The broker's directories, after the command.
    pub dirs: Vec<Dir>,
    /// The cluster as its controller sees it, for the commands that say so.
    #[serde(default)]
    pub cluster: Option<Cluster>,
    /// The moves of a drain, a removal or a rebalance.
    #[serde(default)]
    pub moves: Vec<PartitionMove>,
}

/// A change to a partition's brokers, or only to their order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PartitionMove {
    /// Its topic.
    pub topic: String,
    /// Its number.
    pub partition: PartitionIndex,
    /// The brokers that it had.
    pub from: Vec<NodeId>,
    /// Those that it is to have, the preferred leader first.
    pub to: Vec<NodeId>,
}

/// A cluster's nodes, and the partitions that need attention.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Cluster {
    /// Its id.
    pub id: String,
    /// The newest format that its nodes may write or send.
    pub format_version: u16,
    /// The voter that leads the metadata.
    pub controller: NodeId,
    /// Its voters and learners, by id.
    pub nodes: Vec<Node>,
    /// How many partitions it has.
    pub partitions: u64,
    /// How many of them have no leader.
    pub leaderless: u64,
    /// How many have a replica that is outside the in-sync set, or doubted.
    pub under_replicated: u64,
}

/// A node of a cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Node {
    /// Its id.
    pub id: NodeId,
    /// Where its peers reach it; empty if it has no cluster listener.
    pub address: String,
    /// Whether it votes. If not, it is a learner.
    pub voter: bool,
    /// Whether its broker is unregistered, stopped or silent, and so leads nothing.
    pub fenced: bool,
    /// Whether it is in touch with the controller, and holds the current metadata.
    pub caught_up: bool,
    /// Whether it cannot write its metadata, for lack of room.
    pub metadata_full: bool,
    /// Whether its broker is being emptied.
    pub draining: bool,
    /// How many replicas it has.
    pub replicas: u64,
    /// How many of them lead.
    pub leads: u64,
}

/// A log directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Dir {
    /// Its broker.
    pub broker: NodeId,
    /// Its absolute path.
    pub path: String,
    /// `online`, `full`, `draining` or `offline`.
    pub state: String,
    /// Why it is full or offline.
    pub reason: Option<String>,
    /// Whether it is being opened, or its logs recovered.
    pub recovering: bool,
    /// The size of its volume, unless it is offline.
    pub total_bytes: Option<u64>,
    /// The free room there.
    pub free_bytes: Option<u64>,
    /// The replicas that the metadata places in it.
    pub replicas: Vec<DirReplica>,
    /// Its ranges of records that cannot be served.
    pub damage: Vec<DamagedRange>,
    /// Whether a repair is under way. Its range may have left `damage` already.
    pub repairing: bool,
    /// What repairs have put into it since its broker started.
    pub repaired_bytes: u64,
    /// Its scrubber, unless it is offline.
    pub scrub: Option<Scrub>,
}

/// How far a directory's scrubber is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Scrub {
    /// Whether a pass is under way.
    pub running: bool,
    /// How much that pass has read.
    pub read_bytes: u64,
    /// How much it has to read in all.
    pub total_bytes: u64,
    /// When the last whole pass ended, in milliseconds since 1970.
    pub finished_ms: Option<i64>,
}

/// A replica in a log directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DirReplica {
    /// Its topic.
    pub topic: String,
    /// Its partition.
    pub partition: PartitionIndex,
    /// The size of its segments; zero if that is not known.
    pub bytes: u64,
    /// The directory that it is moving to.
    pub moving_to: Option<String>,
    /// How much of it has been copied there.
    pub moved_bytes: u64,
    /// Why its last move was given up, if it was.
    pub move_failure: Option<String>,
    /// Where it is being made again, because this directory died: another's path, or `broker N`.
    pub rebuilding_to: Option<String>,
}

/// Records that cannot be served.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DamagedRange {
    /// The broker that has the replica.
    pub broker: NodeId,
    /// Its topic.
    pub topic: String,
    /// Its partition.
    pub partition: PartitionIndex,
    /// The first offset that is lost.
    pub first_offset: Offset,
    /// The last one.
    pub last_offset: Offset,
    /// `checksum`, `unreadable` or `missing`.
    pub cause: String,
    /// Whether the records can come back.
    pub outlook: Outlook,
}

/// What is to become of a [`DamagedRange`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outlook {
    /// No replica has a good copy.
    Lost,
    /// A replica that may have one is away.
    Waiting,
    /// The other replicas are being asked for it.
    Repairing,
    /// The broker is of another release.
    #[default]
    #[serde(other)]
    Unknown,
}

impl Outlook {
    /// Its name in JSON.
    pub fn name(self) -> &'static str {
        ["lost", "waiting", "repairing", "unknown"][self as usize]
    }
}

/// A body of JSON. It is parsed apart from the frame, so that a command from a newer release gets
/// an answer rather than a closed connection.
macro_rules! json_message {
    ($(#[$doc:meta])* $name:ident($content:ty), $descriptor:ident, $direction:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $name(bytes::Bytes);

        const $descriptor: MessageDescriptor =
            MessageDescriptor::new(KEY, stringify!($name), MessageDirection::$direction, VERSIONS, None);

        impl $name {
            /// Wraps its content.
            pub fn new(content: &$content) -> Self {
                Self(serde_json::to_vec(content).expect("it has only strings for keys").into())
            }

            /// Its content, or why that cannot be read.
            pub fn content(&self) -> Result<$content, String> {
                parse(&self.0)
            }
        }

        impl KafkaEncode for $name {
            fn encode<T: EncodeTarget>(&self, to: &mut Encoder<T>, _: ApiVersion) -> Result<(), EncodeError> {
                to.write_bytes(&self.0)
            }
        }

        impl KafkaDecode for $name {
            fn decode(from: &mut Decoder, _: ApiVersion) -> Result<Self, DecodeError> {
                from.read_bytes().map(Self)
            }
        }

        impl RetainedSize for $name {
            fn retained_size(&self) -> RetainedFootprint {
                self.0.retained_size()
            }
        }

        impl KafkaMessage for $name {
            const NAME: &'static str = stringify!($name);
            const SUPPORTED_VERSIONS: VersionRange = VERSIONS;
            const FLEXIBLE_VERSIONS: Option<VersionRange> = None;
        }
    };
}

json_message! {
    /// Carries a [`Command`].
    LarchAdminRequest(Command), REQUEST, Request
}
json_message! {
    /// Carries an [`Outcome`].
    LarchAdminResponse(Outcome), RESPONSE, Response
}

/// Its key and versions.
pub const LARCH_ADMIN_API_DESCRIPTOR: ApiDescriptor =
    ApiDescriptor::new(KEY, &REQUEST, &RESPONSE, VERSIONS, None, false);

impl KafkaRequest for LarchAdminRequest {
    const API_KEY: ApiKey = ApiKey::new(KEY);
    const API_DESCRIPTOR: &'static ApiDescriptor = &LARCH_ADMIN_API_DESCRIPTOR;
}

impl KafkaResponse for LarchAdminResponse {
    const API_KEY: ApiKey = ApiKey::new(KEY);
}

impl RequestResponsePair for LarchAdminRequest {
    type Response = LarchAdminResponse;
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|cause| cause.to_string())
}
