//! A log's side of the journal: handing over what was appended, and writing it back after a crash.
//!
//! Invariant: replay writes only bytes that the segment had at the same place, in the generation
//! that the manifest names and past what that lists. So it can be repeated, and brings back nothing
//! that was truncated, trimmed, compacted or moved.

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::location::{CUT, DRAFT, Location, SEGMENT, parse_segment_file};
use super::trim::list;
use super::{Log, Manifest, Mark, View};
use crate::disk::{BLOCK_BYTES, Disk, File, Open};
use crate::files::{Slots, if_present, read_exact_at, sync_folder, write_all_at};
use crate::journal::{Entry, Piece};
use crate::{IoError, Op, StorageError, Trouble};

impl View {
    /// Keeps a copy of a write while it, with those before it, is small enough for the journal.
    pub(super) fn keep_recent(&mut self, bytes: &[&[u8]], bytes_max: usize) {
        let length = self.recent.len() + bytes.iter().map(|part| part.len()).sum::<usize>();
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
/// says that others may have been lost.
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
        sync_unsealed(location, &manifest, suspects)?;
    }
    let owed = Vec::from_iter(pieces.iter().filter(|(entry, _)| manifest.lacks(entry)));
    for pieces in owed.chunk_by(|a, b| a.0.to.segment == b.0.to.segment) {
        let base = pieces[0].0.to.segment;
        let path = location.segment_file(base, SEGMENT);
        let is_bad = |error: &IoError| error.trouble() == Trouble::Disk && suspects.contains(&path);
        match write_in_place(disk, &path, pieces) {
            Err(error) if is_bad(&error) && error.op == Op::Open => keep_aside(location, pieces)?,
            Err(error) if is_bad(&error) && error.op == Op::Read => write_anew(location, pieces)?,
            written => written?,
        }
    }
    // An earlier replay may have made a file, and got no further.
    if !owed.is_empty() {
        sync_folder(disk, folder)?;
    }
    Ok(owed.iter().map(|(entry, _)| entry.to).max())
}

/// The mark may vouch for bytes that only a lost group and the cache had.
fn sync_unsealed(
    location: &Location,
    manifest: &Manifest,
    suspects: &BTreeSet<PathBuf>,
) -> Result<(), IoError> {
    for entry in list(location)? {
        let Some((base, SEGMENT)) = parse_segment_file(&entry.name) else { continue };
        let path = location.file(&entry.name);
        if base >= manifest.open.base {
            match location.disk.open(&path, Open::Write).map_err(Op::Open.on(&path)) {
                Err(error) if error.trouble() == Trouble::Disk && suspects.contains(&path) => {}
                opened => opened?.sync().map_err(Op::Sync.on(&path))?,
            }
        }
    }
    Ok(())
}

/// A write into part of a block reads the block first. If that is why it fails, this fails as a read.
fn write_in_place(disk: &dyn Disk, path: &Path, pieces: &[&Piece]) -> Result<(), IoError> {
    let file = match if_present(disk.open(path, Open::Write).map_err(Op::Open.on(path)))? {
        Some(file) => file,
        None => disk.open(path, Open::CreateNew).map_err(Op::Create.on(path))?,
    };
    write_pieces(&*file, path, pieces, 0).or_else(|error| {
        if error.trouble() == Trouble::Disk {
            read_blocks(disk, path, |_, block| block.map(drop))?;
        }
        Err(error)
    })
}

/// Puts in a segment's place a copy of its readable blocks, with the pieces written over them.
fn write_anew(location: &Location, pieces: &[&Piece]) -> Result<(), IoError> {
    let (disk, base) = (&*location.disk, pieces[0].0.to.segment);
    let path = location.segment_file(base, SEGMENT);
    let draft = location.segment_file(base, &format!("replay.{DRAFT}"));
    let file = create_anew(disk, &draft)?;
    read_blocks(disk, &path, |position, block| match block {
        Err(error) if error.trouble() == Trouble::Disk => Ok(()),
        block => write_all_at(&*file, &draft, &mut [IoSlice::new(block?)], position),
    })?;
    write_pieces(&*file, &draft, pieces, 0)?;
    disk.rename(&draft, &path).map_err(Op::Rename.on(&draft))
}

/// Saves the pieces of a segment that cannot be opened, which recovery then marks as damaged.
fn keep_aside(location: &Location, pieces: &[&Piece]) -> Result<(), IoError> {
    let from = pieces[0].0.from().position;
    let aside = location.segment_file(pieces[0].0.to.segment, &format!("{from}.{CUT}"));
    tracing::warn!(
        "a segment cannot be opened; the journal's part of it is in {}",
        aside.display()
    );
    write_pieces(&*create_anew(&*location.disk, &aside)?, &aside, pieces, from)
}

fn create_anew(disk: &dyn Disk, path: &Path) -> Result<Box<dyn File>, IoError> {
    if_present(disk.remove_file(path).map_err(Op::Remove.on(path)))?;
    disk.open(path, Open::CreateNew).map_err(Op::Create.on(path))
}

/// Writes and syncs pieces in a file that begins at position `from` of their segment.
fn write_pieces(file: &dyn File, path: &Path, pieces: &[&Piece], from: u64) -> Result<(), IoError> {
    for run in pieces.chunk_by(|a, b| a.0.to.position == b.0.from().position) {
        let mut parts = Vec::from_iter(run.iter().map(|(_, bytes)| IoSlice::new(bytes)));
        write_all_at(file, path, &mut parts, run[0].0.from().position.saturating_sub(from))?;
    }
    file.sync().map_err(Op::Sync.on(path))
}

/// Shows `take` each block of a file, or why it cannot be read.
fn read_blocks(
    disk: &dyn Disk,
    path: &Path,
    mut take: impl FnMut(u64, Result<&[u8], IoError>) -> Result<(), IoError>,
) -> Result<(), IoError> {
    let file = disk.open(path, Open::Read).map_err(Op::Open.on(path))?;
    let (size, mut block) = (file.size().map_err(Op::Stat.on(path))?, [0; BLOCK_BYTES as usize]);
    (0..size).step_by(block.len()).try_for_each(|position| {
        let block = &mut block[..BLOCK_BYTES.min(size - position) as usize];
        take(position, read_exact_at(&*file, path, block, position).map(|()| &*block))
    })
}

impl Manifest {
    /// Whether an entry is of this log as it is now, and reaches past the last checkpoint.
    pub(crate) fn lacks(&self, entry: &Entry) -> bool {
        entry.to.generation == self.generation
            && (entry.to.segment, entry.to.position) > (self.open.base, self.open.bytes)
    }
}
