//! Checks a segment's bytes against its index and its batches' CRCs, for whoever reads them.
//!
//! Invariant: what fails is marked as damaged, narrowed to the batches that are bad, before the
//! reader hears of it. So a second look finds the good batches around it.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use larch_protocol::Offset;
use larch_protocol::batch::{self, Batch, CHECKED_FROM, Header};

use super::index::{self, Span};
use super::lookup::{Patience, ReadError, read_bytes, with_index};
use super::manifest::{Cause, Damage};
use super::scan::{Cursor, Found, Ground, Scanner};
use super::segment::Segment;
use super::{Log, Region, RewriteError};
use crate::disk::File;

/// Whole spans up to this size are read at a time, or one larger batch.
const RUN_BYTES: u64 = 1 << 20;
/// Bytes that are only checked pass through this much, which stays in a core's cache.
const WINDOW_BYTES: u64 = 256 << 10;
/// For this long a region that was verified is sent even if the cache cannot vouch for it.
const JUST_VERIFIED_MS: i64 = 1000;

thread_local! {
    static WINDOW: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

impl Region {
    /// Whether its first `bytes` were written or verified in the last minute. They may go out
    /// unread if they are still cached. Never waits for the disk.
    pub fn is_fresh(&self, bytes: usize, now_ms: i64) -> bool {
        self.segment.contents.read().fresh.covers(self.first(bytes), now_ms)
    }

    /// Whether all of it is fresh and cached. Never waits for the disk.
    pub fn is_trusted(&self, now_ms: i64) -> bool {
        let is_cached = |file: Arc<dyn File>| file.is_cached(self.position(), self.len() as u64);
        self.is_fresh(self.len(), now_ms) && self.open_now().is_some_and(is_cached)
    }

    /// Whether [`Region::verify`] has read it.
    pub fn was_verified(&self) -> bool {
        self.verified.is_some()
    }

    /// Reads and checks all of it, which also brings it into the cache.
    pub fn verify(&mut self, now_ms: i64) -> Result<(), ReadError> {
        let file = self.open().map_err(|error| self.explain(error))?;
        self.verified = None;
        self.verify_first(self.len(), &*file, now_ms)?;
        self.verified = Some(Arc::new((self.bytes.end, now_ms).into()));
        Ok(())
    }

    /// As [`Region::verify`] for its first `bytes`, unless that has just been done.
    pub fn verify_first(
        &self,
        bytes: usize,
        file: &dyn File,
        now_ms: i64,
    ) -> Result<(), ReadError> {
        let (segment, mut rest, mut outcome) = (&self.segment, self.first(bytes), Ok(()));
        let (good_to, then) = self.verified.as_ref().map_or((0, 0), |it| *it.lock());
        if rest.end <= good_to && (then..then + JUST_VERIFIED_MS).contains(&now_ms) {
            return Ok(());
        }
        while !rest.is_empty() {
            let spans = with_index(segment, Patience::Wait, |index, extent| {
                let passed = index.spans.partition_point(|it| it.bytes().end <= rest.start);
                let sound =
                    index.spans[passed..].iter().flat_map(|it| it.sound_parts(&extent.damage));
                let sound = sound.skip_while(|it| it.bytes().end <= rest.start);
                index::run(sound.take_while(|it| it.bytes().start < rest.end), WINDOW_BYTES)
            })?;
            // Another reader has found damage here since the lookup.
            let read = bytes_of(&spans).filter(|it| it.contains(&rest.start));
            let read = read.ok_or(ReadError::Changed)?;
            rest.start = read.end;
            match check_in_file(segment, &spans, file) {
                Ok(()) => segment.contents.write().fresh.note(read, now_ms),
                Err(found @ ReadError::Damaged(_)) => outcome = outcome.and(Err(found)),
                Err(error) => return Err(error),
            }
        }
        if let (Some(verified), Ok(())) = (&self.verified, &outcome) {
            *verified.lock() = (rest.start, now_ms);
        }
        outcome
    }

    fn first(&self, bytes: usize) -> Range<u64> {
        self.bytes.start..self.bytes.start + bytes.min(self.len()) as u64
    }
}

impl Log {
    /// Checks what the device holds for some of `offsets`. Returns the offset to go on from and how
    /// many bytes it read, or `None` if nothing is left.
    pub(crate) fn scrub(
        &self,
        offsets: Range<Offset>,
    ) -> Result<Option<(Offset, u64)>, RewriteError> {
        let first = self.view.read().segments_past(offsets.start).first().cloned();
        let Some(segment) = first.filter(|it| it.base.max(offsets.start) < offsets.end) else {
            return Ok(None);
        };
        let end = segment.end();
        let spans = sound_run(&segment, offsets.clone())?;
        let Some((bytes, last)) = bytes_of(&spans).zip(spans.last()) else {
            return Ok(Some((end, 0)));
        };
        if self.view.read().synced.offset < last.end() {
            self.sync()?;
        }
        let region = Region::new(&segment, bytes);
        let opened = {
            let _no_swap_is_under_way = self.keeper.lock();
            region.open_uncached().map_err(|error| region.explain(error))?
        };
        match check_in_file(&segment, &spans, &*opened) {
            Ok(()) | Err(ReadError::Damaged(_)) => Ok(Some((last.end(), region.len() as u64))),
            Err(error) => Err(error.into()),
        }
    }
}

/// Adjacent spans that have been read and found good.
pub(super) struct Run {
    spans: Vec<Span>,
    bytes: Vec<u8>,
}

impl Run {
    /// The first good batches of a segment that may hold some of `offsets`. Damage is passed over,
    /// known or new.
    pub fn read_from(
        segment: &Arc<Segment>,
        offsets: Range<Offset>,
    ) -> Result<Option<Run>, ReadError> {
        loop {
            let spans = sound_run(segment, offsets.clone())?;
            if spans.is_empty() {
                return Ok(None);
            }
            let known = segment.extent().damage;
            match Run::read(segment, spans) {
                Err(ReadError::Damaged(_) | ReadError::Changed)
                    if segment.extent().damage != known => {}
                read => return read.map(Some),
            }
        }
    }

    /// There is at least one span.
    pub fn read(segment: &Arc<Segment>, spans: Vec<Span>) -> Result<Run, ReadError> {
        let range = bytes_of(&spans).unwrap_or_default();
        let bytes = read_bytes(segment, range.clone(), Patience::Wait)?;
        check_spans(segment, &spans, range.start, &bytes)?;
        Ok(Run { spans, bytes })
    }

    pub fn offsets(&self) -> Range<Offset> {
        self.spans[0].base..self.spans[self.spans.len() - 1].end()
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn batches(&self) -> impl Iterator<Item = Batch<'_>> {
        batch::batches(&self.bytes).flatten()
    }

    /// Marks one of its batches, whose CRC holds and whose records make no sense.
    pub fn reject(&self, segment: &Segment, batch: &Batch<'_>) -> ReadError {
        let before = self.batches().take_while(|it| it.header != batch.header);
        let before: usize = before.map(|it| it.header.batch_bytes).sum();
        let position = self.spans[0].bytes().start + before as u64;
        mark(segment, Damage::of_batch(position, &batch.header))
    }
}

fn sound_run(segment: &Arc<Segment>, offsets: Range<Offset>) -> Result<Vec<Span>, ReadError> {
    with_index(segment, Patience::Wait, |index, extent| {
        let spans = index.sound_from(offsets.start, extent);
        index::run(spans.take_while(|span| span.base < offsets.end), RUN_BYTES)
    })
}

fn bytes_of(spans: &[Span]) -> Option<Range<u64>> {
    Some(spans.first()?.bytes().start..spans.last()?.bytes().end)
}

/// Reads and checks adjacent spans in bounded memory.
fn check_in_file(segment: &Arc<Segment>, spans: &[Span], file: &dyn File) -> Result<(), ReadError> {
    let whole = Region::new(segment, bytes_of(spans).unwrap_or_default());
    let read =
        |from: &Region, into: &mut [u8]| from.read(file, into).map_err(|it| whole.explain(it));
    WINDOW.with_borrow_mut(|window| {
        let length = whole.len().min(RUN_BYTES as usize);
        window.resize(length.max(window.len()), 0);
        let window = &mut window[..length];
        read(&whole, window)?;
        let ([span], true) = (spans, length < whole.len()) else {
            return check_spans(segment, spans, whole.position(), window);
        };
        let (header, mut rest) = (Header::parse(window), whole.clone());
        let mut crc = crc32c::crc32c(&window[CHECKED_FROM..]);
        rest.advance(length);
        while !rest.is_empty() {
            let piece = &mut window[..rest.len().min(length)];
            read(&rest, piece)?;
            crc = crc32c::crc32c_append(crc, piece);
            rest.advance(piece.len());
        }
        match header.is_ok_and(|header| header.crc == crc && span.has_headers([&header])) {
            true => Ok(()),
            false => Err(mark(segment, all_of(span))),
        }
    })
}

/// Checks spans that lie in `bytes`, which were read from `position`.
pub(super) fn check_spans(
    segment: &Segment,
    spans: &[Span],
    position: u64,
    bytes: &[u8],
) -> Result<(), ReadError> {
    let check = |span: &Span| {
        let within = span.bytes().start - position..span.bytes().end - position;
        let bytes = &bytes[within.start as usize..within.end as usize];
        let batches = indexed_batches(span, bytes);
        match batches.is_some_and(|all| all.iter().all(|batch| batch.verify_crc().is_ok())) {
            true => Ok(()),
            false => Err(condemn(segment, span, bytes)),
        }
    };
    // The rest is checked after a failure too, so that one read finds all that it can.
    let outcomes = Vec::from_iter(spans.iter().map(check));
    outcomes.into_iter().collect()
}

/// A span's batches, if their headers are the ones that were indexed.
pub(super) fn indexed_batches<'a>(span: &Span, bytes: &'a [u8]) -> Option<Vec<Batch<'a>>> {
    let batches = batch::batches(bytes).collect::<Result<Vec<_>, _>>().ok()?;
    span.has_headers(batches.iter().map(|batch| &batch.header)).then_some(batches)
}

