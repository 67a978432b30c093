//! The machine's own file systems.

use std::fs::{self, OpenOptions, TryLockError};
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise, posix_fallocate};
use nix::unistd::{SysconfVar, sysconf};

use super::{Disk, Entry, File, Open, Space, sys};

/// Satisfies `O_DIRECT` on every device with sectors up to this size.
const DIRECT_ALIGN: usize = 4096;
/// The most vectors that one `pwritev` takes.
const VECTORS_MAX: usize = 1024;

static PAGE_BYTES: LazyLock<u64> =
    LazyLock::new(|| sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |n| n as u64));

/// The machine's own file systems.
#[derive(Clone, Copy, Debug, Default)]
pub struct RealDisk;

impl Disk for RealDisk {
    fn open(&self, path: &Path, mode: Open) -> io::Result<Box<dyn File>> {
        let mut options = OpenOptions::new();
        options.read(true);
        match mode {
            Open::Read => &mut options,
            Open::ReadUncached => return open_uncached(path),
            Open::Write => options.write(true),
            Open::WriteOrCreate => options.write(true).create(true).truncate(false),
            Open::CreateNew => options.write(true).create_new(true),
        };
        let file = options.open(path)?;
        // Far past the end, so that the probe starts no read-ahead.
        let never_waits = sys::read_nowait(file.as_fd(), &mut [0], 1 << 40).is_ok();
        if never_waits && mode == Open::Write {
            // Old records are read in order, and this doubles the kernel's read-ahead.
            let _only_advice =
                posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_SEQUENTIAL);
        }
        Ok(Box::new(RealFile { file, direct: false, never_waits }))
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            entries.push(Entry { name, is_folder: entry.file_type()?.is_dir() });
        }
        entries.sort();
        Ok(entries)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        fs::File::open(path)?.sync_all()
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        let volume = nix::sys::statvfs::statvfs(path)?;
        let bytes = |blocks: u64| blocks.saturating_mul(volume.fragment_size());
        Ok(Space {
            total_bytes: bytes(volume.blocks()),
            free_bytes: bytes(volume.blocks_available()),
        })
    }
}

fn open_uncached(path: &Path) -> io::Result<Box<dyn File>> {
    let (file, direct) = match OpenOptions::new().read(true).custom_flags(libc::O_DIRECT).open(path)
    {
        Ok(file) => (file, true),
        // The file system has no direct reads. Dropping its clean pages is the nearest thing.
        Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => {
            let file = fs::File::open(path)?;
            posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
            (file, false)
        }
        Err(cause) => return Err(cause),
    };
    Ok(Box::new(RealFile { file, direct, never_waits: false }))
}

#[derive(Debug)]
struct RealFile {
    file: fs::File,
    direct: bool,
    /// Whether the file system has `RWF_NOWAIT`. One that lacks it, such as FUSE, may wait even
    /// for a cached page.
    never_waits: bool,
}

impl RealFile {
    /// Reads whole aligned blocks into an aligned buffer, and copies out the part asked for.
    fn read_direct(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let lead = (position % DIRECT_ALIGN as u64) as usize;
        let length = (lead + buffer.len()).next_multiple_of(DIRECT_ALIGN);
        let mut room = vec![0u8; length + DIRECT_ALIGN];
        let skip = room.as_ptr().align_offset(DIRECT_ALIGN);
        let blocks = &mut room[skip..skip + length];
        let read = self.file.read_at(blocks, position - lead as u64)?;
        let count = read.saturating_sub(lead).min(buffer.len());
        buffer[..count].copy_from_slice(&blocks[lead..lead + count]);
        Ok(count)
    }
}

impl File for RealFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        uninterrupted(|| match self.direct {
            true => self.read_direct(buffer, position),
            false => self.file.read_at(buffer, position),
        })
    }

    fn write_at(&self, parts: &[IoSlice<'_>], position: u64) -> io::Result<usize> {
        let parts = &parts[..parts.len().min(VECTORS_MAX)];
        uninterrupted(|| Ok(nix::sys::uio::pwritev(&self.file, parts, position as i64)?))
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn set_size(&self, bytes: u64) -> io::Result<()> {
        self.file.set_len(bytes)
    }

    fn allocate(&self, bytes: u64) -> io::Result<()> {
        uninterrupted(|| Ok(posix_fallocate(&self.file, 0, bytes as i64)?))
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn try_lock(&self) -> io::Result<bool> {
        match self.file.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    }

    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> Option<usize> {
        let read = || sys::read_nowait(self.file.as_fd(), buffer, position).ok();
        self.never_waits.then(read)?.filter(|&count| count > 0)
    }

    fn fetch_exactly(&self, position: u64, bytes: usize) {
        if self.never_waits {
            let (advice, range) =
                (PosixFadviseAdvice::POSIX_FADV_WILLNEED, (position as i64, bytes as i64));
            let _the_read_meets_any_error = posix_fadvise(&self.file, range.0, range.1, advice);
        }
    }

    fn is_cached(&self, position: u64, bytes: u64) -> bool {
        let pages = (position + bytes).div_ceil(*PAGE_BYTES) - position / *PAGE_BYTES;
        self.never_waits
            && sys::cached_pages(self.file.as_fd(), position, bytes).is_ok_and(|n| n >= pages)
    }

    fn send_to(&self, socket: BorrowedFd<'_>, position: u64, bytes: usize) -> io::Result<usize> {
        let mut from = position as i64;
        uninterrupted(|| {
            Ok(nix::sys::sendfile::sendfile(socket, &self.file, Some(&mut from), bytes)?)
        })
    }
}

fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(cause) if cause.raw_os_error() == Some(Errno::EINTR as i32) => {}
            result => return result,
        }
    }
}
