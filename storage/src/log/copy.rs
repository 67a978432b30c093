//! The source's half of a move between directories: reads a live log piece by piece, verifying.
//!
//! Invariant: the pieces, applied in order, give the source's files as they were when the last one
//! was read. Once the source is frozen, that is the whole log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use larch_protocol::Offset;

use super::checkpoint::Picture;
use super::index::{self, Index, IndexFile};
use super::lookup::{Patience, ReadError, read_bytes, with_index};
use super::manifest::{Cause, Extent, Manifest};
use super::segment::Segment;
use super::verify::check_spans;
use super::{Log, LogError};

/// A piece holds whole spans up to this size, or one larger batch.
const PIECE_BYTES: u64 = 1 << 20;
/// A log that changes under this many looks in a row sets the move back.
const LOOKS_MAX: usize = 1000;

/// One step of a copy, for [`Staging::apply`](super::Staging::apply).
pub struct Piece(pub(super) Step);

pub(super) enum Step {
    /// The source has trimmed or truncated this segment.
    Drop(Offset),
    Write {
        base: Offset,
        position: u64,
        bytes: Vec<u8>,
    },
    /// The segment is whole, and will not grow.
    Seal(IndexFile),
    /// The source is frozen, and this is all that was left.
    Finish(Box<Picture>),
}

impl Piece {
    /// How many bytes of records it holds.
    pub fn size_bytes(&self) -> usize {
        if let Step::Write { bytes, .. } = &self.0 { bytes.len() } else { 0 }
    }
}

/// How far a copy has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The bytes that have been copied.
    pub copied_bytes: u64,
    /// The bytes that the source has now.
    pub total_bytes: u64,
    /// How many offsets the copy is behind.
    pub offset_lag: u64,
}

/// Reads a log for a move.
pub struct Copier {
    log: Arc<Log>,
    /// By base offset. A truncation replaces a segment, so each is known by its identity.
    begun: BTreeMap<Offset, Begun>,
    finished: bool,
}

struct Begun {
    segment: Arc<Segment>,
    copied_bytes: u64,
    /// The offset after what has been copied.
    end: Offset,
    sealed: bool,
    /// Whether its file has been found to end too soon.
    short: bool,
}

impl Log {
    /// Syncs the log, and refuses every change until [`Log::thaw`]. Reads go on.
    pub fn freeze(&self) -> Result<(), LogError> {
        {
            let _no_change_is_under_way = (self.keeper.lock(), self.writer.lock());
            self.frozen.store(true, SeqCst);
        }
        self.sync()
    }

    /// Takes changes again. Never waits for the disk.
    pub fn thaw(&self) {
        self.frozen.store(false, SeqCst);
    }

    /// Whether a move is finishing, or has been committed. It does not wait for the disk.
    pub fn is_frozen(&self) -> bool {
        self.frozen.load(SeqCst)
    }
}

impl Copier {
    /// Starts at the log's first segment.
    pub fn new(log: Arc<Log>) -> Copier {
        Copier { log, begun: BTreeMap::new(), finished: false }
    }

    /// Never waits for the disk.
    pub fn progress(&self) -> Progress {
        let live = self.begun.values().filter(|begun| !begun.segment.is_retired());
        let positions = self.log.positions();
        let end = live.clone().map(|begun| begun.end).fold(positions.start, Offset::max);
        Progress {
            copied_bytes: live.map(|begun| begun.copied_bytes).sum(),
            total_bytes: self.log.size_bytes(),
            offset_lag: positions.end - end,
        }
    }

    /// The next piece, or `None` if the copy has caught up. With the log frozen, the last piece
    /// makes the copy a whole log of the next generation.
    pub fn read(&mut self) -> Result<Option<Piece>, ReadError> {
        for _ in 0..LOOKS_MAX {
            if self.log.check_open().is_err() || self.log.location.failed_sync.get().is_some() {
                break;
            }
            match self.step() {
                // A segment went, or was found short: the next look sees that.
                Err(ReadError::Changed) => {}
                step => return Ok(step?.map(Piece)),
            }
        }
        Err(ReadError::Changed)
    }

