//! A directory's journal: a second copy of small appends, so that one sync covers every log.
//!
//! Its files are written whole before their first use and then recycled, so a sync has no metadata
//! to commit. Groups are numbered, and each is synced before the next is written.
//!
//! Invariants:
//! - The floor only rises, and is on disk before a file below it is written again.
//! - After a failed write or sync no group is taken until the floor has passed them all, and then
//!   the journal goes on in new files.

mod format;
mod read;

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use larch_protocol::DirId;

use format::{ENTRY_BYTES_MAX, GROUP_BYTES_MAX, Group, Run, head};
pub(crate) use format::{Entry, Note, Piece};
pub(crate) use read::{Live, decode};

use crate::disk::{Disk, File, Open};
use crate::files::{Flaw, Slots, create_folders, if_present, refuse_newer, write_all_at};
use crate::{IoError, Op, StorageError};

/// The journal's folder in a log directory.
const FOLDER: &str = "journal";

/// The shape of a directory's journal.
#[derive(Clone, Copy, Debug)]
pub struct JournalLimits {
    /// A log with more than this to sync is synced in place, which then costs less than a copy.
    pub append_bytes: usize,
    /// The length of the first file. Each of the next four is twice the one before.
    pub first_file_bytes: u64,
    /// The most files. They are made as they are needed.
    pub files: usize,
    /// A checkpoint is due once this much has been written since the last.
    pub checkpoint_bytes: u64,
}

impl Default for JournalLimits {
    fn default() -> Self {
        JournalLimits {
            append_bytes: 64 << 10,
            first_file_bytes: 1 << 20,
            files: 7,
            checkpoint_bytes: 24 << 20,
        }
    }
}

fn file(folder: &Path, number: usize) -> PathBuf {
    folder.join(number.to_string())
}

/// Whether this file holds groups, which nothing can rebuild.
pub(crate) fn holds_groups(path: &Path) -> bool {
    path.extension().is_none() && path.parent().is_some_and(|folder| folder.ends_with(FOLDER))
}

#[derive(Debug)]
pub(crate) struct Journal {
    disk: Arc<dyn Disk>,
    folder: PathBuf,
    limits: JournalLimits,
    slots: Slots<Note>,
    /// Replay would find all that this promises, whichever slot it reads.
    note: Note,
    /// The number of the next group.
    next: u64,
    /// For each file, the number after its last group.
    ends: Vec<u64>,
    writing: Option<Writing>,
    spoiled: bool,
    written_bytes: u64,
}

#[derive(Debug)]
struct Writing {
    number: usize,
    file: Box<dyn File>,
    position: u64,
}

/// A place between two groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub number: u64,
    /// How much this process had written by then.
    pub bytes: u64,
}

/// What a journal held when it was opened.
pub(crate) struct Opened {
    pub journal: Journal,
    pub live: Live,
    /// The flaw of its mark.
    pub unmarked: Option<(PathBuf, Flaw)>,
}

impl Journal {
    /// Reads a directory's journal, and writes nothing.
    /// It takes no group until what is live has been replayed and [`Journal::close`] called.
    pub fn open(
        disk: Arc<dyn Disk>,
        root: &Path,
        limits: JournalLimits,
        suspects: &BTreeSet<PathBuf>,
    ) -> Result<Opened, StorageError> {
        let folder = root.join(FOLDER);
        let (slots, note) = Slots::<Note>::load(&*disk, &folder, Note::NAME)?;
        // With nothing to replay no group is read, and the files are written over later.
        let idle = note.as_ref().filter(|it| it.run.is_none()).map_or(0, |it| it.sizes.len());
        (0..idle).try_for_each(|number| refuse_newer::<Group>(&*disk, &file(&folder, number)))?;
        let live = read::live(&*disk, &folder, note.as_ref(), suspects)?;
        let is_unused = note.is_none() && read::list(&*disk, &folder)?.is_empty();
        let flaw = slots.flaw(&folder, 1).filter(|_| !is_unused);
        // After a crash, nobody knows whether a sync of these files had failed.
        let spoiled = flaw.is_some() || note.as_ref().map_or(!is_unused, |note| note.run.is_some());
        let (note, next) = (note.unwrap_or_default(), live.next);
        let (ends, writing, written_bytes) = (vec![0; note.sizes.len()], None, 0);
        let journal = Journal {
            disk,
            folder,
            limits,
            slots,
            note,
            next,
            ends,
            writing,
            spoiled,
            written_bytes,
        };
        Ok(Opened { journal, live, unmarked: flaw })
    }

