//! How far each log of a directory is known to be durable and committed, and which stopped cleanly.
//!
//! Invariant: a mark covers only synced data and never moves back; a newer generation's counts as
//! ahead. All of a directory's marks share one file, so saving them costs one sync.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use larch_protocol::{Offset, PartitionId};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::disk::Disk;
use crate::files::{Format, Slots};
use crate::log::{Log, Mark};
use crate::{IoError, StorageError};

#[derive(Clone, Debug, Default)]
pub(crate) struct MarkFile {
    pub(crate) marks: BTreeMap<PartitionId, Noted>,
}

/// What is noted of one log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Noted {
    pub(crate) mark: Mark,
    /// Its high watermark, in the mark's generation and no further than the mark.
    committed: Offset,
    /// Whether its appends are not synced, and yet it took none after the mark.
    stopped: bool,
}

impl MarkFile {
    pub(crate) const NAME: &str = "marks";
}

impl Format for MarkFile {
    const KIND: [u8; 4] = *b"MARK";
    const VERSION: u16 = 1;

    fn is_sound(&self) -> bool {
        self.marks.values().all(|noted| noted.mark.is_sound())
    }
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
    /// The logs that the last process stopped cleanly, until each is opened.
    pub(super) stopped: BTreeSet<PartitionId>,
    /// The logs that the journal was replayed into, until each is opened.
    pub(super) replayed: BTreeSet<PartitionId>,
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
        let mut file = file.unwrap_or_default();
        let was_stopped =
            |(&id, it): (_, &mut Noted)| std::mem::take(&mut it.stopped).then_some(id);
        let stopped: BTreeSet<_> = file.marks.iter_mut().filter_map(was_stopped).collect();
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
            // Neither slot may go on saying so once a log can take appends.
            None if !stopped.is_empty() => slots.store_both(disk, root, &file)?,
            None => {}
        }
        Ok(Marks { slots, file, unsaved: false, lost, stopped, replayed: BTreeSet::new() })
    }

    pub(super) fn get(&self, id: PartitionId) -> Option<Mark> {
        self.file.marks.get(&id).map(|noted| noted.mark)
    }

    pub(super) fn committed(&self, id: PartitionId) -> Offset {
        self.file.marks.get(&id).map(|noted| noted.committed).unwrap_or_default()
    }

    /// Takes a mark unless a later one is known.
    pub(super) fn offer(&mut self, id: PartitionId, mark: Mark, committed: Offset) {
        let known = self.file.marks.get(&id).copied();
        let mut noted = Noted { mark, committed: committed.min(mark.offset), stopped: false };
        match known {
            Some(known) if known.mark.generation > mark.generation => return,
            Some(known) if known.mark.generation == mark.generation => {
                noted.mark = mark.max(known.mark);
                noted.committed = noted.committed.max(known.committed);
                noted.stopped = known.stopped;
            }
            _ => {}
        }
        self.unsaved |= self.file.marks.insert(id, noted) != Some(noted);
    }

    pub(super) fn offer_log(&mut self, log: &Log) {
        let (mark, committed) = log.mark_and_committed();
        self.offer(log.name().id, mark, committed);
    }

    /// Notes that a log will take no more appends in this process.
    pub(super) fn note_stop(&mut self, id: PartitionId) {
        if let Some(noted) = self.file.marks.get_mut(&id) {
            (noted.stopped, self.unsaved) = (true, true);
        }
    }

    pub(super) fn retain(&mut self, keep: impl Fn(PartitionId) -> bool) {
        let before = self.file.marks.len();
        self.stopped.retain(|&id| keep(id));
        self.replayed.retain(|&id| keep(id));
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