    fn step(&mut self) -> Result<Option<Step>, ReadError> {
        let frozen = self.log.frozen.load(SeqCst);
        let segments = {
            // A truncation retires its segments before it replaces them.
            let _between_changes = self.log.writer.lock();
            self.log.view.read().segments.clone()
        };
        let is_live = |begun: &Begun| {
            let at = segments.binary_search_by_key(&begun.segment.base, |segment| segment.base);
            at.is_ok_and(|at| Arc::ptr_eq(&segments[at], &begun.segment))
        };
        if let Some((&base, _)) = self.begun.iter().find(|(_, begun)| !is_live(begun)) {
            self.begun.remove(&base);
            return Ok(Some(Step::Drop(base)));
        }

        for (at, segment) in segments.iter().enumerate() {
            let fresh = || Begun {
                segment: segment.clone(),
                copied_bytes: 0,
                end: segment.base,
                sealed: false,
                short: false,
            };
            let begun = self.begun.entry(segment.base).or_insert_with(fresh);
            if begun.sealed {
                continue;
            }
            if let Some(step) = begun.next_bytes()? {
                return Ok(Some(step));
            }
            if at + 1 < segments.len() || frozen {
                let stored = |index: &Index, extent: &Extent| IndexFile::of(extent, index);
                let index = with_index(segment, Patience::Wait, stored)?;
                (begun.copied_bytes, begun.sealed) = (index.segment_bytes, true);
                return Ok(Some(Step::Seal(index)));
            }
        }
        if !frozen || std::mem::replace(&mut self.finished, true) {
            return Ok(None);
        }
        let mut picture = self.log.picture(&self.log.writer.lock()).0;
        picture.indexes.clear();
        // What could not be read is zeros in the copy. Under its old cause it would look healed,
        // and its whole segment would be read again while appends wait.
        let Manifest { sealed, open, .. } = &mut picture.manifest;
        let damage = sealed.iter_mut().chain([open]).flat_map(|extent| &mut extent.damage);
        damage.filter(|it| !it.bytes.is_empty()).for_each(|it| it.cause = Cause::Checksum);
        picture.manifest.generation = picture.manifest.generation.next();
        Ok(Some(Step::Finish(Box::new(picture))))
    }
}

impl Begun {
    /// The next run of spans. A span that has grown is read again whole, since its
    /// headers are checked as one.
    fn next_bytes(&mut self) -> Result<Option<Step>, ReadError> {
        let (segment, copied, short) = (&self.segment, self.copied_bytes, self.short);
        let spans = with_index(segment, Patience::Wait, |index, extent| {
            // Rotten bytes are copied as they are, as long as they can be read.
            let mut lost = extent.damage.clone();
            lost.retain(|it| short || it.cause != Cause::Checksum);
            let rest = &index.spans[index.spans.partition_point(|it| it.bytes().end <= copied)..];
            let readable = rest.iter().flat_map(|span| span.sound_parts(&lost));
            index::run(readable.skip_while(|it| it.bytes().end <= copied), PIECE_BYTES)
        })?;
        let Some((first, last)) = spans.first().zip(spans.last()) else { return Ok(None) };
        let position = first.bytes().start;
        let bytes = read_bytes(segment, position..last.bytes().end, Patience::Wait);
        // A missing range that was known to be rotten keeps that cause.
        self.short |= matches!(bytes, Err(ReadError::Changed));
        let bytes = bytes?;
        let damage = segment.extent().damage;
        let sound = Vec::from_iter(spans.iter().flat_map(|span| span.sound_parts(&damage)));
        let _the_copy_inherits_what_is_marked = check_spans(segment, &sound, position, &bytes);
        (self.copied_bytes, self.end) = (last.bytes().end, last.end());
        Ok(Some(Step::Write { base: segment.base, position, bytes }))
    }
}
