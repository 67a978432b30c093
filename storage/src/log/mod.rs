//! One replica's log: segments of batches, with the epochs, producers and transactions in them.
//!
//! Invariants:
//! - `start <= end` and `synced <= durable <= end`. Only a truncation lowers any of them.
//! - After a failed write or sync no position moves, and nothing is accepted, until the log has
//!   been opened again. Reads go on.
//! - Locks are taken in the order `keeper`, `syncing`, `writer`, `view`. Readers take only `view`,
//!   which is never held across I/O.

mod append;
mod cache;
mod checkpoint;
mod compact;
mod contents;
mod copy;
mod draft;
mod epochs;
mod follow;
mod fresh;
mod index;
pub(crate) mod inspect;
mod ledger;
pub(crate) mod location;
mod lookup;
mod manifest;
mod outcomes;
mod producers;
mod recover;
mod region;
mod repair;
mod replay;
mod scan;
mod schedule;
mod segment;
mod staging;
mod standing;
mod swap;
mod tail;
mod transactions;
mod trim;
mod truncate;
mod verify;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use larch_protocol::batch::Header;
use larch_protocol::{LeaderEpoch, Offset};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub use cache::CacheLimits;
pub(crate) use cache::Caches;
pub use compact::{Compaction, CompactionConfig, History};
pub use copy::{Copier, Piece, Progress};
pub use epochs::EpochCache;
pub use follow::CopyError;
pub use lookup::{Patience, ReadError, ReadLimits, Slice, TimedOffset};
pub use manifest::{Cause, Damage, Extent, Generation, Manifest, Mark, ReplicaName};
pub use producers::{ProducerState, SequenceError};
pub(crate) use recover::Hints;
pub use region::{FileReadError, Region, RegionError};
pub use repair::{Gift, Need, Patch, Repair};
pub(crate) use replay::replay;
pub use staging::Staging;
pub use standing::Standing;
pub use swap::RewriteError;
pub use transactions::OpenTransaction;

use crate::{IoError, StorageError, Trouble};
use checkpoint::Keeper;
use location::Location;
use producers::Producers;
use segment::Segment;
use transactions::Transactions;

/// A topic's settings, as far as its logs need them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogConfig {
    /// A segment rolls before it would pass this size.
    pub segment_bytes: u32,
    /// A segment rolls once its first append is this old.
    pub segment_ms: i64,
    /// Old segments go while the log would stay at least this large without them.
    pub retention_bytes: Option<u64>,
    /// A segment goes once its newest record is this old.
    pub retention_ms: Option<i64>,
    /// Whether every append is followed by a sync.
    pub sync_appends: bool,
    /// Whether appends go on when only the volume's reserve is left.
    pub uses_reserve: bool,
    /// `Some` if only the last record of each key is kept.
    pub compaction: Option<CompactionConfig>,
}

impl Default for LogConfig {
    fn default() -> Self {
        LogConfig {
            segment_bytes: 1 << 30,
            segment_ms: i64::MAX,
            retention_bytes: None,
            retention_ms: None,
            sync_appends: true,
            uses_reserve: false,
            compaction: None,
        }
    }
}

/// Where a batch is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Appended {
    /// Its first offset.
    pub base: Offset,
    /// The offset after its last.
    pub end: Offset,
    /// The broker's timestamp, if it carries one.
    pub append_time_ms: Option<i64>,
}

impl Appended {
    fn of(header: &Header) -> Appended {
        let append_time_ms = header.is_log_append_time().then_some(header.max_timestamp);
        Appended { base: header.base_offset, end: header.end_offset(), append_time_ms }
    }
}

/// A log's offsets at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Positions {
    /// The first offset that may be read.
    pub start: Offset,
    /// All before this is on the device, if only in the journal.
    pub durable_end: Offset,
    /// The offset that the next record gets.
    pub end: Offset,
}

