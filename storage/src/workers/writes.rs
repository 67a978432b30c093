//! Appends, and the syncs that follow them in groups.
//!
//! While one group of logs is being synced the next one gathers, so the busier a directory is, the
//! more appends each sync covers. [`Workers::sync_group`] is the one place that makes them durable.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use larch_protocol::batch::Admitted;
use larch_protocol::{LeaderEpoch, PartitionId, now_ms};
use parking_lot::Mutex;

use super::Workers;
use crate::LogDir;
use crate::log::{Appended, Log, LogError};

/// A batch on its way to a log.
#[derive(Debug)]
pub struct Append {
    /// Where it goes.
    pub log: Arc<Log>,
    /// The batch.
    pub batch: Admitted,
    /// The epoch of the leader that took it.
    pub epoch: LeaderEpoch,
}

/// Why a batch was not stored.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum AppendError {
    #[error("the log directory is full; free room on its volume, or move partitions off it")]
    Full,
    #[error("too many writes are waiting for the log directory's disk")]
    Backlog,
    #[error("the batch before this one was not stored; send them again in order")]
    Gap,
    #[error(transparent)]
    Log(#[from] LogError),
}

#[derive(Debug)]
pub(super) struct Writes {
    /// Keeps a hung directory from holding all of the broker's memory for requests.
    queue_bytes_max: usize,
    queue_bytes: AtomicUsize,
    /// The next group. A job to sync it is queued whenever it is not empty.
    unsynced: Mutex<BTreeMap<PartitionId, Arc<Log>>>,
}

impl Writes {
    pub(super) fn new(queue_bytes_max: usize) -> Writes {
        Writes { queue_bytes_max, queue_bytes: 0.into(), unsynced: Mutex::default() }
    }
}

impl Workers {
    /// Queues an append. `done` hears the outcome once it is written, not yet synced; it is
    /// dropped unheard if the directory goes offline first.
    pub fn append(
        self: &Arc<Self>,
        dir: &Arc<LogDir>,
        append: Append,
        done: impl FnOnce(Result<Appended, AppendError>) + Send + 'static,
    ) {
        let bytes = append.batch.bytes().len();
        if self.writes.queue_bytes.load(Relaxed) > self.writes.queue_bytes_max {
            return done(Err(AppendError::Backlog));
        }
        self.writes.queue_bytes.fetch_add(bytes, Relaxed);
        let (workers, dir) = (self.clone(), dir.clone());
        self.write.spawn(move || {
            let outcome = workers.write_now(&dir, append);
            workers.writes.queue_bytes.fetch_sub(bytes, Relaxed);
            done(outcome);
        });
    }

    fn write_now(self: &Arc<Self>, dir: &LogDir, append: Append) -> Result<Appended, AppendError> {
        let Append { log, batch, epoch } = append;
        if !self.take_room(dir, batch.bytes().len() as u64) {
            return Err(AppendError::Full);
        }
        let follows = batch.header().producer.filter(|_| batch.has_predecessor);
        if follows.is_some_and(|producer| !log.knows_producer(producer.id)) {
            return Err(AppendError::Gap);
        }
        let appended = self.witness.heard(log.append(&batch, epoch, now_ms()))?;
        if log.config().sync_appends {
            self.sync_soon(log);
        }
        Ok(appended)
    }

    pub(super) fn sync_soon(self: &Arc<Self>, log: Arc<Log>) {
        let mut group = self.writes.unsynced.lock();
        let first = group.is_empty();
        group.insert(log.name().id, log);
        drop(group);
        if first {
            let workers = self.clone();
            self.sync.spawn(move || workers.sync_group());
        }
    }

    /// The file system joins syncs that run side by side into one commit of its own journal.
    fn sync_group(self: Arc<Self>) {
        let group = std::mem::take(&mut *self.writes.unsynced.lock());
        let workers = self.clone();
        let sync = move |log: Arc<Log>| drop(workers.witness.heard(log.sync()));
        self.sync_helpers.for_each(group.into_values().collect(), sync);
    }
}
