//! What no segment can tell about its replica, and the positions that are known to be durable.

use std::ops::Range;

use larch_protocol::batch::Header;
use larch_protocol::{LeaderEpoch, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use super::History;
use crate::files::{COUNTER_MAX, Format};

/// A pebibyte, which no replica comes near.
const LOG_BYTES_MAX: u64 = 1 << 50;

/// Rises when a log is truncated or moved. Whatever speaks of an older one counts for nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation(pub u64);

impl Generation {
    /// The first generation of a new replica. It comes from the clock so that a replica made again
    /// cannot inherit the mark of the one before it.
    pub fn first(now_ms: i64) -> Generation {
        Generation(now_ms.unsigned_abs() << 16)
    }

    pub(crate) fn next(self) -> Generation {
        Generation(self.0 + 1)
    }
}

/// A place in a log, between two batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark {
    /// The log's generation.
    pub generation: Generation,
    /// The base offset of the segment.
    pub segment: Offset,
    /// The byte within it.
    pub position: u64,
    /// The offset of the next record.
    pub offset: Offset,
    /// No batch before the mark has a higher leader epoch.
    pub epoch: Option<LeaderEpoch>,
}

impl Mark {
    pub(crate) fn is_sound(&self) -> bool {
        self.position < LOG_BYTES_MAX
    }
}

/// Why a range of a segment cannot be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// Its bytes are not what was written.
    Checksum,
    /// The disk cannot read them.
    Unreadable,
    /// The file is gone, or ends before them.
    Missing,
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Cause::Checksum => "checksum",
            Cause::Unreadable => "unreadable",
            Cause::Missing => "missing",
        })
    }
}

/// A range of one segment that cannot be served. The batches around it can.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    /// The offsets that are lost.
    pub offsets: Range<Offset>,
    /// The bytes that held them.
    pub bytes: Range<u64>,
    /// What is wrong.
    pub cause: Cause,
}

impl Damage {
    pub(super) fn of_batch(position: u64, header: &Header) -> Damage {
        let bytes = position..position + header.batch_bytes as u64;
        Damage { offsets: header.base_offset..header.end_offset(), bytes, cause: Cause::Checksum }
    }
}

impl std::fmt::Display for Damage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Damage { offsets, bytes, cause } = self;
        let last = offsets.end.0.saturating_sub(1);
        write!(f, "offsets {} to {last}, bytes {} to {}", offsets.start, bytes.start, bytes.end)?;
        write!(f, " ({cause})")
    }
}

/// How much a segment holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// Its first offset, which names its files.
    pub base: Offset,
    /// The generation in which its file was made. With `base`, this tells it from a segment that
    /// had the same name before a truncation.
    pub born: Generation,
    /// How often compaction or repair has put a new file under its name.
    pub rewrites: u32,
    /// Whether any of its batches has no record.
    pub has_empty_batches: bool,
    /// How many entries its index has about transactions.
    pub ledger_entries: u32,
    /// Its length.
    pub bytes: u64,
    /// The offset after its last.
    pub end: Offset,
    /// Its largest record timestamp.
    pub max_timestamp: i64,
    /// The broker's clock at its first append.
    pub first_append_ms: i64,
    /// The broker's clock at its last append.
    pub last_append_ms: i64,
    /// What cannot be served, in order.
    pub damage: Vec<Damage>,
}

impl Extent {
    pub(crate) fn empty(base: Offset, born: Generation) -> Extent {
        Extent {
            base,
            born,
            rewrites: 0,
            has_empty_batches: false,
            ledger_entries: 0,
            bytes: 0,
            end: base,
            max_timestamp: larch_protocol::batch::NO_TIMESTAMP,
            first_append_ms: 0,
            last_append_ms: 0,
            damage: Vec::new(),
        }
    }
}

/// Which replica a folder holds. The name is for people; the id decides.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaName {
    /// The partition.
    pub id: PartitionId,
    /// Its topic's name.
    pub topic: String,
}

impl std::fmt::Display for ReplicaName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}", self.topic, self.id.index)
    }
}

/// A replica as of its last checkpoint. All that it lists was synced before it was written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Whose it is.
    pub replica: ReplicaName,
    /// The log's generation.
    pub generation: Generation,
    /// The first offset that may be read.
    pub start: Offset,
    /// The segments that will never grow.
    pub sealed: Vec<Extent>,
    /// The segment that was being written. It may have grown, and later ones may follow it.
    pub open: Extent,
    /// Whether recovery has cut a tail, and the controller has yet to hear of it.
    pub doubted: bool,
    /// How far it has been compacted.
    pub history: History,
}

impl Manifest {
    /// The two files are this name with `.0` and `.1`.
    pub const NAME: &str = "manifest";

    /// The end of what it lists.
    pub(crate) fn mark(&self) -> Mark {
        let Extent { base: segment, bytes: position, end: offset, .. } = self.open;
        Mark { generation: self.generation, segment, position, offset, epoch: None }
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = &Extent> {
        self.sealed.iter().chain([&self.open])
    }
}

impl Format for Manifest {
    const KIND: [u8; 4] = *b"MANI";
    const VERSION: u16 = 1;

    fn is_sound(&self) -> bool {
        let offsets = self.extents().flat_map(|extent| [extent.base, extent.end]);
        let bytes = self.extents().map(|extent| extent.bytes).fold(0, u64::saturating_add);
        offsets.is_sorted()
            && self.sealed.iter().all(|extent| extent.base < extent.end)
            && self.start <= self.open.end
            && self.generation.0 < COUNTER_MAX
            && bytes < LOG_BYTES_MAX
    }
}

/// State that follows from the batches before `end`, saved so that they need not be read again.
#[derive(Debug, Serialize, Deserialize)]
pub struct Snapshot<T> {
    /// The log's generation.
    pub generation: Generation,
    /// The first offset that the state leaves out.
    pub end: Offset,
    /// The state.
    pub state: T,
}

impl<T: Format> Format for Snapshot<T> {
    const KIND: [u8; 4] = T::KIND;
    const VERSION: u16 = T::VERSION;
}
