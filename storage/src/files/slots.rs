//! A value kept in two files, `<name>.0` and `<name>.1`, each overwritten in place.
//!
//! Invariant: a slot is written only while the other holds the newest durable value, so a crash
//! leaves that value or the new one. Overwriting needs no new room, which matters on a full volume.

use std::io::IoSlice;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::envelope::load_as;
use super::{COUNTER_MAX, Flaw, Format, encode, sync_folder, write_all_at};
use crate::disk::{Disk, Open};
use crate::{IoError, Op, StorageError};

/// What one of the two files holds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Slot<T> {
    /// Rises with each new value; the higher slot wins.
    pub sequence: u64,
    /// The value.
    pub value: T,
}

impl<T: Format> Format for Slot<T> {
    const KIND: [u8; 4] = T::KIND;
    const VERSION: u16 = T::VERSION;

    fn is_sound(&self) -> bool {
        self.sequence < COUNTER_MAX && self.value.is_sound()
    }
}

/// The state of a pair of slots. It keeps no folder: the caller names it each time.
#[derive(Debug)]
pub struct Slots<T> {
    name: &'static str,
    /// The sequence that each slot is known to hold.
    held: [Result<u64, Flaw>; 2],
    /// The highest sequence that either may hold, counting writes that failed.
    sequence: u64,
    folder_synced: bool,
    /// Whether the slots are as an earlier process left them, which may have died before its sync.
    inherited: bool,
    value: PhantomData<fn(T)>,
}

impl<T: Format + Clone> Slots<T> {
    /// A pair whose files do not exist yet.
    pub fn new(name: &'static str) -> Self {
        let held = [Err(Flaw::Missing); 2];
        Slots {
            name,
            held,
            sequence: 0,
            folder_synced: false,
            inherited: false,
            value: PhantomData,
        }
    }

    /// Reads both slots, and returns the newer value if either has one. They are read past the
    /// cache, where a value whose sync failed looks as good as any.
    pub fn load(
        disk: &dyn Disk,
        folder: &Path,
        name: &'static str,
    ) -> Result<(Self, Option<T>), StorageError> {
        let mut slots = Slots { inherited: true, ..Self::new(name) };
        let mut newest = None;
        for index in 0..2 {
            let slot = load_as::<Slot<T>>(disk, &slots.path(folder, index), Open::ReadUncached)?;
            slots.held[index] = slot.as_ref().map(|slot| slot.sequence).map_err(|&flaw| flaw);
            if let Some(slot) = slot.ok().filter(|slot| slot.sequence >= slots.sequence) {
                slots.sequence = slot.sequence;
                newest = Some(slot.value);
            }
        }
        Ok((slots, newest))
    }

    /// The first slot that is damaged, or more than `lag` values behind the other. A crash
    /// between two writes leaves one behind by one.
    pub fn flaw(&self, folder: &Path, lag: u64) -> Option<(PathBuf, Flaw)> {
        (0..2).find_map(|index| match self.held[index] {
            Ok(held) if self.sequence - held <= lag => None,
            Ok(_) => Some((self.path(folder, index), Flaw::Stale)),
            Err(flaw) => Some((self.path(folder, index), flaw)),
        })
    }

    /// Makes both slots hold `value`, the newest that was loaded, with one warning if they did not.
    pub fn mend(&mut self, disk: &dyn Disk, folder: &Path, value: &T) -> Result<(), IoError> {
        let Some((path, flaw)) = self.flaw(folder, 0) else { return Ok(()) };
        tracing::warn!("restoring {} from its other copy: {flaw}", path.display());
        self.store_both(disk, folder, value)
    }

    /// Stores a value in the older slot. For values that change often and may be lost.
    pub fn store_one(&mut self, disk: &dyn Disk, folder: &Path, value: &T) -> Result<(), IoError> {
        self.store(disk, folder, value, 1)
    }

    /// Stores a value in both slots, one after the other. For values that must not be lost.
    pub fn store_both(&mut self, disk: &dyn Disk, folder: &Path, value: &T) -> Result<(), IoError> {
        self.store(disk, folder, value, 2)
    }

    fn store(
        &mut self,
        disk: &dyn Disk,
        folder: &Path,
        value: &T,
        copies: usize,
    ) -> Result<(), IoError> {
        let older = usize::from(self.held[1].ok() < self.held[0].ok());
        if self.inherited && self.held[1 - older].is_ok() {
            let path = self.path(folder, 1 - older);
            let file = disk.open(&path, Open::Write).map_err(Op::Open.on(&path))?;
            file.sync().map_err(Op::Sync.on(&path))?;
            sync_folder(disk, folder)?;
            self.folder_synced = true;
        }
        self.inherited = false;
        self.sequence += 1;
        let bytes = encode(&Slot { sequence: self.sequence, value: value.clone() });
        for index in [older, 1 - older].into_iter().take(copies) {
            let path = self.path(folder, index);
            let file = disk.open(&path, Open::WriteOrCreate).map_err(Op::Open.on(&path))?;
            let before = std::mem::replace(&mut self.held[index], Err(Flaw::Torn));
            self.folder_synced &= before.is_ok();
            write_all_at(&*file, &path, &mut [IoSlice::new(&bytes)], 0)?;
            file.sync().map_err(Op::Sync.on(&path))?;
            // Before the other slot is overwritten, this one's name must be durable too.
            if !self.folder_synced && self.held[1 - index].is_ok() {
                sync_folder(disk, folder)?;
                self.folder_synced = true;
            }
            self.held[index] = Ok(self.sequence);
        }
        if !self.folder_synced {
            sync_folder(disk, folder)?;
            self.folder_synced = true;
        }
        Ok(())
    }

    fn path(&self, folder: &Path, index: usize) -> PathBuf {
        folder.join(format!("{}.{index}", self.name))
    }
}
