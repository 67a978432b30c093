//! Appending, rolling and syncing.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use larch_protocol::batch::{Admitted, Header, STAMP_BYTES};
use larch_protocol::{LeaderEpoch, ProducerId};

use super::manifest::Mark;
use super::producers::Producers;
use super::segment::Segment;
use super::{Appended, Log, LogError};
use crate::Trouble;
use crate::files::sync_folder;

impl Log {
    /// Starts a leader epoch at the log's end. Appends of any other epoch are refused from here on.
    /// An older epoch than the log knows is refused too: recovery would take its batches for damage.
    pub fn begin_epoch(&self, epoch: LeaderEpoch) -> Result<(), LogError> {
        let _writer = self.writer.lock();
        self.check_thawed()?;
        let mut view = self.view.write();
        if view.epochs.latest() > Some(epoch) {
            return Err(LogError::Fenced(epoch));
        }
        let end = view.end.offset;
        view.epochs.begin(epoch, end);
        view.following = false;
        Ok(())
    }

    /// Stamps a producer's batch and writes it. A retry of a stored batch writes nothing, and
    /// returns where the first copy is.
    pub fn append(
        &self,
        batch: &Admitted,
        epoch: LeaderEpoch,
        now_ms: i64,
    ) -> Result<Appended, LogError> {
        let mut producers = self.writer.lock();
        self.check_synced()?;
        let base_offset = {
            let view = self.view.read();
            if view.following || view.epochs.latest() != Some(epoch) {
                return Err(LogError::Fenced(epoch));
            }
            view.end.offset
        };
        if let Some(first_copy) = producers.check(batch.header())? {
            return Ok(first_copy);
        }

        let header = Header { base_offset, leader_epoch: Some(epoch), ..*batch.header() };
        let (segment, stamp) = (self.segment_for(&header, now_ms)?, header.stamp());
        let parts = [&stamp, &batch.bytes()[STAMP_BYTES..]];
        self.write(&mut producers, &segment, parts, &[header], now_ms)?;
        drop(producers);
        self.notify();
        Ok(Appended::of(&header))
    }

    /// The segment that takes a batch, after a roll if one is due. The caller holds `writer`.
    pub(super) fn segment_for(
        &self,
        header: &Header,
        now_ms: i64,
    ) -> Result<Arc<Segment>, LogError> {
        let (segment, end, config) = {
            let view = self.view.read();
            (view.active().clone(), view.end, view.config)
        };
        let too_large = end.position + header.batch_bytes as u64 > config.segment_bytes.into();
        let age_ms = now_ms.saturating_sub(segment.contents.read().extent.first_append_ms);
        let is_due = end.position > 0 && (too_large || age_ms >= config.segment_ms);
        if is_due || self.location.must_roll.load(SeqCst) { self.roll() } else { Ok(segment) }
    }

    /// Writes the batches that `headers` describe at the end of the last segment, and shows them
    /// to readers. The caller holds `writer`, whose contents these producers are.
    pub(super) fn write(
        &self,
        producers: &mut Producers,
        segment: &Arc<Segment>,
        parts: [&[u8]; 2],
        headers: &[Header],
        now_ms: i64,
    ) -> Result<(), LogError> {
        let file = segment.open().map_err(|cause| self.stumble(cause))?;
        segment
            .write(&*file, &mut parts.map(IoSlice::new), segment.bytes())
            .map_err(|cause| self.fail(cause))?;

        // A sync may have failed while this was being written.
        self.check_synced()?;
        headers.iter().for_each(|header| producers.record(header, now_ms));
        let (mut view, mut contents) = (self.view.write(), segment.contents.write());
        view.keep_recent(parts, self.location.caches.journal.append_bytes);
        for header in headers {
            contents.push(view.end.position, header, now_ms);
            view.end.position += header.batch_bytes as u64;
            (view.end.offset, view.end.epoch) = (header.end_offset(), header.leader_epoch);
            header.leader_epoch.inspect(|&epoch| view.epochs.begin(epoch, header.base_offset));
        }
        Ok(())
    }

    /// Whether the log remembers a batch of this producer.
    pub fn knows_producer(&self, id: ProducerId) -> bool {
        self.writer.lock().knows(id)
    }

    /// As `check_thawed`, and fails the log if a sync did as one of its descriptors was evicted.
    pub(super) fn check_synced(&self) -> Result<(), LogError> {
        self.check_thawed()?;
        self.location.failed_sync.get().map_or(Ok(()), |cause| Err(self.fail(cause.clone())))
    }

    /// Goes on in a new file. The old one is sealed by the next checkpoint, so nothing is synced
    /// here. The caller holds `writer`.
    pub(super) fn roll(&self) -> Result<Arc<Segment>, LogError> {
        let end = self.view.read().end;
        let segment = Segment::create(&self.location, end.offset, end.generation)
            .map_err(|cause| self.stumble(cause))?;
        let mut view = self.view.write();
        self.location.must_roll.store(false, SeqCst);
        view.segments.push(segment.clone());
        view.end = Mark { segment: end.offset, position: 0, ..end };
        Ok(segment)
    }

    /// Whether anything has been written that is not durable. Never waits for the disk.
    pub fn is_dirty(&self) -> bool {
        let view = self.view.read();
        view.durable != view.end
    }

    /// Makes all that was appended before the call durable in its segments.
    pub fn sync(&self) -> Result<(), LogError> {
        let _alone = self.syncing.lock();
        self.sync_alone()
    }

    /// The caller holds `syncing`, which also keeps the generation from changing.
    pub(super) fn sync_alone(&self) -> Result<(), LogError> {
        self.check_open()?;
        let (from, target, segments) = {
            let view = self.view.read();
            (view.synced, view.end, view.segments_from(view.synced.segment).to_vec())
        };
        if from == target {
            return Ok(());
        }
        for segment in &segments {
            segment.sync().map_err(|cause| self.fail(cause))?;
        }
        if from.segment != target.segment {
            sync_folder(&*self.location.disk, self.location.folder()).map_err(|cause| {
                // Out of descriptors, the folder was not even opened: no sync has failed.
                if cause.trouble() == Trouble::Process { cause.into() } else { self.fail(cause) }
            })?;
        }
        self.check_open()?;
        let mut view = self.view.write();
        (view.synced, view.durable) = (target, view.durable.max(target));
        if view.durable == view.end {
            view.recent = Vec::new();
        }
        drop(view);
        self.notify();
        Ok(())
    }
}
