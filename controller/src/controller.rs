//! The handle through which a broker reads and changes the metadata.
//!
//! Invariant: a proposal that was handed to Raft holds its permit until Raft has answered, even if
//! its caller has given up. So a disk that hangs or stays full cannot make the log grow in memory.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use larch_protocol::NodeId;
use larch_storage::StorageError;
use larch_storage::disk::Disk;
use larch_storage::files::Identity;
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::error::rejection;
use crate::raft::Quorum;
use crate::store::Store;
use crate::{
    Command, ControllerError, FORMAT_VERSION, FormCluster, Image, Outcome, Proposal, Rejection,
};

const PROPOSALS_IN_FLIGHT_MAX: usize = 256;
/// How long a start waits for room on a full volume.
const START_STALL_MAX: Duration = Duration::from_secs(5);

/// How to start a [`Controller`].
#[derive(Clone, Debug)]
pub struct Options {
    disk: Arc<dyn Disk>,
    metadata_dir: PathBuf,
    node: NodeId,
    log_dirs: Vec<(PathBuf, Identity)>,
    snapshot_entries: u64,
}

impl Options {
    /// `metadata_dir` is absolute, and is made if it is missing.
    pub fn new(disk: Arc<dyn Disk>, metadata_dir: impl Into<PathBuf>, node: NodeId) -> Self {
        let metadata_dir = metadata_dir.into();
        Options { disk, metadata_dir, node, log_dirs: Vec::new(), snapshot_entries: 1000 }
    }

    /// The identities that the broker found in its log directories, each with its path. The start
    /// is refused, with nothing written, unless they all match the metadata directory's.
    pub fn log_dirs(mut self, found: impl IntoIterator<Item = (PathBuf, Identity)>) -> Self {
        self.log_dirs = found.into_iter().collect();
        self
    }

    /// After how many entries the log is folded into a snapshot: 1000 unless set. That also
    /// happens when it passes 1 MiB.
    pub fn snapshot_entries(mut self, entries: u64) -> Self {
        self.snapshot_entries = entries.max(1);
        self
    }
}

/// This node's controller. Clones share it.
#[derive(Clone)]
pub struct Controller {
    quorum: Quorum,
    store: Store,
    images: watch::Receiver<Arc<Image>>,
    in_flight: Arc<Semaphore>,
    /// Held from planning a proposal against the image until the image shows it.
    planning: Arc<Mutex<()>>,
    stopping: Arc<AtomicBool>,
}

impl Controller {
    /// Opens the metadata directory, forms the cluster if this is the first start, and returns
    /// when [`image`](Self::image) holds all that was ever acknowledged.
    pub async fn start(options: Options) -> Result<Controller, ControllerError> {
        let Options { disk, metadata_dir, node, log_dirs, snapshot_entries } = options;
        let store = Store::open(disk, metadata_dir.clone(), node, log_dirs).await?;
        let (quorum, images) = match Quorum::start(store.clone(), snapshot_entries).await {
            Ok(started) => started,
            Err(error) => {
                store.close().await;
                return Err(failure_of(&store).unwrap_or(error));
            }
        };
        let controller = Controller {
            quorum,
            store,
            images,
            in_flight: Arc::new(Semaphore::new(PROPOSALS_IN_FLIGHT_MAX)),
            planning: Arc::default(),
            stopping: Arc::default(),
        };
        let caught_up = tokio::select! {
            result = controller.catch_up(metadata_dir) => result,
            error = controller.failed() => Err(error),
            error = controller.stalled_for(START_STALL_MAX) => Err(error),
        };
        if let Err(error) = caught_up {
            controller.shutdown().await;
            return Err(failure_of(&controller.store).unwrap_or(error));
        }
        Ok(controller)
    }

    async fn catch_up(&self, path: PathBuf) -> Result<(), ControllerError> {
        self.quorum.lead_alone().await?;
        let Identity { cluster, node, .. } = self.identity();
        if self.image().cluster.id.is_none() {
            let form =
                Command::FormCluster(FormCluster { cluster, format_version: FORMAT_VERSION });
            self.quorum.write(form).await.map_err(|it| ControllerError::Stopped(it.message))?;
        }
        let (image, supported) = (self.image(), FORMAT_VERSION);
        Identity { cluster: image.cluster_id(), ..self.identity() }.expect(&path, cluster, node)?;
        match image.format_version() {
            found if found > supported => Err(StorageError::TooNew { path, found, supported })?,
            _ => Ok(()),
        }
    }

