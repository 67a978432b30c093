//! A run of whole batches in a segment's file, to be sent from where it lies.
//!
//! A region holds no descriptor, so a reply of many regions holds at most one at a time.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::ReadError;
use super::index::Span;
use super::manifest::{Cause, Damage};
use super::scan::{Cursor, Ground, Scanner};
use super::segment::Segment;
use crate::disk::{File, Open};
use crate::files::read_exact_at;
use crate::{IoError, Op, Trouble};

/// A failure that is known to be the file's and not a socket's.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {} {} at byte {position}: {cause}", op.name(), path.display())]
pub struct FileReadError {
    /// Opening the file, asking for its length, or reading it.
    pub op: Op,
    /// The file.
    pub path: PathBuf,
    /// Where the read began, or was to begin.
    pub position: u64,
    /// The operating system's error.
    pub cause: Arc<io::Error>,
}

impl FileReadError {
    /// Whose trouble it is.
    pub fn trouble(&self) -> Trouble {
        Trouble::of(&self.cause)
    }

    pub(super) fn of(error: IoError, otherwise_at: u64) -> FileReadError {
        let IoError { op, path, position, cause } = error;
        FileReadError { op, path, position: position.unwrap_or(otherwise_at), cause }
    }
}

/// Why a region's bytes cannot be had.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RegionError {
    /// The disk failed.
    #[error(transparent)]
    File(FileReadError),
    /// The file is missing or ends too soon. That range is now marked as damaged.
    #[error("its segment is missing or too short")]
    Missing,
    /// The segment was deleted, truncated, moved or closed meanwhile.
    #[error("its segment was deleted, truncated, moved or closed")]
    Stale,
}

/// A run of whole batches in one segment, or what is left of one as it is sent.
#[derive(Clone)]
pub struct Region {
    pub(super) segment: Arc<Segment>,
    pub(super) bytes: Range<u64>,
    /// If its lookup verified it: up to which position it was last found good, and when.
    pub(super) verified: Option<Arc<Mutex<(u64, i64)>>>,
}

impl Region {
    pub(super) fn new(segment: &Arc<Segment>, bytes: Range<u64>) -> Region {
        Region { segment: segment.clone(), bytes, verified: None }
    }

    /// Its first byte's place in the file.
    pub fn position(&self) -> u64 {
        self.bytes.start
    }

