//! The two system calls that `nix` lacks. All of Larch's `unsafe` is here.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The same on every architecture that Rust supports; since Linux 6.5.
const SYS_CACHESTAT: libc::c_long = 451;

/// `preadv2` with `RWF_NOWAIT`: fails with `EAGAIN` where the read would wait for the disk.
pub(super) fn read_nowait(file: BorrowedFd<'_>, buffer: &mut [u8], at: u64) -> io::Result<usize> {
    let at = libc::off_t::try_from(at).map_err(io::Error::other)?;
    let vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: the one vector describes `buffer`, which is ours to write for the whole call.
    let count = unsafe { libc::preadv2(file.as_raw_fd(), &vector, 1, at, libc::RWF_NOWAIT) };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

/// `cachestat`: how many pages of the range are in the page cache.
pub(super) fn cached_pages(file: BorrowedFd<'_>, position: u64, bytes: u64) -> io::Result<u64> {
    let range = [position, bytes];
    let mut counts = [0u64; 5];
    // SAFETY: the kernel reads two `u64`s and writes five, which is what the arrays hold.
    let result = unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0)
    };
    if result == 0 { Ok(counts[0]) } else { Err(io::Error::last_os_error()) }
}
