//! Finds a segment's batches by offset and by time.
//!
//! Invariant: spans are in order and hold whole batches of one leader epoch. A span longer than
//! [`SPAN_BYTES`] holds exactly one, so a lookup never reads more than that.

use std::ops::Range;

use larch_protocol::batch::{Control, Header};
use larch_protocol::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use super::manifest::{Cause, Damage, Extent, Generation};
use crate::files::Format;

pub(crate) const SPAN_BYTES: u64 = 64 << 10;

/// A run of adjacent batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) base: Offset,
    offset_count: u32,
    position: u32,
    length: u32,
    pub(crate) epoch: Option<LeaderEpoch>,
    /// Covers what the batches' own CRCs leave out, and those CRCs. A part of a span has none.
    pub(crate) headers_crc: Option<u32>,
    pub(crate) max_timestamp: i64,
}

impl Span {
    pub(crate) fn end(&self) -> Offset {
        self.base + u64::from(self.offset_count)
    }

    pub(crate) fn bytes(&self) -> Range<u64> {
        u64::from(self.position)..u64::from(self.position) + u64::from(self.length)
    }

    pub(crate) fn is_one_large_batch(&self) -> bool {
        u64::from(self.length) > SPAN_BYTES
    }

    /// Whether these, which fill its bytes, are the headers that were indexed.
    pub(crate) fn has_headers<'a>(&self, headers: impl IntoIterator<Item = &'a Header>) -> bool {
        let (mut next, mut crc) = (self.base, 0);
        let in_order = headers.into_iter().all(|header| {
            crc = headers_crc(crc, header);
            std::mem::replace(&mut next, header.end_offset()) == header.base_offset
                && header.leader_epoch == self.epoch
        });
        in_order && next == self.end() && self.headers_crc.is_none_or(|known| known == crc)
    }

    /// What is left of it around a segment's damage.
    pub(crate) fn sound_parts(self, damage: &[Damage]) -> impl Iterator<Item = Span> {
        let from_here = &damage[damage.partition_point(|it| it.offsets.end <= self.base)..];
        let mut inside = from_here.iter().take_while(move |it| it.offsets.start < self.end());
        let mut rest = Some(self);
        std::iter::from_fn(move || {
            loop {
                let span = rest.take()?;
                let Some(Damage { offsets, bytes, .. }) = inside.next() else { return Some(span) };
                rest = span.part(offsets.end..span.end(), bytes.end..span.bytes().end);
                let before = span.part(span.base..offsets.start, span.bytes().start..bytes.start);
                if before.is_some() {
                    return before;
                }
            }
        })
    }

    fn part(&self, offsets: Range<Offset>, bytes: Range<u64>) -> Option<Span> {
        let is_inside = [self.base, offsets.start, offsets.end, self.end()].is_sorted()
            && [self.bytes().start, bytes.start, bytes.end, self.bytes().end].is_sorted();
        (is_inside && !offsets.is_empty() && !bytes.is_empty()).then(|| Span {
            base: offsets.start,
            offset_count: (offsets.end - offsets.start) as u32,
            position: bytes.start as u32,
            length: (bytes.end - bytes.start) as u32,
            headers_crc: None,
            ..*self
        })
    }
}

