//! Why a proposal is refused, and why a controller cannot run.

use std::path::PathBuf;

use larch_protocol::{ClusterId, ErrorCode, NodeId};
use larch_storage::StorageError;
use serde::{Deserialize, Serialize};

/// Why a proposal, or one item of it, was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    /// Kafka's code for it.
    pub code: ErrorCode,
    /// The cause, for people.
    pub message: String,
}

impl Rejection {
    /// A rejection with this code.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Rejection { code, message: message.into() }
    }
}

/// A [`Rejection`] from the name of a code and a format string.
macro_rules! rejection {
    ($code:ident, $($message:tt)+) => {
        $crate::Rejection::new(larch_protocol::ErrorCode::$code, format!($($message)+))
    };
}

/// Returns a [`Rejection`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($rejection:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::rejection!($($rejection)+));
        }
    };
}

pub(crate) use {rejection, require};

/// Why a controller cannot start, or cannot go on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ControllerError {
    /// The metadata directory cannot be used, or a log directory is not this node's.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// The metadata directory is empty, though a log directory shows that a cluster was formed.
    #[error(
        "the metadata directory {} is empty, but {} belongs to an existing cluster; mount or \
         restore the metadata directory or correct metadata_dir, or empty the log directories \
         if their data is not wanted",
        metadata_dir.display(),
        log_dir.display()
    )]
    MetadataMissing {
        /// The empty directory.
        metadata_dir: PathBuf,
        /// A log directory that has an identity.
        log_dir: PathBuf,
    },
    /// The nodes that this one was told to contact are not of its cluster.
    #[error(
        "this node belongs to cluster {own}, but {address} belongs to another cluster, {found}; \
         correct the list of voters, or empty this node's directories if their data is not wanted"
    )]
    ForeignCluster {
        /// The cluster that this node's directories belong to.
        own: ClusterId,
        /// One of the other nodes.
        address: String,
        /// Its cluster.
        found: ClusterId,
    },
    /// Another running node has this node's id.
    #[error("node id {node} is in use by the live node at {address}; give each its own node_id")]
    NodeIdInUse {
        /// The id.
        node: NodeId,
        /// Where the other node is.
        address: String,
    },
    /// The quorum was recovered on another node, so what this one holds is no longer valid.
    #[error(
        "the quorum was recovered without this node, as {address} shows; empty this node's \
         metadata directory, and it will join again as a learner"
    )]
    QuorumRecovered {
        /// A node of the recovered quorum.
        address: String,
    },
    /// There is no quorum to recover.
    #[error("{} holds no cluster's metadata; recover the quorum on a node that has it", .0.display())]
    NothingToRecover(PathBuf),
    /// Raft, or the thread that writes for it, stopped or did not start.
    #[error("the controller cannot run: {0}")]
    Stopped(String),
}