    async fn stalled_for(&self, patience: Duration) -> ControllerError {
        loop {
            sleep(patience).await;
            if let Some(error) = self.store.status.borrow().stall.clone() {
                return StorageError::from(error).into();
            }
        }
    }

    /// The metadata directory's identity.
    pub fn identity(&self) -> Identity {
        self.store.identity
    }

    /// The metadata as it is now.
    pub fn image(&self) -> Arc<Image> {
        self.images.borrow().clone()
    }

    /// The images from now on. A slow reader skips to the newest.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Image>> {
        let mut images = self.images.clone();
        images.mark_unchanged();
        images
    }

    /// What [`propose`](Self::propose) would answer now. Nothing changes.
    pub fn dry_run<P: Proposal>(&self, proposal: P) -> Result<P::Output, Rejection> {
        self.image().after(proposal).map(|(_, output)| output)
    }

    /// Makes a change, and returns once it is durable and [`image`](Self::image) shows it.
    ///
    /// After `REQUEST_TIMED_OUT` or `NOT_CONTROLLER`, or if the future is dropped, the change may
    /// still take effect. After any other rejection it has not and will not.
    pub async fn propose<P: Proposal>(
        &self,
        proposal: P,
        patience: Duration,
    ) -> Result<P::Output, Rejection> {
        timeout(patience, self.submit(proposal)).await.unwrap_or_else(|_| {
            Err(match &self.store.status.borrow().stall {
                Some(error) => {
                    rejection!(REQUEST_TIMED_OUT, "the metadata is not writable: {error}")
                }
                None => rejection!(REQUEST_TIMED_OUT, "the controller took over {patience:?}"),
            })
        })
    }

    async fn submit<P: Proposal>(&self, proposal: P) -> Result<P::Output, Rejection> {
        let stopped = || rejection!(NOT_CONTROLLER, "the controller has stopped");
        let turn = match P::READS_IMAGE {
            true => Some(self.planning.clone().lock_owned().await),
            false => None,
        };
        let plan = proposal.plan(&self.image());
        let Some(command) = plan.command else { return Ok((plan.answer)(Outcome::Done)) };
        let permit = self.in_flight.clone().acquire_owned().await.map_err(|_| stopped())?;
        // What waits here and times out leaves nothing behind to take effect later.
        let mut status = self.store.status.clone();
        status.wait_for(|status| status.stall.is_none()).await.map_err(|_| stopped())?;
        let quorum = self.quorum.clone();
        let written = tokio::spawn(async move {
            let _held = (turn, permit);
            quorum.write(command).await
        });
        written.await.map_err(|_| stopped())?.map(plan.answer)
    }

    /// Resolves when the controller has failed for good, after which the broker must exit. It
    /// never resolves because of [`shutdown`](Self::shutdown), a full volume, or a lack of
    /// descriptors or memory.
    pub async fn failed(&self) -> ControllerError {
        let mut status = self.store.status.clone();
        let cause = tokio::select! {
            cause = self.quorum.ended() => cause,
            () = status.wait_for(|status| status.failure.is_some()).map(drop) => {
                ControllerError::Stopped("the metadata directory's thread has ended".into())
            }
        };
        match failure_of(&self.store) {
            Some(failure) => failure,
            None if self.stopping.load(Ordering::SeqCst) => std::future::pending().await,
            None => cause,
        }
    }

    /// Stops the controller for every clone, and returns when the directory is unlocked. All that
    /// was acknowledged is durable without it.
    pub async fn shutdown(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.in_flight.close();
        let raft_stopped = self.quorum.shutdown().shared();
        let mut status = self.store.status.clone();
        // Raft may be waiting for a write that is waiting for room.
        tokio::select! {
            () = raft_stopped.clone() => {}
            () = status.wait_for(|status| status.stall.is_some()).map(drop) => {}
        }
        self.store.close().await;
        raft_stopped.await;
    }
}

fn failure_of(store: &Store) -> Option<ControllerError> {
    store.status.borrow().failure.clone().map(|error| StorageError::from(error).into())
}

impl fmt::Debug for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controller").field("identity", &self.identity()).finish_non_exhaustive()
    }
}
