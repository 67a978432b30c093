//! Compaction: keeping only the last record of each key.
//!
//! A pass first notes where each key was last written since the pass before, as far as its memory
//! reaches. Then it writes the segments up to there anew, and swaps each in.
//!
//! Invariants:
//! - Only segments that are checkpointed and below the last stable offset are read or replaced.
//! - A pass drops aborted records, and takes the others out of their transactions. So a marker is
//!   needed only by replicas that have not compacted past it, and goes as a tombstone does.
//! - Offsets stay contiguous: an empty batch stands for each run of dropped ones within an epoch.
//!   So recovery and followers check a compacted log like any other, and no epoch loses its start.
//! - Until a swap is in the manifest, a failure costs only the draft.

mod history;
mod keys;
mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use larch_protocol::batch::{Batch, Header, Record, Thinned};
use larch_protocol::{Offset, ProducerId};

pub use history::History;
pub use plan::CompactionConfig;

use super::draft::Draft;
use super::ledger::{ENTRIES_MAX, Fate};
use super::lookup::{DECOMPRESSED_BYTES_MAX, Patience, ReadError};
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
    /// Tombstones and markers before this go.
    purge_end: Offset,
    /// The batches that idempotence remembers. They stay, even if empty, and so do the markers.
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

    fn thin(&mut self, batch: &Batch<'_>, aborted: &Aborted) -> Option<Thinned> {
        let (header, offset) = (&batch.header, batch.header.base_offset);
        if header.is_control() {
            if (self.purge_end..self.noted_end).contains(&offset) {
                self.oldest_tombstone.get_or_insert(offset);
            }
            let stays = offset >= self.purge_end || self.remembered.contains(&offset);
            return Some(if stays { Thinned::Whole } else { Thinned::Nothing });
        }
        if aborted.holds(header) {
            return Some(Thinned::Nothing);
        }
        let (header, bytes) = match batch.thin(DECOMPRESSED_BYTES_MAX, |it| self.keeps(it)).ok()? {
            Thinned::Whole if header.is_transactional() => header.committed(batch.bytes().to_vec()),
            Thinned::Part(part, bytes) if header.is_transactional() => part.committed(bytes),
            thinned => return Some(thinned),
        };
        Some(Thinned::Part(header, bytes))
    }
}

/// The aborted transactions in the rest of a segment: the end of each, by producer and first offset.
struct Aborted(BTreeMap<(ProducerId, Offset), Offset>);

impl Aborted {
    /// Fails if the outcome of any transaction there is not known.
    fn find(log: &Log, segment: &Arc<Segment>, from: Offset) -> Result<Aborted, ReadError> {
        let hidden = log.hidden_in(segment, from..segment.end(), Patience::Wait)?;
        match hidden.iter().find(|it| matches!(it.fate, Fate::Unknown | Fate::Open)) {
            Some(stretch) => Err(log.undecided(stretch)),
            None => {
                Ok(Aborted(hidden.iter().map(|it| ((it.producer, it.first), it.end)).collect()))
            }
        }
    }

    fn holds(&self, header: &Header) -> bool {
        header.transaction().is_some_and(|stamp| {
            let mut begun = self.0.range((stamp.id, Offset(0))..=(stamp.id, header.base_offset));
            begun.next_back().is_some_and(|(_, &end)| header.base_offset < end)
        })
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
            let aborted = Aborted::find(&self.log, segment, self.cursor.max(sieve.start))?;
            (self.cursor, read_bytes) = read_step(segment, self.cursor, |batch| {
                if is_full || batch.header.end_offset() <= sieve.noted_end {
                    return Some(());
                }
                let (_turn, body) = batch.body_in_turn(DECOMPRESSED_BYTES_MAX).ok()?;
                let counts = !batch.header.is_control() && !aborted.holds(&batch.header);
                for record in batch.header.records(&body).filter(|_| counts) {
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
        let (config, mut bytes, mut entries) = (self.log.config(), 0, 0u32);
        let span_max_ms = config.retention_ms.map_or(i64::MAX, |it| it.min(config.segment_ms));
        let since_ms = self.segments.first().map_or(0, |first| first.extent().first_append_ms);
        let fits = |segment: &&Arc<Segment>| {
            bytes += segment.bytes();
            let span_ms = segment.extent().last_append_ms.saturating_sub(since_ms);
            entries = entries.saturating_add(segment.extent().ledger_entries);
            bytes <= config.segment_bytes.into() && span_ms <= span_max_ms && entries <= ENTRIES_MAX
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
        let aborted = Aborted::find(&self.log, &segment, self.cursor.max(sieve.start))?;
        let mut would_change = false;
        let read_bytes;
        (self.cursor, read_bytes) = read_step(&segment, self.cursor, |batch| {
            let (header, thinned) = (&batch.header, sieve.thin(batch, &aborted)?);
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
