//! Compaction: keeping only the last record of each key.
//!
//! A pass first notes where each key was last written since the pass before, as far as its memory
//! reaches. Then it writes the segments up to there anew, and swaps each in.
//!
//! Invariants:
//! - Only segments that are checkpointed and committed are read or replaced.
//! - Offsets stay contiguous: an empty batch stands for each run of dropped ones within an epoch.
//!   So recovery and followers check a compacted log like any other, and no epoch loses its start.
//! - Until a swap is in the manifest, a failure costs only the draft.

mod history;
mod keys;
mod plan;

use std::collections::BTreeSet;
use std::sync::Arc;

use larch_protocol::Offset;
use larch_protocol::batch::{Batch, Record, Thinned};

pub use history::History;
pub use plan::CompactionConfig;

use super::draft::Draft;
use super::lookup::{DECOMPRESSED_BYTES_MAX, ReadError};
use super::segment::Segment;
use super::swap::{Lease, RewriteError};
use super::verify::Run;
use super::{Log, LogError};
use keys::Keys;

/// How many segments are joined into one at most. Each holds a descriptor for a while.
const JOINED_MAX: usize = 32;

/// One pass over a log, in steps. At most one may be under way for each log.
pub struct Compaction {
    log: Arc<Log>,
    lease: Lease,
    /// The segments that are still to be written anew, oldest first.
    segments: Vec<Arc<Segment>>,
    /// Where it reads next.
    cursor: Offset,
    sieve: Sieve,
    phase: Phase,
}

enum Phase {
    Noting,
    /// Reading the first segment, to see whether it would change at all.
    Probing,
    /// Copying this many segments into one.
    Copying(Box<Draft>, usize),
    Done,
}

/// Decides which records stay.
struct Sieve {
    keys: Keys,
    /// The log's start.
    start: Offset,
    /// Every key from the last pass's end up to here is in `keys`. Later records all stay.
    noted_end: Offset,
    /// Tombstones before this go.
    purge_end: Offset,
    /// The batches that idempotence remembers. They stay, even if empty.
    remembered: BTreeSet<Offset>,
    oldest_tombstone: Option<Offset>,
}

impl Sieve {
    fn keeps(&mut self, record: &Record<'_>) -> bool {
        let offset = record.offset;
        let Some(key) = record.key.filter(|_| offset < self.noted_end) else {
            return offset >= self.start;
        };
        if offset < self.start || self.keys.last(key) > Some(offset) {
            return false;
        }
        if record.value.is_none() && offset >= self.purge_end {
            self.oldest_tombstone.get_or_insert(offset);
        }
        record.value.is_some() || offset >= self.purge_end
    }

    fn thin(&mut self, batch: &Batch<'_>) -> Option<Thinned> {
        match batch.header.is_control() {
            true => Some(Thinned::Whole),
            false => batch.thin(DECOMPRESSED_BYTES_MAX, |record| self.keeps(record)).ok(),
        }
    }
}

impl Compaction {
    /// Does some work, and returns how many bytes it read. `None` means that the pass is over.
    /// After an error, call [`Compaction::abandon`].
    pub fn step(&mut self, now_ms: i64) -> Result<Option<usize>, RewriteError> {
        self.log.check_lease(self.lease)?;
        match self.phase {
            Phase::Noting => self.note().map(Some),
            Phase::Probing | Phase::Copying(..) if !self.segments.is_empty() => {
                self.sift().map(Some)
            }
            Phase::Probing | Phase::Copying(..) => {
                self.phase = Phase::Done;
                let Sieve { noted_end, oldest_tombstone, .. } = self.sieve;
                self.log.note_pass(self.lease, noted_end, oldest_tombstone, now_ms)?;
                Ok(None)
            }
            Phase::Done => Ok(None),
        }
    }

    /// Gives the pass up, and removes what it has not swapped in.
    pub fn abandon(self) -> Result<(), LogError> {
        drop(self.phase);
        self.log.discard_drafts(self.lease)
    }

    /// How much memory its table of keys takes.
    pub fn key_memory_bytes(&self) -> usize {
        self.sieve.keys.memory_bytes()
    }

