//! Finds a segment's batches by offset and by time.
//!
//! Invariant: spans are in order and hold whole batches. A span longer than [`SPAN_BYTES`] holds
//! exactly one, so a lookup never reads more than that.

use std::ops::Range;

use larch_protocol::Offset;
use larch_protocol::batch::Header;
use serde::{Deserialize, Serialize};

use super::manifest::{Extent, Generation};
use crate::files::Format;

pub(crate) const SPAN_BYTES: u64 = 64 << 10;

/// A run of adjacent batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) base: Offset,
    offset_count: u32,
    position: u32,
    length: u32,
    /// Covers what the batches' own CRCs leave out, and those CRCs.
    pub(crate) headers_crc: u32,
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
}

/// Extends a span's header checksum by one batch.
pub(crate) fn headers_crc(so_far: u32, header: &Header) -> u32 {
    let stamped = crc32c::crc32c_append(so_far, &header.stamp());
    crc32c::crc32c_append(stamped, &header.crc.to_be_bytes())
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Index {
    pub(crate) spans: Vec<Span>,
}

impl Index {
    /// Adds the batch at `position`. A segment stays under 4 GiB, so positions fit.
    pub(crate) fn push(&mut self, position: u64, header: &Header) {
        let joins = |last: &Span| {
            let bytes = last.bytes();
            bytes.end == position
                && position + header.batch_bytes as u64 - bytes.start <= SPAN_BYTES
                && u32::try_from(header.end_offset() - last.base).is_ok()
        };
        if !self.spans.last().is_some_and(joins) {
            self.spans.push(Span {
                base: header.base_offset,
                offset_count: 0,
                position: position as u32,
                length: 0,
                headers_crc: 0,
                max_timestamp: i64::MIN,
            });
        }
        let span = self.spans.last_mut().expect("one was just pushed");
        span.offset_count = (header.end_offset() - span.base) as u32;
        span.length += header.batch_bytes as u32;
        span.headers_crc = headers_crc(span.headers_crc, header);
        span.max_timestamp = span.max_timestamp.max(header.max_timestamp);
    }

    /// The spans that hold `offset` or later ones.
    pub(crate) fn from(&self, offset: Offset) -> &[Span] {
        &self.spans[self.spans.partition_point(|span| span.end() <= offset)..]
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.spans.capacity() * size_of::<Span>()
    }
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
