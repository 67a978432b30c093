//! How far each log of a directory is known to be durable.
//!
//! Invariant: a mark covers only synced data and never moves back; a newer generation's counts as
//! ahead. All of a directory's marks share one file, so saving them costs one sync.

use std::collections::BTreeMap;
use std::path::Path;

use larch_protocol::PartitionId;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::disk::Disk;
use crate::files::{Format, Slots};
use crate::log::Mark;
use crate::{IoError, StorageError};

#[derive(Clone, Debug, Default)]
pub(crate) struct MarkFile {
    pub(crate) marks: BTreeMap<PartitionId, Mark>,
}

impl MarkFile {
    pub(crate) const NAME: &str = "marks";
}

impl Format for MarkFile {
    const KIND: [u8; 4] = *b"MARK";
    const VERSION: u16 = 1;
}

// A list of pairs, since JSON has no such keys.
impl Serialize for MarkFile {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(&self.marks)
    }
}

impl<'de> Deserialize<'de> for MarkFile {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(MarkFile { marks: Vec::deserialize(from)?.into_iter().collect() })
    }
}

/// The one owner of a directory's marks.
#[derive(Debug)]
pub(super) struct Marks {
    slots: Slots<MarkFile>,
    file: MarkFile,
    unsaved: bool,
    /// Whether neither slot could be read when the directory was opened.
    pub(super) lost: bool,
}

impl Marks {
    /// `expected` is false for a directory that holds no replica yet.
    pub(super) fn load(
        disk: &dyn Disk,
        root: &Path,
        expected: bool,
    ) -> Result<Marks, StorageError> {
        let (mut slots, file) = Slots::<MarkFile>::load(disk, root, MarkFile::NAME)?;
        let lost = file.is_none() && expected;
        let file = file.unwrap_or_default();
        match slots.flaw(root, 1) {
            Some((path, flaw)) if lost => {
                let path = path.display();
                tracing::warn!(
                    "recovering every log without a mark, as {path} is unusable: {flaw}"
                );
            }
            Some((path, flaw)) => {
                if expected {
                    tracing::warn!("restoring {} from its other slot: {flaw}", path.display());
                }
                slots.store_both(disk, root, &file)?;
            }
            None => {}
        }
        Ok(Marks { slots, file, unsaved: false, lost })
    }

    pub(super) fn get(&self, id: PartitionId) -> Option<Mark> {
        self.file.marks.get(&id).copied()
    }

    /// Takes a mark unless a later one is known.
    pub(super) fn offer(&mut self, id: PartitionId, mark: Mark) {
        if self.get(id) < Some(mark) {
            self.file.marks.insert(id, mark);
            self.unsaved = true;
        }
    }

    pub(super) fn retain(&mut self, keep: impl Fn(PartitionId) -> bool) {
        let before = self.file.marks.len();
        self.file.marks.retain(|&id, _| keep(id));
        self.unsaved |= self.file.marks.len() < before;
    }

    pub(super) fn save(&mut self, disk: &dyn Disk, root: &Path) -> Result<(), IoError> {
        if self.unsaved {
            match self.slots.flaw(root, 1) {
                Some(_) => self.slots.store_both(disk, root, &self.file)?,
                None => self.slots.store_one(disk, root, &self.file)?,
            }
            self.unsaved = false;
        }
        Ok(())
    }
}
