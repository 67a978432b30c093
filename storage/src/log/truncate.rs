//! Cutting a log's end, as a follower does where it has diverged.
//!
//! Invariant: the manifest names the new generation and the new end before any byte is cut, so
//! no older mark can speak for what comes after. The cut segment is sealed and never written again.

use std::sync::Arc;

use larch_protocol::Offset;

use super::checkpoint::Keeper;
use super::contents::{Contents, start_of, walk_durable};
use super::location::{INDEX, INDEX_DRAFT, SEGMENT, parse_segment_file};
use super::manifest::{Damage, Extent, Manifest};
use super::producers::Producers;
use super::recover::{Derived, replay};
use super::scan::{Cursor, Found};
use super::segment::Segment;
use super::tail::cut_file;
use super::trim::{list, remove};
use super::{Log, LogError};
use crate::StorageError;
use crate::files::sync_folder;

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
        let Cursor { position, offset: end } = shortened.cursor();

        picture.indexes.retain(|index| index.base < first_dropped.base);
        if end > first_dropped.base {
            picture.indexes.extend(shortened.unsaved_index());
            kept.push(Segment::new(location, shortened));
        }
        if producers.any_past(end) {
            let mut derived = Derived::load(location, &picture.manifest, Some(end))?;
            replay(location, &kept, &mut derived, now_ms)?;
            picture.producers = derived.producers.state;
        }
        picture.epochs.truncate(end);
        let generation = picture.manifest.generation.next();
        picture.manifest = Manifest {
            generation,
            start: picture.manifest.start.min(end),
            sealed: kept.iter().map(|segment| segment.extent()).collect(),
            open: Extent::empty(end, generation),
            replica: self.name.clone(),
        };
        picture.save(location, &mut keeper.slots)?;

        // Last first, so that a crash leaves a log without gaps.
        dropped.iter().for_each(|segment| segment.retire());
        for entry in list(location)?.iter().rev() {
            if matches!(parse_segment_file(&entry.name), Some((base, SEGMENT | INDEX | INDEX_DRAFT)) if base >= end)
            {
                remove(location, &entry.name)?;
            }
        }
        if end > first_dropped.base {
            cut_file(location, first_dropped.base, position)?;
        }
        kept.push(Segment::create(location, end, generation)?);
        sync_folder(&*location.disk, location.folder())?;

        *producers = picture.producers.clone();
        {
            let mut view = self.view.write();
            (view.end, view.durable) = (picture.manifest.mark(), picture.manifest.mark());
            (view.start, view.epochs) = (picture.manifest.start, picture.epochs.clone());
            view.segments = kept.clone();
            location.must_roll.store(false, std::sync::atomic::Ordering::SeqCst);
        }
        keeper.accept(picture, &kept);
        Ok(end)
    }
}

/// A segment's contents without the batch or damaged range that holds `offset`, or any after it.
fn shorten(segment: &Arc<Segment>, offset: Offset) -> Result<Contents, StorageError> {
    let (mut index, extent) =
        segment.with_index(|index, extent| (index.clone(), extent.clone()))?;
    let damaged = extent.damage.iter().find(|damage| damage.offsets.contains(&offset));
    let offset = damaged.map_or(offset, |damage| damage.offsets.start);

    // Whole spans stay as they are; only the one that is cut is read again.
    let cut_span = index.from(offset).first().copied();
    index.spans.retain(|span| span.end() <= offset);
    let from = index.spans.last().map_or(start_of(&extent), |span| Cursor {
        position: span.bytes().end,
        offset: span.end(),
    });
    let (bytes, end) = cut_span.map_or((extent.bytes, extent.end), |s| (s.bytes().end, s.end()));
    let before = |damage: &&Damage| damage.offsets.end <= from.offset;
    let mut contents = Contents {
        extent: Extent {
            bytes: from.position,
            end: from.offset,
            max_timestamp: index.spans.iter().map(|span| span.max_timestamp).max().unwrap_or(-1),
            damage: extent.damage.iter().filter(before).cloned().collect(),
            ..extent
        },
        index: Some(index),
        saved_bytes: None,
    };
    let last_append_ms = extent.last_append_ms;
    walk_durable(&segment.location, &Extent { bytes, end, ..extent }, from, false, |found| {
        let ends = match &found {
            Found::Batch { header, .. } => header.end_offset(),
            Found::Damage(damage) => damage.offsets.end,
        };
        if ends <= offset {
            contents.note(found, last_append_ms);
        }
    })?;
    Ok(contents)
}
