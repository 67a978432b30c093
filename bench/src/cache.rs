//! Takes segments out of the page cache.
//!
//! Invariant: a fetch counts as one from the disk only if the kernel read its bytes from there.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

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
