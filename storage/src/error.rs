//! What went wrong on a disk, where, and what kind of trouble it is.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// An operation on a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Op {
    Open,
    Create,
    Stat,
    Read,
    Write,
    Sync,
    Truncate,
    Rename,
    Remove,
    List,
    Lock,
    Close,
}

impl Op {
    /// The operation as a verb.
    pub fn name(self) -> &'static str {
        match self {
            Op::Open => "open",
            Op::Create => "create",
            Op::Stat => "stat",
            Op::Read => "read",
            Op::Write => "write",
            Op::Sync => "sync",
            Op::Truncate => "truncate",
            Op::Rename => "rename",
            Op::Remove => "remove",
            Op::List => "list",
            Op::Lock => "lock",
            Op::Close => "close",
        }
    }

    /// For `map_err`: this operation failed on `path`.
    pub fn on(self, path: &Path) -> impl FnOnce(io::Error) -> IoError + '_ {
        move |cause| IoError {
            op: self,
            path: path.to_owned(),
            position: None,
            cause: cause.into(),
        }
    }

    /// For `map_err`: this operation failed on `path`, starting at a byte position.
    pub fn at(self, path: &Path, position: u64) -> impl FnOnce(io::Error) -> IoError + '_ {
        move |cause| IoError { position: Some(position), ..self.on(path)(cause) }
    }
}

/// Whose trouble a failed operation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// The volume or the quota is used up.
    Full,
    /// The process is out of descriptors or memory. The disk may be fine.
    Process,
    /// The disk's.
    Disk,
}

impl Trouble {
    /// Sorts an operating-system error.
    pub fn of(cause: &io::Error) -> Trouble {
        match cause.raw_os_error() {
            Some(libc::ENOSPC | libc::EDQUOT) => Trouble::Full,
            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => Trouble::Process,
            // Larch's own way of saying that something of its own is in the way for now.
            None if cause.kind() == io::ErrorKind::ResourceBusy => Trouble::Process,
            _ => Trouble::Disk,
        }
    }
}

/// A failed operation on a disk.
#[derive(Clone, Debug)]
pub struct IoError {
    /// What was tried.
    pub op: Op,
    /// On which file or folder.
    pub path: PathBuf,
    /// From which byte, for reads and writes.
    pub position: Option<u64>,
    /// The operating system's error.
    pub cause: Arc<io::Error>,
}

impl IoError {
    /// Whose trouble it is.
    pub fn trouble(&self) -> Trouble {
        Trouble::of(&self.cause)
    }

    /// Whether the file or folder does not exist.
    pub fn is_not_found(&self) -> bool {
        self.cause.kind() == io::ErrorKind::NotFound
    }
}

impl fmt::Display for IoError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {} {}", self.op.name(), self.path.display())?;
        if let Some(position) = self.position {
            write!(f, " at byte {position}")?;
        }
        write!(f, ": {}", self.cause)
    }
}

impl std::error::Error for IoError {}

/// Why a file or directory cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StorageError {
    #[error(transparent)]
    Io(#[from] IoError),
    #[error(
        "{} has format version {found}, and this release reads up to {supported}; \
         run the newer release that wrote it",
        path.display()
    )]
    TooNew { path: PathBuf, found: u16, supported: u16 },
    #[error("{} is damaged: {problem}", path.display())]
    Damaged { path: PathBuf, problem: String },
    #[error(
        "{} is in use by another broker; stop that one, or give this one a directory of its own",
        path.display()
    )]
    Locked { path: PathBuf },
    #[error(
        "{} belongs to {found}, not to {expected}; correct the configuration, \
         or empty the directory if its data is not wanted",
        path.display()
    )]
    Foreign { path: PathBuf, found: String, expected: String },
}
