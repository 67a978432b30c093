//! Cutting a log's end, as a follower does where it has diverged.
//!
//! Invariant: the manifest names the new generation and the new end before any byte is cut, so
//! no older mark can speak for what comes after. The cut segment is sealed and never written again.

use std::sync::Arc;

use larch_protocol::Offset;

use super::checkpoint::{Keeper, Picture};
use super::contents::{Contents, merge, start_of, walk_durable};
use super::index::Index;
use super::location::{INDEX, INDEX_DRAFT, SEGMENT, parse_segment_file};
use super::manifest::{Damage, Extent, Manifest};
use super::producers::{ProducerFile, Producers};
use super::recover::{Derived, replay};
use super::scan::{Cursor, Found};
use super::segment::Segment;
use super::tail::cut_file;
use super::trim::{list, remove, sweep};
use super::{EpochCache, History, Log, LogError};
use crate::StorageError;
use crate::files::sync_folder;

/// A truncation reads no more than this to learn what producers had sent before the cut.
const REPLAY_BYTES_MAX: u64 = 64 << 20;

impl Log {
    /// Drops the batch that holds `offset` and all after it, and returns the new end.
    pub fn truncate(&self, offset: Offset, now_ms: i64) -> Result<Offset, LogError> {
        let mut keeper = self.keeper.lock();
        let (_syncing, mut producers) = (self.syncing.lock(), self.writer.lock());
        self.check_thawed()?;
        self.sync_alone()?;
        let positions = self.positions();
        if offset >= positions.end {
            return Ok(positions.end);
        }
        let cut = self.cut(&mut keeper, &mut producers, offset.max(positions.start), now_ms);
        let end = cut.map_err(|cause| self.fail(cause))?;
        self.notify();
        Ok(end)
    }

    /// Drops every record, and goes on from `offset`.
    pub fn restart_at(&self, offset: Offset, now_ms: i64) -> Result<(), LogError> {
        let mut keeper = self.keeper.lock();
        let (_syncing, mut producers) = (self.syncing.lock(), self.writer.lock());
        self.check_thawed()?;
        let (mut picture, dropped) = self.picture(&Producers::default());
        (picture.indexes, picture.epochs, picture.manifest.start) =
            (Vec::new(), EpochCache::default(), offset);
        (picture.manifest.history, picture.senders) = (History::default(), ProducerFile::default());
        let plan = Cut { picture, kept: Vec::new(), dropped, end: offset };
        self.carry_out(plan, &mut keeper, &mut producers).map_err(|cause| self.fail(cause))?;
        keeper.schedule.saved_ms = now_ms;
        self.notify();
        Ok(())
    }

    fn cut(
        &self,
        keeper: &mut Keeper,
        producers: &mut Producers,
        offset: Offset,
        now_ms: i64,
    ) -> Result<Offset, StorageError> {
        let location = &self.location;
        let (mut picture, mut kept) = self.picture(producers);
        let dropped = kept.split_off(kept.partition_point(|segment| segment.end() <= offset));
        let Some(first_dropped) = dropped.first() else { return Ok(picture.manifest.open.end) };
        let shortened = shorten(first_dropped, offset)?;
        let end = shortened.extent.end;

        picture.indexes.retain(|index| index.base < first_dropped.base);
        if end > first_dropped.base {
            picture.indexes.extend(shortened.unsaved_index());
            kept.push(Segment::new(location, shortened));
        }
        if producers.any_past(end) {
            let mut derived = Derived::load(location, &picture.manifest, Some(end))?;
            let unknown = kept.iter().filter(|segment| segment.end() > derived.producers.end);
            if unknown.map(|segment| segment.bytes()).sum::<u64>() <= REPLAY_BYTES_MAX {
                derived.epochs.end = end;
                replay(location, &kept, &mut derived, now_ms)?;
                picture.senders.producers = derived.producers.state.producers;
            } else {
                picture.senders.producers.undo_past(end);
            }
        }
        let ProducerFile { producers: remaining, transactions } = &mut picture.senders;
        if transactions.truncate(end) {
            transactions.review(&kept, picture.manifest.start, remaining, now_ms)?;
        }
        picture.epochs.truncate(end);
        self.carry_out(Cut { picture, kept, dropped, end }, keeper, producers)?;
        Ok(end)
    }

