//! The target's half of a move between directories: writes the pieces into a staging folder.
//!
//! Invariant: once the last piece has been applied, the folder durably holds a whole log. Until
//! then it has no manifest, and nothing takes it for a replica.

use std::io::IoSlice;
use std::sync::Arc;

use larch_protocol::Offset;

use super::Manifest;
use super::copy::{Piece, Step};
use super::location::{INDEX, Location, SEGMENT};
use crate::disk::{File, Open};
use crate::files::{self, Slots, if_present, write_all_at};
use crate::{IoError, Op};

/// Bounds how long one sync takes.
const UNSYNCED_BYTES_MAX: u64 = 64 << 20;

/// A copy that is being written. After an error it is of no further use.
#[derive(Debug)]
pub struct Staging {
    location: Arc<Location>,
    /// The segment being written. It is synced before it is closed.
    open: Option<(Offset, Box<dyn File>)>,
    unsynced_bytes: u64,
    whole: bool,
}

impl Staging {
    pub(crate) fn new(location: Arc<Location>) -> Staging {
        Staging { location, open: None, unsynced_bytes: 0, whole: false }
    }

    /// Whether the last piece has been applied.
    pub fn is_whole(&self) -> bool {
        self.whole
    }

    /// Applies the next piece.
    pub fn apply(&mut self, piece: Piece) -> Result<(), IoError> {
        let location = self.location.clone();
        let disk = &*location.disk;
        match piece.0 {
            Step::Drop(base) => {
                self.open.take_if(|(open, _)| *open == base);
                for path in [SEGMENT, INDEX].map(|extension| location.segment_file(base, extension))
                {
                    if_present(disk.remove_file(&path).map_err(Op::Remove.on(&path)))?;
                }
            }
            Step::Write { base, position, bytes } => {
                let path = location.segment_file(base, SEGMENT);
                write_all_at(self.file(base)?, &path, &mut [IoSlice::new(&bytes)], position)?;
                self.unsynced_bytes += bytes.len() as u64;
                if self.unsynced_bytes >= UNSYNCED_BYTES_MAX {
                    self.sync()?;
                }
            }
            Step::Seal(index) => {
                // Damage at its end was not copied, and must not make the segment look cut short.
                let (path, bytes) =
                    (location.segment_file(index.base, SEGMENT), index.segment_bytes);
                self.file(index.base)?.set_size(bytes).map_err(Op::Truncate.at(&path, bytes))?;
                self.sync()?;
                self.open = None;
                files::put(disk, &location.segment_file(index.base, INDEX), &index)?;
            }
            Step::Finish(picture) => {
                picture.save(&location, &mut Slots::new(Manifest::NAME))?;
                self.whole = true;
            }
        }
        Ok(())
    }

    /// Syncs what has been written. Doing so before the source is frozen keeps the pause short.
    pub fn sync(&mut self) -> Result<(), IoError> {
        self.unsynced_bytes = 0;
        let Some((base, file)) = &self.open else { return Ok(()) };
        file.sync().map_err(Op::Sync.on(&self.location.segment_file(*base, SEGMENT)))
    }

    fn file(&mut self, base: Offset) -> Result<&dyn File, IoError> {
        if self.open.as_ref().is_none_or(|(open, _)| *open != base) {
            self.sync()?;
            let path = self.location.segment_file(base, SEGMENT);
            let file = self.location.disk.open(&path, Open::WriteOrCreate);
            self.open = Some((base, file.map_err(Op::Create.on(&path))?));
        }
        Ok(&*self.open.as_ref().expect("it was just opened").1)
    }
}
