//! What a connection needs from the two send paths.

use std::io;
use std::sync::Arc;

use larch_protocol::now_ms;
use larch_storage::disk::File;
use larch_storage::health::SendFailure;
use larch_storage::log::{ReadError, Region, RegionError};

use crate::dirs::{DirRun, Offline};

/// The sending half of a connection.
pub trait Transport: Send {
    /// Whether a failure of the file and a failure of the socket reach it as separate errors.
    const TELLS_SIDES_APART: bool;

    /// Sends bytes, perhaps not before the next call.
    fn write(&mut self, bytes: &[u8]) -> impl Future<Output = io::Result<()>> + Send;

    /// Sends all that was written.
    fn flush(&mut self) -> impl Future<Output = io::Result<()>> + Send;

    /// Sends a region of a file in `dir`. After an error, `region` is what was not sent.
    fn send(
        &mut self,
        region: &mut Region,
        dir: &DirRun,
    ) -> impl Future<Output = Result<(), SendError>> + Send;
}

/// Whether a region is of old records, in a directory on which producers wait.
pub fn is_in_the_way(region: &Region, dir: &DirRun) -> bool {
    region.was_verified() && dir.threads.workers.are_syncs_frequent()
}

/// Lets other tasks have this thread, and other threads its core. A produce is woken five times on
/// its way, and the scheduler would have each wait for the end of a long send.
pub async fn give_way() {
    std::thread::yield_now();
    tokio::task::yield_now().await;
}

/// Why a region was not sent.
#[derive(Debug)]
pub enum SendError {
    /// The health manager has to hear of this.
    Failed(SendFailure),
    /// The socket failed in a call that involved no file.
    Socket(io::Error),
    /// The segment or its directory is gone, and the disk is not in question.
    Gone(String),
}

impl From<RegionError> for SendError {
    fn from(error: RegionError) -> SendError {
        match error {
            RegionError::File(error) => SendError::Failed(SendFailure::File(error)),
            other => SendError::Gone(other.to_string()),
        }
    }
}

impl From<ReadError> for SendError {
    fn from(error: ReadError) -> SendError {
        match error {
            ReadError::File { error, .. } => SendError::Failed(SendFailure::File(error)),
            other => SendError::Gone(other.to_string()),
        }
    }
}

impl From<Offline> for SendError {
    fn from(offline: Offline) -> SendError {
        SendError::Gone(offline.to_string())
    }
}

/// Opens a region's file unless it is open, and checks its first `bytes` if reads are verified. It
/// waits for the disk.
pub(super) fn open_cold(
    region: &Region,
    bytes: usize,
    file: Option<Arc<dyn File>>,
    verifies: bool,
) -> Result<Arc<dyn File>, SendError> {
    let file = file.map_or_else(|| region.open(), Ok)?;
    if verifies {
        region.verify_first(bytes, &*file, now_ms())?;
    }
    Ok(file)
}
