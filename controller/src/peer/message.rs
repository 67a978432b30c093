//! What controllers send each other: a version in two bytes, then one value in postcard.
//!
//! Invariant: these types, and the stored ones in them, are a wire format. Within a version a
//! variant is never altered or reordered.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use larch_protocol::{BrokerEpoch, ClusterId, DirId, NodeId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::PEER_MESSAGE_BYTES_MAX;
use crate::store::format::{Entry, EntryId, Members, Snapshot, Vote, member_id};
use crate::{Command, Outcome, QuorumStatus, Rejection, Sender};

const VERSION: u16 = 1;

/// Who sends a message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    /// `None` if none of its directories has ever been in a cluster.
    pub cluster: Option<ClusterId>,
    pub node: NodeId,
    pub metadata_dir: DirId,
    /// `None` if it has no Raft state.
    pub lineage: Option<u64>,
    pub address: String,
}

impl Origin {
    pub fn id(&self) -> u64 {
        member_id(self.node, self.metadata_dir)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub from: Origin,
    /// The member that it is for, or `None` for whoever is at the address.
    pub to: Option<u64>,
    pub request: Request,
}

/// It travels in an `Option`, which is `None` from a node that has yet to open its directory.
#[derive(Serialize, Deserialize)]
pub struct Response {
    pub from: Origin,
    pub reply: Reply,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    Hello,
    Heartbeat { sender: Sender, metadata_full: bool },
    Raft(RaftRequest),
    Leader(LeaderRequest),
}

#[derive(Clone, Serialize, Deserialize)]
pub enum RaftRequest {
    Append { vote: Vote, previous: Option<EntryId>, entries: Vec<Entry>, commit: Option<EntryId> },
    Vote { vote: Vote, last: Option<EntryId>, trial: bool, handed_over: bool },
    Snapshot { vote: Vote, snapshot: Snapshot },
    TakeOver { vote: Vote, to: u64, last: Option<EntryId> },
}

#[derive(Clone, Serialize, Deserialize)]
pub enum LeaderRequest {
    /// Makes sure that the sender is a member, at its present address.
    Join,
    /// Asks for an index that covers all that has been acknowledged.
    Read,
    Write(Arc<Command>),
    Status,
    SetVoter(NodeId, bool),
    Remove(NodeId),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The request was not for this node to serve.
    Refused(String),
    /// Nothing was done, and asking again may help.
    Later(String),
    Rejected(Rejection),
    Hello(Greeting),
    /// The epoch of the broker's latest registration.
    Heartbeat(Option<BrokerEpoch>),
    Done,
    Conflict,
    /// The receiver's vote, which may be higher than the sender's.
    Vote {
        vote: Vote,
        granted: bool,
        last: Option<EntryId>,
    },
    /// An image shows what was asked for once it has reached this index.
    At(u64),
    Written(u64, Result<Outcome, Rejection>),
    Status(QuorumStatus),
    /// The live node at this address has the sender's node id.
    IdInUse(String),
    /// The broker that sent a heartbeat has been removed since it registered.
    Removed,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Greeting {
    /// The voters in its configuration.
    pub listed: BTreeSet<NodeId>,
    pub members: Members,
    pub leader_address: Option<String>,
}

pub fn encode(message: &impl Serialize) -> Result<Bytes, String> {
    let bytes = postcard::to_extend(message, VERSION.to_be_bytes().to_vec())
        .map_err(|cause| format!("cannot encode a peer message: {cause}"))?;
    require_bounded(&bytes).map(|()| bytes.into())
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    require_bounded(bytes)?;
    let (version, body) = bytes.split_first_chunk().ok_or("malformed peer message: no version")?;
    match u16::from_be_bytes(*version) {
        VERSION => match postcard::take_from_bytes(body) {
            Ok((message, [])) => Ok(message),
            Ok(_) => Err("malformed peer message: bytes follow its end".into()),
            Err(cause) => Err(format!("malformed peer message: {cause}")),
        },
        found => Err(format!(
            "a peer message has version {found}, and this release knows only version {VERSION}"
        )),
    }
}

/// How many bytes a value takes in a message.
pub fn size_of(value: &impl Serialize) -> usize {
    postcard::experimental::serialized_size(value).unwrap_or(usize::MAX)
}

fn require_bounded(bytes: &[u8]) -> Result<(), String> {
    match bytes.len() {
        ..=PEER_MESSAGE_BYTES_MAX => Ok(()),
        length => Err(format!(
            "a peer message has {length} bytes, and at most {PEER_MESSAGE_BYTES_MAX} are allowed"
        )),
    }
}