    fn carry_out(
        &self,
        cut: Cut,
        keeper: &mut Keeper,
        producers: &mut Producers,
    ) -> Result<(), StorageError> {
        let (Cut { mut picture, mut kept, dropped, end }, location) = (cut, &self.location);
        let generation = picture.manifest.generation.next();
        picture.manifest = Manifest {
            generation,
            start: picture.manifest.start.min(end),
            sealed: kept.iter().map(|segment| segment.extent()).collect(),
            open: Extent::empty(end, generation),
            ..picture.manifest
        };
        picture.manifest.history.truncate(end);
        picture.save(location, &mut keeper.slots)?;

        // Last first, so that a crash leaves a log without gaps.
        dropped.iter().for_each(|segment| segment.retire());
        let listing = list(location)?;
        for entry in listing.iter().rev() {
            if matches!(parse_segment_file(&entry.name), Some((base, SEGMENT | INDEX | INDEX_DRAFT)) if base >= end)
            {
                remove(location, &entry.name)?;
            }
        }
        match kept.last() {
            Some(last) if last.base == dropped[0].base => {
                cut_file(location, last.base, last.bytes())?
            }
            Some(_) => {}
            None => sweep(location, &listing, &picture.manifest)?,
        }
        kept.push(Segment::create(location, end, generation)?);
        sync_folder(&*location.disk, location.folder())?;

        *producers = picture.senders.producers.clone();
        {
            let mut view = self.view.write();
            [view.end, view.durable, view.synced] = [picture.manifest.mark(); 3];
            (view.start, view.epochs) = (picture.manifest.start, picture.epochs.clone());
            view.transactions = picture.senders.transactions.clone();
            view.history = picture.manifest.history.clone();
            view.compacted_everywhere = view.compacted_everywhere.min(end);
            (view.segments, view.committed) = (kept.clone(), view.committed.min(end));
            location.must_roll.store(false, std::sync::atomic::Ordering::SeqCst);
        }
        keeper.accept(picture, &kept);
        Ok(())
    }
}

/// A log as it is to be after a cut.
struct Cut {
    picture: Picture,
    /// The last may be the first of `dropped`, shortened.
    kept: Vec<Arc<Segment>>,
    dropped: Vec<Arc<Segment>>,
    end: Offset,
}

/// A segment's contents without the batch that holds `offset`, or any after it. Damaged offsets
/// before it stay: they may be committed, and a log that ended sooner could lead without them.
fn shorten(segment: &Arc<Segment>, offset: Offset) -> Result<Contents, StorageError> {
    // Whole spans stay as they are; only the one that is cut is read again.
    let mut contents = reread(segment, offset, offset)?;
    let ledger = segment.with_index(|index, _| index.ledger.clone())?;
    let Some(ledger) = ledger.before(contents.extent.end) else {
        return reread(segment, segment.base, offset);
    };
    contents.extent.ledger_entries = ledger.entries();
    contents.index.as_mut().expect("it has just been made").ledger = ledger;
    Ok(contents)
}

/// Keeps the spans that end by `kept_end`, and reads the batches from there that end by `offset`.
/// Its ledger knows only those that it has read.
fn reread(
    segment: &Arc<Segment>,
    kept_end: Offset,
    offset: Offset,
) -> Result<Contents, StorageError> {
    let (mut index, extent) = segment.with_index(|index, extent| {
        (Index { spans: index.spans.clone(), ..Index::default() }, extent.clone())
    })?;
    let cut_span = index.from(offset).first().copied();
    index.spans.retain(|span| span.end() <= kept_end);
    let from = index.spans.last().map_or(start_of(&extent), |span| Cursor {
        position: span.bytes().end,
        offset: span.end(),
    });
    let (bytes, end) = cut_span.map_or((extent.bytes, extent.end), |s| (s.bytes().end, s.end()));
    let kept = Extent {
        bytes: from.position,
        end: from.offset,
        max_timestamp: index.spans.iter().map(|span| span.max_timestamp).max().unwrap_or(-1),
        ledger_entries: 0,
        damage: Vec::new(),
        ..extent
    };
    let mut contents = Contents { index: Some(index), saved_bytes: None, ..Contents::listed(kept) };
    let before = |damage: &Damage, end: Offset, bytes: u64| {
        let offsets = damage.offsets.start..damage.offsets.end.min(end);
        let bytes = damage.bytes.start.min(bytes)..damage.bytes.end.min(bytes);
        (!offsets.is_empty()).then_some(Damage { offsets, bytes, ..*damage })
    };
    let (last_append_ms, known) = (extent.last_append_ms, extent.damage.clone());
    walk_durable(&segment.location, &Extent { bytes, end, ..extent }, from, false, |found| {
        let kept = match found {
            Found::Batch { header, .. } => (header.end_offset() <= offset).then_some(found),
            Found::Damage(damage) => before(&damage, offset, u64::MAX).map(Found::Damage),
        };
        kept.into_iter().for_each(|found| contents.note(found, last_append_ms));
    })?;
    // The index may have shown damage that a scan alone cannot.
    let Extent { end, bytes, .. } = contents.extent;
    for damage in known.iter().filter_map(|damage| before(damage, end, bytes)) {
        merge(&mut contents.extent.damage, damage);
    }
    Ok(contents)
}
