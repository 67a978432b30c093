//! Writing a damaged segment anew, with other replicas' batches in the place of its damage.
//!
//! Invariants:
//! - Only a sealed, checkpointed segment is replaced, and only committed offsets are filled.
//! - What nobody gives stays damaged. Only [`Repair::give_up`] drops a record.

mod patch;
mod settle;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use larch_protocol::batch::{Control, HEADER_BYTES, Header};
use larch_protocol::{LeaderEpoch, Offset};

pub use patch::{Gift, Patch};

use super::draft::Draft;
use super::lookup::{Patience, read_bytes};
use super::manifest::Cause;
use super::producers::Producers;
use super::segment::Segment;
use super::swap::Lease;
use super::transactions::Transactions;
use super::verify::Run;
use super::{Log, LogError, ReadError, RewriteError};

/// Damaged bytes up to this length are carried over, for whoever wants to salvage them.
const KEPT_BYTES_MAX: u64 = 16 << 20;

/// The repair of one segment, in steps. It ends the log's compaction, and keeps the next away.
pub struct Repair {
    turn: Turn,
    source: Arc<Segment>,
    draft: Draft,
    /// The first offset that the draft lacks.
    cursor: Offset,
    /// Where the draft first has batches in the place of damage.
    mended_from: Option<Offset>,
    /// What those batches say.
    producers: Producers,
    epoch_starts: Vec<(LeaderEpoch, Offset)>,
    /// That of the draft's last batch.
    epoch: Option<LeaderEpoch>,
}

/// What a repair needs next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Need {
    /// Another step. This one has copied so many bytes.
    Step(usize),
    /// [`Repair::fill`], [`Repair::leave`] or [`Repair::give_up`], for these offsets.
    Batches(Range<Offset>),
    /// [`Repair::finish`].
    Finish,
}

struct Turn(Arc<Log>, Lease);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.repairs.fetch_add(1, SeqCst);
    }
}

impl Repair {
    /// Begins on the segment that holds `offset`, and seals it if it is still open.
    pub fn begin(log: &Arc<Log>, offset: Offset, now_ms: i64) -> Result<Repair, RewriteError> {
        let (turn, source) = {
            let mut keeper = log.keeper.lock();
            let holder = log.view.read().segments_past(offset).first().cloned();
            let source =
                holder.filter(|_| !log.lease().is_a_repairs()).ok_or(ReadError::Changed)?;
            log.repairs.fetch_add(1, SeqCst);
            let turn = Turn(log.clone(), log.lease());
            {
                let _writer = log.writer.lock();
                log.check_synced()?;
                if log.view.read().end.segment == source.base {
                    log.roll()?;
                }
            }
            if keeper.manifest.open.base <= source.base {
                log.checkpoint_as(&mut keeper, now_ms)?;
            }
            (turn, source)
        };
        let draft = log.begin_draft(turn.1, std::slice::from_ref(&source))?;
        let (mended_from, producers, epoch_starts, epoch) = Default::default();
        let cursor = source.base;
        Ok(Repair { turn, source, draft, cursor, mended_from, producers, epoch_starts, epoch })
    }

    /// Copies some good batches, checking them. After an error, call [`Repair::abandon`].
    pub fn step(&mut self) -> Result<Need, RewriteError> {
        let Turn(log, lease) = &self.turn;
        log.check_lease(*lease)?;
        self.draft.flush().map_err(|cause| log.draft_failed(cause))?;
        let (extent, standing, cursor) = (self.source.extent(), log.standing(), self.cursor);
        if cursor >= extent.end {
            return Ok(Need::Finish);
        }
        if let Some(damage) = extent.damage.iter().find(|it| it.offsets.contains(&cursor)) {
            let end = damage.offsets.end.min(extent.end);
            if end > standing.start && cursor < standing.committed {
                return Ok(Need::Batches(cursor..end.min(standing.committed)));
            }
            self.leave(end)?;
            return Ok(Need::Step(0));
        }
        let later_damage = extent.damage.iter().map(|it| it.offsets.start).find(|&it| it > cursor);
        match Run::read_from(&self.source, cursor..later_damage.unwrap_or(extent.end))? {
            Some(run) if run.offsets().start == cursor => {
                run.batches().for_each(|batch| self.push(&batch.header, batch.bytes()));
                Ok(Need::Step(run.size_bytes()))
            }
            _ if self.source.extent().damage != extent.damage => Ok(Need::Step(0)),
            _ => Err(ReadError::Changed.into()),
        }
    }