/// Extends a span's header checksum by one batch.
pub(crate) fn headers_crc(so_far: u32, header: &Header) -> u32 {
    let stamped = crc32c::crc32c_append(so_far, &header.stamp());
    crc32c::crc32c_append(stamped, &header.crc.to_be_bytes())
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Index {
    pub(crate) spans: Vec<Span>,
    pub(crate) ledger: Ledger,
}

impl Index {
    /// Adds the batch at `position`. A segment stays under 4 GiB, so positions fit.
    pub(crate) fn push(&mut self, position: u64, header: &Header, control: Option<&Control>) {
        let joins = |last: &Span| {
            let bytes = last.bytes();
            (bytes.end, last.end(), last.epoch)
                == (position, header.base_offset, header.leader_epoch)
                && position + header.batch_bytes as u64 - bytes.start <= SPAN_BYTES
                && u32::try_from(header.end_offset() - last.base).is_ok()
        };
        if !self.spans.last().is_some_and(joins) {
            if let Some(gap) =
                self.spans.last().map(Span::end).filter(|&it| it < header.base_offset)
            {
                self.ledger.note_gap(gap);
            }
            self.spans.push(Span {
                base: header.base_offset,
                offset_count: 0,
                position: position as u32,
                length: 0,
                epoch: header.leader_epoch,
                headers_crc: None,
                max_timestamp: i64::MIN,
            });
        }
        let span = self.spans.last_mut().expect("one was just pushed");
        span.offset_count = (header.end_offset() - span.base) as u32;
        span.length += header.batch_bytes as u32;
        span.headers_crc = Some(headers_crc(span.headers_crc.unwrap_or(0), header));
        span.max_timestamp = span.max_timestamp.max(header.max_timestamp);
        self.ledger.note(header, control);
    }

    /// The spans that hold `offset` or later ones.
    pub(crate) fn from(&self, offset: Offset) -> &[Span] {
        &self.spans[self.spans.partition_point(|span| span.end() <= offset)..]
    }

    /// As [`Index::from`], without what is damaged.
    pub(crate) fn sound_from<'a>(
        &'a self,
        offset: Offset,
        extent: &'a Extent,
    ) -> impl Iterator<Item = Span> + 'a {
        let parts = self.from(offset).iter().flat_map(|span| span.sound_parts(&extent.damage));
        parts.skip_while(move |part| part.end() <= offset)
    }

    /// The ranges of a segment that no span holds.
    pub(crate) fn gaps(&self, extent: &Extent) -> Vec<Damage> {
        let ends = self.spans.iter().map(|span| (span.end(), span.bytes().end));
        let starts = self.spans.iter().map(|span| (span.base, span.bytes().start));
        let between = [(extent.base, 0)].into_iter().chain(ends);
        let between = between.zip(starts.chain([(extent.end, extent.bytes)]));
        let gap = |(from, to): ((Offset, u64), (Offset, u64))| {
            let cause = if from.1 == to.1 { Cause::Missing } else { Cause::Checksum };
            (from.0 < to.0).then_some(Damage { offsets: from.0..to.0, bytes: from.1..to.1, cause })
        };
        between.filter_map(gap).collect()
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.spans.capacity() * size_of::<Span>() + self.ledger.memory_bytes()
    }
}

/// The first of `spans` that lie end to end within `bytes_max`, and at least one.
pub(crate) fn run(spans: impl IntoIterator<Item = Span>, bytes_max: u64) -> Vec<Span> {
    let mut taken: Option<Range<u64>> = None;
    let joins = |span: &Span| {
        let Range { start, end } = span.bytes();
        let taken = taken.get_or_insert(start..start);
        let joins = taken.end == start && (taken.is_empty() || end - taken.start <= bytes_max);
        taken.end = end;
        joins
    };
    spans.into_iter().take_while(joins).collect()
}

/// An index as it is stored, with what it describes.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct IndexFile {
    pub(crate) base: Offset,
    pub(crate) born: Generation,
    pub(crate) rewrites: u32,
    pub(crate) segment_bytes: u64,
    pub(crate) index: Index,
}

impl IndexFile {
    pub(crate) fn of(extent: &Extent, index: &Index) -> IndexFile {
        let &Extent { base, born, rewrites, bytes: segment_bytes, .. } = extent;
        IndexFile { base, born, rewrites, segment_bytes, index: index.clone() }
    }
}

impl Format for IndexFile {
    const KIND: [u8; 4] = *b"INDX";
    const VERSION: u16 = 1;

    fn is_sound(&self) -> bool {
        let spans = || self.index.spans.iter();
        let positions = spans().flat_map(|span| [span.bytes().start, span.bytes().end]);
        let offsets = spans().flat_map(|span| [span.base, span.end()]);
        positions.chain([self.segment_bytes]).is_sorted()
            && [self.base].into_iter().chain(offsets).is_sorted()
    }
}
