//! Writes the metadata directory: the two copies of the log, the mark, and the two snapshots.
//!
//! Invariant: the mark is written only when both copies durably reach it. After any failure the
//! open files are dropped, and the log goes on in new ones that are written from memory.

use std::io::IoSlice;
use std::path::PathBuf;
use std::sync::Arc;

use larch_storage::disk::{Disk, File, Open};
use larch_storage::files::{self, Format, Slots, ballast};
use larch_storage::{IoError, Op, Trouble};

use super::format::*;

/// The metadata directory.
#[derive(Clone, Debug)]
pub struct Folder {
    pub disk: Arc<dyn Disk>,
    pub root: PathBuf,
}

impl Folder {
    /// Replaces a file in one step. A draft that met a full volume gives its room back.
    pub fn replace<T: Format>(&self, name: &str, value: &T) -> Result<(), IoError> {
        let replaced = files::replace(&*self.disk, &self.root.join(name), value);
        if replaced.as_ref().is_err_and(|error| error.trouble() == Trouble::Full) {
            self.remove(&draft_of(name))?;
        }
        replaced
    }

    pub fn remove(&self, name: &str) -> Result<(), IoError> {
        let path = self.root.join(name);
        files::if_present(self.disk.remove_file(&path).map_err(Op::Remove.on(&path))).map(drop)
    }

    pub fn release_ballast(&self) -> Result<bool, IoError> {
        let released = ballast::release(&*self.disk, &self.root)?;
        if released {
            tracing::warn!("the volume of {} is full; released its ballast", self.root.display());
        }
        Ok(released)
    }
}

pub fn draft_of(name: &str) -> String {
    format!("{name}.tmp")
}

type Copies = Vec<(PathBuf, Box<dyn File>)>;

pub struct LogWriter {
    folder: Folder,
    marks: Slots<Position>,
    end: Position,
    /// The length of each copy.
    bytes: u64,
    /// `None` when the next write must begin a new generation.
    copies: Option<Copies>,
}

impl LogWriter {
    /// A writer whose first generation follows the one that `end` is in.
    pub fn new(folder: Folder, marks: Slots<Position>, end: Position) -> Self {
        LogWriter { folder, marks, end, bytes: 0, copies: None }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Makes `changes` durable, given the log with them applied. It takes three syncs, unless it
    /// begins a new generation.
    pub fn commit(&mut self, log: &Log, changes: Vec<Change>) -> Result<(), IoError> {
        let purges = changes.iter().any(|change| matches!(change, Change::Purge(_)));
        let copies = match self.copies.take().filter(|_| !purges) {
            Some(copies) => self.append(&copies, changes).map(|()| copies),
            None => self.begin_generation(log),
        }?;
        self.marks.store_one(&*self.folder.disk, &self.folder.root, &self.end)?;
        self.copies = Some(copies);
        Ok(())
    }

    /// Makes both slots hold the mark.
    pub fn mend_mark(&mut self) -> Result<(), IoError> {
        self.marks.store_both(&*self.folder.disk, &self.folder.root, &self.end)
    }

    fn append(&mut self, copies: &Copies, changes: Vec<Change>) -> Result<(), IoError> {
        let record = files::encode(&Record { position: self.end.next(), changes });
        // Both writes come first, so that a journalling file system can commit them together.
        for (path, file) in copies {
            files::write_all_at(&**file, path, &mut [IoSlice::new(&record)], self.bytes)?;
        }
        for (path, file) in copies {
            file.sync().map_err(Op::Sync.on(path))?;
        }
        (self.end, self.bytes) = (self.end.next(), self.bytes + record.len() as u64);
        Ok(())
    }

    fn begin_generation(&mut self, log: &Log) -> Result<Copies, IoError> {
        self.end = Position { generation: self.end.generation + 1, records: 0 };
        let checkpoint = Checkpoint { generation: self.end.generation, log: log.clone() };
        let mut copies = Vec::new();
        for name in LOG_NAMES {
            self.folder.replace(name, &checkpoint)?;
            let path = self.folder.root.join(name);
            let file = self.folder.disk.open(&path, Open::Write).map_err(Op::Open.on(&path))?;
            self.bytes = file.size().map_err(Op::Stat.on(&path))?;
            copies.push((path, file));
        }
        Ok(copies)
    }
}