    /// Puts in a patch for the offsets that were needed. Any before it stay damaged.
    pub fn fill(&mut self, patch: &Patch) -> Result<(), RewriteError> {
        let extent = self.source.extent();
        let Range { start, end } = patch.offsets();
        if start < self.cursor || end > extent.end || patch.headers[0].leader_epoch < self.epoch {
            return Err(ReadError::Changed.into());
        }
        // The giver may not have compacted it yet, and a position in a segment has 32 bits.
        if self.draft.size_bytes() + patch.size_bytes() as u64 + extent.bytes > u32::MAX.into() {
            return Err(RewriteError::NoRoom);
        }
        self.leave(start)?;
        self.mended_from.get_or_insert(start);
        let mut rest = &patch.bytes[..];
        for header in &patch.headers {
            if let Some(epoch) = header.leader_epoch.filter(|&it| Some(it) > self.epoch) {
                self.epoch_starts.push((epoch, header.base_offset));
            }
            let bytes = rest.split_off(..header.batch_bytes).expect("it holds its batches");
            // The ledgers will tell which transactions are open.
            let (control, unused) = (Control::of(header, bytes), &mut Transactions::default());
            self.producers.record(header, control.as_ref(), unused, extent.last_append_ms);
            self.push(header, bytes);
        }
        Ok(())
    }

    /// Leaves the offsets before `end` damaged, unless they have been trimmed.
    pub fn leave(&mut self, end: Offset) -> Result<(), RewriteError> {
        if end <= self.turn.0.positions().start {
            return self.blank(end);
        }
        let offsets = self.cursor..end;
        if !offsets.is_empty() {
            let mut known = self.source.extent().damage.into_iter();
            let known = known.find(|it| it.offsets.contains(&offsets.start));
            self.draft.spares_source |=
                known.as_ref().is_some_and(|it| it.cause == Cause::Unreadable)
                    || self.source.location.is_out_of_reach(&self.source.path());
            let known = known.filter(|it| it.offsets == offsets && it.cause == Cause::Checksum);
            let is_modest = |it: &Range<u64>| !it.is_empty() && it.end - it.start <= KEPT_BYTES_MAX;
            let place = known.map(|it| it.bytes).filter(is_modest);
            let kept = place.and_then(|it| read_bytes(&self.source, it, Patience::Wait).ok());
            // With no bytes there, a scan would take the next batch for one with a wrong offset.
            self.draft.push_damage(offsets, &kept.unwrap_or_else(|| vec![0; HEADER_BYTES]));
            self.cursor = end;
        }
        Ok(())
    }

    /// Puts empty batches in the place of the offsets before `end`, which readers then pass over.
    pub fn give_up(&mut self, end: Offset) -> Result<(), RewriteError> {
        if self.cursor < end {
            self.mended_from.get_or_insert(self.cursor);
        }
        self.blank(end)
    }

    /// Swaps the new file in, unless it mends nothing. Returns whether it did.
    pub fn finish(self, now_ms: i64) -> Result<bool, RewriteError> {
        if self.mended_from.is_none() {
            return Ok(self.abandon().map(|()| false)?);
        }
        let Repair { turn, source, draft, mended_from, producers, epoch_starts, .. } = self;
        let Turn(log, lease) = &turn;
        if let Err(error) = log.swap_in(*lease, draft, &[source], mended_from) {
            let _the_first_error_tells = log.discard_drafts(*lease);
            return Err(error);
        }
        // Recovery, or a follower, has never seen these batches.
        let mut keeper = log.keeper.lock();
        log.check_lease(*lease)?;
        log.writer.lock().absorb(producers);
        log.review_transactions(now_ms)?;
        for (epoch, offset) in epoch_starts {
            log.view.write().epochs.learn(epoch, offset);
        }
        let saved = log.checkpoint_as(&mut keeper, now_ms);
        drop(keeper);
        log.notify();
        Ok(saved.map(|()| true)?)
    }

    /// Removes the draft.
    pub fn abandon(self) -> Result<(), LogError> {
        drop(self.draft);
        self.turn.0.discard_drafts(self.turn.1)
    }

    fn blank(&mut self, end: Offset) -> Result<(), RewriteError> {
        let mut endings = if self.cursor < end { self.endings(end)? } else { Vec::new() };
        let epochs = self.turn.0.epochs();
        while self.cursor < end {
            let start = self.cursor;
            let epoch = epochs.epoch_at(start).max(self.epoch).unwrap_or_default();
            if !endings.is_empty() {
                let (header, bytes) = Control::settlement(&endings, start, Some(epoch));
                self.push(&header, &bytes);
                endings.clear();
                continue;
            }
            let next_epoch = epochs.starts().iter().map(|it| it.1).find(|&next| next > start);
            let until = end.min(next_epoch.unwrap_or(end)).min(start + Header::OFFSETS_MAX);
            let (header, bytes) = Header::filler(start..until, Some(epoch));
            self.push(&header, &bytes);
        }
        Ok(())
    }

    fn push(&mut self, header: &Header, bytes: &[u8]) {
        self.draft.push(header, bytes);
        (self.cursor, self.epoch) = (header.end_offset(), header.leader_epoch);
    }
}
