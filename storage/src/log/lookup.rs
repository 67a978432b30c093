//! Finds records by offset and by time.
//!
//! Most lookups end in the index, or among the newest batches. One that lands inside a span reads
//! that span, and checks its headers against the index before it believes them.

use std::ops::Range;
use std::sync::Arc;

use larch_protocol::Offset;
use larch_protocol::batch::{Batch, Header};
use larch_protocol::fetch_reply::AbortedTransaction;

use super::Log;
use super::index::{Index, Span};
use super::manifest::{Damage, Extent};
use super::region::{FileReadError, Region};
use super::segment::Segment;
use super::verify::{Run, condemn, indexed_batches};
use crate::StorageError;

/// No batch was admitted that decompresses to more.
pub(super) const DECOMPRESSED_BYTES_MAX: usize = i32::MAX as usize;

/// Whether a lookup may wait for the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// It gives [`ReadError::WouldWait`] instead.
    Never,
    /// It runs on a thread that may.
    Wait,
}

/// How much a read may return.
#[derive(Clone, Copy, Debug)]
pub struct ReadLimits {
    /// No batch that reaches past this offset.
    pub end: Offset,
    /// No more than this many bytes.
    pub bytes_max: usize,
    /// Whether the first batch goes out even if it is larger.
    pub at_least_one: bool,
}

/// What a read found.
#[derive(Debug, Default)]
pub struct Slice {
    /// Whole batches, the first of which holds the offset that was asked for.
    pub region: Option<Region>,
    /// Whether it stopped short of the end that was asked for, with more to read.
    pub more: bool,
    /// The offset after the region's last.
    pub end: Offset,
    /// What [`Log::read_committed`] has found in the region.
    pub aborted: Vec<AbortedTransaction>,
}

/// A record that was found by time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    /// Its offset.
    pub offset: Offset,
    /// Its timestamp.
    pub timestamp: i64,
}

/// Why a lookup has no answer.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ReadError {
    #[error("offset {requested} lies outside the log, which holds {start} up to {end}")]
    OutOfRange { requested: Offset, start: Offset, end: Offset },
    #[error("the log is damaged at {0}")]
    Damaged(Damage),
    #[error("the lookup has to wait for the disk")]
    WouldWait,
    #[error("the log changed during the lookup")]
    Changed,
    /// `region` is what was being read; it is empty if that was an index.
    #[error("{error}")]
    File { error: FileReadError, region: Region },
    #[error(transparent)]
    Unusable(StorageError),
}

/// A batch's place in its segment.
#[derive(Clone, Debug)]
pub(super) struct Place {
    end: Offset,
    pub bytes: Range<u64>,
    is_empty: bool,
}

impl Place {
    /// A whole span, as if it were one batch.
    fn of(span: &Span) -> Place {
        Place { end: span.end(), bytes: span.bytes(), is_empty: false }
    }

    pub fn of_batch(position: u64, header: &Header) -> Place {
        let bytes = position..position + header.batch_bytes as u64;
        Place { end: header.end_offset(), bytes, is_empty: header.record_count == 0 }
    }
}

impl Log {
    /// Finds the batches from the one that holds `offset`, within one segment.
    pub fn read(
        &self,
        offset: Offset,
        limits: ReadLimits,
        patience: Patience,
    ) -> Result<Slice, ReadError> {
        match self.read_once(offset, limits, patience) {
            // Compaction may have put another segment in its place. After a trim there is none.
            Err(ReadError::Changed) if offset >= self.positions().start => {
                self.read_once(offset, limits, patience)
            }
            // It has just been found, beside what was asked for.
            Err(ReadError::Damaged(found)) if !found.offsets.contains(&offset) => {
                self.read_once(offset, limits, patience)
            }
            read => read,
        }
    }

    /// As [`Log::read`], but from the first batch that has a record, if there is one before the
    /// limit. Some clients never get past a reply that holds only empty batches.
    pub fn read_records(
        &self,
        offset: Offset,
        limits: ReadLimits,
        patience: Patience,
    ) -> Result<Slice, ReadError> {
        let mut next = offset;
        while next < limits.end && (limits.bytes_max > 0 || limits.at_least_one) {
            let segment = self.view.read().segments_past(next).first().cloned();
            let Some(segment) = segment.filter(|_| next >= self.positions().start) else { break };
            if !segment.contents.read().extent.has_empty_batches {
                return self.read(next, limits, patience);
            }
            let span = with_index(&segment, patience, |index, extent| {
                index.sound_from(next, extent).next()
            });
            if span.as_ref().is_ok_and(|span| span.is_some_and(|it| it.base > next)) {
                break;
            }
            if span.as_ref().is_ok_and(|span| span.is_some_and(|it| it.is_one_large_batch())) {
                return self.read(next, limits, patience);
            }
            let found =
                span.and_then(|span| span.map(|it| places(&segment, &it, patience)).transpose());
            let places = match found {
                Ok(Some(places)) => places,
                Ok(None) | Err(ReadError::Changed | ReadError::Damaged(_)) => break,
                Err(error) => return Err(error),
            };
            for place in places {
                if place.end > next && !place.is_empty && place.end <= limits.end {
                    return self.read(next, limits, patience);
                }
                next = next.max(place.end);
            }
        }
        self.read(offset, limits, patience)
    }

