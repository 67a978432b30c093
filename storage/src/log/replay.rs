//! A log's side of the journal: handing over what was appended, and writing it back after a crash.
//!
//! Invariant: replay writes only bytes that the segment had at the same place, in the generation
//! that the manifest names and past what that lists. So it can be repeated, and brings back nothing
//! that was truncated, trimmed, compacted or moved.

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::path::PathBuf;

use bytes::Bytes;

use super::location::{Location, SEGMENT};
use super::{Log, Manifest, Mark, View};
use crate::disk::Open;
use crate::files::{Slots, sync_folder, write_all_at};
use crate::journal::{Entry, Piece};
use crate::{IoError, Op, StorageError, Trouble};

impl View {
    /// Keeps a copy of a write while it, with those before it, is small enough for the journal.
    pub(super) fn keep_recent(&mut self, bytes: [&[u8]; 2], bytes_max: usize) {
        let length = self.recent.len() + bytes[0].len() + bytes[1].len();
        match self.config.sync_appends && length <= bytes_max {
            true => bytes.iter().for_each(|part| self.recent.extend_from_slice(part)),
            false => self.recent = Vec::new(),
        }
    }
}

/// None of these waits for the disk.
impl Log {
    /// All that is not durable, if the journal can take it. After a roll it cannot, since the new
    /// file's name must be synced.
    pub(crate) fn take_recent(&self) -> Option<Piece> {
        self.check_open().ok().filter(|()| self.location.failed_sync.get().is_none())?;
        let mut view = self.view.write();
        let (recent, from, to) =
            (Bytes::from(std::mem::take(&mut view.recent)), view.durable, view.end);
        let bytes = (from.segment == to.segment).then(|| to.position - from.position)?;
        let skipped = recent.len().checked_sub(bytes as usize).filter(|_| bytes > 0)?;
        let entry = Entry { id: self.name.id, first: from.offset, bytes: bytes as u32, to };
        Some((entry, recent.slice(skipped..)))
    }

    /// Hears how the journal fared with what [`Log::take_recent`] gave.
    pub(crate) fn journaled(&self, outcome: Result<Mark, IoError>) {
        match outcome {
            Err(cause) => drop(self.fail(cause)),
            Ok(end) if self.check_open().is_ok() => {
                // After a truncation, the durable end is of a later generation.
                let mut view = self.view.write();
                view.durable = view.durable.max(end);
                drop(view);
                self.notify();
            }
            Ok(_) => {}
        }
    }

    /// Whether its segments have been synced this far, or truncated since.
    pub(crate) fn has_synced(&self, mark: Mark) -> bool {
        self.view.read().synced >= mark
    }
}

/// Writes a replica's pieces into its segments and syncs them, and returns where they end. `doubt`
/// says that others may have been lost. A suspect that cannot be opened is left to recovery.
pub(crate) fn replay(
    location: &Location,
    pieces: &[Piece],
    doubt: bool,
    suspects: &BTreeSet<PathBuf>,
) -> Result<Option<Mark>, StorageError> {
    let (disk, folder) = (&*location.disk, location.folder());
    let (mut slots, Some(mut manifest)) = Slots::<Manifest>::load(disk, folder, Manifest::NAME)?
    else {
        return Ok(None);
    };
    if doubt {
        manifest.doubted = true;
        slots.store_both(disk, folder, &manifest)?;
    }
    let owed = Vec::from_iter(pieces.iter().filter(|(entry, _)| manifest.lacks(entry)));
    for pieces in owed.chunk_by(|a, b| a.0.to.segment == b.0.to.segment) {
        let path = location.segment_file(pieces[0].0.to.segment, SEGMENT);
        let (file, is_new) = match disk.open(&path, Open::Write).map_err(Op::Open.on(&path)) {
            Err(error) if error.is_not_found() => {
                (disk.open(&path, Open::CreateNew).map_err(Op::Create.on(&path))?, true)
            }
            Err(error) if error.trouble() == Trouble::Disk && suspects.contains(&path) => continue,
            opened => (opened?, false),
        };
        for run in pieces.chunk_by(|a, b| a.0.to.position == b.0.from().position) {
            let mut parts = Vec::from_iter(run.iter().map(|(_, bytes)| IoSlice::new(bytes)));
            write_all_at(&*file, &path, &mut parts, run[0].0.from().position)?;
        }
        file.sync().map_err(Op::Sync.on(&path))?;
        if is_new {
            sync_folder(disk, folder)?;
        }
    }
    Ok(owed.iter().map(|(entry, _)| entry.to).max())
}

impl Manifest {
    /// Whether an entry is of this log as it is now, and reaches past the last checkpoint.
    pub(crate) fn lacks(&self, entry: &Entry) -> bool {
        entry.to.generation == self.generation
            && (entry.to.segment, entry.to.position) > (self.open.base, self.open.bytes)
    }
}