    fn note(&mut self) -> Result<usize, RewriteError> {
        let (mut read_bytes, mut is_full) = (0, false);
        if let Some(segment) = self.segments.iter().find(|segment| segment.end() > self.cursor) {
            let sieve = &mut self.sieve;
            (self.cursor, read_bytes) = read_step(segment, self.cursor, |batch| {
                if is_full || batch.header.end_offset() <= sieve.noted_end {
                    return Some(());
                }
                let (_turn, body) = batch.body_in_turn(DECOMPRESSED_BYTES_MAX).ok()?;
                for record in batch.header.records(&body).filter(|_| !batch.header.is_control()) {
                    let Record { offset, key, .. } = record.ok()?;
                    let key = key.filter(|_| offset >= sieve.noted_end);
                    if key.is_some_and(|key| !sieve.keys.note(key, offset)) {
                        (sieve.noted_end, is_full) = (offset, true);
                        return Some(());
                    }
                }
                sieve.noted_end = batch.header.end_offset();
                Some(())
            })?;
        }
        if is_full || read_bytes == 0 {
            self.segments.retain(|segment| segment.base < self.sieve.noted_end);
            self.begin_group()?;
        }
        Ok(read_bytes)
    }

    /// Joins the first segments if they fit into one. Retention takes a segment whole, so where it
    /// goes by age, only those are joined that could have been written as one.
    fn begin_group(&mut self) -> Result<(), RewriteError> {
        let (config, mut bytes) = (self.log.config(), 0);
        let span_max_ms = config.retention_ms.map_or(i64::MAX, |it| it.min(config.segment_ms));
        let since_ms = self.segments.first().map_or(0, |first| first.extent().first_append_ms);
        let fits = |segment: &&Arc<Segment>| {
            bytes += segment.bytes();
            let span_ms = segment.extent().last_append_ms.saturating_sub(since_ms);
            bytes <= config.segment_bytes.into() && span_ms <= span_max_ms
        };
        let count = self.segments.iter().take(JOINED_MAX).take_while(fits).count();
        self.phase = Phase::Probing;
        self.cursor = self.segments.first().map_or(self.cursor, |first| first.base);
        if count > 1 { self.begin_copy(count) } else { Ok(()) }
    }

    fn begin_copy(&mut self, count: usize) -> Result<(), RewriteError> {
        let draft = self.log.begin_draft(self.lease, &self.segments[..count])?;
        (self.phase, self.cursor) = (Phase::Copying(Box::new(draft), count), self.segments[0].base);
        Ok(())
    }

    fn sift(&mut self) -> Result<usize, RewriteError> {
        let at = self.segments.partition_point(|segment| segment.end() <= self.cursor);
        let (segment, sieve) = (self.segments[at].clone(), &mut self.sieve);
        let mut would_change = false;
        let read_bytes;
        (self.cursor, read_bytes) = read_step(&segment, self.cursor, |batch| {
            let (header, thinned) = (&batch.header, sieve.thin(batch)?);
            let remembered = sieve.remembered.contains(&header.base_offset);
            match (&mut self.phase, thinned) {
                (Phase::Copying(draft, _), Thinned::Whole) => draft.push(header, batch.bytes()),
                (Phase::Copying(draft, _), Thinned::Part(part, bytes)) => draft.push(&part, &bytes),
                (Phase::Copying(draft, _), Thinned::Nothing) if remembered => {
                    let (emptied, bytes) = header.emptied();
                    draft.push(&emptied, &bytes);
                }
                (Phase::Copying(draft, _), Thinned::Nothing) => draft.skip(header),
                (_, thinned) => {
                    would_change |= thinned != Thinned::Whole && header.record_count > 0
                }
            }
            Some(())
        })?;

        let is_read = self.cursor >= segment.end();
        match std::mem::replace(&mut self.phase, Phase::Probing) {
            Phase::Copying(draft, count) if is_read && at + 1 == count => {
                let sources: Vec<_> = self.segments.drain(..count).collect();
                self.log.swap_in(self.lease, *draft, &sources, None)?;
                self.begin_group()?;
            }
            Phase::Copying(mut draft, count) => {
                draft.flush().map_err(|cause| self.log.draft_failed(cause))?;
                self.phase = Phase::Copying(draft, count);
            }
            _ if would_change => self.begin_copy(1)?,
            _ if is_read => {
                self.segments.remove(0);
                self.begin_group()?;
            }
            _ => {}
        }
        Ok(read_bytes)
    }
}

/// Shows `visit` the checked batches of some spans from `offset` on, and returns where they end
/// and their length. A batch that it answers with `None` is damaged.
fn read_step(
    segment: &Arc<Segment>,
    offset: Offset,
    mut visit: impl FnMut(&Batch<'_>) -> Option<()>,
) -> Result<(Offset, usize), ReadError> {
    let run = Run::read_from(segment, offset..segment.end())?;
    if let Some(damage) = segment.contents.read().extent.damage.first() {
        return Err(ReadError::Damaged(damage.clone()));
    }
    let run = run.ok_or(ReadError::Changed)?;
    for batch in run.batches() {
        visit(&batch).ok_or_else(|| run.reject(segment, &batch))?;
    }
    Ok((run.offsets().end, run.size_bytes()))
}
