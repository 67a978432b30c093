//! One segment's file: its descriptor, and the writes and syncs that go through it.
//!
//! Invariants: a descriptor with unsynced writes is never closed while the segment is live, and a
//! failed sync is never tried again. No lock that a reader takes is held across I/O.

use std::io::{self, IoSlice};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use larch_protocol::Offset;
use parking_lot::{Mutex, RwLock};

use super::contents::Contents;
use super::location::{Location, SEGMENT};
use super::manifest::{Extent, Generation};
use crate::disk::{File, Open};
use crate::files::write_all_at;
use crate::{IoError, Op};

#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) location: Arc<Location>,
    pub(crate) base: Offset,
    pub(crate) contents: RwLock<Contents>,
    pub(super) index_used: AtomicBool,
    /// Held while the index is read or rebuilt, so that it happens once.
    pub(super) loading: Mutex<()>,
    descriptor: Mutex<Option<Arc<dyn File>>>,
    /// Serves reads while its path names another file, or none.
    pinned: Mutex<Option<Arc<dyn File>>>,
    descriptor_used: AtomicBool,
    dirty: AtomicBool,
    /// Of two syncs at once, only one would hear of a failure.
    syncing: Mutex<()>,
    failed_sync: OnceLock<IoError>,
    retired: AtomicBool,
}

impl Segment {
    pub(crate) fn new(location: &Arc<Location>, contents: Contents) -> Arc<Segment> {
        Arc::new(Segment {
            location: location.clone(),
            base: contents.extent.base,
            contents: RwLock::new(contents),
            index_used: false.into(),
            loading: Mutex::default(),
            descriptor: Mutex::default(),
            pinned: Mutex::default(),
            descriptor_used: false.into(),
            dirty: false.into(),
            syncing: Mutex::default(),
            failed_sync: OnceLock::new(),
            retired: false.into(),
        })
    }

    /// Makes an empty segment's file. Its name is durable once the folder has been synced.
    pub(crate) fn create(
        location: &Arc<Location>,
        base: Offset,
        born: Generation,
    ) -> Result<Arc<Segment>, IoError> {
        let segment = Segment::new(location, Contents::empty(base, born));
        segment.open_as(Open::CreateNew, Op::Create)?;
        Ok(segment)
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.location.segment_file(self.base, SEGMENT)
    }

    pub(crate) fn extent(&self) -> Extent {
        self.contents.read().extent.clone()
    }

    pub(crate) fn end(&self) -> Offset {
        self.contents.read().extent.end
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.contents.read().extent.bytes
    }

    pub(super) fn has_transactions(&self) -> bool {
        self.contents.read().extent.ledger_entries > 0
    }

    /// The descriptor, if the file is open. Never waits for the disk.
    pub(crate) fn open_now(&self) -> Option<Arc<dyn File>> {
        self.descriptor_used.store(true, SeqCst);
        let cached = self.descriptor.lock().clone();
        cached.or_else(|| self.pinned.lock().clone())
    }

    /// Keeps a descriptor outside the cache, retired or not, or lets it go.
    pub(super) fn pin(&self, file: Option<Arc<dyn File>>) {
        let _closed_outside_the_lock = std::mem::replace(&mut *self.pinned.lock(), file);
    }

    pub(crate) fn open(self: &Arc<Self>) -> Result<Arc<dyn File>, IoError> {
        let opened = self.open_now().map_or_else(|| self.open_as(Open::Write, Op::Open), Ok);
        // Compaction may have replaced it meanwhile.
        opened.or_else(|error| self.pinned.lock().clone().ok_or(error))
    }

    fn open_as(self: &Arc<Self>, mode: Open, op: Op) -> Result<Arc<dyn File>, IoError> {
        let path = self.path();
        let live = || if self.is_retired() { Err(self.gone(op)) } else { Ok(()) };
        live()?;
        let file: Arc<dyn File> =
            self.location.disk.open(&path, mode).map_err(op.on(&path))?.into();
        {
            let mut descriptor = self.descriptor.lock();
            // By now the path may name the file of a replica that took this one's place.
            live()?;
            match &*descriptor {
                Some(first) => return Ok(first.clone()),
                None => *descriptor = Some(file.clone()),
            }
        }
        self.location.caches.descriptors.admit(self, 1);
        Ok(file)
    }

    /// Writes through `file`, which came from [`Segment::open`].
    pub(crate) fn write(
        &self,
        file: &dyn File,
        parts: &mut [IoSlice<'_>],
        position: u64,
    ) -> Result<(), IoError> {
        self.check_synced()?;
        // The path is built only for an error, since this runs for every batch.
        let written = write_all_at(file, "".as_ref(), parts, position);
        self.dirty.store(true, SeqCst);
        written.map_err(|error| IoError { path: self.path(), ..error })
    }

    pub(crate) fn sync(&self) -> Result<(), IoError> {
        let _alone = self.syncing.lock();
        self.check_synced()?;
        let file = self.descriptor.lock().clone();
        if self.dirty.swap(false, SeqCst) {
            let closed = || Err(io::Error::other("it was closed before it was synced"));
            if let Err(cause) = file.map_or_else(closed, |file| file.sync()) {
                let error = self.failed_sync.get_or_init(|| Op::Sync.on(&self.path())(cause));
                self.location.failed_sync.get_or_init(|| error.clone());
            }
        }
        self.check_synced()
    }

    fn check_synced(&self) -> Result<(), IoError> {
        self.failed_sync.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Says that the file is about to be deleted, cut or left behind. Never waits for the disk.
    pub(crate) fn retire(&self) {
        self.retired.store(true, SeqCst);
        let _closed_outside_the_lock = self.descriptor.lock().take();
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired.load(SeqCst) || self.location.is_retired()
    }

    pub(super) fn gone(&self, op: Op) -> IoError {
        op.on(&self.path())(io::Error::other("it was deleted, moved or closed"))
    }

    /// Whether a failed read of this segment says nothing new about the disk.
    pub(crate) fn is_void(&self) -> bool {
        self.is_retired() || self.failed_sync.get().is_some()
    }

    /// Closes the descriptor unless it is in use. A failed sync here reaches the log at its next
    /// append or sync.
    pub(super) fn release_descriptor(&self) -> bool {
        if self.descriptor_used.swap(false, SeqCst) && !self.is_retired() {
            return false;
        }
        let synced = self.is_retired() || self.sync().is_ok();
        let mut descriptor = self.descriptor.lock();
        // A writer sets `dirty` before it lets go of its reference, so look in this order.
        let in_use = descriptor.as_ref().is_some_and(|file| Arc::strong_count(file) > 1);
        std::sync::atomic::fence(SeqCst);
        if in_use || (synced && descriptor.is_some() && self.dirty.load(SeqCst)) {
            return false;
        }
        let closing = descriptor.take();
        drop(descriptor);
        drop(closing);
        true
    }
}
