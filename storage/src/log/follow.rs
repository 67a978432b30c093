//! Appending what a leader has stored, as it is.
//!
//! Invariant: nothing is written that recovery would not take for a good batch in its place.

use std::ops::Range;

use larch_protocol::batch::{self, BatchError, Control, Header};
use larch_protocol::{LeaderEpoch, Offset};

use super::{Log, LogError};

/// Why a leader's batch is not appended.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum CopyError {
    #[error("the leader's batch at offset {at} is damaged: {cause}")]
    Damaged { at: Offset, cause: BatchError },
    #[error("the leader sent a batch from offset {found}, and {expected} comes next")]
    Misplaced { found: Offset, expected: Offset },
    #[error("the leader's batch at offset {0} has a leader epoch that is out of order")]
    Epoch(Offset),
    #[error("the log does not follow a leader")]
    NotFollowing,
}

impl Log {
    /// Refuses producers' batches from here on, and takes a leader's, until an epoch is begun.
    pub fn follow(&self) -> Result<(), LogError> {
        let _writer = self.writer.lock();
        self.check_thawed()?;
        self.view.write().following = true;
        Ok(())
    }

    /// Appends the batches of a leader in `epoch`, up to the first that does not pass its checks.
    pub fn append_copies(
        &self,
        mut bytes: &[u8],
        epoch: LeaderEpoch,
        now_ms: i64,
    ) -> Result<(), LogError> {
        let end = self.positions().end;
        let (headers, flaw) = check(bytes, epoch, end);
        // The leader has compacted a run away, and this log ends inside it.
        let straddles = |it: &&Header| it.base_offset < end && end < it.end_offset();
        if let Some(run) = headers.first().filter(straddles).filter(|it| it.record_count == 0) {
            let (_, rest_of_run) = Header::filler(end..run.end_offset(), run.leader_epoch);
            self.append_copies(&rest_of_run, epoch, now_ms)?;
            return self.append_copies(&bytes[run.batch_bytes..], epoch, now_ms);
        }
        if let Some(first) = headers.first() {
            self.make_way_for(first, now_ms)?;
            let mut producers = self.writer.lock();
            self.check_synced()?;
            self.check_next(first)?;
            let mut rest = &headers[..];
            while let Some(next) = rest.first() {
                let segment = self.segment_for(next, now_ms)?;
                let room = u64::from(self.config().segment_bytes).saturating_sub(segment.bytes());
                let mut length = 0;
                let fits = |header: &&Header| {
                    let fits = length == 0 || (length + header.batch_bytes) as u64 <= room;
                    length += if fits { header.batch_bytes } else { 0 };
                    fits
                };
                let (now, later) = rest.split_at(rest.iter().take_while(fits).count());
                let controls = controls_of(now, bytes);
                self.write(&mut producers, &segment, &[&bytes[..length]], now, &controls, now_ms)?;
                (rest, bytes) = (later, &bytes[length..]);
            }
            drop(producers);
            self.notify();
        }
        flaw.map_or(Ok(()), |flaw| Err(flaw.into()))
    }

    /// The damaged offsets of one leader epoch around `offset`, for a follower to [skip](Log::skip).
    /// Never waits for the disk.
    pub fn hole_at(&self, offset: Offset) -> Option<(Range<Offset>, LeaderEpoch)> {
        let damage = self.damage().into_iter().find(|it| it.offsets.contains(&offset))?.offsets;
        let view = self.view.read();
        let epoch = view.epochs.epoch_at(offset)?;
        let (_, epoch_end) = view.epochs.end_of(epoch, view.end.offset)?;
        // The log's start may lie inside a batch, and a hole begins with one.
        let start = if offset == view.start { damage.start } else { offset };
        Some((start..damage.end.min(epoch_end), epoch))
    }