    /// Where the next group goes.
    pub fn place(&self) -> Place {
        Place { number: self.next, bytes: self.written_bytes }
    }

    pub fn is_spoiled(&self) -> bool {
        self.spoiled
    }

    /// The groups above the floor, from the device.
    pub fn read_back(&self) -> Result<Live, StorageError> {
        read::live(&*self.disk, &self.folder, Some(&self.note), &BTreeSet::new())
    }

    /// Makes room for a group of some of `pieces`, and returns how many of the first it can take:
    /// none if it is full. `may_grow` is asked with a new file's length, and with that of them all,
    /// and `is_mounted` before any file is opened.
    pub fn make_room(
        &mut self,
        pieces: &[Piece],
        may_grow: impl FnOnce(u64, u64) -> bool,
        is_mounted: impl FnOnce() -> bool,
    ) -> Result<usize, IoError> {
        let fitting = |room: u64| {
            let mut left = room.checked_sub(2 * GROUP_BYTES_MAX);
            let fits = |(_, bytes): &&Piece| {
                left = left.and_then(|left| left.checked_sub(ENTRY_BYTES_MAX + bytes.len() as u64));
                left.is_some()
            };
            pieces.iter().take_while(fits).count()
        };
        if self.spoiled {
            return Ok(0);
        }
        let room = self.writing.as_ref().map_or(0, |it| self.note.sizes[it.number] - it.position);
        if let count @ 1.. = fitting(room) {
            return Ok(count);
        }
        let sizes = &self.note.sizes;
        let free = (0..sizes.len()).filter(|&number| self.ends[number] <= self.note.floor);
        let number = free.max_by_key(|&number| sizes[number]).unwrap_or(sizes.len());
        let size = sizes.get(number).copied();
        let size = size.unwrap_or(self.limits.first_file_bytes << number.min(4));
        let is_new = number == sizes.len();
        let may_make =
            || number < self.limits.files && may_grow(size, sizes.iter().sum::<u64>() + size);
        if fitting(size) == 0 || is_new && !may_make() || !is_mounted() {
            return Ok(0);
        }
        let (run, path) = (self.begin()?, file(&self.folder, number));
        let kept = match is_new {
            true => None,
            false => if_present(self.disk.open(&path, Open::Write).map_err(Op::Open.on(&path)))?,
        };
        let file = kept.map_or_else(|| self.prepare(run, number, size), Ok)?;
        self.writing = Some(Writing { number, file, position: 0 });
        Ok(fitting(size))
    }

    /// Says in both slots that there may be something to replay.
    fn begin(&mut self) -> Result<Run, IoError> {
        if let Some(run) = self.note.run {
            return Ok(run);
        }
        let run = DirId::random().0;
        let note = Note { run: Some(run), ..self.note.clone() };
        create_folders(&*self.disk, &self.folder)?;
        self.slots.store_both(&*self.disk, &self.folder, &note)?;
        self.note = note;
        Ok(run)
    }

