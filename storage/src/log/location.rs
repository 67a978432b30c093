//! Where a replica's files are.
//!
//! Invariant: this is the only holder of a replica's path. Once it is retired, nothing opens a
//! file through it, so nothing can touch the old place after a move or a deletion.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use larch_protocol::Offset;
use parking_lot::Mutex;

use super::cache::Caches;
use crate::disk::{Disk, File, Open};
use crate::files::if_present;
use crate::{IoError, Op};

pub(crate) const SEGMENT: &str = "log";
pub(crate) const INDEX: &str = "idx";
/// An index that was being written when a checkpoint failed.
pub(crate) const INDEX_DRAFT: &str = "idx.tmp";
/// Ends the name of a compacted or repaired segment that has not taken its place yet.
pub(crate) const DRAFT: &str = "new";
/// Ends the name of a file of bytes that recovery cut from a segment.
pub(crate) const CUT: &str = "cut";

#[derive(Debug)]
pub(crate) struct Location {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) caches: Arc<Caches>,
    folder: PathBuf,
    retired: AtomicBool,
    /// Whether something was found or rebuilt that the next checkpoint must save.
    pub(crate) unsaved: AtomicBool,
    /// The first sync of a segment that failed, whoever asked for it.
    pub(crate) failed_sync: OnceLock<IoError>,
    /// Segments that cannot even be opened, on a disk that otherwise works.
    pub(crate) out_of_reach: Mutex<Vec<PathBuf>>,
    /// Set if the next append must make a new segment: recovery found no room for one, or a file has
    /// been found missing or short.
    pub(crate) must_roll: AtomicBool,
}

impl Location {
    pub(crate) fn new(disk: Arc<dyn Disk>, caches: Arc<Caches>, folder: PathBuf) -> Arc<Location> {
        Arc::new(Location {
            disk,
            caches,
            folder,
            retired: false.into(),
            unsaved: false.into(),
            failed_sync: OnceLock::new(),
            out_of_reach: Mutex::default(),
            must_roll: false.into(),
        })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub(crate) fn segment_file(&self, base: Offset, extension: &str) -> PathBuf {
        self.file(&format!("{:020}.{extension}", base.0))
    }

    /// Opens a segment to recover or check it. `None` if it is missing or out of reach.
    pub(crate) fn open_segment(
        &self,
        path: &Path,
        mode: Open,
    ) -> Result<Option<Box<dyn File>>, IoError> {
        if self.is_out_of_reach(path) {
            return Ok(None);
        }
        if_present(self.disk.open(path, mode).map_err(Op::Open.on(path)))
    }

    pub(crate) fn is_out_of_reach(&self, path: &Path) -> bool {
        self.out_of_reach.lock().iter().any(|it| it == path)
    }

    pub(crate) fn retire(&self) {
        self.retired.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired.load(Ordering::SeqCst)
    }
}

/// The base offset and extension in the name of a file that belongs to a segment.
pub(crate) fn parse_segment_file(name: &str) -> Option<(Offset, &str)> {
    let (digits, extension) = name.split_once('.')?;
    let is_base = digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_digit());
    Some((Offset::from_wire(digits.parse().ok().filter(|_| is_base)?)?, extension))
}

pub(crate) fn is_segment(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == SEGMENT)
}