    fn read_once(
        &self,
        offset: Offset,
        limits: ReadLimits,
        patience: Patience,
    ) -> Result<Slice, ReadError> {
        let (segment, limit) = {
            let view = self.view.read();
            let (start, end) = (view.start, view.end.offset);
            if offset < start || offset > end {
                return Err(ReadError::OutOfRange { requested: offset, start, end });
            }
            match view.segments_past(offset).first().filter(|_| offset < limits.end) {
                Some(segment) => (segment.clone(), limits.end.min(end)),
                None => return Ok(Slice::default()),
            }
        };
        if segment.is_retired() {
            return Err(ReadError::Changed);
        }
        let first = with_index(&segment, patience, |index, extent| {
            let next_damage = extent.damage.iter().find(|damage| damage.offsets.end > offset);
            match next_damage {
                Some(damage) if damage.offsets.start <= offset => Err(damage.clone()),
                _ => {
                    let stop = next_damage.map_or(extent.end, |damage| damage.offsets.start);
                    Ok(index.sound_from(offset, extent).next().map(|span| (span, stop)))
                }
            }
        })?;
        let Some((span, stop)) = first.map_err(ReadError::Damaged)? else {
            return Ok(Slice::default());
        };

        let reach = |from: u64| from.saturating_add(limits.bytes_max as u64);
        let allowed = |end: Offset| end <= stop.min(limit);
        let whole_span = Place::of(&span);
        let takes_it_whole = offset <= span.base
            && allowed(span.end())
            && span.bytes().end <= reach(span.bytes().start);
        let places = match takes_it_whole || span.is_one_large_batch() {
            true => vec![whole_span],
            false => match newest_places(&segment, offset) {
                Some(known) => known,
                None => places(&segment, &span, patience)?,
            },
        };
        let mut places = places.into_iter().skip_while(|place| place.end <= offset);
        let Some(first) = places.next().filter(|place| allowed(place.end)) else {
            return Ok(Slice::default());
        };
        let (from, until) = (first.bytes.start, reach(first.bytes.start));
        if first.bytes.end > until && !limits.at_least_one {
            return Ok(Slice { more: true, ..Slice::default() });
        }
        let fits = |end: Offset, position: u64| allowed(end) && position <= until;
        let mut last = places.take_while(|it| fits(it.end, it.bytes.end)).last().unwrap_or(first);

        // Past the first span, only whole spans are taken, which needs no further read.
        let further = with_index(&segment, patience, |index, _| {
            let spans = index.from(last.end);
            let count = spans.partition_point(|span| fits(span.end(), span.bytes().end));
            spans[..count].last().copied()
        })?;
        if let Some(span) = further {
            last = Place::of(&span);
        }
        let more = last.end < limit;
        let region = Some(Region::new(&segment, from..last.bytes.end));
        Ok(Slice { region, more, end: last.end, aborted: Vec::new() })
    }

    /// The first record before `limit` whose timestamp is at least `timestamp`.
    pub fn find_time(
        &self,
        timestamp: i64,
        limit: Offset,
    ) -> Result<Option<TimedOffset>, ReadError> {
        let mut found = None;
        self.visit_times(limit, timestamp, |record| {
            found = Some(record);
            None
        })?;
        Ok(found)
    }

    /// The first record before `limit` that has the largest timestamp.
    pub fn find_newest(&self, limit: Offset) -> Result<Option<TimedOffset>, ReadError> {
        // The index gives a floor for the answer, which spares reading every span that raises it.
        let (start, segments) = self.live_segments();
        let mut floor = 0;
        for segment in &segments {
            let inside = |from, to| start <= from && to <= limit;
            let extent = segment.extent();
            floor = floor.max(match extent.damage.is_empty() {
                true if inside(extent.base, extent.end) => extent.max_timestamp,
                true => with_index(segment, Patience::Wait, |index, _| {
                    let spans = index.spans.iter().filter(|span| inside(span.base, span.end()));
                    spans.map(|span| span.max_timestamp).max().unwrap_or(0)
                })?,
                false => 0,
            });
        }
        let mut found = None;
        self.visit_times(limit, floor, |record| {
            found = Some(record);
            record.timestamp.checked_add(1)
        })?;
        Ok(found)
    }

