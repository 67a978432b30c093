//! Saves what a start would otherwise have to read the segments for, and seals rolled segments.
//!
//! Invariant: all that a saved file describes was synced first, and the manifest is written last.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::index::IndexFile;
use super::location::{INDEX, Location};
use super::manifest::{Manifest, Mark, Snapshot};
use super::producers::{ProducerFile, Producers};
use super::schedule::{AT_ONCE, Schedule};
use super::segment::Segment;
use super::{EpochCache, Log, LogError};
use crate::IoError;
use crate::files::{self, Slots};

/// The owner of a replica's small files.
pub(super) struct Keeper {
    pub(super) slots: Slots<Manifest>,
    /// As it is on disk.
    pub(super) manifest: Manifest,
    /// As they are on disk.
    pub(super) epochs: EpochCache,
    pub(super) schedule: Schedule,
}

/// A log at one moment, ready to be written out.
pub(super) struct Picture {
    pub(super) manifest: Manifest,
    pub(super) indexes: Vec<IndexFile>,
    pub(super) senders: ProducerFile,
    pub(super) epochs: EpochCache,
}

impl Picture {
    /// Writes every file, the manifest last.
    pub(super) fn save(
        &self,
        location: &Location,
        slots: &mut Slots<Manifest>,
    ) -> Result<(), IoError> {
        let disk = &*location.disk;
        for index in &self.indexes {
            files::put(disk, &location.segment_file(index.base, INDEX), index)?;
        }
        let at = self.manifest.mark();
        files::put(disk, &location.file(ProducerFile::NAME), &snapshot(at, &self.senders))?;
        files::replace(disk, &location.file(EpochCache::NAME), &snapshot(at, &self.epochs))?;
        slots.store_both(disk, location.folder(), &self.manifest)
    }
}

fn snapshot<T: Clone>(at: Mark, state: &T) -> Snapshot<T> {
    Snapshot { generation: at.generation, end: at.offset, state: state.clone() }
}

impl Log {
    /// Syncs the log and saves its indexes, producers, epochs and manifest, if any has changed.
    pub fn checkpoint(&self, now_ms: i64) -> Result<(), LogError> {
        let mut keeper = self.keeper.lock();
        match self.unsaved_bytes(&keeper) {
            Some(_) => self.checkpoint_as(&mut keeper, now_ms),
            None => self.save_epochs(&mut keeper),
        }
    }

    /// Makes a checkpoint if a segment has rolled, or enough bytes or time have gone by.
    pub fn checkpoint_if_due(&self, now_ms: i64) -> Result<(), LogError> {
        let mut keeper = self.keeper.lock();
        let syncs = self.config().sync_appends;
        match self.unsaved_bytes(&keeper) {
            Some(bytes) if keeper.schedule.is_due(bytes, syncs, now_ms) => {
                self.checkpoint_as(&mut keeper, now_ms)
            }
            _ => self.save_epochs(&mut keeper),
        }
    }

    /// `None` if the manifest is current, and [`AT_ONCE`] if more than bytes have changed.
    fn unsaved_bytes(&self, keeper: &Keeper) -> Option<u64> {
        let (saved, end) = (keeper.manifest.mark(), self.view.read().end);
        if saved.segment != end.segment || self.location.unsaved.load(SeqCst) {
            return Some(AT_ONCE);
        }
        Some(end.position - saved.position).filter(|&bytes| bytes > 0)
    }

    /// Saves the epochs alone, as of the durable end, so that a new epoch costs no checkpoint.
    fn save_epochs(&self, keeper: &mut Keeper) -> Result<(), LogError> {
        self.check_open()?;
        if self.view.read().epochs == keeper.epochs {
            return Ok(());
        }
        let (at, epochs) = {
            let view = self.view.read();
            (view.end, view.epochs.clone())
        };
        self.store_epochs(keeper, at, epochs)
    }

    pub(super) fn store_epochs(
        &self,
        keeper: &mut Keeper,
        at: Mark,
        epochs: EpochCache,
    ) -> Result<(), LogError> {
        self.sync()?;
        let path = self.location.file(EpochCache::NAME);
        files::replace(&*self.location.disk, &path, &snapshot(at, &epochs))
            .map_err(|cause| self.stumble(cause))?;
        keeper.epochs = epochs;
        Ok(())
    }

    pub(super) fn checkpoint_as(&self, keeper: &mut Keeper, now_ms: i64) -> Result<(), LogError> {
        let unsaved = self.location.unsaved.swap(false, SeqCst);
        let (picture, segments) = {
            let mut producers = self.writer.lock();
            producers.expire(&self.view.read().transactions, now_ms);
            self.picture(&producers)
        };
        let saved = self.sync().and_then(|()| {
            picture.save(&self.location, &mut keeper.slots).map_err(|cause| self.stumble(cause))
        });
        if saved.is_err() {
            self.location.unsaved.fetch_or(unsaved, SeqCst);
            return saved;
        }
        keeper.accept(picture, &segments);
        keeper.schedule.saved_ms = now_ms;
        Ok(())
    }

    /// The caller holds `writer`, whose contents these producers are.
    pub(super) fn picture(&self, producers: &Producers) -> (Picture, Vec<Arc<Segment>>) {
        let view = self.view.read();
        let mut sealed: Vec<_> = view.segments.iter().map(|segment| segment.extent()).collect();
        let open = sealed.pop().expect("a log always keeps one segment");
        let (replica, generation) = (self.name.clone(), view.end.generation);
        // For a log that is not synced, the directory notes a clean stop instead.
        let doubted = view.doubted && view.config.sync_appends;
        let unsaved = |segment: &Arc<Segment>| segment.contents.read().unsaved_index();
        let picture = Picture {
            manifest: Manifest {
                replica,
                generation,
                start: view.start,
                sealed,
                open,
                doubted,
                history: view.history.clone(),
            },
            indexes: view.segments.iter().filter_map(unsaved).collect(),
            senders: ProducerFile {
                producers: producers.clone(),
                transactions: view.transactions.clone(),
            },
            epochs: view.epochs.clone(),
        };
        (picture, view.segments.clone())
    }
}

impl Keeper {
    /// Notes that `picture`, taken of `segments`, is on disk.
    pub(super) fn accept(&mut self, picture: Picture, segments: &[Arc<Segment>]) {
        for index in &picture.indexes {
            if let Ok(at) = segments.binary_search_by_key(&index.base, |segment| segment.base) {
                segments[at].contents.write().saved_bytes = Some(index.segment_bytes);
            }
        }
        let newly_sealed = self.manifest.open.base..picture.manifest.open.base;
        for segment in segments.iter().filter(|segment| newly_sealed.contains(&segment.base)) {
            segment.offer_index();
        }
        (self.manifest, self.epochs) = (picture.manifest, picture.epochs);
    }
}
