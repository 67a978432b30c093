//! The handle through which a broker reads and changes the metadata.
//!
//! Invariant: a start that fails or is dropped leaves nothing running.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use larch_protocol::NodeId;
use larch_storage::StorageError;
use larch_storage::disk::Disk;
use larch_storage::files::Identity;
use tokio::sync::watch;

use crate::cluster::{Node, enter_cluster};
use crate::store::Store;
use crate::{
    ControllerError, FORMAT_VERSION, Image, PeerService, Peers, Proposal, QuorumStatus, Rejection,
    Sender,
};

/// How to start a [`Controller`].
#[derive(Clone, Debug)]
pub struct Options {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) metadata_dir: PathBuf,
    pub(crate) node: NodeId,
    pub(crate) log_dirs: Vec<(PathBuf, Identity)>,
    pub(crate) snapshot_entries: u64,
    pub(crate) peers: Option<Peers>,
}

impl Options {
    /// `metadata_dir` is absolute, and is made if it is missing.
    pub fn new(disk: Arc<dyn Disk>, metadata_dir: impl Into<PathBuf>, node: NodeId) -> Self {
        let metadata_dir = metadata_dir.into();
        Options {
            disk,
            metadata_dir,
            node,
            log_dirs: Vec::new(),
            snapshot_entries: 1000,
            peers: None,
        }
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

    /// How to reach the cluster's other nodes. Without it this node is a cluster by itself. With
    /// it, a controller runs until [`Controller::shutdown`], even if every handle is dropped.
    pub fn peers(mut self, peers: Peers) -> Self {
        self.peers = Some(peers);
        self
    }

    pub(crate) async fn open_store(&self) -> Result<Store, ControllerError> {
        let Options { disk, metadata_dir, node, log_dirs, peers, .. } = self.clone();
        let may_join = peers.is_some_and(|it| it.voters.iter().any(|(voter, _)| *voter != node));
        Store::open(disk, metadata_dir, node, log_dirs, may_join).await
    }
}

/// This node's controller. Clones share it.
#[derive(Clone)]
pub struct Controller {
    node: Arc<Node>,
}

/// Undoes a start that does not finish.
struct Starting {
    service: Option<PeerService>,
    controller: Option<Controller>,
}

impl Drop for Starting {
    fn drop(&mut self) {
        self.service.take().inspect(PeerService::detach);
        if let Some(controller) = self.controller.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { controller.shutdown().await });
        }
    }
}

impl Controller {
    /// Opens the metadata directory, forms, joins or rejoins the cluster, and returns when
    /// [`image`](Self::image) holds all that was ever acknowledged. It waits for other nodes for
    /// as long as it takes, and may be dropped.
    pub async fn start(options: Options) -> Result<Controller, ControllerError> {
        let mut store = options.open_store().await?;
        let service = options.peers.as_ref().map(|peers| peers.service.clone());
        let mut starting = Starting { service, controller: None };
        let node = async {
            enter_cluster(&mut store, &options).await?;
            Node::start(store.clone(), &options).await
        };
        let controller = match node.await {
            Ok(node) => Controller { node },
            Err(error) => {
                store.close().await;
                return Err(store.failure().unwrap_or(error));
            }
        };
        starting.controller = Some(controller.clone());
        let caught_up = tokio::select! {
            result = controller.catch_up(options.metadata_dir) => result,
            error = controller.failed() => Err(error),
            error = store.stalled() => Err(error),
        };
        if caught_up.is_err() {
            controller.shutdown().await;
        }
        (starting.service, starting.controller) = (None, None);
        caught_up.map(|()| controller).map_err(|error| store.failure().unwrap_or(error))
    }

    async fn catch_up(&self, path: PathBuf) -> Result<(), ControllerError> {
        self.node.rejoin().await?;
        let Identity { cluster, node, .. } = self.identity();
        let (image, supported) = (self.image(), FORMAT_VERSION);
        Identity { cluster: image.cluster_id(), ..self.identity() }.expect(&path, cluster, node)?;
        match image.format_version() {
            found if found > supported => Err(StorageError::TooNew { path, found, supported })?,
            _ => Ok(()),
        }
    }

    /// The metadata directory's identity.
    pub fn identity(&self) -> Identity {
        self.node.store.identity
    }

    /// The metadata as it is now.
    pub fn image(&self) -> Arc<Image> {
        self.node.images.borrow().clone()
    }