    /// Makes a file of zeros behind an empty group, and lists it in both slots.
    fn prepare(&mut self, run: Run, number: usize, size: u64) -> Result<Box<dyn File>, IoError> {
        // Small writes keep the cache's pages small, and so what a later sync has to write.
        const STEP: u64 = 16 << 10;
        let (disk, path) = (&*self.disk, file(&self.folder, number));
        let remove = || if_present(disk.remove_file(&path).map_err(Op::Remove.on(&path)));
        remove()?;
        let fill = || {
            let file = disk.open(&path, Open::CreateNew).map_err(Op::Create.on(&path))?;
            let (empty, zeros) = (head(run, self.next, self.note.floor, &[]), [0; STEP as usize]);
            for position in (0..size).step_by(STEP as usize) {
                let zeros = &zeros[..STEP.min(size - position) as usize];
                write_all_at(&*file, &path, &mut [IoSlice::new(zeros)], position)?;
            }
            write_all_at(&*file, &path, &mut [IoSlice::new(&empty)], 0)?;
            file.sync().map_err(Op::Sync.on(&path))?;
            crate::files::sync_folder(disk, &self.folder).map(|()| file)
        };
        // Half a file would only take room.
        let file = fill().inspect_err(|_| drop(remove()))?;
        if number == self.note.sizes.len() {
            let mut note = self.note.clone();
            note.sizes.push(size);
            self.slots.store_both(disk, &self.folder, &note)?;
            self.note = note;
            self.ends.push(0);
        }
        Ok(file)
    }

    /// Writes and syncs one group, for which room has just been made.
    pub fn append(&mut self, pieces: &[Piece]) -> Result<(), IoError> {
        let (run, writing) = self.note.run.zip(self.writing.as_mut()).expect("room has been made");
        let (number, floor) = (self.next, self.note.floor);
        let (first, empty) = (head(run, number, floor, pieces), head(run, number + 1, floor, &[]));
        let bodies = pieces.iter().map(|(_, bytes)| &bytes[..]);
        let parts = [&first[..]].into_iter().chain(bodies).chain([&empty[..]]);
        let mut parts = Vec::from_iter(parts.map(IoSlice::new));
        let length = (parts.iter().map(|part| part.len()).sum::<usize>() - empty.len()) as u64;
        (self.next, self.ends[writing.number], self.spoiled) = (number + 1, number + 1, true);
        let path = file(&self.folder, writing.number);
        write_all_at(&*writing.file, &path, &mut parts, writing.position)?;
        writing.file.sync().map_err(Op::Sync.on(&path))?;
        (writing.position, self.spoiled) = (writing.position + length, false);
        self.written_bytes += length;
        Ok(())
    }

    /// Records that the segments hold all that the groups before `number` do. A lower number than
    /// the floor changes nothing.
    pub fn free_below(&mut self, number: u64) -> Result<(), IoError> {
        if self.spoiled && number == self.next {
            return self.close();
        }
        if number > self.note.floor {
            let note = Note { floor: number, ..self.note.clone() };
            self.slots.store_one(&*self.disk, &self.folder, &note)?;
            self.note = note;
        }
        Ok(())
    }

    /// Records that the segments hold everything, so that a start has nothing to read. The next
    /// group begins another run.
    pub fn close(&mut self) -> Result<(), IoError> {
        if self.note.run.is_none() && !self.spoiled {
            return Ok(());
        }
        // Either slot may say so from here on. If this fails, it must be done again.
        let was_spoiled = std::mem::replace(&mut self.spoiled, true);
        (self.note.run, self.note.floor, self.writing) = (None, self.next, None);
        self.note.sizes.retain(|_| !was_spoiled);
        self.ends.truncate(self.note.sizes.len());
        self.slots.store_both(&*self.disk, &self.folder, &self.note)?;
        if was_spoiled {
            for path in
                read::list(&*self.disk, &self.folder)?.iter().map(|&it| file(&self.folder, it))
            {
                if_present(self.disk.remove_file(&path).map_err(Op::Remove.on(&path)))?;
            }
        }
        self.spoiled = false;
        Ok(())
    }

    /// Lets go of its descriptor.
    pub fn release(&mut self) {
        self.writing = None;
    }
}
