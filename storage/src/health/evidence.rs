//! What is told to the health manager, and what is not worth telling.
//!
//! Invariant: each kind of evidence has a slot of its own per directory, so a storm of one kind
//! sends one message, and never crowds out another kind. A slot is free again when its [`Slot`] is
//! dropped, however the task that held it ends.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use crate::log::location::is_segment;
use crate::log::{FileReadError, LogError, ReadError, Region, RewriteError};
use crate::{IoError, Op, StorageError, Trouble};

/// A known failure of a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// One word for metrics, such as `read`, `sync` or `hung`.
    pub cause: &'static str,
    /// The file, the position and the error, for people.
    pub reason: String,
    /// The file that could not be read, or the segment that could not be opened, if that is what happened.
    pub unreadable: Option<PathBuf>,
}

impl Failure {
    /// A failure that names no unreadable file.
    pub fn new(cause: &'static str, reason: impl ToString) -> Failure {
        Failure { cause, reason: reason.to_string(), unreadable: None }
    }

    pub(crate) fn hung(op: Op, path: &Path, position: Option<u64>, limit: Duration) -> Failure {
        let cause = Arc::new(io::Error::other(format!("hung for over {limit:?}")));
        Failure::new("hung", IoError { op, path: path.to_owned(), position, cause })
    }
}

impl From<&IoError> for Failure {
    fn from(error: &IoError) -> Failure {
        let unreadable = match error.op {
            Op::Open | Op::Stat => is_segment(&error.path),
            op => op == Op::Read,
        };
        let unreadable = unreadable.then(|| error.path.clone());
        Failure { unreadable, ..Failure::new(error.op.name(), error) }
    }
}

impl From<&StorageError> for Failure {
    fn from(error: &StorageError) -> Failure {
        match error {
            StorageError::Io(error) => error.into(),
            other => Failure::new("unusable", other),
        }
    }
}

/// What the health manager hears.
#[derive(Debug)]
pub enum Evidence {
    /// The disk has failed.
    Failed(Failure),
    /// A send of this region failed, and either the file or the socket may be to blame.
    Ambiguous(Region),
    /// The volume or a quota refused a write.
    OutOfRoom,
    /// Only the reserve is left.
    AtReserve,
    /// A full directory has room again, and took a write.
    Room,
}

/// Why a region did not reach its socket.
#[derive(Debug)]
pub enum SendFailure {
    /// A call on the file alone failed.
    File(FileReadError),
    /// A call that involves the socket failed.
    Send(io::Error),
}

/// Holds one of a directory's slots.
#[derive(Debug)]
pub struct Slot(Arc<AtomicBool>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

/// Passes one directory's evidence on. It never waits, so any thread or task may use it.
pub struct Witness {
    tell: Box<dyn Fn(Evidence, Slot) + Send + Sync>,
    /// One for each kind of [`Evidence`].
    taken: [Arc<AtomicBool>; 5],
}

/// An error that may say something about a disk.
pub trait Telling {
    /// The part of it that does.
    fn about_the_disk(&self) -> Option<StorageError>;
}

impl Telling for IoError {
    fn about_the_disk(&self) -> Option<StorageError> {
        Some(self.clone().into())
    }
}

impl Telling for FileReadError {
    fn about_the_disk(&self) -> Option<StorageError> {
        let FileReadError { op, path, position, cause } = self.clone();
        Some(IoError { op, path, position: Some(position), cause }.into())
    }
}

impl Telling for StorageError {
    fn about_the_disk(&self) -> Option<StorageError> {
        Some(self.clone())
    }
}

impl Telling for LogError {
    fn about_the_disk(&self) -> Option<StorageError> {
        // A log that has failed told of it at the time.
        if let LogError::Storage(error) = self { Some(error.clone()) } else { None }
    }
}

impl Telling for ReadError {
    /// No socket is involved, so a failed read is a known failure.
    fn about_the_disk(&self) -> Option<StorageError> {
        match self {
            ReadError::File { error, .. } => error.about_the_disk(),
            ReadError::Unusable(error) => Some(error.clone()),
            _ => None,
        }
    }
}

impl Telling for RewriteError {
    fn about_the_disk(&self) -> Option<StorageError> {
        match self {
            RewriteError::Read(error) => error.about_the_disk(),
            RewriteError::Log(error) => error.about_the_disk(),
            RewriteError::NoRoom | RewriteError::EarlierDamage(_) => None,
        }
    }
}

impl Witness {
    /// `tell` must not wait.
    pub fn new(tell: impl Fn(Evidence, Slot) + Send + Sync + 'static) -> Witness {
        Witness { tell: Box::new(tell), taken: Default::default() }
    }

    /// Tells of the error in `result`, if there is one that concerns the disk, and hands it back.
    pub fn heard<T, E: Telling>(&self, result: Result<T, E>) -> Result<T, E> {
        match result.as_ref().err().and_then(E::about_the_disk) {
            None => {}
            Some(StorageError::Io(error)) => match error.trouble() {
                Trouble::Disk => self.failed((&error).into()),
                Trouble::Full => self.tell(Evidence::OutOfRoom),
                Trouble::Process => tracing::debug!("{error}; it will be tried again"),
            },
            Some(other) => self.failed((&other).into()),
        }
        result
    }

    /// Tells of a known failure.
    pub fn failed(&self, failure: Failure) {
        self.tell(Evidence::Failed(failure));
    }

    /// Tells of a send that failed with `region` still to go. `tells_sides_apart` is the
    /// transport's word on whether its file failures and socket failures come separately.
    pub fn send_failed(&self, tells_sides_apart: bool, region: &Region, failure: SendFailure) {
        if region.is_stale() {
            return;
        }
        let cause = match &failure {
            SendFailure::File(error) => &*error.cause,
            SendFailure::Send(cause) => cause,
        };
        let hung_up = matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET));
        match &failure {
            _ if Trouble::of(cause) == Trouble::Process => {}
            // Opening and `fstat` involve no socket on any transport, nor does reading an index.
            SendFailure::File(error)
                if tells_sides_apart || error.op != Op::Read || region.is_empty() =>
            {
                let _told = self.heard(Err::<(), _>(error.clone()));
            }
            SendFailure::Send(_) if tells_sides_apart || hung_up => {}
            _ => self.tell(Evidence::Ambiguous(region.clone())),
        }
    }

    pub(crate) fn reached_the_reserve(&self) {
        self.tell(Evidence::AtReserve);
    }

    pub(crate) fn found_room(&self) {
        self.tell(Evidence::Room);
    }

    fn tell(&self, evidence: Evidence) {
        let taken = &self.taken[match evidence {
            Evidence::Failed(_) => 0,
            Evidence::Ambiguous(_) => 1,
            Evidence::OutOfRoom => 2,
            Evidence::AtReserve => 3,
            Evidence::Room => 4,
        }];
        if !taken.swap(true, SeqCst) {
            (self.tell)(evidence, Slot(taken.clone()));
        }
    }
}

impl fmt::Debug for Witness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Witness").field("taken", &self.taken).finish()
    }
}
