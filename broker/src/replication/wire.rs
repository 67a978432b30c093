//! What crosses a follower's connection, after the greeting that gives its version.
//!
//! Each message is a four-byte length and one value in postcard. The follower sends a [`Hello`]
//! and then [`Positions`]. The leader sends [`Reply`]s, each followed by the records that it lists.
//! An empty list is a sign of life.
//!
//! Invariant: these types are a wire format. Within a version none is altered or reordered.

use std::io;
use std::time::Duration;

use larch_controller::Sender;
use larch_protocol::{ClusterId, DirId, NodeId, PartitionId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;

use crate::net::peers::read_frame;
use crate::replica::machine::{Answer, Position};

/// How many partitions one message lists at most.
pub const ENTRIES_MAX: usize = 1024;
const MESSAGE_BYTES_MAX: usize = 256 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub cluster: ClusterId,
    pub follower: Sender,
    /// Whom it means to reach. The connection replaces its last one for that directory.
    pub leader: NodeId,
    pub dir: DirId,
    /// How many bytes of records may be on their way to each of its directories.
    pub window_bytes: u32,
}

/// `None` says that the partition is no longer followed here.
pub type Positions = Vec<(PartitionId, Option<Position>)>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Each with the length of its records.
    Answers(Vec<(PartitionId, Answer, u32)>),
    /// Why the leader hangs up.
    Refused(String),
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).expect("its lengths are all known");
    let length = (bytes.len() - 4) as u32;
    bytes[..4].copy_from_slice(&length.to_be_bytes());
    bytes
}

pub async fn read<T: DeserializeOwned>(
    from: &mut (impl AsyncRead + Unpin),
    patience: Duration,
) -> io::Result<T> {
    let bytes = tokio::time::timeout(patience, read_frame(from, MESSAGE_BYTES_MAX)).await??;
    decode(&bytes)
}

/// Takes a message without its length. A malformed one is `InvalidData`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let problem = match postcard::take_from_bytes(bytes) {
        Ok((message, [])) => return Ok(message),
        Ok(_) => "bytes follow its end".into(),
        Err(cause) => cause.to_string(),
    };
    Err(io::Error::new(io::ErrorKind::InvalidData, format!("malformed peer message: {problem}")))
}