    /// Its length.
    pub fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }

    /// Whether all of it has been passed.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Drops its first `count` bytes.
    pub fn advance(&mut self, count: usize) {
        self.bytes.start = self.bytes.end.min(self.bytes.start + count as u64);
    }

    /// The segment's file.
    pub fn path(&self) -> PathBuf {
        self.segment.path()
    }

    /// Whether its segment has been deleted, truncated, moved or closed, so that a failure to
    /// read it says nothing about the disk.
    pub fn is_stale(&self) -> bool {
        self.segment.is_void()
    }

    /// The file, if it is open. Never waits for the disk.
    pub fn open_now(&self) -> Option<Arc<dyn File>> {
        self.segment.open_now()
    }

    /// Opens the file and checks that it is long enough.
    pub fn open(&self) -> Result<Arc<dyn File>, RegionError> {
        self.check_opened(self.segment.open())
    }

    /// As [`Region::open`], to read what the device holds. The caller holds the log's `keeper`, so
    /// the path names this segment's file.
    pub(super) fn open_uncached(&self) -> Result<Arc<dyn File>, RegionError> {
        let path = self.path();
        let opened = self.segment.location.disk.open(&path, Open::ReadUncached);
        self.check_opened(opened.map(Arc::from).map_err(Op::Open.on(&path)))
    }

    fn check_opened(
        &self,
        opened: Result<Arc<dyn File>, IoError>,
    ) -> Result<Arc<dyn File>, RegionError> {
        let file = opened.map_err(|error| match error.is_not_found() {
            true => self.ends_at(0),
            false => self.failed(error),
        })?;
        match file.size().map_err(|cause| self.failed(Op::Stat.on(&self.path())(cause)))? {
            size if size < self.bytes.end => Err(self.ends_at(size)),
            _ => Ok(file),
        }
    }

    /// Fills `buffer` with the region's first bytes, from a file that it opened.
    pub fn read(&self, file: &dyn File, buffer: &mut [u8]) -> Result<(), RegionError> {
        read_exact_at(file, &self.path(), buffer, self.position()).map_err(|error| {
            match error.position.filter(|_| error.cause.kind() == io::ErrorKind::UnexpectedEof) {
                Some(size) => self.ends_at(size),
                None => self.failed(error),
            }
        })
    }

    /// Reads the whole region into memory.
    pub fn read_all(&self) -> Result<Vec<u8>, RegionError> {
        let mut bytes = vec![0; self.len()];
        self.read(&*self.open()?, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads the whole region and keeps none of it. `progress` hears of each piece that was read.
    pub fn reread(&self, mut progress: impl FnMut(usize)) -> Result<(), RegionError> {
        let (file, mut rest) = (self.open()?, self.clone());
        let mut buffer = vec![0; self.len().min(256 << 10)];
        while !rest.is_empty() {
            if self.is_stale() {
                return Err(RegionError::Stale);
            }
            let count = rest.len().min(buffer.len());
            rest.read(&*file, &mut buffer[..count])?;
            progress(count);
            rest.advance(count);
        }
        Ok(())
    }

    /// What a failure to read it means to a lookup.
    pub fn explain(&self, error: RegionError) -> ReadError {
        match error {
            RegionError::File(error) => ReadError::File { error, region: self.clone() },
            // The next look finds the new segment, or the damage that has now been marked.
            RegionError::Missing | RegionError::Stale => ReadError::Changed,
        }
    }

    fn failed(&self, error: IoError) -> RegionError {
        match self.is_stale() {
            true => RegionError::Stale,
            false => RegionError::File(FileReadError::of(error, self.position())),
        }
    }

    /// Marks all of the segment that lies past `size` as damaged.
    fn ends_at(&self, size: u64) -> RegionError {
        if self.is_stale() {
            return RegionError::Stale;
        }
        // If it takes the appends, they would go into a file that has no name, or past a gap.
        self.segment.location.must_roll.store(true, SeqCst);
        let lost = self.segment.with_index(|index, extent| {
            let first = index.spans.iter().find(|span| span.bytes().end > size)?;
            Some((*first, extent.end, extent.bytes))
        });
        match lost {
            Ok(None) => {}
            Ok(Some((span, end, length))) => {
                let from = self.end_of_whole_batches(&span, size);
                let (offsets, bytes) = (from.offset..end, from.position..length);
                self.segment.add_damage(Damage { offsets, bytes, cause: Cause::Missing });
            }
            Err(crate::StorageError::Io(error)) => return self.failed(error),
            Err(error) => tracing::error!("{error}"),
        }
        RegionError::Missing
    }

    /// How much is left of the span in which the file now ends.
    fn end_of_whole_batches(&self, span: &Span, size: u64) -> Cursor {
        let from = Cursor { position: span.bytes().start, offset: span.base };
        let scan = || {
            let file = self.segment.open().ok().filter(|_| !span.is_one_large_batch())?;
            let mut bytes = vec![0; size.checked_sub(from.position)? as usize];
            read_exact_at(&*file, &self.path(), &mut bytes, from.position).ok()?;
            let mut scanner = Scanner::over(&bytes, from.position);
            scanner.walk(from, span.epoch, Ground::Unsynced, |_| {}).ok()
        };
        scan().filter(|end| end.offset < span.end()).unwrap_or(from)
    }
}

impl larch_protocol::fetch_reply::Region for Region {
    fn size_bytes(&self) -> usize {
        self.len()
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes {:?}", self.path().display(), self.bytes)
    }
}
