//! What a follower and its leader say to each other about one partition.
//!
//! Invariant: these types are a wire format. Within a version none is altered or reordered.

use larch_protocol::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

/// Where a follower's log stands, and its request for what comes next. It is sent again, under the
/// same serial, as more of the log is synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The epoch of the leader that it is meant for.
    pub leader_epoch: LeaderEpoch,
    /// Rises with each fetch, which is answered once.
    pub serial: u64,
    /// The log's first offset.
    pub start: Offset,
    /// All before this is as safe as the topic's durability asks.
    pub stored_end: Offset,
    /// The offset after its last.
    pub end: Offset,
    /// The leader epoch of its last record, if it holds any.
    pub last_epoch: Option<LeaderEpoch>,
    /// How far it has been compacted.
    pub compacted_end: Offset,
    /// Whether it wants records. A follower in a full directory only keeps up with trims.
    pub has_room: bool,
    /// From a follower that wants to join the in-sync set, the partition epoch that it knows. So a
    /// position from before it was dropped cannot bring it back.
    pub joining_at: Option<u32>,
}

/// A leader's answer to a [`Position`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// The position's.
    pub leader_epoch: LeaderEpoch,
    /// The position's.
    pub serial: u64,
    /// The leader's first offset.
    pub start: Offset,
    /// Its high watermark.
    pub committed: Offset,
    /// How far every replica has compacted, so that tombstones may go.
    pub compacted_everywhere: Offset,
    /// What the follower is to do.
    pub verdict: Verdict,
    /// How long it is to wait before its next fetch.
    pub rest_ms: u32,
}

/// What a leader makes of a follower's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// It agrees with the leader's. The fetch stays open.
    News,
    /// It agrees, and these records come next. There are none if they could not be read.
    Records,
    /// The leader's last epoch that is no newer than the follower's ends here (KIP-279).
    Diverged {
        /// That epoch.
        epoch: LeaderEpoch,
        /// The offset after its last.
        end: Offset,
    },
    /// It cannot be joined to the leader's. The follower starts again at the leader's start.
    Restart,
    /// It agrees, and the offsets that come next are damaged at the leader, which has found no copy.
    Hole {
        /// The first of them.
        start: Offset,
        /// The offset after their last.
        end: Offset,
        /// The epoch in which they were written.
        epoch: LeaderEpoch,
    },
}