    /// Goes on after offsets that the leader has lost. They are damage here too, until a repair.
    pub fn skip(
        &self,
        offsets: Range<Offset>,
        epoch: LeaderEpoch,
        now_ms: i64,
    ) -> Result<(), LogError> {
        let (found, expected) = (offsets.start, self.positions().end);
        if found > expected || offsets.end <= expected || offsets.end.0 > i64::MAX as u64 {
            return Err(CopyError::Misplaced { found, expected }.into());
        }
        let end = offsets.end.min(expected + Header::OFFSETS_MAX / 2);
        let start = found.max(Offset(end.0.saturating_sub(Header::OFFSETS_MAX)));
        self.make_way_for(&Header::filler(start..end, Some(epoch)).0, now_ms)?;
        {
            let _writer = self.writer.lock();
            self.check_synced()?;
            let start = self.positions().end.clamp(start, expected);
            let hole = Header::filler(start..end, Some(epoch)).0;
            self.check_next(&hole)?;
            self.roll_over(Some((&hole, now_ms)))?;
        }
        // No segment can tell of it.
        let saved = self.checkpoint(now_ms);
        self.notify();
        saved
    }

    fn make_way_for(&self, first: &Header, now_ms: i64) -> Result<(), LogError> {
        let (start, end) = {
            let view = self.view.read();
            if !view.following {
                return Err(CopyError::NotFollowing.into());
            }
            (view.start, view.end.offset)
        };
        // The leader's log starts in the middle of this batch.
        if start == end && first.base_offset < end && end < first.end_offset() {
            return self.restart_at(first.base_offset, now_ms);
        }
        // It led an epoch without a record, and the next leader has records from before that. Left
        // on disk, that epoch would make recovery take them for damage.
        if self.view.read().epochs.latest() > first.leader_epoch {
            let mut keeper = self.keeper.lock();
            self.check_thawed()?;
            let mut epochs = self.epochs();
            epochs.truncate(end);
            let at = self.view.read().end;
            self.store_epochs(&mut keeper, at, epochs)?;
            self.view.write().epochs.truncate(end);
        }
        Ok(())
    }

    /// The caller holds `writer`.
    fn check_next(&self, first: &Header) -> Result<(), CopyError> {
        let view = self.view.read();
        let (found, expected) = (first.base_offset, view.end.offset);
        if !view.following {
            Err(CopyError::NotFollowing)
        } else if found != expected {
            Err(CopyError::Misplaced { found, expected })
        } else if first.leader_epoch < view.epochs.latest() {
            Err(CopyError::Epoch(found))
        } else {
            Ok(())
        }
    }
}

/// What each of the batches in `bytes` says, or nothing if none is a control batch.
fn controls_of(headers: &[Header], mut bytes: &[u8]) -> Vec<Option<Control>> {
    let control = |header: &Header| Control::of(header, bytes.split_off(..header.batch_bytes)?);
    match headers.iter().any(Header::is_control) {
        true => headers.iter().map(control).collect(),
        false => Vec::new(),
    }
}

/// The headers of the good batches at the start of `bytes`, and what is wrong with the next.
pub(super) fn check(
    bytes: &[u8],
    epoch: LeaderEpoch,
    end: Offset,
) -> (Vec<Header>, Option<CopyError>) {
    let mut headers: Vec<Header> = Vec::new();
    let checked = batch::batches(bytes).try_for_each(|batch| {
        let before = headers.last();
        let expected = before.map_or(end, Header::end_offset);
        let batch = batch.and_then(|batch| batch.verify_crc().map(|()| batch));
        let header = batch.map_err(|cause| CopyError::Damaged { at: expected, cause })?.header;
        if before.is_some() && header.base_offset != expected {
            return Err(CopyError::Misplaced { found: header.base_offset, expected });
        }
        let lowest = before.and_then(|it| it.leader_epoch).unwrap_or_default();
        if !header.leader_epoch.is_some_and(|it| (lowest..=epoch).contains(&it)) {
            return Err(CopyError::Epoch(header.base_offset));
        }
        headers.push(header);
        Ok(())
    });
    (headers, checked.err())
}
