//! Appends, and the syncs that follow them in groups.
//!
//! While one group of logs is being synced the next one gathers, so the busier a directory is, the
//! more appends each sync covers. [`Workers::sync_group`] is the one place that makes them durable:
//! small ones by one sync of the journal, and large ones in place.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use larch_protocol::batch::Admitted;
use larch_protocol::{LeaderEpoch, PartitionId, now_ms};
use parking_lot::Mutex;

use super::Workers;
use crate::LogDir;
use crate::disk::Space;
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
    #[error("the log directory is being closed")]
    Finished,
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
    pub(super) finished: AtomicBool,
    pub(super) checkpoint_began: Mutex<Instant>,
    /// The next group. A job to sync it is queued whenever it is not empty.
    unsynced: Mutex<BTreeMap<PartitionId, Arc<Log>>>,
}

impl Writes {
    pub(super) fn new(queue_bytes_max: usize) -> Writes {
        Writes {
            queue_bytes_max,
            queue_bytes: 0.into(),
            finished: false.into(),
            checkpoint_began: Mutex::new(Instant::now()),
            unsynced: Mutex::default(),
        }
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

    fn write_now(
        self: &Arc<Self>,
        dir: &Arc<LogDir>,
        append: Append,
    ) -> Result<Appended, AppendError> {
        let Append { log, batch, epoch } = append;
        self.write_with(dir, &log, batch.bytes().len(), || {
            let follows = batch.header().producer.filter(|_| batch.has_predecessor);
            if follows.is_some_and(|producer| !log.knows_producer(producer.id)) {
                return Err(AppendError::Gap);
            }
            Ok(self.witness.heard(log.append(&batch, epoch, now_ms()))?)
        })
    }

    /// Runs `write`, which appends at most `bytes` to `log`, if there is room, and has what it
    /// wrote synced. Blocks, and belongs on the writer's thread.
    pub fn write_with<T>(
        self: &Arc<Self>,
        dir: &Arc<LogDir>,
        log: &Arc<Log>,
        bytes: usize,
        write: impl FnOnce() -> Result<T, AppendError>,
    ) -> Result<T, AppendError> {
        if self.writes.finished.load(Relaxed) {
            return Err(AppendError::Finished);
        }
        if !self.take_room(dir, bytes as u64) && !log.config().uses_reserve {
            return Err(AppendError::Full);
        }
        let written = write();
        if log.config().sync_appends && log.is_dirty() {
            self.sync_soon(dir, log.clone());
        }
        written
    }

    pub(super) fn sync_soon(self: &Arc<Self>, dir: &Arc<LogDir>, log: Arc<Log>) {
        let mut group = self.writes.unsynced.lock();
        let first = group.is_empty();
        group.insert(log.name().id, log);
        drop(group);
        if first {
            let (workers, dir) = (self.clone(), dir.clone());
            self.sync.spawn(move || workers.sync_group(&dir));
        }
    }

    fn sync_group(self: &Arc<Self>, dir: &Arc<LogDir>) {
        let group = std::mem::take(&mut *self.writes.unsynced.lock());
        let mut logs = Vec::from_iter(group.into_values());
        let may_grow = |bytes, all_bytes| {
            let is_modest = |space: Space| all_bytes <= space.total_bytes / 20;
            self.room.space().is_some_and(is_modest) && self.has_room_to_fill(dir, bytes)
        };
        let _told = self.witness.heard(dir.journal(&mut logs, may_grow));
        if dir.journal_needs_checkpoint() {
            self.checkpoint_soon(dir);
        }
        logs.retain(|log| log.is_dirty());
        self.sync_all(logs);
    }

    /// The file system joins syncs that run side by side into one commit of its own journal.
    fn sync_all(self: &Arc<Self>, logs: Vec<Arc<Log>>) {
        let workers = self.clone();
        self.sync_helpers.for_each(logs, move |log| drop(workers.witness.heard(log.sync())));
    }

    /// Starts a checkpoint of the journal, unless one is running.
    pub(super) fn checkpoint_soon(self: &Arc<Self>, dir: &Arc<LogDir>) {
        if self.journal.is_idle() {
            *self.writes.checkpoint_began.lock() = Instant::now();
            let (workers, dir) = (self.clone(), dir.clone());
            self.journal.spawn(move || {
                let checkpoint = dir.begin_checkpoint();
                workers.sync_all(checkpoint.logs.clone());
                let _told = workers.witness.heard(dir.finish_checkpoint(checkpoint));
            });
        }
    }
}
