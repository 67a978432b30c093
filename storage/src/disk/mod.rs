//! The one way to reach a disk, so that tests can put a failing one in its place.
//!
//! Every method is one operation that may block and may fail, unless it says otherwise.

mod real;
pub mod sim;
#[allow(unsafe_code)]
mod sys;

use std::fmt::Debug;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::path::Path;

pub use real::RealDisk;

/// A disk fails by the block, so this is how much one bad spot costs.
pub(crate) const BLOCK_BYTES: u64 = 4096;

/// How to open a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Open {
    /// An existing file, to read.
    Read,
    /// An existing file, to read what the device holds, whatever the page cache says.
    ReadUncached,
    /// An existing file, to read and write.
    Write,
    /// A file to read and write: made if it is missing, and left as it is if not.
    WriteOrCreate,
    /// A new file, to read and write. It is an error if the name is taken.
    CreateNew,
}

/// An entry of a folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// Its name within the folder.
    pub name: String,
    /// Whether it is a folder itself.
    pub is_folder: bool,
}

/// The size of a volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Space {
    /// All of it.
    pub total_bytes: u64,
    /// What an unprivileged process may still use.
    pub free_bytes: u64,
}

/// A file system. A new, renamed or removed entry is durable once its folder has been synced.
pub trait Disk: Debug + Send + Sync {
    /// Opens a file.
    fn open(&self, path: &Path, mode: Open) -> io::Result<Box<dyn File>>;
    /// Makes one folder. Its parent must exist, and it must not.
    fn create_folder(&self, path: &Path) -> io::Result<()>;
    /// A folder's entries, sorted by name.
    fn list(&self, path: &Path) -> io::Result<Vec<Entry>>;
    /// Renames a file or folder in one step, replacing a file of that name.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Unlinks a file. Open handles go on working.
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    /// Removes an empty folder.
    fn remove_folder(&self, path: &Path) -> io::Result<()>;
    /// Makes a folder's entries durable.
    fn sync_folder(&self, path: &Path) -> io::Result<()>;
    /// The size of the volume that holds `path`.
    fn space(&self, path: &Path) -> io::Result<Space>;
}

/// An open file. Its bytes and length are durable once it has been synced.
pub trait File: Debug + Send + Sync {
    /// Reads at a position. The count may be short, and is zero only at the end of the file.
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize>;
    /// Writes `parts` end to end at a position. The count may be short.
    fn write_at(&self, parts: &[IoSlice<'_>], position: u64) -> io::Result<usize>;
    /// The file's length.
    fn size(&self) -> io::Result<u64>;
    /// Cuts or extends the file.
    fn set_size(&self, bytes: u64) -> io::Result<()>;
    /// Takes room on the volume for the first `bytes`, extending the file with zeros if need be.
    fn allocate(&self, bytes: u64) -> io::Result<()>;
    /// Makes the bytes and length durable. After a failure they may stay readable without ever
    /// reaching the device, and a second sync may succeed without writing them.
    fn sync(&self) -> io::Result<()>;
    /// Takes an exclusive lock until the file is closed. `false` means that another holds it.
    fn try_lock(&self) -> io::Result<bool>;

    /// Reads what the page cache holds at a position, and never waits for the disk. `None` means
    /// "ask a thread that may wait", which is also the one to meet any error.
    fn read_cached_at(&self, _buffer: &mut [u8], _position: u64) -> Option<usize> {
        None
    }

    /// Starts to bring a range into the page cache, so that reading it starts no read-ahead.
    fn fetch_exactly(&self, _position: u64, _bytes: usize) {}

    /// Whether the range is known to be in the page cache. Never waits for the disk.
    fn is_cached(&self, _position: u64, _bytes: u64) -> bool {
        false
    }

    /// Hands a range to a non-blocking socket with `sendfile`. The count may be short, and an
    /// error may be the file's or the socket's.
    fn send_to(&self, _socket: BorrowedFd<'_>, _position: u64, _bytes: usize) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
