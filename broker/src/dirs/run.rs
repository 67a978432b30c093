//! One stretch of a directory's service, from being opened until it goes offline.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use larch_protocol::{DirId, now_ms};
use larch_storage::LogDir;
use larch_storage::health::Witness;
use larch_storage::log::Region;
use larch_storage::workers::{Lane, READERS, Workers};
use tokio::sync::{Notify, Semaphore, oneshot, watch};

use crate::heal::Healing;

/// The directory went offline before the work was done.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the log directory is offline")]
pub struct Offline;

/// A directory's threads, for tasks to wait on.
#[derive(Debug)]
pub struct Threads {
    pub workers: Arc<Workers>,
    stopped: watch::Sender<bool>,
    readers: Arc<Semaphore>,
}

impl Threads {
    pub fn new(workers: Arc<Workers>) -> Arc<Threads> {
        Arc::new(Threads {
            workers,
            stopped: watch::Sender::new(false),
            readers: Arc::new(Semaphore::new(READERS)),
        })
    }

    /// Queues `job` now, and gives a future for its result.
    pub fn on<T: Send + 'static>(
        &self,
        lane: Lane,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = Result<T, Offline>> {
        let (done, result) = oneshot::channel();
        self.workers.spawn(lane, move || drop(done.send(job())));
        self.outcome(result)
    }

    /// Waits for a job's result, but no longer than the directory is online: the job may hang.
    pub async fn outcome<T>(&self, result: oneshot::Receiver<T>) -> Result<T, Offline> {
        tokio::select! {
            biased;
            result = result => result.map_err(|_| Offline),
            () = self.stopped() => Err(Offline),
        }
    }

    pub async fn stopped(&self) {
        crate::watching::until(self.stopped.subscribe(), |&stopped| stopped).await;
    }

    pub fn is_stopped(&self) -> bool {
        *self.stopped.borrow()
    }

    pub(super) fn stop(&self) {
        // First, so that no task which hears of the stop can still start a job.
        self.workers.stop();
        self.readers.close();
        self.stopped.send_replace(true);
    }
}

/// An open directory.
#[derive(Debug)]
pub struct DirRun {
    pub dir: Arc<LogDir>,
    pub threads: Arc<Threads>,
    /// `Some` if it has come back from a failure and passed a probe. Then a segment that cannot
    /// be read is damage, and these are the files whose reads failed before.
    pub suspects: Option<BTreeSet<PathBuf>>,
    /// Told when one of its logs has failed closed.
    pub attention: Arc<Notify>,
    pub verifies_reads: bool,
    pub healing: Healing,
}

impl DirRun {
    /// Whether a region's first `bytes` may be sent unread, if they are cached.
    pub fn trusts(&self, region: &Region, bytes: usize) -> bool {
        !self.verifies_reads || region.is_fresh(bytes, now_ms())
    }

    /// Whether any client's read is running.
    pub fn is_reading(&self) -> bool {
        self.threads.readers.available_permits() < READERS
    }

    pub fn id(&self) -> DirId {
        self.dir.identity().dir
    }

    pub fn witness(&self) -> &Witness {
        self.threads.workers.witness()
    }

    /// Writes what is queued, syncs it and saves the checkpoints. A directory that hangs goes
    /// offline as at any other time, so this is bounded.
    pub async fn finish(&self) {
        let (workers, dir) = (self.threads.workers.clone(), self.dir.clone());
        let _or_offline = self.on(Lane::Write, move || workers.finish(&dir)).await;
    }

    /// Runs a client's read. It waits for a thread in the client's task and not in a queue, so a
    /// client that gives up on a hung disk leaves nothing behind.
    pub async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Offline> {
        let turn = self.threads.readers.clone().acquire_owned().await.map_err(|_| Offline)?;
        self.on(Lane::Read, move || (job(), drop(turn)).0).await
    }

    /// See [`Threads::on`].
    pub fn on<T: Send + 'static>(
        &self,
        lane: Lane,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = Result<T, Offline>> {
        self.threads.on(lane, job)
    }
}
