//! One node's part in the cluster: joining it, reaching its leader, and leading it.
//!
//! Invariant: a node that believes that it leads decides nothing until a quorum has confirmed it.

mod forward;
mod join;
mod membership;
mod recover;
mod sessions;

use std::sync::Arc;

use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::{sleep, timeout};

pub(crate) use self::join::enter_cluster;
pub use self::membership::{Member, QuorumStatus};
pub use self::recover::recover_quorum;
use self::sessions::Sessions;
use crate::peer::Link;
use crate::peer::message::{Greeting, LeaderRequest, Origin, Reply, Request};
use crate::raft::Quorum;
use crate::store::Store;
use crate::{ControllerError, Image, Options};

const PROPOSALS_IN_FLIGHT_MAX: usize = 256;

/// A running member of the cluster.
pub(crate) struct Node {
    pub quorum: Quorum,
    pub store: Store,
    pub link: Arc<Link>,
    pub images: watch::Receiver<Arc<Image>>,
    pub stopping: watch::Sender<bool>,
    in_flight: Arc<Semaphore>,
    /// Held from planning a proposal until the image shows it, so that this node's plans do not
    /// make each other stale.
    planning: Mutex<()>,
    /// Held from reading the membership until it has been changed.
    regrouping: Mutex<()>,
    sessions: Sessions,
}

impl Node {
    /// Starts Raft on a directory that is in a cluster.
    pub async fn start(store: Store, options: &Options) -> Result<Arc<Node>, ControllerError> {
        let link = Link::new(&store, options);
        join::require_no_twin(&link, &store.members()).await?;
        let (quorum, images) =
            Quorum::start(store.clone(), link.clone(), options.snapshot_entries).await?;
        let node = Arc::new(Node {
            quorum,
            store,
            link,
            images,
            stopping: watch::Sender::new(false),
            in_flight: Arc::new(Semaphore::new(PROPOSALS_IN_FLIGHT_MAX)),
            planning: Mutex::default(),
            regrouping: Mutex::default(),
            sessions: Sessions::default(),
        });
        if let Some(peers) = &options.peers {
            peers.service.attach(node.link.clone(), Some(node.clone()));
            tokio::spawn(node.clone().run());
        }
        Ok(node)
    }

    async fn run(self: Arc<Self>) {
        let tend_members = async {
            loop {
                sleep(self.link.beat()).await;
                self.link.forget_strangers(&self.quorum.members());
                if self.believes_to_lead() {
                    // What is left undone is found again the next time.
                    timeout(self.link.session_timeout, self.tend_members()).await.ok();
                }
            }
        };
        tokio::select! {
            () = self.stopped() => {}
            () = self.fence_the_silent() => {}
            () = tend_members => {}
        }
    }

    /// Ends this node's own work. Raft and the store are stopped after it.
    pub fn stop(&self) {
        if !self.stopping.send_replace(true) {
            self.in_flight.close();
            self.link.peers.as_ref().inspect(|peers| peers.service.detach());
        }
    }

    async fn stopped(&self) {
        self.stopping.subscribe().wait_for(|&stopping| stopping).await.ok();
    }

    fn image(&self) -> Arc<Image> {
        self.images.borrow().clone()
    }

    fn believes_to_lead(&self) -> bool {
        self.quorum.leader() == Some(self.link.own.id())
    }

    fn is_stalled(&self) -> bool {
        self.store.status.borrow().stall.is_some()
    }

    fn is_only_voter(&self) -> bool {
        self.quorum.members().voter_ids().into_iter().eq([self.link.own.id()])
    }

    /// Answers a request that the link has admitted. Fails if it is malformed.
    pub async fn serve(&self, from: &Origin, request: Request) -> Result<Reply, String> {
        Ok(match request {
            Request::Hello => Reply::Hello(self.greeting()),
            Request::Heartbeat { sender, metadata_full } => self.hear(sender, metadata_full),
            Request::Raft(request) => self.quorum.serve(request).await?,
            Request::Leader(request) => tokio::select! {
                reply = self.lead(from, request) => reply,
                () = self.stopped() => Reply::Rejected(forward::stopped()),
            },
        })
    }

    fn greeting(&self) -> Greeting {
        let members = self.quorum.members();
        let address = |id| Some(self.link.address_of(id, members.nodes.get(&id)?));
        let leader_address = self.quorum.leader().and_then(address);
        Greeting { listed: self.link.listed(), members, leader_address }
    }

    /// Answers as the leader.
    async fn lead(&self, from: &Origin, request: LeaderRequest) -> Reply {
        let served = match request {
            _ if !self.believes_to_lead() => Ok(Reply::Later("it does not lead".into())),
            // Queued here, a write would miss the next leader, and its sender could not take it back.
            LeaderRequest::Write(_)
                if self.is_stalled()
                    && !(self.is_only_voter() && from.id() == self.link.own.id()) =>
            {
                Ok(Reply::Later("its metadata is not writable".into()))
            }
            // Its sender has just had the lead confirmed, to catch up.
            LeaderRequest::Write(command) => self.write(command).await,
            request => match (self.quorum.confirm_lead().await, request) {
                (None, _) => Ok(Reply::Later("it has no quorum".into())),
                (Some(index), LeaderRequest::Join) => self.admit(from, index).await,
                (Some(_), LeaderRequest::Status) => Ok(Reply::Status(self.status())),
                (Some(_), LeaderRequest::SetVoter(node, voter)) => {
                    self.set_voter(node, voter).await
                }
                (Some(_), LeaderRequest::Remove(node)) => self.remove(node).await,
                (Some(index), _) => Ok(Reply::At(index)),
            },
        };
        served.unwrap_or_else(Reply::Rejected)
    }
}