/// Why a log was not changed.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum LogError {
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error("the log takes nothing until it has been recovered, after this: {0}")]
    Failed(StorageError),
    #[error("the log was deleted, moved or closed")]
    Closed,
    #[error("the log is being moved to another directory")]
    Frozen,
    #[error("leader epoch {0} is not the log's current one")]
    Fenced(LeaderEpoch),
    #[error(transparent)]
    Sequence(#[from] SequenceError),
    #[error(transparent)]
    Copy(#[from] CopyError),
    #[error("offset {requested} lies past the log's end, {end}")]
    OutOfRange { requested: Offset, end: Offset },
}

impl From<IoError> for LogError {
    fn from(error: IoError) -> Self {
        LogError::Storage(error.into())
    }
}

/// One replica's log. Methods block on the disk unless they say otherwise.
pub struct Log {
    name: ReplicaName,
    location: Arc<Location>,
    keeper: Mutex<Keeper>,
    syncing: Mutex<()>,
    /// Held across a write, so that appends go one at a time.
    writer: Mutex<Producers>,
    view: RwLock<View>,
    /// Set while a move finishes.
    frozen: AtomicBool,
    stirred: AtomicBool,
    /// Rises as a repair begins and as it ends, so it is odd during one.
    repairs: AtomicU64,
    failure: OnceLock<StorageError>,
    observer: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// What readers see.
struct View {
    config: LogConfig,
    /// Never empty; the last one takes the appends.
    segments: Vec<Arc<Segment>>,
    start: Offset,
    end: Mark,
    /// All before this is on the device, in a segment or in the journal.
    durable: Mark,
    /// All before this is on the device in its segment.
    synced: Mark,
    /// The last bytes before `end`, or none.
    recent: Vec<u8>,
    epochs: EpochCache,
    /// Changed only under `writer`, but for what a commit forgets.
    transactions: Transactions,
    committed: Offset,
    doubted: bool,
    /// Whether it takes a leader's batches rather than producers'.
    following: bool,
    history: History,
    compacted_everywhere: Offset,
}

impl View {
    fn active(&self) -> &Arc<Segment> {
        self.segments.last().expect("a log always keeps one segment")
    }

    /// The segments from the one with this base offset on.
    fn segments_from(&self, base: Offset) -> &[Arc<Segment>] {
        &self.segments[self.segments.partition_point(|segment| segment.base < base)..]
    }

    /// The segments that hold `offset` or later ones.
    fn segments_past(&self, offset: Offset) -> &[Arc<Segment>] {
        &self.segments[self.segments.partition_point(|segment| segment.end() <= offset)..]
    }
}

/// None of these waits for the disk.
impl Log {
    /// Whose log it is.
    pub fn name(&self) -> &ReplicaName {
        &self.name
    }

    /// Its offsets.
    pub fn positions(&self) -> Positions {
        let view = self.view.read();
        Positions { start: view.start, durable_end: view.durable.offset, end: view.end.offset }
    }

    /// The end of what has been synced.
    pub fn durable_mark(&self) -> Mark {
        self.view.read().durable
    }

    /// The bytes in its segments.
    pub fn size_bytes(&self) -> u64 {
        self.view.read().segments.iter().map(|segment| segment.bytes()).sum()
    }

    /// The ranges that cannot be served, in order.
    pub fn damage(&self) -> Vec<Damage> {
        let view = self.view.read();
        let all = view.segments.iter().flat_map(|it| it.contents.read().extent.damage.clone());
        all.filter(|damage| damage.offsets.end > view.start).collect()
    }

    /// Whether any of these offsets is known to be damaged.
    pub fn is_damaged_in(&self, offsets: Range<Offset>) -> bool {
        let overlaps =
            |it: &Damage| it.offsets.start < offsets.end && offsets.start < it.offsets.end;
        let view = self.view.read();
        let mut holders =
            view.segments_past(offsets.start).iter().take_while(|it| it.base < offsets.end);
        holders.any(|segment| segment.contents.read().extent.damage.iter().any(overlaps))
    }

    /// Its leader epochs.
    pub fn epochs(&self) -> EpochCache {
        self.view.read().epochs.clone()
    }

    /// Its settings.
    pub fn config(&self) -> LogConfig {
        self.view.read().config
    }

    /// Changes its settings.
    pub fn configure(&self, config: LogConfig) {
        self.view.write().config = config;
    }

    /// Has `changed` called whenever a position moves or the log stops. Only the first call counts.
    pub fn observe(&self, changed: impl Fn() + Send + Sync + 'static) {
        self.observer.get_or_init(|| Box::new(changed));
    }

    /// `Ok` while the log takes appends.
    pub fn check_open(&self) -> Result<(), LogError> {
        match self.failure.get() {
            _ if self.location.is_retired() => Err(LogError::Closed),
            Some(cause) => Err(LogError::Failed(cause.clone())),
            None => Ok(()),
        }
    }

    /// Ends the log without syncing it. A call that is under way may still finish.
    pub fn close(&self) {
        self.location.retire();
        let segments = self.view.read().segments.clone();
        segments.iter().for_each(|segment| segment.retire());
        self.notify();
    }

    /// `Ok` while the log may change. The caller holds `writer`.
    fn check_thawed(&self) -> Result<(), LogError> {
        self.check_open()?;
        if self.frozen.load(Ordering::SeqCst) { Err(LogError::Frozen) } else { Ok(()) }
    }

    /// Has the directory look at it soon. An idle log is left alone.
    pub(crate) fn stir(&self) {
        if !self.stirred.swap(true, Ordering::SeqCst) {
            self.location.caches.stirred.lock().push(self.name.id);
        }
    }

    /// Comes before the directory looks.
    pub(crate) fn calm(&self) {
        self.stirred.store(false, Ordering::SeqCst);
    }

    fn notify(&self) {
        self.stir();
        self.observer.get().inspect(|changed| changed());
    }

    /// Fails closed.
    fn fail(&self, cause: impl Into<StorageError>) -> LogError {
        if self.location.is_retired() {
            return LogError::Closed;
        }
        let cause = cause.into();
        self.failure.get_or_init(|| cause.clone());
        self.notify();
        cause.into()
    }

    /// For a step that leaves the log whole when it fails: only the disk's own trouble ends it.
    fn stumble(&self, cause: IoError) -> LogError {
        if cause.trouble() == Trouble::Disk { self.fail(cause) } else { cause.into() }
    }
}

impl Log {
    /// Waits for the changes that are under way. On a closed or failed log, none follows.
    pub fn settle(&self) {
        drop((self.keeper.lock(), self.syncing.lock(), self.writer.lock()));
    }
}

impl std::fmt::Debug for Log {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Log({})", self.location.folder().display())
    }
}
