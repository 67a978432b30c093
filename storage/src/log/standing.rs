//! What replication knows of a log: how far it is committed, and whether it may have lost records.
//!
//! Invariant: `start <= committed <= end`, and only a truncation lowers `committed`. Nothing here
//! waits for the disk.

use std::sync::atomic::Ordering::SeqCst;

use larch_protocol::{LeaderEpoch, Offset};

use super::{Log, Mark};

/// A log at one moment, as its leader or its followers need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    /// The first offset that may be read.
    pub start: Offset,
    /// The high watermark, as far as this replica knows it.
    pub committed: Offset,
    /// All before this is as safe as the topic's durability asks.
    pub stored_end: Offset,
    /// The offset that the next record gets.
    pub end: Offset,
    /// The leader epoch of the last record, if it holds any.
    pub last_epoch: Option<LeaderEpoch>,
}

impl Log {
    /// Where it stands.
    pub fn standing(&self) -> Standing {
        let view = self.view.read();
        let (start, end) = (view.start, view.end.offset);
        Standing {
            start,
            committed: view.committed.max(start),
            stored_end: if view.config.sync_appends { view.durable.offset } else { end },
            end,
            last_epoch: (end > start).then(|| view.epochs.epoch_at(Offset(end.0 - 1))).flatten(),
        }
    }

    /// The high watermark, as far as this replica knows it. It outlasts a restart, less the last
    /// second's progress.
    pub fn committed(&self) -> Offset {
        let view = self.view.read();
        view.committed.max(view.start)
    }

    /// Both as of one generation.
    pub(crate) fn mark_and_committed(&self) -> (Mark, Offset) {
        let view = self.view.read();
        (view.durable, view.committed)
    }

    /// Raises the high watermark, at most to the log's end. Returns whether it moved.
    pub fn commit(&self, offset: Offset) -> bool {
        let mut view = self.view.write();
        let (before, after) = (view.committed, offset.min(view.end.offset));
        view.committed = before.max(after);
        view.transactions.commit(after);
        (after > before).then(|| self.stir()).is_some()
    }

    /// See [`EpochCache::end_of`](super::EpochCache::end_of).
    pub fn end_of_epoch(&self, asked: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        let view = self.view.read();
        view.epochs.end_of(asked, view.end.offset)
    }

    /// The leader epoch in which the record at `offset` was written.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.view.read().epochs.epoch_at(offset)
    }

    /// Whether it may lack records that it once counted as stored: recovery cut a tail that was
    /// perhaps synced, or the log is not synced and was not stopped cleanly. This outlasts
    /// restarts, until [`Log::clear_doubt`].
    pub fn is_doubted(&self) -> bool {
        self.view.read().doubted
    }

    /// Says that the doubt is recorded elsewhere. A crash before the next checkpoint brings it back.
    pub fn clear_doubt(&self) {
        let mut view = self.view.write();
        if std::mem::take(&mut view.doubted) && view.config.sync_appends {
            self.location.unsaved.store(true, SeqCst);
        }
    }

    /// Carries on from the frozen log that this one is a whole copy of.
    pub fn take_over_from(&self, source: &Log) {
        let compacted_everywhere = source.compacted_everywhere();
        let (committed, doubted, following) = {
            let source = source.view.read();
            (source.committed, source.doubted, source.following)
        };
        let mut view = self.view.write();
        (view.committed, view.doubted) = (committed.min(view.end.offset), doubted);
        view.following = following;
        view.compacted_everywhere = compacted_everywhere;
    }
}
