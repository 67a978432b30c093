//! Appends, which reach the writer's thread in groups.
//!
//! Invariant: the appends to one log, and all else on [`Lane::Write`](super::Lane::Write), take
//! effect in the order in which they were queued. Those of a group share a write where they can.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use larch_protocol::batch::Admitted;
use larch_protocol::{LeaderEpoch, now_ms};
use parking_lot::Mutex;

use super::Workers;
use crate::LogDir;
use crate::log::{Appended, Log, LogError, SequenceError};

/// With this much gathered, the writer is woken although more is coming.
const GATHERED_BYTES: usize = 512 << 10;
/// One write takes at most this many batches, and no more once it is this long.
const WRITE_BATCHES_MAX: usize = 64;
const WRITE_BYTES: usize = 1 << 20;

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
    /// The group that is still open. Its job owns it, so it goes when that is dropped.
    gathering: Mutex<Weak<Group>>,
}

/// `None` once the writer has taken it.
type Group = Mutex<Option<Vec<Queued>>>;

struct Queued {
    append: Append,
    done: Box<dyn FnOnce(Result<Appended, AppendError>) + Send>,
}

impl Writes {
    pub(super) fn new(queue_bytes_max: usize) -> Writes {
        let (queue_bytes, finished, gathering) = Default::default();
        Writes { queue_bytes_max, queue_bytes, finished, gathering }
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
        let waiting_bytes = self.writes.queue_bytes.fetch_add(bytes, Relaxed) + bytes;
        let mut queued = Some(Queued { append, done: Box::new(done) });
        let mut gathering = self.writes.gathering.lock();
        if let Some(group) = gathering.upgrade() {
            group.lock().iter_mut().for_each(|open| open.extend(queued.take()));
        }
        if let Some(first) = queued {
            let (workers, dir) = (self.clone(), dir.clone());
            let group = Arc::new(Mutex::new(Some(vec![first])));
            *gathering = Arc::downgrade(&group);
            self.write.queue(move || {
                let appends = group.lock().take();
                workers.write_group(&dir, appends.unwrap_or_default());
            });
        }
        drop(gathering);
        if waiting_bytes >= GATHERED_BYTES { self.write.wake() } else { self.write.wake_soon() }
    }

    /// Queues a job for the writer, between the appends before it and those after.
    pub(super) fn after_appends(&self, job: impl FnOnce() + Send + 'static) {
        let mut gathering = self.writes.gathering.lock();
        *gathering = Weak::new();
        self.write.queue(job);
        drop(gathering);
        self.write.wake_soon();
    }

    fn write_group(self: &Arc<Self>, dir: &Arc<LogDir>, mut group: Vec<Queued>) {
        group.sort_by_key(|queued| queued.append.log.name().id);
        let mut rest = group.into_iter();
        while let Some(Queued { append: first, .. }) = rest.as_slice().first() {
            let mut bytes = 0;
            let joins = |next: &&Append| {
                let joins = Arc::ptr_eq(&next.log, &first.log) && next.epoch == first.epoch;
                let joins = joins && bytes < WRITE_BYTES;
                bytes += if joins { next.batch.bytes().len() } else { 0 };
                joins
            };
            let run = rest.as_slice().iter().map(|it| &it.append).take(WRITE_BATCHES_MAX);
            let batches = Vec::from_iter(run.take_while(joins).map(|it| &it.batch));
            let outcomes = match self.write_some(dir, first, &batches, bytes) {
                Ok(stored) => Vec::from_iter(stored.into_iter().map(Ok)),
                Err(error) => vec![Err(error)],
            };
            for (outcome, Queued { append, done }) in outcomes.into_iter().zip(&mut rest) {
                self.writes.queue_bytes.fetch_sub(append.batch.bytes().len(), Relaxed);
                drop(append);
                done(outcome);
            }
        }
    }

    /// `batches` begins with that of `first`. An error is that one's alone.
    fn write_some(
        self: &Arc<Self>,
        dir: &Arc<LogDir>,
        first: &Append,
        batches: &[&Admitted],
        bytes: usize,
    ) -> Result<Vec<Appended>, AppendError> {
        let Append { log, batch, epoch } = first;
        // Without its marker a transaction would hold up readers, and the compaction that frees room.
        let uses_reserve = batch.header().is_control();
        self.write_with(dir, log, bytes, uses_reserve, || {
            let follows = batch.header().producer.filter(|_| batch.has_predecessor);
            if follows.is_some_and(|producer| !log.knows_producer(producer.id)) {
                return Err(AppendError::Gap);
            }
            match self.witness.heard(log.append_some(batches, *epoch, now_ms())) {
                // Told that, librdkafka takes a new epoch, and sends again what may be stored.
                Err(LogError::Sequence(SequenceError::OutOfOrder { .. })) if follows.is_some() => {
                    Err(AppendError::Gap)
                }
                stored => Ok(stored?),
            }
        })
    }

    /// Runs `write`, which appends at most `bytes` to `log`, and has what it wrote synced. That
    /// takes room, unless it or its log uses the reserve. Blocks, and belongs on the writer's thread.
    pub fn write_with<T>(
        self: &Arc<Self>,
        dir: &Arc<LogDir>,
        log: &Arc<Log>,
        bytes: usize,
        uses_reserve: bool,
        write: impl FnOnce() -> Result<T, AppendError>,
    ) -> Result<T, AppendError> {
        if self.writes.finished.load(Relaxed) {
            return Err(AppendError::Finished);
        }
        if !self.take_room(dir, bytes as u64) && !uses_reserve && !log.config().uses_reserve {
            return Err(AppendError::Full);
        }
        let written = write();
        if log.config().sync_appends && log.is_dirty() {
            self.sync_soon(dir, log.clone());
        }
        written
    }
}
