//! Moving a log's start: on request, and by retention.
//!
//! Invariant: both copies of the manifest hold the new start before any reader sees it and before
//! any file is unlinked.

use larch_protocol::Offset;

use super::checkpoint::Keeper;
use super::location::{CUT, INDEX, INDEX_DRAFT, Location, SEGMENT, parse_segment_file};
use super::manifest::{Extent, Manifest};
use super::{Log, LogError};
use crate::disk::Entry;
use crate::files::if_present;
use crate::{IoError, Op};

impl Log {
    /// Gives up the records before `start`, and returns the log's start.
    pub fn trim(&self, start: Offset, now_ms: i64) -> Result<Offset, LogError> {
        self.trim_as(&mut self.keeper.lock(), start, now_ms)
    }

    /// Deletes the oldest segments that retention no longer keeps and that end by `limit`.
    pub fn apply_retention(&self, limit: Offset, now_ms: i64) -> Result<(), LogError> {
        let Some(start) = self.retained_from(limit, now_ms) else { return Ok(()) };
        self.expire_before(start, now_ms)
    }

    /// As [`Log::trim`], but frees what room it can before it needs any.
    pub fn expire_before(&self, start: Offset, now_ms: i64) -> Result<(), LogError> {
        let mut keeper = self.keeper.lock();
        // Sealed segments go without a checkpoint, for which a full volume may have no room.
        let sealed_end = keeper.manifest.open.base;
        self.trim_as(&mut keeper, start.min(sealed_end), now_ms)?;
        self.trim_as(&mut keeper, start, now_ms).map(drop)
    }

    fn retained_from(&self, limit: Offset, now_ms: i64) -> Option<Offset> {
        let mut remaining_bytes = self.size_bytes();
        let view = self.view.read();
        let mut start = None;
        for segment in &view.segments {
            let extent = &segment.contents.read().extent;
            remaining_bytes = remaining_bytes.saturating_sub(extent.bytes);
            let age_ms = now_ms.saturating_sub(newest_ms(extent));
            let idle_ms = now_ms.saturating_sub(extent.last_append_ms);
            let is_due = |most: i64| age_ms > most && idle_ms.max(0) >= grace_ms(most);
            let too_old = view.config.retention_ms.is_some_and(is_due);
            let surplus = view.config.retention_bytes.is_some_and(|kept| remaining_bytes >= kept);
            if extent.end == extent.base || extent.end > limit || !(too_old || surplus) {
                break;
            }
            start = Some(extent.end);
        }
        start
    }

    fn trim_as(&self, keeper: &mut Keeper, start: Offset, now_ms: i64) -> Result<Offset, LogError> {
        let start = {
            let _writer = self.writer.lock();
            self.check_thawed()?;
            let (old_start, end) = (keeper.manifest.start, self.view.read().end);
            if start > end.offset {
                return Err(LogError::OutOfRange { requested: start, end: end.offset });
            }
            if start == end.offset && end.segment < start {
                self.roll()?;
            }
            start.max(old_start)
        };
        let first_kept = {
            let view = self.view.read();
            let first_kept = view.segments_past(start).first().unwrap_or(view.active()).base;
            if (start, first_kept) == (view.start, view.segments[0].base) {
                return Ok(start);
            }
            first_kept
        };
        if start > keeper.manifest.open.end || first_kept > keeper.manifest.open.base {
            self.checkpoint_as(keeper, now_ms)?;
        }

        let mut manifest = Manifest { start, ..keeper.manifest.clone() };
        manifest.sealed.retain(|extent| extent.base >= first_kept);
        // No repair will bring back a marker that was lost there.
        let passes_damage = self.damage().first().is_some_and(|it| it.offsets.start < start);
        manifest.history.revise(passes_damage);
        let location = &*self.location;
        let stored = keeper.slots.store_both(&*location.disk, location.folder(), &manifest);
        stored.map_err(|cause| self.stumble(cause))?;
        keeper.manifest = manifest;
        keeper.epochs.trim(start);

        let dropped: Vec<_> = {
            let mut view = self.view.write();
            (view.start, view.history) = (start, keeper.manifest.history.clone());
            view.epochs.trim(start);
            view.segments.extract_if(.., |segment| segment.base < first_kept).collect()
        };
        dropped.iter().for_each(|segment| segment.retire());
        if passes_damage {
            self.review_transactions(now_ms)?;
        }
        self.notify();
        tracing::info!(replica = %self.name, segments = dropped.len(), "removed the records before offset {start}");
        if !dropped.is_empty() {
            let swept = list(location).and_then(|all| sweep(location, &all, &keeper.manifest));
            swept.map_err(|cause| self.stumble(cause))?;
        }
        Ok(start)
    }
}

/// Records with old timestamps are spared for a moment after they arrive, as they are by Kafka's
/// slow sweep: a second for each minute of retention, up to 15.
fn grace_ms(retention_ms: i64) -> i64 {
    (retention_ms / 60_000).min(15) * 1000
}

/// A segment is as old as its newest record. Its last append stands in for a record that has no
/// timestamp, or is damaged.
pub(super) fn newest_ms(extent: &Extent) -> i64 {
    match extent.max_timestamp {
        known @ 0.. if extent.damage.is_empty() => known,
        known => known.max(extent.last_append_ms),
    }
}

pub(super) fn list(location: &Location) -> Result<Vec<Entry>, IoError> {
    location.disk.list(location.folder()).map_err(Op::List.on(location.folder()))
}

pub(super) fn remove(location: &Location, name: &str) -> Result<(), IoError> {
    let path = location.file(name);
    if_present(location.disk.remove_file(&path).map_err(Op::Remove.on(&path))).map(drop)
}

/// Unlinks the files of segments that the manifest has given up.
pub(super) fn sweep(location: &Location, all: &[Entry], kept: &Manifest) -> Result<(), IoError> {
    let first = kept.sealed.first().unwrap_or(&kept.open).base;
    let listed = |base| {
        base >= kept.open.base || kept.sealed.binary_search_by_key(&base, |e| e.base).is_ok()
    };
    for entry in all {
        let given_up = match parse_segment_file(&entry.name) {
            Some((base, SEGMENT | INDEX | INDEX_DRAFT)) => !listed(base),
            Some((base, extension)) => base < first && extension.ends_with(CUT),
            None => false,
        };
        if given_up {
            remove(location, &entry.name)?;
        }
    }
    Ok(())
}
