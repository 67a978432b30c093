//! When a pass is due, and what it may touch.

use std::sync::Arc;

use larch_protocol::Offset;

use super::keys::Keys;
use super::{Aborted, Compaction, Phase, Sieve};
use crate::log::segment::Segment;
use crate::log::swap::Lease;
use crate::log::trim::newest_ms;
use crate::log::{Log, LogError, RewriteError};

/// A compacted topic's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompactionConfig {
    /// A tombstone stays for this long after the first pass over it.
    pub tombstone_ms: i64,
    /// No segment with a younger record is touched.
    pub lag_min_ms: i64,
    /// A record that is this old makes a pass due.
    pub lag_max_ms: i64,
    /// So does this many thousandths of the bytes being new since the last pass.
    pub dirty_per_mille: u16,
}

impl Log {
    /// No key is in the log twice before this. Never waits for the disk.
    pub fn compacted_end(&self) -> Offset {
        self.view.read().history.end()
    }

    /// How far every replica is known to have compacted. Never waits for the disk.
    pub fn compacted_everywhere(&self) -> Offset {
        self.view.read().compacted_everywhere
    }

    /// Says that every replica has compacted up to here. Only then may a tombstone go: one that is
    /// away could otherwise come back with the key, and never hear that it was deleted.
    pub fn note_compacted_everywhere(&self, end: Offset) {
        let mut view = self.view.write();
        view.compacted_everywhere = view.compacted_everywhere.max(end.min(view.end.offset));
    }

    /// Rolls a compacted log whose last segment is overdue, even if nothing is appended.
    pub fn roll_for_compaction(&self, now_ms: i64) -> Result<(), LogError> {
        let is_due = || {
            let view = self.view.read();
            let age_ms =
                now_ms.saturating_sub(view.active().contents.read().extent.first_append_ms);
            let age_max_ms =
                view.config.compaction.map(|it| it.lag_max_ms.min(view.config.segment_ms));
            view.end.position > 0 && age_max_ms.is_some_and(|most| age_ms >= most)
        };
        if is_due() {
            let writer = self.writer.lock();
            self.check_thawed()?;
            if is_due() {
                self.roll()?;
            }
            drop(writer);
            self.checkpoint(now_ms)?;
        }
        Ok(())
    }

    /// No segment that ends by this has a transaction whose outcome may lie in damage.
    fn decided_end(&self) -> Offset {
        let Some(damage) = self.damage().into_iter().next() else { return Offset(u64::MAX) };
        let (start, dirty) = {
            let view = self.view.read();
            (view.start, view.segments_past(view.history.end()).to_vec())
        };
        let stops = |segment: &&Arc<Segment>| {
            segment.end() > damage.offsets.start || Aborted::find(self, segment, start).is_err()
        };
        dirty.iter().find(stops).map_or(damage.offsets.start, |segment| segment.base)
    }

    pub(super) fn note_pass(
        &self,
        lease: Lease,
        end: Offset,
        oldest_tombstone: Option<Offset>,
        now_ms: i64,
    ) -> Result<(), RewriteError> {
        let (mut keeper, location) = (self.keeper.lock(), &self.location);
        self.check_lease(lease)?;
        let mut manifest = keeper.manifest.clone();
        manifest.history.note(end, oldest_tombstone, now_ms);
        let stored = keeper.slots.store_both(&*location.disk, location.folder(), &manifest);
        stored.map_err(|cause| self.stumble(cause))?;
        self.view.write().history = manifest.history.clone();
        keeper.manifest = manifest;
        drop(keeper);
        self.notify();
        Ok(())
    }
}

impl Compaction {
    /// A pass, if one is due. Its table of keys takes at most `memory_bytes`.
    pub fn plan(log: &Arc<Log>, memory_bytes: usize, now_ms: i64) -> Option<Compaction> {
        let config = log.config().compaction?;
        let keeper = log.keeper.lock();
        let lease = Some(log.lease()).filter(|lease| !lease.is_a_repairs())?;
        let decided_end = log.decided_end();
        let view = log.view.read();
        let stable_end = view.last_stable(view.committed).min(decided_end);
        let is_cleanable = |segment: &&Arc<Segment>| {
            let extent = &segment.contents.read().extent;
            let is_young = now_ms.saturating_sub(newest_ms(extent)) < config.lag_min_ms;
            // A tombstone must not go while an older value may lie in a range that is passed over.
            extent.base < keeper.manifest.open.base
                && extent.end <= stable_end
                && extent.damage.is_empty()
                && !(is_young && config.lag_min_ms > 0)
        };
        let segments: Vec<_> = view.segments.iter().take_while(is_cleanable).cloned().collect();
        let (history, end) = (&view.history, segments.last()?.end());
        if end < history.end() {
            return None;
        }
        let noted_end = history.end().max(view.start).min(end);
        let dirty = &segments[segments.partition_point(|segment| segment.end() <= noted_end)..];
        let bytes = |segments: &[Arc<Segment>]| segments.iter().map(|it| it.bytes()).sum::<u64>();
        let is_due = dirty.first().is_some_and(|oldest| {
            bytes(dirty) * 1000 >= bytes(&segments) * u64::from(config.dirty_per_mille)
                || now_ms.saturating_sub(oldest.extent().first_append_ms) >= config.lag_max_ms
        });
        let expired_end = history.end_at(now_ms.saturating_sub(config.tombstone_ms));
        let purge_end = expired_end.min(view.compacted_everywhere);
        if !is_due && history.oldest_tombstone.is_none_or(|oldest| oldest >= purge_end) {
            return None;
        }

        let start = view.start;
        drop(view);
        let sieve = Sieve {
            keys: Keys::new(end - noted_end, memory_bytes),
            start,
            noted_end,
            purge_end,
            remembered: log.writer.lock().batches_before(end).collect(),
            oldest_tombstone: None,
        };
        let (log, cursor, phase) = (log.clone(), noted_end, Phase::Noting);
        Some(Compaction { log, lease, segments, cursor, sieve, phase })
    }
}
