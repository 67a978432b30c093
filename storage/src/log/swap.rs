//! Putting a draft in the place of its sources.
//!
//! Invariant: the manifest is the one commit point. A draft that it names is renamed, here or by
//! recovery, and any other is removed. Whoever still reads a source reads it through a descriptor,
//! never through the path that the draft takes over.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use larch_protocol::Offset;

use super::draft::{self, Draft};
use super::location::{CUT, DRAFT, INDEX, Location, SEGMENT, parse_segment_file};
use super::manifest::{Generation, Manifest};
use super::segment::Segment;
use super::trim::{list, remove, sweep};
use super::{Log, LogError, ReadError};
use crate::files::{self, if_present, sync_folder};
use crate::{IoError, Op};

/// Why a compaction or a repair has ended early. The log holds every record that it did.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum RewriteError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error("the volume has no room for a new copy of a segment")]
    NoRoom,
    #[error(
        "it holds transactions, so the damage at offset {0} must be repaired or discarded first"
    )]
    EarlierDamage(Offset),
}

/// The right to write drafts. A truncation ends it, since it may take records that a pass counts
/// on to replace others. So does a repair, which goes before any compaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lease {
    generation: Generation,
    repairs: u64,
}

impl Lease {
    pub fn is_a_repairs(self) -> bool {
        self.repairs % 2 == 1
    }
}

/// Finishes the swap that the manifest names, if a crash cut it short, and removes other drafts.
pub(super) fn settle_drafts(location: &Location, manifest: &Manifest) -> Result<(), IoError> {
    for entry in list(location)? {
        let draft = parse_segment_file(&entry.name).filter(|(_, it)| it.ends_with(DRAFT));
        let Some((base, extension)) = draft else { continue };
        if manifest.sealed.iter().any(|it| it.base == base && draft::extension(it) == extension) {
            let (from, to) = (location.file(&entry.name), location.segment_file(base, SEGMENT));
            location.disk.rename(&from, &to).map_err(Op::Rename.on(&from))?;
        } else {
            remove(location, &entry.name)?;
        }
    }
    Ok(())
}

impl Log {
    pub(super) fn lease(&self) -> Lease {
        Lease { generation: self.view.read().end.generation, repairs: self.repairs.load(SeqCst) }
    }

    pub(super) fn check_lease(&self, lease: Lease) -> Result<(), RewriteError> {
        self.check_thawed()?;
        if self.lease() == lease { Ok(()) } else { Err(ReadError::Changed.into()) }
    }

    /// A draft's failure leaves the log as it is.
    pub(super) fn draft_failed(&self, cause: IoError) -> LogError {
        if self.location.is_retired() { LogError::Closed } else { cause.into() }
    }

    pub(super) fn begin_draft(
        &self,
        lease: Lease,
        sources: &[Arc<Segment>],
    ) -> Result<Draft, RewriteError> {
        let (keeper, location) = (self.keeper.lock(), &self.location);
        self.check_lease(lease)?;
        let space = || {
            settle_drafts(location, &keeper.manifest)?;
            location.disk.space(location.folder()).map_err(Op::Stat.on(location.folder()))
        };
        // It may use the reserve, but must not be what fills the volume.
        let bytes: u64 = sources.iter().map(|source| source.bytes()).sum();
        if space().map_err(|cause| self.draft_failed(cause))?.free_bytes <= bytes {
            return Err(RewriteError::NoRoom);
        }
        Ok(Draft::create(location, &sources[0].extent()).map_err(|it| self.draft_failed(it))?)
    }

    /// Recovery sees to those of a log that has failed or closed.
    pub(super) fn discard_drafts(&self, lease: Lease) -> Result<(), LogError> {
        let keeper = self.keeper.lock();
        self.check_open()?;
        let current = self.lease();
        if current.is_a_repairs() && current.repairs != lease.repairs {
            return Ok(());
        }
        settle_drafts(&self.location, &keeper.manifest).map_err(|cause| self.draft_failed(cause))
    }

    /// A repair says from which offset on it has put other batches in. Its source may be gone.
    pub(super) fn swap_in(
        &self,
        lease: Lease,
        draft: Draft,
        sources: &[Arc<Segment>],
        repaired_from: Option<Offset>,
    ) -> Result<(), RewriteError> {
        let (location, path, spares_source) =
            (&self.location, draft.path.clone(), draft.spares_source);
        let (disk, folder) = (&*location.disk, location.folder());
        let (file, mut contents) = draft.finish().map_err(|cause| self.draft_failed(cause))?;
        let (first, last) = (sources[0].extent(), sources[sources.len() - 1].extent());
        assert_eq!(contents.extent.end, last.end, "a draft stands for all of its sources");
        contents.extent.first_append_ms = first.first_append_ms;
        contents.extent.last_append_ms = last.last_append_ms;

        let mut keeper = self.keeper.lock();
        self.check_lease(lease)?;
        // Only a trim can have taken any of them, and that takes the first one first.
        if sources[0].is_retired() {
            return Err(ReadError::Changed.into());
        }
        sync_folder(disk, folder).map_err(|cause| self.draft_failed(cause))?;
        let open = |source: &Arc<Segment>| match source.open() {
            Err(_) if repaired_from.is_some() => Ok(None),
            opened => opened.map(Some),
        };
        let descriptors: Result<Vec<_>, _> = sources.iter().map(open).collect();
        let descriptors = descriptors.map_err(|cause| match cause.is_not_found() {
            true => RewriteError::from(ReadError::Changed),
            false => self.draft_failed(cause).into(),
        })?;

        let mut manifest = keeper.manifest.clone();
        let at = manifest.sealed.partition_point(|extent| extent.base < first.base);
        manifest.sealed.splice(at..at + sources.len(), [contents.extent.clone()]);
        // Another replica may have given records that this one had compacted away.
        repaired_from.inspect(|&offset| manifest.history.truncate(offset));
        manifest.history.revise(repaired_from.is_some());
        // Either copy may name the draft by now, and only recovery can tell.
        keeper.slots.store_both(disk, folder, &manifest).map_err(|cause| self.fail(cause))?;
        keeper.manifest = manifest;

        let index = contents.unsaved_index().expect("a draft's index is in memory");
        let segment = Segment::new(location, contents);
        segment.pin(Some(file.into()));
        for (source, descriptor) in sources.iter().zip(descriptors) {
            source.pin(descriptor);
        }
        {
            let mut view = self.view.write();
            let at = view.segments.partition_point(|known| known.base < first.base);
            view.segments.splice(at..at + sources.len(), [segment.clone()]);
            view.history = keeper.manifest.history.clone();
        }
        sources.iter().for_each(|source| source.retire());

        let tidy = || {
            if spares_source {
                let aside =
                    location.segment_file(first.base, &format!("old{}.{CUT}", first.rewrites));
                if_present(disk.rename(&segment.path(), &aside).map_err(Op::Rename.on(&aside)))?;
            }
            disk.rename(&path, &segment.path()).map_err(Op::Rename.on(&path))?;
            sync_folder(disk, folder)?;
            sweep(location, &list(location)?, &keeper.manifest)?;
            files::put(disk, &location.segment_file(first.base, INDEX), &index)
        };
        tidy().map_err(|cause| self.fail(cause))?;
        location.out_of_reach.lock().retain(|it| *it != segment.path());
        segment.pin(None);
        segment.contents.write().saved_bytes = Some(index.segment_bytes);
        segment.offer_index();
        Ok(())
    }
}
