//! What is known about a segment's bytes: its extent, its index and its damage.
//!
//! Invariant: an index leaves memory only once its file is written and the segment is sealed. One
//! that cannot be loaded is rebuilt from the segment, with one warning.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use larch_protocol::Offset;
use larch_protocol::batch::{Control, Header};

use super::fresh::Fresh;
use super::index::{Index, IndexFile};
use super::location::{INDEX, Location, SEGMENT};
use super::lookup::Place;
use super::manifest::{Cause, Damage, Extent, Generation};
use super::scan::{Cursor, Found, Ground, Scanner};
use super::segment::Segment;
use crate::disk::Open;
use crate::files::{self, Flaw};
use crate::{IoError, Op, StorageError};

/// How many of its last batches a log can place without reading them.
const NEWEST_MAX: usize = 32;

#[derive(Clone, Debug)]
pub(crate) struct Contents {
    pub(crate) extent: Extent,
    /// `None` while it is only on disk.
    pub(crate) index: Option<Index>,
    /// How many of the segment's bytes the index file covers; `None` if it must be written anew.
    pub(crate) saved_bytes: Option<u64>,
    /// The last batches that were appended, where followers and most consumers read.
    pub(super) newest: VecDeque<Place>,
    pub(super) fresh: Fresh,
}

impl Contents {
    pub(crate) fn empty(base: Offset, born: Generation) -> Contents {
        Contents::listed(Extent::empty(base, born))
    }

    /// A segment that a manifest lists. Its index is loaded when it is first needed.
    pub(crate) fn listed(extent: Extent) -> Contents {
        let index = (extent.bytes == 0).then(Index::default);
        let (newest, fresh) = Default::default();
        Contents { saved_bytes: Some(extent.bytes), extent, index, newest, fresh }
    }

    /// Reads the whole of a durable segment again, forgetting what was known of its damage. A
    /// `suspect` one is read past the cache, and what cannot be read is damage too.
    pub(crate) fn survey(
        location: &Location,
        known: &Extent,
        suspect: bool,
    ) -> Result<Contents, IoError> {
        let mut contents = Contents::empty(known.base, known.born);
        walk_durable(location, known, start_of(known), suspect, |found| contents.note(found, 0))?;
        contents.extent.rewrites = known.rewrites;
        contents.extent.first_append_ms = known.first_append_ms;
        contents.extent.last_append_ms = known.last_append_ms;
        contents.saved_bytes = None;
        Ok(contents)
    }

    pub(crate) fn cursor(&self) -> Cursor {
        Cursor { position: self.extent.bytes, offset: self.extent.end }
    }

    /// Extends the segment by what a scan found at its end.
    pub(crate) fn note(&mut self, found: Found<'_>, now_ms: i64) {
        match found {
            Found::Batch { position, header, control } => {
                self.push(position, header, control, now_ms)
            }
            Found::Damage(damage) => {
                self.note_append(now_ms);
                (self.extent.bytes, self.extent.end) = (damage.bytes.end, damage.offsets.end);
                self.extent.damage.push(damage);
            }
        }
    }

    pub(crate) fn push(
        &mut self,
        position: u64,
        header: &Header,
        control: Option<&Control>,
        now_ms: i64,
    ) {
        let index = self.index.as_mut().expect("a growing segment's index is in memory");
        index.push(position, header, control);
        self.extent.ledger_entries = index.ledger.entries();
        self.note_append(now_ms);
        let extent = &mut self.extent;
        extent.has_empty_batches |= header.record_count == 0;
        extent.bytes = position + header.batch_bytes as u64;
        extent.end = header.end_offset();
        extent.max_timestamp = extent.max_timestamp.max(header.max_timestamp);
    }

    /// As [`Contents::push`], for a batch that has just been written at the end.
    pub(super) fn push_written(&mut self, header: &Header, control: Option<&Control>, now_ms: i64) {
        let place = Place::of_batch(self.extent.bytes, header);
        self.push(place.bytes.start, header, control, now_ms);
        self.fresh.note(place.bytes.clone(), now_ms);
        if self.newest.len() == NEWEST_MAX {
            self.newest.pop_front();
        }
        self.newest.push_back(place);
    }

    fn note_append(&mut self, now_ms: i64) {
        if self.extent.bytes == 0 {
            self.extent.first_append_ms = now_ms;
        }
        self.extent.last_append_ms = now_ms;
    }

    /// The index as it would be stored, if its file is out of date.
    pub(crate) fn unsaved_index(&self) -> Option<IndexFile> {
        let index = self.index.as_ref().filter(|_| self.saved_bytes != Some(self.extent.bytes))?;
        Some(IndexFile::of(&self.extent, index))
    }
}

pub(crate) fn start_of(extent: &Extent) -> Cursor {
    Cursor { position: 0, offset: extent.base }
}

