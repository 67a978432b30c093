//! Puts the page cache in a known state before timed work.
//!
//! Invariant: a fetch counts as one from the disk only if the kernel read its bytes from there.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

/// A larger `--size-mib` must not exhaust the machine's memory.
const READY_BYTES_MAX: u64 = 1536 * crate::MIB;

/// Linux reports free pages to its host two seconds after the first is freed, and gives no sign of it.
const REPORT_WAIT: Duration = Duration::from_millis(2200);

/// Syncs and evicts every segment in these folders. The kernel would keep a dirty page.
pub fn evict(folders: &[PathBuf]) -> Result<()> {
    for folder in folders {
        for entry in fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "log") {
                let evicted = File::open(&path).and_then(|file| {
                    file.sync_data()?;
                    Ok(posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
                });
                evicted.with_context(|| format!("cannot evict {path:?}"))?;
            }
        }
    }
    Ok(())
}

/// Touches this much memory and frees it, for the page cache to grow into. A virtual machine may
/// hand free memory back to its host, and the next writer then pays more for a page than for its work.
pub fn ready_memory(bytes: u64) -> Result<()> {
    // A report that an earlier deletion set off would take these pages too.
    thread::sleep(REPORT_WAIT);
    // Small writes are given scattered pages, as the buffer is, and large ones whole runs, as the file is.
    let buffer = vec![1_u8; bytes.min(READY_BYTES_MAX) as usize];
    tempfile::tempfile().and_then(|mut file| file.write_all(&buffer)).context("cannot ready memory")
}

/// Fails unless nine tenths of what was fetched came from the disk.
pub fn require_cold(fetched_bytes: u64, disk_read_bytes: u64) -> Result<()> {
    ensure!(
        disk_read_bytes >= fetched_bytes / 10 * 9,
        "{fetched_bytes} evicted bytes were fetched, but the disk gave only {disk_read_bytes}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fetch_that_was_served_from_memory_fails_the_run() {
        assert!(require_cold(1000, 900).is_ok() && require_cold(1000, 5000).is_ok());
        assert!(require_cold(1000, 899).unwrap_err().to_string().contains("only 899"));
    }
}
