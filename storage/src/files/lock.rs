//! Keeps a second process out of a directory.

use std::io::IoSlice;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::ballast::{self, Ballast};
use super::{Format, encode, refuse_newer, write_all_at};
use crate::disk::{Disk, File, Open};
use crate::{Op, StorageError, Trouble};

/// What the lock file holds: a note for people. The lock itself is `flock`.
#[derive(Debug, Serialize, Deserialize)]
pub struct LockNote {
    /// The process that last took the lock.
    pub pid: u32,
}

impl Format for LockNote {
    const KIND: [u8; 4] = *b"LOCK";
    const VERSION: u16 = 1;
}

/// Holds a directory's lock until it is dropped or the process ends.
#[derive(Debug)]
pub struct DirLock {
    _file: Box<dyn File>,
}

impl DirLock {
    /// The lock file's name.
    pub const NAME: &str = "lock";

    /// Takes the lock, or says that another process has it.
    pub fn take(disk: &dyn Disk, root: &Path) -> Result<DirLock, StorageError> {
        Self::check_versions(disk, root)?;
        let path = root.join(Self::NAME);
        let file = disk.open(&path, Open::WriteOrCreate).map_err(Op::Open.on(&path))?;
        let lock = Self::on(file, root)?;
        let note = encode(&LockNote { pid: std::process::id() });
        match write_all_at(&*lock._file, &path, &mut [IoSlice::new(&note)], 0) {
            Err(error) if error.trouble() != Trouble::Full => Err(error.into()),
            _ => Ok(lock),
        }
    }

    /// Takes the lock without writing anything. `None` means that there is no lock file.
    pub fn take_to_read(disk: &dyn Disk, root: &Path) -> Result<Option<DirLock>, StorageError> {
        let path = root.join(Self::NAME);
        let file = super::if_present(disk.open(&path, Open::Read).map_err(Op::Open.on(&path)))?;
        file.map(|file| Self::on(file, root)).transpose()
    }

    /// Refuses a newer lock or ballast, which the lock's holder replaces without reading.
    pub(crate) fn check_versions(disk: &dyn Disk, root: &Path) -> Result<(), StorageError> {
        refuse_newer::<LockNote>(disk, &root.join(Self::NAME))?;
        refuse_newer::<Ballast>(disk, &root.join(ballast::NAME))
    }

    fn on(file: Box<dyn File>, root: &Path) -> Result<DirLock, StorageError> {
        match file.try_lock().map_err(Op::Lock.on(&root.join(Self::NAME)))? {
            true => Ok(DirLock { _file: file }),
            false => Err(StorageError::Locked { path: root.to_owned() }),
        }
    }
}