/// Walks a segment from `from` to the end of its extent.
pub(crate) fn walk_durable(
    location: &Location,
    extent: &Extent,
    from: Cursor,
    suspect: bool,
    visit: impl FnMut(Found<'_>),
) -> Result<(), IoError> {
    let path = location.segment_file(extent.base, SEGMENT);
    let mode = if suspect { Open::ReadUncached } else { Open::Read };
    let file = location.open_segment(&path, mode)?;
    let forgiving = suspect || extent.damage.iter().any(|known| known.cause == Cause::Unreadable);
    let end = Cursor { position: extent.bytes, offset: extent.end };
    let mut scanner = Scanner::new(file.as_deref(), &path, forgiving)?;
    scanner.walk(from, None, Ground::Durable { end, epoch: None }, visit).map(drop)
}

/// Reads the index of `extent`. One that covers more of the same segment comes from a checkpoint
/// that a crash cut short, and is `None` rather than a flaw.
pub(crate) fn read_index(
    location: &Location,
    extent: &Extent,
) -> Result<Result<Option<Index>, Flaw>, StorageError> {
    let stored = files::load(&*location.disk, &location.segment_file(extent.base, INDEX))?;
    Ok(stored.and_then(|IndexFile { base, born, rewrites, segment_bytes, index }| {
        if (base, born, rewrites) != (extent.base, extent.born, extent.rewrites)
            || segment_bytes < extent.bytes
        {
            return Err(Flaw::Stale);
        }
        match (segment_bytes == extent.bytes).then_some(index) {
            Some(index) if !index.from(extent.end).is_empty() => Err(Flaw::Unsound),
            index => Ok(index),
        }
    }))
}

/// The contents of a listed segment with its index in memory, read or rebuilt. `is_gone` tells
/// whether the segment has been given up meanwhile, which explains a missing index.
pub(crate) fn load(
    location: &Location,
    mut extent: Extent,
    is_gone: impl Fn() -> bool,
) -> Result<Contents, StorageError> {
    if extent.bytes == 0 {
        return Ok(Contents::listed(extent));
    }
    match read_index(location, &extent)? {
        Ok(Some(index)) => {
            // A crash may have come between saving a rebuilt index and the damage that it leaves out.
            for gap in index.gaps(&extent) {
                merge(&mut extent.damage, gap);
            }
            return Ok(Contents { index: Some(index), ..Contents::listed(extent) });
        }
        Err(flaw) if !is_gone() => {
            let path = location.segment_file(extent.base, INDEX);
            tracing::warn!("rebuilding {} from its segment: {flaw}", path.display());
        }
        _ => {}
    }
    let mut rebuilt = Contents::survey(location, &extent, false)?;
    // The lost index may have shown damage that a scan alone cannot.
    for known in extent.damage {
        merge(&mut rebuilt.extent.damage, known);
    }
    location.unsaved.store(true, SeqCst);
    Ok(rebuilt)
}

/// Adds a range, joining those that it overlaps or continues. Returns whether it adds anything.
pub(super) fn merge(known: &mut Vec<Damage>, mut new: Damage) -> bool {
    let reach = |end, old: &Damage| if old.offsets.contains(&end) { old.offsets.end } else { end };
    if known.iter().fold(new.offsets.start, reach) >= new.offsets.end {
        return false;
    }
    known.retain(|old| {
        let start = old.offsets.start.max(new.offsets.start);
        let end = old.offsets.end.min(new.offsets.end);
        let joins = start < end || (start == end && old.cause == new.cause);
        if joins {
            let (offsets, bytes) = (&mut new.offsets, &mut new.bytes);
            *offsets = offsets.start.min(old.offsets.start)..offsets.end.max(old.offsets.end);
            *bytes = bytes.start.min(old.bytes.start)..bytes.end.max(old.bytes.end);
        }
        !joins
    });
    known.insert(known.partition_point(|old| old.offsets.start < new.offsets.start), new);
    true
}

impl Segment {
    /// Runs `read` on the index if it is in memory. Never waits for the disk.
    pub(crate) fn with_index_now<T>(&self, read: impl FnOnce(&Index, &Extent) -> T) -> Option<T> {
        self.index_used.store(true, SeqCst);
        let contents = self.contents.read();
        contents.index.as_ref().map(|index| read(index, &contents.extent))
    }

    /// Runs `read` on the index, loading it if need be.
    pub(crate) fn with_index<T>(
        self: &Arc<Self>,
        read: impl Fn(&Index, &Extent) -> T,
    ) -> Result<T, StorageError> {
        if let Some(result) = self.with_index_now(&read) {
            return Ok(result);
        }
        let _one_loader = self.loading.lock();
        if let Some(result) = self.with_index_now(&read) {
            return Ok(result);
        }
        let live = || if self.is_retired() { Err(self.gone(Op::Read)) } else { Ok(()) };
        live()?;
        let Contents { extent, index, saved_bytes, .. } =
            load(&self.location, self.extent(), || self.is_retired())?;
        // If it was given up meanwhile, what was read came from no file or from another's.
        live()?;
        extent.damage.into_iter().for_each(|damage| self.add_damage(damage));
        let index = index.unwrap_or_default();
        let result = read(&index, &self.extent());
        {
            let mut contents = self.contents.write();
            contents.extent.ledger_entries = index.ledger.entries();
            (contents.index, contents.saved_bytes) = (Some(index), saved_bytes);
        }
        self.offer_index();
        Ok(result)
    }

    /// Lets the cache drop a sealed segment's index.
    pub(crate) fn offer_index(self: &Arc<Self>) {
        let weight = self.contents.read().index.as_ref().map(Index::memory_bytes);
        weight.inspect(|&weight| self.location.caches.indexes.admit(self, weight));
    }

    pub(super) fn release_index(&self) -> bool {
        let mut contents = self.contents.write();
        let saved = contents.saved_bytes == Some(contents.extent.bytes);
        let idle = !self.index_used.swap(false, SeqCst);
        if saved && idle {
            contents.index = None;
        }
        contents.index.is_none()
    }

    /// Stops serving a range, and has the next checkpoint record it.
    pub(crate) fn add_damage(&self, damage: Damage) {
        if !self.is_void() && merge(&mut self.contents.write().extent.damage, damage.clone()) {
            self.location.unsaved.store(true, SeqCst);
            warn_of_damage(&self.location, self.base, &damage);
        }
    }
}

pub(crate) fn warn_of_damage(location: &Location, base: Offset, damage: &Damage) {
    let path = location.segment_file(base, SEGMENT);
    tracing::warn!("{} is damaged at {damage}; the rest of it is served", path.display());
    location.caches.alarm.raise();
}