/// Marks the bad batches of a span whose bytes are not what was written, and gives the first.
pub(super) fn condemn(segment: &Segment, span: &Span, bytes: &[u8]) -> ReadError {
    let from = Cursor { position: span.bytes().start, offset: span.base };
    let end = Cursor { position: span.bytes().end, offset: span.end() };
    let mut found = Vec::new();
    if !span.is_one_large_batch() {
        let ground = Ground::Durable { end, epoch: span.epoch };
        let _nothing_is_read =
            Scanner::over(bytes, from.position).walk(from, span.epoch, ground, |it| {
                if let Found::Damage(damage) = it {
                    found.push(Damage { cause: Cause::Checksum, ..damage });
                }
            });
    }
    found.retain(|damage| !damage.offsets.is_empty());
    let marked = Vec::from_iter(found.into_iter().map(|damage| mark(segment, damage)));
    // Good batches in good order may still not be the ones that were written.
    marked.into_iter().next().unwrap_or_else(|| mark(segment, all_of(span)))
}

fn all_of(span: &Span) -> Damage {
    Damage { offsets: span.base..span.end(), bytes: span.bytes(), cause: Cause::Checksum }
}

fn mark(segment: &Segment, damage: Damage) -> ReadError {
    if segment.is_void() {
        return ReadError::Changed;
    }
    segment.add_damage(damage.clone());
    ReadError::Damaged(damage)
}