    fn live_segments(&self) -> (Offset, Vec<Arc<Segment>>) {
        let view = self.view.read();
        (view.start, view.segments_past(view.start).to_vec())
    }

    /// Shows `visit`, in order, each record at least as new as `floor`. It returns the next floor,
    /// or `None` to stop. Damaged ranges are passed over.
    fn visit_times(
        &self,
        limit: Offset,
        mut floor: i64,
        mut visit: impl FnMut(TimedOffset) -> Option<i64>,
    ) -> Result<(), ReadError> {
        let (start, segments) = self.live_segments();
        for segment in &segments {
            let mut next = start.max(segment.base);
            while next < limit && segment.contents.read().extent.max_timestamp >= floor {
                let candidate = with_index(segment, Patience::Wait, |index, extent| {
                    index.sound_from(next, extent).find(|span| span.max_timestamp >= floor)
                })?;
                let Some(span) = candidate else { break };
                let run = match Run::read(segment, vec![span]) {
                    Err(ReadError::Damaged(_)) => continue,
                    read => read?,
                };
                for batch in run.batches().filter(|batch| batch.header.end_offset() > start) {
                    if batch.header.max_timestamp < floor {
                        continue;
                    }
                    let body = batch.body_in_turn(DECOMPRESSED_BYTES_MAX);
                    let (_turn, body) = body.map_err(|_| run.reject(segment, &batch))?;
                    for record in batch.header.records(&body).flatten() {
                        let (offset, timestamp) = (record.offset, record.timestamp);
                        if (next..limit).contains(&offset) && timestamp >= floor {
                            let Some(raised) = visit(TimedOffset { offset, timestamp }) else {
                                return Ok(());
                            };
                            floor = raised;
                        }
                    }
                }
                next = span.end();
            }
        }
        Ok(())
    }
}

pub(super) fn with_index<T>(
    segment: &Arc<Segment>,
    patience: Patience,
    read: impl Fn(&Index, &Extent) -> T,
) -> Result<T, ReadError> {
    if patience == Patience::Never {
        return segment.with_index_now(read).ok_or(ReadError::WouldWait);
    }
    segment.with_index(read).map_err(|error| match error {
        _ if segment.is_void() => ReadError::Changed,
        StorageError::Io(error) => {
            let error = FileReadError::of(error, 0);
            ReadError::File { error, region: Region::new(segment, 0..0) }
        }
        other => ReadError::Unusable(other),
    })
}

/// The batches from the one that holds `offset`, if that is among the newest.
fn newest_places(segment: &Segment, offset: Offset) -> Option<Vec<Place>> {
    let newest = &segment.contents.read().newest;
    // Only the batch before it shows where a batch begins.
    let first = newest.partition_point(|place| place.end <= offset);
    (first > 0).then(|| newest.range(first..).cloned().collect())
}

fn places(
    segment: &Arc<Segment>,
    span: &Span,
    patience: Patience,
) -> Result<Vec<Place>, ReadError> {
    let bytes = read_bytes(segment, span.bytes(), patience)?;
    let batches = indexed_batches(span, &bytes).ok_or_else(|| match patience {
        Patience::Never => ReadError::WouldWait,
        Patience::Wait => condemn(segment, span, &bytes),
    })?;
    let mut position = span.bytes().start;
    let place = |batch: &Batch<'_>| {
        let place = Place::of_batch(position, &batch.header);
        position = place.bytes.end;
        place
    };
    Ok(batches.iter().map(place).collect())
}

pub(super) fn read_bytes(
    segment: &Arc<Segment>,
    bytes: Range<u64>,
    patience: Patience,
) -> Result<Vec<u8>, ReadError> {
    let region = Region::new(segment, bytes);
    if patience == Patience::Wait {
        return region.read_all().map_err(|error| region.explain(error));
    }
    let file = region.open_now().ok_or(ReadError::WouldWait)?;
    let mut bytes = vec![0; region.len()];
    match file.read_cached_at(&mut bytes, region.position()) {
        Some(count) if count == bytes.len() => Ok(bytes),
        _ => Err(ReadError::WouldWait),
    }
}
