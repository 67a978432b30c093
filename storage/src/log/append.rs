//! Appending, rolling and syncing.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use larch_protocol::batch::{Admitted, Control, Header, Marker, STAMP_BYTES};
use larch_protocol::{LeaderEpoch, ProducerId, TxnSerial};

use super::contents::warn_of_damage;
use super::ledger::ENTRIES_MAX;
use super::manifest::{Cause, Damage, Mark};
use super::producers::{ProducerState, Producers};
use super::scan::Found;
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
        self.stir();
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
        self.append_some(&[batch], epoch, now_ms).map(|stored| stored[0])
    }

    /// As [`Log::append`] for the first of `batches`. As many of the next as are sure to be stored
    /// share its write. The result speaks of those that it took, or of the first alone.
    pub(crate) fn append_some(
        &self,
        batches: &[&Admitted],
        epoch: LeaderEpoch,
        now_ms: i64,
    ) -> Result<Vec<Appended>, LogError> {
        let mut control = Control::of(batches[0].header(), batches[0].bytes());
        // Followers and recovery know a marker only by its bytes.
        if let Some(Control::Marker(marker)) = control.take_if(|_| batches[0].ends_only.is_some()) {
            let marker = Marker { serial: TxnSerial(0), ..marker };
            let mut unnumbered = marker.batch(batches[0].header().max_timestamp);
            unnumbered.ends_only = batches[0].ends_only;
            return self.append_as(&[&unnumbered], Some(Control::Marker(marker)), epoch, now_ms);
        }
        self.append_as(
            if control.is_some() { &batches[..1] } else { batches },
            control,
            epoch,
            now_ms,
        )
    }

    /// `control` is what the first batch says.
    fn append_as(
        &self,
        batches: &[&Admitted],
        control: Option<Control>,
        epoch: LeaderEpoch,
        now_ms: i64,
    ) -> Result<Vec<Appended>, LogError> {
        let mut producers = self.writer.lock();
        self.check_synced()?;
        let (base_offset, segment_bytes) = {
            let view = self.view.read();
            if view.following || view.epochs.latest() != Some(epoch) {
                return Err(LogError::Fenced(epoch));
            }
            let stored = match &control {
                Some(Control::Marker(marker)) => {
                    producers.check_marker(marker, batches[0].ends_only, &view.transactions)?
                }
                _ => producers.check(batches[0], &view.transactions)?,
            };
            if let Some(first_copy) = stored {
                return Ok(vec![first_copy]);
            }
            (view.end.offset, u64::from(view.config.segment_bytes))
        };

        let first = Header { base_offset, leader_epoch: Some(epoch), ..*batches[0].header() };
        let (segment, mut headers) = (self.segment_for(&first, now_ms)?, vec![first]);
        let mut end = segment.bytes() + first.batch_bytes as u64;
        let view = self.view.read();
        for batch in &batches[1..] {
            end += batch.bytes().len() as u64;
            if end > segment_bytes || !producers.continues(&headers, batch, &view.transactions) {
                break;
            }
            let base_offset = headers[headers.len() - 1].end_offset();
            headers.push(Header { base_offset, leader_epoch: Some(epoch), ..*batch.header() });
        }
        drop(view);
        let stamps = Vec::from_iter(headers.iter().map(Header::stamp));
        let parts = stamps.iter().zip(batches);
        let parts = parts.flat_map(|(stamp, batch)| [&stamp[..], &batch.bytes()[STAMP_BYTES..]]);
        self.write(&mut producers, &segment, &Vec::from_iter(parts), &headers, &[control], now_ms)?;
        drop(producers);
        self.notify();
        Ok(headers.iter().map(Appended::of).collect())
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
        let (age_ms, too_large) = {
            let extent = &segment.contents.read().extent;
            let has_a_full_ledger = extent.ledger_entries >= ENTRIES_MAX;
            (now_ms.saturating_sub(extent.first_append_ms), too_large || has_a_full_ledger)
        };
        let is_due = end.position > 0 && (too_large || age_ms >= config.segment_ms);
        let must_roll = self.location.must_roll.load(SeqCst);
        if must_roll && end.offset == segment.base {
            self.location.must_roll.store(false, SeqCst);
            return Ok(segment);
        }
        if is_due || must_roll { self.roll() } else { Ok(segment) }
    }

    /// Writes the batches that `headers` describe at the end of the last segment, and shows them
    /// to readers. `controls` has what the first of them say, up to the last control batch. The
    /// caller holds `writer`, whose contents these producers are.
    pub(super) fn write(
        &self,
        producers: &mut Producers,
        segment: &Arc<Segment>,
        parts: &[&[u8]],
        headers: &[Header],
        controls: &[Option<Control>],
        now_ms: i64,
    ) -> Result<(), LogError> {
        let file = segment.open().map_err(|cause| self.stumble(cause))?;
        let slices = &mut Vec::from_iter(parts.iter().map(|part| IoSlice::new(part)));
        segment.write(&*file, slices, segment.bytes()).map_err(|cause| self.fail(cause))?;

        // A sync may have failed while this was being written.
        self.check_synced()?;
        let (mut view, mut contents) = (self.view.write(), segment.contents.write());
        view.keep_recent(parts, self.location.caches.journal.append_bytes);
        for (at, header) in headers.iter().enumerate() {
            let control = controls.get(at).and_then(Option::as_ref);
            producers.record(header, control, &mut view.transactions, now_ms);
            contents.push_written(header, control, now_ms);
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

    /// The producers that it remembers, by id.
    pub fn producers(&self) -> Vec<ProducerState> {
        let producers = self.writer.lock();
        let transactions = self.view.read().transactions.clone();
        producers.states(&transactions)
    }

    /// As `check_thawed`, and fails the log if a sync did as one of its descriptors was evicted.
    pub(super) fn check_synced(&self) -> Result<(), LogError> {
        self.check_thawed()?;
        self.location.failed_sync.get().map_or(Ok(()), |cause| Err(self.fail(cause.clone())))
    }

    /// Goes on in a new file. The old one is sealed by the next checkpoint, so nothing is synced
    /// here. The caller holds `writer`.
    pub(super) fn roll(&self) -> Result<Arc<Segment>, LogError> {
        self.roll_over(None)
    }

    /// As `roll`. The old segment may end in a hole: the offsets of a batch that it never got.
    pub(super) fn roll_over(&self, hole: Option<(&Header, i64)>) -> Result<Arc<Segment>, LogError> {
        let (old, end) = {
            let view = self.view.read();
            (view.active().clone(), view.end)
        };
        let base = hole.map_or(end.offset, |(header, _)| header.end_offset());
        let segment = Segment::create(&self.location, base, end.generation)
            .map_err(|cause| self.stumble(cause))?;
        let mut view = self.view.write();
        self.location.must_roll.store(false, SeqCst);
        view.segments.push(segment.clone());
        view.end = Mark { segment: base, position: 0, offset: base, ..end };
        old.contents.write().newest = Default::default();
        if let Some((header, now_ms)) = hole {
            let bytes = end.position..end.position;
            let damage = Damage { offsets: end.offset..base, bytes, cause: Cause::Missing };
            old.contents.write().note(Found::Damage(damage.clone()), now_ms);
            header.leader_epoch.inspect(|&epoch| view.epochs.begin(epoch, end.offset));
            view.end.epoch = header.leader_epoch;
            drop(view);
            warn_of_damage(&self.location, old.base, &damage);
        }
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
