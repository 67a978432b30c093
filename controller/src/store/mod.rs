//! Raft's durable state: the log, the vote and the snapshot, each kept twice in the metadata
//! directory. The formats are ours, and nothing here knows openraft.
//!
//! Invariant: reads are served from memory, and all disk work runs on one thread of its own.

mod dump;
mod files;
pub mod format;
mod recover;
#[cfg(test)]
mod tests;
mod writer;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use larch_protocol::{ClusterId, NodeId};
use larch_storage::disk::Disk;
use larch_storage::files::Identity;
use larch_storage::{IoError, StorageError};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{oneshot, watch};

use self::files::Folder;
use self::format::{Change, Log, Members, Payload, Snapshot};
use self::recover::Recovered;
use self::writer::{Done, Job, Writer};
use crate::ControllerError;

pub use dump::dump;

const START_STALL_MAX: Duration = Duration::from_secs(5);
const SNAPSHOT_RETRY_PAUSE: Duration = Duration::from_millis(500);

/// How the writing goes. Its channel closes when the thread has let go of the directory.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// Why changes are waiting.
    pub stall: Option<IoError>,
    /// Why the thread ended.
    pub failure: Option<IoError>,
    /// The length of one copy of the log.
    pub log_bytes: u64,
}

/// An open metadata directory. Clones share it.
#[derive(Clone)]
pub struct Store {
    pub identity: Identity,
    pub status: watch::Receiver<Status>,
    /// With every submitted change, durable or not.
    log: Arc<Mutex<Log>>,
    snapshot: Arc<Mutex<Option<Snapshot>>>,
    jobs: mpsc::Sender<Job>,
}

impl Store {
    /// Opens or makes the directory. `log_dirs` are the identities found in the log directories.
    /// `may_join` says that other nodes can give back metadata that is missing or damaged.
    pub async fn open(
        disk: Arc<dyn Disk>,
        root: PathBuf,
        node: NodeId,
        log_dirs: Vec<(PathBuf, Identity)>,
        may_join: bool,
    ) -> Result<Store, ControllerError> {
        let (jobs, queue) = mpsc::channel();
        let (reporter, status) = watch::channel(Status::default());
        let (answer, opened) = oneshot::channel();
        let start = move || -> Result<_, ControllerError> {
            let folder = Folder { disk, root };
            let lock = recover::claim(&folder, node, &log_dirs, may_join)?;
            let (recovered, files) = match may_join {
                true => recover::recover_or_start_over(&folder, node)?,
                false => recover::recover(&folder, node)?,
            };
            Ok((lock, recovered, files, folder))
        };
        let work = move || {
            let started = start().and_then(|(lock, recovered, files, folder)| {
                let mut writer = Writer {
                    folder,
                    files,
                    log: recovered.log.clone(),
                    snapshot_last: recovered.snapshot.as_ref().and_then(|it| it.last),
                    status: reporter.clone(),
                    ballast_due: Some(Instant::now()),
                };
                writer.restore_ballast().map_err(StorageError::from)?;
                Ok((lock, recovered, writer))
            });
            match started {
                Ok((_lock, recovered, writer)) => {
                    answer.send(Ok(recovered)).ok();
                    writer.run(queue);
                }
                Err(error) => drop(answer.send(Err(error))),
            }
            // Last, so that whoever sees the channel close finds the lock free.
            drop(reporter);
        };
        let thread = std::thread::Builder::new().name("larch-metadata".into());
        thread.spawn(work).map_err(|cause| ControllerError::Stopped(cause.to_string()))?;
        let Recovered { identity, log, snapshot } =
            opened.await.map_err(|_| ControllerError::Stopped(stopped().to_string()))??;
        let (log, snapshot) = (Arc::new(Mutex::new(log)), Arc::new(Mutex::new(snapshot)));
        Ok(Store { identity, status, log, snapshot, jobs })
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock()
    }

    /// Makes the directory a cluster's, with the log that it begins with. The identity comes last,
    /// so a crash leaves a directory that is in no cluster, and whose log counts for nothing.
    pub async fn enter(&mut self, cluster: ClusterId, log: Log) -> Result<(), ControllerError> {
        self.reset(log).await?;
        let (identity, (answer, kept)) =
            (Identity { cluster, ..self.identity }, oneshot::channel());
        self.jobs.send(Job::Identity(identity, answer)).ok();
        kept.await.map_err(|_| ControllerError::Stopped(stopped().to_string()))??;
        self.identity = identity;
        Ok(())
    }

    /// Replaces the log in one step, while Raft is not running.
    pub async fn reset(&self, log: Log) -> Result<(), ControllerError> {
        tokio::select! {
            written = self.write(Change::Reset(log)) => written.map_err(|cause| {
                self.failure().unwrap_or(ControllerError::Stopped(cause.to_string()))
            }),
            error = self.stalled() => Err(error),
        }
    }

    /// Resolves when changes have waited for room for longer than a start should.
    pub async fn stalled(&self) -> ControllerError {
        loop {
            tokio::time::sleep(START_STALL_MAX).await;
            if let Some(error) = self.status.borrow().stall.clone() {
                return StorageError::from(error).into();
            }
        }
    }

    /// Why the thread has ended, if the disk is the cause.
    pub fn failure(&self) -> Option<ControllerError> {
        self.status.borrow().failure.clone().map(|error| StorageError::from(error).into())
    }

    /// The newest membership, committed or not.
    pub fn members(&self) -> Members {
        let logged = self.log().entries.values().rev().find_map(|entry| match &entry.payload {
            Payload::Members(members) => Some(members.clone()),
            _ => None,
        });
        logged.or_else(|| Some(self.snapshot()?.members)).unwrap_or_default()
    }

    /// The newest durable snapshot.
    pub fn snapshot(&self) -> Option<Snapshot> {
        self.snapshot.lock().clone()
    }

    /// Makes a change readable now, and calls `done` when it is durable.
    pub fn submit(&self, change: Change, done: Done) -> io::Result<()> {
        let mut log = self.log();
        log.apply(&change);
        self.jobs.send(Job::Change(change, done)).map_err(|_| stopped())
    }

    /// Makes a change durable.
    pub async fn write(&self, change: Change) -> io::Result<()> {
        let (answer, written) = oneshot::channel();
        self.submit(change, Box::new(|result| drop(answer.send(result))))?;
        written.await.map_err(|_| stopped())?
    }

    /// Makes a snapshot durable, however long it takes for there to be room.
    pub async fn write_snapshot(&self, snapshot: &Snapshot) -> io::Result<()> {
        loop {
            let (answer, stored) = oneshot::channel();
            self.jobs.send(Job::Snapshot(snapshot.clone(), answer)).map_err(|_| stopped())?;
            if stored.await.map_err(|_| stopped())? {
                break;
            }
            tokio::time::sleep(SNAPSHOT_RETRY_PAUSE).await;
        }
        let mut current = self.snapshot.lock();
        if current.as_ref().is_none_or(|current| current.last <= snapshot.last) {
            *current = Some(snapshot.clone());
        }
        Ok(())
    }

    /// Ends the thread, and returns when the directory is unlocked.
    pub async fn close(&self) {
        self.jobs.send(Job::Stop).ok();
        self.status.clone().wait_for(|_| false).await.ok();
    }
}

fn stopped() -> io::Error {
    io::Error::other("the metadata directory's thread has stopped")
}
