//! The one thread that touches the metadata directory once it is open.
//!
//! Invariant: changes are answered in order, and only when durable. While room, descriptors or
//! memory are lacking they wait and are tried again; any other failure ends the thread.

use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use larch_storage::files::{Identity, ballast};
use larch_storage::{IoError, StorageError, Trouble};
use tokio::sync::{oneshot, watch};

use super::Status;
use super::files::{Folder, LogWriter};
use super::format::{Change, EntryId, Log, SNAPSHOT_NAMES, Snapshot};
use super::recover::persist;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const BALLAST_PAUSE: Duration = Duration::from_secs(1);

/// Hears whether a change became durable.
pub type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

pub enum Job {
    Change(Change, Done),
    /// Answered with `false` if it could not be stored now, but may be later. It does not wait
    /// here, where it would hold up the small change that frees room.
    Snapshot(Snapshot, oneshot::Sender<bool>),
    Identity(Identity, oneshot::Sender<Result<(), StorageError>>),
    Stop,
}

pub struct Writer {
    pub folder: Folder,
    pub files: LogWriter,
    pub log: Log,
    /// The last entry that the stored snapshot covers.
    pub snapshot_last: Option<EntryId>,
    pub status: watch::Sender<Status>,
    /// When to try to put the ballast in place, if it is not.
    pub ballast_due: Option<Instant>,
}

impl Writer {
    pub fn run(mut self, jobs: Receiver<Job>) {
        let mut waiting = Vec::new();
        let error = match self.serve(&jobs, &mut waiting) {
            Ok(()) => super::stopped().to_string(),
            Err(error) => {
                self.status.send_modify(|status| status.failure = Some(error.clone()));
                error.to_string()
            }
        };
        let late = jobs.try_iter().filter_map(|job| match job {
            Job::Change(_, done) => Some(done),
            _ => None,
        });
        waiting.into_iter().chain(late).for_each(|done| done(Err(io::Error::other(&*error))));
    }

    fn serve(&mut self, jobs: &Receiver<Job>, waiting: &mut Vec<Done>) -> Result<(), IoError> {
        loop {
            let pause = match self.ballast_due {
                _ if !waiting.is_empty() => RETRY_PAUSE,
                Some(due) => due.saturating_duration_since(Instant::now()),
                None => Duration::MAX,
            };
            let first = match jobs.recv_timeout(pause) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                received => received.ok(),
            };
            let (mut changes, mut snapshots, mut stop) = (Vec::new(), Vec::new(), false);
            for job in first.into_iter().chain(jobs.try_iter()) {
                match job {
                    Job::Change(change, done) => {
                        self.log.apply(&change);
                        changes.push(change);
                        waiting.push(done);
                    }
                    Job::Snapshot(snapshot, answer) => snapshots.push((snapshot, answer)),
                    Job::Identity(identity, answer) => {
                        let keep = || identity.keep(&*self.folder.disk, &self.folder.root);
                        answer.send(persist(Some(&self.folder), keep)).ok();
                    }
                    Job::Stop => stop = true,
                }
            }
            if !waiting.is_empty() && self.commit(changes)? {
                waiting.drain(..).for_each(|done| done(Ok(())));
            }
            for (snapshot, answer) in snapshots {
                let stored = self.store_snapshot(&snapshot)?;
                answer.send(stored).ok();
            }
            if stop {
                return Ok(());
            }
            if waiting.is_empty() {
                self.restore_ballast()?;
            }
        }
    }

    /// Returns whether the log is durable. A retry needs no changes: it writes the whole log.
    fn commit(&mut self, mut changes: Vec<Change>) -> Result<bool, IoError> {
        let stall =
            self.attempt(|it| it.files.commit(&it.log, std::mem::take(&mut changes)))?.err();
        let (root, was_stalled) =
            (self.folder.root.display(), self.status.borrow().stall.is_some());
        match &stall {
            Some(error) if !was_stalled => tracing::warn!("metadata changes are waiting: {error}"),
            None if was_stalled => tracing::info!("{root} takes metadata changes again"),
            _ => {}
        }
        let durable = stall.is_none();
        self.status.send_modify(|it| (it.stall, it.log_bytes) = (stall, self.files.bytes()));
        Ok(durable)
    }

    fn store_snapshot(&mut self, snapshot: &Snapshot) -> Result<bool, IoError> {
        if snapshot.last < self.snapshot_last {
            return Ok(true);
        }
        let store = |it: &mut Self| {
            SNAPSHOT_NAMES.iter().try_for_each(|name| it.folder.replace(name, snapshot))
        };
        let stored = self.attempt(store)?.is_ok();
        if stored {
            self.snapshot_last = snapshot.last;
        }
        Ok(stored)
    }

    /// Runs a step, and once more if it met a full volume and there was ballast to release. The
    /// inner error may pass; the outer one is fatal.
    fn attempt(
        &mut self,
        mut step: impl FnMut(&mut Self) -> Result<(), IoError>,
    ) -> Result<Result<(), IoError>, IoError> {
        let result = sorted(step(self))?;
        if result.as_ref().is_err_and(|error| error.trouble() == Trouble::Full) {
            self.ballast_due = Some(Instant::now() + BALLAST_PAUSE);
            if sorted(self.folder.release_ballast())?.unwrap_or(false) {
                return sorted(step(self));
            }
        }
        Ok(result)
    }

    pub fn restore_ballast(&mut self) -> Result<(), IoError> {
        if self.ballast_due.is_some_and(|due| due <= Instant::now()) {
            let placed = sorted(ballast::ensure(&*self.folder.disk, &self.folder.root))?;
            self.ballast_due = (!placed.unwrap_or(false)).then(|| Instant::now() + BALLAST_PAUSE);
        }
        Ok(())
    }
}

/// Lifts out the errors that are the disk's own.
fn sorted<T>(result: Result<T, IoError>) -> Result<Result<T, IoError>, IoError> {
    match result {
        Err(error) if error.trouble() == Trouble::Disk => Err(error),
        other => Ok(other),
    }
}