    /// The images from now on. A slow reader skips to the newest.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Image>> {
        let mut images = self.node.images.clone();
        images.mark_unchanged();
        images
    }

    /// What [`propose`](Self::propose) would answer now. Nothing changes.
    pub fn dry_run<P: Proposal>(&self, proposal: P) -> Result<P::Output, Rejection> {
        self.image().after(proposal).map(|(_, output)| output)
    }

    /// Has the leader make a change, and returns once it is durable and this node's
    /// [`image`](Self::image) shows it.
    ///
    /// After `REQUEST_TIMED_OUT` or `NOT_CONTROLLER`, or if the future is dropped, the change may
    /// still take effect. After any other rejection it has not and will not.
    pub async fn propose<P: Proposal>(
        &self,
        proposal: P,
        patience: Duration,
    ) -> Result<P::Output, Rejection> {
        self.node.within(patience, self.node.propose(proposal)).await
    }

    /// Returns once [`image`](Self::image) shows all that had been acknowledged at the call.
    pub async fn refresh(&self, patience: Duration) -> Result<(), Rejection> {
        self.node.within(patience, self.node.catch_up()).await
    }

    /// Tells the voters that this broker is alive, and unfences it if it was fenced meanwhile.
    /// Returns only when the broker has registered again, here or on another machine, or has been
    /// removed.
    pub async fn heartbeats(&self, sender: Sender) -> Rejection {
        self.node.heartbeats(sender).await
    }

    /// Fences this broker, whose [`heartbeats`](Self::heartbeats) have been dropped, and hands the
    /// quorum's leadership over. It gives up after `patience`, or half a session if that is less.
    pub async fn retire(&self, sender: Sender, patience: Duration) {
        self.node.retire(sender, patience).await;
    }

    /// The voters and learners, as the leader sees them.
    pub async fn quorum(&self, patience: Duration) -> Result<QuorumStatus, Rejection> {
        self.node.within(patience, self.node.ask_status()).await
    }

    /// Makes a learner a voter, or a voter a learner. It is refused if the node to promote has not
    /// caught up, or if no majority of the new voters has.
    pub async fn set_voter(
        &self,
        node: NodeId,
        voter: bool,
        patience: Duration,
    ) -> Result<(), Rejection> {
        self.node.within(patience, self.node.ask_set_voter(node, voter)).await
    }

    /// Refuses the one node that can never be removed, before its replicas are moved in vain.
    pub fn require_removable(&self, node: NodeId) -> Result<(), Rejection> {
        self.node.require_other_voter(node)
    }

    /// Unregisters a broker that has no replica, and drops its node from the quorum, whether it
    /// runs or not. A voter's removal is refused as by [`set_voter`](Self::set_voter).
    pub async fn remove_node(&self, node: NodeId, patience: Duration) -> Result<(), Rejection> {
        self.node.within(patience, self.node.ask_remove(node)).await
    }

    /// How many voters the quorum has.
    pub fn voter_count(&self) -> usize {
        self.node.quorum.members().voter_ids().len()
    }

    /// How many voters this node has heard from within a session, itself included.
    pub fn voters_online(&self) -> usize {
        self.node.voters_online()
    }

    /// Resolves when the controller has failed for good, after which the broker must exit. It
    /// never resolves because of [`shutdown`](Self::shutdown), a full volume, or a lack of
    /// descriptors or memory.
    pub async fn failed(&self) -> ControllerError {
        let mut status = self.node.store.status.clone();
        let cause = tokio::select! {
            cause = self.node.quorum.ended() => cause,
            cause = self.node.link.ousted() => cause,
            () = status.wait_for(|status| status.failure.is_some()).map(drop) => {
                ControllerError::Stopped("the metadata directory's thread has ended".into())
            }
        };
        match self.node.store.failure() {
            Some(failure) => failure,
            None if *self.node.stopping.borrow() => std::future::pending().await,
            None => cause,
        }
    }

    /// Stops the controller for every clone, and returns when the directory is unlocked. All that
    /// was acknowledged is durable without it.
    pub async fn shutdown(&self) {
        self.node.stop();
        let raft_stopped = self.node.quorum.shutdown().shared();
        let mut status = self.node.store.status.clone();
        // Raft may be waiting for a write that is waiting for room.
        tokio::select! {
            () = raft_stopped.clone() => {}
            () = status.wait_for(|status| status.stall.is_some()).map(drop) => {}
        }
        self.node.store.close().await;
        raft_stopped.await;
    }
}

impl fmt::Debug for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controller").field("identity", &self.identity()).finish_non_exhaustive()
    }
}
